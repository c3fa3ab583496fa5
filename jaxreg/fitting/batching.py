"""Running a per-fit program on one data set, a batch or groups. Under a trace that is a `vmap`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxreg.fitting.batch import Batch, Output, Program
from jaxreg.fitting.host_batch import HostBatch, run_host_fit
from jaxreg.model.data import RegressionData
from jaxreg.runtime.control_flow import is_tracing
from jaxreg.runtime.host_transfer import make_writable
from jaxreg.runtime.pytree import get_in_axes, index_tree, make_zeros, replace
from jaxreg.statistics.device_rows import DeviceRows, RowSource
from jaxreg.statistics.host_rows import HostRows


def open_rows(data: RegressionData) -> RowSource:
    return DeviceRows(data) if is_tracing() else HostRows(data)


def run_program(
    program: Program,
    data: RegressionData,
    args: Any,
    batch: Batch | None = None,
    *,
    is_streamed: bool = False,
    needs_all_rows: bool = False,
) -> Output:
    """Return `program(source, args)` for each fit.

    With `is_streamed`, a single fit on NumPy data runs from Python even if its rows are few.
    With `needs_all_rows`, it is never streamed.
    """
    if not is_tracing():
        if batch is not None:
            return HostBatch(program, data, args, batch, is_streamed).run()
        return make_writable(run_host_fit(program, data, args, is_streamed, needs_all_rows))
    if batch is None:
        return program(DeviceRows(data), args)
    data_axes, args_axes = get_in_axes((data, args), batch.get_flags((data, args)))
    if batch.grouping is None:
        return jax.vmap(program, (DeviceRows(data_axes), args_axes))(DeviceRows(data), args)
    return _run_traced_groups(program, data, args, args_axes, batch.grouping)


def _run_traced_groups(
    program: Program, data: RegressionData, args: Any, args_axes: Any, grouping: Any
) -> Output:
    n, total_rows = len(data.Y), None
    total: Any = None
    for groups, capacity in zip(grouping.buckets, grouping.capacities, strict=True):
        indices = grouping.get_row_indices(groups, capacity)
        source = DeviceRows(index_tree(data, indices), grouping.sizes[groups].astype(jnp.int32))
        select = functools.partial(_select_groups, groups)
        own_args = jax.tree.map(select, args_axes, args, is_leaf=lambda axis: axis is None)
        output = jax.vmap(program, (0, args_axes))(source, own_args)
        row_values, output = output.row_values, replace(output, row_values=None)
        if total is None:
            total = make_zeros(index_tree(output, 0), len(grouping.sizes))
            total_rows = make_zeros(index_tree(row_values, (0, 0)), n)
        rows = jnp.where(jnp.arange(capacity) < grouping.sizes[groups, None], indices, n)
        total, total_rows = _scatter(total, groups, output), _scatter(total_rows, rows, row_values)
    return replace(total, row_values=total_rows)


def _select_groups(groups: Any, axis: int | None, leaf: Any) -> Any:
    return leaf if axis is None else leaf[groups]


def _scatter(tree: Any, indices: Any, values: Any) -> Any:
    return jax.tree.map(lambda old, new: old.at[indices].set(new, mode="drop"), tree, values)
