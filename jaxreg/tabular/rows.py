"""Which rows of a table a fit uses. A column is a NumPy array or a pandas series."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np

from jaxreg.errors import InputError, Remedy

type Missing = Literal["raise", "drop"]

WEIGHT_ROLES = "weights", "precision"


class RowFilter:
    """The rows that remain as checks are applied. Errors index the rows of the whole table."""

    def __init__(
        self, row_count: int, missing: Missing, remedy: str = Remedy.DROP_MISSING_ROWS
    ) -> None:
        if missing not in ("raise", "drop"):
            reason = f'missing must be "raise" or "drop", not {missing!r}'
            raise InputError(reason, parameter="missing")
        self.kept = np.ones(row_count, bool)
        self.dropped_count = 0
        """The number of rows that were dropped for missing values."""
        self.missing, self._remedy = missing, remedy

    @classmethod
    def from_columns(
        cls, row_count: int, columns: Mapping[str, Any], roles: Mapping[str, str], missing: Missing
    ) -> Self:
        """Keep the complete rows of positive weight. `roles` maps an argument to its column."""
        rows = cls(row_count, missing)
        for role in WEIGHT_ROLES:
            if role in roles:
                rows._drop_zero_weights(role, roles[role], np.asarray(columns[roles[role]]))
        for name, column in columns.items():
            rows.drop_missing(name, find_missing(column))
        return rows

    def select(self, column: Any) -> Any:
        """Return the kept rows of `column`, without a copy if all are kept."""
        return column if self.kept.all() else column[self.kept]

    def drop_missing(self, name: str, is_missing: np.ndarray) -> None:
        """Drop the rows in the mask `is_missing`, or raise unless `missing` is "drop"."""
        is_missing = is_missing & self.kept
        if not (count := int(np.count_nonzero(is_missing))):
            return
        if self.missing != "drop":
            raise InputError(
                "missing value",
                column=name,
                row_index=int(is_missing.argmax()),
                remedies=[self._remedy],
            )
        self.kept &= ~is_missing
        self.dropped_count += count

    def check_finite(self, values: np.ndarray, names: tuple[str, ...]) -> None:
        """Raise unless the matrix `values`, which has the kept rows, is finite."""
        if (is_finite := np.isfinite(values)).all():
            return
        row, column = np.argwhere(~is_finite)[0]
        raise InputError(
            f"expected a finite number, but found {values[row, column]}",
            column=names[column],
            row_index=int(np.flatnonzero(self.kept)[row]),
            remedies=["correct the value", "set the row's weight to 0"],
        )

    def _drop_zero_weights(self, role: str, name: str, weights: np.ndarray) -> None:
        is_invalid = self.kept & ((weights < 0) | (weights == np.inf))
        if is_invalid.any():
            raise InputError(
                f"{role} must be finite and at least 0, but found {weights[is_invalid][0]:g}",
                parameter=role,
                column=name,
                row_index=int(is_invalid.argmax()),
            )
        self.kept &= weights != 0


def find_missing(column: Any) -> np.ndarray:
    """Return the mask of the rows that contain NaN, NaT or None."""
    if not isinstance(column, np.ndarray):
        return column.isna().to_numpy()
    is_missing = column != column
    if column.dtype == object:
        is_missing |= np.equal(column, np.array(None))
    return is_missing.any(axis=1) if column.ndim == 2 else is_missing
