"""The inverse Cholesky factor of a Gram matrix, in float64."""

import functools

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from jaxreg.linalg.matmul import matmul, max_axis, sum_axis
from jaxreg.runtime.chunking import is_cpu_target

type Square = Float[Array, "k k"]

_MAX_UNROLLED_SIZE = 12  # beyond this, unrolling costs more to compile than it saves
_MAX_LOOP_SIZE = 96


def invert_cholesky(gram: Square) -> Square:
    """Return R⁻¹, where R is upper triangular and RᵀR = `gram`. It is NaN if there is no such R.

    A CPU does not call LAPACK, whose threads keep spinning on the cores that the next pass needs.
    """
    k = len(gram)
    if k <= 1:
        return 1 / jnp.sqrt(gram)
    if k > _MAX_LOOP_SIZE and is_cpu_target():
        return _invert_by_halves(gram, invert_cholesky)
    return _invert(gram)


@custom_vmap
def _invert(gram: Square) -> Square:
    return _invert_in_loop(gram) if is_cpu_target() else _invert_by_library(gram)


@_invert.def_vmap
def _invert_batch(batch_size: int, is_batched: list[bool], grams: Array) -> tuple[Array, bool]:
    is_small = grams.shape[-1] <= _MAX_UNROLLED_SIZE
    if not is_cpu_target():
        return (_invert_by_entries if is_small else jax.vmap(_invert_by_library))(grams), True
    if is_small:
        return _invert_unrolled(jnp.moveaxis(grams, 0, -1)), True
    return jax.vmap(lambda gram: _invert_by_halves(gram, _invert))(grams), True


def _invert_by_library(gram: Square) -> Square:
    lower = jax.lax.linalg.cholesky(gram, symmetrize_input=False)
    return jax.lax.linalg.triangular_solve(lower, jnp.eye(len(gram)), lower=True).T


def _invert_by_halves(gram: Square, invert) -> Square:  # type: ignore[no-untyped-def]
    half = len(gram) // 2
    first = invert(gram[:half, :half])
    coupling = matmul(gram[half:, :half], first)
    second = invert(gram[half:, half:] - matmul(coupling, coupling.T))
    corner = -matmul(matmul(first, coupling.T), second)
    return jnp.block([[first, corner], [jnp.zeros_like(coupling), second]])


def _invert_in_loop(gram: Square) -> Square:
    """Run Gauss-Jordan elimination, which leaves in column j its regression on earlier columns."""
    indices = jnp.arange(len(gram))

    def eliminate(j: Array, matrix: Square) -> Square:
        ratios = jnp.where(indices > j, matrix[j] / matrix[j, j], 0)
        column = matrix[:, j]
        is_pivot_row = (indices == j)[:, None] & (indices > j)
        return jnp.where(is_pivot_row, ratios, matrix - column[:, None] * ratios)

    swept = jax.lax.fori_loop(0, len(gram) - 1, eliminate, gram)
    return (jnp.eye(len(gram)) - jnp.triu(swept, 1)) / jnp.sqrt(jnp.diag(swept))


def _invert_unrolled(grams: Float[Array, "k k batch"]) -> Float[Array, "batch k k"]:
    """Eliminate on [G | I], elementwise along the batch, which vectorizes where LAPACK loops."""
    k = len(grams)
    identity = jnp.broadcast_to(jnp.eye(k, dtype=grams.dtype)[:, :, None], grams.shape)
    remaining, rows = jnp.concatenate([grams, identity], axis=1), []
    for j in range(k):
        row = remaining[0] / jnp.sqrt(remaining[0, j])
        remaining = remaining[1:] - row[j + 1 : k, None] * row
        rows.append(row[k:])
    return jnp.stack(rows).T


def _invert_by_entries(grams: Float[Array, "batch k k"]) -> Float[Array, "batch k k"]:
    """Compute each entry as a vector along the batch. A GPU fuses these into a few kernels."""
    k, multiply = grams.shape[-1], jax.lax.mul
    entries = jnp.unstack(grams.reshape(-1, k * k), axis=1)
    factor: dict[tuple[int, int], Array] = {}
    inverse: dict[tuple[int, int], Array] = {}
    for j in range(k):
        for i in range(j + 1):
            terms = (multiply(factor[t, i], factor[t, j]) for t in range(i))
            remainder = functools.reduce(jax.lax.sub, terms, entries[i * k + j])
            if i < j:
                factor[i, j] = multiply(remainder, inverse[i, i])
        inverse[j, j] = 1 / jax.lax.sqrt(remainder)
        for i in range(j):
            terms = (multiply(inverse[i, t], factor[t, j]) for t in range(i, j))
            inverse[i, j] = multiply(functools.reduce(jax.lax.add, terms), -inverse[j, j])
    zeros = jnp.zeros(len(grams))
    columns = [inverse.get((i, j), zeros) for i in range(k) for j in range(k)]
    return jnp.stack(columns, axis=1).reshape(grams.shape)


def compute_max_inflation(diagonal: Float[Array, " k"], inverse: Square) -> Array:
    """Return the largest variance inflation factor, for entries of the sizes in `diagonal`.

    A Cholesky solve magnifies rounding errors by about this factor. It is NaN if `inverse` is.
    """
    return max_axis(diagonal * sum_axis(inverse**2, axis=1))
