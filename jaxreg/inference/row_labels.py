"""`clusters` and `panels`: the labels that say which rows may be correlated."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.errors import InputError
from jaxreg.fitting.frames import is_table
from jaxreg.fitting.grouping import combine_codes, encode_labels, is_column_tuple, sort_rows
from jaxreg.model.arrays import check_unmasked
from jaxreg.runtime.chunking import round_up_row_count, round_up_to_power_of_two

_MAX_COARSE_COUNT = 2**16  # above it, padding to a power of two costs more than compiling saves


class RowLabels(NamedTuple):
    codes: Any = None
    """Of shape (n, columns), after a batch axis if the fits have different labels."""
    cluster_bounds: tuple[int, ...] = ()
    order: np.ndarray | None = None
    """The row order that makes each panel contiguous, unless the rows already have it."""


def read_clusters(clusters: Any, n: int, batch_size: int | None) -> RowLabels:
    """Return one column of codes, or for two-way clusters three, of which the last is the pair's.

    A row that shares its pair with no other has the code −1, and needs no sum by label.
    """
    parts = clusters if is_column_tuple(clusters) else (clusters,)
    if len(parts) > 2 or any(is_table(part) and part.shape[1:] > (1,) for part in parts):
        reason = "clusters must be one label per row, or for two-way clusters a tuple of two arrays"
        raise InputError(reason, parameter="clusters")
    columns = [_encode_clusters(part, n, batch_size) for part in parts]
    if len(columns) == 2:
        columns = list(np.broadcast_arrays(*columns))
        pairs = combine_codes(*map(np.ravel, columns))
        is_shared = np.bincount(pairs) > 1
        shared_codes = np.where(is_shared, np.cumsum(is_shared) - 1, -1)
        columns.append(shared_codes[pairs].reshape(columns[0].shape))
    bounds = tuple(_round_up_label_count(int(codes.max()) + 1) for codes in columns)
    return RowLabels(np.stack(columns, -1, dtype=np.int32), bounds)


def _round_up_label_count(count: int) -> int:
    return (round_up_to_power_of_two if count <= _MAX_COARSE_COUNT else round_up_row_count)(count)


def _encode_clusters(labels: Any, n: int, batch_size: int | None) -> np.ndarray:
    check_unmasked("clusters", labels)
    is_array = not is_table(labels) and not isinstance(labels, jax.core.Tracer)
    if batch_size and is_array and np.shape(labels) == (batch_size, n):
        return encode_labels("clusters", np.ravel(labels), batch_size * n)[1].reshape(-1, n)
    return encode_labels("clusters", labels, n)[1]


def read_panels(panels: Any, n: int) -> RowLabels:
    _, codes = encode_labels("panels", panels, n)
    run_count = 1 + np.count_nonzero(codes[1:] != codes[:-1])
    is_contiguous = run_count == np.count_nonzero(np.bincount(codes))
    order = None if is_contiguous else sort_rows(codes)
    return RowLabels(codes.astype(np.int32)[:, None], order=order)
