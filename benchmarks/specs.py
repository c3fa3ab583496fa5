"""The definition of a benchmark row."""

import dataclasses
import importlib
import importlib.util
import pkgutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class Workload:
    """Calls that return the same array, within `rtol` times its largest absolute entry."""

    run_jaxreg: Callable[[], Any]
    peers: dict[str, Callable[[], Any]]
    rtol: float = 1e-8
    lower_bounds: dict[str, Callable[[], Any]] = dataclasses.field(default_factory=dict)
    """Calls that are timed for reference and excluded from the ratio."""


@dataclasses.dataclass(frozen=True)
class ProcessCall:
    """A call that runs `command` as a child process, and parses its standard output."""

    command: tuple[str, ...]
    parse_output: Callable[[bytes], Any]

    def __call__(self) -> Any:
        process = subprocess.run(self.command, stdout=subprocess.PIPE, check=True)
        return self.parse_output(process.stdout)


@dataclasses.dataclass(frozen=True)
class RuntimeCase:
    """A row that times warm calls. `build_workload` allocates the data when the row runs."""

    name: str
    build_workload: Callable[[], Workload]
    target: float = 2.0
    """The minimum ratio of the fastest peer's time to jaxreg's."""
    required_packages: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class CompilationCase:
    """A row that times the compilation of `jit(vmap(fit))` for float32 X of `shape`."""

    name: str
    shape: tuple[int, int, int]
    target: float = 10.0
    """The maximum ratio of jaxreg's compilation time to that of the normal equations."""
    required_packages: tuple[str, ...] = ()


type Case = RuntimeCase | CompilationCase


def is_installed(*packages: str) -> bool:
    return all(importlib.util.find_spec(package) for package in packages)


def format_shape(shape: tuple[int, ...]) -> str:
    return " × ".join(f"{size:,}" for size in shape)


def load_cases() -> dict[str, Case]:
    """Return the `CASES` of every module in `benchmarks/cases`, by name."""
    module_infos = pkgutil.iter_modules([str(Path(__file__).parent / "cases")])
    modules = (importlib.import_module(f"benchmarks.cases.{info.name}") for info in module_infos)
    return {case.name: case for module in modules for case in module.CASES}
