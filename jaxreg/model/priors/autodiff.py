"""The terms of a prior that defines only its penalty, by automatic differentiation."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from jaxreg.linalg.decompositions import compute_eigh
from jaxreg.linalg.scaling import divide_or_zero
from jaxreg.model.params import Scale
from jaxreg.model.priors.base import Prior, PriorTerms
from jaxreg.model.reduced import Summary

_RANK_TOLERANCE = 1e-12


class AutodiffPrior(PriorTerms):
    """An adapter for `prior`. Its least-squares point is only a reference, not the optimum."""

    prior: Prior

    has_closed_form: ClassVar[bool] = False
    is_in_gram: ClassVar[bool] = False
    scales_with_noise: ClassVar[bool] = False

    def compute_penalty(
        self, coef: Float[Array, "p m"], noise_scale: Scale, total_weight: Scalar
    ) -> Scalar:
        return self.prior.compute_penalty(coef, noise_scale, total_weight)

    def compute_curvature(self, summary: Summary, scale: Scale) -> Float[Array, " p"]:
        hessian = self._compute_hessian(summary, summary.basis @ summary.projected, scale)
        return jnp.sqrt(jnp.abs(jnp.diag(hessian)))

    def compute_rank(self, summary: Summary, coef: Array, scale: Scale) -> Array:
        """Add the rank of the penalty's Hessian on the null space of the data."""
        is_null = ~summary.is_kept
        hessian = jnp.where(
            is_null & is_null[:, None], self._compute_hessian(summary, coef, scale), 0
        )
        unit = divide_or_zero(1, jnp.sqrt(jnp.abs(jnp.diag(hessian))))
        eigenvalues, _ = compute_eigh(hessian * unit * unit[:, None])
        return summary.rank + jnp.sum(eigenvalues > _RANK_TOLERANCE, dtype=jnp.int32)

    def _compute_hessian(self, summary: Summary, coef: Array, scale: Scale) -> Float[Array, "p p"]:
        """Return the penalty's Hessian over N in the coordinates, averaged over the targets."""

        def compute_shifted_penalty(step: Array, direction: Array) -> Scalar:
            moved = coef + jnp.outer(summary.basis @ step, direction)
            return self.compute_penalty(moved, scale, totals.weight) / totals.divisor

        (p, m), totals = coef.shape, summary.totals
        compute_hessians = jax.vmap(jax.hessian(compute_shifted_penalty), (None, 0))
        hessians = compute_hessians(jnp.zeros(p), jnp.eye(m))
        return hessians.mean(0)
