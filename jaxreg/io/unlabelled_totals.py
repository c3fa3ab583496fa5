"""Rows that summarize other rows, found by their numbers alone. Missing values are NaN."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

SUM_RTOL = 1e-3
"""A spreadsheet sums its cells before it rounds them for export."""

_OUTLIER_RATIO = 4  # a sum this many times larger than every other cell is not a coincidence
_MAX_GROUP_SIZE = 5000  # of the rows that a subtotal sums
_MIN_MEAN_ROWS = 5


@np.errstate(all="ignore")
def find_subtotals(values: np.ndarray) -> list[int]:
    """Return the positions of rows that each sum a group, and are all below or all above it.

    One such row is often a coincidence, so there must be three, or two that cover the table.
    """
    stop = count_rows_to_last_number(list(values.T))
    for is_above, first in ((False, 0), (True, 0), (True, 1)):  # row 0 may be the grand total
        positions, start = [], first
        while size := _measure_group(values[start : min(start + _MAX_GROUP_SIZE, stop)], is_above):
            positions.append(start if is_above else start + size - 1)
            start += size
        grand_position = 0 if first else start
        if (first or start == stop - 1) and np.isclose(
            values[grand_position, 0], values[positions, 0].sum(), SUM_RTOL
        ):
            positions, start = sorted([*positions, grand_position]), start + 1 - first
        if len(positions) >= (2 if start == stop else 3):
            return positions
    return []


def _measure_group(values: np.ndarray, is_above: bool) -> int:
    """Return the row count of the group that starts `values`, including its subtotal, or 0."""
    if len(values) <= 2 or not _match_sums(values[:, :1], is_above).any():
        return 0
    is_sum = _match_sums(values, is_above)
    is_subtotal = is_sum[:, 0] & (2 * is_sum.sum(axis=1) > max(values.shape[1], 2))
    return int(is_subtotal.argmax()) + 2 if is_subtotal.any() else 0


def _match_sums(values: np.ndarray, is_above: bool) -> np.ndarray:
    """Return, for groups of 1, 2, ... members, in which columns the adjacent row is their sum."""
    values = np.nan_to_num(values, posinf=0)
    members, subtotals = (values[1:], values[0]) if is_above else (values[:-1], values[1:])
    sums = np.cumsum(members, axis=0)
    is_sum = np.isclose(subtotals, sums, rtol=SUM_RTOL, atol=0) & (sums != 0)
    return is_sum & (np.abs(sums) != np.maximum.accumulate(np.abs(members), axis=0))


def count_rows_to_last_number(columns: Sequence[np.ndarray]) -> int:
    """Return the row count without the final rows that have no number, such as footnotes."""
    if not len(columns[0]) or any(np.isfinite(column[-1]) for column in columns):
        return len(columns[0])
    has_number = np.isfinite(np.stack(columns)).any(axis=0)
    return int(np.flatnonzero(has_number).max(initial=-1)) + 1


class RunningTotals(NamedTuple):
    """Per column: the first and last values, and the sum and range of the values between them."""

    first: np.ndarray
    last: np.ndarray
    total: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray
    row_count: int = 0
    first_index: int = 0
    last_index: int = 0

    @classmethod
    def empty(cls, column_count: int) -> Self:
        return cls(*np.full((5, column_count), np.nan))

    @np.errstate(all="ignore")
    def add_rows(self, columns: Sequence[np.ndarray], row_indices: np.ndarray) -> RunningTotals:
        """Return the totals after further rows, which have `row_indices` in the file."""
        if not (stop := count_rows_to_last_number(columns)):
            return self
        if self.row_count == 0:
            first = np.array([column[0] for column in columns])
            totals = self._replace(first=first, row_count=1, first_index=int(row_indices[0]))
            return totals.add_rows([column[1:] for column in columns], row_indices[1:])
        last, total, minimum, maximum = np.array([_summarize_column(c[:stop]) for c in columns]).T
        return self._replace(
            last=last,
            total=np.nansum([self.total, self.last, total], axis=0),
            minimum=np.fmin.reduce([self.minimum, self.last, minimum]),
            maximum=np.fmax.reduce([self.maximum, self.last, maximum]),
            row_count=self.row_count + stop,
            last_index=int(row_indices[stop - 1]),
        )

    def find_summary(self) -> int | None:
        """Return the index of the last or first row, if it is the sum or mean of the others."""
        if self._is_summary(self.last, self.first):
            return self.last_index
        return self.first_index if self._is_summary(self.first, self.last) else None

    @np.errstate(all="ignore")
    def _is_summary(self, row: np.ndarray, opposite_row: np.ndarray) -> bool:
        total = np.nansum([self.total, opposite_row], axis=0)
        minimum, maximum = np.fmin(self.minimum, opposite_row), np.fmax(self.maximum, opposite_row)
        magnitude, max_magnitude = np.abs(row), np.fmax(maximum, -minimum)
        is_sum = np.isclose(row, total, rtol=SUM_RTOL, atol=0)
        is_sum &= (magnitude > 0) & (magnitude != max_magnitude)
        is_outlier = magnitude / _OUTLIER_RATIO > max_magnitude
        if (is_sum & is_outlier).any() or 2 * is_sum.sum() > max(len(is_sum), 2):
            return True
        deviation = np.abs(row - total / (self.row_count - 1))
        is_mean = deviation <= SUM_RTOL * np.fmin(maximum - minimum, magnitude)
        is_fraction = (row % 0.5 != 0) & (maximum > minimum)  # not a center point
        return bool(self.row_count > _MIN_MEAN_ROWS and is_mean.all() and is_fraction.sum() > 1)


def _summarize_column(column: np.ndarray) -> tuple[float, float, float, float]:
    preceding = column[:-1]
    if np.isnan(total := preceding.sum()):
        total = np.nansum(preceding)
    minimum, maximum = (bound.reduce(preceding, initial=np.nan) for bound in (np.fmin, np.fmax))
    return column[-1], total, minimum, maximum
