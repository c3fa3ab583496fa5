"""Calling compiled functions from every core. XLA runs a small kernel on only one."""

import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import jax

from jaxreg.runtime.dtypes import float64_scope

_CORE_COUNT = os.process_cpu_count() or 1


@functools.cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of this process. Threads do not survive a fork."""
    return ThreadPoolExecutor(_CORE_COUNT, thread_name_prefix="jaxreg")


def run_in_threads[T](worker: Callable[[range], T], task_count: int) -> list[T]:
    """Divide `range(task_count)` among threads, and return each thread's `worker(tasks)`."""
    # Each thread owns staging buffers, which must stay small beside the input.
    thread_count = max(1, min(_CORE_COUNT, math.isqrt(2 * task_count)))
    if thread_count == 1:
        return [worker(range(task_count))]
    device = jax.default_device.value

    def run_worker(thread_index: int) -> T:
        with float64_scope(), jax.default_device(device):
            return worker(range(thread_index, task_count, thread_count))

    futures = [_get_pool(os.getpid()).submit(run_worker, i) for i in range(1, thread_count)]
    try:
        first_result = run_worker(0)
    finally:
        wait(futures)
    return [first_result, *(future.result() for future in futures)]
