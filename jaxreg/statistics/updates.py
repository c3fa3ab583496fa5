"""The two steps of a recursive fit: multiplying the weights of `Moments`, and adding one row."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Scalar

from jaxreg.linalg.double_double import DoubleDouble, add_exactly, multiply_unnormalized
from jaxreg.linalg.scaling import MAX_EXPONENT, get_exponent, power_of_two, scale_by_power
from jaxreg.runtime.pytree import replace
from jaxreg.statistics.moments import Moments, Scaling, merge_sizes, round_up_to_even, scale_totals

_MIN_WEIGHT_EXPONENT = -1074  # a smaller sum of weights is 0 in float64
_MAX_DIAGONAL = 2.0**24  # within this factor of 1, no float32 word overflows or underflows


def scale_weights(moments: Moments, factor: Scalar) -> Moments:
    """Return the moments with every weight multiplied by `factor`, or NaN if that is negative."""
    constant, old = jax.lax.stop_gradient(factor), moments.scaling.weight_exponent
    # The exponent absorbs the factor's, so that repeated products neither underflow nor overflow.
    exponent = moments.count_exponent + round_up_to_even(get_exponent(constant) - 1)
    is_empty = (constant == 0) | (moments.totals[0] == 0)
    new = jnp.where(is_empty, 0, jnp.clip(exponent, -MAX_EXPONENT, MAX_EXPONENT))
    ratio = jnp.where(
        is_empty | (exponent > _MIN_WEIGHT_EXPONENT), scale_by_power(factor, old - new), 0
    )
    ratio = jax.lax.optimization_barrier(jnp.where(constant >= 0, ratio, jnp.nan))
    root = jnp.sqrt(jax.lax.stop_gradient(ratio))
    is_fractional = (moments.totals[2] > 0) | (constant != jnp.floor(constant))
    return replace(
        moments,
        scaling=replace(moments.scaling, weight_exponent=new),
        totals=jnp.append(moments.totals[:2] * ratio, is_fractional & ~is_empty),
        cross=moments.cross * ratio,
        tail=moments.tail * ratio,
        largest=moments.largest * root,
        bulk=moments.bulk * root,
    )


def convert_to_row(added: Moments, scaling: Scaling) -> tuple[DoubleDouble, DoubleDouble]:
    """Return the shift of `added` as a row under `scaling`, without and with its weight."""
    own = added.scaling
    exponent = own.weight_exponent - scaling.weight_exponent + 2 * own.exponents[0]
    row = add_exactly(own.shift, jnp.where(jnp.arange(len(own.shift)) == 0, 1, -scaling.shift))
    row, weight = jax.lax.optimization_barrier(
        (
            row.scale(power_of_two(-scaling.exponents)),
            added.cross[0, 0].scale(power_of_two(exponent)),
        )
    )
    return row, multiply_unnormalized(row, weight)


def can_add_row(total: Moments, added: Moments, squares: Float[Array, " k"]) -> Bool[Array, ""]:
    """Return whether `added` is one row, and the scaling of `total` also suits their sum.

    `squares` is what the row adds to the diagonal.
    """
    sums, diagonal = total.cross.high[0], total.diagonal
    is_in_range = (diagonal + squares < _MAX_DIAGONAL) & (diagonal > 1 / _MAX_DIAGONAL)
    is_constant = (diagonal == 0) & (added.scaling.shift == total.scaling.shift)
    # The shift stays near the mean if it is so now, and the row has at most half the weight.
    is_centered = (2 * sums**2 <= sums[0] * diagonal) & (added.diagonal == 0)
    exponent = added.scaling.weight_exponent - total.scaling.weight_exponent
    count = total.totals[0] + added.totals[0] * power_of_two(exponent)
    is_light = is_in_range & (squares <= diagonal) & (count < _MAX_DIAGONAL)
    is_first = jnp.arange(len(sums)) == 0
    return jnp.where(is_first, is_light, is_centered & (is_in_range | is_constant)).all()


def compute_increments(
    total: Moments, added: Moments, row: DoubleDouble, weighted_row: DoubleDouble
) -> Moments:
    """Return what one row adds to each real field of `total`, whose scaling is kept.

    That is one outer product, where a merge takes four.
    """
    r, exponent = (
        total.cross.shape[0],
        added.scaling.weight_exponent - total.scaling.weight_exponent,
    )
    root = power_of_two(exponent >> 1)
    largest, bulk = merge_sizes(total.largest, total.bulk, added.largest * root, added.bulk * root)
    return Moments(
        replace(total.scaling, shift=jnp.zeros_like(bulk)),
        scale_totals(added.totals, exponent),
        jax.lax.optimization_barrier(multiply_unnormalized(weighted_row[:r, None], row)),
        multiply_unnormalized(weighted_row[r:], row[r:]),
        largest - total.largest,
        bulk - total.bulk,
        jnp.maximum(added.epsilons - total.epsilons, 0),
        total.feature_count,
    )
