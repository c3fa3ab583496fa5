"""Matrix products with about 30 correct digits, after Ozaki, Ogita, Oishi and Rump (2012).

Each factor is split into slices with so few bits, on a common grid, that an ordinary product of
two slices has no rounding error. Only products with the last slice, the remainder, are inexact.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxreg.linalg.double_double import DoubleDouble, add_exactly, force_rounding
from jaxreg.linalg.matmul import matmul
from jaxreg.linalg.scaling import get_exponent, power_of_two

GROUP_SIZE = 256
"""The longest sum of products of slices that is exact: 8 + 22 + 22 bits, and one to add two."""
RELATIVE_ERROR = 2.0**-97
"""The error of an entry of a Gram matrix, relative to its diagonal."""
_SLICE_BITS = 22

type Slices = list[Array]


def bound_gram_error(size: int) -> float:
    """Return a bound on the norm of the error in a Gram matrix of `size` unit columns."""
    return RELATIVE_ERROR * max(size / 8, 1)


def split_mantissa(x: DoubleDouble, bound: Array | float | None = None) -> Slices:
    """Return the three slices of the rows of `x`, largest first.

    `bound` is a power of two above the magnitudes. By default each row has its own.
    """
    if bound is None:
        bound = power_of_two(get_exponent(jnp.abs(x.high).max(axis=-1, keepdims=True, initial=0)))
    slices, remainder = [], x.high
    for bit_count in (_SLICE_BITS, 2 * _SLICE_BITS + 1):
        splitter = bound * (1.5 * 2.0 ** (52 - bit_count))
        slices.append(force_rounding(remainder + splitter) - splitter)
        remainder = remainder - slices[-1]
    return jax.lax.optimization_barrier([*slices, remainder + x.low])


def multiply_slices(a: Slices, b: Slices | None = None, is_diagonal: bool = False) -> DoubleDouble:
    """Return ABᵀ from the slices of A and B, or only its diagonal. By default B is A."""
    if (length := a[0].shape[1]) > GROUP_SIZE:

        def group(x: Array) -> Array:
            shape = len(x), -(-length // GROUP_SIZE), GROUP_SIZE
            return jnp.pad(x, ((0, 0), (0, -length % GROUP_SIZE))).reshape(shape)

        multiply_groups = jax.vmap(lambda a, b: multiply_slices(a, b, is_diagonal), 1)
        return multiply_groups(*jax.tree.map(group, (a, b))).sum()

    def multiply(u: Array, v: Array) -> Array:
        return jnp.sum(u * v, axis=1) if is_diagonal else matmul(u, v.T)

    c = b or a
    mixed, inexact = multiply(a[0], c[1]), multiply(a[0] + (a[1] + a[2] / 2), c[2])
    if b is None:
        mixed, inexact = mixed + mixed.T, inexact + inexact.T
    else:
        mixed += multiply(a[1], b[0])
        inexact += multiply(a[2], b[0] + (b[1] + b[2] / 2))
    return add_exactly(multiply(a[0], c[0]), mixed) + add_exactly(multiply(a[1], c[1]), inexact)


def multiply_accurately(a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    """Return `a @ b`, accurate relative to the largest entries of each row of a and column of b."""
    return multiply_slices(split_mantissa(a), split_mantissa(b.T))
