"""Newey-West errors and two-way clusters."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import infer

X, y, precision = jaxreg.make_problem(60, 3, noise=2.0).data
DESIGN = sm.add_constant(X)
FIRMS, YEARS = np.random.default_rng(1).integers([[9], [7]], size=(2, 60))


def fit_hac(model, lags):
    return model.fit(cov_type="HAC", cov_kwds={"maxlags": lags, "use_correction": True}, use_t=True)


def fit_two_way(model, *clusters):
    return model.fit(cov_type="cluster", cov_kwds={"groups": np.transpose(clusters)}, use_t=True)


def compute_dense_hac(design, y, weights, lags, panels):
    """Return the covariance from the n × n matrix of Bartlett's weights."""
    results = sm.WLS(y, design, weights).fit()
    scores = design * (weights * results.resid)[:, None] @ results.normalized_cov_params
    times = pd.Series(panels).groupby(panels).cumcount().to_numpy()
    kernel = np.maximum(1 - abs(times - times[:, None]) / (lags + 1), 0)
    nobs = np.count_nonzero(weights)
    return (
        scores.T @ (kernel * (panels == panels[:, None])) @ scores * nobs / (nobs - len(scores.T))
    )


def assert_matches_statsmodels(report, expected):
    assert_allclose(report.covariance, expected.cov_params(), rtol=1e-9)
    assert_allclose(report.p, expected.pvalues, rtol=1e-9)
    matrix = np.eye(4)[1:3] + 0.5
    assert_allclose(report.test_hypothesis(matrix).p, expected.f_test(matrix).pvalue, rtol=1e-9)


@pytest.mark.parametrize("lags", [0, 100])
def test_hac_matches_statsmodels(lags):
    fit = jaxreg.fit(X, y, precision=precision)
    report = infer(fit, X, y, precision=precision, cov="HAC", lags=lags)
    assert_allclose(report.covariance, compute_dense_hac(DESIGN, y, precision, lags, 0 * FIRMS))
    if lags < len(y):
        assert_matches_statsmodels(report, fit_hac(sm.WLS(y, DESIGN, precision), lags))


def test_interleaved_panels_count_rows_of_no_weight_as_times():
    mask = 1.0 * (YEARS > 0)
    masked_y = np.where(mask, y, np.nan)
    fit = jaxreg.fit(X, masked_y, mask)
    report = infer(fit, X, masked_y, mask, cov="HAC", lags=2, panels=FIRMS)
    assert_allclose(report.covariance, compute_dense_hac(DESIGN, y, mask, 2, FIRMS))
    assert_allclose(report.fitted, fit.predict(X))


def test_no_lag_crosses_a_group():
    groups, panels, Y = YEARS % 2, FIRMS % 3, np.column_stack([y, y**2])
    fits = jaxreg.fit_groups(X, Y, groups=groups)
    report = infer(fits, X, Y, groups=groups, cov="HAC", lags=2, panels=panels)
    for group, target in np.ndindex(2, 2):
        rows = groups == group
        expected = compute_dense_hac(DESIGN[rows], Y[rows, target], rows[rows], 2, panels[rows])
        assert_allclose(report.covariance[group, target], expected)
    assert_allclose(report.fitted, fits.predict(X, groups=groups))


def test_batch_takes_panels_and_clusters():
    targets, years = np.stack([y, y**2]), np.stack([YEARS, YEARS[::-1]])
    fits = jaxreg.fit_batch(X, targets, in_axes={"y": 0})
    hac = infer(fits, X, targets, cov="HAC", lags=2, panels=FIRMS)
    assert_allclose(hac.covariance[1], compute_dense_hac(DESIGN, y**2, np.ones(60), 2, FIRMS))
    expected = fit_two_way(sm.OLS(y**2, DESIGN), FIRMS, years[1])
    assert_allclose(infer(fits, X, targets, clusters=(FIRMS, years)).stderr[1], expected.bse)


def test_streamed_rows_match_statsmodels():
    X, y, precision = jaxreg.make_problem(200_003, 3).data
    fit, model = jaxreg.fit(X, y, precision=precision), sm.WLS(y, sm.add_constant(X), precision)
    report = infer(fit, X, y, precision=precision, cov="HAC", lags=6)
    assert_matches_statsmodels(report, fit_hac(model, 6))
    clusters = tuple(np.random.default_rng(0).integers([[3000], [50]], size=(2, len(y))))
    report = infer(fit, X, y, precision=precision, clusters=clusters)
    assert_matches_statsmodels(report, fit_two_way(model, *clusters))


def test_two_way_clusters_match_repeated_rows():
    counts = np.floor(precision / 3)
    rows = np.repeat(np.arange(60), counts.astype(int))
    clusters = pd.Series(FIRMS).astype(str), YEARS * 10**15
    report = infer(jaxreg.fit(X, y, counts), X, y, counts, clusters=clusters)
    expected = fit_two_way(sm.OLS(y[rows], DESIGN[rows]), FIRMS[rows], YEARS[rows])
    variances = np.diag(expected.cov_params())
    assert (variances < 0).tolist() == [False, False, True, False]
    assert_allclose(report.stderr**2, np.where(variances < 0, np.nan, variances), rtol=1e-9)
    assert "two-way cluster-robust (7 clusters" in str(report)


def test_negative_two_way_variance_is_nan():
    firms, years = np.indices((4, 4)).reshape(2, -1)
    checkerboard, features = (-1.0) ** (firms + years), np.zeros((16, 0))
    report = infer(
        jaxreg.fit(features, checkerboard), features, checkerboard, clusters=(firms, years)
    )
    assert np.isnan([report.stderr, report.confidence_interval(features[:1]).stderr]).all()


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "options", [{"cov": "HAC", "lags": 2, "panels": FIRMS}, {"clusters": (FIRMS, YEARS)}]
)
def test_traced_errors_are_differentiable(options):
    def compute_stderr(y):
        return infer(jaxreg.fit(X, y), X, y, **options).stderr[1]

    value, gradient = jax.jit(jax.value_and_grad(compute_stderr))(y)
    step = 1e-6 * np.cos(np.arange(60))
    assert_allclose(value, compute_stderr(y))
    assert_allclose(2 * gradient @ step, compute_stderr(y + step) - compute_stderr(y - step), 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"cov": "HAC", "lags": lags}, "needs lags=") for lags in (None, -1, 2.5)],
        ({"lags": 2}, 'lags= needs cov="HAC"'),
        ({"cov": "HC1", "panels": FIRMS}, 'panels= needs cov="HAC"'),
        ({"cov": "HAC", "lags": 2, "weights": YEARS}, "cannot be counts"),
        ({"clusters": (FIRMS, YEARS, FIRMS)}, "tuple of two arrays"),
        ({"clusters": pd.DataFrame({"firm": FIRMS, "year": YEARS})}, "tuple of two arrays"),
        ({"clusters": [FIRMS, YEARS]}, "tuple of arrays"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(jaxreg.InputError, match=message):
        infer(jaxreg.fit(X, y, options.get("weights")), X, y, **options)
