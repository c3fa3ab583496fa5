"""`jaxreg fit` on a file, against pandas and statsmodels. Each call is a whole process."""

import functools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import jaxreg
from benchmarks.specs import ProcessCall, RuntimeCase, Workload

_PEER_SCRIPT = """
import json, sys
import pandas, statsmodels.api as sm
table = getattr(pandas, "read_" + sys.argv[1].rpartition(".")[2])(sys.argv[1])
X = sm.add_constant(table.drop(columns=["y", "q"]))
fit = sm.WLS(table["y"], X, weights=table["q"]).fit()
print(json.dumps({"coef": fit.params.iloc[1:].to_dict(), "stderr": fit.bse.tolist()}))
"""


@functools.cache
def _get_data_directory() -> tempfile.TemporaryDirectory:
    """Return the directory for the generated files, which is removed at exit."""
    return tempfile.TemporaryDirectory(prefix="jaxreg-")


def _make_python_call(*arguments: str) -> ProcessCall:
    def parse_coefficients(output: bytes) -> np.ndarray:
        return np.array(list(json.loads(output)["coef"].values()))

    return ProcessCall((sys.executable, *arguments), parse_coefficients)


def _build_file_workload(n: int, p: int, file_format: str) -> Workload:
    import polars

    problem = jaxreg.make_problem(n, p, weight_spread=10)
    columns = {f"x{j}": problem.X[:, j] for j in range(p)} | {"y": problem.y, "q": problem.weights}
    table, path = (
        polars.DataFrame(columns),
        str(Path(_get_data_directory().name) / f"{n}x{p}.{file_format}"),
    )
    if file_format == "csv":
        table.write_csv(path, float_precision=6)
    else:
        table.write_parquet(path)
    command = "-m", "jaxreg", "fit", path, "--target", "y", "--precision", "q", "--json"
    peers = {"pandas + statsmodels": _make_python_call("-c", _PEER_SCRIPT, path)}
    return Workload(_make_python_call(*command), peers)


def _make_case(n: int, p: int, file_format: str) -> RuntimeCase:
    name = f"jaxreg fit, {n:,} × {p} {file_format}"
    build_workload = functools.partial(_build_file_workload, n, p, file_format)
    return RuntimeCase(name, build_workload, required_packages=("pandas", "polars", "statsmodels"))


CASES = [
    _make_case(5_000_000, 10, "csv"),
    _make_case(5_000_000, 10, "parquet"),
    _make_case(1_234_567, 7, "csv"),
    _make_case(200, 5, "csv"),
]
