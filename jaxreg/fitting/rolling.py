"""`fit_rolling`: one fit per row, of the rows that end at it."""

import numbers
from typing import Any, Unpack

import jax
import numpy as np

from jaxreg.errors import InputError
from jaxreg.fitting.batch import Batch
from jaxreg.fitting.config import Options
from jaxreg.fitting.fit_result import Fit
from jaxreg.fitting.frames import check_row_labels, get_axis_labels
from jaxreg.fitting.grouping import Grouping, encode_labels, read_label_columns
from jaxreg.fitting.implicit_diff import Linearization
from jaxreg.fitting.programs import attach_model
from jaxreg.fitting.status_checks import check_batch_status
from jaxreg.fitting.streams import check_streamable
from jaxreg.fitting.validation import build_request
from jaxreg.fitting.window_fits import WindowConfig, WindowFitter
from jaxreg.model.arrays import check_shape, convert_to_array
from jaxreg.model.data import RegressionData
from jaxreg.model.model import Model
from jaxreg.model.names import LabelColumns, Names
from jaxreg.runtime.control_flow import is_tracing
from jaxreg.runtime.dispatch import dispatch, to_numpy
from jaxreg.runtime.pytree import index_tree, pytree, replace, static
from jaxreg.statistics.spans import SpanRules


@pytree
class Series:
    """How the rows form time series."""

    order: Any
    """The rows, sorted by group. None if they already are."""
    ranks: Any
    """The inverse of `order`."""
    is_start: Any
    """Whether each sorted row is the first of its group. None means one group."""
    window: int | None = static()

    def build_fitter(self, data: RegressionData, config: WindowConfig) -> WindowFitter:
        data = data if self.order is None else index_tree(data, self.order)
        return WindowFitter(replace(data, labels=self.is_start), config, self.window)


def fit_rolling(
    X: Any,
    y: Any,
    weights: Any = None,
    *,
    window: int | None = None,
    half_life: Any = None,
    min_rows: int | None = None,
    groups: Any = None,
    precision: Any = None,
    **options: Unpack[Options],
) -> Fit:
    """Fit, for each row, the rows that end at it. The other keywords are `fit`'s.

    The fits are in the order of the rows, and each has its own status. An invalid row raises
    nothing, and flags the fits that contain it. The function can be jitted, vmapped and
    differentiated.

    Args:
        window: the number of rows in a fit. None means all rows so far.
        half_life: the number of later rows after which a row's weight is halved.
        min_rows: a fit with fewer rows of positive weight is NaN and `NO_DATA`. The default is
            the number of coefficients, intercept included.
        groups: one label per row. `window` and `half_life` count rows within the group.

    >>> import jaxreg
    >>> fits = jaxreg.fit_rolling([0, 1, 2, 3, 4], [0, 1, 2, 5, 8], window=3)
    >>> fits.coef.ravel().round(6).tolist()
    [nan, 1.0, 1.0, 2.0, 3.0]
    """
    request = build_request(X, y, weights, precision, options, allows_dual=False)
    check_row_labels(X=X, y=y, weights=weights, precision=precision, groups=groups)
    if np.shape(y)[:1] == (0,):
        raise InputError("X has no rows", parameter="X")
    data, model = request.data, request.config.model
    check_streamable(model)
    (n, p), m = data.X.shape, data.Y.shape[1]
    _check_row_count("window", window, 1, np.inf)
    _check_row_count("min_rows", min_rows, 0, window or np.inf)
    rules = SpanRules(
        _parse_half_life(half_life), 1, m == 1 or model.noise.couples_targets(m), model.intercept
    )
    min_rows = p + model.intercept if min_rows is None else min_rows
    config = WindowConfig(request.config, rules, np.int32(min(min_rows, n + 1)))
    series = _read_series(groups, n, window)
    fits = dispatch(_fit_series, data, config, series, surrogate=_approximate_series_fit)
    return check_batch_status(replace(fits, names=_label_rows(request.names, (X, y), groups, n)))


def _label_rows(names: Names, tables: tuple[Any, ...], groups: Any, n: int) -> Names:
    """Return `names` with each row's group, and its pandas index or else its number."""
    columns = {} if groups is None else read_label_columns("groups", groups, n)
    names = replace(names, group_columns=tuple(columns) or names.group_columns)
    columns = {name: np.array(values) for name, values in columns.items()}
    indexes = (axes[0] for axes in map(get_axis_labels, tables) if axes and axes[0] is not None)
    if (index := next(indexes, None)) is None:
        columns.setdefault("row", np.arange(n))
    else:
        for level, name in enumerate(index.names):
            default = "row" if index.nlevels == 1 else f"row{level}"
            values = np.array(index.get_level_values(level))
            columns.setdefault(default if name is None else str(name), values)
    return replace(names, label_columns=LabelColumns(columns))


def _check_row_count(name: str, count: Any, low: int, high: float) -> None:
    is_integer = isinstance(count, numbers.Integral) and not isinstance(count, bool)
    if count is not None and not (is_integer and low <= count <= high):
        bounds = f"at least {low}" if high == np.inf else f"from {low} to window={high}"
        reason = f"{name} must be an integer number of rows, {bounds}, not {count!r}"
        remedies = ["under jit, make it a static argument"] * isinstance(count, jax.core.Tracer)
        raise InputError(reason, parameter=name, remedies=remedies)


def _parse_half_life(half_life: Any) -> Any:
    if half_life is None:
        return None
    half_life = convert_to_array("half_life", half_life)
    check_shape("half_life", half_life, ())
    if not isinstance(half_life, jax.core.Tracer) and not to_numpy(half_life) > 0:
        reason = f"half_life must be a positive number of rows, not {half_life}"
        raise InputError(reason, parameter="half_life")
    return half_life


def _read_series(groups: Any, n: int, window: int | None) -> Series:
    order = ranks = is_start = None
    longest = n
    if groups is not None:
        codes = encode_labels("groups", groups, n)[1]
        grouping, _ = Grouping.from_codes(codes)
        if (codes[1:] < codes[:-1]).any():
            order, ranks = grouping.order, np.empty_like(grouping.order)
            ranks[order] = np.arange(n)
        is_start, longest = np.zeros(n, bool), grouping.sizes.max()
        is_start[grouping.starts] = True
    window = None if window is None or window >= longest else int(window)
    return Series(order, ranks, is_start, window)


def _fit_series(data: RegressionData, config: WindowConfig, series: Series) -> tuple[Fit, Any]:
    output = series.build_fitter(data, replace(config, is_traced=is_tracing())).fit_all()
    leaves, structure = jax.tree.flatten(output.result)
    constants = output.constants
    del output  # so that each sorted array is freed once it is copied
    return _finish_fits(leaves, structure, data, config, series), constants


def _approximate_series_fit(
    fit: Fit, state: Linearization, data: RegressionData, config: WindowConfig, series: Series
) -> Fit:
    fit = replace(fit, model=Model(), has_weights=None)
    fit = fit if series.order is None else index_tree(fit, series.order)
    nearby = series.build_fitter(data, config).approximate_all(fit, state)
    return _finish_fits(*jax.tree.flatten(nearby), data, config, series)


def _finish_fits(
    leaves: list[Any], structure: Any, data: RegressionData, config: WindowConfig, series: Series
) -> Fit:
    """Return the fits in the order of the input, with their model."""
    if series.ranks is not None:
        for i, leaf in enumerate(leaves):
            leaves[i] = leaf.take(series.ranks, axis=0)
    batch = Batch(len(data.Y), (False,) * len(jax.tree.leaves((data, config))))
    fit = attach_model(structure.unflatten(leaves), data, config.fit, batch)
    has_weights = data.weights is not None or config.rules.half_life is not None
    return replace(fit, has_weights=np.full(batch.size, has_weights))
