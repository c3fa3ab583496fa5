"""What a plain call does about a status: raise, warn or return."""

import math
import os
import warnings
from typing import Any

import jax
import numpy as np

from jaxreg import errors
from jaxreg.errors import ConvergenceError, InputError, RankWarning, Remedy, SingularNoiseWarning
from jaxreg.fitting.fit_result import Fit, peek_field
from jaxreg.fitting.row_checks import check_rows
from jaxreg.model.data import RegressionData
from jaxreg.model.model import Model
from jaxreg.model.names import Names
from jaxreg.runtime.control_flow import is_tracing
from jaxreg.runtime.dispatch import to_numpy
from jaxreg.runtime.dtypes import float64_scope
from jaxreg.status import UNCONVERGED, Status, has_flag

_PACKAGE_PREFIXES = (os.path.dirname(errors.__file__) + os.sep,)
_MAX_LISTED_COLUMNS = 10


def check_fit_status(fit: Fit, solver: Any, data: RegressionData | None = None) -> Fit:
    """Return `fit`, or raise the exception that corresponds to `fit.status`."""
    status = int(to_numpy(fit.status) if not isinstance(fit.status, np.generic) else fit.status)
    if status == 0:
        return fit
    flags = Status(status)
    check_data_status(flags, data, fit.model, fit.names)
    if Status.EXACT_FIT in flags and Status.DIVERGED in flags:
        raise InputError(
            f"X fits y exactly, so under {type(fit.model.prior).__name__} the objective "
            "decreases without bound as the noise goes to 0",
            parameter="noise",
            remedies=[Remedy.SET_NOISE_FLOOR, Remedy.USE_RIDGE],
        )
    if flags & UNCONVERGED:
        name = type(solver).__name__
        is_whitened = solver.coordinates in (None, "whitened")
        remedies = [] if is_whitened else [Remedy.USE_WHITENED_COORDINATES]
        if Status.DIVERGED in flags:
            raise ConvergenceError(
                f"{name} diverged at step {fit.steps}",
                fit,
                remedies=[*remedies, Remedy.REDUCE_LEARNING_RATE, "use a line search"],
            )
        remedies += [Remedy.INCREASE_MAX_STEPS, Remedy.CHANGE_LEARNING_RATE, Remedy.USE_NEWTON]
        reason = f"{name} did not converge in {fit.steps} steps"
        raise ConvergenceError(reason, fit, remedies=remedies)
    if Status.RANK_DEFICIENT in flags:
        warn_caller(_describe_collinearity(fit), RankWarning)
    if Status.EXACT_FIT in flags and (message := describe_singular_noise(fit)):
        warn_caller(message, SingularNoiseWarning)
    return fit


def check_batch_status(fits: Fit) -> Fit:
    """Return `fits`, after one warning if any is rank-deficient. A trace has no status to read."""
    if is_tracing():
        return fits
    with jax.transfer_guard("allow"):
        # A status that is spread over several hosts must be summed where it is.
        is_local = getattr(fits.status, "is_fully_addressable", True)
        status = to_numpy(fits.status) if is_local else fits.status
        count = int(has_flag(status, Status.RANK_DEFICIENT).sum())
    if count:
        warn_caller(
            f"{count:,} of {status.size:,} fits are rank-deficient, so some of their coefficients "
            "are not identified and are the solution of minimum norm; select the others with .ok",
            RankWarning,
        )
    return fits


def describe_singular_noise(fit: Fit) -> str | None:
    """Return why full noise is singular although there are residuals, or None if it is not."""
    noise, batch_ndim = fit.model.noise, np.ndim(fit.status)
    m = math.prod(fit.intercept.shape[batch_ndim:])
    if not noise.couples_targets(m) or noise.has_floor or noise.has_prior:
        return None
    status, variances = to_numpy((fit.status, peek_field(fit, "noise_var")))
    if variances.ndim > batch_ndim + 1:
        variances = np.linalg.diagonal(variances)
    variances = variances[has_flag(status, Status.EXACT_FIT)]
    variances = variances[(variances > 0).any(-1)]
    if len(variances) == 0:
        return None
    message = f"the log-likelihood is infinite, as the {m} × {m} noise covariance is singular"
    remedy = Remedy.USE_DIAGONAL_NOISE.value
    if exact_count := np.count_nonzero((variances == 0).any(0)):
        cause = f"X fits {exact_count} of the targets exactly"
        remedy = f"remove those targets, and {remedy} if the others are dependent"
    else:
        cause = (
            "the residuals are linearly dependent, as they are with one-hot targets or with "
            "more targets than residual degrees of freedom"
        )
    return f"{message}: {cause}. The coefficients are valid; {remedy}"


def warn_caller(message: str, category: type[Warning]) -> None:
    """Issue a warning at the first line outside jaxreg."""
    warnings.warn(message, category, skip_file_prefixes=_PACKAGE_PREFIXES)


def check_data_status(
    status: Status, data: RegressionData | None, model: Model, names: Names
) -> None:
    """Raise if `status` reports invalid or absent data, naming the first cause."""
    if Status.NO_DATA in status:
        reason = "X has no rows that count: it is empty, or the weights or precisions are all 0"
        raise InputError(reason, parameter="weights")
    if Status.INVALID_DATA not in status:
        return
    with float64_scope():
        for component in to_numpy(model).components:
            for name, requirement, is_satisfied in component.list_constraints():
                if not is_satisfied:
                    value = _format_value(getattr(component, name))
                    raise InputError(f"{name} must be {requirement}, not {value}", parameter=name)
        if data is not None:
            check_rows(to_numpy(data), names)
    if model.noise.varies_by_row:
        reason = "Z has a constant column or collinear columns; log σ² is its intercept"
        raise InputError(reason, parameter="Z")
    reason = "the weighted data or the coefficients overflow"
    raise InputError(reason, remedies=["rescale X, y or the weights"])


def _format_value(value: Any) -> str:
    return f"this matrix:\n{value}" if np.ndim(value) > 1 else str(value)


def _describe_collinearity(fit: Fit) -> str:
    rank = to_numpy(fit.rank)
    message = f"the design has rank {rank} but {len(fit.coef) + fit.model.intercept} columns"
    if (summary := to_numpy(peek_field(fit, "summary"))) is not None:
        labels = fit.names.features or range(len(fit.coef))
        indices = np.flatnonzero(summary.basis[:, summary.rank :].any(axis=1)).tolist()
        listed = [labels[i] for i in indices[:_MAX_LISTED_COLUMNS]]
        message += f", so {listed}{' and more' * (len(indices) > len(listed))} are not identified"
    return message + "; the coefficients are the solution of minimum norm"
