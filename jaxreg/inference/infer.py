"""`infer`: the uncertainty of a fit."""

from typing import Any

import jax
import numpy as np

from jaxreg.errors import InputError
from jaxreg.fitting.batch import Batch
from jaxreg.fitting.batching import run_program
from jaxreg.fitting.fit_result import Fit
from jaxreg.fitting.frames import (
    check_fit_labels,
    check_row_labels,
    check_target_names,
    get_column_names,
    select_fitted_columns,
)
from jaxreg.fitting.grouping import order_label_columns
from jaxreg.fitting.validation import DATA_NAMES, build_data, read_arrays, read_groups
from jaxreg.inference.covariance import check_fit, strip_fit
from jaxreg.inference.report import Inference
from jaxreg.inference.request import Covariance, InferenceRequest, WeightKind, check_level
from jaxreg.inference.row_labels import RowLabels, read_clusters, read_panels
from jaxreg.inference.sandwich import analyze_rows
from jaxreg.inference.statistics import compute_statistics, has_ambiguous_weights
from jaxreg.model.data import RegressionData
from jaxreg.runtime.control_flow import is_tracing
from jaxreg.runtime.dispatch import dispatch
from jaxreg.runtime.host_transfer import make_writable
from jaxreg.runtime.pytree import replace
from jaxreg.status import FAILED, has_flag


def infer(
    fit: Fit,
    X: Any = None,
    y: Any = None,
    weights: Any = None,
    *,
    precision: Any = None,
    cov: Covariance | None = None,
    clusters: Any = None,
    lags: int | None = None,
    panels: Any = None,
    groups: Any = None,
    weights_are: WeightKind | None = None,
    level: float = 0.95,
) -> Inference:
    """Return standard errors, tests and intervals for a fit or batch; under a prior, the posterior.

    The fit alone gives the classical results. Robust errors, leverage and plots need the rows that
    were fitted. The function can be jitted, vmapped and differentiated.

    Args:
        cov: "classical", "HC0" to "HC3", "HAC" or "cluster". It follows `clusters` and
            `weights_are`.
        clusters: one label per row. Rows with one label may be correlated. A tuple of two arrays
            gives two-way clusters.
        lags: for "HAC", the greatest distance in rows at which errors may be correlated.
        panels: for "HAC", one label per row. Each label's rows are a time series of their own.
        groups: the labels that `fit_groups` was given.
        weights_are: "counts" or "sampling". It is needed unless the weights are integer counts.
        level: the coverage of the intervals.

    Raises:
        InputError: if the weights are fractional and unexplained, or the rows are not the fit's.
            Under `jit` or `vmap`, the results are then NaN.

    >>> import jaxreg
    >>> line = jaxreg.fit([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], precision=[1, 2, 1, 2, 4])
    >>> jaxreg.infer(line).stderr.round(4).tolist()
    [0.9454, 0.3187]
    """
    fit = check_fit("infer", fit)
    has_rows = any(value is not None for value in (X, y, weights, precision, groups))
    request = InferenceRequest.parse(
        fit.model,
        cov,
        weights_are,
        has_rows=has_rows,
        has_clusters=clusters is not None,
        lags=lags,
        has_panels=panels is not None,
    )
    level = check_level(level)
    if has_rows:
        given = {"X": X, "y": y, "weights": weights, "precision": precision}
        data, batch, labels = _read_rows(fit, given, clusters, panels, groups)
        _check_time_order(data.weights, request)
    if not is_tracing() and has_ambiguous_weights(fit, request).any():
        raise InputError(
            "some weights are not whole numbers, and the standard errors depend on what they mean",
            parameter="weights_are",
            remedies=[
                "for inverse variances, refit with precision= in place of weights=",
                'for counts, pass weights_are="counts"',
                'for sampling or importance weights, pass the rows and weights_are="sampling"',
            ],
        )
    if not has_rows:
        return Inference(
            fit,
            make_writable(dispatch(compute_statistics, strip_fit(fit), request, None)),
            None,
            request,
            level,
        )
    request = replace(request, cluster_bounds=labels.cluster_bounds)
    arguments = data, (strip_fit(fit), request), batch, labels.order
    (statistics, is_consistent), influence = dispatch(_analyze_data, *arguments)
    if not is_tracing() and (~is_consistent & ~has_flag(fit.status, FAILED)).any():
        reason = "these are not the rows of this fit: X, y, weights or precision differ"
        raise InputError(reason, parameter="X")
    return Inference(fit, statistics, influence, request, level)


def _check_time_order(weights: Any, request: InferenceRequest) -> None:
    """Reject counts other than 0 and 1 under HAC. Under a trace, they give NaN."""
    if request.cov != "HAC" or request.is_sampling or weights is None or is_tracing():
        return
    if ((weights > 0) & (weights != 1)).any():
        raise InputError(
            'cov="HAC" takes each row as one time, so weights cannot be counts other than 0 and 1',
            parameter="weights",
            remedies=[
                "for inverse variances, refit with precision= in place of weights=",
                'for sampling or importance weights, pass weights_are="sampling"',
            ],
        )


def _analyze_data(data: RegressionData, args: Any, batch: Batch | None, order: Any) -> Any:
    """Return the results of `analyze_rows`, which reads the rows in `order` if there is one."""
    if order is not None:
        leaves, structure = jax.tree.flatten(data)
        axes = map(int, batch.is_mapped if batch else [False] * len(leaves))
        data = jax.tree.unflatten(
            structure, [a.take(order, i) for a, i in zip(leaves, axes, strict=True)]
        )
    output = run_program(analyze_rows, data, args, batch, needs_all_rows=args[0].rows is not None)
    if order is None:
        return output.result, output.row_values
    inverse, axis = order.argsort(), int(batch is not None)
    return output.result, jax.tree.map(lambda a: a.take(inverse, axis), output.row_values)


def _read_rows(
    fit: Fit, given: dict[str, Any], clusters: Any, panels: Any, groups: Any
) -> tuple[RegressionData, Batch | None, RowLabels]:
    """Return the rows, checked against the shapes of `fit`, and their clusters or panels."""
    if given["precision"] is None and not is_tracing() and np.any(fit.has_precision):
        reason = "the fit was made with precision=, so pass the same precision= here"
        raise InputError(reason, parameter="precision")
    if np.ndim(fit.status) > 1:
        reason = "with rows, infer takes one batch axis; use jax.vmap(infer) for more"
        raise InputError(reason, parameter="fit")
    if fit.names.labels is not None and groups is None:
        reason = "the fits came from fit_groups, so pass the same groups= here"
        raise InputError(reason, parameter="groups")
    arrays = read_arrays(given | {"X": select_fitted_columns(given["X"], fit.names)})

    p, *target_shape = fit.coef.shape[np.ndim(fit.status) :]
    is_batch = np.ndim(fit.status) == 1 and groups is None
    is_x_vector = p == 1 and arrays["X"].shape[1:][-1:] != (1,)
    member_ndims = dict(
        zip(DATA_NAMES, (1 if is_x_vector else 2, 1 + len(target_shape), 1, 1), strict=True)
    )
    mapped = {
        name for name, ndim in member_ndims.items() if is_batch and np.ndim(arrays[name]) > ndim
    }
    if fit.names.label_columns is not None and not mapped:
        raise InputError(
            "the fits came from fit_rolling, so each has other rows than X",
            parameter="X",
            remedies=["omit the rows", "for robust errors, fit the windows with fit_batch"],
        )
    check_target_names(get_column_names("y", given["y"], 0 if "y" in mapped else None), fit.names)
    for name in mapped:
        if len(arrays[name]) != len(fit):
            reason = f"{name} has shape {arrays[name].shape}, but there are {len(fit)} fits"
            raise InputError(reason, parameter=name)
    data = build_data(arrays, mapped)
    n, m = data.Y.shape[-2], target_shape[0] if target_shape else 1
    if arrays["y"].size == 0 or (data.X.shape[-1], data.Y.shape[-1]) != (p, m):
        shapes = f"{arrays['X'].shape} and {arrays['y'].shape}"
        raise InputError(
            f"X and y must be the fitted rows, of {p} features and {m} targets, "
            f"but have shapes {shapes}",
            parameter="X",
        )
    flags = [
        name in mapped or groups is not None for name in DATA_NAMES if arrays[name] is not None
    ]
    if (features := fit.model.noise.get_row_features()) is not None:
        if features.shape[-2] != n:
            raise InputError(f"X has {n} rows, but the fit had {features.shape[-2]}", parameter="X")
        data, flags = replace(data, noise_features=features), [*flags, True]
    labels = RowLabels()
    if clusters is not None:
        labels = read_clusters(clusters, n, len(fit) if is_batch else None)
    elif panels is not None:
        labels = read_panels(panels, n)
    if labels.codes is not None:
        data = replace(data, labels=labels.codes)
        flags = [*flags, labels.codes.ndim == 3 or groups is not None]
    batch_axes = dict.fromkeys(mapped, 0) | ({"clusters": 0} if np.ndim(labels.codes) == 3 else {})
    check_row_labels(batch_axes, **given, clusters=clusters, panels=panels, groups=groups)
    check_fit_labels({name: (given[name], 0) for name in DATA_NAMES if name in mapped})
    grouping = None
    if groups is not None:
        grouping, group_labels = read_groups(order_label_columns(groups, fit.names), n)
        if group_labels != fit.names.labels:
            reason = "groups must contain the labels that fit_groups was given, and no others"
            raise InputError(reason, parameter="groups")
        if panels is not None:  # the groups' rows are gathered anyway, so they can be by panel
            grouping = grouping.sort_within_groups(labels.codes[:, 0])
            labels = labels._replace(order=None)
    return (
        data,
        Batch(len(fit), tuple(flags), grouping) if np.ndim(fit.status) else None,
        labels,
    )
