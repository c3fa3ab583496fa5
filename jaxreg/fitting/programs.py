"""The pipeline assembled for one fit, and for everything that a `Request` asks for."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.fitting.batch import Batch, Output
from jaxreg.fitting.batching import run_program
from jaxreg.fitting.config import FitConfig
from jaxreg.fitting.dual import Compression, compress_features
from jaxreg.fitting.fit_result import Fit
from jaxreg.fitting.implicit_diff import Linearization, Subspace, approximate_fit
from jaxreg.fitting.kernel_ridge import approximate_kernel_fit, fit_kernel_ridge, is_kernel_ridge
from jaxreg.fitting.pipeline import ProblemInputs, build_fit_result, reduce_source, round_fit
from jaxreg.fitting.row_copies import copy_wide_rows
from jaxreg.fitting.singular_noise import fit_singular_noise
from jaxreg.fitting.validation import Request
from jaxreg.linalg.double_double import DoubleDouble
from jaxreg.model.data import RegressionData
from jaxreg.model.model import Model
from jaxreg.model.params import Params
from jaxreg.runtime.chunked_call import call_in_chunks
from jaxreg.runtime.control_flow import is_tracing, run_shortcut
from jaxreg.runtime.dispatch import dispatch
from jaxreg.runtime.host_transfer import stage
from jaxreg.runtime.pytree import convert_flags, make_zeros, replace
from jaxreg.solvers.iteration import run_solver
from jaxreg.solvers.problem import Problem
from jaxreg.statistics.device_rows import RowSource
from jaxreg.statistics.moments import Moments
from jaxreg.status import FAILED, Status, has_flag, make_flag


def fit_request(request: Request) -> Fit:
    """Return the fit or fits. A failure shows in the status, and raises nothing."""
    request, partition = request.detect_partition()
    fit = dispatch(
        fit_data, *request.arguments, surrogate=_approximate_data_fit, partition=partition
    )
    return replace(fit, names=request.names)


def fit_data(
    data: RegressionData, config: FitConfig, batch: Batch | None = None
) -> tuple[Fit, Any]:
    """Return the fits, and the constants of their derivative. Call it in `float64_scope`."""
    if not is_tracing() and (fit := fit_singular_noise(data, config, batch, fit_data)):
        return fit, None
    output = run_program(_fit_rows, data, config, batch, is_streamed=config.uses_dual)
    return attach_model(output.result, data, config, batch), output.constants


def fit_source(source: RowSource | Moments, config: FitConfig) -> Output:
    """Return one fit in float64: the three stages of the pipeline."""
    inputs = reduce_source(source, config.model, config.format.dtype)
    return (solve_reduced if is_tracing() else _solve_without_constants)(inputs, config)


def solve_reduced(inputs: ProblemInputs, config: FitConfig) -> Output:
    problem = Problem.from_reduced(*inputs)
    solution = run_solver(problem, config.solver, config.init, config.format)
    fit = build_fit_result(problem, solution, config.format)
    constants = Linearization.from_solution(problem, solution.point)
    return Output(fit, problem.reduced.needs_next_level, constants=constants)


@stage
def _solve_without_constants(inputs: ProblemInputs, config: FitConfig) -> Output:
    return replace(solve_reduced(inputs, config), constants=None)


def _fit_rows(source: RowSource, config: FitConfig) -> Output:
    output = _fit_wide(source.get_all(), config) if config.uses_dual else fit_source(source, config)
    has_precision = source.data.precision is not None
    return replace(output, result=round_fit(output.result, config.format.dtype, has_precision))


def _fit_wide(data: RegressionData, config: FitConfig) -> Output:
    """The constants are whether the kernel path is accurate, and those of both paths."""
    if not (is_tracing() and is_kernel_ridge(data, config)):
        return _fit_dual(data, config)
    fit, kernel_constants, is_accurate = fit_kernel_ridge(data, config, fit_source)
    fit_generally = jax.jit(_fit_dual)
    placeholder = Output(
        fit, constants=make_zeros(jax.eval_shape(fit_generally, data, config).constants)
    )
    output = run_shortcut(is_accurate, lambda: placeholder, lambda: fit_generally(data, config))
    return Output(output.result, constants=(is_accurate, kernel_constants, output.constants))


def _fit_dual(data: RegressionData, config: FitConfig) -> Output:
    narrow_data, narrow_model, compression = compress_features(data, config.model)
    init = config.init
    if init is not None:
        coef, offset = compression.contract(
            data, init.coef.reshape(data.X.shape[1], -1).astype(float)
        )
        init = replace(init, coef=coef, intercept=init.intercept + offset)
    narrow_config = replace(config, model=narrow_model, init=init, uses_dual=False)
    output = run_program(fit_source, narrow_data, narrow_config)
    fit = expand_fit(output.result, data, compression, narrow_model)
    return Output(fit, constants=(output.constants, compression) if is_tracing() else None)


def _approximate_dual_fit(
    data: RegressionData, config: FitConfig, fit: Fit, constants: tuple[Linearization, Compression]
) -> Fit:
    (state, compression), fixed_data = constants, jax.lax.stop_gradient(data)
    basis, reference = compression.expand(fixed_data, jnp.eye(len(state.unknowns.coef)))
    coef = compression.expand_coef(fixed_data, state.unknowns.coef)[0] * compression.units[:, None]
    level = state.origin.y - state.origin.x.high @ state.unknowns.coef
    state = replace(
        state,
        unknowns=state.unknowns._replace(coef=coef),
        origin=state.origin._replace(x=DoubleDouble.convert(reference), y=level),
        subspace=Subspace(basis, compression.units, compression.precision),
    )
    return approximate_fit(data, config, fit, state)


def expand_fit(
    fit: Fit, data: RegressionData, compression: Compression, narrow_model: Model
) -> Fit:
    """Return the fit of the wide `data`, given the float64 fit of its narrow design."""

    def expand(params: Params) -> tuple[Any, Any]:
        return compression.expand_coef(data, params.coef.reshape(len(params.coef), -1))

    last_coef = None if fit.last_iterate is None else expand(fit.last_iterate)[0]
    return _widen_fit(
        replace(fit, summary=None),
        *expand(fit.params),
        last_coef,
        replace(compression, groups=[]),
        narrow_model,
    )


@stage
def _widen_fit(
    fit: Fit,
    coef: Any,
    reference: Any,
    last_coef: Any,
    compression: Compression,
    narrow_model: Model,
) -> Fit:
    def widen(params: Params, coef: Any) -> Params:
        coef = (coef * compression.units[:, None]).reshape(-1, *params.coef.shape[1:])
        return replace(params, coef=coef, intercept=params.intercept - reference @ coef)

    def count_penalised(precision: Any, size: int) -> Any:
        return jnp.count_nonzero(jnp.broadcast_to(precision, size)).astype(jnp.int32)

    p, has_failed = len(reference), has_flag(fit.status, FAILED)
    narrow_count = count_penalised(narrow_model.prior_terms.get_feature_precision(), len(fit.coef))
    rank = jnp.where(
        fit.rank == 0, 0, fit.rank - narrow_count + count_penalised(compression.precision, p)
    )
    is_deficient = (rank < p + narrow_model.intercept) & ~has_failed
    return replace(
        fit,
        params=widen(fit.params, coef),
        last_iterate=None if fit.last_iterate is None else widen(fit.last_iterate, last_coef),
        shift=DoubleDouble.convert(reference),
        centered_intercept=fit.intercept,
        rank=rank,
        status=fit.status & ~Status.RANK_DEFICIENT.value
        | make_flag(Status.RANK_DEFICIENT, is_deficient),
    )


def attach_model(
    fit: Fit, data: RegressionData | None, config: FitConfig, batch: Batch | None
) -> Fit:
    """Return `fit` with a copy of the model, whose every leaf has the batch's leading axis."""
    model = config.model
    flags = None if batch is None else batch.is_mapped[len(jax.tree.leaves(data)) :]
    if (
        data is not None
        and data.noise_features is not None
        and (batch is None or batch.grouping is None)
    ):
        model = replace(model, noise=model.noise.replace_row_features(data.noise_features))
        flags = (
            None
            if flags is None
            else (*flags[: len(jax.tree.leaves(model.prior))], data.noise_features.ndim == 3)
        )
    leaves, structure = jax.tree.flatten(model)
    leaves = [
        leaf.astype(config.format.dtype if leaf.dtype.kind == "f" else leaf.dtype)
        for leaf in leaves
    ]
    if np.ndim(fit.status) and flags is not None:
        broadcast = jnp.broadcast_to if is_tracing() else np.broadcast_to
        leaves = [
            a if flag else broadcast(a, (len(fit), *a.shape))
            for a, flag in zip(leaves, flags, strict=False)
        ]
    has_weights = None if data is None else np.full(fit.status.shape, data.weights is not None)
    fit = convert_flags(fit)
    model, rows = jax.tree.unflatten(structure, leaves), copy_wide_rows(data, config, batch)
    return replace(fit, model=model, has_weights=has_weights, rows=rows)


def _approximate_data_fit(
    fit: Fit, state: Linearization, data: RegressionData, config: FitConfig, batch: Batch | None
) -> Fit:
    args = config, replace(fit, model=Model(), rows=None), state
    return attach_model(
        run_program(_approximate_rows_fit, data, args, batch).result, data, config, batch
    )


def _approximate_rows_fit(source: RowSource, args: tuple[FitConfig, Fit, Any]) -> Output:
    data, (config, fit, constants) = source.get_all(), args
    if not config.uses_dual:
        return Output(approximate_fit(data, *args))
    if not is_kernel_ridge(data, config):
        return Output(_approximate_dual_fit(data, *args))
    is_accurate, *path_constants = constants
    branches = (
        functools.partial(call_in_chunks, function, data, config, fit, state, output_types=fit)
        for function, state in zip(
            (approximate_kernel_fit, _approximate_dual_fit), path_constants, strict=True
        )
    )
    return Output(run_shortcut(is_accurate, *branches))
