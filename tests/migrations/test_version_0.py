"""Estimators that 0.1.1 pickled.

Per case, the archive has the pickle, the rows `X`, `y` and `weights`, of which the first 30 were
fitted, and the standard deviations that 0.1.1 predicted for the others.
"""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

ARCHIVE_PATH = Path(__file__).with_name("estimators_0_1_1.npz")
ARCHIVE = dict(np.load(ARCHIVE_PATH))
CASES = sorted({key.partition("/")[0] for key in ARCHIVE})

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.RankWarning")


def load_case(case):
    X, y, weights = (ARCHIVE[f"{case}/{name}"] for name in ("X", "y", "weights"))
    X = pd.DataFrame(X, columns=["u", "v"]) if case == "frame" else X
    tolerance = 1e-3 if y.dtype == np.float32 else 1e-7
    return pickle.loads(ARCHIVE[f"{case}/pickle"].tobytes()), X, y, weights, tolerance


def fit_reference(model, X, y, weights):
    reference = Ridge(max(model.alpha, 1e-12), fit_intercept=model.fit_intercept, solver="svd")
    return reference.fit(X.astype(float), y.astype(float), weights)


@pytest.mark.parametrize("case", CASES)
def test_estimator_predicts_as_before_and_can_be_pickled_again(case):
    model, X, y, weights, tolerance = load_case(case)
    expected = fit_reference(model, X[:30], y[:30], weights[:30]).predict(X[30:])
    for opened in model, pickle.loads(pickle.dumps(model)):
        assert_allclose(opened.predict(X[30:]), expected, rtol=tolerance)
        if f"{case}/std" in ARCHIVE:
            std = opened.predict(X[30:], return_std=True)[1]
            assert_allclose(std, ARCHIVE[f"{case}/std"], rtol=tolerance)


@pytest.mark.parametrize("case", [case for case in CASES if case != "wide"])
def test_partial_fit_continues_from_the_stored_rows(case):
    model, X, y, weights, tolerance = load_case(case)
    model.partial_fit(X[30:], y[30:], weights[30:])
    assert_allclose(model.predict(X), fit_reference(model, X, y, weights).predict(X), tolerance)


def test_estimator_opens_in_a_process_that_has_not_imported_jaxreg():
    script = "import pickle, sys; print(*pickle.load(sys.stdin.buffer).coef_)"
    stored = ARCHIVE["newton/pickle"].tobytes()
    output = subprocess.run([sys.executable, "-c", script], input=stored, capture_output=True)
    model, X, y, weights, tolerance = load_case("newton")
    expected = fit_reference(model, X[:30], y[:30], weights[:30]).coef_
    assert_allclose(np.array(output.stdout.split(), float), expected, rtol=tolerance)
