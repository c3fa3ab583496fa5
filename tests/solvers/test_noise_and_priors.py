import dataclasses

import numpy as np
import optax
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import GaussianPrior, KnownNoise, Noise, Ridge, Status
from tests.oracles import frequencies, get_estimates, solve_lstsq, x

X, Y, weights, _ = jaxreg.make_problem(25, 2, targets=2, condition=5, noise=0.5)
Y = Y @ [[1, 0.8], [0, 2]]
THREE_MINIMA = np.array([[1.0, 0], [0, 100], [0, 0], [0, 0]]), np.array([6, 450, 0.1, 0.1])
LBFGS = jaxreg.Optax(optax.lbfgs())


def minimize_with_scipy(prior, noise):
    """Return W, Σ and the objective at SciPy's minimum of a NumPy objective."""

    def build_covariance(t):
        if isinstance(noise, KnownNoise):
            return np.asarray(noise.var) * (np.eye(2) if np.ndim(noise.var) < 2 else 1)
        L = {"full": [[t[0], 0], t[1:]], "diagonal": np.diag(t[:2]), "isotropic": t[0] * np.eye(2)}
        return L[noise.kind] @ np.transpose(L[noise.kind]) + np.eye(2) * (noise.floor or 0)

    def compute_objective(t):
        W, S = t[2:6].reshape(2, 2), build_covariance(t[6:])
        residuals, inverse = Y - t[:2] - X @ W, np.linalg.inv(S)
        row_losses = np.linalg.slogdet(2 * np.pi * S)[1] + np.sum(
            residuals @ inverse * residuals, axis=1
        )
        value = np.average(row_losses, weights=weights)
        if isinstance(prior, Ridge):
            value += np.trace(inverse @ (W.T * prior.lam) @ W)
        if isinstance(prior, GaussianPrior):
            value += np.sum(W.T**2 / prior.tau2) / weights.sum()
        return value / 2

    initial_theta = np.r_[solve_lstsq(X, Y, weights).ravel(), 1, 0.5, 1]
    optimum = scipy.optimize.minimize(
        compute_objective, initial_theta, jac="3-point", options={"gtol": 1e-9}
    )
    return optimum.x[2:6].reshape(2, 2), build_covariance(optimum.x[6:]), optimum.fun


def make_case(prior, noise):
    return pytest.param(prior, noise, id=f"{type(prior).__name__}-{noise}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "noise"),
    [
        make_case(None, Noise("isotropic")),
        make_case(None, Noise("diagonal", floor=0.5)),
        make_case(Ridge([0.1, 0]), Noise("full", floor=0.5)),
        make_case(Ridge(0.1), KnownNoise([1.0, 3])),
        make_case(GaussianPrior([0.1, 2]), Noise("full")),
        make_case(GaussianPrior(0.05), Noise("diagonal")),
        make_case(GaussianPrior(0.05), Noise("isotropic", floor=2.0)),
        make_case(GaussianPrior(0.05), KnownNoise([[1, 0.5], [0.5, 2]])),
    ],
)
def test_each_prior_and_noise_matches_an_independent_minimum(prior, noise):
    coef, covariance, objective = minimize_with_scipy(prior, noise)
    for solver in (None, jaxreg.Newton(), LBFGS):
        fit = jaxreg.fit(X, Y, weights, prior=prior, noise=noise, solver=solver)
        assert_allclose(fit.coef, coef, atol=1e-6)
        assert_allclose(
            fit.noise_var * (1 if noise.kind == "full" else np.eye(2)), covariance, atol=1e-6
        )
        assert fit.objective == pytest.approx(objective, abs=1e-10)
    assert jaxreg.cross_check(fit, X, Y, weights).ok


@pytest.mark.parametrize("solver", [None, jaxreg.GradientDescent()])
def test_gaussian_prior_finds_the_lowest_of_several_minima(solver):
    def fit(X, y, tau2):
        return jaxreg.fit(X, y, intercept=False, prior=GaussianPrior(tau2), solver=solver)

    two_minima_fit = fit(np.c_[np.ones(4), np.zeros(4)], [9.9, 10.1, 9.9, 10.1], 4.0)
    assert_allclose(
        [*two_minima_fit.coef, two_minima_fit.noise_var], [9.9937, 0, 0.0100393], rtol=1e-5
    )
    assert two_minima_fit.status == 0
    assert fit(*THREE_MINIMA, 1.0).noise_var == pytest.approx(6.892977)


def test_gaussian_prior_minimum_is_at_most_that_of_a_dense_scan():
    rng, variances = np.random.default_rng(0), np.geomspace(1e-12, 1e9, 20_000)[:, None]
    for _ in range(100):
        singular_values, target = 10 ** rng.uniform(-2, 3, 2), 10 ** rng.uniform(-3, 3, 4)
        fit = jaxreg.fit(
            np.eye(4, 2) * singular_values, target, intercept=False, prior=GaussianPrior(1.0)
        )
        profile = np.sum(target**2 / (variances + np.r_[singular_values, 0, 0] ** 2), axis=1) / 8
        lowest = np.min(profile + np.log(2 * np.pi * variances[:, 0]) / 2)
        assert lowest - 1e-5 <= fit.objective <= lowest + 1e-12


def test_explicit_init_can_converge_to_a_flagged_local_minimum():
    init = jaxreg.Params(np.zeros(2), 0.0, np.log(5e4))
    fit = jaxreg.fit(
        *THREE_MINIMA, intercept=False, prior=GaussianPrior(1.0), solver=jaxreg.Newton(), init=init
    )
    assert (fit.status, fit.ok) == (Status.LOCAL_MINIMUM, False)
    assert fit.noise_var > 1e4


def test_exact_fit_noise_equals_the_floor():
    fit = jaxreg.fit(x, 1 + 2 * x, frequencies, noise=Noise(floor=0.25))
    assert (fit.noise_var, fit.status) == (0.25, Status.EXACT_FIT)
    assert fit.log_likelihood == pytest.approx(-5 * np.log(2 * np.pi * 0.25))


@pytest.fixture(scope="module")
def heteroscedastic_data():
    X, _, weights, truth = jaxreg.make_problem(200, 2)
    Z = X * [1, 100] + [0, 2000]
    noise = np.exp(X @ [1.5, -0.5] / 2) * np.random.default_rng(1).normal(size=200)
    return X, X @ truth.coef + noise, weights, Z


@pytest.mark.parametrize(
    "solver",
    [
        None,
        pytest.param(LBFGS, marks=pytest.mark.slow),
        pytest.param(jaxreg.GradientDescent(coordinates="standardized"), marks=pytest.mark.slow),
    ],
)
def test_log_linear_noise_matches_an_independent_maximum(heteroscedastic_data, solver):
    X, y, weights, Z = heteroscedastic_data

    def nll(t):
        log_var = t[3] + X @ t[4:]
        row_losses = np.log(2 * np.pi) + log_var + (y - t[0] - X @ t[1:3]) ** 2 / np.exp(log_var)
        return weights @ row_losses / 2

    optimum = scipy.optimize.minimize(nll, np.zeros(6), jac="3-point", options={"gtol": 1e-8})
    fit = jaxreg.fit(X, y, weights, noise=jaxreg.LogLinearNoise(Z), solver=solver)
    assert_allclose(
        [*get_estimates(fit), *fit.params.gamma * [1, 100]], optimum.x[[0, 1, 2, 4, 5]], atol=1e-6
    )
    assert fit.params.log_var == pytest.approx(optimum.x[3] - 20 * optimum.x[5], abs=1e-5)
    assert fit.log_likelihood == pytest.approx(-optimum.fun, rel=1e-11)
    assert jaxreg.cross_check(fit, X, y, weights).ok
    perturbed_params = dataclasses.replace(fit.params, gamma=fit.params.gamma * 1.001)
    assert not jaxreg.cross_check(
        dataclasses.replace(fit, params=perturbed_params), X, y, weights
    ).ok


def test_constant_or_nan_z_is_rejected(heteroscedastic_data):
    X, y, weights, Z = heteroscedastic_data
    with pytest.raises(ValueError, match=r"Z .*constant"):
        jaxreg.fit(X, y, weights, noise=jaxreg.LogLinearNoise(Z * [1, 0] + 0.1))
    with pytest.raises(ValueError, match=r"Z .*nan.*row 0.*column 1"):
        jaxreg.fit(X, y, weights, noise=jaxreg.LogLinearNoise(Z * [1, np.nan]))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_offset_in_z_changes_only_the_variance_at_zero(dtype):
    rng = np.random.default_rng(0)
    X, Z = rng.normal(size=(400, 3)).astype(dtype), rng.integers(-16, 16, (400, 2)) / 8
    y = (X.sum(1) + np.exp(Z @ [1.5, -1.0]) * rng.normal(size=400)).astype(dtype)
    centered_noise, noise = jaxreg.LogLinearNoise(Z), jaxreg.LogLinearNoise(Z + 2000)
    expected = jaxreg.fit(X.astype(float), y.astype(float), noise=centered_noise)
    actual, rtol = jaxreg.fit(X, y, noise=noise), 1e-10 if dtype == np.float64 else 1e-5
    assert_allclose(actual.params.gamma, expected.params.gamma, rtol=rtol)
    assert_allclose(actual.log_likelihood, expected.log_likelihood, rtol=rtol)
    expected_log_var = expected.params.log_var - 2000 * expected.params.gamma.sum()
    assert_allclose(actual.params.log_var, expected_log_var, rtol=10 * rtol)
    if dtype == np.float64:
        assert_allclose(jaxreg.nll(actual.params, X, y, noise=noise), -expected.log_likelihood)
        assert jaxreg.cross_check(actual, X, y).ok
        actual_interval = jaxreg.infer(actual).prediction_interval(X[:3], Z=Z[:3] + 2000)
        expected_interval = jaxreg.infer(expected).prediction_interval(X[:3], Z=Z[:3])
        assert_allclose(actual_interval.upper, expected_interval.upper)
