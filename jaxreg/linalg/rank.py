"""The numerical rank of a factor, and its minimum-norm inverse."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.linalg.cholesky import Square
from jaxreg.linalg.decompositions import compute_svd
from jaxreg.linalg.scaling import compute_norm, divide_or_zero

# Each projection leaves eps of what it removes, which can be large if the units differ widely.
_PROJECTION_COUNT = 4


class TruncatedFactor(NamedTuple):
    """R ≈ rotation[:, :rank] @ factor[:rank], and `basis` is the inverse of `factor`.

    The first `rank` columns of `basis` give minimum-norm solutions. The others are an orthonormal
    basis of the null space.
    """

    rotation: Square
    factor: Square
    basis: Square
    rank: Array


def may_be_singular(inverse: Square, tolerances: Float[Array, " k"]) -> Array:
    """Return whether errors of `tolerances` in a factor's columns could reduce its rank."""
    return ~(jnp.sum((inverse * tolerances[:, None]) ** 2) < 1)


def truncate_factor(factor: Square, tolerances: Array, metric: Array) -> TruncatedFactor:
    """Drop the directions that errors of `tolerances` in the columns of `factor` could erase.

    The norm of a solution w is ‖metric·w‖.
    """
    rotation, singular_values, axes = compute_svd(factor / tolerances)
    is_kept = singular_values > 1
    rank = is_kept.sum(dtype=jnp.int32)
    kept_values = jnp.where(is_kept, singular_values, 0)
    inverse = divide_or_zero(axes.T, kept_values)
    projector = _compute_null_projector(axes.T * ~is_kept, jnp.sqrt(jnp.sum(inverse**2, axis=1)))
    null_basis = _orthonormalize_range(projector, rank, tolerances.min() / tolerances * metric)
    inverse = jax.lax.fori_loop(
        0,
        _PROJECTION_COUNT,
        lambda _, x: x - null_basis @ (null_basis.T @ x),
        inverse / tolerances[:, None] * metric[:, None],
    )
    # Rebuilt from `axes`, a column of zeros would take on the rounding error of the largest.
    factor = jnp.where(is_kept[:, None], rotation.T @ factor, 0) + null_basis.T * metric
    return TruncatedFactor(rotation, factor, (inverse + null_basis) / metric[:, None], rank)


def _compute_null_projector(null_vectors: Square, errors: Float[Array, " k"]) -> Square:
    """Return the projector on a null space, with exact zeros between unrelated columns.

    Rounding errors there would be magnified by the ratio of the columns' units.
    """
    projector = null_vectors @ null_vectors.T
    errors = jnp.minimum(errors + jnp.finfo(float).eps, 0.1 / len(errors))
    noise = jnp.outer(errors, jnp.sqrt(jnp.diag(projector)))
    return jnp.where(jnp.abs(projector) > noise + noise.T, projector, 0)


def _orthonormalize_range(projector: Square, rank: Array, units: Float[Array, " k"]) -> Square:
    """Return, in the columns from `rank` on, an orthonormal basis of diag(units) @ projector.

    Gram-Schmidt keeps the exact zeros, where a Householder reflection would not.
    """

    def add_vector(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        remaining, basis = state
        pivot = jnp.argmax(jnp.diag(remaining))
        column = remaining[:, pivot]
        # Two passes are enough for orthogonality (Kahan and Parlett).
        vector = jax.lax.fori_loop(0, 2, lambda _, x: x - basis @ (x @ basis), column * units)
        remaining = remaining - jnp.outer(column, divide_or_zero(column, column[pivot]))
        is_new = jnp.arange(len(units)) == j
        return remaining, jnp.where(
            is_new, divide_or_zero(vector, compute_norm(vector))[:, None], basis
        )

    state = projector, jnp.zeros_like(projector)
    return jax.lax.fori_loop(rank, jnp.int32(len(units)), add_vector, state)[1]
