"""Calling compiled functions from NumPy, with little overhead."""

import functools
import math
import operator
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.runtime.control_flow import is_tracing
from jaxreg.runtime.pytree import pytree, static

_MAX_PACKED_SIZE = 512  # copying a larger array costs more than another output
_ALIGNMENT = 64  # XLA reads a NumPy array in place only at this alignment
_MAX_CACHED_BYTES = 2**25
# XLA's CPU passes, by name. The first sends products and reductions to YNNPACK, which is slower on
# blocks that fit the cache. The second splits loops among cores, which may have their own callers.
_LIBRARY_PASS, _PARALLEL_PASS = "dot-library-rewriter", "cpu-parallel-task-assigner"

_thread_buffers = threading.local()


@pytree
class PackedTree:
    """A pytree with its small arrays in one vector, since each output costs microseconds."""

    arrays: list[Any]
    structure: Any = static()
    slots: tuple[Any, ...] = static()
    """Per leaf: its index into the vector, shape and dtype. None for a large leaf."""

    @classmethod
    def pack(cls, tree: Any) -> PackedTree:
        leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))
        small, large, start = [jnp.zeros(0)], [], 0
        slots: list[Any] = []
        for leaf in leaves:
            if leaf.size > _MAX_PACKED_SIZE:
                large.append(leaf)
                slots.append(None)
                continue
            index = slice(start, start + leaf.size) if leaf.ndim else start
            dtype = None if leaf.dtype == jnp.float64 else leaf.dtype.type
            slots.append((index, leaf.shape if leaf.ndim > 1 else None, dtype))
            small.append(leaf.ravel().astype(jnp.float64))
            start += leaf.size
        return cls([jnp.concatenate(small), *large], structure, tuple(slots))

    def unpack(self, xp: Any = np) -> Any:
        """Return the pytree in NumPy, or under a trace with `xp=jnp`."""
        vector, large, leaves = xp.array(self.arrays[0]), iter(self.arrays[1:]), []
        for slot in self.slots:
            if slot is None:
                leaves.append(xp.asarray(next(large)))
                continue
            index, shape, dtype = slot
            leaf = vector[index] if shape is None else vector[index].reshape(shape)
            leaves.append(leaf if dtype is None else leaf.astype(dtype))
        return self.structure.unflatten(leaves)


def get_compiler_options(single_core: bool) -> dict[str, Any]:
    disabled_passes = [_LIBRARY_PASS, _PARALLEL_PASS] if single_core else [_LIBRARY_PASS]
    return {"xla_disable_hlo_passes": ",".join(disabled_passes)}


def jit_to_numpy(
    function: Callable[..., Any], *static_argnums: int, single_core: bool = False
) -> Callable[..., Any]:
    """Return `jax.jit(function)`, but blocking, with NumPy results. Large ones are read-only."""
    compiled = jax.jit(
        functools.wraps(function)(lambda *arguments: PackedTree.pack(function(*arguments))),
        static_argnums=static_argnums,
        compiler_options=get_compiler_options(single_core),
    )
    return lambda *arguments: compiled(*arguments).unpack()


def stage[**P, T](function: Callable[P, T], single_core: bool = False) -> Callable[P, T]:
    """Make `function` part of the program under a trace, and otherwise a program of its own."""
    compiled = jit_to_numpy(function, single_core=single_core)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return (function if is_tracing() else compiled)(*arguments)  # type: ignore[call-arg]

    return call  # type: ignore[return-value]


def stage_on_one_core[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`stage` for a function that several threads call."""
    return stage(function, single_core=True)


def make_writable[T](tree: T) -> T:
    """Return `tree` with a copy of each read-only NumPy array."""
    leaves, structure = jax.tree.flatten(tree)
    copies = [a.copy() if type(a) is np.ndarray and not a.flags.writeable else a for a in leaves]
    is_unchanged = all(map(operator.is_, leaves, copies, strict=True))
    return tree if is_unchanged else jax.tree.unflatten(structure, copies)


def get_staging_buffer(key: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return this thread's aligned buffer for `key`. The next request for `key` reuses it."""
    buffers = vars(_thread_buffers)
    buffer = buffers.get(key)
    if buffer is None or buffer.shape != shape or buffer.dtype != dtype:
        size = math.prod(shape) * dtype.itemsize
        storage = np.zeros(size + _ALIGNMENT, np.uint8)
        start = -storage.ctypes.data % _ALIGNMENT
        buffer = storage[start : start + size].view(dtype).reshape(shape)
        if size <= _MAX_CACHED_BYTES:
            buffers[key] = buffer
    return buffer
