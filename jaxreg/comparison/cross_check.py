"""Checking a fit on the original rows, so that an error in the statistics is detected."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from jaxreg.errors import InputError
from jaxreg.fitting.batch import Output
from jaxreg.fitting.batching import open_rows, run_program
from jaxreg.fitting.config import FitConfig, parse_solver
from jaxreg.fitting.fit_result import Fit
from jaxreg.fitting.frames import check_row_labels, check_target_names, select_fitted_columns
from jaxreg.fitting.programs import fit_data
from jaxreg.fitting.validation import build_request
from jaxreg.linalg.scaling import compute_norm, divide_or_zero
from jaxreg.model.data import RegressionData, subtract_shift
from jaxreg.model.model import Model
from jaxreg.model.noise import Noise
from jaxreg.model.objectives import apply_row_noise, compute_objective
from jaxreg.model.params import (
    Params,
    check_params,
    convert_to_log_var,
    convert_to_scale,
    convert_to_variance,
    get_diagonal,
    unwhiten,
)
from jaxreg.runtime.dispatch import dispatch
from jaxreg.runtime.dtypes import cast_floats
from jaxreg.runtime.pytree import pytree, replace
from jaxreg.runtime.versioned_state import public
from jaxreg.statistics.device_rows import RowSource
from jaxreg.status import Status, has_flag

_ROUNDING_COUNT = 16


@public
@pytree
class CrossCheck:
    """How far a fit is from the closed form. No distance depends on the data's units.

    Attributes:
        coef: the difference in fitted values, as a fraction of the targets' standard deviation.
        noise: the relative difference in the noise variance.
        objective: the difference in the objective over the rows, divided by N.
        gradient: the largest entry of the autodiff gradient over the rows, standardized.
        tol: the bound on each: √eps by default, plus what rounding the parameters can cause.
    """

    coef: Scalar
    noise: Scalar
    objective: Scalar
    gradient: Scalar
    tol: Scalar

    @property
    def ok(self) -> Array:
        """Whether all four are within `tol`."""
        distances = self.coef, self.noise, self.objective, self.gradient
        return functools.reduce(operator.and_, (distance <= self.tol for distance in distances))

    def __bool__(self) -> bool:
        return bool(self.ok.all())


def cross_check(
    fit: Fit, X: Any, y: Any, weights: Any = None, *, precision: Any = None, tol: Any = None
) -> CrossCheck:
    """Compare a fit with the closed form of its model on this data. For a batch, vmap it.

    Under `LogLinearNoise`, the closed form is that for the fitted γ. For a prior that has none, it
    is the end of Newton's method.

    >>> import jaxreg
    >>> X, y = [0, 1, 2, 3, 4], [1, 3, 2, 5, 4]
    >>> print(jaxreg.cross_check(jaxreg.fit(X, y, solver=jaxreg.Newton()), X, y).ok)
    True
    """
    if np.ndim(fit.status):
        reason = "cross_check takes one fit; pass fits[i], or use jax.vmap(cross_check)"
        raise InputError(reason, parameter="fit")
    check_row_labels(X=X, y=y, weights=weights, precision=precision)
    request = build_request(
        select_fitted_columns(X, fit.names), y, weights, precision, vars(fit.model)
    )
    check_target_names(request.names.targets, fit.names)
    data, config = request.data, request.config
    gamma_size = None if data.noise_features is None else data.noise_features.shape[1]
    check_params("fit", fit.params, data.X.shape[1], data.Y.shape[1], gamma_size)
    config = replace(config, format=replace(config.format, dtype=np.dtype(fit.coef.dtype)))
    tol = np.float64(np.finfo(fit.coef.dtype).eps) ** 0.5 if tol is None else tol
    return dispatch(_check_params, data, config, fit.params, tol)


def _check_params(data: RegressionData, config: FitConfig, params: Params, tol: Any) -> CrossCheck:
    plain_data, model = data, config.model
    if data.noise_features is not None and params.gamma is not None:
        # The variance at z = 0 can be out of range, so z is measured from an active row.
        origin = data.noise_features[data.is_active.argmax()].astype(float)
        data = replace(data, noise_features=data.noise_features - origin)
        params = replace(params, log_var=params.log_var + params.gamma @ origin)
        precision = open_rows(data).map(_compute_row_precision, model, params.gamma)
        plain_data = replace(data, precision=precision, noise_features=None)
        model = replace(model, noise=Noise())
    exact, _ = fit_data(plain_data, replace(config, model=model, solver=parse_solver(None, model)))
    args = params, exact.params, exact.status, config.model, tol
    return run_program(_compare_params, data, args, needs_all_rows=True).result


def _compute_row_precision(block: RegressionData, model: Model, gamma: Array) -> Any:
    return apply_row_noise(cast_floats(block, float), model.noise, gamma.astype(float)).precision


def _compute_ridge_diagonal(
    model: Model, exact: Params, total_weight: Scalar, p: int, m: int
) -> Float[Array, "p #m"]:
    """Return what the prior adds to the diagonal of XᵀAX, or 0 if it is not quadratic."""
    variances = get_diagonal(convert_to_variance(convert_to_scale(exact.log_var, m)))
    ridges = model.prior_terms.compute_equivalent_ridges(total_weight, variances, p)
    return (ridges if ridges.ndim == 2 else jnp.linalg.diagonal(ridges)).T


def _compare_params(source: RowSource, args: tuple[Any, ...]) -> Output:
    dtype, (_, p, m) = args[0].coef.dtype, source.shape
    actual, exact, status, model, tol = cast_floats(args, float)
    eps = float(jnp.finfo(dtype).eps)
    data = source.get_all().cast_weights().remove_hidden_values()
    weights = jnp.where(
        data.is_active, apply_row_noise(data, model.noise, actual.gamma).effective_weights, 0
    )
    count = data.compute_count_terms()[0].sum()
    count = jnp.where(count == 0, 1, count)
    root = jnp.sqrt(weights / count)[:, None]
    # Centring changes no residual, and keeps large offsets from swamping the gradient.
    x_mean, y_mean = (
        divide_or_zero(weights, weights.sum()) @ array * model.intercept
        for array in (data.X, data.Y)
    )
    data = replace(data, X=subtract_shift(data.X, x_mean), Y=subtract_shift(data.Y, y_mean))
    ridge = jnp.sqrt(_compute_ridge_diagonal(model, exact, weights.sum(), p, m) / count)
    x_scale = jnp.hypot(compute_norm(data.X * root)[:, None], ridge)
    offset = compute_norm(root) * (
        jnp.abs(y_mean) + jnp.abs(x_mean) @ jnp.abs(exact.coef.reshape(p, m))
    )
    exact_scale = convert_to_scale(exact.log_var, m)
    sigma = exact_scale if exact_scale.ndim < 2 else compute_norm(exact_scale, axis=1)
    y_scale = jnp.maximum(
        compute_norm(data.Y * root), eps * offset + float(jnp.finfo(dtype).tiny) ** 0.5
    )
    if model.has_prior:  # a prior can move the fit further than y varies
        y_scale = jnp.maximum(y_scale, jnp.where(weights.any(), 0, sigma))
        if (mean := model.prior_terms.get_mean(p, m)) is not None:
            y_scale = jnp.maximum(y_scale, compute_norm(data.X @ mean * root))

    def center_params(params: Params) -> Params:
        coef = params.coef.reshape(p, m)
        return Params(coef, params.intercept + x_mean @ coef - y_mean, params.log_var, actual.gamma)

    actual, exact = center_params(actual), center_params(exact)
    coef_error = actual.coef - exact.coef
    fitted_error = (data.X @ coef_error + actual.intercept - exact.intercept) * root
    unseen_error = jnp.where(has_flag(status, Status.RANK_DEFICIENT), x_scale, ridge) * coef_error
    coef_distance = jnp.max(compute_norm(jnp.vstack([fitted_error, unseen_error])) / y_scale)

    scale = convert_to_scale(actual.log_var, m)
    unit = jnp.where(sigma > 0, sigma, y_scale)
    variances = [convert_to_variance((root.T / unit).T) for root in (scale, exact_scale)]
    noise_distance = jnp.max(jnp.abs(variances[0] - variances[1]))

    # An exact fit has no gradient in the noise, so its coefficients are judged at a fixed noise.
    is_exact = has_flag(status, Status.EXACT_FIT)
    fixed_scale = jnp.diag(y_scale) if scale.ndim == 2 else y_scale

    def compute_value(params: Params, log_stretch: Array) -> Scalar:
        # Just below a floor the objective is flat in the noise, as a constrained optimum needs.
        scale = convert_to_scale(params.log_var, m) * (1 - _ROUNDING_COUNT * eps)
        scale = jnp.where(
            is_exact, fixed_scale, unwhiten(convert_to_scale(log_stretch, m).T, scale).T
        )
        return (
            compute_objective(replace(params, log_var=convert_to_log_var(scale)), data, model)
            / count
        )

    no_stretch = jnp.zeros_like(actual.log_var)
    value, (gradient, noise_gradient) = jax.value_and_grad(compute_value, (0, 1))(
        actual, no_stretch
    )
    sigma = jnp.where(is_exact, y_scale, sigma)
    slopes = [
        divide_or_zero(gradient.coef, x_scale) * sigma,
        divide_or_zero(gradient.intercept * sigma, compute_norm(root)) * model.intercept,
        noise_gradient * model.noise.is_fitted,
    ]
    if data.noise_features is not None:
        slopes.append(
            gradient.gamma
            / jnp.abs(jnp.where(data.is_active[:, None], data.noise_features, 0)).max(0)
        )
    max_slope = jnp.max(jnp.abs(jnp.concatenate([slope.ravel() for slope in slopes])))
    max_slope = jnp.where(is_exact & (not model.prior_terms.is_in_gram), 0, max_slope)

    signal = jnp.maximum(jnp.max(y_scale / sigma), 1)
    term_sizes = offset + compute_norm(x_scale * exact.coef)
    rounding = _ROUNDING_COUNT * eps * jnp.max(term_sizes / y_scale)
    gap = jnp.abs(value - compute_value(exact, no_stretch))
    measures = coef_distance, noise_distance, gap / signal, max_slope / signal
    return Output(cast_floats(CrossCheck(*measures, tol + rounding), dtype))
