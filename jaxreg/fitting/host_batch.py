"""Running a per-fit program on NumPy data.

A batch is fed to the device in padded chunks, from every core. Only the fits that request it are
run again at the next level of precision, which is not compiled until one does.
"""

import itertools
import math
from typing import Any

import jax
import numpy as np

from jaxreg.fitting.adaptive_precision import is_short
from jaxreg.fitting.batch import Batch, Output, Program
from jaxreg.model.data import RegressionData
from jaxreg.runtime.chunking import (
    get_transfer_bytes,
    is_cpu_target,
    round_up_row_count,
    round_up_to_power_of_two,
)
from jaxreg.runtime.host_transfer import get_staging_buffer, jit_to_numpy
from jaxreg.runtime.pytree import get_in_axes, index_tree, replace
from jaxreg.runtime.thread_pool import run_in_threads
from jaxreg.statistics.device_rows import DeviceRows
from jaxreg.statistics.host_rows import HostRows, get_staging_dtypes

_TRANSFERS_PER_CHUNK = 2  # a batch returns much more than a pass does, so its chunks are larger
_MAX_PADDED_GROUP_ROWS = 2**13  # a longer group is streamed alone, which compiles nothing new
_WEIGHTS_INDEX = 2  # among the leaves of `RegressionData`


def _call_program(program: Program, flags: Any, source: DeviceRows, args: Any) -> Output:
    def call(source: DeviceRows, args: Any) -> Output:
        return replace(program(source, args), constants=None)

    mapped = call if flags is None else jax.vmap(call, get_in_axes((source, args), flags))
    return mapped(source, args)


_call_on_chunk = jit_to_numpy(_call_program, 0, 1)
_call_on_batch_chunk = jit_to_numpy(_call_program, 0, 1, single_core=True)


def run_host_fit(
    program: Program, data: RegressionData, args: Any, is_streamed: bool, needs_all_rows: bool
) -> Output:
    """Run `program` from Python on many chunks of rows, and as one compiled call on one."""
    rows = HostRows(data, is_single_chunk=needs_all_rows or data.noise_features is not None)
    if rows.chunk_count > 1 or is_streamed:
        return replace(program(rows, args), constants=None)
    (n, p, m), chunk = rows.shape, rows.get_chunk(0)
    # Rows of weight 0 do not count, so that padding costs no digits.
    weighted_count = n if data.weights is None else int(np.count_nonzero(data.weights))
    level = 2 if is_short(weighted_count, p + m) else 1
    output = _call_on_chunk(program, None, replace(chunk, levels=(level,)), args)
    if output.needs_next_level:
        output = _call_on_chunk(program, None, replace(chunk, levels=(3,)), args)
    if output.row_values is None:
        return output
    return replace(output, row_values=index_tree(output.row_values, slice(n)))


class HostBatch:
    """A batch of NumPy data, and the arrays into which its outputs are collected."""

    def __init__(
        self, program: Program, data: RegressionData, args: Any, batch: Batch, is_streamed: bool
    ) -> None:
        self.program, self.batch, self.is_streamed = program, batch, is_streamed
        self.flags = list(batch.get_flags((data, args)))
        self.has_shared_rows = not all(self.flags[: len(jax.tree.leaves(data))])
        if data.weights is None and not self.has_shared_rows:  # padding needs weights of 0
            data = replace(data, weights=np.broadcast_to(np.float32(1), data.Y.shape[:-1]))
            self.flags.insert(_WEIGHTS_INDEX, True)
        self.leaves: list[Any] = jax.tree.leaves((data, args))
        self.structure: Any = jax.tree.structure((data, args))
        self.row_dtypes = list(get_staging_dtypes(data).values())
        (self.n, self.p), self.m = data.X.shape[-2:], data.Y.shape[-1]
        for i, dtype in enumerate(self.row_dtypes):
            if batch.grouping is not None or not self.flags[i]:
                self.leaves[i] = np.ascontiguousarray(self.leaves[i], dtype)
        self.outputs: dict[int, np.ndarray] = {}

    def run(self) -> Output:
        if (grouping := self.batch.grouping) is None:
            capacity = self.n if self.has_shared_rows else round_up_row_count(self.n)
            self._run_bucket(range(self.batch.size), capacity)
        else:
            for members, capacity in zip(grouping.buckets, grouping.capacities, strict=True):
                self._run_bucket(members, capacity)
        return self._collect()

    def _run_bucket(self, members: Any, capacity: int) -> None:
        is_long = capacity * self._get_row_bytes() > get_transfer_bytes()
        is_long |= self.batch.grouping is not None and capacity > _MAX_PADDED_GROUP_ROWS
        if is_long and len(members) and is_cpu_target() and not self.has_shared_rows:
            for member in members:
                self._run_alone(member)
            return
        level = 2 if is_short(len(members) * capacity, self.p + self.m) else 1
        self._run_chunks(members, capacity, level)
        is_rejected = self._collect().needs_next_level[_convert_to_index(members)]
        if is_rejected.any():
            self._run_chunks(np.asarray(members)[is_rejected], capacity, 3)

    def _get_row_bytes(self) -> int:
        """Return the size of one row of the arrays that differ between fits."""
        first_axis = 2 if self.batch.grouping is None else 1
        rows = itertools.compress(zip(self.leaves, self.row_dtypes, strict=False), self.flags)
        return sum(math.prod(leaf.shape[first_axis:]) * dtype.itemsize for leaf, dtype in rows)

    def _run_alone(self, member: int) -> None:
        leaves = list(self.leaves)
        for i, leaf in itertools.compress(enumerate(self.leaves), self.flags):
            if (grouping := self.batch.grouping) is not None and i < len(self.row_dtypes):
                rows = grouping.order[grouping.starts[member] :][: grouping.sizes[member]]
                leaves[i] = leaf.take(rows, axis=0)
            else:
                leaves[i] = leaf[member]
        data, args = self.structure.unflatten(leaves)
        output = run_host_fit(self.program, data, args, self.is_streamed, False)
        self._store(np.array([member]), jax.tree.map(lambda leaf: np.asarray(leaf)[None], output))

    def _run_chunks(self, members: Any, capacity: int, level: int) -> None:
        result_bytes = 8 * (min(capacity, self.p) + self.m) * (self.p + self.m)
        member_bytes = capacity * self._get_row_bytes() + result_bytes
        limit = get_transfer_bytes() * _TRANSFERS_PER_CHUNK ** (1 if level == 1 else -2)
        size = round_up_to_power_of_two(min(len(members), limit / member_bytes))
        pairs = zip(self.leaves, self.flags, strict=True)
        leaves = [leaf if is_mapped else jax.device_put(leaf.view()) for leaf, is_mapped in pairs]

        def run_tasks(tasks: range) -> None:
            for task in tasks:
                chunk = members[task * size : (task + 1) * size]
                data, args = self._stage_chunk(chunk, size, capacity, list(leaves))
                source, flags = DeviceRows(data, levels=(level,)), tuple(self.flags)
                self._store(chunk, _call_on_batch_chunk(self.program, flags, source, args))

        task_count = max(-(-len(members) // size), 1)
        # Several targets make batched LAPACK calls, which can deadlock from several threads.
        if self.m > 1:
            run_tasks(range(task_count))
        else:
            run_in_threads(run_tasks, task_count)

    def _stage_chunk(self, members: Any, size: int, capacity: int, leaves: list[Any]) -> Any:
        """Return the inputs of `members`, padded to `size` fits of `capacity` rows."""
        grouping, count, index = self.batch.grouping, len(members), _convert_to_index(members)
        rows = None if grouping is None else grouping.get_row_indices(members, capacity)
        for i, leaf in itertools.compress(enumerate(self.leaves), self.flags):
            if i >= len(self.row_dtypes):
                leaves[i] = get_staging_buffer(i, (size, *leaf.shape[1:]), leaf.dtype)
                leaves[i][:count] = leaf[index]
                leaves[i][count:] = leaves[i][0] if count else 1
            elif rows is None:
                shape = size, capacity, *leaf.shape[2:]
                leaves[i] = get_staging_buffer(i, shape, self.row_dtypes[i])
                leaves[i][:count, : self.n] = leaf[index]
            else:
                leaves[i] = get_staging_buffer(i, (size, capacity, *leaf.shape[1:]), leaf.dtype)
                leaf.take(rows, axis=0, out=leaves[i][:count], mode="clip")
        if not self.has_shared_rows:
            weights = leaves[_WEIGHTS_INDEX]
            weights[count:] = 0
            if grouping is None:
                weights[:, self.n :] = 0
            else:
                weights[:count][np.arange(capacity) >= grouping.sizes[members, None]] = 0
        return self.structure.unflatten(leaves)

    def _store(self, members: Any, output: Output) -> None:
        grouping, count = self.batch.grouping, len(members)
        leaves, self.output_structure = jax.tree.flatten(output)
        first_row_leaf = len(leaves) - len(jax.tree.leaves(output.row_values))
        for i, leaf in enumerate(leaves):
            index = _convert_to_index(members)
            shape, leaf = (self.batch.size, *leaf.shape[1:]), leaf[:count]
            if i >= first_row_leaf and grouping is None:
                shape, leaf = (shape[0], self.n, *shape[2:]), leaf[:, : self.n]
            elif i >= first_row_leaf and grouping is not None:
                is_row = np.arange(leaf.shape[1]) < grouping.sizes[members, None]
                index = grouping.get_row_indices(members, leaf.shape[1])[is_row]
                shape, leaf = (self.n, *shape[2:]), leaf[is_row]
            if i not in self.outputs:
                self.outputs.setdefault(i, np.empty(shape, leaf.dtype))  # atomic among threads
            self.outputs[i][index] = leaf

    def _collect(self) -> Output:
        leaves = [self.outputs[i] for i in range(len(self.outputs))]
        return jax.tree.unflatten(self.output_structure, leaves)


def _convert_to_index(members: Any) -> Any:
    return slice(members.start, members.stop) if isinstance(members, range) else members
