"""The Gaussian posterior of one fit's intercept and coefficients, with Σ held at its fitted value.

Along each axis of Σ, of variance σ², a prior acts as a ridge R, and the covariance is
σ²(XᵀAX + R)⁻¹. A prior that scales with the noise has one R for all axes, or one per target.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from jaxreg.fitting.fit_result import Fit
from jaxreg.inference.covariance import FactoredCovariance, get_noise_variance
from jaxreg.inference.wide_covariance import WideCovariance
from jaxreg.linalg.definite import (
    compute_inverse_root,
    compute_log_pseudodeterminant,
    compute_safe_root,
    compute_spectrum,
    triangularize_root,
)
from jaxreg.model.params import convert_to_scale, get_diagonal, unwhiten
from jaxreg.model.priors.quadratic import apply_penalty
from jaxreg.runtime.pytree import replace

type UnitCovariance = FactoredCovariance | WideCovariance


class PosteriorCovariance:
    """`fit` must come from `prepare_fit`. The methods are those of `FactoredCovariance`."""

    def __init__(self, fit: Fit, is_known: Any = True) -> None:
        self.fit, self.summary = fit, fit.summary
        prior, noise_var = fit.model.prior_terms, get_noise_variance(fit)
        variances, self.axes = get_diagonal(noise_var), None
        if noise_var.ndim == 2 and not prior.scales_with_noise:
            variances, self.axes = compute_spectrum(noise_var)
        self.axis_sigma = jnp.where(is_known, compute_safe_root(variances), jnp.nan)
        distinct = variances[:1] if fit.model.noise.kind == "isotropic" else variances
        self.totals = fit.summary.totals  # type: ignore[union-attr]
        self.ridges = prior.compute_equivalent_ridges(self.totals.weight, distinct, len(fit.coef))

    def compute_row_stderr(self, X: Float[Array, "n p"]) -> Float[Array, "n m"]:
        return self._mix_stderr(self._map_ridges(lambda unit, _: unit.compute_row_stderr(X)))

    def compute_term_stderr(self) -> Float[Array, "p+1 m"]:
        return self._mix_stderr(self._map_ridges(lambda unit, _: unit.compute_term_stderr()))

    def compute_matrices(self) -> Float[Array, "m p+1 p+1"]:
        matrices = self._map_ridges(lambda unit, _: unit.compute_matrices()[0])
        matrices = matrices * self.axis_sigma[:, None, None] * self.axis_sigma[:, None, None]
        return matrices if self.axes is None else jnp.tensordot(self.axes**2, matrices, 1)

    def transform_normals(self, normals: Float[Array, "k s m"]) -> Float[Array, "p+1 s m"]:
        """Return draws of the intercept and the coefficients, less their mean."""
        k, s, m = normals.shape
        normals = normals if self.axes is None else normals @ self.axes
        per_ridge = normals.reshape(k, s * m // len(self.ridges), len(self.ridges))

        def transform(unit: UnitCovariance, _: Array, values: Array) -> Array:
            # The prior's principal axes are not a smooth function of the data, but a triangle is.
            is_rotated = not self.fit.model.prior_terms.is_in_gram and len(self.fit.coef) > 0
            if is_rotated and isinstance(unit, FactoredCovariance):
                unit = replace(unit, basis=triangularize_root(unit.basis))
            return unit.transform_normals(values)

        errors = self._map_ridges(transform, jnp.moveaxis(per_ridge, 2, 0))
        errors = jnp.moveaxis(errors, 0, 2).reshape(errors.shape[1], s, m)
        if self.axes is not None:
            return errors * self.axis_sigma @ self.axes.T
        scale = convert_to_scale(self.fit.params.log_var, m)
        return unwhiten(errors, scale)

    def compute_effective_rank(self) -> Scalar:
        """Return the trace of the hat matrix without the intercept, averaged over the targets."""

        def compute_shrinkage(unit: UnitCovariance, ridge: Array) -> Scalar:
            if isinstance(unit, WideCovariance):
                return ridge @ unit.compute_term_stderr()[1:, 0] ** 2
            return jnp.sum(unit.basis * apply_penalty(ridge, unit.basis))

        rank = self.fit.rank - self.fit.model.intercept
        return rank - self._map_ridges(compute_shrinkage).mean()

    def compute_log_evidence(self, eps: float) -> Scalar:
        """Return log p(y | X, Σ): the integrand's peak, times the posterior's volume.

        Each direction without a penalty has a prior of density 1. `eps` is the prior's rounding.
        """
        fit, model, m = self.fit, self.fit.model, len(self.axis_sigma)

        def compute_volume(unit: UnitCovariance, ridge: Array) -> tuple[Scalar, Array]:
            if ridge.ndim == 2:
                log_det, flat_count = compute_log_pseudodeterminant(ridge, eps)
            else:
                log_det = jnp.log(jnp.where(ridge == 0, 1, ridge)).sum()
                flat_count = jnp.sum(ridge == 0)
            return log_det - unit.log_det, flat_count + model.intercept

        log_ratios, flat_counts = self._map_ridges(compute_volume)
        log_variances = math.log(2 * math.pi) + get_diagonal(fit.params.log_var)
        volumes = log_ratios + jnp.where(flat_counts > 0, flat_counts * log_variances, 0)
        noise_penalty = model.noise.compute_penalty(convert_to_scale(fit.params.log_var, m))
        peak = noise_penalty - self.totals.divisor * fit.objective
        is_proper = fit.rank == len(fit.coef) + model.intercept
        return jnp.where(is_proper, peak + jnp.broadcast_to(volumes, m).sum() / 2, jnp.nan)

    def _map_ridges(self, function: Callable[..., Any], *operands: Array) -> Any:
        """Stack `function(covariance over σ², ridge, *operands)`, one ridge in memory at a time."""

        def call(inputs: tuple[Array, ...]) -> Any:
            return function(self._invert_precision(inputs[0]), *inputs)

        if len(self.ridges) > 1:
            return jax.lax.map(call, (self.ridges, *operands))
        result = call(tuple(array[0] for array in (self.ridges, *operands)))
        return jax.tree.map(lambda leaf: leaf[None], result)

    def _invert_precision(self, ridge: Array) -> UnitCovariance:
        fit, summary = self.fit, self.summary
        if fit.rows is not None:
            return WideCovariance.from_rows(fit.rows, fit.shift, ridge, fit.model.intercept)
        unit = FactoredCovariance.from_fit(fit, jnp.ones(1))
        if summary is None or summary.unpenalized is None:
            return unit
        basis = summary.basis / jnp.sqrt(self.totals.divisor)
        precision = summary.unpenalized.gram + basis.T @ apply_penalty(ridge, basis)
        is_ignored = jnp.diag(precision) == 0  # neither the data nor the penalty determines it
        root = compute_inverse_root(precision + jnp.diag(is_ignored))
        return replace(unit, basis=jnp.where(is_ignored, 0, basis) @ root)

    def _mix_stderr(self, stderr: Float[Array, "#m n 1"]) -> Float[Array, "n m"]:
        stderr = stderr[..., 0].T * self.axis_sigma
        return stderr if self.axes is None else compute_safe_root(stderr**2 @ self.axes.T**2)


def build_posterior_covariance(fit: Fit, is_known: Any = True) -> Any:
    """Return the covariance at the fitted noise, or NaN unless `is_known`.

    If the noise varies by row, it is Laplace's approximation.
    """
    if fit.covariance is None:
        return PosteriorCovariance(fit, is_known)
    return FactoredCovariance.from_fit(fit, jnp.where(is_known, jnp.ones(1), jnp.nan))
