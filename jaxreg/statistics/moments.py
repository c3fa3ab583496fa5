"""Level 2: the same Gram matrix, scaled by powers of two, in double-double arithmetic."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxreg.linalg.double_double import DoubleDouble, add_exactly, add_trees, compute_square_root
from jaxreg.linalg.matmul import reduce_together
from jaxreg.linalg.scaling import (
    MAX_EXPONENT,
    divide_or_zero,
    get_exponent,
    power_of_two,
    scale_by_power,
)
from jaxreg.linalg.sliced_product import GROUP_SIZE, multiply_slices, split_mantissa
from jaxreg.model.data import RegressionData
from jaxreg.runtime.chunking import is_cpu_target
from jaxreg.runtime.pytree import index_tree, pytree, replace, select_tree, static
from jaxreg.statistics.device_rows import DeviceRows, RowSource
from jaxreg.statistics.gram import Gram, GramRequest, compute_total_terms

NO_EXPONENT = -(2**16)
"""A bound on the exponent of zeros, far below any other."""
_TIE_TOLERANCE = 1e-9


@pytree
class Scaling:
    """Maps a row v of [1 X Y] to z = √(αq / 2^weight_exponent)·(v − shift) / 2^exponents."""

    shift: Float[Array, " k"]
    exponents: Int[Array, " k"]
    """0 for a column of zeros, whose derivative must not overflow."""
    weight_exponent: Int[Array, ""]
    """Always even."""

    def apply(self, block: RegressionData) -> DoubleDouble:
        """Return z for each row, as the columns of a k × n matrix."""
        block = block.cast_weights(-self.weight_exponent)
        columns = _stack_columns(block)
        shifted = add_exactly(columns.high, -self.shift[:, None])
        if 0 in block.epsilons:
            shifted += columns.low
        scaled = shifted.mask(block.is_active).scale(power_of_two(-self.exponents)[:, None])
        return scaled * compute_square_root(block.effective_weights)


def _stack_columns(block: RegressionData) -> DoubleDouble:
    """Return [1 X Y]ᵀ. Only large integers need the low word."""
    parts = [DoubleDouble.convert(x) for x in (jnp.ones((len(block.Y), 1)), block.X, block.Y)]
    columns = jax.tree.map(lambda *words: jnp.vstack([word.T for word in words]), *parts)
    return columns if 0 in block.epsilons else DoubleDouble.convert(columns.high)


@pytree
class Moments:
    """The fields of `Gram` for the scaled rows z. They are linear in the weights."""

    scaling: Scaling
    totals: Float[Array, " 3"]
    """The first two are divided by 2^weight_exponent."""
    cross: DoubleDouble
    tail: DoubleDouble
    largest: Float[Array, " k"]
    """Each column's largest weighted entry, neither shifted nor divided by 2^exponents."""
    bulk: Float[Array, " k"]
    """The norm of its other entries. A fit can absorb the rounding error of one, but not theirs."""
    epsilons: Float[Array, " 2"]
    feature_count: int = static()

    @property
    def diagonal(self) -> Float[Array, " k"]:
        return jnp.concatenate([jnp.diag(self.cross.high), self.tail.high])

    @property
    def count_exponent(self) -> Array:
        """The `weight_exponent` at which the sum of the weights would be between 1/4 and 1."""
        return self.scaling.weight_exponent + round_up_to_even(get_exponent(self.totals[0]))

    @classmethod
    def from_gram(cls, gram: Gram, request: GramRequest, epsilons: tuple[float, float]) -> Moments:
        """Scale a Gram matrix whose entries are far from overflow and underflow."""
        diagonal, r = gram.diagonal, len(gram.cross)
        shift = jnp.concatenate([jnp.zeros(1), request.x_shift, request.y_shift])
        weight_exponent = round_up_to_even(get_exponent(gram.totals[0]))
        root_scale = power_of_two(-weight_exponent >> 1)
        exponents = get_exponent(jnp.sqrt(diagonal) * root_scale)
        factors = power_of_two(-exponents) * root_scale
        squares = diagonal + shift * (2 * gram.cross[0] + shift * diagonal[0])
        return cls(
            Scaling(shift, exponents, weight_exponent),
            scale_totals(gram.totals, -weight_exponent),
            DoubleDouble.convert(gram.cross * factors[:r, None] * factors),
            DoubleDouble.convert(gram.tail * factors[r:] ** 2),
            largest=jnp.zeros_like(shift),
            bulk=jnp.sqrt(jnp.abs(squares)) * root_scale,
            epsilons=jnp.array(epsilons),
            feature_count=len(request.x_shift),
        )

    def to_gram(self, has_shift: bool) -> tuple[Gram, GramRequest]:
        """Return the float64 Gram matrix, about 0 unless `has_shift`.

        It may overflow. If moving it to 0 would cancel digits, its weight is NaN.
        """
        (r, k), q, shift = self.cross.shape, 1 + self.feature_count, self.scaling.shift
        units = power_of_two(self.scaling.exponents + (self.scaling.weight_exponent >> 1))
        units = jax.lax.optimization_barrier(units)
        totals = scale_totals(self.totals, self.scaling.weight_exponent)
        cross, tail = self.cross.high * units[:r, None] * units, self.tail.high * units[r:] ** 2
        gram = Gram(totals, cross, tail)
        if not has_shift:
            gram, shift = gram.move(shift), jnp.zeros(k)
            is_accurate = (self.diagonal * units**2 <= 4 * gram.diagonal).all()
            gram = replace(gram, totals=jnp.where(is_accurate, totals, jnp.nan))
        return gram, GramRequest(shift[1:q], shift[q:], r == k, "single")

    def rescale(self, scaling: Scaling) -> Moments:
        """Return the moments of the same rows under another `scaling`."""
        old, r = self.scaling, self.cross.shape[0]
        root_exponent = (old.weight_exponent - scaling.weight_exponent) >> 1
        # The new z is factors·z + offsets·z₀. Either can overflow where it multiplies only zeros.
        factors = power_of_two(
            jnp.minimum(old.exponents + root_exponent - scaling.exponents, MAX_EXPONENT)
        )
        offsets = jax.tree.map(
            lambda word: scale_by_power(word, old.exponents[0] + root_exponent - scaling.exponents),
            add_exactly(old.shift, -scaling.shift),
        )
        # Without the barriers, XLA would recompute these vectors for each entry of the matrix.
        factors, offsets = jax.lax.optimization_barrier(
            (factors, offsets.mask(~jnp.isinf(offsets.high)))
        )
        sums = self.cross[0].scale(factors)
        sums, shifted_sums = jax.lax.optimization_barrier((sums, sums + offsets * self.cross[0, 0]))
        cross = self.cross.scale(factors).scale(factors[:r, None]) + offsets[:r, None] * sums
        tail = (
            self.tail.scale(factors[r:]).scale(factors[r:])
            + offsets[r:] * (sums + shifted_sums)[r:]
        )
        return Moments(
            scaling,
            scale_totals(self.totals, 2 * root_exponent),
            cross + shifted_sums[:r, None] * offsets,
            tail,
            self.largest * power_of_two(root_exponent),
            self.bulk * power_of_two(root_exponent),
            self.epsilons,
            self.feature_count,
        )

    def bound_exponents(self, shift: Array, weight_exponent: Array) -> Int[Array, " k"]:
        """Return exponents at which `rescale` to this shift and weight scale cannot overflow."""
        old = self.scaling
        is_moved = (old.shift != shift) & (self.diagonal[0] != 0)
        norm_exponents = old.exponents + ((get_exponent(self.diagonal) + 1) >> 1)
        moved = jnp.where(
            is_moved, get_exponent(old.shift - shift) + norm_exponents[0], NO_EXPONENT
        )
        exponents = jnp.maximum(jnp.where(self.diagonal == 0, NO_EXPONENT, norm_exponents), moved)
        return exponents + ((old.weight_exponent - weight_exponent) >> 1)


def clip_exponents(exponents: Array) -> Array:
    """Return valid `Scaling.exponents`, with 0 in place of `NO_EXPONENT`."""
    return jnp.where(
        exponents < NO_EXPONENT // 2, 0, jnp.clip(exponents, -MAX_EXPONENT, MAX_EXPONENT)
    )


def accumulate_moments(source: RowSource, is_full: bool) -> Moments:
    is_full = is_full or source.shape[2] == 1
    return source.reduce(_compute_full_moments if is_full else _compute_moments, merge_moments)


def _compute_full_moments(rows: DeviceRows) -> Moments:
    return _compute_moments(rows, is_full=True)


def _compute_moments(rows: DeviceRows, is_full: bool = False) -> Moments:
    """Return the moments about the row of maximum weight, whose weight then magnifies no error."""
    data, (_, p, m) = rows.get_all(), rows.shape
    r = 1 + p + m * is_full
    if len(data.Y) == 1 and 0 not in data.epsilons:
        return _compute_row_moments(data, r)
    weight_exponent = round_up_to_even(get_exponent(data.cast_weights().counts.max()))
    weights = data.cast_weights(-weight_exponent).effective_weights
    heaviest = rows.get_block(jax.lax.argmax(weights, 0, jnp.int32), 1)
    shift = jnp.concatenate(
        [jnp.zeros(1), heaviest.X[0].astype(float), heaviest.Y[0].astype(float)]
    )
    is_empty = weights.max() == 0
    shift = jnp.where(is_empty, 0, shift)
    weight_exponent = jnp.where(is_empty, 0, weight_exponent)

    def compute_magnitudes(block: RegressionData, shift: Array) -> Float[Array, "k n"]:
        block = block.cast_weights(-weight_exponent)
        columns = _stack_columns(block)
        distances = jnp.abs(columns.high - shift[:, None] + columns.low)
        return jnp.where(block.is_active, distances, 0) * jnp.sqrt(block.effective_weights)

    def find_maxima(block: RegressionData) -> list[Array]:
        magnitudes = [compute_magnitudes(block, origin) for origin in (shift, 0 * shift)]
        return reduce_together(jax.lax.max, magnitudes)

    spread, largest = rows.reduce_blocks(find_maxima, functools.partial(jax.tree.map, jnp.maximum))
    scaling = Scaling(shift, jnp.where(spread == 0, 0, get_exponent(spread)), weight_exponent)

    def compute_block_sums(block: RegressionData) -> tuple[Any, ...]:
        slices = split_mantissa(scaling.apply(block), 1.0)
        cross = multiply_slices(index_tree(slices, slice(r)), None if is_full else slices)
        tail = multiply_slices(index_tree(slices, slice(r, None)), is_diagonal=True)
        counts = block.cast_weights().counts
        terms = compute_total_terms(block.cast_weights(-weight_exponent), counts)
        ratios = compute_magnitudes(block, 0 * shift) * divide_or_zero(1, largest)[:, None]
        is_largest = ratios > 1 - _TIE_TOLERANCE
        size_terms = [is_largest.astype(float), jnp.where(is_largest, 0, ratios**2)]
        totals, sizes = (reduce_together(jax.lax.add, arrays) for arrays in (terms, size_terms))
        return jnp.stack(totals), cross, tail, sizes

    block_rows = GROUP_SIZE if is_cpu_target() else GROUP_SIZE * max(2**16 // (r * (1 + p + m)), 1)
    sums = rows.reduce_blocks(compute_block_sums, add_trees, block_rows=block_rows)
    totals, cross, tail, (tie_count, squares) = sums
    bulk = largest * jnp.sqrt(squares + jnp.maximum(tie_count - 1, 0))
    return Moments(scaling, totals, cross, tail, largest, bulk, jnp.array(data.epsilons), p)


def _compute_row_moments(data: RegressionData, r: int) -> Moments:
    """Return the moments of one row about itself, where all but its weight are 0."""
    counts, is_active = data.cast_weights().counts, data.is_active[0]
    weight_exponent = jnp.where(is_active, round_up_to_even(get_exponent(counts[0])), 0)
    data = data.cast_weights(-weight_exponent)
    weight, row = data.effective_weights[0], _stack_columns(data).high[:, 0]
    row, k = jnp.where(is_active, row, 0), len(row)
    is_first = jnp.arange(k) == 0
    exponent = jnp.where(is_active, get_exponent(weight) >> 1, 0)
    corner = jnp.where(jnp.isfinite(row).all(), scale_by_power(weight, -2 * exponent), jnp.nan)
    return Moments(
        Scaling(jnp.where(is_first, 0, row), jnp.where(is_first, exponent, 0), weight_exponent),
        jnp.concatenate(compute_total_terms(data, counts)),
        DoubleDouble.convert(jnp.where(is_first[:r, None] & is_first, corner, 0)),
        DoubleDouble.convert(jnp.zeros(k - r)),
        largest=jnp.abs(row) * jnp.sqrt(weight),
        bulk=jnp.zeros(k),
        epsilons=jnp.array(data.epsilons),
        feature_count=data.X.shape[1],
    )


def merge_moments(a: Moments, b: Moments, shift_dtype: Any = jnp.float64) -> Moments:
    """Return the moments of the rows of both, about their mean rounded to fit `shift_dtype`."""
    scaling = _choose_common_scaling(*jax.lax.stop_gradient((a, b)), shift_dtype)
    return add_moments(a, b, jax.lax.optimization_barrier(scaling))


def add_moments(a: Moments, b: Moments, scaling: Scaling) -> Moments:
    """Return the moments of the rows of both under `scaling`, which are linear in each."""
    pair = jax.lax.optimization_barrier(jax.tree.map(lambda *x: jnp.stack(x), a, b))
    both = jax.lax.optimization_barrier(jax.vmap(Moments.rescale, (0, None))(pair, scaling))
    a, b = index_tree(both, 0), index_tree(both, 1)
    return Moments(
        scaling,
        a.totals + b.totals,
        a.cross + b.cross,
        a.tail + b.tail,
        *jax.lax.stop_gradient(merge_sizes(a.largest, a.bulk, b.largest, b.bulk)),
        jnp.maximum(a.epsilons, b.epsilons),
        a.feature_count,
    )


def merge_sizes(
    largest: Array, bulk: Array, other_largest: Array, other_bulk: Array
) -> tuple[Array, Array]:
    """Return `Moments.largest` and `Moments.bulk` of two sets of rows."""
    parts = bulk, other_bulk, jnp.minimum(largest, other_largest)
    scale = power_of_two(-get_exponent(functools.reduce(jnp.maximum, parts)))
    return jnp.maximum(largest, other_largest), jnp.sqrt(
        sum((a * scale) ** 2 for a in parts)
    ) / scale


def _choose_common_scaling(a: Moments, b: Moments, shift_dtype: Any) -> Scaling:
    bounds = (jnp.where(m.diagonal[0] == 0, NO_EXPONENT, m.count_exponent) for m in (a, b))
    weight_exponent = clip_exponents(jnp.maximum(*bounds))

    def compute_mean_and_weight(moments: Moments) -> tuple[Array, Array]:
        sums, old = moments.cross.high[0], moments.scaling
        offsets = scale_by_power(divide_or_zero(sums, sums[0]), old.exponents - old.exponents[0])
        exponent = 2 * old.exponents[0] + old.weight_exponent - weight_exponent
        return old.shift + offsets.at[0].set(0), sums[0] * power_of_two(exponent)

    pair = compute_mean_and_weight(a), compute_mean_and_weight(b)
    is_ordered = pair[0][1] >= pair[1][1]
    (mean, weight), (other_mean, other_weight) = select_tree(is_ordered, pair, pair[::-1])
    shift = mean + (other_mean - mean) * divide_or_zero(other_weight, weight + other_weight)
    high, low = DoubleDouble.convert(shift).split_into_words(shift_dtype, 2)
    shift = shift if shift_dtype == jnp.float64 else high.astype(float) + low.astype(float)
    shift = jax.lax.optimization_barrier(shift)
    exponents = jnp.maximum(*(m.bound_exponents(shift, weight_exponent) for m in (a, b)))
    return Scaling(shift, clip_exponents(exponents), weight_exponent)


def round_up_to_even(exponent: Array) -> Array:
    return exponent + (exponent & 1)


def scale_totals(totals: Array, exponent: Array) -> Array:
    return totals * jnp.stack([power_of_two(exponent)] * 2 + [jnp.ones(())])
