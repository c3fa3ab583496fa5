"""Level 3: iterative refinement, with the gradient over the rows in double-double arithmetic."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.fitting.extended_factor import ScaledSolution, factor_scatter
from jaxreg.linalg.double_double import DoubleDouble
from jaxreg.linalg.sliced_product import RELATIVE_ERROR, multiply_accurately
from jaxreg.model.data import RegressionData
from jaxreg.model.model import Model
from jaxreg.runtime.control_flow import run_while
from jaxreg.runtime.dtypes import FLOAT64_EPS
from jaxreg.runtime.host_transfer import stage
from jaxreg.runtime.pytree import pytree, replace, select_tree, static
from jaxreg.statistics.device_rows import RowSource, sum_blocks
from jaxreg.statistics.moments import Scaling

_MAX_PASSES = 12
# A pass takes n·p·m double-double products, so many targets are refined only in a small problem.
_MAX_TARGETS, _MAX_PRODUCTS = 16, 2**26


@pytree
class Iterate:
    scaling: Scaling
    solution: DoubleDouble
    is_full: bool = static()


@pytree
class RefinementState:
    scaled: ScaledSolution
    step_norms: Float[Array, " m"]
    pass_count: Array


def can_refine(n: int, p: int, m: int) -> bool:
    return m <= _MAX_TARGETS or n * max(p, 1) * m <= _MAX_PRODUCTS


def refine_solution(source: RowSource, scaled: ScaledSolution, model: Model) -> ScaledSolution:
    """Refine `scaled` towards the exact solution of the stored data, while it is inaccurate."""

    def take_step(state: RefinementState) -> RefinementState:
        iterate = Iterate(scaled.scaling, state.scaled.solution, len(scaled.residual) > 1)
        return _apply_correction(
            state, *sum_blocks(source, _compute_block_gradient, iterate), model
        )

    start = RefinementState(scaled, scaled.residual_error * 0 + float("inf"), scaled.rank * 0)
    return run_while(lambda state: state.scaled.is_inaccurate, take_step, start).scaled


def _compute_block_gradient(
    block: RegressionData, iterate: Iterate
) -> tuple[DoubleDouble, DoubleDouble]:
    """Return [1 X]ᵀr and rᵀr for the scaled rows."""
    columns, q = iterate.scaling.apply(block), iterate.solution.shape[0]
    design = columns[:q, None]
    residuals = columns[q:] - (design * iterate.solution[:, :, None]).sum()
    return (design * residuals).sum(2), _multiply_rows(residuals, residuals, iterate.is_full)


def _multiply_rows(a: DoubleDouble, b: DoubleDouble, is_full: bool) -> DoubleDouble:
    if is_full:
        return multiply_accurately(a, b.T)
    return DoubleDouble.convert(jnp.sum(a.high * b.high, axis=1))


@stage
def _apply_correction(
    state: RefinementState, gradient: DoubleDouble, scatter: DoubleDouble, model: Model
) -> Any:
    scaled = state.scaled
    q, is_full, coef = 1 + len(scaled.basis), len(scaled.residual) > 1, scaled.solution[1:]
    coef_gradient = gradient[1:]
    if scaled.ridge is not None and q > 1:
        deviations = scaled.ridge.subtract_mean(coef)
        penalty_gradient = scaled.ridge.multiply(deviations)
        coef_gradient = coef_gradient - penalty_gradient
        scatter = scatter + _multiply_rows(penalty_gradient.T, deviations.T, is_full)
    mean_error = (gradient[0] / scaled.sums[0]).mask(model.intercept)
    basis = jnp.where(jnp.arange(q - 1) < scaled.rank, scaled.basis, 0)
    step = basis.T @ (coef_gradient - scaled.sums[1:q, None] * mean_error).high
    coef_step = basis @ step
    x_offset = model.intercept * scaled.sums.high[1:q] / scaled.sums.high[0]
    level_step = mean_error.high - x_offset @ coef_step
    solution = scaled.solution + jnp.vstack([level_step, coef_step])

    # The step also measures how far `scatter` is above its minimum.
    step_norms = jnp.sqrt(jnp.sum(step**2, axis=0) + scaled.sums.high[0] * mean_error.high**2)
    squares = jnp.diag(scatter.high) if is_full else scatter.high
    remaining = scaled.contraction * step_norms * jnp.sqrt(jnp.sum(basis**2, axis=1))[:, None]
    is_accurate = (remaining <= FLOAT64_EPS / 8 * jnp.abs(solution.high[1:])).all(0)
    is_accurate &= step_norms**2 <= FLOAT64_EPS * jnp.maximum(squares, scaled.residual_rounding**2)
    is_stalled = (step_norms >= state.step_norms / 2) | (step_norms <= FLOAT64_EPS**1.9)
    refined = replace(
        scaled,
        solution=solution,
        residual=factor_scatter(scatter, RELATIVE_ERROR * squares),
        residual_error=step_norms + 4 * jnp.sqrt(RELATIVE_ERROR * squares),
        is_inaccurate=~(is_accurate | is_stalled).all() & (state.pass_count + 1 < _MAX_PASSES),
    )
    scaled = select_tree(
        jnp.isfinite(step_norms).all(), refined, replace(scaled, is_inaccurate=False)
    )
    return RefinementState(scaled, step_norms, state.pass_count + 1)
