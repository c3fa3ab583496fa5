"""The covariance of the estimates, kept in factors so that offsets and units cost no digits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Scalar

from jaxreg.errors import InputError, Remedy
from jaxreg.fitting.fit_result import Fit
from jaxreg.linalg.decompositions import compute_eigh
from jaxreg.linalg.definite import compute_inverse_root, compute_safe_root
from jaxreg.linalg.double_double import DoubleDouble
from jaxreg.linalg.matmul import matmul, sum_axis
from jaxreg.linalg.scaling import compute_norm, divide_or_zero
from jaxreg.model.data import subtract_shift
from jaxreg.model.names import Names
from jaxreg.model.reduced import Summary, Totals, UnpenalizedTerms
from jaxreg.runtime.dtypes import FLOAT64_EPS, cast_floats, is_floating
from jaxreg.runtime.pytree import pytree, replace
from jaxreg.status import FAILED, Status, has_flag

_ROUNDING_COUNT = 64
SUM_ERROR = FLOAT64_EPS**0.75
"""A bound on the relative error of float64 sums over the rows, and of level 1."""


def check_fit(caller: str, fit: Any) -> Fit:
    """Return `fit`, or raise if its covariance cannot be computed."""
    if not isinstance(fit, Fit):
        reason = f"{caller} takes the result of jaxreg.fit, not a {type(fit).__name__}"
        raise InputError(reason, parameter="fit")
    if not fit.model.prior_terms.has_closed_form:
        name = type(fit.model.prior).__name__
        reason = f"{caller} has no posterior for {name}; it supports Ridge and GaussianPrior"
        raise InputError(reason, parameter="fit")
    if fit.summary is None and fit.rows is None:
        raise InputError(
            f"{caller} needs a prior if there are more features than rows",
            parameter="fit",
            remedies=["use fewer features", Remedy.USE_RIDGE],
        )
    return fit


def strip_fit(fit: Fit) -> Fit:
    """Return `fit` without its names and its per-row hyperparameters, which would compile again."""
    return replace(
        fit,
        names=Names(),
        model=replace(fit.model, noise=fit.model.noise.replace_row_features(None)),
    )


def prepare_fit(fit: Fit) -> Fit:
    """Return one fit in float64, with finite `rows` and a summary of them if it is wide.

    A failed fit becomes zeros, which keeps its NaN out of the gradient of an input that it shares.
    """
    is_ok = ~has_flag(fit.status, FAILED)
    rows = None if fit.rows is None else fit.rows.cast_weights().remove_hidden_values(is_ok)
    fit = jax.tree.map(
        lambda leaf: jnp.where(is_ok, leaf, 0) if is_floating(leaf) else leaf,
        cast_floats(replace(fit, rows=None), float),
    )
    return fit if rows is None else replace(fit, rows=rows, summary=_summarize_rows(fit, rows))


def _summarize_rows(fit: Fit, rows: Any) -> Summary:
    """Return a summary that has the totals and the scales of a wide fit, and no coordinates."""
    counts, log_precisions = rows.compute_count_terms()
    weights, count = rows.effective_weights, counts.sum()
    divisor = jnp.where(count == 0, 1, count)
    mean_precision = jnp.where(count == 0, 1, weights.sum() / divisor)
    totals = Totals(count, mean_precision, log_precisions.sum() / divisor, jnp.sum(counts % 1))
    targets = subtract_shift(rows.Y, fit.centered_intercept.ravel())
    residuals = targets - matmul(subtract_shift(rows.X, fit.shift), get_coef_matrix(fit))
    targets -= weights @ targets / weights.sum() if fit.model.intercept else 0
    residual_scale, target_scale = (
        compute_safe_root(sum_axis(weights[:, None] * values * values) / divisor)
        for values in (residuals, targets)
    )
    empty = jnp.zeros((0, 0))
    terms = UnpenalizedTerms(empty, residual_scale, target_scale)
    fields = empty, targets[:0], residual_scale[None], jnp.zeros(0), jnp.int32(0)
    return Summary(totals, *fields, unpenalized=terms)


def stack_terms(fit: Fit) -> Array:
    """Return the coefficients, after the intercept if there is one."""
    coef, axis = fit.coef, np.ndim(fit.status)
    if not fit.model.intercept:
        return coef
    intercept = fit.intercept.reshape(*coef.shape[:axis], 1, *coef.shape[axis + 1 :])
    return coef.__array_namespace__().concat([intercept, coef], axis=axis)


def get_coef_matrix(fit: Fit) -> Float[Array, "p m"]:
    return fit.coef.reshape(len(fit.coef), fit.intercept.size)


def get_noise_variance(fit: Fit) -> Float[Array, "m *m"]:
    """Return the fitted Σ if it couples several targets, and else its diagonal."""
    m = fit.intercept.size
    if fit.model.noise.couples_targets(m):
        return fit.noise_var
    return jnp.broadcast_to(fit.noise_var.ravel(), m)


def compute_scales(fit: Fit) -> tuple[Float[Array, " m"], Float[Array, " m"]]:
    """Return the root mean square of the weighted residuals and centred targets, unpenalised."""
    summary: Any = fit.summary
    if summary.unpenalized is not None:
        return summary.unpenalized.residual_scale, summary.unpenalized.target_scale
    totals, prior, coef = summary.totals, fit.model.prior_terms, get_coef_matrix(fit)

    def subtract_penalty(rows: Array, coef: Array) -> Array:
        norms = jax.lax.stop_gradient(compute_norm(rows))
        inverse = divide_or_zero(1, norms)
        penalty = prior.compute_scatter(coef, totals.weight, False) / totals.divisor
        squares = sum_axis((rows * inverse) ** 2) - penalty * inverse * inverse
        return norms * compute_safe_root(squares)

    target_rows = jnp.vstack([summary.projected, summary.residual])
    return subtract_penalty(summary.residual, coef), subtract_penalty(target_rows, 0 * coef)


@pytree
class FactoredCovariance:
    """The fitted mean at x has variance σ²·uᵀMu, where u = (level_error, (x − center)·basis)."""

    center: DoubleDouble
    level_error: Scalar
    basis: Float[Array, "p p"]
    sigma: Float[Array, " m"]
    middle: Float[Array, "#m p+1"] | Float[Array, "m p+1 p+1"]
    """M for each target, or its diagonal."""

    @classmethod
    def from_fit(
        cls, fit: Fit, sigma: Array, score_covariance: Array | None = None
    ) -> FactoredCovariance:
        """`score_covariance` is M of a sandwich, for residuals in units of `sigma`."""
        summary: Any = fit.summary
        p = len(summary.basis)
        if fit.covariance is not None:
            origin = DoubleDouble.convert(jnp.zeros(p))
            unit = jnp.where(jnp.isnan(sigma), jnp.nan, 1)
            return cls(
                origin, jnp.ones(()), jnp.eye(p), unit, fit.covariance[None, : p + 1, : p + 1]
            )
        totals = summary.totals
        level_error = 1 / jnp.sqrt(totals.weight) if fit.model.intercept else jnp.zeros(())
        middle = jnp.ones((1, p + 1)) if score_covariance is None else score_covariance
        basis = summary.kept_basis / jnp.sqrt(totals.divisor)
        return cls(fit.shift, level_error, basis, sigma, middle)

    @property
    def log_det(self) -> Scalar:
        """Of the precision of the intercept and the coefficients, if σ² and M are 1."""
        level_error = jnp.where(self.level_error == 0, 1, self.level_error)
        return -2 * (jnp.linalg.slogdet(self.basis)[1] + jnp.log(level_error))

    def whiten_rows(self, X: Float[Array, "n p"]) -> Float[Array, "n p+1"]:
        """Return u for each row."""
        # A column of zeros in the product costs less than a concatenation in each consumer.
        u = matmul(subtract_shift(X, self.center), jnp.pad(self.basis, ((0, 0), (1, 0))))
        return u + jnp.zeros(u.shape[1]).at[0].set(self.level_error)

    def whiten_contrasts(self, matrix: Float[Array, "q p+1"]) -> Float[Array, "q p+1"]:
        """Return u for each linear combination of the intercept and the coefficients."""
        levels = matrix[:, :1]
        centered = matrix[:, 1:] - levels * self.center.high - levels * self.center.low
        return jnp.hstack([levels * self.level_error, matmul(centered, self.basis)])

    def get_loadings(self) -> Float[Array, "p+1 p+1"]:
        """Return u for the intercept and for each coefficient."""
        at_origin = self.whiten_rows(jnp.zeros((1, len(self.basis))))
        return jnp.vstack([at_origin, jnp.pad(self.basis, ((0, 0), (1, 0)))])

    def compute_stderr(self, u: Float[Array, "n p+1"]) -> Float[Array, "n m"]:
        norms = jax.lax.stop_gradient(compute_norm(u, axis=1))[:, None]
        unit = u * divide_or_zero(1, norms)
        relative = sum_axis(self._multiply_by_middle(unit) * unit, -1).T
        stderr = norms * self.sigma * compute_safe_root(relative)
        if self.middle.ndim == 2:
            return stderr
        rounding = SUM_ERROR**0.5 * jnp.abs(jnp.linalg.diagonal(self.middle)).sum(-1)
        return jnp.where(relative < -rounding, jnp.nan, stderr)  # two-way clusters can be negative

    def compute_row_stderr(self, X: Float[Array, "n p"]) -> Float[Array, "n m"]:
        """Return the standard error of the fitted mean at each row."""
        return self.compute_stderr(self.whiten_rows(X))

    def compute_term_stderr(self) -> Float[Array, "p+1 m"]:
        return self.compute_stderr(self.get_loadings())

    def transform_normals(self, normals: Float[Array, "p+1 *s"]) -> Float[Array, "p+1 *s"]:
        """Return errors of the intercept and the coefficients of one target, from N(0, 1) draws."""
        loadings = self.get_loadings() * self.sigma
        if self.middle.ndim == 3:
            # Without an intercept, the first row of M is 0. So is its draw, once it is masked.
            is_fixed = jnp.diag(self.middle[0]) == 0
            middle = self.middle[0] + jnp.diag(is_fixed)
            loadings = (loadings * ~is_fixed) @ (middle @ compute_inverse_root(middle))
        return jnp.tensordot(loadings, normals, 1)

    def compute_matrices(self) -> Float[Array, "m p+1 p+1"]:
        """Return the covariance of the intercept and the coefficients, per target."""
        loadings = self.get_loadings() * self.sigma[:, None, None]
        return self._multiply_by_middle(loadings) @ loadings.mT

    def compute_wald_statistic(
        self,
        directions: Float[Array, "q p+1"],
        coordinates: Float[Array, "q m"],
        rank: Array,
        floor: Float[Array, " m"],
        eps: float,
    ) -> Float[Array, " m"]:
        """Return the statistic for `coordinates` along `directions`: `rank` orthonormal u, or 0.

        It is NaN if M is singular, to within its absolute error `floor` and its rounding `eps`.
        """
        scaled = coordinates.T / self.sigma[:, None]
        if self.middle.ndim == 2:
            return jnp.sum(scaled**2, axis=1)
        middle = matmul(matmul(directions, self.middle), directions.T)
        unit = divide_or_zero(1, compute_safe_root(jnp.linalg.diagonal(middle)))
        eigenvalues, axes = compute_eigh(middle * unit[..., None] * unit[:, None])
        errors = floor[:, None] * jnp.einsum("mi,mij->mj", unit**2, axes**2)
        is_kept = eigenvalues > errors + max(SUM_ERROR, len(self.basis) * eps)
        components = jnp.einsum("mi,mij->mj", scaled * unit, axes)
        statistic = jnp.where(is_kept, divide_or_zero(components**2, eigenvalues), 0).sum(-1)
        return jnp.where(is_kept.sum(-1) == rank, statistic, jnp.nan)

    def _multiply_by_middle(self, u: Array) -> Float[Array, "#m n p+1"]:
        return u * self.middle[:, None] if self.middle.ndim == 2 else u @ self.middle


def is_estimable(
    fit: Fit, X: Float[Array, "n p"], eps: float, levels: Float[Array, "n 1"] | float = 1.0
) -> Bool[Array, " n"]:
    """Return whether all solutions have the same `levels`·b + XW, to within rounding of `eps`."""
    summary: Any = fit.summary
    if fit.rows is not None:
        return jnp.full(len(X), ~has_flag(fit.status, Status.RANK_DEFICIENT))
    null_basis = summary.null_basis
    centered = subtract_shift(X, levels * fit.shift.high) - levels * fit.shift.low
    slack = eps**0.5 * (jnp.abs(centered) + jnp.abs(levels) * summary.x_scale)
    slack += _ROUNDING_COUNT * eps * jnp.abs(levels * fit.shift.high)
    components = jnp.abs(matmul(centered, null_basis))
    is_in_span = (components <= matmul(slack, jnp.abs(null_basis))).all(-1)
    return is_in_span | ~has_flag(fit.status, Status.RANK_DEFICIENT)


def is_identified(fit: Fit, eps: float) -> Bool[Array, " p+1"]:
    """Return whether the intercept and each coefficient are the same in all solutions."""
    summary: Any = fit.summary
    is_unique = jnp.full(len(fit.coef), ~has_flag(fit.status, Status.RANK_DEFICIENT))
    if fit.rows is None:
        is_unique |= (summary.null_basis == 0).all(axis=1)
    return jnp.concatenate([is_estimable(fit, jnp.zeros((1, len(is_unique))), eps), is_unique])


def find_known_terms(fit: Fit, eps: float) -> Bool[Array, " p+1"]:
    return is_identified(fit, eps) & ~has_flag(fit.status, FAILED)
