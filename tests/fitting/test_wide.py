import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

import jaxreg
from jaxreg import Status

X, y, weights, _ = jaxreg.make_problem(8, 150)
CENTRED = (X - np.average(X, 0, weights)) * np.sqrt(weights)[:, None]
TARGET = (y - np.average(y, 0, weights)) * np.sqrt(weights)


@pytest.mark.parametrize("rows", [range(8), [0, 1, 2, 3, 3, 3, 6, 7]], ids=["distinct", "repeated"])
def test_wide_ridge_matches_scikit_learn(rows):
    features = X[rows] + 1e3
    fit = jaxreg.fit(features, y, weights, prior=jaxreg.Ridge(0.5))
    peer = Ridge(0.5 * weights.sum(), solver="svd").fit(features, y, weights)
    assert_allclose(fit.coef, peer.coef_, atol=1e-11)
    assert_allclose(fit.predict(features), peer.predict(features), atol=1e-9)
    assert (fit.status, fit.rank) == (0, 151)


def test_wide_least_squares_returns_the_minimum_norm_solution():
    with pytest.warns(jaxreg.RankWarning, match=r"rank\D+8\D+151"):
        fit = jaxreg.fit(X, y, weights, prior=jaxreg.Ridge(0.0))
    assert_allclose(fit.coef, np.linalg.lstsq(CENTRED, TARGET, rcond=1e-10)[0], atol=1e-12)
    assert fit.status == Status.RANK_DEFICIENT | Status.EXACT_FIT


@pytest.mark.slow
@pytest.mark.parametrize("unpenalized_count", [0, 2])
def test_wide_ridge_supports_per_feature_penalties(unpenalized_count):
    lam = np.r_[np.zeros(unpenalized_count), np.geomspace(0.1, 10, 150 - unpenalized_count)]
    expected = np.linalg.solve(
        CENTRED.T @ CENTRED + weights.sum() * np.diag(lam), CENTRED.T @ TARGET
    )
    fit = jaxreg.fit(X, y, weights, prior=jaxreg.Ridge(lam))
    assert_allclose(fit.coef, expected, atol=1e-11)
    assert fit.status == 0


@pytest.mark.slow
def test_wide_gaussian_prior_needs_a_floor():
    prior = jaxreg.GaussianPrior(np.geomspace(0.1, 10, 150))
    with pytest.raises(ValueError, match=r"floor.*Ridge"):
        jaxreg.fit(X, y, weights, prior=prior)
    fit = jaxreg.fit(X, y, weights, prior=prior, noise=jaxreg.Noise(floor=0.01))
    normal = CENTRED.T @ CENTRED + np.diag(fit.noise_var / prior.tau2)
    assert_allclose(fit.coef, np.linalg.solve(normal, CENTRED.T @ TARGET), atol=1e-8)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("lam", [0.0, 0.5])
def test_wide_predictions_have_the_derivative_of_the_kernel_form(lam):
    def solve_dual(X):
        differences, target = X[1:] - X[0], y[1:] - y[0]
        noise = lam * weights.sum() * (np.diag(1 / weights[1:]) + 1 / weights[0])
        return (
            differences.T @ jax.numpy.linalg.solve(differences @ differences.T + noise, target)
        )[3]

    actual = jax.grad(lambda X: jaxreg.fit(X, y, weights, prior=jaxreg.Ridge(lam)).coef[3])(X)
    assert_allclose(actual, jax.jit(jax.grad(solve_dual))(X), atol=1e-12)


@pytest.mark.parametrize(
    ("shape", "targets", "options", "remedy"),
    [
        ((20_000, 20_000), 1, {}, "features"),
        ((9, 2), 5000, {}, "noise=.diagonal"),
        ((9000, 5000), 1, {"solver": jaxreg.Newton()}, "ClosedForm"),
    ],
)
def test_oversized_problem_is_rejected_with_a_remedy(shape, targets, options, remedy):
    with pytest.raises(ValueError, match=remedy):
        jaxreg.fit(
            np.broadcast_to(1.0, shape), np.broadcast_to(1.0, (shape[0], targets)), **options
        )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on data size")
def test_wide_fits_and_size_errors_stay_under_a_memory_limit():
    script = """
import os, resource
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # thread stacks count as data
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
import numpy as np, jaxreg
print(jaxreg.fit(*jaxreg.make_problem(50, 100_000).data, prior=jaxreg.Ridge(1.0)).rank)
try:
    jaxreg.fit(np.ones((300, 299)), np.ones((300, 200)), solver=jaxreg.Newton())
except ValueError as error:
    print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert re.match(r"100001\n.*Newton.*4,?096", output)
