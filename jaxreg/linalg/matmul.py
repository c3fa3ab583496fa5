"""Matrix products at full precision, and reductions over short axes."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.runtime.chunking import is_cpu_target

_MAX_UNROLLED_LENGTH = 12
# A product this small is elementwise work. A library call would also split a `SmallCall`.
_MAX_FUSED_SIZE = _MAX_UNROLLED_LENGTH**2
_MAX_PANEL_COUNT, _MIN_PANEL_ROWS, _SIMD_WIDTH = 4, 64, 16


def sum_axis(x: Array, axis: int = 0) -> Array:
    """Sum over `axis`. A short one is unrolled, so that in a batch it fuses with its neighbours."""
    if 0 < x.shape[axis] <= _MAX_UNROLLED_LENGTH:
        return functools.reduce(jax.lax.add, jnp.unstack(x, axis=axis))
    return jnp.sum(x, axis)


def max_axis(x: Array, axis: int = 0) -> Array:
    """Return the maximum of non-negative numbers over `axis`, unrolled like `sum_axis`."""
    if 0 < x.shape[axis] <= _MAX_UNROLLED_LENGTH:
        return functools.reduce(jax.lax.max, jnp.unstack(x, axis=axis))
    return jnp.max(x, axis, initial=0)


def reduce_together(operation: Callable[..., Array], arrays: list[Array]) -> list[Array]:
    """Reduce the last axis of each array from 0, in one loop that fuses with their producers."""
    combine = functools.partial(jax.tree.map, operation)
    return jax.lax.reduce(arrays, [0.0] * len(arrays), combine, (arrays[0].ndim - 1,))


def matmul(a: Array, b: Array) -> Array:
    """Return `a @ b`. By default a GPU would round float32 factors to ten bits."""
    is_short = b.ndim == 2 and a.ndim <= 2 and 0 < len(b) <= _MAX_UNROLLED_LENGTH
    if is_short and a.size // len(b) * b.shape[1] <= _MAX_FUSED_SIZE:
        return sum_axis(a[..., None] * b, -2)
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def multiply_columns(a: Float[Array, "n m"], b: Float[Array, "n m"], is_full: bool) -> Array:
    """Return aᵀb if `is_full`, and else its diagonal."""
    return matmul(a.T, b) if is_full else sum_axis(a * b)


def compute_gram_matrix(blocks: Sequence[Float[Array, "n _"]]) -> Float[Array, "k k"]:
    """Return ZᵀZ, where Z is `blocks` side by side."""
    rows = jax.lax.optimization_barrier(jnp.hstack(blocks))
    if rows.shape[1] >= 2 * _MIN_PANEL_ROWS and is_cpu_target():
        return multiply_by_transpose(rows.T)
    return jnp.einsum("ni,nj->ij", rows, rows, precision=jax.lax.Precision.HIGHEST)


def multiply_by_transpose(a: Float[Array, "k n"]) -> Float[Array, "k k"]:
    """Return aaᵀ.

    XLA has no symmetric product, so a large one is assembled from the tiles on and above its
    diagonal. The barrier keeps any transpose out of the product, which doubles its speed.
    """
    count = min(max(len(a) // _MIN_PANEL_ROWS, 1), _MAX_PANEL_COUNT) if is_cpu_target() else 1
    edges = [len(a) * i // count // _SIMD_WIDTH * _SIMD_WIDTH for i in range(1, count)]
    panels, indices = jax.lax.optimization_barrier(jnp.split(a, edges)), range(count)
    tiles = {(i, j): matmul(panels[i], panels[j].T) for i in indices for j in indices[i:]}
    return jnp.block([[tiles[i, j] if i <= j else tiles[j, i].T for j in indices] for i in indices])
