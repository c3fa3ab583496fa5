"""The objective and the estimates as explicit functions of the coefficients and the data.

Given the coefficients (and γ), the intercept and the noise are determined. Derivatives through a
fit are taken of these functions, so they involve no square root of a weight and no factor of X.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from jaxreg.linalg.double_double import DoubleDouble
from jaxreg.linalg.matmul import matmul, multiply_columns
from jaxreg.linalg.scaling import power_of_two
from jaxreg.model.data import RegressionData, subtract_shift
from jaxreg.model.likelihood import compute_gaussian_nll
from jaxreg.model.model import Model
from jaxreg.model.objectives import apply_row_noise
from jaxreg.model.params import Scale, convert_to_variance, factor_variance, get_diagonal, whiten
from jaxreg.runtime.pytree import replace
from jaxreg.statistics.moments import Moments


class Unknowns(NamedTuple):
    coef: Float[Array, "p m"]
    gamma: Any


class Origin(NamedTuple):
    """A point on the fitted plane. Residuals are y − `y` − (x − `x`)W."""

    x: DoubleDouble
    y: Float[Array, " m"]
    z: Any
    """The mean of the noise's features."""


class ResidualSums(NamedTuple):
    count: Scalar  # type: ignore[assignment]
    weight: Scalar
    log_precision: Scalar
    total: Float[Array, " m"]
    scatter: Float[Array, "m *m"]


def center_rows(data: RegressionData, origin: Origin, is_kept: Any) -> RegressionData:
    """Return finite float64 rows about `origin`, which are all 0 unless `is_kept`."""
    data = data.cast_weights()
    features = None if data.noise_features is None else data.noise_features - origin.z
    data = replace(
        data,
        X=subtract_shift(data.X, origin.x),
        Y=subtract_shift(data.Y, origin.y),
        noise_features=features,
    )
    return data.remove_hidden_values(is_kept)


def sum_residuals(
    source: RegressionData | Moments, origin: Origin, unknowns: Unknowns, model: Model
) -> ResidualSums:
    """Return the weighted sums of the residuals, from centred rows or from moments."""
    coef = unknowns.coef
    is_full = model.noise.couples_targets(coef.shape[1])
    if isinstance(source, Moments):
        return _sum_from_moments(source, origin, coef, is_full)
    data = apply_row_noise(source, model.noise, unknowns.gamma)
    residuals, weights = data.Y - matmul(data.X, coef), data.effective_weights
    weighted = weights[:, None] * residuals
    counts, log_precisions = data.compute_count_terms()
    scatter = multiply_columns(weighted, residuals, is_full)
    sums = ResidualSums(
        counts.sum(), weights.sum(), log_precisions.sum(), weighted.sum(axis=0), scatter
    )
    return sums if data.axis_names is None else jax.lax.psum(sums, data.axis_names)


def _sum_from_moments(moments: Moments, origin: Origin, coef: Array, is_full: bool) -> ResidualSums:
    q, scaling, cross = 1 + len(coef), moments.scaling, moments.cross.high
    units = power_of_two(scaling.exponents)
    weight_unit = power_of_two(scaling.weight_exponent)
    offset = scaling.shift[q:] - origin.y - subtract_shift(scaling.shift[1:q], origin.x) @ coef
    # Each residual is the scaled [1 X] times `loadings`, plus the scaled target times its unit.
    loadings = jnp.vstack([offset, -coef]) * units[:q, None]
    border = cross[:q, q:] * units[q:]
    products = cross[:q, :q] @ loadings + border
    squares = cross[q:, q:] if len(cross) > q else moments.tail.high
    squares = (
        squares * jnp.outer(units[q:], units[q:])
        if is_full
        else get_diagonal(squares) * units[q:] ** 2
    )
    scatter = (
        multiply_columns(loadings, products, is_full)
        + multiply_columns(border, loadings, is_full)
        + squares
    )
    sums = ResidualSums(
        moments.totals[0],
        cross[0, 0] * units[0] ** 2,
        moments.totals[1],
        products[0] * units[0],
        scatter,
    )
    return jax.tree.map(lambda value: value * weight_unit, sums)


def compute_scatter(sums: ResidualSums, coef: Array, model: Model) -> tuple[Array, Array, Array]:
    """Return the best intercept about the origin, and the scatter of the residuals and ridge."""
    is_full = sums.scatter.ndim == 2
    level = sums.total / sums.weight if model.intercept else jnp.zeros_like(sums.total)
    scatter = sums.scatter - multiply_columns(level[None], sums.total[None], is_full)
    return level, scatter, model.prior_terms.compute_scatter(coef, sums.weight, is_full)


class Estimates(NamedTuple):
    level: Float[Array, " m"]
    scale: Scale
    nll: Scalar
    penalty: Scalar


def compute_estimates(
    sums: ResidualSums, coef: Array, model: Model, jitter: Array, fitted_scale: Scale
) -> Estimates:
    """`jitter` is a variance that keeps the noise of an exact fit differentiable."""
    level, scatter, ridge_scatter = compute_scatter(sums, coef, model)
    jitter = jnp.diag(jitter) if scatter.ndim == 2 else jitter
    count, total_scatter = sums.count, scatter + ridge_scatter
    if (pseudo_data := model.noise.compute_pseudo_rows(coef.shape[1])) is not None:
        pseudo_count, rows = pseudo_data
        count += pseudo_count
        total_scatter += multiply_columns(rows, rows, scatter.ndim == 2)
    variance = total_scatter / count + jitter

    def compute_penalty(scale: Scale) -> Scalar:
        return model.prior_terms.compute_penalty(coef, scale, sums.weight)

    def compute_fixed_point_error(noise_var: Array) -> Array:
        slope = jax.grad(lambda v: compute_penalty(factor_variance(v)))(noise_var) / count
        pull = (
            noise_var @ (slope + slope.T) @ noise_var
            if scatter.ndim == 2
            else 2 * noise_var**2 * slope
        )
        return noise_var - convert_to_variance(
            model.noise.constrain(factor_variance(variance - pull))
        )

    if model.prior_terms.has_closed_form:
        scale = model.noise.constrain(factor_variance(variance))
    else:  # the penalty may depend on the noise in any way
        start = convert_to_variance(fitted_scale)
        scale = factor_variance(
            jax.lax.custom_root(compute_fixed_point_error, start, lambda _, x: x, _solve_dense)
        )
    squares = (
        jnp.sum(scatter / scale**2)
        if scale.ndim < 2
        else jnp.trace(whiten(whiten(scatter, scale).T, scale))
    )
    return Estimates(
        level,
        scale,
        compute_gaussian_nll(squares, scale, sums.count, sums.log_precision),
        model.compute_penalty(coef, scale, sums.weight),
    )


def _solve_dense(operator: Any, vector: Array) -> Array:
    jacobian = jax.jacfwd(operator)(jnp.zeros(vector.shape)).reshape(vector.size, vector.size)
    return (jnp.linalg.inv(jacobian) @ vector.ravel()).reshape(vector.shape)
