"""The passes over one fit's rows: a check that they are its own, the sandwich, and influence."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from jaxreg.fitting.batch import Output
from jaxreg.fitting.fit_result import Fit
from jaxreg.inference.covariance import (
    FactoredCovariance,
    compute_scales,
    get_coef_matrix,
    prepare_fit,
)
from jaxreg.inference.newey_west import multiply_scores, sum_lagged_products
from jaxreg.inference.posterior_covariance import build_posterior_covariance
from jaxreg.inference.request import InferenceRequest
from jaxreg.inference.statistics import (
    InferenceStatistics,
    Sandwich,
    compute_statistics,
    get_residual_unit,
)
from jaxreg.linalg.matmul import compute_gram_matrix, matmul
from jaxreg.model.data import RegressionData, subtract_shift
from jaxreg.model.model import Model
from jaxreg.model.objectives import absorb_row_noise, compute_objective
from jaxreg.runtime.dtypes import cast_floats
from jaxreg.runtime.host_transfer import stage
from jaxreg.runtime.pytree import pytree, replace
from jaxreg.statistics.device_rows import RowSource, sum_blocks
from jaxreg.status import FAILED, has_flag

_ROUNDING_COUNT = 16
_MAX_HIDDEN_DEVIATION = 1e30  # in units of scale; the products of a larger one could overflow
_LEVERAGE_POWERS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}


@pytree
class Influence:
    """One entry per row. `Inference` describes the fields."""

    fitted: Float[Array, "n m"]
    standardized_residuals: Float[Array, "n m"]
    leverage: Float[Array, " n"] | None = None
    cooks_distance: Float[Array, "n m"] | None = None


class RowSums(NamedTuple):
    nobs: Scalar
    weight: Scalar
    squares: Float[Array, " m"]
    score_products: Float[Array, "m p+1 p+1"] | None
    nll: Scalar | None = None
    """If the noise varies by row. It shows whether the rows are in the order of Z."""
    singleton_count: Scalar | None = None
    """Under two-way clusters, the rows alone in their pair, which `score_products` then covers."""


def analyze_rows(source: RowSource, args: tuple[Fit, InferenceRequest]) -> Output:
    """Return one fit's statistics, whether the rows are consistent with it, and their influence."""
    fit, request = args
    if request.lags is None:
        sums = sum_blocks(source, _sum_block, fit, request)
    else:
        sums = source.sum_with_overlap(_sum_lagged_block, request.lags, fit, request)
    cluster_scores = []
    if request.cov == "cluster":
        cluster_scores = source.sum_by_label(_flatten_scores, request.cluster_bounds, fit, request)
    statistics, is_consistent = _combine_sums(fit, request, sums, cluster_scores)
    return Output(
        (statistics, is_consistent),
        row_values=source.map(_compute_influence, fit, request, statistics),
    )


class _Rows:
    """A block of rows as one fit sees them, in float64.

    An inactive row keeps its values for the derivative in its weight, if they are of a usable size.
    """

    def __init__(self, block: RegressionData, fit: Fit, request: InferenceRequest) -> None:
        self.eps = float(jnp.finfo(fit.coef.dtype).eps)
        self.fit = fit = prepare_fit(fit)
        self.data = data = block.cast_weights()
        self.unit = get_residual_unit(fit)
        is_ok = ~has_flag(fit.status, FAILED)

        def find_usable(deviations: Array, scale: Any) -> Array:
            limit = jnp.where(scale > 0, _MAX_HIDDEN_DEVIATION * scale, jnp.inf)
            return ((data.is_active | (jnp.abs(deviations) < limit).all(1)) & is_ok)[:, None]

        level, summary = fit.centered_intercept.ravel(), fit.summary
        x_scale = summary.x_scale if fit.rows is None else 0.0  # type: ignore[union-attr]
        self.has_features = has_features = find_usable(data.X - fit.shift.high, x_scale)
        is_usable = has_features & find_usable(data.Y - level, self.unit)
        self.X = jnp.where(has_features, data.X, 0)
        deviations = matmul(subtract_shift(self.X, fit.shift), get_coef_matrix(fit))
        self.fitted = jnp.where(has_features, level + deviations, jnp.nan)
        self.residuals = jnp.where(is_usable, subtract_shift(data.Y, level) - deviations, 0)
        self.weights = jnp.where(is_usable[:, 0], data.effective_weights, 0)
        # Each row is `copies` observations, of `unit_weights` each.
        if request.is_sampling:
            self.copies, self.unit_weights = data.is_active.astype(float), self.weights
        else:
            precision = jnp.ones(len(data.Y)) if data.precision is None else data.precision
            is_counted = is_usable[:, 0] & (precision > 0) & jnp.isfinite(precision)
            self.copies = jnp.where(is_counted, data.counts, 0)
            self.unit_weights = jnp.where(is_counted, precision, 0)

    def sum_totals(self, is_included: Any = True) -> tuple[Scalar, Scalar, Float[Array, " m"]]:
        """Return the first three fields of `RowSums`."""
        copies, weights = (jnp.where(is_included, a, 0) for a in (self.copies, self.weights))
        squares = weights[:, None] * (self.residuals / self.unit) ** 2
        return copies.sum(), weights.sum(), squares.sum(0)

    @functools.cached_property
    def whitened(self) -> Float[Array, "n p+1"]:
        whitened = FactoredCovariance.from_fit(self.fit, self.unit).whiten_rows(self.X)
        return jnp.where(self.has_features, whitened, 0)

    @property
    def scores(self) -> Float[Array, "m n p+1"]:
        """Of all copies of each row together."""
        return self.whitened * (self.weights * (self.residuals / self.unit).T)[:, :, None]

    @functools.cached_property
    def leverage(self) -> Float[Array, " n"]:
        if self.fit.rows is None:
            return self.unit_weights * jnp.sum(self.whitened**2, axis=1)
        unit_noise = replace(self.fit, noise_var=jnp.ones_like(self.fit.noise_var))
        stderr = build_posterior_covariance(unit_noise).compute_row_stderr(self.X)
        return self.unit_weights * stderr[:, 0] ** 2

    @property
    def one_minus_leverage(self) -> Float[Array, " n"]:
        """NaN where the fit passes through a row, whose residual is then only rounding error."""
        fill_value = jnp.where(self.data.is_active, jnp.nan, 1)
        return jnp.where(1 - self.leverage > self.eps**0.6, 1 - self.leverage, fill_value)


@jax.custom_jvp
def _sum_score_products(scores: Float[Array, "m n k"], copies: Float[Array, " n"]) -> Array:
    return jax.vmap(compute_gram_matrix)([scores * jnp.sqrt(copies)[:, None]])


@_sum_score_products.defjvp
def _differentiate_score_products(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Avoid the square root, which has no derivative at 0."""

    def multiply(scores: Array, copies: Array) -> Array:
        return matmul(scores.mT * copies, scores)

    return _sum_score_products(*primals), jax.jvp(multiply, primals, tangents)[1]


def _sum_block(block: RegressionData, fit: Fit, request: InferenceRequest) -> RowSums:
    rows, products, singleton_count = _Rows(block, fit, request), None, None
    residuals = rows.residuals / rows.unit
    if (power := _LEVERAGE_POWERS.get(request.cov)) is not None:
        factors = rows.unit_weights / (rows.one_minus_leverage ** (power / 2) if power else 1)
        scores = rows.whitened * (factors * residuals.T)[:, :, None]
        products = _sum_score_products(scores, rows.copies)
    elif request.is_two_way:
        is_singleton = (jnp.asarray(block.labels)[:, 2] < 0) & rows.data.is_active
        products = _sum_score_products(rows.scores, is_singleton.astype(float))
        singleton_count = is_singleton.sum(dtype=float)
    nll = None if block.noise_features is None else _compute_nll(rows)
    return RowSums(*rows.sum_totals(), products, nll, singleton_count)


def _compute_nll(rows: _Rows) -> Scalar:
    """Return `nll` from the residuals, which unlike X and y have no offset to cancel."""
    params = replace(rows.fit.params, coef=jnp.zeros(0), intercept=0)
    data = replace(rows.data, X=rows.data.X[:, :0], Y=rows.residuals).remove_hidden_values()
    return compute_objective(params, data, Model(noise=rows.fit.model.noise))


def _flatten_scores(
    block: RegressionData, fit: Fit, request: InferenceRequest
) -> Float[Array, "n _"]:
    """Return, for each target in turn, whether the row is active and then its scores."""
    rows = _Rows(block, fit, request)
    scores = rows.scores.swapaxes(0, 1)
    is_active = jnp.broadcast_to(rows.data.is_active[:, None, None], (*scores.shape[:2], 1))
    return jnp.dstack([is_active, scores]).reshape(len(scores), -1)


def _sum_lagged_block(
    block: RegressionData, is_included: Array, fit: Fit, request: InferenceRequest
) -> RowSums:
    rows = _Rows(block, fit, request)
    is_one_time = (rows.copies == 0) | (rows.copies == 1)  # other counts have no time order
    products = sum_lagged_products(rows.scores, block.labels, is_included, request.lags or 0)
    products = jnp.where(is_one_time.all(), products, jnp.nan)
    return RowSums(*rows.sum_totals(is_included), products)


def _combine_clusters(cluster_scores: list[Array], sums: RowSums) -> tuple[Array, Scalar]:
    """Return the products of the clusters' scores times G / (G − 1), and the least G less 1.

    Two-way clusters add those of both columns, and subtract those of their pairs.
    """
    products, counts = [], []
    for column in cluster_scores:
        scores = column.reshape(len(column), len(sums.squares), -1).swapaxes(0, 1)
        products.append(multiply_scores(scores, scores)[:, 1:, 1:])
        counts.append(jnp.sum(column[:, 0] > 0, dtype=float))
    if sums.singleton_count is not None and sums.score_products is not None:
        products[2] = -(products[2] + sums.score_products)
        counts[2] += sums.singleton_count
    df = jnp.stack(counts) - 1
    factors = jnp.where(df > 0, (df + 1) / df, jnp.nan)
    return jnp.sum(jnp.stack(products) * factors[:, None, None, None], 0), df.min()


@stage
def _combine_sums(
    fit: Fit, request: InferenceRequest, sums: RowSums, cluster_scores: list[Array]
) -> tuple[InferenceStatistics, Array]:
    eps, exact_fit = float(jnp.finfo(fit.coef.dtype).eps), prepare_fit(fit)
    summary: Any = exact_fit.summary
    totals = summary.totals
    tol = eps**0.25  # above any solver's tolerance, and far below the effect of other data
    offset = jnp.abs(exact_fit.shift.high) @ jnp.abs(get_coef_matrix(exact_fit))
    offset += jnp.abs(exact_fit.centered_intercept)
    expected_scale, target_scale = compute_scales(exact_fit)
    slack = (
        tol * jnp.maximum(target_scale, summary.target_scale)
        + _ROUNDING_COUNT * eps * jnp.sqrt(totals.mean_precision) * offset
    )
    residual_scale = jnp.sqrt(sums.squares / totals.divisor) * get_residual_unit(exact_fit)
    has_same_residuals = jnp.abs(residual_scale - expected_scale) <= slack
    nobs = sums.nobs if request.is_sampling else totals.count
    is_consistent = jnp.abs(sums.weight - totals.weight) <= tol * totals.weight
    is_consistent &= jnp.abs(sums.nobs - nobs) <= tol * nobs
    if fit.model.noise.varies_by_row:
        has_same_residuals = jnp.isfinite(residual_scale)
    if sums.nll is not None:
        nll_error = jnp.abs(sums.nll + exact_fit.log_likelihood) / totals.count
        has_same_residuals &= nll_error <= tol + _ROUNDING_COUNT * eps * (
            offset + summary.target_scale
        ) / get_residual_unit(exact_fit)
    is_consistent &= has_same_residuals.all()

    products = sums.score_products
    df = None
    residual_df = jnp.where(nobs > fit.rank, nobs - fit.rank, jnp.nan)
    correction = nobs / residual_df if request.cov in ("HC1", "HAC") else residual_df / residual_df
    if cluster_scores:
        products, df = _combine_clusters(cluster_scores, sums)
        correction = (nobs - 1) / residual_df
    sandwich = Sandwich(
        nobs, None if products is None else products * correction, df, is_consistent
    )
    return compute_statistics(fit, request, sandwich), is_consistent


def _compute_influence(
    block: RegressionData, fit: Fit, request: InferenceRequest, statistics: InferenceStatistics
) -> Influence | None:
    dtype, model, rows = fit.coef.dtype, fit.model, _Rows(block, fit, request)
    if model.noise.varies_by_row and block.noise_features is None:  # groups do not keep Z
        return None
    is_active = rows.data.is_active
    precision = absorb_row_noise(rows.fit.params, rows.data, model.noise)[1].precision
    sigma = 1 if model.noise.varies_by_row else statistics.sigma
    root_precision = 1 if precision is None else jnp.sqrt(precision)[:, None]
    residuals = jnp.where(is_active[:, None], rows.residuals / sigma, jnp.nan)
    influence = Influence(rows.fitted, residuals * root_precision)
    if model.has_closed_form and model.prior_terms.is_in_gram:  # the fitted values are linear in y
        residuals /= jnp.sqrt(rows.one_minus_leverage)[:, None]
        mean_count = rows.fit.summary.totals.count / statistics.nobs  # type: ignore[union-attr]
        factors = (
            rows.unit_weights
            / mean_count
            * rows.leverage
            / statistics.effective_df
            / rows.one_minus_leverage
        )
        influence = replace(
            influence,
            standardized_residuals=residuals * root_precision,
            leverage=jnp.where(is_active, rows.leverage, jnp.nan),
            cooks_distance=residuals**2 * factors[:, None],
        )
    return cast_floats(influence, dtype)
