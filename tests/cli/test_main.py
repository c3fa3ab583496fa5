import os
import re
import signal
import subprocess
import sys

import pytest

from jaxreg.cli.main import main


def run_subprocess(*arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    return subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "jaxreg", *map(str, arguments)],
        capture_output=True,
        text=True,
        check=True,
        env=inherited | environment,
    )


def get_imported_modules(result):
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_help_shows_an_example_and_loads_no_heavy_package():
    result = run_subprocess("fit", "--help")
    assert "jaxreg fit data.csv --target y" in result.stdout
    assert "argparse" in get_imported_modules(result)
    assert not get_imported_modules(result) & {"jax", "numpy", "duckdb"}


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME applies only on Linux")
@pytest.mark.slow
def test_a_repeated_command_compiles_nothing_and_a_plain_fit_needs_no_extra(line_csv, tmp_path):
    arguments = "fit", line_csv, "--target", "y", "--features", "x"
    environment = {"XDG_CACHE_HOME": str(tmp_path), "JAX_EXPLAIN_CACHE_MISSES": "1"}
    first, second = (run_subprocess(*arguments, **environment) for _ in range(2))
    assert any((tmp_path / "jaxreg").iterdir())
    assert "PERSISTENT COMPILATION CACHE MISS" in first.stderr
    assert "PERSISTENT COMPILATION CACHE MISS" not in second.stderr
    assert second.stdout == first.stdout
    assert get_imported_modules(second) >= {"jax", "numpy", "duckdb"}
    assert not get_imported_modules(second) & {"pandas", "pyarrow", "matplotlib", "formulaic"}


@pytest.mark.parametrize("arguments", [[], ["fit"], ["compare"]])
def test_every_help_page_prints(capsys, arguments):
    with pytest.raises(SystemExit, match="0"):
        main([*arguments, "--help"])
    assert "examples:" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: command"),
        ("fit f.csv", "--target"),
        ("fit f.csv --target y --formula y~x", "--formula cannot be combined"),
        ("fit f.csv --target y --ridge 1 --tau2 1", "not allowed with"),
        ("fit f.csv --target y --ridge nan", "'nan' is not a number of at least 0"),
        ("fit f.csv --target y --cov cluster", "--cluster COLUMN"),
        ("fit f.csv --target y --tol 1e-3", "require an iterative solver"),
        ("fit f.csv --target y --solver newton --learning-rate 1", "adam or gd"),
        ("compare --solvers gd,sgd", "'sgd' is not one of"),
    ],
)
def test_invalid_options_print_one_line_and_exit_with_status_2(run_command, arguments, message):
    result = run_command(*arguments.split())
    assert result.status == 2
    assert message in result.error


@pytest.mark.parametrize(
    ("package", "option", "extra"),
    [
        ("formulaic", "--formula=visits~deductible", "formula"),
        ("matplotlib.figure", "--plot=a.png", "plot"),
    ],
)
def test_a_missing_extra_says_how_to_install_it(run_command, monkeypatch, package, option, extra):
    monkeypatch.setitem(sys.modules, package, None)
    assert re.search(rf"pip install .*\[{extra}\]", run_command("compare", option).error)


def test_control_characters_in_names_are_escaped(run_command, write_csv):
    path = write_csv("\x1b[2Jx,y\n0,1\n1,3\n2,2\n")
    output = (
        run_command("fit", path, "--target", "y").stdout
        + run_command("fit", path, "--target", "q").error
    )
    assert output.count(r"\x1b[2Jx") == 2
    assert "\x1b" not in output


def test_an_unexpected_exception_prints_one_line(run_command, line_csv):
    assert "jaxreg: error:" in run_command("fit", line_csv, "--formula", "y ~ I(x[99])").error


def test_closed_standard_output_is_an_error(run_command, line_csv, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert "standard output is closed" in run_command("fit", line_csv, "--target", "y").error


def test_closed_standard_error_leaves_standard_output_empty(run_command, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert run_command("fit", "absent.csv", "--target", "y") == (1, "", "")


@pytest.mark.parametrize("replacement", [KeyboardInterrupt, RuntimeError, None])
def test_sigint_exits_with_130_however_a_library_handles_it(run_command, monkeypatch, replacement):
    def run_interrupted(args):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            if replacement:
                raise replacement from None

    monkeypatch.setattr("jaxreg.cli.main.run_fit", run_interrupted)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert run_command("fit", "data.csv", "--target", "y") == (130, "", "")
    finally:
        signal.signal(signal.SIGINT, previous_handler)
