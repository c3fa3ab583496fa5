"""Level 1: Cholesky on the float64 Gram matrix, and an estimate of the digits that it loses.

A *loss* is the factor by which rounding errors are magnified.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.linalg.cholesky import compute_max_inflation, invert_cholesky
from jaxreg.linalg.double_double import add_exactly
from jaxreg.linalg.matmul import matmul, max_axis, multiply_columns, sum_axis
from jaxreg.model.model import Model
from jaxreg.model.params import get_diagonal
from jaxreg.model.priors.quadratic import apply_penalty, expand_penalty
from jaxreg.model.reduced import ReducedData, Totals
from jaxreg.runtime.dtypes import FLOAT32_EPS
from jaxreg.runtime.host_transfer import stage
from jaxreg.statistics.gram import Gram, GramRequest


class LossLimits(NamedTuple):
    coef: float
    noise: float


FLOAT64_LIMITS = LossLimits(2.0**10, 2.0**15)
"""About 12 digits remain in the coefficients, and 11 in the noise."""
FLOAT32_LIMITS = LossLimits(2.0**26, 2.0**26)
"""The error is an eighth of float32's rounding."""

_ROUNDING_MARGIN = 2.0**12  # within this factor of the data's rounding, level 2 judges the rank
_MIN_SQUARE, _MAX_SQUARE = 2.0**-500, 2.0**500


def get_loss_limits(dtype: np.dtype) -> LossLimits:
    return FLOAT64_LIMITS if dtype == jnp.float64 else FLOAT32_LIMITS


@stage
def factor_gram(
    gram: Gram,
    request: GramRequest,
    model: Model,
    epsilons: tuple[float, float],
    limits: LossLimits,
) -> ReducedData:
    """Solve the normal equations. The result needs level 2 if a loss exceeds its limit."""
    x_shift = request.x_shift
    y_shift = request.y_shift
    p, m = (len(request.x_shift), len(request.y_shift))
    is_full, count = model.noise.couples_targets(m), gram.totals[0]
    cross = gram.cross * (1 / count)
    weight, x_sums, y_sums = cross[0, 0], cross[0, 1 : 1 + p], cross[0, 1 + p :]
    x_offset, y_offset = (sums * (model.intercept / weight) for sums in (x_sums, y_sums))
    xx = cross[1 : 1 + p, 1 : 1 + p]
    yy = cross[1 + p :, 1 + p :] if request.is_full else gram.tail / count
    yy = yy if is_full else get_diagonal(yy)
    xy, prior = cross[1 : 1 + p, 1 + p :], model.prior_terms
    if (penalty := prior.get_ridge_penalty()) is not None:
        penalty = penalty * (1 / count if prior.is_absolute else weight)
        xx += expand_penalty(penalty, p)
        if (mean := prior.get_mean(p, m)) is not None:
            penalised_mean = apply_penalty(penalty, mean)
            xy, yy = xy + penalised_mean, yy + multiply_columns(mean, penalised_mean, is_full)
    covariance = xx - jnp.outer(x_offset, x_sums)
    basis = invert_cholesky(covariance)
    projected = matmul(basis.T, xy - jnp.outer(x_offset, y_sums))
    coef = matmul(basis, projected)
    scatter = (
        yy
        - multiply_columns(y_offset[None], y_sums[None], is_full)
        - multiply_columns(projected, projected, is_full)
    )
    inverse = invert_cholesky(scatter) if is_full else 1 / scatter
    x_mean, y_mean = add_exactly(x_shift, x_offset), add_exactly(y_shift, y_offset)
    intercept = y_mean.high - matmul(x_mean.high, coef)

    # The squared size of the terms that cancel in each pivot, and of their rounding in the data.
    x_terms = jnp.diag(xx)
    y_terms = jnp.maximum(get_diagonal(yy), sum_axis(x_terms[:, None] * coef**2))
    offset_terms = sum_axis(jnp.abs(x_mean.high[:, None] * coef))
    x_rounding = epsilons[0] ** 2 * (weight * x_mean.high**2 + x_terms) * _ROUNDING_MARGIN
    y_epsilon = jnp.minimum(epsilons[1], FLOAT32_EPS)
    y_rounding = (
        y_epsilon**2
        * (weight * (jnp.abs(y_mean.high) + offset_terms) ** 2 + y_terms)
        * _ROUNDING_MARGIN
    )
    intercept_loss = jnp.maximum(
        max_axis(offset_terms / (jnp.abs(intercept) + jnp.sqrt(y_terms / weight))), 1
    )
    x_loss = compute_max_inflation(x_terms * (intercept_loss / limits.coef) + x_rounding, basis)
    y_sizes = y_terms / limits.noise + y_rounding
    if is_full:
        y_loss = compute_max_inflation(y_sizes, inverse)
    else:
        y_loss = max_axis(jnp.abs(y_sizes * inverse))
    squares = jnp.concatenate([x_terms, y_terms, weight[None]]) * count
    range_loss = max_axis(jnp.maximum(squares * (1 / _MAX_SQUARE), _MIN_SQUARE / squares))
    is_accurate = (x_loss <= 1) & (y_loss <= 1) & (range_loss <= 1) & jnp.isfinite(gram.totals[1])
    is_accurate &= (count > 0) & (weight > 0) & (get_diagonal(scatter) > 0).all()
    return ReducedData(
        Totals(count, weight, gram.totals[1] / count, gram.totals[2]),
        basis=basis,
        projected=projected,
        residual=jnp.triu(inverse.T @ scatter) if is_full else jnp.sqrt(scatter)[None],
        x_scale=jnp.sqrt(jnp.diag(covariance)),
        rank=jnp.int32(p),
        factor=jnp.triu(matmul(basis.T, covariance)),
        x_mean=x_mean,
        y_mean=y_mean,
        coef=coef,
        intercept=intercept,
        status=jnp.int32(0),
        # Without the barrier, XLA would repeat the estimate for each result that a failure masks.
        needs_next_level=jax.lax.optimization_barrier(~is_accurate),
    )
