"""The hardware and software on which a benchmark runs."""

import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Any

import jax
import scipy.linalg  # noqa: F401  (loads the BLAS library that JAX's CPU backend calls)
import threadpoolctl

import jaxreg

_PACKAGES = (
    *("jax", "jaxlib", "numpy", "scipy", "optax", "duckdb", "pandas", "polars", "formulaic"),
    *(
        "scikit-learn",
        "statsmodels",
        "lineax",
        "optimistix",
        "himalaya",
        "numba",
        "polars-ols",
        "torch",
    ),
)
_BLAS_FIELDS = ("prefix", "internal_api", "version", "architecture", "num_threads")


def _get_cpu_model() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return next(models, platform.machine())


def describe_environment() -> dict[str, Any]:
    """Return the machine, the package versions, and the BLAS libraries with their kernels."""
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    return {
        "machine": {
            "cpu": _get_cpu_model(),
            "cpu_count": os.cpu_count(),
            "device": jax.devices()[0].device_kind,
            "platform": platform.platform(),
        },
        "versions": {"Python": platform.python_version()}
        | {name: installed[name] for name in _PACKAGES if name in installed},
        "blas": [
            {field: library.get(field) for field in _BLAS_FIELDS}
            for library in threadpoolctl.threadpool_info()
            if library["user_api"] == "blas"
        ],
    }


def describe_release() -> dict[str, str | None]:
    """Return the imported jaxreg's file, and its version if its metadata is beside it."""
    search_path = [str(Path(jaxreg.__file__).parents[1])]
    distributions = importlib.metadata.distributions(name="jaxreg", path=search_path)
    version = next((distribution.version for distribution in distributions), None)
    return {"file": jaxreg.__file__, "version": version}
