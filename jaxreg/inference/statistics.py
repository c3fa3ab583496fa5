"""The uncertainty of one fit, from its summary and perhaps a sandwich."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from jaxreg.fitting.fit_result import Fit
from jaxreg.inference.covariance import (
    SUM_ERROR,
    FactoredCovariance,
    compute_scales,
    get_coef_matrix,
    get_noise_variance,
    is_identified,
    prepare_fit,
)
from jaxreg.inference.posterior_covariance import PosteriorCovariance, build_posterior_covariance
from jaxreg.inference.request import InferenceRequest
from jaxreg.linalg.definite import compute_safe_root
from jaxreg.linalg.scaling import compute_norm, divide_or_zero
from jaxreg.model.params import get_diagonal
from jaxreg.runtime.chunking import get_chunk_size, map_chunks
from jaxreg.runtime.dtypes import cast_floats
from jaxreg.runtime.host_transfer import stage
from jaxreg.runtime.pytree import pytree, replace, slice_tree
from jaxreg.status import FAILED, has_flag


@pytree
class Sandwich:
    """What the rows add to a fit's summary."""

    nobs: Scalar
    score_covariance: Float[Array, "m p+1 p+1"] | None
    """For residuals in units of `get_residual_unit`, with its small-sample correction."""
    df: Scalar | None
    is_consistent: Array
    """Whether the rows have the weight and the residual sum that the fit saw."""


@pytree
class InferenceStatistics:
    """`Inference` describes the fields. The counts stay in float64."""

    stderr: Float[Array, "p+1 m"]
    sigma: Float[Array, " m"]
    noise_var: Array
    r_squared: Float[Array, " m"]
    adj_r_squared: Float[Array, " m"]
    log_likelihood: Scalar
    aic: Scalar
    bic: Scalar
    log_evidence: Scalar | None
    noise_stderr: Array | None
    score_covariance: Array | None
    nobs: Scalar
    effective_df: Scalar
    df: Scalar

    def get_covariance(self, fit: Fit) -> Any:
        """Return a `FactoredCovariance`, or under a prior a `PosteriorCovariance`."""
        if fit.model.has_prior:
            return build_posterior_covariance(fit, ~jnp.isnan(self.nobs))
        sigma = self.sigma
        if self.score_covariance is not None:
            sigma = get_residual_unit(fit) + 0 * self.nobs  # NaN if the statistics are
        return FactoredCovariance.from_fit(fit, sigma, self.score_covariance)

    def compute_stderr(self, fit: Fit, u: Float[Array, "q p+1"], eps: float) -> Float[Array, "q m"]:
        """Return the standard errors for `u`, or NaN where a robust one is only rounding error."""
        covariance = self.get_covariance(fit)
        stderr = covariance.compute_stderr(u)
        if self.score_covariance is None:
            return stderr
        floor = self.compute_covariance_floor(fit, eps)
        errors = floor[:, None] + SUM_ERROR * jnp.abs(jnp.linalg.diagonal(covariance.middle))
        min_stderr = replace(covariance, middle=errors).compute_stderr(u)
        return jnp.where((stderr > min_stderr) | jnp.isinf(floor), stderr, jnp.nan)

    def compute_covariance_floor(self, fit: Fit, eps: float) -> Float[Array, " m"]:
        """Return the `score_covariance` that the errors of a fit rounded to `eps` could cause.

        They are all that remains of a residual at leverage 1, or of a cluster's sum of residuals
        if the design has a term for that cluster.
        """
        summary: Any = fit.summary
        if self.score_covariance is None:
            return jnp.zeros(len(self.sigma))
        totals, coef = summary.totals, get_coef_matrix(fit)
        terms = jnp.vstack([summary.x_scale[:, None] * coef, summary.residual])
        spread = compute_norm(terms) / jnp.sqrt(totals.mean_precision)
        level = jnp.abs(fit.centered_intercept.ravel())
        error = (max(eps, SUM_ERROR) * spread + eps * level) / get_residual_unit(fit)
        # Errors add coherently in a cluster. df + 1 is the number of clusters, or about `nobs`.
        coherence = self.nobs / jnp.minimum(self.df + 1, self.nobs)
        floor = error**2 * coherence * totals.weight / self.nobs
        return jnp.where((summary.residual == 0).all(0), jnp.inf, floor)


def get_residual_unit(fit: Fit) -> Float[Array, " m"]:
    """Return the root mean square of the least-squares residuals, or 1 where that is 0."""
    summary: Any = fit.summary
    unit = compute_norm(summary.residual) / jnp.sqrt(summary.totals.mean_precision)
    return jax.lax.stop_gradient(jnp.where(unit == 0, 1, unit))


def has_ambiguous_weights(fit: Fit, request: InferenceRequest) -> Any:
    if fit.summary is None:
        is_fractional = (fit.rows.weights % 1 > 0).any(-1)  # type: ignore[union-attr, operator]
    else:
        is_fractional = fit.summary.totals.fractional > 0
    return is_fractional & ~has_flag(fit.status, FAILED) & (request.weights_are is None)


@stage
def compute_statistics(
    fit: Fit, request: InferenceRequest, sandwich: Sandwich | None
) -> InferenceStatistics:
    if fit.status.ndim:

        def compute_chunk(start: Array, length: int) -> InferenceStatistics:
            fits, sandwiches = slice_tree((fit, sandwich), start, length)
            return jax.vmap(compute_statistics, (0, None, 0))(fits, request, sandwiches)

        size = 8 * math.prod(fit.coef.shape[1:]) * fit.coef.shape[fit.status.ndim]
        return map_chunks(compute_chunk, len(fit), get_chunk_size(size))
    dtype, fit = fit.coef.dtype, prepare_fit(fit)
    summary: Any = fit.summary
    model, m, eps = fit.model, fit.intercept.size, float(jnp.finfo(dtype).eps)
    nobs = sandwich.nobs if sandwich is not None and request.is_sampling else summary.totals.count
    effective_df, log_evidence = fit.rank.astype(float), None
    if model.prior is not None and model.noise.varies_by_row:
        effective_df *= jnp.nan
    elif model.prior is not None:
        posterior = PosteriorCovariance(fit)
        effective_df = posterior.compute_effective_rank() + model.intercept
        log_evidence = posterior.compute_log_evidence(eps)
    residual_scale, target_scale = compute_scales(fit)
    fitted_sigma = compute_safe_root(get_diagonal(get_noise_variance(fit)))
    sigma, df, noise_var = fitted_sigma, jnp.asarray(jnp.inf, float), fit.noise_var
    residual_df = jnp.where(nobs > effective_df, nobs - effective_df, jnp.nan)
    if not model.has_prior and model.noise.is_fitted and not model.noise.varies_by_row:
        sigma = model.noise.constrain(residual_scale * jnp.sqrt(nobs / residual_df))
        sigma = jnp.maximum(sigma, fitted_sigma) if model.noise.has_floor else sigma
        df = residual_df * (m if model.noise.kind == "isotropic" else 1)
        stretch = sigma * divide_or_zero(1, fitted_sigma)
        noise_var = (
            noise_var * stretch * stretch[:, None]
            if noise_var.ndim == 2
            else (sigma**2)[: noise_var.size].reshape(noise_var.shape)
        )
    unexplained = (residual_scale / target_scale) ** 2
    parameter_count = (
        m * effective_df
        + model.noise.count_parameters(m)
        + (0 if fit.params.gamma is None else len(fit.params.gamma))
    )
    statistics = InferenceStatistics(
        stderr=None,  # type: ignore[arg-type]
        sigma=sigma,
        noise_var=noise_var,
        r_squared=1 - unexplained,
        adj_r_squared=1 - unexplained * (nobs - model.intercept) / residual_df,
        log_likelihood=fit.log_likelihood,
        aic=2 * parameter_count - 2 * fit.log_likelihood,
        bic=jnp.log(nobs) * parameter_count - 2 * fit.log_likelihood,
        log_evidence=log_evidence,
        noise_stderr=None
        if fit.covariance is None
        else jnp.sqrt(jnp.diag(fit.covariance)[len(fit.coef) + 1 :]),
        score_covariance=None if sandwich is None else sandwich.score_covariance,
        nobs=nobs,
        effective_df=effective_df,
        df=df if sandwich is None or sandwich.df is None else sandwich.df,
    )
    covariance, is_known = statistics.get_covariance(fit), is_identified(fit, eps)[:, None]
    if model.has_prior:
        stderr = covariance.compute_term_stderr()
    else:
        stderr = statistics.compute_stderr(fit, covariance.get_loadings(), eps)
    statistics = replace(statistics, stderr=jnp.where(is_known, stderr, jnp.nan))
    is_void = has_flag(fit.status, FAILED) | has_ambiguous_weights(fit, request)
    is_void |= False if sandwich is None else ~sandwich.is_consistent
    statistics = jax.tree.map(lambda leaf: jnp.where(is_void, jnp.nan, leaf), statistics)
    counts = {name: getattr(statistics, name) for name in ("nobs", "effective_df", "df")}
    return replace(cast_floats(statistics, dtype), **counts)
