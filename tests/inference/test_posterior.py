"""Posteriors, against dense Gaussian algebra over all the targets at once."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxreg

X, y, precision = jaxreg.make_problem(23, 3, noise=2.0).data
X = X + 3
DESIGN = np.column_stack([np.ones(23), X])
Y = np.column_stack([y, X[:, 0] ** 2 + y / 3])
TAU2 = np.array([0.2, 1, 5])
DIFFUSE_VARIANCE = 1e7  # approximates the intercept's flat prior


@pytest.mark.parametrize(
    ("prior", "target"), [(jaxreg.Ridge(0.3), y), (jaxreg.GaussianPrior(TAU2), Y)]
)
def test_posterior_matches_dense_gaussian_at_the_fitted_noise(prior, target):
    fit = jaxreg.fit(X, target, precision=precision, prior=prior)
    report, noise = jaxreg.infer(fit), np.atleast_2d(fit.noise_var)
    m, is_ridge = len(noise), isinstance(prior, jaxreg.Ridge)
    variances = np.full(3, fit.noise_var / (0.3 * precision.sum())) if is_ridge else TAU2
    information = np.kron(np.linalg.inv(noise), DESIGN.T * precision @ DESIGN)
    covariance = np.linalg.inv(information + np.diag(np.tile([0, *1 / variances], m)))
    blocks = np.einsum("iaib->iab", covariance.reshape(m, 4, m, 4))

    assert_allclose(report.covariance, blocks.squeeze(), rtol=1e-8)
    assert_allclose(report.effective_df, np.trace(covariance @ information) / m)
    assert_allclose(report.upper - report.estimate, stats.norm.ppf(0.975) * report.stderr)
    predictive = np.einsum("na,iab,nb->ni", DESIGN, blocks, DESIGN) + np.diag(noise) / 2
    assert_allclose(report.prediction_interval(X, precision=2).stderr ** 2, predictive.squeeze())
    target_variance = np.average((target - np.average(target, 0, precision)) ** 2, 0, precision)
    assert_allclose(
        report.r_squared,
        1 - np.average((target - fit.predict(X)) ** 2, 0, precision) / target_variance,
    )

    marginal = np.kron(np.eye(m), DESIGN * [DIFFUSE_VARIANCE, *variances] @ DESIGN.T)
    marginal += np.kron(noise, np.diag(1 / precision))
    gaussian = stats.multivariate_normal(
        cov=stats.Covariance.from_cholesky(np.linalg.cholesky(marginal))
    )
    evidence = gaussian.logpdf(target.T.ravel()) + m / 2 * np.log(2 * np.pi * DIFFUSE_VARIANCE)
    assert_allclose(report.log_evidence, evidence, rtol=1e-6)


def test_posterior_is_labelled_and_has_no_hypothesis_tests():
    fit = jaxreg.fit(X, y, precision=precision, prior=jaxreg.Ridge(0.3))
    report = jaxreg.infer(fit, X, y, precision=precision)
    assert (report.t, report.p, report.f_p, report.aic) == (None,) * 4
    assert list(report.columns) == ["term", "mean", "sd", "lower", "upper"]
    assert "credible" in str(report)
    assert_allclose(report.leverage.sum(), report.effective_df)
    with pytest.raises(ValueError, match="prior"):
        jaxreg.infer(fit, X, y, precision=precision, cov="HC0")
