"""What `Ridge` and `GaussianPrior` share: a penalty that is quadratic in W − mean."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Scalar

from jaxreg.linalg.cholesky import Square
from jaxreg.linalg.decompositions import compute_svd
from jaxreg.linalg.matmul import matmul
from jaxreg.model.arrays import check_shape
from jaxreg.model.component import Constraint
from jaxreg.model.priors.base import PriorTerms
from jaxreg.model.reduced import ReducedData
from jaxreg.runtime.dtypes import FLOAT64_EPS
from jaxreg.runtime.pytree import replace, select_tree

_MAX_ERROR_GROWTH = 2.0**12  # either SVD of `align_principal_axes` then keeps 12 digits


class QuadraticPrior(PriorTerms):
    mean: ArrayLike | None = dataclasses.field(default=None, kw_only=True)

    def check_shapes(self, n: int, p: int, m: int) -> None:
        if self.mean is not None:
            check_shape("mean", self.mean, (), (p,), (p, m))

    def list_constraints(self) -> list[Constraint]:
        if self.mean is None:
            return []
        return [Constraint("mean", "finite", jnp.isfinite(jnp.asarray(self.mean)).all())]

    def get_mean(self, p: int, m: int) -> Float[Array, "p m"] | None:
        if self.mean is None:
            return None
        mean = jnp.asarray(self.mean)
        return jnp.broadcast_to(mean[:, None] if mean.ndim == 1 else mean, (p, m))

    def subtract_mean(self, coef: Float[Array, "p m"]) -> Float[Array, "p m"]:
        mean = self.get_mean(*coef.shape)
        return coef if mean is None else coef - mean


def apply_penalty(penalty: Any, coef: Float[Array, "p m"]) -> Float[Array, "p m"]:
    """Multiply `coef` by a scalar, by one value per feature, or by a matrix's symmetric part."""
    if np.ndim(penalty) == 2:
        return matmul(expand_penalty(penalty, len(coef)), coef)
    return (coef.T * penalty).T


def expand_penalty(penalty: Any, p: int) -> Float[Array, "p p"]:
    """Return the symmetric matrix that `apply_penalty` multiplies by."""
    return (penalty + penalty.T) / 2 if np.ndim(penalty) == 2 else jnp.eye(p) * penalty


def align_principal_axes(
    reduced: ReducedData, root: Square, inverse_root: Square, cutoff: Scalar
) -> ReducedData:
    """Change the coordinates so that the penalty ‖`inverse_root`·W‖² has a diagonal Hessian.

    An SVD resolves only the singular values near its largest. That of `basis` suits a weak penalty,
    and that of `factor` a direction in which the data is negligible, as after long forgetting.

    Args:
        root: the inverse of `inverse_root`.
        cutoff: the singular value of `factor`·`root` at which the data and the penalty are equal.
    """
    if reduced.basis.size == 0:
        return reduced
    is_kept = reduced.is_kept
    inverse = inverse_root @ reduced.kept_basis
    forward = jnp.where(is_kept, (reduced.factor @ root).T, 0)
    inverse_norm, norm = jnp.abs(inverse).max(), jnp.abs(forward).max()
    uses_factor = (norm * inverse_norm > _MAX_ERROR_GROWTH) & (
        norm < cutoff * jnp.maximum(cutoff * inverse_norm, _MAX_ERROR_GROWTH)
    )
    directions, singular_values, axes = compute_svd(jnp.where(uses_factor, forward, inverse))
    axes = jnp.where(is_kept & is_kept[:, None], axes, jnp.eye(len(axes)))
    scales = jnp.where(is_kept, jnp.maximum(singular_values, FLOAT64_EPS * norm), 1)
    factor, basis = select_tree(
        uses_factor,
        ((directions * scales).T @ inverse_root, root @ (directions / scales)),
        (axes @ reduced.factor, reduced.basis @ axes.T),
    )
    return replace(reduced, factor=factor, basis=basis, projected=axes @ reduced.projected)
