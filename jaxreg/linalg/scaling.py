"""Exact scaling by powers of two, and arithmetic that does not overflow."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxreg.linalg.matmul import max_axis, sum_axis

MAX_EXPONENT = 1000
"""Exponents are clipped to this magnitude, so that 2ᵉ and 2⁻ᵉ are both normal float64 numbers."""


def get_exponent(x: Array) -> Array:
    """Return the least int32 e with |x| < 2ᵉ, for float64 `x`, clipped to ±`MAX_EXPONENT`."""
    biased = jax.lax.bitcast_convert_type(x, jnp.int64) >> 52 & 0x7FF
    return jnp.clip(biased.astype(jnp.int32) - 1022, -MAX_EXPONENT, MAX_EXPONENT)


def power_of_two(exponent: Array) -> Array:
    """Return 2ᵉ in float64: 0 below its range, and infinity above it."""
    biased = jnp.clip(exponent + 1023, 0, 0x7FF).astype(jnp.int64)
    return jax.lax.bitcast_convert_type(biased << 52, jnp.float64)


def scale_by_power(x: Array, exponent: Array) -> Array:
    """Return x·2ᵉ, where 2ᵉ itself may be out of range."""
    half = exponent >> 1
    return x * power_of_two(half) * power_of_two(exponent - half)


def scale_subnormal(x: Array, exponent: Array | int) -> Array:
    """Return x·2ᵉ in float64, keeping the subnormal values of `x` that a CPU flushes to 0."""
    info = jnp.finfo(x.dtype)
    bits = jax.lax.bitcast_convert_type(x, jnp.dtype(f"int{info.bits}"))
    is_subnormal = (bits > 0) & (bits < 1 << info.nmant)
    recovered = bits.astype(jnp.float64) * power_of_two(
        jnp.int32(exponent + info.minexp - info.nmant)
    )
    return jnp.where(
        is_subnormal, recovered, x.astype(jnp.float64) * power_of_two(jnp.int32(exponent))
    )


def compute_norm(x: Array, axis: int = 0) -> Array:
    """Return the Euclidean norm along `axis`, without overflow or underflow in the squares."""
    if x.shape[axis] == 1:
        return jnp.abs(x.squeeze(axis))
    largest = jax.lax.stop_gradient(max_axis(jnp.abs(x), axis))
    unit = jnp.clip(largest, jnp.finfo(x.dtype).tiny * 4, jnp.finfo(x.dtype).max / 8)
    return jnp.sqrt(sum_axis((x * jnp.expand_dims(1 / unit, axis)) ** 2, axis)) * unit


def divide_or_zero(a: Array | float, b: Array) -> Array:
    """Return a / b, or 0 where b is 0, with a finite derivative there."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))
