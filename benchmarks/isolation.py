"""Function calls in a fresh process that imports jaxreg from a chosen directory."""

import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

CHECKOUT_DIRECTORY = Path(__file__).resolve().parents[1]
_FIND_PACKAGE = "import importlib.util; print(importlib.util.find_spec('jaxreg').origin)"


class WorkerError(RuntimeError):
    """The worker process raised an exception or was terminated."""


def run_in_new_process(
    function: Callable[..., Any], *arguments: Any, release_directory: Path = CHECKOUT_DIRECTORY
) -> Any:
    """Return `function(*arguments)` from a process with no compiled programs or earlier data.

    That process and its subprocesses import jaxreg from `release_directory`.
    """
    with tempfile.TemporaryDirectory(prefix="jaxreg-") as directory_name:
        directory = Path(directory_name)
        # The links select this checkout's benchmarks without also selecting its jaxreg.
        for package in ("benchmarks", "tests"):
            (directory / package).symlink_to(CHECKOUT_DIRECTORY / package)
        search_path = [directory_name, str(release_directory), os.environ.get("PYTHONPATH")]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
            "PYTHONSAFEPATH": "1",  # otherwise the working directory takes precedence
        }
        (directory / "call.pickle").write_bytes(pickle.dumps((function, arguments)))
        command = [sys.executable, "-m", "benchmarks.isolation", directory, release_directory]
        exit_status = subprocess.call(command, env=environment)
        if exit_status:
            raise WorkerError(f"the worker process exited with status {exit_status}")
        result, error_message = pickle.loads((directory / "result.pickle").read_bytes())
    if error_message:
        raise WorkerError(error_message)
    return result


def _check_package_location(release_directory: Path) -> None:
    """Raise unless this process and its subprocesses import the release's jaxreg."""
    import jaxreg

    expected = (release_directory / "jaxreg" / "__init__.py").resolve()
    subprocess_file = subprocess.check_output([sys.executable, "-c", _FIND_PACKAGE], text=True)
    for actual in (jaxreg.__file__, subprocess_file.strip()):
        if Path(actual).resolve() != expected:
            raise ImportError(f"jaxreg was imported from {actual}; expected {expected}")


def _execute_call(directory: Path, release_directory: Path) -> None:
    result = error_message = None
    try:
        _check_package_location(release_directory)
        function, arguments = pickle.loads((directory / "call.pickle").read_bytes())
        result = function(*arguments)
    except Exception as error:
        traceback.print_exc()
        error_message = f"{type(error).__name__}: {error}"
    (directory / "result.pickle").write_bytes(pickle.dumps((result, error_message)))


if __name__ == "__main__":
    _execute_call(Path(sys.argv[1]), Path(sys.argv[2]))
