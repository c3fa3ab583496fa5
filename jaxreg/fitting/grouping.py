"""Sorting rows by label, and groups into buckets of similar size."""

import contextlib
import datetime
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxreg.errors import InputError
from jaxreg.fitting.frames import get_column_names, is_table, wrap_table
from jaxreg.model.arrays import convert_to_numpy
from jaxreg.model.names import Names
from jaxreg.runtime.pytree import pytree, replace, static

_FREE_PADDING_ROWS = 2**17  # rows that cost less to pad than another size costs to compile


@pytree
class Grouping:
    """Group g has the rows `order[starts[g]:][:sizes[g]]`."""

    order: Any
    starts: Any
    sizes: Any
    buckets: list[Any]
    """Indices of groups of similar size."""
    capacities: tuple[int, ...] = static()
    """Per bucket, the row count to which its groups are padded."""

    @classmethod
    def from_codes(cls, codes: np.ndarray) -> tuple[Grouping, np.ndarray]:
        """Return the grouping for non-negative `codes`, and which codes occur."""
        order = sort_rows(codes)
        sizes = np.bincount(codes)
        sizes, used_codes = sizes[sizes > 0], np.flatnonzero(sizes)
        buckets, capacities = zip(*_split_by_size(sizes), strict=True)
        return cls(order, np.cumsum(sizes) - sizes, sizes, list(buckets), capacities), used_codes

    def sort_within_groups(self, codes: np.ndarray) -> Grouping:
        """Return the grouping with each group's rows in the stable order of their `codes`."""
        order = self.order[sort_rows(codes[self.order])]
        group_indices = np.empty(len(codes), np.int64)
        group_indices[self.order] = np.arange(len(self.sizes)).repeat(self.sizes)
        return replace(self, order=order[sort_rows(group_indices[order])])

    def get_row_indices(self, groups: Any, capacity: int) -> Any:
        """Return the rows of each of `groups`, padded to `capacity` with its last."""
        positions = (self.sizes[groups, None] - 1).clip(max=np.arange(capacity))
        positions += self.starts[groups, None]
        return self.order.take(positions, mode="clip")


def sort_rows(codes: np.ndarray) -> np.ndarray:
    """Return the stable `argsort` of `codes`. One plain sort of (code, row) is much faster."""
    shift = len(codes).bit_length()
    order = np.left_shift(codes, shift, dtype=np.int64)
    order |= np.arange(len(codes))
    order.sort()
    order &= (1 << shift) - 1
    return order


def _split_by_size(sizes: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    groups = np.argsort(-sizes, kind="stable")
    sizes = sizes[groups]
    step = 2 ** np.ceil(np.log2(np.maximum(sizes / 8, np.minimum(sizes, 8)))).astype(int)
    capacities = -(-sizes // step) * step
    free_padding = max(_FREE_PADDING_ROWS, sizes.sum() // 4)

    def split(start: int, stop: int) -> Iterator[tuple[np.ndarray, int]]:
        savings = (capacities[start] - capacities[start:stop]) * np.arange(stop - start, 0, -1)
        if savings.max() <= free_padding:
            yield groups[start:stop], int(capacities[start])
        else:
            yield from split(start, middle := start + int(savings.argmax()))
            yield from split(middle, stop)

    return split(0, len(groups))


def is_column_tuple(labels: Any) -> bool:
    """Return whether `labels` is a tuple of columns, as opposed to a tuple of labels."""
    if not isinstance(labels, tuple) or not labels:
        return False
    return all(isinstance(part, list | range) or getattr(part, "shape", ()) for part in labels)


def get_label_column_names(name: str, labels: Any) -> tuple[str, ...]:
    """Return the name of each column of `labels`. The default is "group", numbered if several."""
    if not is_column_tuple(labels):
        return (get_column_names(name, labels) if is_table(labels) else None) or ("group",)
    names = [get_column_names(name, part) if is_table(part) else None for part in labels]
    given = tuple(part[0] if part else f"group{i}" for i, part in enumerate(names))
    return given if len(set(given)) == len(given) else tuple(f"group{i}" for i in range(len(given)))


def read_label_columns(name: str, labels: Any, n: int) -> dict[str, np.ndarray]:
    """Return the columns of a label array, frame or tuple of arrays. They may be views."""
    parts = labels if is_column_tuple(labels) else (labels,)
    if is_table(labels) and len(labels.shape) == 2 and labels.shape[1]:
        parts = tuple(column.to_native() for column in wrap_table(name, labels).iter_columns())
    columns = [_read_label_column(name, part, n) for part in parts]
    return dict(zip(get_label_column_names(name, labels), columns, strict=True))


def _read_label_column(name: str, labels: Any, n: int) -> np.ndarray:
    if isinstance(labels, jax.core.Tracer):
        reason = f"{name} sets the result's shape, so it cannot be traced; close over it"
        raise InputError(reason, parameter=name)
    values = np.asarray(labels.to_numpy()) if is_table(labels) else convert_to_numpy(name, labels)
    if values.dtype.kind == "U" and isinstance(labels, list | tuple):
        values = np.array(labels, object)  # NumPy has converted any other label to text
    if values.shape != (n,):
        reason = f"{name} must have shape ({n},), one label per row, not {values.shape}"
        remedies = ["pass several columns as a tuple of arrays"] if values.ndim == 2 else []
        raise InputError(reason, parameter=name, remedies=remedies)
    return values


def encode_labels(name: str, labels: Any, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted labels, of which some may be unused, and each row's index into them.

    The labels of several columns are tuples.
    """
    columns = [_encode_column(name, a) for a in read_label_columns(name, labels, n).values()]
    if len(columns) == 1:
        return columns[0]
    codes = functools.reduce(combine_codes, (codes for _, codes in columns))
    rows = np.zeros(codes.max(initial=-1) + 1, np.int64)
    rows[codes] = np.arange(n)  # any one row per label
    parts = (list_labels(distinct[indices[rows]]) for distinct, indices in columns)
    return np.fromiter(zip(*parts, strict=True), object, len(rows)), codes


def find_group_indices(names: Names, groups: Any, n: int) -> np.ndarray:
    """Return the index in `names.labels` of each row's label. Raise if one was not fitted."""
    labels, codes = encode_labels("groups", order_label_columns(groups, names), n)
    fitted = {label: i for i, label in enumerate(names.labels or ())}
    candidates = list_labels(labels)
    found = [fitted.get(label, fitted.get(_convert_times(label), -1)) for label in candidates]
    indices = np.array(found, np.int32)[codes]
    if (is_unknown := indices < 0).any():
        row_index = int(is_unknown.argmax())
        reason = f"groups has the label {candidates[codes[row_index]]!r}, which was not fitted"
        raise InputError(reason, parameter="groups", row_index=row_index)
    return indices


def order_label_columns(groups: Any, names: Names) -> Any:
    """Return `groups` with its columns in the fitted order, if they have the fitted names."""
    present = get_label_column_names("groups", groups)
    if present == names.group_columns or sorted(present) != sorted(names.group_columns):
        return groups
    order = [present.index(column) for column in names.group_columns]
    if is_column_tuple(groups):
        return tuple(groups[i] for i in order)
    return wrap_table("groups", groups)[:, order].to_native()


def find_group(names: Names, label: Any) -> Any:
    """Return the index of the fit with `label`, or the mask of the windows that have it."""
    if names.labels is not None:
        for candidate in (_convert_times(label), label):
            with contextlib.suppress(ValueError):
                return names.labels.index(candidate)
    elif names.label_columns and names.group_columns[0] in (arrays := names.label_columns.arrays):
        values = label if isinstance(label, tuple) and len(names.group_columns) > 1 else (label,)
        if len(values) == len(names.group_columns):
            pairs = zip((arrays[name] for name in names.group_columns), values, strict=True)
            matches = [a == (_convert_times(v) if a.dtype.kind == "M" else v) for a, v in pairs]
            if (mask := np.all(matches, axis=0)).any():
                return mask
    else:
        raise InputError("get_group needs fits that were made with groups=", parameter="label")
    columns = ", ".join(names.group_columns)
    raise InputError(f"no group has the label {label!r} in ({columns})", parameter="label")


def _convert_times(label: Any) -> Any:
    """Return `label` with dates as NumPy's, which equal Python's only in some units."""
    if isinstance(label, tuple):
        return tuple(map(_convert_times, label))
    if not isinstance(label, datetime.date) or getattr(label, "tzinfo", None):
        return label
    return np.datetime64(label.isoformat())


def combine_codes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return each row's index into the sorted pairs of codes that occur."""
    pairs = first * np.int64(second.max(initial=0) + 1) + second
    _, codes = _encode_column("codes", pairs)
    return (np.cumsum(np.bincount(codes) > 0) - 1)[codes]


def list_labels(labels: np.ndarray) -> list[Any]:
    """Return Python values, except for times, which `tolist` may convert to integers."""
    return list(labels) if labels.dtype.kind in "mM" else labels.tolist()


def _encode_column(name: str, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    n = len(values)
    if values.dtype.kind in "iu" and n and int(values.max()) - int(low := values.min()) < 4 * n:
        codes = np.subtract(values, low, dtype=np.int64, casting="unsafe")
        return np.arange(codes.max() + 1).astype(values.dtype) + low, codes
    if values.dtype.kind in "OUST":
        return _encode_by_hash(name, values.tolist())
    if (is_missing := values != values).any():
        reason = f"{name} has a missing label"
        raise InputError(reason, parameter=name, row_index=int(is_missing.argmax()))
    return np.unique(values, return_inverse=True)


def _encode_by_hash(name: str, entries: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    distinct = dict.fromkeys(entries)
    for label in distinct:
        if (
            label is None
            or not isinstance(is_equal := label == label, bool | np.bool_)
            or not is_equal
        ):
            row_index = next(i for i, entry in enumerate(entries) if entry is label)
            raise InputError(f"{name} has a missing label", parameter=name, row_index=row_index)
    try:
        labels = sorted(distinct)
    except TypeError as error:
        reason = f"the labels in {name} cannot be sorted: {error}"
        raise InputError(reason, parameter=name) from None
    indices = {label: i for i, label in enumerate(labels)}
    codes = np.fromiter(map(indices.__getitem__, entries), np.int64, len(entries))
    return np.fromiter(labels, object, len(labels)), codes
