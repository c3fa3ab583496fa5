"""The regression table as a pandas or polars frame, built with no Python loop over its rows."""

import importlib.util
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
lazy import narwhals

from jaxreg.errors import InputError
from jaxreg.inference.regression_table import build_label_axes, build_value_columns

if TYPE_CHECKING:
    from jaxreg.inference.report import Inference

type FrameLibrary = Literal["pandas", "polars"]

_LIBRARIES: tuple[FrameLibrary, ...] = "pandas", "polars"
_TIME_UNITS = "D", "ms", "us", "ns"  # those that polars reads


def build_data_frame(report: Inference, library: FrameLibrary | None) -> Any:
    if library not in (None, *_LIBRARIES):
        reason = f'library must be "pandas" or "polars", not {library!r}'
        raise InputError(reason, parameter="library")
    candidates = _LIBRARIES if library is None else (library,)
    backend = next((name for name in candidates if importlib.util.find_spec(name)), None)
    if backend is None:
        raise ImportError(f"to_frame requires {' or '.join(candidates)}, which is not installed")
    values, columns = build_value_columns(report), {}
    fit_count = np.size(report.fit.status)
    rows_per_fit = len(values["lower"]) // max(fit_count, 1)
    values["status"] = np.ravel(report.fit.status).repeat(rows_per_fit)
    for name, labels, indices in build_label_axes(report, reserved=values):
        if labels.dtype.kind in "OU":  # the library infers its own type for text and dates
            labels = labels.tolist()
        elif labels.dtype.kind in "mM" and np.datetime_data(labels.dtype)[0] not in _TIME_UNITS:
            labels = labels.astype(f"{labels.dtype.kind}8[us]")
        series = narwhals.new_series(name, labels, backend=backend)[indices]
        columns[name] = narwhals.maybe_reset_index(series).to_native()
    # `narwhals.from_dict` would drop the time zone of a pandas column.
    return importlib.import_module(backend).DataFrame(columns | values)
