"""Loops over chunks of indices: in threads on NumPy arrays, and in XLA under a trace."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.runtime.chunking import map_chunks, round_up_to_power_of_two
from jaxreg.runtime.control_flow import is_tracing
from jaxreg.runtime.thread_pool import run_in_threads


def map_indices[T](function: Callable[[Any], T], total: int, size: int, is_parallel: bool) -> T:
    """Concatenate `function(indices)` over `range(total)`, about `size` indices at a time."""
    if is_tracing():
        return map_chunks(
            lambda start, length: function(start + jnp.arange(length, dtype=jnp.int32)), total, size
        )
    outputs: dict[int, np.ndarray] = {}

    def store_chunk(indices: np.ndarray) -> Any:
        leaves, structure = jax.tree.flatten(function(indices))
        for i, leaf in enumerate(leaves):
            if i not in outputs:
                outputs.setdefault(i, np.empty((total, *leaf.shape[1:]), leaf.dtype))
            outputs[i][indices[0] : indices[-1] + 1] = leaf[: total - indices[0]]
        return structure

    structure = _run_chunks(store_chunk, np.arange(total), size, is_parallel)
    return structure.unflatten(outputs[i] for i in range(len(outputs)))


def update_selected[T](
    function: Callable[[Any], tuple[Any, T]],
    results: T,
    is_selected: Any,
    size: int,
    is_parallel: bool = False,
) -> T:
    """Call `function` on the indices that are selected, `size` at a time, and store its values.

    It returns indices into `results`, which are dropped if too large, and the values for them.
    NumPy results are changed in place.
    """
    if not is_tracing():

        def store_chunk(indices: np.ndarray) -> None:
            targets, values = function(indices)
            for old, new in zip(jax.tree.leaves(results), jax.tree.leaves(values), strict=True):
                old[targets[targets < len(old)]] = new[targets < len(old)]

        if is_selected.any():
            _run_chunks(store_chunk, np.flatnonzero(is_selected), size, is_parallel)
        return results
    size = min(size, len(is_selected))

    def update_all() -> T:
        count = is_selected.sum(dtype=jnp.int32)
        queue = jax.lax.sort((~is_selected, jax.lax.iota(jnp.int32, len(is_selected))))[1]

        def update_chunk(chunk: jax.Array, results: T) -> T:
            positions = chunk * size + jnp.arange(size, dtype=jnp.int32)
            targets, values = function(queue[jnp.minimum(positions, count - 1)])
            flags: Any = {"mode": "drop", "wrap_negative_indices": False}
            return jax.tree.map(lambda a, b: a.at[targets].set(b, **flags), results, values)

        return jax.lax.fori_loop(jnp.int32(0), -(-count // size), update_chunk, results)

    return jax.lax.cond(is_selected.any(), update_all, lambda: results)


def _run_chunks[T](
    function: Callable[[np.ndarray], T], indices: np.ndarray, size: int, is_parallel: bool
) -> T:
    """Call `function` on chunks of one size, padded with the last index. Return one result."""
    size = round_up_to_power_of_two(min(size, len(indices)))

    def run_tasks(tasks: range) -> T:
        for task in tasks:
            result = function(indices.take(task * size + np.arange(size), mode="clip"))
        return result

    count = -(-len(indices) // size)
    return run_in_threads(run_tasks, count)[0] if is_parallel else run_tasks(range(count))
