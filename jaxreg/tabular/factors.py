"""The values of one expression, as numeric columns or as the levels of a categorical factor."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.utils.cast import as_columns

from jaxreg.errors import InputError
from jaxreg.tabular.columns import convert_to_labels
from jaxreg.tabular.evaluation import Evaluator
from jaxreg.tabular.rows import find_missing
from jaxreg.tabular.transforms import Categorical

_CODE_ERRORS = FormulaicError, ArithmeticError, AttributeError, LookupError, NameError
_SINGLE_ROW_COUNT = 6
_ROUNDING_MARGIN = 1024  # a vectorized function may round a row differently in another position


@dataclasses.dataclass(frozen=True)
class FactorValues:
    """Either `matrix` or `labels` is set."""

    matrix: np.ndarray | None = None
    suffixes: tuple[str, ...] = ("",)
    """What follows the factor's name in the name of each column of `matrix`."""
    labels: pd.Series | None = None
    coding: Categorical | None = None
    spans_intercept: bool = False

    @classmethod
    def convert(cls, value: Any, row_count: int, is_categorical: bool) -> Self:
        metadata = getattr(value, "__formulaic_metadata__", None)
        if not (metadata or isinstance(value, Categorical | dict | pd.DataFrame)):
            if not isinstance(value, pd.Series | pd.Categorical):
                value = np.asarray(value)
                value = np.broadcast_to(value, row_count) if value.ndim == 0 else value
            if value.ndim == 1 and value.dtype == object:
                value = pd.Series(value).infer_objects()
                if not is_categorical and pd.api.types.infer_dtype(value).startswith("mixed"):
                    raise TypeError("it mixes types; correct it, or enclose labels in C()")
            if value.ndim == 1 and (is_categorical or value.dtype.kind in "OUST"):
                value = Categorical(value)
        if isinstance(value, Categorical):
            labels = _check_rows(pd.Series(value.data, copy=False), row_count)
            return cls(labels=labels, coding=value, spans_intercept=value.spans_intercept)
        columns = as_columns(value)
        if not isinstance(columns, dict):
            return cls(_check_rows(_convert_to_numbers(columns), row_count)[:, None])
        matrix = np.array([*map(_convert_to_numbers, columns.values())]).T
        suffixes = tuple(f"[{field}]" for field in columns)
        spans_intercept = bool(metadata and metadata.spans_intercept)
        return cls(_check_rows(matrix, row_count), suffixes, spans_intercept=spans_intercept)

    def find_missing(self) -> np.ndarray:
        return find_missing(self.matrix if self.labels is None else self.labels)

    def select_rows(self, rows: np.ndarray) -> FactorValues:
        if self.labels is not None:
            return dataclasses.replace(self, labels=self.labels.iloc[rows])
        return dataclasses.replace(self, matrix=self.matrix[rows])  # type: ignore[index]

    def list_levels(self) -> list[Any] | None:
        """Return the levels that were given, or else those in use, in declared or sorted order."""
        if self.labels is None or self.coding is None:
            return None
        if self.coding.levels is not None:
            return list(self.coding.levels)
        return convert_to_labels(pd.Series(pd.factorize(self.labels, sort=True)[1])).tolist()

    def is_close(self, other: FactorValues) -> bool:
        if self.matrix is None or other.matrix is None:
            return np.array_equal(*(_list_labels(values.labels) for values in (self, other)))
        scale = np.nan_to_num(abs(self.matrix), posinf=0).max(axis=0, initial=0)
        tolerance = _ROUNDING_MARGIN * np.finfo(self.matrix.dtype).eps * scale
        return self.suffixes == other.suffixes and np.allclose(
            self.matrix, other.matrix, rtol=0, atol=tolerance, equal_nan=True
        )


def _list_labels(labels: pd.Series | None) -> Any:
    return None if labels is None else labels.to_numpy(object, na_value=None)


def _convert_to_numbers(column: Any) -> np.ndarray:
    column = getattr(column, "__wrapped__", column)
    if column.dtype.kind not in "fiub":
        raise TypeError(f"it evaluates to {column.dtype}, not to real numbers")
    dtype = np.float32 if column.dtype == np.float32 else np.float64
    if isinstance(column, pd.Series):
        return column.to_numpy(dtype, na_value=np.nan)
    return np.ma.filled(column.astype(dtype, copy=False), np.nan)


def _check_rows[T: (np.ndarray, pd.Series)](values: T, row_count: int) -> T:
    if len(values) != row_count:
        raise ValueError(f"it has {len(values):,} values for {row_count:,} rows")
    return values


def evaluate_factor(
    name: str,
    code: str,
    namespace: Mapping[str, Any],
    row_count: int,
    state: dict[str, Any] | None = None,
    is_categorical: bool = False,
) -> tuple[FactorValues, Evaluator]:
    """Return the values of `code`, and its evaluator. Without a `state`, that learns one."""
    evaluator = Evaluator(namespace, row_count, state)
    try:
        value = evaluator.evaluate(code)
        return FactorValues.convert(value, row_count, is_categorical), evaluator
    except (*_CODE_ERRORS, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"cannot evaluate {name}: {error}", parameter="formula") from error


def list_test_subsets(values: FactorValues, is_target: bool) -> list[np.ndarray]:
    """Return the row indices on which a factor must reproduce its `values`.

    These are two halves, and single rows with a range of values. A target is never evaluated on
    new rows, so it only has to ignore their order.
    """
    keys = pd.factorize(values.labels)[0] if values.matrix is None else values.matrix.sum(axis=1)
    indices = np.arange(len(keys))[::-1]
    if is_target:
        return [indices]
    first_indices = np.unique(keys, return_index=True)[1]
    positions = np.linspace(0, len(first_indices) - 1, _SINGLE_ROW_COUNT).astype(int)
    single_rows = np.unique([*first_indices[positions], indices[0]])[:, None]
    return [rows for rows in (indices[::2], indices[1::2][::-1], *single_rows) if len(rows)]


def encode_factor(
    name: str, values: FactorValues, levels: list[Any] | None, is_reduced: bool
) -> tuple[np.ndarray, list[str]]:
    """Return the factor's columns and their names. A reduced factor does not span the intercept."""
    if values.labels is None or values.coding is None or levels is None:
        start = int(is_reduced)
        matrix: Any = values.matrix
        return matrix[:, start:], [name + suffix for suffix in values.suffixes[start:]]
    codes, labels = pd.factorize(values.labels)
    labels = convert_to_labels(pd.Series(labels)).tolist()
    level_indices = {level: index for index, level in enumerate(levels)}
    if unknown := [label for label in labels if label not in level_indices]:
        raise InputError(f"{name} has no level {', '.join(map(repr, unknown)):.200}")
    if len(levels) == 1 and is_reduced:
        return np.zeros((len(codes), 0)), []
    try:
        contrasts = values.coding.get_contrasts()
        coding = contrasts.get_coding_matrix(levels, is_reduced, sparse=True).tocsr()
        fields = contrasts.get_coding_column_names(levels, is_reduced)
        if coding.shape[0] != len(levels):
            raise ValueError(f"its contrasts have {coding.shape[0]} rows for {len(levels)} levels")
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"cannot encode {name}: {error}", parameter="formula") from error
    template = contrasts.get_factor_format(levels, is_reduced)
    label_rows = coding[[level_indices[label] for label in labels]].toarray()
    return label_rows.T.take(codes, axis=1).T, [template.format(name=name, field=f) for f in fields]
