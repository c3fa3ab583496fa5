"""The ridge penalty, which is the prior W ~ N(mean, Σ / (λ·Σαq))."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Scalar

from jaxreg.errors import InputError, Remedy
from jaxreg.linalg.matmul import multiply_columns, sum_axis
from jaxreg.model.arrays import check_shape
from jaxreg.model.component import Constraint
from jaxreg.model.noise.base import NoiseModel
from jaxreg.model.params import Scale, whiten
from jaxreg.model.priors.quadratic import QuadraticPrior, apply_penalty, expand_penalty
from jaxreg.runtime.pytree import replace, static
from jaxreg.runtime.versioned_state import public


@public
class Ridge(QuadraticPrior):
    """Minimise the weighted *mean* squared error plus λ‖w − mean‖².

    Attributes:
        lam: λ ≥ 0: a scalar, one value per feature, or a positive semidefinite p × p matrix.
        alpha: in place of `lam`, scikit-learn's absolute penalty λ·Σαq, where Σαq is the sum of
            each row's weight times its precision. `LogLinearNoise` requires `lam`.
        mean: the value that W is shrunk towards, of shape (), (p,) or (p, m). The default is 0.
        per_target: whether `lam` or `alpha` has a further, last axis for the targets. The noise
            must then be diagonal.
    """

    lam: ArrayLike | None = None
    alpha: ArrayLike | None = dataclasses.field(default=None, kw_only=True)
    per_target: bool = static(default=False, kw_only=True)

    has_closed_form: ClassVar[bool] = True

    def __post_init__(self) -> None:
        # `Ridge(None, mean=0)` is a valid `in_axes` of `jax.vmap`.
        if self.mean is None or self.lam is not None:
            self._check_one_strength()

    def _check_one_strength(self) -> None:
        if (self.lam is None) == (self.alpha is None):
            reason = "Ridge takes exactly one of lam and alpha, where alpha = lam · Σ weights"
            raise InputError(reason, parameter="lam")

    @property
    def field_axes(self) -> dict[str, tuple[str, ...]]:  # type: ignore[override]
        axes = ("...", "features", "features", "targets") if self.per_target else ("features",) * 2
        return {"lam": axes, "alpha": axes, "mean": ("features", "targets")}

    @property
    def strength_name(self) -> str:
        return "lam" if self.alpha is None else "alpha"

    @property
    def strength(self) -> Any:
        """`lam` or `alpha`, whichever was given."""
        return getattr(self, self.strength_name)

    @property
    def is_absolute(self) -> bool:
        return self.alpha is not None

    @property
    def supports_dual(self) -> bool:
        return np.ndim(self.strength) < 2

    def compute_penalty(
        self, coef: Float[Array, "p m"], noise_scale: Scale, total_weight: Scalar
    ) -> Scalar:
        """Return ½·Σαq·tr(Σ⁻¹DᵀλD), where D = W − mean."""
        if self.per_target and noise_scale.ndim == 2 and len(noise_scale) > 1:
            raise _describe_coupled_noise("full")
        whitened = whiten(self.subtract_mean(coef), noise_scale)
        squares = sum_axis(sum_axis(whitened * self._apply_strength(whitened), 1))
        return self.get_penalty_weight(total_weight) / 2 * squares

    def compute_scatter(self, coef: Array, total_weight: Scalar, is_full: bool) -> Any:
        deviations = self.subtract_mean(coef)
        weighted = self._apply_strength(deviations) * self.get_penalty_weight(total_weight)
        return multiply_columns(weighted, deviations, is_full)

    def _apply_strength(self, coef: Float[Array, "p m"]) -> Float[Array, "p m"]:
        if not self.per_target:
            return apply_penalty(self.strength, coef)
        return jax.vmap(apply_penalty, (-1, 1), 1)(self.strength, coef[..., None])[..., 0]

    def check_shapes(self, n: int, p: int, m: int) -> None:
        super().check_shapes(n, p, m)
        self._check_one_strength()
        shapes = ((*shape, *[m] * bool(self.per_target)) for shape in ((), (p,), (p, p)))
        check_shape(self.strength_name, self.strength, *shapes)

    def check_noise(self, noise: NoiseModel, m: int) -> None:
        is_pooled = noise.kind == "isotropic" and noise.is_fitted and m > 1
        if self.per_target and (noise.couples_targets(m) or is_pooled):
            raise _describe_coupled_noise(noise.kind)
        if self.is_absolute and noise.varies_by_row:
            reason = f"alpha is relative to one noise variance, which {type(noise).__name__} lacks"
            remedy = "use Ridge(lam), with lam = alpha / Σ(weights · precision)"
            raise InputError(reason, parameter="alpha", remedies=[remedy])

    def list_constraints(self) -> list[Constraint]:
        name, strength = self.strength_name, jnp.asarray(self.strength)
        if strength.ndim - bool(self.per_target) == 2:
            matrices = jnp.moveaxis(strength, -1, 0) if self.per_target else strength
            constraint = Constraint.require_semidefinite(name, matrices)
        else:
            is_valid = jnp.all((strength >= 0) & jnp.isfinite(strength))
            constraint = Constraint(name, "finite and at least 0", is_valid)
        return [constraint, *super().list_constraints()]

    def get_ridge_penalty(self) -> Any:
        return self.strength

    def get_feature_precision(self) -> Any:
        return self.strength

    def replace_feature_precision(self, precision: Any) -> Self:
        return replace(self, **{self.strength_name: precision})

    def compute_precision_factors(self, total_weight: Scalar, variances: Array) -> Any:
        return self.get_penalty_weight(total_weight) / variances

    def compute_equivalent_ridges(self, total_weight: Scalar, variances: Array, p: int) -> Array:
        strength = jnp.asarray(self.strength) * self.get_penalty_weight(total_weight)
        ridges = jnp.moveaxis(strength, -1, 0) if self.per_target else strength[None]
        if ridges.ndim == 3:
            return jax.vmap(expand_penalty, (0, None))(ridges, p)
        return jnp.broadcast_to(ridges.reshape(len(ridges), -1), (len(ridges), p))


def _describe_coupled_noise(kind: str) -> InputError:
    reason = f"per_target=True needs diagonal noise, but the noise is {kind}"
    return InputError(reason, parameter="noise", remedies=[Remedy.USE_DIAGONAL_NOISE])
