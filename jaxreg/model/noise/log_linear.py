"""Noise whose log variance is linear in some features."""

from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxreg.errors import InputError
from jaxreg.linalg.matmul import matmul
from jaxreg.model.arrays import check_shape
from jaxreg.model.noise.base import NoiseKind, NoiseModel
from jaxreg.runtime.pytree import replace
from jaxreg.runtime.versioned_state import public


@public
class LogLinearNoise(NoiseModel):
    """Noise that varies by row, log σᵢ² = log σ² + γ·zᵢ, for one target.

    There is no closed form, so the default solver is `Newton`. γ is `fit.params.gamma`.

    Attributes:
        Z: the rows zᵢ, of shape (n,) or (n, k), with no constant column.
    """

    Z: ArrayLike

    varies_by_row: ClassVar[bool] = True
    field_axes: ClassVar = {"Z": ("rows", "noise_features")}

    @property
    def kind(self) -> NoiseKind:
        return "diagonal"

    def check_shapes(self, n: int, p: int, m: int) -> None:
        check_shape("Z", self.Z, (n,), (n, max(np.shape(self.Z)[1:2] or (1,))))
        if m > 1:
            reason = f"LogLinearNoise fits one target, but y has shape {(n, m)}"
            raise InputError(reason, parameter="noise")

    def get_row_features(self) -> Any:
        return self.Z

    def replace_row_features(self, features: Any) -> Self:
        return replace(self, Z=features)

    def compute_log_precision(self, gamma: Array, features: Array) -> Float[Array, " n"]:
        return -matmul(features, gamma)
