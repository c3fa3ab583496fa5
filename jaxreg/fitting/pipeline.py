"""The first and last stages of every fit. `solvers.iteration.run_solver` is between them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxreg.fitting.adaptive_precision import reduce_moments, reduce_rows
from jaxreg.fitting.fit_result import Fit
from jaxreg.linalg.cholesky import invert_cholesky
from jaxreg.linalg.double_double import DoubleDouble
from jaxreg.linalg.matmul import max_axis, sum_axis
from jaxreg.model.data import RegressionData
from jaxreg.model.model import Model
from jaxreg.model.params import Params, get_diagonal
from jaxreg.model.reduced import ReducedData
from jaxreg.runtime.dtypes import cast_floats
from jaxreg.runtime.host_transfer import stage
from jaxreg.runtime.pytree import replace
from jaxreg.solvers.convergence import regularize_hessian
from jaxreg.solvers.coordinates import ParamsFormat
from jaxreg.solvers.iteration import Solution
from jaxreg.solvers.problem import Point, Problem
from jaxreg.statistics.device_rows import RowSource
from jaxreg.statistics.moments import Moments
from jaxreg.status import FAILED, Status, has_flag, make_flag

type ProblemInputs = tuple[ReducedData, Model, RegressionData | None]

_build_problem = stage(Problem.from_reduced)


def prepare_problem(source: RowSource | Moments, model: Model, dtype: Any) -> Problem:
    """Return the reduced objective and its closed-form optimum, for results in `dtype`."""
    return _build_problem(*reduce_source(source, model, dtype))


def reduce_source(source: RowSource | Moments, model: Model, dtype: Any) -> ProblemInputs:
    """Return the arguments of `Problem.from_reduced`."""
    model = jax.tree.map(
        lambda leaf: leaf.astype(float) if leaf.dtype.kind in "fV" else leaf, model
    )
    if isinstance(source, Moments):
        return reduce_moments(source, model), model, None
    data = source.get_all() if model.noise.varies_by_row else None
    return reduce_rows(source, model, dtype), model, data


def convert_to_params(problem: Problem, point: Point, format: ParamsFormat) -> Params:
    """Return `point` in the caller's units and shapes."""
    coef, intercept, _ = problem.compute_coefficients(point)
    return format.make_params(coef, intercept, *problem.compute_noise(point), problem.model.noise)


def build_fit_result(problem: Problem, solution: Solution, format: ParamsFormat) -> Fit:
    """Return the `Fit` in float64, without its model and names."""
    point, status, reduced = solution.point, solution.status, problem.reduced
    params = convert_to_params(problem, point, format)
    mean_nll = solution.objective
    if problem.model.has_prior:
        mean_nll -= jnp.where(
            (get_diagonal(point.scale) == 0).any(), 0, problem.compute_penalty(point)
        )
    largest = jnp.maximum(*(max_axis(jnp.abs(a).ravel()) for a in (params.coef, params.intercept)))
    has_overflowed = ~(largest <= jnp.finfo(format.dtype).max)
    status |= make_flag(Status.INVALID_DATA, has_overflowed & ~has_flag(status, FAILED))
    has_failed = has_flag(status, FAILED)
    estimates = {
        "params": params,
        "noise_var": format.compute_noise_var(point.scale, params, problem.model.noise),
        "log_likelihood": -mean_nll * reduced.totals.count,
        "objective": solution.objective,
        "centered_intercept": problem.compute_coefficients(point)[2].reshape(format.target_shape),
    }
    has_no_rank = has_failed & (solution.step_count == 0)
    return Fit(
        **jax.tree.map(lambda leaf: jnp.where(has_failed, jnp.nan, leaf), estimates),
        status=status,
        rank=jnp.where(has_no_rank, 0, problem.rank + problem.model.intercept),
        steps=solution.step_count,
        last_iterate=params if solution.is_iterative else None,
        shift=reduced.x_mean,
        summary=reduced.summarize(
            None if problem.model.prior_terms.is_in_gram else point.coordinates
        ),
        covariance=None if problem.rows is None else _invert_hessian(problem, point),
        has_precision=jnp.bool(False),
        model=Model(),
    )


def _invert_hessian(problem: Problem, point: Point) -> Array:
    """Return the inverse Hessian of the summed objective, over (b, W, log σ², γ)."""
    flat, unravel = ravel_pytree(point)

    def compute_estimates(flat: Array) -> Array:
        coef, intercept, _ = problem.compute_coefficients(unravel(flat))
        return ravel_pytree((intercept, coef, *problem.compute_noise(unravel(flat))))[0]

    hessian = jax.hessian(lambda flat: problem.compute_objective(unravel(flat)))(flat)
    if problem.model.prior_terms.is_in_gram:  # the null space has only rounding errors
        is_kept = problem.reduced.is_kept
        is_kept = jnp.pad(is_kept, (0, len(flat) - len(is_kept)), constant_values=True)
        hessian = jnp.where(is_kept & is_kept[:, None], hessian, 0)
    root = jax.jacfwd(compute_estimates)(flat) @ invert_cholesky(regularize_hessian(hessian))
    return root @ root.T / problem.reduced.totals.count


def round_fit(fit: Fit, dtype: Any, has_precision: Any) -> Fit:
    """Return a float64 `fit` in `dtype`. Its totals stay in float64."""
    flag = has_precision if isinstance(has_precision, jax.Array) else np.bool_(has_precision)
    fit = replace(fit, has_precision=flag)
    return fit if dtype == jnp.float64 else _round_to_float32(fit)


@stage
def _round_to_float32(fit: Fit) -> Fit:
    high, low = fit.shift.split_into_words(jnp.float32, 2)
    remainder = (fit.shift.high - high) - low + fit.shift.low
    level = fit.centered_intercept - sum_axis(remainder * fit.coef.T, -1)
    rounded = cast_floats(
        replace(fit, shift=DoubleDouble(high, low), centered_intercept=level), jnp.float32
    )
    if fit.summary is None:
        return rounded
    return replace(rounded, summary=replace(rounded.summary, totals=fit.summary.totals))
