"""The columns of any table as pandas series, the input that a formula's code expects."""

import difflib
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import narwhals
import numpy as np
import pandas as pd

from jaxreg.errors import InputError
from jaxreg.fitting.frames import check_row_labels, is_table, wrap_table

if TYPE_CHECKING:
    from jaxreg.tabular.terms import Variable

_MAX_EXACT_INTEGER = 2**53
_NUMBER_KINDS = "integer", "floating", "decimal", "mixed-integer-float"


class Table:
    """A data frame or a mapping of columns, which are converted only when they are read."""

    def __init__(self, table: Any) -> None:
        if not isinstance(table, Mapping):
            frame = wrap_table("table", table)
            if not isinstance(frame, narwhals.DataFrame):
                kind = type(table).__name__
                reason = f"table must be a data frame or a dict of columns, not a {kind}"
                raise InputError(reason, parameter="table")
            table = {column.name: column.to_native() for column in frame.iter_columns()}
        self.columns = {str(name): values for name, values in table.items()}
        if len(self.columns) < len(table):
            raise InputError("the table has two names that are equal as text", parameter="table")
        self.row_count = _count_values(next(iter(table.values()), ()))
        self.row_labels: pd.DataFrame | None = None

    def read_variables(
        self, variables: Iterable[Variable], groups: str | None
    ) -> dict[Variable, pd.Series]:
        """Return each variable on all rows. A lag stays within a label of the column `groups`."""
        variables = list(variables)
        groups = groups if any(variable.lag for variable in variables) else None
        names = [variable.column for variable in variables] + [groups] * (groups is not None)
        columns = self._read_columns(names)  # type: ignore[arg-type]
        positions = pd.Series(np.arange(self.row_count))
        if groups is not None:
            positions = positions.groupby(pd.factorize(columns[groups])[0])

        def read_variable(name: str, lag: int) -> pd.Series:
            if not lag:
                return columns[name]
            column = columns[name]
            column = column.convert_dtypes() if column.dtype.kind in "iub" else column  # nullable
            indices = positions.shift(lag, fill_value=-1).to_numpy()
            return pd.Series(column.array.take(indices, allow_fill=True), name=name)

        return {variable: read_variable(*variable) for variable in variables}

    def _read_columns(self, names: Iterable[str]) -> dict[str, pd.Series]:
        selected = {name: self._find_column(name) for name in names}
        check_row_labels(**selected)
        self.row_count = next(map(_count_values, selected.values()), self.row_count)
        for name, values in selected.items():
            if (shape := np.shape(values)) != (self.row_count,):
                reason = f"expected shape ({self.row_count},), one value per row, but found {shape}"
                raise InputError(reason, column=name)
            if isinstance(values, pd.Series) and self.row_labels is None:
                self.row_labels = pd.DataFrame(index=values.index)
        return {name: _convert_to_series(name, values) for name, values in selected.items()}

    def _find_column(self, name: str) -> Any:
        if name in self.columns:
            return self.columns[name]
        casefolded = {column.casefold(): column for column in self.columns}
        matches = difflib.get_close_matches(name.casefold(), casefolded)
        suggestions = " or ".join(repr(casefolded[match]) for match in matches)
        remedies = [f"did you mean {suggestions}?"] if matches else []
        raise InputError(f"the table has no column {name!r}", parameter="table", remedies=remedies)


def _count_values(column: Any) -> int:
    return len(column) if isinstance(column, list) else math.prod(np.shape(column))


def _convert_to_series(name: str, values: Any) -> pd.Series:
    """Return a column that is indexed by position, with its categories and large integers."""
    if isinstance(values, pd.Series):
        values = values.array
    if isinstance(values, pd.arrays.ArrowExtensionArray):
        values = values.__arrow_array__()
    if type(values).__module__.startswith("pyarrow"):
        values = values.to_pandas(integer_object_nulls=True)
    elif is_table(values):
        column = wrap_table(name, values)
        has_gaps = column.dtype.is_integer() and column.null_count() > 0
        values = np.array(column.to_list(), object) if has_gaps else column.to_numpy()
        if isinstance(column.dtype, narwhals.Enum):
            values = pd.Categorical(values, categories=column.dtype.categories)
    elif isinstance(values, list | tuple) and any(value is None for value in values):
        values = np.array(values, object)
    series = pd.Series(values, name=name, copy=False)
    is_swapped = isinstance(series.dtype, np.dtype) and not series.dtype.isnative
    return series.astype(series.dtype.newbyteorder("=")) if is_swapped else series


def has_large_integers(values: Any) -> bool:
    """Return whether `values` is a column of integers that float64 would round."""
    is_integer = isinstance(values, pd.Series) and values.dtype.kind in "iu" and len(values) > 0
    return is_integer and max(-int(values.min()), values.max()) > _MAX_EXACT_INTEGER


def convert_to_operand(column: pd.Series, must_be_numeric: bool = False) -> pd.Series:
    """Cast a column without missing values to the dtype in which a formula's code sees it.

    Integers become floats, whose products do not overflow, unless that would round them.
    """
    if must_be_numeric and isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    kind = pd.api.types.infer_dtype(column)
    if kind == "integer" and not has_large_integers(column := pd.to_numeric(column)):
        column = column.astype(np.float64)
    elif kind == "integer":
        column = column.astype(np.uint64 if column.max() >= 2**63 else np.int64)
    elif kind in _NUMBER_KINDS:
        column = column.astype(np.float32 if column.dtype == np.float32 else np.float64)
    elif kind == "boolean":
        column = column.astype(bool)
    elif must_be_numeric and len(column):
        raise InputError(f"expected numbers, but found {kind} values", column=column.name)
    elif kind == "string":
        column = column.astype("str")
    return column.set_axis(pd.RangeIndex(len(column)))


def convert_to_labels(column: pd.Series) -> pd.Series:
    """Return a column without missing values with whole numbers as integers, as in "k[T.2]"."""
    column = convert_to_operand(column)
    if column.dtype.kind != "f":
        return column
    is_whole = (column.abs() <= _MAX_EXACT_INTEGER) & (column % 1 == 0)
    return column.astype(np.int64) if is_whole.all() else column
