"""The interface of a noise model. Its defaults describe unconstrained, constant noise."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from jaxreg.model.component import ModelComponent
from jaxreg.model.params import Scale, convert_to_log_var, convert_to_scale
from jaxreg.model.reduced import Summary
from jaxreg.runtime.pytree import replace

type NoiseKind = Literal["full", "diagonal", "isotropic"]


class NoiseModel(ModelComponent):
    is_fitted: ClassVar[bool] = True
    varies_by_row: ClassVar[bool] = False
    """If so, there is no closed form, and every step of a solver reads the rows."""

    if TYPE_CHECKING:

        @property
        def kind(self) -> NoiseKind: ...

    @property
    def has_floor(self) -> bool:
        """Whether Σ is bounded away from 0, so that an exact fit has a finite likelihood."""
        return False

    @property
    def has_prior(self) -> bool:
        return False

    def remove_prior(self) -> Self:
        return self

    def list_components(self) -> list[ModelComponent]:
        return [self]

    def compute_penalty(self, scale: Scale) -> Scalar | float:
        """Return the term that a prior on Σ adds to `nll`."""
        return 0.0

    def compute_pseudo_rows(self, m: int) -> tuple[Scalar, Float[Array, "_ m"]] | None:
        """Return the number of rows that a prior on Σ is worth, and rows with their scatter."""
        return None

    def add_pseudo_rows[T: Summary](self, summary: T) -> tuple[T, Scalar | float]:
        """Return a summary whose maximum-likelihood noise is the posterior mode for `summary`.

        Also return the factor by which its coordinates are smaller.
        """
        if (pseudo_data := self.compute_pseudo_rows(summary.residual.shape[1])) is None:
            return summary, 1.0
        count, rows = pseudo_data
        root = jnp.sqrt(summary.totals.count + count)
        factor = jnp.sqrt(summary.totals.divisor) / root
        scaled = replace(
            summary, projected=summary.projected * factor, residual=summary.residual * factor
        )
        return scaled.add_residual_rows(rows / root), factor

    def solve_scale(self, summary: Summary, coordinates: Float[Array, "p m"] | None) -> Scale:
        """Return the optimal noise for `coordinates`. None means least squares."""
        summary, factor = self.add_pseudo_rows(summary)
        scaled = None if coordinates is None else coordinates * factor
        return self.constrain(summary.compute_residual_scale(scaled))

    def constrain(self, scale: Scale) -> Scale:
        """Return the allowed noise of highest likelihood, for residuals of the given scale."""
        return scale

    def decode_log_var(self, log_var: Array, min_scale: Scale) -> Scale:
        """Return the scale that a solver's variables stand for. `min_scale` is `constrain(0)`."""
        return convert_to_scale(log_var, len(min_scale))

    def encode_log_var(self, scale: Scale, min_scale: Scale) -> Array:
        """Return a solver's variables for a start at `scale`."""
        return convert_to_log_var(scale)

    def get_row_features(self) -> Any:
        """Return the hyperparameter that has one entry per row, if there is one."""
        return None

    def replace_row_features(self, features: Any) -> Self:
        return self

    def compute_log_precision(self, gamma: Array, features: Array) -> Float[Array, " n"]:
        """Return log(σ² / σᵢ²) for each row."""
        return jnp.zeros(len(features))

    def couples_targets(self, m: int) -> bool:
        """Return whether Σ needs the m × m cross-products of the targets."""
        return m > 1 and self.kind == "full"

    def get_variance_shape(self, target_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of `noise_var` and `log_var`, for targets of shape () or (m,)."""
        return target_shape * {"isotropic": 0, "diagonal": 1, "full": 2}[self.kind]

    def count_parameters(self, m: int) -> int:
        """Return the number of free parameters in Σ."""
        return {"isotropic": 1, "diagonal": m, "full": m * (m + 1) // 2}[self.kind] * self.is_fitted
