"""The Gaussian negative log-likelihood, from sums over the rows."""

import math

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxreg.linalg.matmul import sum_axis
from jaxreg.model.params import Scale, get_diagonal


def compute_gaussian_nll(
    squares: Array, scale: Scale, count: ArrayLike, log_precision: ArrayLike
) -> Array:
    """Return ½ [N·(m·log 2π + log det Σ) − m·Σα log q + Σαq·rᵀΣ⁻¹r].

    `count` is N, `log_precision` is Σα log q, and `squares` is the last sum.
    """
    m = len(scale)
    log_det = 2 * sum_axis(jnp.log(get_diagonal(scale)))
    return (count * (m * math.log(2 * math.pi) + log_det) - m * log_precision + squares) / 2
