"""Level 2: double-double elimination of the moments, and the decisions on rank and exactness.

Everything here is in the units of the scaled rows, until `unscale_solution`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.fitting.scaled_ridge import ScaledRidge, scale_model
from jaxreg.linalg.decompositions import compress_rows
from jaxreg.linalg.double_double import DoubleDouble
from jaxreg.linalg.rank import may_be_singular, truncate_factor
from jaxreg.linalg.scaling import compute_norm, power_of_two, scale_by_power
from jaxreg.linalg.sliced_product import bound_gram_error
from jaxreg.linalg.sweep import sweep_columns
from jaxreg.model.model import Model
from jaxreg.model.reduced import ReducedData, Totals
from jaxreg.runtime.control_flow import run_if
from jaxreg.runtime.dtypes import FLOAT32_EPS, FLOAT64_EPS
from jaxreg.runtime.host_transfer import stage
from jaxreg.runtime.pytree import pytree, select_tree
from jaxreg.statistics.moments import Moments, Scaling
from jaxreg.status import Status

_ULP_PER_EPS = 0.72  # the mean over a binade
_COMPUTED_COLUMN_ROUNDINGS = 8  # a column may be a rounded sum of many others
_ERROR_MARGIN = 2
_MAX_SCALED_SIZE = 2.0**200


@pytree
class ScaledSolution:
    """The fields of `ReducedData` for the scaled rows, and what refinement needs beside them."""

    scaling: Scaling
    totals: Float[Array, " 3"]
    sums: DoubleDouble
    """The first row of the Gram matrix."""
    ridge: ScaledRidge | None
    factor: Float[Array, "p p"]
    basis: Float[Array, "p p"]
    projected: Float[Array, "p m"]
    residual: Float[Array, "_ m"]
    rank: Array
    x_norms: Float[Array, " p"]
    solution: DoubleDouble
    """The coefficients of [1 X], about the shift."""
    residual_error: Float[Array, " m"]
    """The residual norm that the arithmetic could have caused."""
    residual_rounding: Float[Array, " m"]
    """The residual norm that rounding in the data could have caused."""
    contraction: Array
    """A bound on the fraction of the error that one step of refinement leaves."""
    is_inaccurate: Array
    """Whether refinement would change the result in float64."""


@stage
def factor_moments(moments: Moments, model: Model) -> ScaledSolution:
    """Solve the normal equations, with rank judged against the rounding in each column."""
    (r, k), prior = moments.cross.shape, model.prior_terms
    p = moments.feature_count
    is_full = model.noise.couples_targets(k - 1 - moments.feature_count)
    moments, ridge = scale_model(moments, model)
    q, sums, gram_error = 1 + p, moments.cross[0], bound_gram_error(r)
    moments = moments if ridge is None else ridge.add_to(moments)
    cross, diagonal = moments.cross, moments.diagonal
    # The rounding errors in a matrix penalty are errors in the Gram matrix, not in any rows.
    pivot_errors = gram_error * diagonal + (0 if ridge is None else ridge.bound_error(k))
    if not model.intercept:  # decouple the column of ones
        is_ones = jnp.arange(k) == 0
        cross = cross.mask(is_ones[:r, None] == is_ones)
    sweep = sweep_columns(cross, moments.tail, pivot_errors[:q] * (jnp.arange(q) > 0))
    factor, basis = sweep.factor[1:, 1:q], sweep.inverse[1:, 1:]

    # Sizes of each column: about the shift, about the mean, and about 0.
    norms = jnp.sqrt(diagonal)
    centered = jnp.sqrt(jnp.maximum(diagonal - sweep.factor[0] ** 2 * model.intercept, 0))
    bulk = jnp.minimum(moments.bulk * power_of_two(-moments.scaling.exponents), _MAX_SCALED_SIZE)
    x_epsilon, y_epsilon = moments.epsilons
    computed_error = (
        _COMPUTED_COLUMN_ROUNDINGS
        * jnp.minimum(x_epsilon, FLOAT32_EPS)
        * jnp.minimum(bulk, centered)
    )
    tolerances = jnp.sqrt(
        (x_epsilon * bulk) ** 2 + computed_error**2 + _ERROR_MARGIN**2 * pivot_errors
    )
    tolerances = jnp.where(diagonal == 0, 1, tolerances)[1:q]

    def measure_terms(sizes: Array, coef: Array) -> Float[Array, " m"]:
        return jnp.sqrt(sizes[q:] ** 2 + sizes[1:q] ** 2 @ coef**2)

    complement = sweep.complement
    complement = complement if is_full or r < k else jax.tree.map(jnp.diag, complement)
    term_sizes = measure_terms(norms, sweep.solution.high[1:])
    residual = factor_scatter(complement, gram_error * term_sizes**2)

    def truncate(_: Any) -> tuple[Any, ...]:
        metric = power_of_two(-moments.scaling.exponents[1:q]) / prior.get_coef_units()
        rotation, new_factor, new_basis, rank = truncate_factor(factor, tolerances, metric)
        is_kept, rotated = (jnp.arange(p) < rank)[:, None], rotation.T @ state[2]
        projected = jnp.where(is_kept, rotated, 0)
        coef = new_basis @ projected
        level = (sweep.factor[0, q:] - sweep.factor[0, 1:q] @ coef) / sweep.factor[0, 0]
        new_residual = compress_rows(jnp.vstack([residual, rotated - projected]), is_full)
        truncated = (
            new_factor,
            new_basis,
            projected,
            new_residual,
            rank,
            DoubleDouble.convert(jnp.vstack([level, coef])),
        )
        return select_tree(rank < p, truncated, state)

    state = factor, basis, sweep.factor[1:, q:], residual, jnp.int32(p), sweep.solution
    if p:
        state = run_if(
            may_be_singular(basis, tolerances) & jnp.isfinite(diagonal).all(), truncate, state
        )
    new_factor, new_basis, projected, new_residual, rank, solution = state

    coef = solution.high[1:]
    kept_basis = jnp.where(jnp.arange(p) < rank, new_basis, 0)
    term_sizes = measure_terms(norms, coef)
    basis_norms = jnp.sqrt(jnp.sum(kept_basis**2, axis=1))
    condition = jnp.sqrt(jnp.sum((basis_norms * norms[1:q]) ** 2))
    # A target that was computed from X has the rounding errors of a sum of p terms.
    y_epsilon = jnp.minimum(y_epsilon, FLOAT32_EPS)
    epsilons = jnp.where(
        jnp.arange(k) < q, jnp.minimum(x_epsilon, y_epsilon), y_epsilon * (1 + p / 8) ** 0.5
    )
    sizes = jnp.maximum(epsilons * bulk, FLOAT64_EPS * jnp.minimum(bulk, centered))
    residual_error = _ERROR_MARGIN * gram_error**0.5 * term_sizes
    coef_error = (_ERROR_MARGIN * gram_error * condition) * basis_norms[:, None] * term_sizes
    pivots = new_residual[0] if len(new_residual) == 1 else jnp.diag(new_residual)
    is_inaccurate = (coef_error > FLOAT64_EPS / 4 * jnp.abs(coef)).any() | (rank < p)
    is_inaccurate |= (residual_error**2 > 4 * FLOAT64_EPS * pivots**2).any()
    return ScaledSolution(
        moments.scaling,
        moments.totals,
        sums,
        ridge,
        new_factor,
        new_basis,
        projected,
        new_residual,
        rank,
        x_norms=centered[1:q],
        solution=solution,
        residual_error=residual_error,
        residual_rounding=_ULP_PER_EPS * measure_terms(sizes, coef),
        contraction=jnp.minimum(4 * (gram_error * condition + FLOAT64_EPS) * condition, 1),
        is_inaccurate=is_inaccurate & (sums.high[0] > 0) & jnp.isfinite(solution.high).all(),
    )


def factor_scatter(scatter: DoubleDouble, error: Float[Array, " m"]) -> Float[Array, "_ m"]:
    """Return residual rows with these cross-products, a matrix or its diagonal, of that `error`."""
    if len(scatter.shape) == 1:
        return jnp.sqrt(jnp.maximum(scatter.high, 0))[None]
    factor = sweep_columns(scatter, DoubleDouble.convert(jnp.zeros(0)), error).factor
    return jnp.where(error == 0, 0, factor)


@stage
def unscale_solution(scaled: ScaledSolution, model: Model, needs_next_level: Any) -> ReducedData:
    """Return the reduced data in the caller's units."""
    shift, exponents, weight_exponent = vars(scaled.scaling).values()
    q = 1 + len(scaled.basis)
    is_empty = scaled.sums.high[0] == 0
    count = jnp.where(is_empty, power_of_two(-weight_exponent), scaled.totals[0])
    root_count = jnp.sqrt(count)
    units = power_of_two(exponents)

    def unscale(x: DoubleDouble, exponent: Array) -> DoubleDouble:
        return jax.tree.map(lambda word: scale_by_power(word, exponent), x)

    offsets = unscale(scaled.sums / scaled.sums[0], exponents - exponents[0])
    mean = (offsets + shift).mask(model.intercept)
    solution = unscale(scaled.solution, exponents[q:] - exponents[:q, None])
    # The column of ones has a shift of 0. A −1 there selects the intercept about the shift.
    intercept = (solution * -shift[:q].at[0].set(-1)[:, None]).sum() + shift[q:]
    column_scale = jnp.where(jnp.arange(q - 1) < scaled.rank, root_count, 1)
    mean_precision = scale_by_power(scaled.sums.high[0] / count, 2 * exponents[0])
    totals = Totals(
        jnp.where(is_empty, 0, count * power_of_two(weight_exponent)),
        jnp.where(is_empty, 1, mean_precision),
        scaled.totals[1] / count,
        scaled.totals[2],
    )
    checked = jnp.concatenate(
        [solution.high.ravel(), scaled.residual.ravel(), scaled.sums.high, scaled.totals]
    )
    status = jnp.where(jnp.isfinite(checked).all(), 0, Status.INVALID_DATA.value)
    if not model.allows_empty_data:
        status = jnp.where(is_empty, Status.NO_DATA.value, status)
    return ReducedData(
        totals,
        basis=scaled.basis * column_scale * power_of_two(-exponents[1:q, None]),
        projected=scaled.projected / root_count * units[q:],
        residual=_zero_exact_residuals(scaled) / root_count * units[q:],
        x_scale=scaled.x_norms / root_count * units[1:q],
        rank=scaled.rank,
        factor=scaled.factor / column_scale[:, None] * units[1:q],
        x_mean=mean[1:q],
        y_mean=mean[q:],
        coef=solution.high[1:],
        intercept=intercept.high,
        status=status.astype(jnp.int32),
        needs_next_level=jnp.asarray(needs_next_level),
    )


def _zero_exact_residuals(scaled: ScaledSolution) -> Array:
    """Zero the residual of each target, or combination of targets, that is only rounding error."""
    residual = scaled.residual
    threshold = scaled.residual_rounding + scaled.residual_error
    if len(residual) == 1:
        return jnp.where(residual <= threshold, 0, residual)
    residual = jnp.where(compute_norm(residual) <= threshold, 0, residual)
    is_zero = jnp.diag(residual) == 0
    regular = residual + jnp.diag(jnp.where(is_zero, jnp.inf, 0))
    inverse = jax.lax.linalg.triangular_solve(regular, jnp.eye(len(residual)), left_side=True)
    is_dependent = ~(compute_norm(inverse * threshold[:, None]) < 1)
    return jnp.where(jnp.diag(is_dependent), 0, residual)
