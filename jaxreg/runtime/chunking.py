"""How much work goes into one block or chunk, and loops over the chunks of a batch.

A CPU is fastest on chunks that stay in its cache. An accelerator needs chunks that fill it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxreg.runtime.pytree import make_zeros, update_tree

target_platform = jax.make_user_context(default_value=None)
"""The platform being compiled for, where that is known. It is part of the key of `jit`'s cache."""


def is_cpu_target() -> bool:
    device = target_platform.value or jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def round_up_to_power_of_two(size: float) -> int:
    return 1 << max(int(size) - 1, 0).bit_length()


def round_up_row_count(row_count: int) -> int:
    """Return a padded row count that nearby counts share, so that few of them compile."""
    bound = round_up_to_power_of_two(row_count)
    step = max(min(8, bound // 4), bound // 16, 1)
    return max(-(-row_count // step) * step, 1)


def get_block_rows(column_count: int) -> int:
    """Return the number of rows in one step of a pass."""
    if not is_cpu_target():
        return max(2048, round_up_to_power_of_two(2**25 / column_count))
    return round_up_to_power_of_two(min(max(2**13 / column_count, 256, column_count - 64), 2048))


def get_chunk_size(element_count: int) -> int:
    """Return the number of fits in one vectorized step, if each reads `element_count` numbers."""
    return round_up_to_power_of_two((2**17 if is_cpu_target() else 2**28) / max(element_count, 1))


def get_transfer_bytes() -> int:
    """Return the size of the NumPy input that goes to the device in one call."""
    return 2**21 if is_cpu_target() else 2**27


def map_chunks[T](function: Callable[[Any, int], T], total: int, chunk_size: int) -> T:
    """Concatenate `function(start, length)` over `total` elements, about `chunk_size` at a time."""
    chunk_count = max(total // chunk_size, 1)
    length = -(-total // chunk_count)
    if chunk_count == 1:
        return function(jnp.int32(0), length)
    return map_windows(lambda start: function(start, length), total, length, chunk_count)


def map_windows[T](function: Callable[[Any], T], total: int, length: int, count: Any) -> T:
    """Store `function(start)` for the first `count` windows of `length` among `total` elements."""
    compute_chunk = jax.jit(function)

    def store_chunk(index: jax.Array, results: T) -> T:
        start = jnp.minimum(index * length, total - length).astype(jnp.int32)  # the last overlaps
        return update_tree(results, compute_chunk(start), start)

    types = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype),
        jax.eval_shape(compute_chunk, jnp.int32(0)),
    )
    return jax.lax.fori_loop(0, count, store_chunk, make_zeros(types, total))
