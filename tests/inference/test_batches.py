"""Batches and groups."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxreg

BATCH_SIZE, ROW_COUNT = 4000, 200
TRUE_ESTIMATES = np.array([1.0, 2.0])
# Four binomial standard errors of a coverage of 95%.
COVERAGE_TOLERANCE = 4 * (0.95 * 0.05 / BATCH_SIZE) ** 0.5


def compute_coverage(lower, truth, upper):
    return ((lower <= truth) & (truth <= upper)).mean(0)


@pytest.fixture
def samples():
    rng = np.random.default_rng(0)
    return rng.uniform(-2, 2, (BATCH_SIZE, ROW_COUNT)), *rng.standard_normal(
        (2, BATCH_SIZE, ROW_COUNT)
    )


def test_intervals_cover_under_precisions(samples):
    x, noise, log_precision = samples
    precision = np.exp(log_precision)
    y = 1 + 2 * x + noise / precision**0.5
    training_mask = np.broadcast_to(np.arange(ROW_COUNT) < 6, x.shape)  # t is far from normal
    report = jaxreg.infer(jaxreg.fit_batch(x, y, 1.0 * training_mask, precision=precision))
    assert_allclose(
        compute_coverage(report.lower, TRUE_ESTIMATES, report.upper), 0.95, atol=COVERAGE_TOLERANCE
    )
    prediction = report.prediction_interval(x[:, -1:, None], precision=precision[:, -1:])
    assert_allclose(
        compute_coverage(prediction.lower, y[:, -1:], prediction.upper),
        0.95,
        atol=COVERAGE_TOLERANCE,
    )


def test_intervals_cover_under_counts():
    x, noise = (
        array.ravel() for array in np.meshgrid(np.linspace(-2, 2, 8), np.linspace(-3, 3, 25))
    )
    probabilities = np.exp(-(noise**2) / 2)
    counts = np.random.default_rng(0).multinomial(
        1000, probabilities / probabilities.sum(), BATCH_SIZE
    )
    x, y = (np.broadcast_to(array, counts.shape) for array in (x, 1 + 2 * x + noise))
    report = jaxreg.infer(jaxreg.fit_batch(x, y, counts, precision=np.ones(x.shape)))
    assert_allclose(
        compute_coverage(report.lower, TRUE_ESTIMATES, report.upper), 0.95, atol=COVERAGE_TOLERANCE
    )


def test_intervals_cover_under_importance_weights(samples):
    x, noise, _ = samples
    noise = 1.3 * noise + 0.4  # drawn from a proposal, which the weights correct
    weights = np.exp(((noise - 0.4) / 1.3) ** 2 / 2 - noise**2 / 2)
    data, ones = (x, 1 + 2 * x + noise, weights), np.ones(x.shape)
    fits = jaxreg.fit_batch(*data, precision=ones)
    report = jaxreg.infer(fits, *data, precision=ones, weights_are="sampling", cov="HC3")
    assert_allclose(
        compute_coverage(report.lower, TRUE_ESTIMATES, report.upper), 0.95, atol=COVERAGE_TOLERANCE
    )


def test_groups_get_separate_errors_and_invalid_groups_are_isolated():
    x, y, w = jaxreg.make_problem(60, 1).data
    groups = np.random.default_rng(0).permutation(np.repeat(list("abcd"), [30, 17, 8, 5]))
    x[groups == "c"], y[groups == "d"] = 2, np.nan
    with pytest.warns(jaxreg.RankWarning, match="1 of 4"):
        fits = jaxreg.fit_groups(x, y, precision=w, groups=groups)
    clusters = np.arange(60) // 2 * 5
    classical = jaxreg.infer(fits)
    report = jaxreg.infer(fits, x, y, precision=w, groups=groups, clusters=clusters)
    for i, label in enumerate("ab"):
        group_mask = groups == label
        model = sm.WLS(y[group_mask], sm.add_constant(x[group_mask]), w[group_mask])
        assert_allclose(classical.p[i], model.fit().pvalues)
        expected = model.fit(
            cov_type="cluster", use_t=True, cov_kwds={"groups": clusters[group_mask]}
        )
        assert_allclose(report.p[i], expected.pvalues)
        assert_allclose(report.fitted[group_mask], expected.fittedvalues)
    assert np.isnan([classical.stderr[2:], report.stderr[2:]]).all()
    assert classical.columns["group"] == list("aabbccdd")
    with pytest.raises(ValueError, match="groups"):
        jaxreg.infer(fits, x, y, precision=w)
