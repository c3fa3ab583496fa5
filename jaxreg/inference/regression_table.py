"""The regression table, and the notes that say what its numbers mean."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxreg.fitting.fit_result import Fit
from jaxreg.fitting.grouping import list_labels
from jaxreg.fitting.status_checks import describe_singular_noise
from jaxreg.inference.covariance import is_identified, strip_fit
from jaxreg.reporting.table import MAX_ROWS, Table
from jaxreg.runtime.dispatch import dispatch
from jaxreg.runtime.dtypes import cast_floats
from jaxreg.runtime.host_transfer import stage
from jaxreg.status import FAILED, Status, has_flag

if TYPE_CHECKING:
    from jaxreg.inference.report import Inference

_MAX_DESCRIBED_TARGETS = 10


def get_term_names(fit: Fit) -> tuple[str, ...]:
    p = fit.coef.shape[np.ndim(fit.status)]
    return ("intercept",) * fit.model.intercept + (fit.names.features or _number_names("x", p))


def build_value_columns(report: Inference) -> dict[str, np.ndarray]:
    """Return the numeric columns, with one row per fit, target and term, in that order."""
    fit, estimate = report.fit, mask_unidentified_estimates(report.fit, np.asarray(report.estimate))
    if report.is_posterior:
        values = {"mean": estimate, "sd": report.stderr}
    else:
        values = {"estimate": estimate, "stderr": report.stderr}
        values |= {"z" if _is_normal(report) else "t": report.t, "p": report.p}
    values |= {"lower": report.lower, "upper": report.upper}
    arrays = {name: np.asarray(column) for name, column in values.items()}
    return {name: np.ravel(a.mT if _has_targets(fit) else a) for name, a in arrays.items()}


def build_label_axes(
    report: Inference, reserved: Collection[str]
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each label column's name, its labels along its axis, and each row's index into them.

    The name of a column of groups gains an underscore while it is in use.
    """
    fit = report.fit
    axes = {"target": _get_target_names(report)} if _has_targets(fit) else {}
    axes["term"] = report.terms
    fit_indices, *axis_indices = np.indices(
        (np.size(fit.status), *map(len, axes.values())), np.int32
    )
    for name, labels in fit.names.build_label_columns(fit.batch_shape).items():
        while name in reserved or name in axes:
            name += "_"
        yield name, labels, fit_indices.ravel()
    for (name, names), indices in zip(axes.items(), axis_indices, strict=True):
        yield name, np.array(names, object), indices.ravel()


def build_regression_table(
    report: Inference, describe_weights: bool, is_truncated: bool = False
) -> Table:
    """With `is_truncated`, the table omits rows that it would not display."""
    fit, title = report.fit, "Linear regression"
    if report.is_posterior:
        prior = fit.model.components[-1] if fit.model.prior is None else fit.model.prior
        title = f"Gaussian posterior under {type(prior).__name__}"
    if fit.names.targets and not _has_targets(fit):
        title += f": {fit.names.targets[0]}"
    values = build_value_columns(report)
    rows, end_count = np.arange(len(values["lower"])), MAX_ROWS // 2 + 1
    rows = np.delete(rows, slice(end_count, -end_count)) if is_truncated else rows
    axes = build_label_axes(report, values)
    data = {name: list_labels(labels[indices[rows]]) for name, labels, indices in axes}
    data |= {name: column[rows].tolist() for name, column in values.items()}
    notes = [
        *_describe_goodness(report),
        _describe_errors(report),
        *[_describe_weights(report)] * describe_weights,
        *_list_caveats(report),
    ]
    return Table(title, data, notes, {"t": ".3f", "z": ".3f", "p": ".3g"})


def mask_unidentified_estimates(fit: Fit, estimate: np.ndarray) -> Any:
    """Return each term's `estimate`, or NaN where the minimum-norm solution is one of many."""
    if not has_flag(np.asarray(fit.status), Status.RANK_DEFICIENT).any():
        return estimate
    is_known = np.asarray(dispatch(_find_identified_terms, strip_fit(fit)))
    is_known = is_known[..., 1 - fit.model.intercept :]
    is_known = is_known[..., None] if estimate.ndim > is_known.ndim else is_known
    return np.where(is_known, estimate, np.nan)


@stage
def _find_identified_terms(fit: Fit) -> Any:
    if fit.status.ndim:
        return jax.vmap(_find_identified_terms)(fit)
    return is_identified(cast_floats(fit, float), float(np.finfo(fit.coef.dtype).eps))


def _has_targets(fit: Fit) -> bool:
    return fit.intercept.ndim > np.ndim(fit.status)


def _number_names(stem: str, count: int) -> tuple[str, ...]:
    return tuple(f"{stem}{i}" for i in range(count))


def _get_target_names(report: Inference) -> tuple[str, ...]:
    return report.fit.names.targets or _number_names("y", report.statistics.sigma.shape[-1])


def _is_normal(report: Inference) -> bool:
    noise = report.fit.model.noise
    has_t_statistics = noise.is_fitted and not noise.varies_by_row
    return report.is_posterior or not (has_t_statistics or report.request.cov == "cluster")


def _format_values(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value:.6g}" for name, value in values.items() if value is not None)


def _describe_goodness(report: Inference) -> Iterator[str]:
    """Yield the measures of fit. A batch has too many to print."""
    if np.ndim(report.fit.status):
        return
    df_name = "effective df" if report.is_posterior else "residual df"
    df = report.effective_df if report.is_posterior else report.df_residual
    yield f"Observations {report.nobs:,.12g}, {df_name} {df:,.{6 if report.is_posterior else 12}g}"
    measures = {"R²": report.r_squared, "adjusted R²": report.adj_r_squared}
    measures |= {"F": report.f, "p of F": report.f_p}
    names = _get_target_names(report)
    for i, name in enumerate(names[:_MAX_DESCRIBED_TARGETS]):
        values = {key: np.ravel(value)[i] for key, value in measures.items() if value is not None}
        prefix = f"{name}: " if len(names) > 1 else ""
        if values:
            yield prefix + _format_values(values)
        yield prefix + _describe_noise(report, i)
    if len(names) > _MAX_DESCRIBED_TARGETS:
        yield f"{len(names) - _MAX_DESCRIBED_TARGETS:,} more targets are not summarised"
    scores = {"Log-likelihood": report.log_likelihood, "AIC": report.aic, "BIC": report.bic}
    if line := _format_values(scores | {"log evidence": report.log_evidence}):
        yield line


def _describe_noise(report: Inference, target: int) -> str:
    fit, variance = report.fit, np.ravel(report.sigma)[target] ** 2
    if fit.model.noise.varies_by_row:
        estimates = np.append(fit.params.log_var, np.asarray(fit.params.gamma))
        names = ("log σ²", *_number_names("γ", len(estimates) - 1))
        terms = zip(names, estimates, np.asarray(report.noise_stderr), strict=True)
        return "Noise: " + ", ".join(f"{n} {e:.6g} (stderr {s:.6g})" for n, e, s in terms)
    if not fit.model.noise.is_fitted:
        return f"Noise variance {variance:.6g} (known)"
    if report.is_posterior:
        return f"Noise variance {variance:.6g} (fitted, then fixed)"
    fitted = np.asarray(fit.noise_var)
    fitted = fitted[(target,) * fitted.ndim]
    return f"Noise variance {variance:.6g} (unbiased), {fitted:.6g} (maximum likelihood)"


def _describe_errors(report: Inference) -> str:
    level, cov = f"{100 * report.level:.10g}%", report.request.cov
    uses_hessian = report.fit.model.noise.varies_by_row
    if report.is_posterior:
        source = ", by Laplace's approximation" if uses_hessian else ""
        return f"Posterior standard deviations and {level} credible intervals{source}"
    kind = {"classical": "classical", "cluster": "cluster-robust"}.get(cov, f"robust ({cov})")
    if cov == "HAC":
        kind = f"Newey-West (HAC, lags={report.request.lags})"
    elif report.request.is_two_way:
        kind = "two-way cluster-robust"
    if cov == "cluster" and np.ndim(report.df) == 0:
        kind += f" ({report.df + 1:,.0f} clusters{' in the coarser' * report.request.is_two_way})"
    kind, distribution = "from the Hessian" if uses_hessian else kind, "t"
    if _is_normal(report):
        distribution = "normal"
    return f"Standard errors: {kind}, with {level} intervals from the {distribution} distribution"


def _describe_weights(report: Inference) -> str:
    fit, meanings = report.fit, []
    if fit.has_weights is None or np.any(fit.has_weights):
        subject = "any weights=" if fit.has_weights is None else "weights="
        if report.request.is_sampling:
            meanings.append(f"{subject} are sampling weights, so each row is one observation")
        else:
            meanings.append(f"{subject} are counts, so a row of weight w is w observations")
    if np.any(fit.has_precision):
        meanings.append("precision= are inverse variances, which divide each row's noise variance")
    return f"Weights: {'; '.join(meanings) or 'none, so each row is one observation'}"


def _list_caveats(report: Inference) -> Iterator[str]:
    status = np.asarray(report.fit.status)
    if dropped := report.fit.names.dropped:
        yield f"Rows dropped for missing values: {dropped:,}"
    if failed := np.count_nonzero(has_flag(status, FAILED)):
        yield f"Fits that failed: {failed:,}; see their status"
    if deficient_count := np.count_nonzero(has_flag(status, Status.RANK_DEFICIENT)):
        scope = f" in {deficient_count:,} of {status.size:,} fits" if status.ndim else ""
        yield f"The design is rank-deficient{scope}: terms that it does not identify are nan"
    if message := describe_singular_noise(report.fit):
        yield message[0].upper() + message[1:]
    elif exact_count := np.count_nonzero(has_flag(status, Status.EXACT_FIT)):
        scope = f" in {exact_count:,} of {status.size:,} fits" if status.ndim else ""
        suffix = "" if report.fit.model.noise.has_floor else ", and the log-likelihood is infinite"
        yield f"The fit is exact{scope}, so the noise cannot be estimated{suffix}"
    score_covariance = report.statistics.score_covariance
    if (
        report.request.cov in ("HC2", "HC3")
        and np.isnan(np.asarray(score_covariance)[status == 0]).any()
    ):
        yield f"A row has leverage 1, which leaves {report.request.cov} undefined; use HC1"
    elif (
        report.request.is_robust
        and status.ndim == 0
        and report.effective_df > report.fit.model.intercept
        and np.isnan(report.f).any()
    ):
        defect = "not positive definite" if report.request.is_two_way else "singular"
        yield f"The robust covariance is {defect}, so there is no F test"
