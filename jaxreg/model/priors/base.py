"""The interface of a prior."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from jaxreg.model.component import ModelComponent
from jaxreg.model.noise.base import NoiseModel
from jaxreg.model.params import Scale
from jaxreg.model.reduced import ReducedData
from jaxreg.runtime.versioned_state import public


@public
class Prior(ModelComponent):
    """The base class of priors. A subclass declares its fields and defines `compute_penalty`.

    It is then a frozen dataclass and a pytree, and `fit` minimises it with `Newton` by default.
    """

    has_closed_form: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # An inherited closed form belongs to the inherited penalty.
        if "compute_penalty" in vars(cls) and "has_closed_form" not in vars(cls):
            cls.has_closed_form = False

    def compute_penalty(
        self, coef: Float[Array, "p m"], noise_scale: Scale, total_weight: Scalar
    ) -> Scalar:
        """Return the term that is added to `nll`. It must be twice differentiable.

        Args:
            coef: W, with one column per target.
            noise_scale: the targets' standard deviations, or the lower Cholesky factor of Σ.
            total_weight: Σαq.
        """
        raise NotImplementedError(f"{type(self).__name__} must define compute_penalty")


class PriorTerms(Prior):
    """All that the pipeline asks of a prior. The defaults describe the flat prior."""

    has_closed_form: ClassVar[bool] = True
    is_in_gram: ClassVar[bool] = True
    """Whether the penalty is the ridge of `get_ridge_penalty`, which the reduced data includes.
    Any other penalty is evaluated at each step, and can give the objective several minima."""
    scales_with_noise: ClassVar[bool] = True
    """Whether the penalty is tr(Σ⁻¹·`compute_scatter`) / 2."""

    @property
    def is_absolute(self) -> bool:
        """Whether the penalty is independent of the weights, and so remains without any rows."""
        return False

    @property
    def supports_dual(self) -> bool:
        """Whether the targets share one strength per feature, up to a factor each."""
        return True

    def check_noise(self, noise: NoiseModel, m: int) -> None:
        """Raise if the prior cannot be fitted with `noise` for m targets."""

    def compute_penalty(
        self, coef: Float[Array, "p m"], noise_scale: Scale, total_weight: Scalar
    ) -> Scalar:
        return jnp.zeros((), coef.dtype)

    def compute_scatter(self, coef: Array, total_weight: Scalar, is_full: bool) -> Any:
        """Return what the penalty adds to the residuals' cross-products, or to their diagonal."""
        return 0.0

    def get_ridge_penalty(self) -> Any:
        """Return a scalar, one value per feature or a matrix for the Gram matrix, or None."""
        return None

    def get_penalty_weight(self, total_weight: Any) -> Any:
        """Return the factor of `get_ridge_penalty` in the Gram matrix, given Σαq."""
        return 1.0 if self.is_absolute else total_weight

    def get_mean(self, p: int, m: int) -> Float[Array, "p m"] | None:
        """Return the coefficients that minimise the penalty, or None for 0."""
        return None

    def get_coef_units(self) -> Any:
        """Return the units in which a minimum-norm solution is measured."""
        return 1.0

    def get_feature_precision(self) -> Any:
        """Return the strength of the penalty, as a scalar or one value per feature."""
        return 0.0

    def replace_feature_precision(self, precision: Any) -> Self:
        return self

    def compute_precision_factors(self, total_weight: Scalar, variances: Array) -> Any:
        """Return each target's prior precision over `get_feature_precision`."""
        return 1.0

    def compute_equivalent_ridges(self, total_weight: Scalar, variances: Array, p: int) -> Array:
        """Return σ² times the prior precision, which is what a ridge fit adds to XᵀAX.

        The first axis is that of `variances`, or has length 1. The others are (p,) or (p, p).
        """
        return jnp.zeros((1, p))

    def align_axes(self, reduced: ReducedData, noise: NoiseModel) -> ReducedData:
        """Return `reduced` in coordinates in which the penalty's Hessian is diagonal."""
        return reduced

    def compute_curvature(self, reduced: ReducedData, scale: Scale) -> Float[Array, " p"]:
        """Return the square root of that diagonal over N, for a penalty outside the Gram matrix."""
        return jnp.zeros(len(reduced.basis))

    def compute_target_curvatures(self, reduced: ReducedData, scale: Scale) -> Array:
        """Return `compute_curvature` with one column per target, or one for all."""
        return self.compute_curvature(reduced, scale)[:, None]

    def compute_rank(self, reduced: ReducedData, coef: Array, scale: Scale) -> Array:
        """Return the rank of the penalised problem."""
        return reduced.rank

    def compute_penalty_rows(self, reduced: ReducedData, coordinates: Array) -> Any:
        """Return rows with `compute_scatter` over N, or None if `reduced` includes it."""
        return None

    def solve_coordinates(self, reduced: ReducedData, scale: Scale) -> Float[Array, "p m"]:
        """Return the optimal coordinates for the noise `scale`."""
        return reduced.projected

    def solve_noise(self, reduced: ReducedData, noise: NoiseModel) -> tuple[Scale, Scale | None]:
        """Return the optimal noise, and a nearby one to start from if there are several minima."""
        return noise.solve_scale(reduced, None), None

    def find_exact_targets(self, reduced: ReducedData) -> Array:
        """Return which targets have no residual, so that the objective has no minimum in Σ."""
        return reduced.is_exact
