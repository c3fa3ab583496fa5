"""Library decompositions that are safe under `vmap`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from jaxreg.linalg.scaling import compute_norm
from jaxreg.runtime.chunking import is_cpu_target
from jaxreg.runtime.control_flow import run_if

_MAX_BATCH_SIZE = 2**14  # cuSOLVER's batched eigh is reported to fail above about 32,000 matrices


def _loop_over_batch[T](function: Callable[[Array], T]) -> Callable[[Array], T]:
    """Return `function`, with a `vmap` rule that is a loop: over chunks, except on a CPU.

    jaxlib shares a batched LAPACK call among its threads and waits for them, which deadlocks once
    every thread is in such a call.
    """

    @custom_vmap
    def apply(matrices: Array) -> T:
        if matrices.ndim == 2:
            return function(matrices)
        batch_shape = matrices.shape[:-2]
        results = jax.lax.platform_dependent(
            matrices.reshape(math.prod(batch_shape), *matrices.shape[-2:]),
            cpu=functools.partial(jax.lax.map, function),
            default=functools.partial(jax.lax.map, function, batch_size=_MAX_BATCH_SIZE),
        )
        return jax.tree.map(lambda x: x.reshape(*batch_shape, *x.shape[1:]), results)

    @apply.def_vmap
    def apply_to_batch(size: int, is_batched: list[bool], matrices: Array) -> tuple[T, Any]:
        results = apply(matrices)
        return results, jax.tree.map(lambda _: True, results)

    return apply


def _zero_non_finite(matrix: Array) -> Array:
    return jnp.where(jnp.isfinite(matrix), matrix, 0)


def _compute_svd(matrix: Array) -> tuple[Array, Array, Array]:
    matrix = _zero_non_finite(matrix)
    decompose = functools.partial(jax.lax.linalg.svd, matrix, full_matrices=False)
    result = decompose()
    if is_cpu_target():
        return result
    # CUDA's default is Jacobi's method, which gives NaN if it does not converge.
    has_failed = jnp.isnan(result[1]).any()
    return run_if(has_failed, lambda _: decompose(algorithm=jax.lax.linalg.SvdAlgorithm.QR), result)


compute_svd = _loop_over_batch(_compute_svd)
compute_eigh = _loop_over_batch(lambda a: jnp.linalg.eigh(_zero_non_finite(a)))
_compute_qr_factor = _loop_over_batch(lambda a: jnp.linalg.qr(a, mode="r"))


def compress_rows(rows: Float[Array, "n m"], is_full: bool) -> Float[Array, "_ m"]:
    """Return an upper triangle with the cross-products of `rows`, or else their column norms."""
    n, m = rows.shape
    if not is_full or m == 1:
        return compute_norm(rows)[None]
    factor = _compute_qr_factor(jnp.pad(rows, ((0, max(m - n, 0)), (0, 0))))
    return jnp.where(jnp.diag(factor)[:, None] < 0, -factor, factor)
