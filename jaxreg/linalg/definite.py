"""Differentiable operations on symmetric matrices that are positive definite or semidefinite."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.linalg.cholesky import Square, invert_cholesky
from jaxreg.linalg.decompositions import compress_rows, compute_eigh
from jaxreg.linalg.matmul import matmul
from jaxreg.linalg.scaling import divide_or_zero
from jaxreg.runtime.dtypes import FLOAT64_EPS


def compute_safe_root(variances: Array) -> Array:
    """Return the square roots. Where a variance is not positive, the root and its slope are 0."""
    is_zero = variances <= 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, variances)))


@jax.custom_jvp
def compute_inverse_root(matrix: Square) -> Square:
    """Return `invert_cholesky(matrix)`: an upper triangle U with UUᵀ = `matrix`⁻¹."""
    return invert_cholesky(matrix.astype(float)).astype(matrix.dtype)


@compute_inverse_root.defjvp
def _differentiate_root(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Square, Square]:
    root = compute_inverse_root(*primals)
    change = matmul(root.T, matmul(tangents[0], root))
    upper = jnp.triu(change + change.T, 1) + jnp.diag(jnp.diag(change))
    return root, matmul(root, upper) / -2


def scale_to_unit_diagonal(matrix: Square) -> tuple[Square, Float[Array, " k"]]:
    """Return `matrix` / ddᵀ and the constant d: the root of a positive diagonal entry, else 1."""
    diagonal = jax.lax.stop_gradient(jnp.diag(matrix))
    units = jnp.sqrt(jnp.where(diagonal > 0, diagonal, 1))
    return matrix / units / units[:, None], units


def _decompose_semidefinite(scaled: Square, eps: float) -> tuple[Float[Array, " k"], Square]:
    """Return the eigenvalues, with 0 for those that rounding to `eps` can explain, and the axes."""
    eigenvalues, axes = compute_eigh(jax.lax.stop_gradient(scaled))
    threshold = (eps + 4 * len(scaled) * FLOAT64_EPS) * eigenvalues[-1]
    return jnp.where(eigenvalues > threshold, eigenvalues, 0), axes


def factor_semidefinite(matrix: Square) -> Square:
    """Return rows with the cross-products `matrix`. They have no derivative."""
    scaled, units = scale_to_unit_diagonal(matrix)
    eigenvalues, axes = _decompose_semidefinite(scaled, FLOAT64_EPS)
    return jnp.sqrt(eigenvalues)[:, None] * axes.T * units


def compute_log_pseudodeterminant(matrix: Square, eps: float) -> tuple[Array, Array]:
    """Return the sum of the logarithms of the positive eigenvalues, and the nullity.

    `eps` is the relative rounding error in `matrix`. The derivative is that at constant rank.
    """
    scaled, units = scale_to_unit_diagonal(matrix)
    eigenvalues, axes = _decompose_semidefinite(scaled, eps)
    is_null = eigenvalues == 0
    null_axes = axes * is_null
    root = compute_inverse_root(scaled + null_axes @ null_axes.T)
    null_basis = root @ (root.T @ null_axes) / units[:, None]
    null_root = compute_inverse_root(null_basis.T @ null_basis + jnp.diag(~is_null))
    log_det = 2 * jnp.sum(jnp.log(units / jnp.diag(root)) - jnp.log(jnp.diag(null_root)))
    return log_det, is_null.sum()


@jax.custom_jvp
def compute_spectrum(matrix: Square) -> tuple[Float[Array, " k"], Square]:
    """Return `compute_eigh(matrix)`. Axes of equal eigenvalues do not rotate into each other."""
    eigenvalues, axes = compute_eigh(matrix)
    return eigenvalues, axes


@compute_spectrum.defjvp
def _differentiate_spectrum(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Any, Any]:
    eigenvalues, axes = compute_spectrum(*primals)
    change = axes.T @ (tangents[0] + tangents[0].T) @ axes / 2
    gaps = eigenvalues - eigenvalues[:, None]
    sizes = jnp.abs(eigenvalues) + jnp.abs(eigenvalues[:, None])
    gaps = jnp.where(jnp.abs(gaps) > FLOAT64_EPS**0.5 * sizes, gaps, 0)
    return (eigenvalues, axes), (jnp.diag(change), axes @ (change * divide_or_zero(1, gaps)))


def triangularize_root(root: Square) -> Square:
    """Return the lower Cholesky factor of `root`·`root`ᵀ, without forming that product."""
    lower = compress_rows(jax.lax.stop_gradient(root.T), is_full=True).T
    rotation = jax.lax.linalg.triangular_solve(lower, root, left_side=True, lower=True)
    identity = rotation @ rotation.T  # only its derivative matters
    return lower @ identity @ compute_inverse_root(identity)
