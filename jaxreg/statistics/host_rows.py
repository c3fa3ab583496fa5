"""NumPy rows, streamed to the device through a small buffer per thread.

X is never copied whole, so it may be a memory map, in any order and of any real dtype. The shape
of the buffer does not depend on the row count, so a new count compiles nothing.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxreg.linalg.double_double import add_trees, is_double_double
from jaxreg.model.data import RegressionData
from jaxreg.runtime.chunking import (
    get_block_rows,
    get_transfer_bytes,
    is_cpu_target,
    round_up_row_count,
    round_up_to_power_of_two,
)
from jaxreg.runtime.dtypes import FLOAT32, FLOAT64
from jaxreg.runtime.host_transfer import get_compiler_options, get_staging_buffer, jit_to_numpy
from jaxreg.runtime.pytree import replace
from jaxreg.runtime.thread_pool import run_in_threads
from jaxreg.statistics.device_rows import HEAD_ROW_COUNT, ROWS_PER_OVERLAP, DeviceRows

SHORT_ROW_COUNT = 768
"""The capacity of the buffer for short data."""
_MAX_SINGLE_CALL_COLUMNS = 32  # with more, two chunks on two cores are faster
_MAX_SHORT_COLUMNS = 128
_SCATTER_BLOCK_ROWS = 1024  # the scores of a block stay in a CPU's cache
_MIN_ROWS_PER_FEATURE = 8  # each chunk returns p × p sums, which must stay small beside it

_call_on_chunk = jit_to_numpy(
    lambda function, chunk, args: function(chunk, *args), 0, single_core=True
)
_call_combine = jit_to_numpy(lambda combine, a, b: combine(a, b), 0)
_call_term = jax.jit(lambda term, block, args: term(block, *args), static_argnums=0)


@functools.partial(
    jax.jit, static_argnums=0, donate_argnums=1, compiler_options=get_compiler_options(True)
)
def _add_by_label(term: Callable[..., Any], sums: list[Any], chunk: DeviceRows, args: Any) -> Any:
    size = math.gcd(chunk.shape[0], _SCATTER_BLOCK_ROWS) if is_cpu_target() else chunk.shape[0]

    def add_block(index: Any, sums: list[Any]) -> list[Any]:
        block = chunk.get_block(index * size, size)
        values, columns = term(block, *args), jnp.asarray(block.labels).T
        return [
            total.at[labels].add(values, mode="drop", wrap_negative_indices=False)
            for total, labels in zip(sums, columns, strict=True)
        ]

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(chunk.shape[0] // size), add_block, sums)


def _sum_leading_rows(term: Callable[..., Any], overlap: int, chunk: DeviceRows, args: Any) -> Any:
    return chunk.sum_with_overlap(term, overlap, *args, stop=chunk.shape[0] - overlap)


_sum_with_overlap = jit_to_numpy(_sum_leading_rows, 0, 1, single_core=True)


def get_staging_dtypes(data: RegressionData) -> dict[str, np.dtype]:
    """Return the dtype that each array of `data` has on the device, where it loses nothing."""
    epsilons, dtypes = dict(zip("XY", data.epsilons, strict=True)), {}
    for name, array in vars(data).items():
        if isinstance(array, np.ndarray):
            if name == "labels" or epsilons.get(name) == 0:
                dtypes[name] = array.dtype.newbyteorder("=")
            else:
                is_single = array.dtype.kind not in "iub" and array.itemsize <= 4
                dtypes[name] = FLOAT32 if is_single else FLOAT64
    return dtypes


@dataclasses.dataclass(frozen=True)
class HostRows:
    """A `RowSource` whose results are NumPy arrays."""

    data: RegressionData
    is_single_chunk: bool = False
    """Whether all rows must be on the device at once."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return *self.data.X.shape, self.data.Y.shape[1]  # type: ignore[return-value]

    @functools.cached_property
    def capacity(self) -> int:
        """The rows of one chunk. Nearly all row counts share one of two capacities."""
        n, p, m = self.shape
        if self.is_single_chunk or (n <= SHORT_ROW_COUNT and p + m > _MAX_SHORT_COLUMNS):
            if self.is_single_chunk:
                return round_up_row_count(n)
            return max(round_up_to_power_of_two(n), 64)
        if n <= SHORT_ROW_COUNT:
            return SHORT_ROW_COUNT
        block_rows = min(get_block_rows(p + min(m, 32)), 2048)
        rows = get_transfer_bytes() // ((p + m) * get_staging_dtypes(self.data)["X"].itemsize)
        rows = max(rows, min(_MIN_ROWS_PER_FEATURE * p, round_up_to_power_of_two(n) // 8))
        rows = max(rows // block_rows, 1) * block_rows
        # One call for the whole fit costs less than a call for each stage and two short chunks.
        return 2 * rows if n <= 2 * rows and p + m <= _MAX_SINGLE_CALL_COLUMNS else rows

    @property
    def chunk_count(self) -> int:
        return max(-(-self.shape[0] // self.capacity), 1)

    def get_chunk(self, index: int) -> DeviceRows:
        """Return chunk `index`, which is valid until this thread requests another."""
        return self._stage_rows(index * self.capacity, self.capacity)

    def _stage_rows(self, start: int, size: int) -> DeviceRows:
        data, staged = self.data, {}
        rows = slice(start, min(start + size, len(data.Y)))
        row_count = rows.stop - rows.start
        is_transposed = len(data.Y) > size and data.X.strides[0] < data.X.strides[1]  # type: ignore[attr-defined]
        for name, dtype in get_staging_dtypes(data).items():
            array = getattr(data, name)[rows]
            if name == "X" and is_transposed:
                staged[name] = get_staging_buffer(name, (array.shape[1], size), dtype)
                staged[name][:, :row_count] = array.T
            else:
                staged[name] = get_staging_buffer(name, (size, *array.shape[1:]), dtype)
                staged[name][:row_count] = array
        return DeviceRows(replace(data, **staged), np.int32(row_count), None, is_transposed)  # type: ignore[arg-type]

    def get_all(self) -> RegressionData:
        return self.data

    def get_head(self) -> RegressionData:
        dtypes = get_staging_dtypes(self.data).items()
        head = {
            name: getattr(self.data, name)[:HEAD_ROW_COUNT].astype(dtype) for name, dtype in dtypes
        }
        return replace(self.data, **head)

    def reduce[T](self, function: Callable[..., T], combine: Callable[[T, T], T], *args: Any) -> T:
        def combine_pair(a: T, b: T) -> T:
            nodes = jax.tree.leaves(a, is_leaf=is_double_double)
            is_plain_sum = combine is add_trees and not any(map(is_double_double, nodes))
            return add_trees(a, b) if is_plain_sum else _call_combine(combine, a, b)

        def reduce_chunks(indices: range) -> T:
            results = (_call_on_chunk(function, self.get_chunk(i), args) for i in indices)
            return _reduce_pairwise(combine_pair, results)

        return _reduce_pairwise(combine_pair, run_in_threads(reduce_chunks, self.chunk_count))

    def map[T](self, term: Callable[..., T], *args: Any) -> T:
        outputs: dict[int, np.ndarray] = {}

        def map_chunks(indices: range) -> Any:
            for index in indices:
                leaves, structure = jax.tree.flatten(self._map_chunk(index, term, args))
                for i, leaf in enumerate(leaves):
                    if i not in outputs:  # `setdefault` is atomic among threads
                        shape = self.shape[0], *leaf.shape[1:]
                        outputs.setdefault(i, np.empty(shape, leaf.dtype))
                    outputs[i][index * self.capacity :][: len(leaf)] = leaf
            return structure

        structure = run_in_threads(map_chunks, self.chunk_count)[0]
        return structure.unflatten(outputs[i] for i in range(len(outputs)))

    def sum_by_label(
        self, term: Callable[..., Any], label_counts: tuple[int, ...], *args: Any
    ) -> list[Any]:
        def sum_chunks(indices: range) -> list[np.ndarray]:
            width = _call_term.eval_shape(term, self.get_head(), args).shape[1]
            sums = [jnp.zeros((count, width)) for count in label_counts]
            for index in indices:  # the call must end before its staging buffer is reused
                sums = jax.block_until_ready(_add_by_label(term, sums, self.get_chunk(index), args))
            return list(map(np.asarray, sums))

        if sum(label_counts) > self.capacity:  # each thread would own sums larger than a chunk
            return sum_chunks(range(self.chunk_count))
        return _reduce_pairwise(add_trees, run_in_threads(sum_chunks, self.chunk_count))

    def sum_with_overlap(self, term: Callable[..., Any], overlap: int, *args: Any) -> Any:
        step = max(self.capacity, ROWS_PER_OVERLAP * overlap)

        def sum_chunks(indices: range) -> Any:
            chunks = (self._stage_rows(index * step, step + overlap) for index in indices)
            sums = (_sum_with_overlap(term, overlap, chunk, args) for chunk in chunks)
            return _reduce_pairwise(add_trees, sums)

        return _reduce_pairwise(add_trees, run_in_threads(sum_chunks, -(-self.shape[0] // step)))

    def _map_chunk(self, index: int, term: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        chunk = self.get_chunk(index)
        values = _call_on_chunk(DeviceRows.map, chunk, (Partial(term), *args))
        return jax.tree.map(lambda leaf: leaf[: chunk.row_count], values)


def _reduce_pairwise[T](combine: Callable[[T, T], T], values: Iterable[T]) -> T:
    """Combine `values` in a balanced tree, so that rounding errors grow with log n."""
    stack: list[T] = []
    for count, value in enumerate(values, 1):
        stack.append(value)
        for _ in range((count & -count).bit_length() - 1):
            stack[-2:] = [combine(*stack[-2:])]
    return functools.reduce(combine, reversed(stack))
