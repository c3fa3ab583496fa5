"""Noise that is fitted, and the same for every row."""

import typing

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Scalar

from jaxreg.errors import InputError
from jaxreg.linalg.decompositions import compress_rows, compute_svd
from jaxreg.linalg.matmul import matmul
from jaxreg.linalg.scaling import compute_norm, divide_or_zero
from jaxreg.model.arrays import check_shape
from jaxreg.model.component import Constraint, ModelComponent
from jaxreg.model.noise.base import NoiseKind, NoiseModel
from jaxreg.model.noise.inverse_wishart import InverseWishart
from jaxreg.model.params import Scale, convert_to_variance, whiten
from jaxreg.runtime.pytree import replace, static
from jaxreg.runtime.versioned_state import public

_KINDS = typing.get_args(NoiseKind.__value__)


@public
class Noise(NoiseModel):
    """Noise that is fitted. `noise="diagonal"` is short for `noise=Noise("diagonal")`.

    Attributes:
        kind: the form of Σ when there are several targets.
        floor: a lower bound on the variance in every direction, Σ ⪰ diag(floor). It is a scalar
            or one value per target.
        prior: an `InverseWishart` prior on Σ.
    """

    kind: NoiseKind = static(default="full")
    floor: ArrayLike | None = None
    prior: InverseWishart | None = None

    field_axes: typing.ClassVar = {"floor": ("targets",)}

    @property
    def has_floor(self) -> bool:
        return self.floor is not None

    @property
    def has_prior(self) -> bool:
        return self.prior is not None

    def remove_prior(self) -> typing.Self:
        return replace(self, prior=None)

    def list_components(self) -> list[ModelComponent]:
        return [self] if self.prior is None else [self, self.prior]

    def compute_penalty(self, scale: Scale) -> Scalar | float:
        return 0.0 if self.prior is None else self.prior.compute_penalty(self.kind, scale)

    def compute_pseudo_rows(self, m: int) -> tuple[Scalar, Float[Array, "_ m"]] | None:
        return None if self.prior is None else self.prior.compute_pseudo_rows(self.kind, m)

    def check_shapes(self, n: int, p: int, m: int) -> None:
        if self.kind not in _KINDS:
            reason = f"noise must be full, diagonal or isotropic, not {self.kind!r}"
            raise InputError(reason, parameter="noise")
        if self.has_floor:
            check_shape("floor", self.floor, (), (m,))
        if not isinstance(self.prior, InverseWishart | None):
            reason = f"the prior of Noise must be InverseWishart or None, not {self.prior!r}"
            raise InputError(reason, parameter="noise")
        if self.prior is not None:
            self.prior.check_kind(self.kind, m)

    def list_constraints(self) -> list[Constraint]:
        return [Constraint.require_positive("floor", self.floor)] if self.has_floor else []

    def constrain(self, scale: Scale) -> Scale:
        if self.kind == "isotropic":
            scale = jnp.full_like(scale, compute_norm(scale) / len(scale) ** 0.5)
        if self.floor is None:
            return scale
        bound = jnp.broadcast_to(jnp.sqrt(jnp.asarray(self.floor, scale.dtype)), len(scale))
        if scale.ndim < 2:
            return jnp.maximum(scale, bound.max() if self.kind == "isotropic" else bound)
        return bound[:, None] * _clip_scale(scale / bound[:, None])

    def decode_log_var(self, log_var: Array, min_scale: Scale) -> Scale:
        """With a floor F, Σ = F + LLᵀ. sinh in place of exp lets L reach 0 smoothly."""
        if self.floor is None:
            return super().decode_log_var(log_var, min_scale)
        if min_scale.ndim < 2:
            return min_scale * jnp.cosh(log_var / 2)
        diagonal = jnp.diag(min_scale) * jnp.sinh(jnp.diag(log_var) / 2)
        excess = jnp.tril(log_var, -1) + jnp.diag(diagonal)
        # A second factorization, of the whitened rows, restores the digits that the squares lose.
        rows = jnp.vstack([min_scale.T, excess.T])
        first = jax.lax.stop_gradient(jnp.linalg.cholesky(matmul(rows.T, rows)))
        rows = whiten(rows, first)
        return matmul(first, jnp.linalg.cholesky(matmul(rows.T, rows)))

    def encode_log_var(self, scale: Scale, min_scale: Scale) -> Array:
        """With a floor, the start is F + `scale`², since L = 0 is a stationary point."""
        if self.floor is None:
            return super().encode_log_var(scale, min_scale)
        if scale.ndim < 2:
            return 2 * jnp.arcsinh(scale / min_scale)
        return jnp.tril(scale, -1) + jnp.diag(
            2 * jnp.arcsinh(jnp.diag(scale) / jnp.diag(min_scale))
        )


@jax.custom_jvp
def _clip_scale(scale: Scale) -> Scale:
    """Return the scale of Σ with each eigenvalue raised to at least 1."""
    axes, singular_values, _ = compute_svd(scale)
    return compress_rows((axes * jnp.maximum(singular_values, 1)).T, is_full=True).T


@_clip_scale.defjvp
def _differentiate_clipped_scale(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    return jax.jvp(
        lambda scale: jnp.linalg.cholesky(_clip_spectrum(convert_to_variance(scale))),
        primals,
        tangents,
    )


@jax.custom_jvp
def _clip_spectrum(variance: Float[Array, "m m"]) -> Float[Array, "m m"]:
    eigenvalues, axes = jnp.linalg.eigh(variance)
    return variance + matmul(axes * jnp.maximum(1 - eigenvalues, 0), axes.T)


@_clip_spectrum.defjvp
def _differentiate_clipped_spectrum(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """Apply Daleckii and Krein's formula, which is valid even at repeated eigenvalues."""
    eigenvalues, axes = jnp.linalg.eigh(primals[0])
    clipped, is_above = jnp.maximum(eigenvalues, 1), eigenvalues > 1
    slopes = divide_or_zero(clipped[:, None] - clipped, eigenvalues[:, None] - eigenvalues)
    slopes = jnp.where(is_above[:, None] & is_above, 1, slopes)
    rotated = slopes * matmul(axes.T, matmul(tangents[0], axes))
    return _clip_spectrum(*primals), matmul(axes, matmul(rotated, axes.T))
