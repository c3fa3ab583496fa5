"""Data frames and series: their values, their column names and their row labels."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
lazy import narwhals

from jaxreg.errors import InputError
from jaxreg.model.arrays import convert_to_array
from jaxreg.model.names import Names

_LABEL_ARGUMENTS = "groups", "clusters", "panels"  # a tuple of series is then several columns


@dataclasses.dataclass(frozen=True)
class NamedArray:
    """An array that enters a fit with column names, as a frame would."""

    values: np.ndarray
    names: tuple[str, ...] | None


_is_table_type = dict.fromkeys((type(None), np.ndarray, list, tuple, int, float, NamedArray), False)


def is_table(value: Any) -> bool:
    """Return whether `value` is a frame or series. Arrays do not load narwhals."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return False
    if (kind := type(value)) not in _is_table_type:
        dependencies = narwhals.dependencies
        is_frame = dependencies.is_into_dataframe(value)
        _is_table_type[kind] = is_frame or dependencies.is_into_series(value)
    return _is_table_type[kind]


def is_table_list(value: Any) -> bool:
    """Return whether `value` is a list or tuple of frames or series, as a batch may be."""
    if not isinstance(value, list | tuple):
        return False
    representatives = dict(zip(map(type, value), value, strict=True)).values()
    return any(hasattr(member, "to_numpy") and is_table(member) for member in representatives)


def get_axis_labels(value: Any) -> list[Any]:
    """Return the labels of each axis of a frame or series, or None for an axis that has none."""
    if not (hasattr(value, "shape") and is_table(value)):
        return []
    native = narwhals.to_native(value, pass_through=True)
    if hasattr(native, "axes"):
        return native.axes
    return [None, wrap_table("a frame", value).columns] if len(value.shape) == 2 else [None]


def wrap_table(name: str, value: Any) -> Any:
    """Return a frame or series of any library as one of narwhals, and other values unchanged."""
    if not is_table(value):
        return value
    try:
        return narwhals.from_native(value, allow_series=True)
    except narwhals.exceptions.DuplicateError as error:
        raise InputError(f"{name} has columns of the same name: {error}", parameter=name) from None


def get_column_names(
    name: str, value: Any, batch_axis: int | None = None
) -> tuple[str, ...] | None:
    """Return the names of the columns as text, or None if `value` has none."""
    if isinstance(value, NamedArray):
        return value.names
    if is_table_list(value):
        labels = get_axis_labels(value[0])
        if batch_axis is None and len(labels) == 1:  # the series are rows
            return None if labels[0] is None else tuple(map(str, labels[0]))
        frames = (member for member in value if len(get_axis_labels(member)) == 2)
        return next((get_column_names(name, frame) for frame in frames), None)
    if batch_axis is not None or not is_table(value):  # a mapped frame's columns are fits or rows
        return None
    if len(labels := get_axis_labels(value)) == 2:
        return tuple(map(str, labels[1]))
    label = getattr(value, "name", None)
    return None if label in (None, "") else (str(label),)


def extract_values(name: str, value: Any) -> tuple[Any, tuple[str, ...] | None]:
    """Return the numbers in a frame or series, and its column names."""
    return extract_array(name, value), get_column_names(name, value)


def extract_array(name: str, value: Any) -> Any:
    """Return the numbers in a frame or series, or in a list of them. Other values pass through.

    The numbers are a view wherever the frame stores them as one array, and else one copy.
    """
    if isinstance(value, NamedArray):
        return value.values
    if is_table_list(value):
        frames = (member for member in value if len(get_axis_labels(member)) == 2)
        if len({get_column_names(name, frame) for frame in frames}) > 1:
            reason = f"the frames in {name} differ in their columns or in the order of them"
            raise InputError(reason, parameter=name, remedies=["select the same columns of each"])
        return [extract_array(name, member) for member in value]
    if not is_table(value):
        return value
    table = wrap_table(name, value)
    if len(table.shape) == 1:
        values = _extract_column(name, table)
    elif not _has_one_numeric_dtype(table) or (values := table.to_numpy()).dtype.kind == "O":
        # By columns, since pandas would go through Python objects if one were boolean.
        values = np.array([_extract_column(name, column) for column in table.iter_columns()]).T
    return values.reshape(table.shape)


def _has_one_numeric_dtype(frame: Any) -> bool:
    dtypes = frame.schema.dtypes()
    common = narwhals.Float64, narwhals.Float32, narwhals.Int64, narwhals.Int32
    return len(set(dtypes)) == 1 and dtypes[0] in common


def _extract_column(name: str, column: Any) -> np.ndarray:
    """Return one column, with NaN where a value is missing."""
    label = name if column.name in (None, "") else f"column {column.name!r} of {name}"
    # narwhals reports big-endian and extended-precision numbers as Unknown.
    convertible = narwhals.Boolean, narwhals.Object, narwhals.Unknown
    if not (column.dtype.is_numeric() or column.dtype in convertible):
        reason = f"{label} contains {column.dtype}, not numbers; fit_formula can encode it"
        raise InputError(reason, parameter=name)
    if column.dtype in (narwhals.Int128, narwhals.UInt128):  # NumPy has neither
        column = column.cast(narwhals.Float64)
    values = column.to_numpy()
    if values.dtype.kind == "O":
        values = np.where(column.is_null().to_numpy(), np.nan, values)
    return convert_to_array(label, values)


def check_row_labels(batch_axes: Mapping[str, Any] | None = None, /, **arguments: Any) -> None:
    """Reject frames and series whose row labels differ, since position would mismatch the rows.

    An argument in `batch_axes` has its fits along that axis, and its rows along the next other one.
    """
    for name in _LABEL_ARGUMENTS:
        if isinstance(columns := arguments.get(name), tuple) and is_table_list(columns):
            arguments |= {f"{name}[{i}]": column for i, column in enumerate(arguments.pop(name))}
    row_labels = {}
    for name, value in arguments.items():
        axis = (batch_axes or {}).get(name)
        if is_table_list(value):
            indexes = [next(iter(get_axis_labels(member)), None) for member in value]
            if axis == 0:
                row_labels[name] = indexes
            else:  # the members are rows, so their labels are columns or fits
                check_row_labels(**{f"{name}[{i}]": member for i, member in enumerate(value)})
        elif labels := list(get_axis_labels(value)):
            if axis is not None and -len(labels) <= axis < len(labels):
                del labels[axis]
            row_labels[name] = [index for index in labels[:1] if hasattr(index, "equals")]
    for first, name in itertools.combinations(row_labels, 2):
        expected, actual = row_labels[first], row_labels[name]
        is_memberwise = len(expected) == len(actual)
        pairs = zip(expected, actual, strict=True) if is_memberwise else None
        if not all(itertools.starmap(_are_aligned, pairs or itertools.product(expected, actual))):
            raise InputError(
                f"the row labels of {name} differ from those of {first}",
                parameter=name,
                remedies=[
                    f"align them with {name}.loc[{first}.index]",
                    f"pass {name}.to_numpy() to pair rows by position",
                ],
            )


def _are_aligned(first: Any, second: Any) -> bool:
    """Return whether two pandas indexes, or None, agree. Other checks report unequal lengths."""
    if first is None or second is None or len(first) != len(second) or first.equals(second):
        return True
    return first.dtype != second.dtype and first.astype(object).equals(second.astype(object))


def check_fit_labels(mapped: Mapping[str, tuple[Any, int]]) -> None:
    """Reject batch axes that have one label at different indices. Unrelated labels are allowed.

    `mapped` contains each argument and its batch axis.
    """
    labelled = {}
    for name, (value, axis) in mapped.items():
        labels = get_axis_labels(value)
        if -len(labels) <= axis < len(labels) and labels[axis] is not None:
            labelled[name] = list(labels[axis])
    for (first, expected), (name, actual) in itertools.combinations(labelled.items(), 2):
        shared = set(expected) & set(actual)
        pairs = zip(expected, actual, strict=False)
        if any(a != b and (a in shared or b in shared) for a, b in pairs):
            raise InputError(
                f"the labels of the mapped axis of {name} are not in the order of those of {first}",
                parameter=name,
                remedies=["reorder them", f"pass {name}.to_numpy() to pair fits by position"],
            )


def check_target_names(targets: tuple[str, ...] | None, fitted: Names) -> None:
    """Reject several named targets that are not those of the fit, in its order."""
    if targets and len(targets) > 1 and fitted.targets not in (None, targets):
        reason = f"y has the columns {targets}, but the fit has {fitted.targets}"
        raise InputError(reason, parameter="y", remedies=["select those columns in that order"])


def select_fitted_columns(X: Any, names: Names) -> Any:
    """Return new rows with the columns that were fitted, in the order that they were fitted."""
    if is_table_list(X):
        return [select_fitted_columns(member, names) for member in X]
    if names.encoder is not None and (is_table(X) or isinstance(X, Mapping)):
        return names.encoder(X)
    return reorder_columns("X", X, names.features)


def reorder_columns(name: str, value: Any, expected: tuple[str, ...] | None) -> Any:
    """Return the `expected` columns of a frame as an array. Other values are read by position."""
    if is_table_list(value):
        return [reorder_columns(name, member, expected) for member in value]
    if not expected or not is_table(value):
        return extract_array(name, value)
    table, present = wrap_table(name, value), get_column_names(name, value) or ()
    if len(table.shape) == 1:
        if len(expected) > 1:
            reason = f"{name} is a series; pass a frame, so that columns are matched by name"
            raise InputError(reason, parameter=name)
        if present not in ((), expected):
            reason = f"{name} is the column {present[0]!r}, but the fit has {expected[0]!r}"
            raise InputError(reason, parameter=name, remedies=[f"pass {name}.to_numpy() to use it"])
    elif present != expected:
        indices = {column: index for index, column in enumerate(present)}
        if absent := [column for column in expected if column not in indices]:
            raise InputError(f"{name} lacks the fitted columns {absent}", parameter=name)
        value = table[:, [indices[column] for column in expected]].to_native()
    return extract_array(name, value)
