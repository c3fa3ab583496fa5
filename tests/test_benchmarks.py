"""The benchmark runner's comparisons, failure handling and process isolation."""

import json
import sys

import numpy as np
import pytest

from benchmarks import runner
from benchmarks.environment import describe_environment, describe_release
from benchmarks.isolation import CHECKOUT_DIRECTORY, WorkerError, run_in_new_process
from benchmarks.measurement import Measurement, measure_peak_memory
from benchmarks.specs import CompilationCase, ProcessCall, RuntimeCase, load_cases

# The baseline's time and output in each row. The checkout takes 1 second and returns 1.
BASELINE_RESULTS = {
    "raises": (1, 1),
    "twice": (2, 1),
    "eightfold": (8, 1),
    "disagrees": (100, np.nan),
    "compilation": (100, 1),
}


@pytest.fixture
def baseline_directory(tmp_path):
    (tmp_path / "jaxreg").mkdir()
    (tmp_path / "jaxreg" / "__init__.py").touch()
    return tmp_path.resolve()


def measure_fake_release(case, release_directory, include_peers):
    if case.name == "raises":
        raise WorkerError("ValueError: invalid row")
    is_checkout = release_directory == CHECKOUT_DIRECTORY
    seconds, output = (1, 1) if is_checkout else BASELINE_RESULTS[case.name]
    metrics = {"seconds": seconds, "first_call_seconds": 1, "peak_memory_bytes": None}
    peers = {
        "correct": {"seconds": 4, "agrees": True},
        "incorrect": {"seconds": 2, "agrees": False, "relative_difference": 1},
    }
    return Measurement(metrics, np.array([output]), 1e-8), {"peers": peers if include_peers else {}}


@pytest.mark.parametrize("include_peers", [True, False])
def test_failed_and_compilation_rows_are_excluded_from_the_geometric_mean(
    include_peers, baseline_directory, monkeypatch, capsys
):
    cases = {name: RuntimeCase(name, None) for name in BASELINE_RESULTS}
    cases["compilation"] = CompilationCase("compilation", (1, 1, 1))
    monkeypatch.setattr(runner, "load_cases", lambda: cases)
    monkeypatch.setattr(runner, "_measure_release", measure_fake_release)
    monkeypatch.setattr(runner, "run_in_new_process", lambda function, **_: function())
    json_path = baseline_directory / "results.json"
    arguments = ["--baseline", str(baseline_directory), "--json", str(json_path)]

    assert runner.main(arguments + ([] if include_peers else ["--no-peers"])) == 1
    results = json.loads(json_path.read_text(encoding="utf-8"), parse_constant=pytest.fail)
    assert results["failed_rows"] == ["raises", "disagrees"]
    assert results["geometric_mean_speedup"] == pytest.approx(4)
    expected_ratios = [None, 4, 4, 4, 0.25] if include_peers else [None] * 5
    assert [row["ratio"] for row in results["rows"]] == expected_ratios
    assert results["versions"] == describe_environment()["versions"]
    assert "invalid row" in capsys.readouterr().out


def test_worker_imports_jaxreg_from_the_release_directory(baseline_directory):
    release = run_in_new_process(describe_release, release_directory=baseline_directory)
    assert release["file"] == str(baseline_directory / "jaxreg" / "__init__.py")


def test_worker_exception_is_reported(baseline_directory):
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        run_in_new_process(divmod, 1, 0, release_directory=baseline_directory)


def test_baseline_directory_without_jaxreg_is_rejected(tmp_path, capsys):
    with pytest.raises(SystemExit):
        runner.main(["--baseline", str(tmp_path)])
    assert "no jaxreg package" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="memory is measured only on Linux")
def test_peak_memory_of_a_command_is_that_of_its_process():
    call = ProcessCall((sys.executable, "-c", "data = b'x' * 50_000_000"), bytes)
    assert 50e6 < measure_peak_memory(call) < 100e6


def test_every_case_module_loads():
    assert {type(case) for case in load_cases().values()} == {RuntimeCase, CompilationCase}
