"""Fits on the host whose full noise covariance is known to be singular before it is computed.

The coefficients do not depend on the form of the noise, and proving singularity from the Gram
matrix needs level 2 on all m × m products. Too few rows, or targets of constant sum, prove it
sooner. The fit with diagonal noise is then taken, and its m × m arrays are built on demand.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreg.fitting.adaptive_precision import is_short
from jaxreg.fitting.batch import Batch
from jaxreg.fitting.config import FitConfig
from jaxreg.fitting.fit_result import Fit, defer_noise
from jaxreg.fitting.row_copies import copy_rows
from jaxreg.model.data import RegressionData, subtract_shift
from jaxreg.model.noise import Noise
from jaxreg.runtime.pytree import replace
from jaxreg.solvers.base import ClosedForm
from jaxreg.status import FAILED, Status, has_flag, make_flag

_SCAN_SIZE, _HEAD_SIZE = 2**16, 64
# Unless the targets are one-hot, the rows are copied, so they must be few.
_MAX_ROWS_PER_COLUMN, _MAX_COPIED_SIZE = 2, 2**25


def fit_singular_noise(
    data: RegressionData, config: FitConfig, batch: Batch | None, fit_data: Callable[..., Any]
) -> Fit | None:
    """Return the result of `fit_data` if every fit's full noise must be singular, and else None."""
    model, p, m = config.model, data.X.shape[-1], data.Y.shape[-1]
    if not model.noise.couples_targets(m) or model.noise.has_floor or model.noise.has_prior:
        return None
    if not (isinstance(config.solver, ClosedForm) and model.prior_terms.is_in_gram):
        return None
    if (penalties := _get_penalties(data, config, batch)) is None:
        return None
    grouping = None if batch is None else batch.grouping
    n = data.Y.shape[-2] if grouping is None else int(grouping.sizes.max())
    fit_count = 1 if batch is None else batch.size
    if fit_count == 0 or is_short(n * fit_count, p + m):
        return None
    low, has_dependent_targets = None, False
    if model.intercept and not _have_different_sums(data):
        low = _find_one_hot_baseline(data)
        is_small = n * fit_count * (p + m) <= _MAX_COPIED_SIZE
        has_dependent_targets = low is not None or (is_small and _has_constant_sum(data))
    has_few_rows = n <= p + m or (
        n <= _MAX_ROWS_PER_COLUMN * (p + m) and not _are_all_active(data, slice(None))
    )
    if not (has_dependent_targets or has_few_rows):
        return None
    row_count: Any = np.inf
    if not has_dependent_targets:
        # Σ has the rank of the active rows and the ridge's rows, less the rank of the design.
        weights = copy_rows(replace(data, X=data.X[..., :0], Y=data.Y[..., :0]), batch).weights
        row_count = np.count_nonzero(weights, -1) + np.count_nonzero(penalties, -1)
        if np.any(row_count - p - model.intercept >= m):
            return None
    diagonal_model = replace(model, noise=Noise("diagonal"))
    fit = fit_data(data, replace(config, model=diagonal_model), batch)[0]
    has_failed = has_flag(fit.status, FAILED)
    if not has_dependent_targets and np.any((row_count - fit.rank >= m) & ~has_failed):
        return None

    max_rank = np.minimum(row_count - fit.rank, m - 1)
    if low is None or config.uses_dual:
        rows = copy_rows(data, batch)
        compute_rows = functools.partial(_compute_residual_rows, rows=rows, penalties=penalties)
    else:
        compute_rows = functools.partial(_compute_one_hot_rows, low=low)
    infinity = np.where(has_failed, np.nan, np.inf).astype(fit.coef.dtype)[()]
    result = replace(
        fit,
        log_likelihood=infinity,
        objective=-infinity,
        status=fit.status | make_flag(Status.EXACT_FIT, ~has_failed),
        model=replace(fit.model, noise=model.noise),
    )
    snapshot = jax.tree.map(np.array, fit)  # the caller may write to the arrays of `result`
    return defer_noise(result, lambda: _build_noise(snapshot, compute_rows, max_rank))


def _get_penalties(data: RegressionData, config: FitConfig, batch: Batch | None) -> Any:
    """Return λ for each feature, after any batch axis. Return None for a matrix or a mean."""
    prior = config.model.prior_terms
    penalty = np.asarray(prior.get_feature_precision())
    is_mapped = bool(batch and penalty.ndim and batch.is_mapped[len(jax.tree.leaves(data))])
    if penalty.ndim - is_mapped > 1 or getattr(prior, "mean", None) is not None:
        return None
    return (penalty.reshape(len(penalty), -1) if is_mapped else penalty) + np.zeros(
        data.X.shape[-1]
    )


def _are_all_active(data: RegressionData, rows: slice) -> bool:
    weights = (a[..., rows] for a in (data.weights, data.precision) if a is not None)
    return all(np.count_nonzero(a) == a.size for a in weights)


def _have_different_sums(data: RegressionData) -> bool:
    """Return whether the first two rows of Y differ in their sums: a quick test for most data."""
    head = data.Y[(0,) * (data.Y.ndim - 2)][:2].tolist()
    return not math.isclose(sum(head[0]), sum(head[-1])) and _are_all_active(data, slice(2))


def _has_constant_sum(data: RegressionData) -> bool:
    """Return whether all rows have one sum, as the indicators of several factors do."""
    Y: Any = data.Y
    dtype = float if Y.dtype.kind in "fV" else np.int64
    sums = (rows.sum(-1, dtype) for rows in (Y[..., :_HEAD_SIZE, :], Y))
    return all((values == values[..., :1]).all() for values in sums)


def _find_one_hot_baseline(data: RegressionData) -> float | None:
    """Return `low`, if each active row of Y has one `high` and is otherwise `low`."""
    Y, levels = data.Y, None
    m = Y.shape[-1]
    weights: list[Any] = [
        a for a in (data.weights, data.precision) if a is not None and a.shape == Y.shape[:-1]
    ]
    step = max(_SCAN_SIZE // math.prod(Y.shape[1:]), 1)
    for start in range(0, len(Y), step):
        block = Y[start : start + step]
        is_active = np.all([a[start : start + step] != 0 for a in weights], axis=0)
        block = (block if is_active.all() else block[is_active]).reshape(-1, m)
        if len(block):
            low, high = levels = levels or (block[0].min(), block[0].max())
            high_indices = np.flatnonzero(block == high)
            if len(high_indices) != len(block) or np.count_nonzero(block != low) != len(block):
                return None
            if (high_indices // m != np.arange(len(block))).any():
                return None
    return None if levels is None else float(levels[0])


def _compute_residual_rows(fit: Any, rows: Any, penalties: np.ndarray) -> np.ndarray:
    """Return the weighted residuals and the rows of the ridge, whose cross-products are Σ."""
    count = rows.weights.sum(-1, keepdims=True, dtype=float)[..., None]
    coef, weights = fit.coef.astype(float), rows.weights[..., None] / count
    weights = weights if rows.precision is None else weights * rows.precision[..., None]
    origin = fit.shift.high, fit.shift.low, fit.centered_intercept
    high, low, level = (a[..., None, :].astype(float) for a in origin)
    residuals = subtract_shift(rows.Y, level) - (subtract_shift(rows.X, high) - low) @ coef
    residuals = np.where(weights != 0, residuals, 0)
    total_weight = weights.sum(-2, keepdims=True)
    if fit.model.intercept:  # remove the rounding error of the mean
        residuals -= np.sum(weights * residuals, axis=-2, keepdims=True) / total_weight
    blocks = [np.sqrt(weights) * residuals]
    if penalties.any():
        penalty_weight = fit.model.prior_terms.get_penalty_weight(total_weight * count) / count
        blocks.append(np.sqrt(penalties[..., None] * penalty_weight) * coef)
    return np.concatenate(blocks, axis=-2)


def _compute_one_hot_rows(fit: Any, low: float) -> np.ndarray:
    """Return rows whose cross-products are Σ. Those of two columns of Y − `low` are 0."""
    summary, m = fit.summary, fit.coef.shape[-1]
    means = fit.centered_intercept[..., None, :].astype(float) - low
    root_precision = np.sqrt(summary.totals.mean_precision)[..., None, None]
    explained = np.concatenate([root_precision * means, summary.projected], axis=-2)
    scale = np.hypot(np.hypot.reduce(explained, axis=-2, keepdims=True), summary.residual)
    explained, residual = np.nan_to_num(explained / scale), np.nan_to_num(summary.residual / scale)
    covariance = np.where(np.eye(m, dtype=bool), residual**2, -explained.mT @ explained)
    eigenvalues, axes = np.linalg.eigh(covariance)
    return np.sqrt(eigenvalues[..., 1:, None].clip(min=0)) * axes.mT[..., 1:, :] * scale


@np.errstate(all="ignore")
def _build_noise(fit: Any, compute_rows: Callable[[Fit], Any], max_rank: Any) -> tuple[Any, ...]:
    """Return `noise_var`, `log_var` and `summary.residual`, with the variances of `fit`."""
    m, dtype = fit.coef.shape[-1], fit.coef.dtype
    if fit.summary is None:
        sigma = np.exp(fit.params.log_var[..., None, :].astype(float) / 2)
    else:
        sigma = fit.summary.residual.astype(float)
    triangle = np.linalg.qr(np.where(sigma > 0, np.nan_to_num(compute_rows(fit) / sigma), 0), "r")
    # The smallest pivots beyond `max_rank` are rounding errors.
    indices = np.arange(triangle.shape[-2])
    pivots = triangle[..., indices, indices]
    triangle *= np.where(pivots < 0, -1.0, 1.0)[..., None]
    pivot_ranks = np.argsort(np.argsort(-np.abs(pivots)))
    triangle[..., indices, indices] = np.where(pivot_ranks < max_rank[..., None], np.abs(pivots), 0)
    norms = np.linalg.norm(triangle, axis=-2, keepdims=True)
    triangle *= np.where(norms > 0, sigma / norms, 0)

    residual = np.zeros((*triangle.shape[:-2], m, m), dtype)
    residual[..., indices, :] = triangle
    log_var, diagonal = residual.mT.copy(), np.arange(m)
    log_var[..., diagonal, diagonal] = 2 * np.log(log_var[..., diagonal, diagonal])
    noise_var = (triangle.mT @ triangle).astype(dtype, copy=False)
    for array in (noise_var, log_var):
        array[has_flag(fit.status, FAILED)] = np.nan
    return noise_var, log_var, residual
