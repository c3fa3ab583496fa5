"""Noise with a known covariance."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxreg.model.arrays import check_shape
from jaxreg.model.component import Constraint
from jaxreg.model.noise.base import NoiseKind, NoiseModel
from jaxreg.model.params import Scale, factor_variance
from jaxreg.runtime.versioned_state import public

_KINDS_BY_NDIM: tuple[NoiseKind, ...] = ("isotropic", "diagonal", "full")


@public
class KnownNoise(NoiseModel):
    """Noise that is fixed at a known value.

    Attributes:
        var: a variance, one variance per target, or an m × m covariance.
    """

    var: ArrayLike

    is_fitted: ClassVar[bool] = False
    field_axes: ClassVar = {"var": ("targets", "targets")}

    @property
    def kind(self) -> NoiseKind:
        return _KINDS_BY_NDIM[np.ndim(self.var)]

    @property
    def has_floor(self) -> bool:
        return True

    def check_shapes(self, n: int, p: int, m: int) -> None:
        check_shape("var", self.var, (), (m,), (m, m))

    def list_constraints(self) -> list[Constraint]:
        constraint = Constraint.require_covariance("var", self.var)
        if np.ndim(self.var) == 2:
            return [constraint]
        return [constraint._replace(requirement="finite and positive definite")]

    def constrain(self, scale: Scale) -> Scale:
        known = factor_variance(jnp.asarray(self.var, scale.dtype))
        if known.ndim < 2 or len(scale) == 1:
            return jnp.broadcast_to(known.ravel(), len(scale))
        return known

    def decode_log_var(self, log_var: Array, min_scale: Scale) -> Scale:
        return min_scale
