"""`SufficientStats`: moments in the working dtype, which can be stored, added and traced."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxreg.errors import InputError
from jaxreg.linalg.double_double import DoubleDouble
from jaxreg.model.arrays import convert_to_array
from jaxreg.model.names import Names
from jaxreg.runtime.control_flow import is_tracing, run_shortcut
from jaxreg.runtime.dispatch import dispatch, to_numpy
from jaxreg.runtime.host_transfer import make_writable, stage
from jaxreg.runtime.pytree import Batched, convert_flags, pytree, replace, static
from jaxreg.runtime.versioned_state import public
from jaxreg.statistics.moments import Moments, Scaling, add_moments, merge_moments
from jaxreg.statistics.updates import can_add_row, compute_increments, convert_to_row, scale_weights

_WORD_COUNT = 3


@public
@pytree
class SufficientStats(Batched):
    """All that a fit needs from some rows, in a size that does not depend on their number.

    `a + b` summarises the rows of both, and `sum(pieces)` those of all. `factor * a` multiplies
    every weight. Leading axes are a batch, which `a[i]` indexes and the operators broadcast.
    """

    words: Float[Array, "*batch 3 size"]
    """The real fields of `Moments`, flattened, as sums of three words. With x64 off JAX rounds
    float64 words, which then are valid float32 statistics of the same rows."""
    exponents: Int[Array, "*batch k+1"]
    has_precision: Array
    feature_count: int = static()
    target_shape: tuple[int, ...] = static()
    is_full: bool = static()
    """Whether the cross-products of the targets are included."""
    names: Names = static(default=Names())
    has_weights: Array | None = None
    """None if that was not recorded."""

    __array_ufunc__: ClassVar = None  # so that `array * stats` calls `__rmul__`

    @classmethod
    def pack(
        cls, moments: Moments, dtype: Any, has_precision: Any, target_shape: tuple[int, ...]
    ) -> SufficientStats:
        r, k = moments.cross.shape
        words, exponents = _split_words(*_flatten_moments(moments), dtype)
        return cls(
            words,
            exponents,
            jnp.asarray(has_precision),
            moments.feature_count,
            target_shape,
            r == k,
        )

    def unpack(self) -> Moments:
        flat = DoubleDouble.join_words(self.words)
        k = len(self.exponents) - 1
        r = k if self.is_full else 1 + self.feature_count
        ends = np.cumsum([3, r * k, k - r, k, k, k, 2])
        totals, cross, tail, *constants = (
            flat[a:b] for a, b in zip([0, *ends], ends, strict=False)
        )
        shift, largest, bulk, epsilons = jax.lax.stop_gradient([part.high for part in constants])
        cross = jax.tree.map(lambda word: word.reshape(r, k), cross)
        scaling = Scaling(shift, self.exponents[:-1], self.exponents[-1])
        return Moments(
            scaling, totals.high, cross, tail, largest, bulk, epsilons, self.feature_count
        )

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.words.shape[:-2]

    @property
    def shape(self) -> tuple[int, int, int]:
        return 0, self.feature_count, math.prod(self.target_shape)

    @property
    def count(self) -> Any:
        """The sum of the weights."""
        return dispatch(_compute_count, self.words, self.exponents)

    def __add__(self, other: SufficientStats) -> SufficientStats:
        if not isinstance(other, SufficientStats):
            return NotImplemented
        if self._describe() != other._describe():
            raise InputError(
                f"cannot add summaries of {self._describe()} and of {other._describe()}"
            )
        names = self.names.merge(other.names)
        _check_broadcast("cannot add batches", self.batch_shape, other.batch_shape)
        operands = (replace(stats, names=Names()) for stats in (self, other))
        total = dispatch(_add_stats, *operands, surrogate=_approximate_sum, is_loop_step=True)
        return convert_flags(replace(make_writable(total), names=names))

    def __mul__(self, factor: Any) -> SufficientStats:
        """Multiply every weight by `factor`, which is one number or one per element of a batch."""
        if isinstance(factor, SufficientStats):
            return NotImplemented
        factor = convert_to_array("factor", factor)
        _check_broadcast("cannot multiply factors and a batch", factor.shape, self.batch_shape)
        if not is_tracing() and not np.all(((value := to_numpy(factor)) >= 0) & (value < np.inf)):
            reason = f"the factor of the weights must be finite and at least 0, not {factor}"
            raise InputError(reason, parameter="factor")
        scaled = dispatch(
            _scale_stats,
            replace(self, names=Names()),
            factor,
            surrogate=_approximate_product,
            is_loop_step=True,
        )
        return convert_flags(replace(make_writable(scaled), names=self.names))

    __rmul__ = __mul__

    def __radd__(self, other: int) -> SufficientStats:
        return self if other == 0 else NotImplemented

    def _describe(self) -> str:
        noise = " with full noise" if self.is_full and math.prod(self.target_shape) > 1 else ""
        return f"{self.feature_count} features and targets of shape {self.target_shape}{noise}"


@stage
def _compute_count(words: Array, exponents: Array) -> Array:
    return words[..., 0].astype(float).sum(-1) * jnp.ldexp(1.0, exponents[..., -1])


def _check_broadcast(reason: str, first: tuple[int, ...], second: tuple[int, ...]) -> None:
    try:
        np.broadcast_shapes(first, second)
    except ValueError:
        raise InputError(f"{reason} of shapes {first} and {second}") from None


def _map_batch(function: Callable[..., Any], *operands: Any) -> Any:
    """Return `function` of each element of statistics and factors, whose batches broadcast."""
    shapes = [a.batch_shape if isinstance(a, SufficientStats) else a.shape for a in operands]
    batch_shape = np.broadcast_shapes(*shapes)
    if not batch_shape:
        return function(*operands)
    is_outermost = [len(shape) == len(batch_shape) for shape in shapes]
    operands, axes = zip(
        *(
            (a, None) if not flag else (a, 0) if len(a) == batch_shape[0] else (a[0], None)
            for a, flag in zip(operands, is_outermost, strict=True)
        ),
        strict=True,
    )
    return jax.vmap(lambda *members: _map_batch(function, *members), axes)(*operands)


def _flatten_moments(moments: Moments) -> tuple[DoubleDouble, Array]:
    """Return the real fields as one vector, on which XLA uses SIMD, and the exponents."""
    scaling = moments.scaling
    sums = moments.totals, moments.cross, moments.tail
    constants = scaling.shift, moments.largest, moments.bulk, moments.epsilons
    parts = map(DoubleDouble.convert, (*sums, *constants))
    flat = jax.tree.map(lambda *words: jnp.concatenate([word.ravel() for word in words]), *parts)
    return jax.lax.optimization_barrier(flat), jnp.append(
        scaling.exponents, scaling.weight_exponent
    )


def _split_words(flat: DoubleDouble, exponents: Array, dtype: Any) -> tuple[Array, Array]:
    return jnp.stack(flat.split_into_words(dtype, _WORD_COUNT)), exponents


def _replace_moments(stats: SufficientStats, moments: Moments) -> SufficientStats:
    words, exponents = _split_words(*_flatten_moments(moments), stats.words.dtype)
    return replace(stats, words=words, exponents=exponents)


@stage
def _add_stats(a: SufficientStats, b: SufficientStats) -> tuple[SufficientStats, None]:
    return _map_batch(_add_members, a, b), None


def _add_members(a: SufficientStats, b: SufficientStats) -> SufficientStats:
    dtype, total, added = jnp.promote_types(a.words.dtype, b.words.dtype), a.unpack(), b.unpack()
    row, weighted_row = jax.lax.optimization_barrier(convert_to_row(added, total.scaling))

    # Each branch unpacks for itself, so that only the fields that it reads are computed.
    def add_row() -> tuple[DoubleDouble, Array]:
        increments = compute_increments(a.unpack(), b.unpack(), row, weighted_row)
        return DoubleDouble.join_words(a.words) + _flatten_moments(increments)[0], a.exponents

    def merge() -> tuple[DoubleDouble, Array]:
        return _flatten_moments(merge_moments(a.unpack(), b.unpack(), dtype))

    is_row = can_add_row(total, added, row.high * weighted_row.high)
    words, exponents = _split_words(*run_shortcut(is_row, add_row, merge), dtype)
    is_recorded = a.has_weights is not None and b.has_weights is not None
    return replace(
        a,
        words=words,
        exponents=exponents,
        has_precision=a.has_precision | b.has_precision,
        has_weights=a.has_weights | b.has_weights if is_recorded else None,  # type: ignore[operator]
    )


def _approximate_sum(
    total: SufficientStats, _: None, a: SufficientStats, b: SufficientStats
) -> SufficientStats:
    """Return the sum at the scaling of `total`, which is differentiable in any entry of `b`."""

    def add(total: SufficientStats, a: SufficientStats, b: SufficientStats) -> SufficientStats:
        return _replace_moments(total, add_moments(a.unpack(), b.unpack(), total.unpack().scaling))

    return _map_batch(add, total, a, b)


@stage
def _scale_stats(stats: SufficientStats, factor: Array) -> tuple[SufficientStats, None]:
    return _map_batch(_scale_member, stats, factor), None


def _approximate_product(
    product: SufficientStats, _: None, stats: SufficientStats, factor: Array
) -> SufficientStats:
    """Return the product again, outside its `SmallCall`, which JAX cannot transpose."""
    return _map_batch(_scale_member, stats, factor)


def _scale_member(stats: SufficientStats, factor: Array) -> SufficientStats:
    is_hidden = (factor == 0) & ~jnp.isfinite(stats.words[0]).all()  # as a weight of 0 hides a NaN
    words, exponents = (jnp.where(is_hidden, 0, a) for a in (stats.words, stats.exponents))
    moments = replace(stats, words=words, exponents=exponents).unpack()
    scaled = _replace_moments(stats, scale_weights(moments, factor.astype(float)))
    return replace(scaled, has_weights=None if stats.has_weights is None else jnp.bool(True))
