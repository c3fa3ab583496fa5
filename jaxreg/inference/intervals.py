"""Intervals at new rows."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxreg.errors import InputError
from jaxreg.fitting.batch import Batch, Output
from jaxreg.fitting.batching import run_program
from jaxreg.fitting.fit_result import Fit
from jaxreg.fitting.frames import (
    check_row_labels,
    extract_array,
    get_axis_labels,
    is_table_list,
    reorder_columns,
)
from jaxreg.inference.covariance import get_noise_variance, is_estimable, prepare_fit, strip_fit
from jaxreg.inference.distributions import compute_t_critical
from jaxreg.inference.posterior_covariance import build_posterior_covariance
from jaxreg.inference.statistics import InferenceStatistics
from jaxreg.linalg.definite import compute_safe_root
from jaxreg.model.arrays import check_shape, convert_to_array
from jaxreg.model.data import RegressionData, get_epsilon
from jaxreg.model.objectives import absorb_row_noise
from jaxreg.model.params import get_diagonal
from jaxreg.runtime.control_flow import is_tracing
from jaxreg.runtime.dispatch import dispatch, returns_numpy
from jaxreg.runtime.dtypes import cast_floats
from jaxreg.statistics.device_rows import RowSource
from jaxreg.status import FAILED, has_flag


class Interval(NamedTuple):
    """Each field has the shape of `fit.predict(X)`."""

    mean: Array
    stderr: Array
    """NaN where a rank-deficient design does not determine the mean."""
    lower: Array
    upper: Array


Interval.__module__ = "jaxreg"  # the name under which it is pickled


def compute_interval(
    fit: Fit,
    statistics: InferenceStatistics,
    X: Any,
    level: float,
    includes_noise: bool,
    precision: Any = None,
    Z: Any = None,
) -> Interval:
    """Return the interval for the mean, or if `includes_noise`, for an observation."""
    mean, stderr = compute_prediction_stderr(fit, statistics, X, includes_noise, precision, Z)
    critical = compute_t_critical(level, statistics.df).astype(stderr.dtype)
    margin = critical.reshape(critical.shape + (1,) * (mean.ndim - critical.ndim)) * stderr
    return Interval(mean, stderr, mean - margin, mean + margin)


def compute_prediction_stderr(
    fit: Fit,
    statistics: InferenceStatistics | None,
    X: Any,
    includes_noise: bool,
    precision: Any,
    Z: Any,
) -> tuple[Array, Array]:
    """Return the predictions and their standard errors; without `statistics`, the posterior's."""
    precision, Z = (precision, Z) if includes_noise else (None, None)
    given = {"X": X, "precision": precision, "Z": Z}
    is_per_fit = {name: is_table_list(value) for name, value in given.items()}
    is_per_fit["precision"] |= len(get_axis_labels(precision)) == 2
    check_row_labels({name: 0 for name in given if is_per_fit[name]}, **given)
    X, batch_shape = fit.build_design(X), np.shape(fit.status)
    mean, rows = fit.predict(X), X[None] if X.ndim == 1 else X
    n, size = rows.shape[-2], math.prod(batch_shape)
    if rows.shape[:-2] not in ((), batch_shape):
        reason = f"X has shape {X.shape}, but the fits have shape {batch_shape}"
        raise InputError(reason, parameter="X")
    if includes_noise:
        precision, Z = _read_noise_arguments(fit, (*batch_shape, n), precision, Z)
    no_targets: Any = np.zeros((*rows.shape[:-1], 0))
    data = RegressionData(rows, no_targets, None, precision, Z, None, (get_epsilon(rows), 1.0))
    args, batch = (strip_fit(fit), statistics), None
    if batch_shape:
        member_ndims = (rows, 2), (no_targets, 2), (precision, 1), (Z, 2)
        batch = Batch(size, tuple(a.ndim > ndim for a, ndim in member_ndims if a is not None))
        leaves, structure = jax.tree.flatten((data, args))
        pairs = zip(leaves, batch.get_flags(leaves), strict=True)
        leaves = [a.reshape(size, *a.shape[len(batch_shape) :]) if flag else a for a, flag in pairs]
        data, args = jax.tree.unflatten(structure, leaves)
    stderr = dispatch(_compute_all_stderr, data, args, batch).reshape(mean.shape) if n else mean
    return mean, stderr


def _read_noise_arguments(
    fit: Fit, shape: tuple[int, ...], precision: Any, Z: Any
) -> tuple[Any, Any]:
    """Return the precisions and the noise's features, for new rows of `shape`."""
    if precision is None and not is_tracing() and np.any(fit.has_precision):
        raise InputError(
            "the fit was made with precision=, so a prediction interval needs that of the new rows",
            parameter="precision",
            remedies=["pass precision=", "use confidence_interval for their means"],
        )
    if precision is None:  # under a trace, the precision that is missing gives NaN
        precision = (1.0 - 2.0 * fit.has_precision.any()) * np.ones(shape[-1:])
    precision = convert_to_array("precision", extract_array("precision", precision))
    check_shape("precision", precision, (), shape[-1:], shape)
    if returns_numpy(precision) and not (precision >= 0).all():
        raise InputError("precision must be at least 0", parameter="precision")
    precision = precision if precision.ndim else precision * np.ones(shape[-1:])
    if (Z is None) != (fit.params.gamma is None):
        reason = "Z= for the new rows is needed after a LogLinearNoise fit, and only then"
        raise InputError(reason, parameter="Z")
    if fit.params.gamma is not None:
        Z = convert_to_array("Z", reorder_columns("Z", Z, fit.names.noise_features))
        k = fit.params.gamma.shape[-1]
        Z = Z[..., None] if k == 1 and Z.shape in (shape[-1:], shape) else Z
        check_shape("Z", Z, (shape[-1], k), (*shape, k))
    return precision, Z


def _compute_all_stderr(data: RegressionData, args: Any, batch: Batch | None) -> Any:
    is_wide = args[0].rows is not None  # each block of rows would factor the kernel again
    return run_program(_map_stderr, data, args, batch, needs_all_rows=is_wide).row_values


def _map_stderr(source: RowSource, args: Any) -> Output:
    return Output(None, row_values=source.map(_compute_stderr, *args))


def _compute_stderr(
    block: RegressionData, fit: Fit, statistics: InferenceStatistics | None
) -> Array:
    dtype, fit, statistics = fit.coef.dtype, prepare_fit(fit), cast_floats(statistics, float)
    if statistics is None:
        covariance = build_posterior_covariance(fit)
        sigma = compute_safe_root(get_diagonal(get_noise_variance(fit)))
    else:
        covariance, sigma = statistics.get_covariance(fit), statistics.sigma
    is_ok = ~has_flag(fit.status, FAILED)
    X = jnp.where(is_ok, block.X, 0) if block.X.dtype.kind == "f" else block.X
    stderr = covariance.compute_row_stderr(X)
    if block.precision is not None:
        precision: Any = absorb_row_noise(fit.params, block.cast_weights(), fit.model.noise)[
            1
        ].precision
        sigma = sigma if fit.params.gamma is None else jnp.ones_like(sigma)
        stderr = jnp.hypot(stderr, sigma / jnp.sqrt(precision)[:, None])
    is_defined = is_estimable(fit, block.X, float(jnp.finfo(dtype).eps)) & is_ok
    return jnp.where(is_defined[:, None], stderr, jnp.nan).astype(dtype)
