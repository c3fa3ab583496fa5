"""The keywords that every fitting function takes, checked once."""

import typing
from typing import Any, TypedDict, Unpack

import numpy as np

from jaxreg.errors import InputError, Remedy
from jaxreg.model.arrays import convert_fields
from jaxreg.model.model import Model
from jaxreg.model.noise import NoiseKind, NoiseModel
from jaxreg.model.params import Params, check_params
from jaxreg.model.priors import Prior
from jaxreg.runtime.pytree import pytree, static
from jaxreg.solvers.base import ClosedForm, Solver
from jaxreg.solvers.coordinates import Coordinates, ParamsFormat
from jaxreg.solvers.newton import Newton
from jaxreg.solvers.optax_solver import Optax, is_optax_optimizer

MAX_FACTOR_SIZE = 16_384
"""A square factor of this size takes 2 GiB, and a fit needs several."""
MAX_FULL_NOISE_TARGETS = 4096
_MAX_PRIMAL_FEATURES = 128  # up to here a p × p factor is cheap, even with fewer rows
_CLOSED_FORM, _COORDINATES = ClosedForm(), typing.get_args(Coordinates.__value__)


class ModelOptions(TypedDict, total=False):
    """The keywords of `fit`, apart from the solver."""

    intercept: bool
    prior: Prior | None
    noise: NoiseModel | NoiseKind | None
    init: Params | None


class Options(ModelOptions, total=False):
    """The keywords of `fit`, which describes them."""

    solver: Any


_OPTION_NAMES = Options.__optional_keys__


@pytree
class FitConfig:
    """What to fit, and how."""

    model: Model
    solver: Solver | ClosedForm
    init: Params | None
    format: ParamsFormat
    uses_dual: bool = static(default=False)
    """Whether to work with a design of about n columns in place of X."""


def parse_options(**options: Unpack[Options]) -> tuple[Model, Solver | ClosedForm, Params | None]:
    """Return the model, solver and start, with their types checked but not their shapes."""
    if unknown := options.keys() - _OPTION_NAMES:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    intercept, init = options.get("intercept", True), options.get("init")
    if not isinstance(intercept, bool | np.bool_):
        reason = "intercept must be True or False; under jit, make it a static argument"
        raise InputError(reason, parameter="intercept")
    model = Model.from_options(bool(intercept), options.get("prior"), options.get("noise"))
    init = convert_fields(init) if isinstance(init, Params) else init
    return model, parse_solver(options.get("solver"), model), init


def parse_solver(solver: Any, model: Model) -> Solver | ClosedForm:
    """Return the solver that a `solver=` argument stands for."""
    if solver is None:
        return _CLOSED_FORM if model.has_closed_form else Newton()
    if isinstance(solver, ClosedForm):
        if model.has_closed_form:
            return solver
        name = type(model.noise if model.noise.varies_by_row else model.prior).__name__
        reason = f"{name} has no closed form"
        raise InputError(reason, parameter="solver", remedies=[Remedy.USE_NEWTON])
    if not isinstance(solver, Solver):
        if is_optax_optimizer(solver):
            return Optax(solver)
        reason = f"solver must be ClosedForm(), a Solver or an optax optimizer, not {solver!r}"
        raise InputError(reason, parameter="solver")
    if solver.coordinates not in (None, *_COORDINATES):
        reason = f"coordinates must be one of {', '.join(_COORDINATES)}, not {solver.coordinates!r}"
        raise InputError(reason, parameter="coordinates")
    return convert_fields(solver, keeps_integers=True)


def is_wide(n: int, p: int, model: Model) -> bool:
    """`model` is that of one fit."""
    has_dual = model.has_closed_form and model.prior_terms.supports_dual
    return p > max(n, _MAX_PRIMAL_FEATURES) and n > 0 and has_dual


def check_init(init: Params | None, model: Model, p: int, m: int) -> None:
    if init is not None:
        features = model.noise.get_row_features()
        has_gamma = features is not None and getattr(init, "gamma", None) is not None
        check_params("init", init, p, m, max(np.shape(features)[1:] or (1,)) if has_gamma else None)


def check_limits(model: Model, solver: Solver | ClosedForm, factor_size: int, m: int) -> None:
    """Raise if a factor of `factor_size` columns, with m targets, is beyond the limits."""
    model.prior_terms.check_noise(model.noise, m)
    if factor_size > MAX_FACTOR_SIZE:
        raise InputError(
            f"X needs a factor of {factor_size:,} × {factor_size:,}, "
            f"and the limit is {MAX_FACTOR_SIZE:,} per side",
            parameter="X",
            remedies=["use fewer features", "minimise jaxreg.map_objective with optax directly"],
        )
    is_full = model.noise.couples_targets(m)
    if is_full and m > MAX_FULL_NOISE_TARGETS:
        reason = f"full noise is limited to {MAX_FULL_NOISE_TARGETS:,} targets, and y has {m:,}"
        raise InputError(reason, parameter="y", remedies=[Remedy.USE_DIAGONAL_NOISE])
    if isinstance(solver, Solver):
        solver.check_settings((factor_size + 1) * m + (m * m if is_full else m))
