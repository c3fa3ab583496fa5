"""The working dtype, and the JAX settings under which all of jaxreg's arithmetic runs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
FLOAT32_EPS, FLOAT64_EPS = 2.0**-23, 2.0**-52
_RELAXED_CHECKS: list[tuple[Any, Any]] = [
    (jax.numpy_dtype_promotion, "standard"),
    (jax.numpy_rank_promotion, "allow"),
    (jax.debug_nans, False),  # a failed fit is reported by NaN and a status flag
    (jax.debug_infs, False),
    (jax.transfer_guard_host_to_device, "allow"),
    (jax.transfer_guard_device_to_device, "allow"),
    (jax.transfer_guard_device_to_host, "allow"),
]


def get_working_dtype(*arrays: Any) -> np.dtype:
    """Return the promotion of the arrays' dtypes: at least float32, with integers as float64."""
    is_single = all(a.dtype.kind not in "iub" and a.dtype.itemsize <= 4 for a in arrays)
    return FLOAT32 if is_single else FLOAT64


def is_floating(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


def cast_floats[T](tree: T, dtype: Any) -> T:
    """Return `tree` with every floating-point leaf as a JAX array of `dtype`."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype) if is_floating(leaf) else leaf, tree)


@contextlib.contextmanager
def float64_scope() -> Iterator[None]:
    """Enable float64 in this thread, and suspend the checks that jaxreg's internals do not meet."""
    with jax.enable_x64(True), jax.default_matmul_precision("highest"), np.errstate(all="ignore"):
        if all(check.value in (None, value) for check, value in _RELAXED_CHECKS):
            yield
            return
        with contextlib.ExitStack() as stack:
            for check, value in _RELAXED_CHECKS:
                stack.enter_context(check(value))
            yield
