"""The products of scores at nearby times, with Bartlett's weights."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

_MAX_FUSED_LENGTH = 4  # XLA would otherwise recompute each sum for every use of it


def multiply_scores(a: Float[Array, "m n k"], b: Float[Array, "m n k"]) -> Float[Array, "m k k"]:
    """Return aᵀb per target. XLA copies the transpose of a batched product, even of one target."""
    multiply = functools.partial(jnp.einsum, "ni,nj->ij", precision=jax.lax.Precision.HIGHEST)
    return multiply(a[0], b[0])[None] if len(a) == 1 else jax.vmap(multiply)(a, b)


def sum_lagged_products(
    scores: Float[Array, "m n k"],
    panels: Int[Array, "n 1"] | None,
    is_included: Bool[Array, " n"],
    lags: int,
) -> Float[Array, "m k k"]:
    """Return Σ (1 − |t − u| / (lags + 1))·sₜsᵤᵀ over the pairs of rows within `lags` in one panel.

    A pair counts if its earlier row `is_included`. Each panel must be contiguous.
    """
    m, n, k = scores.shape
    scores = jax.lax.optimization_barrier(scores)
    # Flat rows make each step one vectorized loop. The padding ends the last panel.
    flat = jnp.pad(scores.reshape(m, -1), ((0, 0), (0, lags * k)))
    labels = None if panels is None else jnp.pad(panels[:, 0], (0, lags)).repeat(k)

    def shift(values: Array, steps: int, size: int) -> Array:
        """Return `size` values from `steps` rows later, or 0 beyond the end of each panel."""
        later = slice(steps * k, steps * k + size)
        if labels is None:
            return values[:, later]
        return jnp.where(labels[later] == labels[:size], values[:, later], 0)

    # Over the `length` rows from t on, `plain` is Σ sₜ₊ᵢ and `ramp` is Σ i·sₜ₊ᵢ. Doubling the
    # length takes log(lags) steps and, unlike differences of cumulative sums, cancels no digits.
    flat = jax.lax.optimization_barrier(flat)
    plain, ramp, length = flat, jnp.zeros_like(flat), 1
    for bit in f"{lags + 1:b}"[1:]:
        if length >= _MAX_FUSED_LENGTH:
            plain, ramp = jax.lax.optimization_barrier((plain, ramp))
        parts = [(plain, ramp)] + [(flat, jnp.zeros_like(flat))] * int(bit)
        for (later_plain, later_ramp), added in zip(parts, (length, 1), strict=False):
            size = plain.shape[1] - added * k
            later = shift(later_plain, length, size)
            ramp = ramp[:, :size] + shift(later_ramp, length, size) + length * later
            plain, length = plain[:, :size] + later, length + added
    weighted = (plain - ramp / length - flat[:, : n * k] / 2).reshape(m, n, k)
    weighted = jax.lax.optimization_barrier(weighted)
    scores = jnp.where(is_included[:, None], scores, 0)
    products = multiply_scores(scores, weighted)
    return products + products.mT
