"""Time and memory measurements within one process."""

import ctypes
import dataclasses
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxreg
from benchmarks.peers import solve_normal_equations_in_jax
from benchmarks.specs import ProcessCall, load_cases

_MIN_TOTAL_SECONDS = 0.4
_MIN_CALL_COUNT, _MAX_CALL_COUNT = 3, 2000
_COOLDOWN_SECONDS = 0.15  # BLAS threads spin after a call, which would slow the next candidate
_FLOAT32_RTOL = 1e-3
_WARMUP_SHAPE = (20, 3)  # no compilation row has 3 features, so it reuses no warm-up program
# A child's peak includes its parent's size, so a small process must start it.
_LAUNCHER_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The JSON-serializable `metrics` of one implementation, and the array that it returned."""

    metrics: dict[str, Any]
    output: np.ndarray
    rtol: float


def compare_outputs(actual: Measurement, expected: Measurement) -> dict[str, Any]:
    """Return the largest difference, relative to the largest expected entry, and its test."""
    difference = float("inf")
    if actual.output.shape == expected.output.shape:
        scale = np.max(np.abs(expected.output))
        difference = float(np.max(np.abs(actual.output - expected.output)) / scale)
    return {"relative_difference": difference, "agrees": difference <= expected.rtol}


def _time_call(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def _read_memory_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return int(dict(line.split(":", 1) for line in lines)[field].split()[0]) * 1024


def measure_peak_memory(call: Callable[[], Any]) -> int | None:
    """Return the peak resident bytes that `call` adds, or those of its child. Linux only."""
    if sys.platform != "linux":
        return None
    if isinstance(call, ProcessCall):
        return int(subprocess.check_output([sys.executable, "-c", _LAUNCHER_SCRIPT, *call.command]))
    if not os.access("/proc/self/clear_refs", os.W_OK):
        return None
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    initial_bytes = _read_memory_bytes("VmRSS")
    _time_call(call)
    return _read_memory_bytes("VmHWM") - initial_bytes


def _measure_call(call: Callable[[], Any], rtol: float) -> Measurement:
    """Time the first call, then consecutive warm calls.

    Interleaving candidates with pauses would penalize peers that allocate large arrays.
    """
    time.sleep(_COOLDOWN_SECONDS)
    first_call_seconds, result = _time_call(call)
    samples: list[float] = []
    while len(samples) < _MIN_CALL_COUNT or (
        sum(samples) < _MIN_TOTAL_SECONDS and len(samples) < _MAX_CALL_COUNT
    ):
        samples.append(_time_call(call)[0])
    output = np.array(result, np.float64)
    metrics = {
        "seconds": float(np.median(samples)),
        "first_call_seconds": first_call_seconds,
        "peak_memory_bytes": measure_peak_memory(call),
        "sample_seconds": samples,
    }
    return Measurement(metrics, output, rtol)


def measure_runtime(case_name: str, include_peers: bool) -> tuple[Measurement, dict[str, Any]]:
    """Return jaxreg's measurement, and the metrics of the peers and lower bounds by label."""
    workload = load_cases()[case_name].build_workload()
    jaxreg_measurement = _measure_call(workload.run_jaxreg, workload.rtol)

    def measure_peer(call: Callable[[], Any]) -> dict[str, Any]:
        measurement = _measure_call(call, workload.rtol)
        return measurement.metrics | compare_outputs(measurement, jaxreg_measurement)

    groups = {"peers": workload.peers, "lower_bounds": workload.lower_bounds}
    return jaxreg_measurement, {
        group: {label: measure_peer(call) for label, call in calls.items() if include_peers}
        for group, calls in groups.items()
    }


def _fit_with_jaxreg(X: Any, y: Any, weights: Any) -> tuple[Any, ...]:
    fit = jaxreg.fit(X, y, weights)
    return fit.coef, fit.intercept, fit.noise_var, fit.status


def measure_compilation(shape: tuple[int, int, int], use_peer: bool) -> Measurement:
    """Time the tracing, lowering and compilation of a batched fit. Requires a fresh process.

    jaxreg and the peer get the same warm-up, which initializes the backend and resolves the lazy
    imports of both.
    """
    jax.config.update("jax_enable_compilation_cache", False)
    warmup_data = jaxreg.make_problem(*_WARMUP_SHAPE, dtype=np.float32).data
    jaxreg.fit(*warmup_data)
    jax.block_until_ready(jax.jit(solve_normal_equations_in_jax)(*warmup_data))

    batch_size, row_count, feature_count = shape
    data = jaxreg.make_problem(row_count, feature_count, batch=batch_size, dtype=np.float32).data
    device_data = jax.block_until_ready(jax.device_put(data))
    function = jax.jit(jax.vmap(solve_normal_equations_in_jax if use_peer else _fit_with_jaxreg))
    time.sleep(_COOLDOWN_SECONDS)
    trace_seconds, traced = _time_call(lambda: function.trace(*device_data))
    lower_seconds, lowered = _time_call(traced.lower)
    compile_seconds, compiled = _time_call(lowered.compile)
    metrics = {
        "seconds": trace_seconds + lower_seconds + compile_seconds,
        "trace_seconds": trace_seconds,
        "lower_seconds": lower_seconds,
        "compile_seconds": compile_seconds,
    }
    return Measurement(metrics, np.array(compiled(*device_data)[0], np.float64), _FLOAT32_RTOL)
