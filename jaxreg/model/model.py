"""The choices that define an objective."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from jaxreg.errors import InputError
from jaxreg.model.arrays import convert_fields
from jaxreg.model.component import Constraint, ModelComponent
from jaxreg.model.noise import InverseWishart, Noise, NoiseModel
from jaxreg.model.params import Scale
from jaxreg.model.priors.autodiff import AutodiffPrior
from jaxreg.model.priors.base import Prior, PriorTerms
from jaxreg.model.priors.per_target import PerTargetRidge
from jaxreg.model.priors.ridge import Ridge
from jaxreg.model.reduced import ReducedData
from jaxreg.runtime.pytree import pytree, static
from jaxreg.status import Status, make_flag

_FLAT_PRIOR, _DEFAULT_NOISE = PriorTerms(), Noise()


@pytree
class Model:
    """The keywords of `fit` that define its objective."""

    intercept: bool = static(default=True)
    prior: Prior | None = None
    noise: NoiseModel = _DEFAULT_NOISE

    @classmethod
    def from_options(cls, intercept: bool, prior: Any, noise: Any) -> Model:
        """Return the model for these keywords, with their types checked but not their shapes."""
        if isinstance(prior, InverseWishart) or isinstance(noise, InverseWishart):
            reason = "InverseWishart is a prior on Σ; pass noise=Noise(prior=InverseWishart(...))"
            raise InputError(reason, parameter="noise")
        if not isinstance(prior, Prior | None):
            reason = (
                f"prior must be Ridge(lam), GaussianPrior(tau2), a Prior or None, not {prior!r}"
            )
            raise InputError(reason, parameter="prior")
        if noise is None or isinstance(noise, str):
            noise = Noise(noise) if noise else _DEFAULT_NOISE  # type: ignore[arg-type]
        elif isinstance(noise, NoiseModel):
            noise = convert_fields(noise)
        else:
            reason = f"noise must be Noise, KnownNoise, LogLinearNoise or a kind, not {noise!r}"
            raise InputError(reason, parameter="noise")
        if prior is not None:
            prior = convert_fields(prior, keeps_integers=not isinstance(prior, PriorTerms))
        return cls(intercept, prior, noise)

    @property
    def prior_terms(self) -> PriorTerms:
        if self.prior is None:
            return _FLAT_PRIOR
        if isinstance(self.prior, PriorTerms) and self.prior.has_closed_form:
            is_per_target = isinstance(self.prior, Ridge) and self.prior.per_target
            return PerTargetRidge(self.prior) if is_per_target else self.prior  # type: ignore[arg-type]
        return AutodiffPrior(self.prior)

    @property
    def has_closed_form(self) -> bool:
        return self.prior_terms.has_closed_form and not self.noise.varies_by_row

    @property
    def has_prior(self) -> bool:
        """Whether the coefficients or the noise have one."""
        return self.prior is not None or self.noise.has_prior

    @property
    def allows_empty_data(self) -> bool:
        """Whether the priors alone can determine every parameter."""
        is_noise_determined = self.noise.has_prior or not self.noise.is_fitted
        return self.prior_terms.is_absolute and is_noise_determined and not self.intercept

    @property
    def components(self) -> list[ModelComponent]:
        return [*([] if self.prior is None else [self.prior]), *self.noise.list_components()]

    def check_shapes(self, n: int, p: int, m: int) -> None:
        for component in self.components:
            component.check_shapes(n, p, m)

    def list_constraints(self) -> list[Constraint]:
        return [c for component in self.components for c in component.list_constraints()]

    def compute_penalty(
        self, coef: Float[Array, "p m"], noise_scale: Scale, total_weight: Scalar
    ) -> Scalar:
        """Return the terms that the priors on the coefficients and the noise add to `nll`."""
        penalty = self.prior_terms.compute_penalty(coef, noise_scale, total_weight)
        return penalty + self.noise.compute_penalty(noise_scale)

    def solve_scale(self, reduced: ReducedData, coordinates: Float[Array, "p m"] | None) -> Scale:
        """Return the optimal noise for `coordinates`. None means the solution of `reduced`."""
        if coordinates is not None:
            rows = self.prior_terms.compute_penalty_rows(reduced, coordinates)
            reduced = reduced.add_residual_rows(rows)
        return self.noise.solve_scale(reduced, coordinates)

    def compute_status(self, reduced: ReducedData, rank: Array) -> Array:
        """Return the flags of the optimum for valid inputs, given the penalised `rank`."""
        noise, prior = self.noise, self.prior_terms
        exact_targets = prior.find_exact_targets(reduced)
        is_exact = exact_targets.all() if noise.kind == "isotropic" else exact_targets.any()
        is_exact &= noise.is_fitted and not noise.has_prior and prior.has_closed_form
        is_deficient = rank < len(reduced.coef)
        status = make_flag(Status.EXACT_FIT, is_exact)
        status |= make_flag(Status.RANK_DEFICIENT, is_deficient)
        if not (prior.scales_with_noise or noise.has_floor):
            status |= make_flag(Status.DIVERGED, is_exact)
        if not self.allows_empty_data:
            return status
        return jnp.where(is_deficient & (reduced.totals.count == 0), Status.NO_DATA.value, status)
