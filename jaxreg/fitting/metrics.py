"""R², mean squared error and log-likelihood of a fit, on any rows."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Scalar

from jaxreg.errors import InputError
from jaxreg.fitting.frames import check_row_labels, is_table_list, reorder_columns
from jaxreg.fitting.prediction import compute_predictions
from jaxreg.fitting.row_checks import check_rows
from jaxreg.linalg.double_double import DoubleDouble
from jaxreg.linalg.scaling import divide_or_zero
from jaxreg.model.arrays import check_shape, convert_to_array
from jaxreg.model.data import RegressionData, subtract_shift
from jaxreg.model.likelihood import compute_gaussian_nll
from jaxreg.model.names import Names
from jaxreg.model.noise import NoiseModel
from jaxreg.runtime.control_flow import is_tracing
from jaxreg.runtime.dispatch import dispatch, to_numpy
from jaxreg.runtime.dtypes import cast_floats, get_working_dtype
from jaxreg.runtime.host_transfer import make_writable, stage
from jaxreg.runtime.pytree import pytree
from jaxreg.runtime.versioned_state import public

_EXACT_FIT_ROUNDINGS = 16  # the residuals of an exact fit are within this many eps of y


@public
@pytree
class Metrics:
    """How well a fit predicts some rows. Each field has the shape (*batch, *targets).

    Attributes:
        r_squared: 1 − `mse` over the weighted variance of y on these rows. NaN if that is 0.
        mse: the mean squared residual, weighted by `weights` times `precision`.
        log_likelihood: the weighted sum of the log densities, under each target's own variance.
    """

    r_squared: Array
    mse: Array
    log_likelihood: Array


@pytree
class Predictor:
    """The fields of a `Fit` that its metrics depend on."""

    shift: DoubleDouble
    coef: Array
    centered_intercept: Array
    noise_var: Array
    log_var: Array
    gamma: Array | None
    has_precision: Array
    noise: NoiseModel

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.shift.shape[:-1]


def evaluate_rows(
    predictor: Predictor, names: Names, design: Any, arguments: Mapping[str, Any]
) -> Metrics:
    """Return the metrics for the `arguments` of `Fit.compute_metrics`, with X as `design`."""
    data = _read_rows(predictor, names, design, arguments)
    if not is_tracing() and data.precision is None and to_numpy(predictor.has_precision).any():
        raise InputError(
            "the fit was made with precision=, so its log-likelihood needs that of these rows",
            parameter="precision",
            remedies=["pass precision=, which may be one number"],
        )
    metrics = make_writable(dispatch(_compute_metrics, predictor, data))
    if not (is_tracing() or predictor.batch_shape or np.isfinite(to_numpy(metrics.mse)).all()):
        check_rows(data := to_numpy(data), names)
        if not all(a is None or a.any() for a in (data.weights, data.precision)):
            reason = "X has no rows that count: it is empty, or the weights or precisions are all 0"
            raise InputError(reason, parameter="weights")
    return metrics


def _read_rows(
    predictor: Predictor, names: Names, X: Any, arguments: Mapping[str, Any]
) -> RegressionData:
    """Return the rows, each array shared by the batch or with its leading axes."""
    batch_shape, gamma = predictor.batch_shape, predictor.gamma
    target_shape = predictor.centered_intercept.shape[len(batch_shape) :]
    if (arguments["Z"] is None) != (gamma is None):
        reason = "Z= for these rows is needed after a LogLinearNoise fit, and only then"
        raise InputError(reason, parameter="Z")
    n, p = X.shape[-2:] if X.ndim > 1 else (1, len(X))
    check_shape("X", X, (n, p), (*batch_shape, n, p))
    batch_axes = {name: 0 for name, value in arguments.items() if is_table_list(value)}

    def read(name: str, column_count: int, columns: tuple[str, ...] | None = None) -> Any:
        """Return an argument with a column axis, which it may lack if it has one column."""
        array = convert_to_array(name, reorder_columns(name, arguments[name], columns))
        if name == "precision" and array.ndim == 0:
            array = array * np.ones(n, array.dtype)
        shapes = (n, column_count), (*batch_shape, n, column_count)
        vector_shapes = ((n,), (*batch_shape, n)) if column_count == 1 else ()
        check_shape(name, array, *vector_shapes, *shapes)
        array = array[..., None] if array.shape in vector_shapes else array
        if array.ndim > 2:
            batch_axes[name] = 0
        return array

    Y = read("y", math.prod(target_shape), names.targets if target_shape else None)
    weights, precision = (
        None if arguments[name] is None else read(name, 1)[..., 0]
        for name in ("weights", "precision")
    )
    Z = None if gamma is None else read("Z", gamma.shape[-1], names.noise_features)
    check_row_labels(batch_axes, **arguments)
    counts: Any = weights if n else np.zeros(0)
    return RegressionData(X, Y, counts, precision, Z)


@stage
def _compute_metrics(predictor: Predictor, data: RegressionData) -> Metrics:
    """Every array broadcasts against (*batch, m, n), so a shared X is not copied for each fit."""
    dtypes = [get_working_dtype(array) for array in (data.X, data.Y, predictor.coef)]
    batch_shape, m = predictor.batch_shape, data.Y.shape[-1]
    predictor = cast_floats(predictor, float)
    level, variance = predictor.centered_intercept.reshape(*batch_shape, m), predictor.noise_var
    if predictor.gamma is not None:  # σ² at z = 0 may overflow, so it enters as a logarithm
        variance = jnp.where(predictor.log_var == -jnp.inf, 0.0, 1.0)
    if variance.ndim == len(batch_shape) + 2:
        variance = jnp.linalg.diagonal(variance)
    variance = variance[..., None] if variance.ndim == len(batch_shape) else variance

    # Values that are not finite become 0 and are flagged, so that they reach no gradient.
    has_failed = jnp.isnan(level)
    is_finite = jnp.isfinite(data.Y).mT
    for array in jax.tree.leaves((data.X, data.noise_features)):
        is_finite &= jnp.isfinite(array).all(-1)[..., None, :]
    predictor, level, variance, X, Y, Z = jax.tree.map(
        _zero_non_finite, (predictor, level, variance, data.X, data.Y, data.noise_features)
    )
    coef = predictor.coef.reshape(*predictor.shift.shape, m)
    residuals = subtract_shift(Y, level[..., None, :])
    residuals -= compute_predictions(X, predictor.shift, coef, jnp.zeros_like(level))
    ones = jnp.ones(Y.shape[-2])
    log_ratios = 0 * ones
    if Z is not None:
        compute = jnp.vectorize(predictor.noise.compute_log_precision, signature="(k),(n,k)->(n)")
        log_ratios = compute(predictor.gamma, Z.astype(float))
        log_ratios -= predictor.log_var.reshape(*batch_shape, 1)
    counts, precision, log_ratios = (
        ones if array is None else array.astype(float)[..., None, :]
        for array in (data.weights, data.precision, log_ratios)
    )
    score = functools.partial(_score_target, max(np.finfo(dtype).eps for dtype in dtypes))
    r_squared, mse, log_likelihood = jnp.vectorize(
        score, signature="(n),(n),(n),(n),(n),(n),()->(),(),()"
    )(residuals.mT, Y.mT, is_finite, counts, precision, log_ratios, variance)
    if data.precision is None:
        log_likelihood = jnp.where(predictor.has_precision[..., None], jnp.nan, log_likelihood)
    shape, dtype = predictor.centered_intercept.shape, np.result_type(*dtypes)
    return jax.tree.map(
        lambda values: jnp.where(has_failed, jnp.nan, values).reshape(shape).astype(dtype),
        Metrics(r_squared, mse, log_likelihood),
    )


def _score_target(
    epsilon: float,
    residuals: Float[Array, " n"],
    y: Array,
    is_finite: Bool[Array, " n"],
    counts: Float[Array, " n"],
    precision: Float[Array, " n"],
    log_ratios: Float[Array, " n"],
    variance: Scalar,
) -> tuple[Scalar, ...]:
    """Return the fields of `Metrics` for one target. `log_ratios` is log(`variance` / σᵢ²)."""
    is_active = (counts != 0) & (precision != 0)
    is_valid = is_finite & jnp.isfinite(counts * precision) & (counts >= 0) & (precision >= 0)
    is_counted = is_valid & (precision > 0)
    counts, precision = jnp.where(is_counted, counts, 0), jnp.where(is_counted, precision, 1)
    weights = counts * precision
    squares, total_weight = jnp.sum(weights * residuals * residuals), weights.sum()

    # About one of its own values, a constant target has a variance of exactly 0.
    origin = jnp.where(is_active, y, -jnp.inf).max(initial=-jnp.inf)
    centered = subtract_shift(y, jax.lax.stop_gradient(_zero_non_finite(origin).astype(float)))
    centered -= divide_or_zero(jnp.sum(weights * centered), total_weight)
    total_squares = jnp.sum(weights * centered * centered)

    is_degenerate = (variance == 0) & (total_weight > 0)
    variance = jnp.where(variance == 0, 1, variance)
    nll = compute_gaussian_nll(
        jnp.sum(weights * jnp.exp(log_ratios) * residuals * residuals) / variance,
        jnp.sqrt(variance)[None],
        counts.sum(),
        jnp.sum(counts * (jnp.log(precision) + log_ratios)),
    )
    is_exact = squares <= (_EXACT_FIT_ROUNDINGS * epsilon) ** 2 * jnp.sum(weights * y * y)
    values = (
        jnp.where(total_squares > 0, 1 - divide_or_zero(squares, total_squares), jnp.nan),
        jnp.where(total_weight > 0, divide_or_zero(squares, total_weight), jnp.nan),
        jnp.where(is_degenerate, jnp.where(is_exact, jnp.inf, -jnp.inf), -nll),
    )
    return tuple(jnp.where((is_active & ~is_valid).any(), jnp.nan, value) for value in values)


def _zero_non_finite(array: Array) -> Array:
    return jnp.where(jnp.isfinite(array), array, jnp.zeros_like(array))
