"""Double-double arithmetic: a number as the unevaluated sum of two floats, about 32 digits."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxreg.runtime.pytree import pytree

_MIN_SPLIT = 2.0**-900


@pytree
class DoubleDouble:
    """The number high + low, where `high` is that sum rounded. Operators broadcast."""

    high: Array
    low: Array

    @classmethod
    def convert(cls, x: Any) -> DoubleDouble:
        """Return `x`, a float or an integer of up to 64 bits, exactly."""
        if isinstance(x, DoubleDouble):
            return x
        x = jnp.asarray(x)
        if x.dtype in (jnp.int64, jnp.uint64):
            return add_exactly((x >> 32 << 32).astype(float), (x & 0xFFFFFFFF).astype(float))
        return cls(x.astype(float), jnp.zeros(x.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.high.shape

    @property
    def T(self) -> DoubleDouble:
        return DoubleDouble(self.high.T, self.low.T)

    def __getitem__(self, index: Any) -> DoubleDouble:
        return DoubleDouble(self.high[index], self.low[index])

    def __neg__(self) -> DoubleDouble:
        return DoubleDouble(-self.high, -self.low)

    def __add__(self, other: Any) -> DoubleDouble:
        return _add(self, DoubleDouble.convert(other))

    def __sub__(self, other: Any) -> DoubleDouble:
        return self + -other

    def __mul__(self, other: Any) -> DoubleDouble:
        return _multiply(self, DoubleDouble.convert(other))

    def __truediv__(self, other: DoubleDouble) -> DoubleDouble:
        quotient = self.high / other.high
        return _normalize(quotient, (self - other * quotient).high / other.high)

    def scale(self, factor: Any) -> DoubleDouble:
        """Multiply by `factor`, which is 0 or a power of two, so that nothing is rounded."""
        return DoubleDouble(self.high * factor, self.low * factor)

    def mask(self, condition: Any) -> DoubleDouble:
        """Return the elements where `condition` is true, and 0 elsewhere."""
        return DoubleDouble(jnp.where(condition, self.high, 0), jnp.where(condition, self.low, 0))

    def sum(self, axis: int = 0) -> DoubleDouble:
        if self.shape[axis] == 1:
            return DoubleDouble(self.high.squeeze(axis), self.low.squeeze(axis))
        total = jax.lax.reduce(self, DoubleDouble(0.0, 0.0), _accumulate, (axis,))  # type: ignore[arg-type]
        return add_exactly(total.high, total.low)

    def split_into_words(self, dtype: Any, word_count: int) -> list[Array]:
        """Return up to three arrays of `dtype`, largest first, whose sum approximates this.

        Rounding three float64 words to float32 gives the three float32 words.
        """
        first, size = _round_mantissa(self.high), jnp.abs(self.high)
        if dtype == jnp.float64:  # outside this range, a word would underflow or overflow
            first = jnp.where((size > _MIN_SPLIT) & (size < 1 / _MIN_SPLIT), first, self.high)
        second = _round_mantissa(self.high - first)
        third = (self.high - first - second) + self.low
        return [word.astype(dtype) for word in (first, second, third)[:word_count]]

    @classmethod
    def join_words(cls, words: Array) -> DoubleDouble:
        """The inverse of `split_into_words`, for three words along the first axis."""
        first, second, third = words.astype(float)
        return _normalize(force_rounding(first + second), third)


@jax.custom_jvp
def _round_mantissa(x: Array) -> Array:
    """Round float64 `x` to float32's 24 bits. This is cheaper than `reduce_precision`."""
    bits = jax.lax.bitcast_convert_type(x, jnp.int64)
    return jax.lax.bitcast_convert_type((bits + 2**28) & -(2**29), jnp.float64)


_round_mantissa.defjvps(lambda tangent, *_: jax.lax.reduce_precision(tangent, 11, 23))


def force_rounding(x: Array) -> Array:
    """Return `x`, opaque to the compiler, which would otherwise fuse or cancel its rounding."""
    return jax.lax.select(x == x, x, jnp.full_like(x, jnp.nan))


@jax.jit(inline=True)
def add_exactly(a: Array, b: Array) -> DoubleDouble:
    """Return a + b without error, by Knuth's TwoSum."""
    total = force_rounding(a + b)
    from_b = total - a
    return DoubleDouble(total, (a - (total - from_b)) + (b - from_b))


def compute_square_root(x: Array) -> DoubleDouble:
    root = jnp.sqrt(x)
    return DoubleDouble(root, jnp.where(root > 0, jax.lax.fma(root, root, -x) / (-2 * root), 0))


def _normalize(large: Array, small: Array) -> DoubleDouble:
    total = force_rounding(large + small)
    return DoubleDouble(total, small - (total - large))


def _accumulate(a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    total = add_exactly(a.high, b.high)
    return DoubleDouble(total.high, total.low + (a.low + b.low))


@jax.jit(inline=True)
def _add(a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    total = _accumulate(a, b)
    return _normalize(total.high, total.low)


def multiply_unnormalized(a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    """Return a·b with a `high` that may not be the rounded sum, which suffices for a summand."""
    product = force_rounding(a.high * b.high)
    error = jax.lax.fma(*jnp.broadcast_arrays(a.high, b.high, -product))
    return DoubleDouble(product, error + (a.high * b.low + a.low * b.high))


@jax.jit(inline=True)
def _multiply(a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    product = multiply_unnormalized(a, b)
    return _normalize(product.high, product.low)


def is_double_double(node: Any) -> bool:
    return isinstance(node, DoubleDouble)


def add_trees[T](a: T, b: T) -> T:
    """Add two pytrees whose leaves are arrays or `DoubleDouble`s."""
    return jax.tree.map(lambda x, y: x + y, a, b, is_leaf=is_double_double)
