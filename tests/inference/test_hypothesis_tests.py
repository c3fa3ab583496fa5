import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import infer
from jaxreg.inference.constraints import read_constraints

X, y, precision = jaxreg.make_problem(23, 3, noise=2.0).data
DESIGN = sm.add_constant(X)
Y = np.column_stack([y, X[:, 0] ** 2 + y / 3])
MATRIX, VALUES = np.array([[0.0, 1, -1, 0], [1, 0, 0, 2]]), np.array([0.0, -1])
TEXT = "x0 = x1, intercept + 2 * x2 = -1"
TERMS = "intercept", "a", "b", "a:b", "C(g)[T.b, c=1]", "unit price", "2", "I(a + 1)"


def assert_matches_statsmodels(test, results, index=(), matrix=MATRIX, values=VALUES):
    contrasts, joint = results.t_test((matrix, values)), results.f_test((matrix, values))
    actual = [np.asarray(part)[index] for part in test[:4]]
    assert_allclose(actual, [contrasts.effect, contrasts.sd, *contrasts.conf_int().T], rtol=1e-9)
    index = tuple(i for i in index if i != slice(None))
    assert_allclose([test.f[index], test.p[index]], [joint.fvalue, joint.pvalue], rtol=1e-9)


@pytest.mark.parametrize("cov", ["classical", "HC3"])
def test_text_and_matrix_match_statsmodels(cov):
    report = infer(jaxreg.fit(X, y, precision=precision), X, y, precision=precision, cov=cov)
    model = sm.WLS(y, DESIGN, precision)
    results = model.fit(cov_type="nonrobust" if cov == "classical" else cov, use_t=True)
    assert_matches_statsmodels(report.test_hypothesis(TEXT), results)
    assert_matches_statsmodels(report.test_hypothesis(MATRIX, VALUES), results)


def test_each_target_takes_its_own_values():
    values = np.column_stack([VALUES, VALUES + 1])
    test = infer(jaxreg.fit(X, Y)).test_hypothesis(MATRIX, values)
    for i in range(2):
        results = sm.OLS(Y[:, i], DESIGN).fit()
        assert_matches_statsmodels(test, results, (slice(None), i), values=values[:, i])


def test_failed_member_of_a_batch_is_nan():
    fits = jaxreg.fit_batch(X, np.vstack([Y.T, y * np.nan]), intercept=False, in_axes={"y": 0})
    test = infer(fits).test_hypothesis(MATRIX[:, 1:], VALUES)
    for i in range(2):
        assert_matches_statsmodels(test, sm.OLS(Y[:, i], X).fit(), (i,), MATRIX[:, 1:])
    assert np.isnan([*test.estimate[2], *test.stderr[2], test.f[2], test.p[2]]).all()


def test_dependent_constraints_count_once_and_contradictions_are_rejected():
    report = infer(jaxreg.fit(X, y))
    test = report.test_hypothesis("x0 = x1 + 0.1, x1 = x2 + 0.2, x0 / 3 = x2 / 3 + 0.1")
    expected = sm.OLS(y, DESIGN).fit().f_test("x1 = x2 + 0.1, x2 = x3 + 0.2")
    assert (test.rank, test.df) == (2, 19)
    assert_allclose([test.f, test.p], [expected.fvalue, expected.pvalue], rtol=1e-9)
    with pytest.raises(ValueError, match="contradict"):
        report.test_hypothesis("x0 = x1, x1 = x2, x0 = x2 + 1")


def test_large_offset_costs_no_digits():
    features, offset = np.round(X * 64), 2.0**27
    test = infer(jaxreg.fit(features + offset * np.eye(3)[0], y)).test_hypothesis("intercept, x0")
    expected = sm.OLS(y, sm.add_constant(features)).fit().f_test("const, x1")
    assert_allclose(test.f, expected.fvalue, rtol=1e-7)


def test_rank_deficient_design_tests_only_identified_contrasts():
    with pytest.warns(jaxreg.RankWarning):
        report = infer(jaxreg.fit(np.column_stack([X[:, :2], 2 * X[:, 1] + 3]), y))
    test = report.test_hypothesis("x1 + 2 * x2 = 0, intercept + 3 * x2 = -1")
    assert_matches_statsmodels(test, sm.OLS(y, DESIGN[:, :3]).fit(), (), np.eye(3)[[2, 0]])
    test = report.test_hypothesis("x0, x1 = x2")
    assert np.isnan([test.estimate, test.stderr]).tolist() == [[False, True]] * 2
    assert np.isnan([test.f, test.p]).all()


def test_more_constraints_than_clusters_allow_have_no_joint_test():
    report = infer(jaxreg.fit(X, y), X, y, clusters=np.arange(23) % 2)
    test = report.test_hypothesis(TEXT)
    assert np.isfinite(test.stderr).all()
    assert np.isnan(test.f)


def test_posterior_contrasts_have_no_p_value():
    fit = jaxreg.fit(X, y, prior=jaxreg.Ridge(0.1))
    test = infer(fit).test_hypothesis(TEXT)
    covariance = fit.noise_var * np.linalg.inv(DESIGN.T @ DESIGN + np.diag([0, 2.3, 2.3, 2.3]))
    assert_allclose(test.stderr**2, np.diag(MATRIX @ covariance @ MATRIX.T))
    assert (test.f, test.p) == (None, None)


@pytest.mark.usefixtures("x64")
def test_traced_constraints_are_differentiable():
    report, results = infer(jaxreg.fit(X, y)), sm.OLS(y, DESIGN).fit()

    def compute_f(values, report, matrix):
        test = report.test_hypothesis(matrix, values)
        return test.f, test

    gradient, test = jax.jit(jax.grad(compute_f, has_aux=True))(VALUES, report, MATRIX)
    assert_matches_statsmodels(test, results)
    covariance = MATRIX @ results.cov_params() @ MATRIX.T
    assert_allclose(gradient, np.linalg.solve(covariance, VALUES - MATRIX @ results.params))


@pytest.mark.parametrize(
    ("text", "constraints"),
    [
        ("a", [({1: 1}, 0)]),
        ("a=-1e-3", [({1: 1}, -1e-3)]),
        ("a == b = 2", [({1: 1, 2: -1}, 0), ({2: 1}, 2)]),
        (["a:b = a", "-(a + b) / 2 = .5"], [({3: 1, 1: -1}, 0), ({1: -0.5, 2: -0.5}, 0.5)]),
        ("2*C(g)[T.b, c=1] - -unit price*3", [({4: 2, 5: 3}, 0)]),
        ("2 * `2` = I(a + 1) + 2", [({6: 2, 7: -1}, 2)]),
    ],
)
def test_text_is_parsed_as_algebra(text, constraints):
    matrix, values = read_constraints(text, None, TERMS, ())
    assert_array_equal(matrix, [[row.get(i, 0) for i in range(8)] for row, _ in constraints])
    assert_array_equal(values[:, 0], [value for _, value in constraints])


@pytest.mark.parametrize(
    ("hypothesis", "values", "message"),
    [
        ("ab = 0", None, "'ab', which must name one of .'intercept', 'a'"),
        ("C(g)[T.z]", None, r"'C\(g\)\[T.z\]'"),
        ("a > 0", None, "'>'"),
        *[
            (text, None, "linear equations")
            for text in ("a * b", "1 / a", "a =", "", "1 = 1", "2a")
        ],
        ("a", 1, "only to a matrix"),
        (np.ones((1, 7)), None, r"shape \(q, 8\)"),
        (np.ones((2, 8)), [1, 2, 3], r"values must have shape \(\) or \(2,\)"),
        (np.ones(8), np.nan, "values must be finite"),
    ],
)
def test_invalid_hypothesis_is_rejected(hypothesis, values, message):
    with pytest.raises(jaxreg.InputError, match=message):
        read_constraints(hypothesis, values, TERMS, ())


def test_frame_of_constraints_is_matched_by_name():
    matrix, _ = read_constraints(pd.DataFrame({"b": [1], "a": [2]}), None, ("a", "b"), ())
    assert matrix.tolist() == [[2, 1]]
