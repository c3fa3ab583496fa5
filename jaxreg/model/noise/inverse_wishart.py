"""The conjugate prior of a fitted noise covariance."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Scalar

from jaxreg.linalg.matmul import sum_axis
from jaxreg.model.arrays import check_shape
from jaxreg.model.component import Constraint, ModelComponent
from jaxreg.model.noise.base import NoiseKind
from jaxreg.model.params import Scale, factor_variance, get_diagonal, whiten
from jaxreg.runtime.versioned_state import public


@public
class InverseWishart(ModelComponent):
    """A prior on Σ, which adds ½[(df + m + 1)·log det Σ + tr(scale·Σ⁻¹)] to `nll`.

    Pass it as `noise=Noise(kind, prior=...)`. Each variance of diagonal noise, and the one of
    isotropic noise, takes the form for m = 1, which is the inverse gamma (df/2, scale/2).

    Attributes:
        df: the degrees of freedom, above 0.
        scale: a multiple of I, one value per target, or a positive definite m × m matrix.
    """

    df: ArrayLike
    scale: ArrayLike

    field_axes: ClassVar = {"scale": ("targets", "targets")}

    def check_kind(self, kind: NoiseKind, m: int) -> None:
        """Raise unless the shapes suit noise of this `kind` for m targets."""
        check_shape("df", self.df, ())
        shapes = [()] if kind == "isotropic" and m > 1 else [(), (m,), (m, m)]
        check_shape("scale", self.scale, *shapes)

    def list_constraints(self) -> list[Constraint]:
        return [
            Constraint.require_positive("df", self.df),
            Constraint.require_covariance("scale", self.scale),
        ]

    def compute_pseudo_rows(self, kind: NoiseKind, m: int) -> tuple[Scalar, Float[Array, "_ m"]]:
        """Return the number of rows that the prior is worth, and rows with their scatter.

        There are m rows if the noise couples the targets, and otherwise one row of norms.
        """
        df, scale = jnp.asarray(self.df), jnp.asarray(self.scale)
        if kind == "full" and m > 1:
            matrix = scale if scale.ndim == 2 else jnp.diag(jnp.broadcast_to(scale, m))
            return df + m + 1, factor_variance(matrix).T
        sharing_count = m if kind == "isotropic" else 1
        squares = jnp.broadcast_to(get_diagonal(scale), (1, m))
        return (df + 2) / sharing_count, jnp.sqrt(squares / sharing_count)

    def compute_penalty(self, kind: NoiseKind, noise_scale: Scale) -> Scalar:
        count, rows = self.compute_pseudo_rows(kind, len(noise_scale))
        rows = jnp.diag(rows[0]) if len(rows) == 1 and np.ndim(noise_scale) == 2 else rows
        squares = jnp.sum(whiten(rows.astype(noise_scale.dtype), noise_scale) ** 2)
        return count * sum_axis(jnp.log(get_diagonal(noise_scale))) + squares / 2
