"""Settings and fixtures for all tests. `jax_enable_x64` is off unless a test enables it."""

import json
import os
from pathlib import Path

import hypothesis
import jax
import pytest
lazy import pandas as pd

lazy from tests.datasets import STATSMODELS_CASES, load_statsmodels_case

# Most of the suite's time is compilation, which its workers and repeated runs can share.
jax.config.update(
    "jax_compilation_cache_dir",
    os.environ.get("JAX_COMPILATION_CACHE_DIR") or os.path.abspath(".cache/jax"),
)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def release_compiled_programs():
    """Each program takes hundreds of memory mappings, and XLA aborts at Linux's limit of 65,530."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()


@pytest.fixture
def x64():
    """Run the test with `jax_enable_x64` on."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def reference():
    """The optional directory of NIST's and R's expected values, in `nist/` and `r/`."""
    directory = os.environ.get("JAXREG_REFERENCE_DATA")
    if not directory:
        pytest.skip("JAXREG_REFERENCE_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def r_case(reference):
    """A function that returns a named case's pandas frame and R's expected values."""

    def load_case(name):
        table = pd.read_csv(reference / "r" / f"{name}.csv")
        return table, json.loads((reference / "r" / f"{name}.json").read_text())

    return load_case


@pytest.fixture
def regression_case(request):
    """The table and expected values of the statsmodels or R case named by `request.param`."""
    if request.param in STATSMODELS_CASES:
        return load_statsmodels_case(request.param)
    table, case = request.getfixturevalue("r_case")(request.param)
    is_collinear = request.param == "swiss_collinear"
    collinear_terms = ["Examination", "Education", "Exam_plus_Edu"] if is_collinear else []
    return table, case | {"collinear_terms": collinear_terms}
