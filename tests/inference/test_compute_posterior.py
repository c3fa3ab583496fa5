"""`compute_posterior` against dense Gaussian algebra, and its derivatives and those of `infer`."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import GaussianPrior, InverseWishart, KnownNoise, Noise, Ridge, compute_posterior
from tests.dense_bayes import (
    COVARIANCE,
    MEAN,
    SCALE,
    SMOOTHNESS,
    X,
    Y,
    assert_derivative_matches,
    precision,
    solve_dense,
    weights,
)

WIDE = np.random.default_rng(0).normal(size=(len(X), 130))
FULL_PRIOR = Noise(prior=InverseWishart(5.0, SCALE))
MODELS = {
    "singular matrix": (X, Ridge(SMOOTHNESS, mean=MEAN), FULL_PRIOR),
    "covariance": (X, GaussianPrior(COVARIANCE, mean=MEAN), FULL_PRIOR),
    "per target": (X, Ridge(np.array([0.3, 4]), mean=MEAN, per_target=True), Noise("diagonal")),
    "wide ridge": (WIDE, Ridge(alpha=3.0, mean=np.linspace(0, 1, 130)), Noise()),
    "wide gaussian": (WIDE, GaussianPrior(np.linspace(1, 2, 130), mean=1), FULL_PRIOR),
}


def parametrize_models(*names):
    return pytest.mark.parametrize(
        ("X", "prior", "noise"),
        [
            pytest.param(
                *MODELS[name], id=name, marks=[pytest.mark.slow] * (name == "wide gaussian")
            )
            for name in names
        ],
    )


def get_blocks(expected):
    return np.einsum("iaib->iab", expected.covariance)


@parametrize_models(*MODELS)
def test_posterior_matches_dense_formulas(X, prior, noise):
    options = {"prior": prior, "noise": noise, "precision": precision}
    posterior = compute_posterior(jaxreg.fit(X, Y, weights, **options))
    posterior, expected = (
        pickle.loads(pickle.dumps(posterior)),
        solve_dense(X, Y, weights, **options),
    )
    assert_allclose(posterior.mean, expected.terms, atol=1e-9)
    assert_allclose(posterior.covariance, get_blocks(expected), atol=1e-9)
    assert_allclose(posterior.log_evidence, expected.log_evidence)
    design = np.insert(X[:5] + 0.1, 0, 1, axis=1)
    mean, variance = posterior.predict(design[:, 1:], noise=True)
    assert_allclose(mean, design @ expected.terms)
    expected_variance = np.einsum("na,iab,nb->ni", design, get_blocks(expected), design)
    assert_allclose(variance - expected.target_variances, expected_variance)


@parametrize_models("singular matrix", "covariance", "wide ridge")
def test_samples_have_the_joint_covariance(X, prior, noise, x64):
    options = {"prior": prior, "noise": noise, "precision": precision}
    posterior = compute_posterior(jaxreg.fit(X, Y, weights, **options))
    expected = solve_dense(X, Y, weights, **options)
    draws = posterior.sample_params(jax.random.key(0), (2, 5000))
    assert draws.coef.shape == (2, 5000, X.shape[1], 2)
    assert draws.log_var.shape == (2, 5000, 2, 2)
    # The fitted values at training rows have the least variance, and so show any error.
    design = np.insert(np.vstack([X[:3], X[:3] + 1]), 0, 1, axis=1)
    values = (design[:, 1:] @ np.asarray(draws.coef) + draws.intercept[..., None, :]).reshape(
        -1, 12
    )
    covariance = np.einsum("na,iajb,kb->nikj", design, expected.covariance, design).reshape(12, 12)
    deviations = np.sqrt(np.diag(covariance))
    standardized = (values - (design @ expected.terms).ravel()) / deviations
    actual = standardized.T @ standardized / len(values)
    assert_allclose(actual, covariance / np.outer(deviations, deviations), atol=0.06)


@pytest.mark.slow
@parametrize_models("singular matrix", "wide ridge")
def test_infer_reports_the_posterior(X, prior, noise):
    options = {"prior": prior, "noise": noise, "precision": precision}
    fit, expected = jaxreg.fit(X, Y, weights, **options), solve_dense(X, Y, weights, **options)
    report = jaxreg.infer(fit, X, Y, weights, precision=precision)
    assert_allclose(report.stderr.T**2, np.linalg.diagonal(get_blocks(expected)))
    assert_allclose(report.log_evidence, expected.log_evidence)
    assert_allclose([report.effective_df, report.leverage @ weights], expected.effective_df)
    errors, deviations = Y - fit.predict(X), Y - np.average(Y, 0, weights * precision)
    squares = weights * precision @ errors**2, weights * precision @ deviations**2
    assert_allclose(report.r_squared, 1 - squares[0] / squares[1])
    assert "Gaussian posterior under Ridge" in str(report)


def summarize_posterior(fit, rows):
    posterior = compute_posterior(fit)
    variance = posterior.predict(rows, noise=True).variance
    return posterior.log_evidence + 10 * variance.sum() + (posterior.covariance[..., :3] ** 2).sum()


@pytest.mark.slow
@parametrize_models("covariance", "per target", "wide ridge")
def test_derivatives_match_finite_differences(X, prior, noise, x64):
    def compute_loss(X, Y, weights, prior, noise):
        fit = jaxreg.fit(X, Y, weights, prior=prior, noise=noise)
        draws = compute_posterior(fit).sample_params(jax.random.key(0), 2)
        loss = summarize_posterior(fit, X[:3]) + (draws.coef[:, :3] ** 2).sum()
        return loss + fit.objective + draws.intercept.sum()

    assert_derivative_matches(compute_loss, X, Y, weights, prior, noise)


@pytest.mark.slow
@pytest.mark.parametrize("X", [X, WIDE], ids=["tall", "wide"])
def test_posterior_without_rows_is_the_prior_and_has_its_derivative(X, x64):
    p, y = X.shape[1], Y[:, 0]
    options = {"prior": GaussianPrior(2.0, mean=0.5), "noise": KnownNoise(3.0), "intercept": False}

    def compute_variance(weights):
        posterior = compute_posterior(jaxreg.fit(X, y, weights, **options))
        return posterior.covariance[0, 0] + posterior.log_evidence, posterior.covariance

    (value, covariance), gradient = jax.jit(jax.value_and_grad(compute_variance, has_aux=True))(
        0 * weights
    )
    assert_allclose(covariance, 2 * np.eye(p), atol=1e-14)
    assert_allclose(value, 2)
    squares = (y - 0.5 * X.sum(1)) ** 2 + 2 * (X**2).sum(1)
    expected_log_density = -(np.log(2 * np.pi * 3) + squares / 3) / 2
    assert_allclose(gradient, expected_log_density - 4 * X[:, 0] ** 2 / 3)


@pytest.mark.slow
def test_posterior_of_statistics_is_differentiable(x64):
    def compute_loss(X, weights, prior):
        stats = jaxreg.sufficient_stats(X, Y[:, 0], weights)
        return summarize_posterior(jaxreg.fit_stats(stats, prior=prior), X[:3])

    assert_derivative_matches(compute_loss, X, weights, Ridge(alpha=2.0, mean=MEAN[:, 0]))


@pytest.mark.slow
@pytest.mark.parametrize("X", [X, WIDE], ids=["tall", "wide"])
def test_batch_matches_single_fits_and_isolates_a_failure(X):
    prior, y = Ridge(0.3), Y[:, :1]
    batch_weights = np.stack([weights, 0 * weights, precision])
    fits = jaxreg.fit_batch(X, y[:, 0], batch_weights, prior=prior, in_axes={"weights": 0})
    posterior = compute_posterior(fits)
    variance = posterior.predict(X[:2]).variance
    assert posterior.sample_params(jax.random.key(0), 7).coef.shape == (7, 3, X.shape[1])
    assert np.isnan([posterior.log_evidence[1], *variance[1], posterior.covariance[1, 0, 0]]).all()
    expected = solve_dense(X, y, precision, prior=prior)
    covariance, design = get_blocks(expected)[0], np.insert(X[:2], 0, 1, axis=1)
    assert_allclose(posterior.covariance[2], covariance, atol=1e-9)
    assert_allclose(posterior.log_evidence[2], expected.log_evidence)
    assert_allclose(variance[2], np.diag(design @ covariance @ design.T))


@pytest.mark.slow
def test_posterior_serves_as_the_next_prior():
    y, options = Y[:, 0], {"noise": KnownNoise(2.0), "intercept": False}
    prior, evidence = GaussianPrior(COVARIANCE, mean=MEAN[:, 0]), 0
    expected = solve_dense(X, y[:, None], weights, prior=prior, **options)
    for rows in (slice(3), slice(3, None)):
        fit = jaxreg.fit(X[rows], y[rows], weights[rows], prior=prior, **options)
        posterior = compute_posterior(fit)
        prior = GaussianPrior(posterior.covariance, mean=posterior.mean)
        evidence += posterior.log_evidence
    assert_allclose(prior.mean, expected.coef[:, 0])
    assert_allclose(prior.tau2, get_blocks(expected)[0])
    assert_allclose(evidence, expected.log_evidence)


@pytest.mark.slow
@pytest.mark.parametrize("cov", ["classical", "HC3"])
def test_standard_errors_match_finite_differences(cov, x64):
    def compute_loss(X, y, weights):
        rows = () if cov == "classical" else (X, y, weights)
        report = jaxreg.infer(jaxreg.fit(X, y, weights), *rows, cov=cov, weights_are="counts")
        loss = report.stderr @ np.arange(1, 6) + report.r_squared
        return loss + report.upper[0] + report.p[0] + report.f if cov == "classical" else loss

    assert_derivative_matches(compute_loss, X, Y[:, 0], weights * (np.arange(len(X)) > 0))


@pytest.mark.slow
def test_laplace_approximation_matches_finite_differences(x64):
    def compute_loss(X, weights, Z):
        fit = jaxreg.fit(X, Y[:, 0], weights, noise=jaxreg.LogLinearNoise(Z))
        report = jaxreg.infer(fit, weights_are="counts")
        draw = compute_posterior(fit).sample_params(jax.random.key(0))
        return report.stderr.sum() + report.noise_stderr.sum() + draw.coef.sum()

    assert_derivative_matches(compute_loss, X[:, :2], weights, precision, rtol=1e-4)


def test_wide_fit_keeps_its_own_copy_of_the_rows():
    features, prior, noise = MODELS["wide ridge"]
    copy = features.copy()
    fit = jaxreg.fit(copy, Y, weights, precision=precision, prior=prior, noise=noise)
    copy[:] = 0
    expected = solve_dense(features, Y, weights, precision, prior, noise)
    assert_allclose(compute_posterior(fit).log_evidence, expected.log_evidence)


def test_only_a_fit_has_a_posterior():
    with pytest.raises(jaxreg.InputError, match="takes the result of"):
        compute_posterior(MEAN)


@pytest.mark.parametrize("shape", [-1, 2.5, (2, -1)])
def test_invalid_sample_shape_is_rejected(shape):
    posterior = compute_posterior(jaxreg.fit(X, Y, weights))
    with pytest.raises(jaxreg.InputError, match="shape must be a non-negative integer"):
        posterior.sample_params(jax.random.key(0), shape)
