"""Each solver must converge on each of 1,000 seeded, well-posed problems."""

import operator

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxreg

SOLVERS = {
    "Newton": jaxreg.Newton(),
    "gradient descent": jaxreg.GradientDescent(),
    "natural gradient": jaxreg.NaturalGradient(),
    "L-BFGS": jaxreg.Optax(optax.lbfgs()),
}
PROBLEM_COUNT, ROW_COUNT, FEATURE_COUNT = 200, 300, 3
MODELS = [
    ("none", "log-linear", np.float32),
    ("ridge", "log-linear", np.float64),
    ("none", "full with a floor", np.float64),
    ("gaussian", "diagonal", np.float64),
    ("gaussian", "known", np.float32),
]


def make_problems(prior_name, noise_name, dtype, seed):
    """Return problems that vary in units, offsets, correlation, signal and prior strength."""
    rng = np.random.default_rng(seed)
    k, n, p, m = PROBLEM_COUNT, ROW_COUNT, FEATURE_COUNT, 1 if noise_name == "log-linear" else 2

    def draw_scales(low, high, *shape):
        return 10 ** rng.uniform(low, high, (k, *shape))

    features = rng.normal(size=(k, n, p)) @ (np.eye(p) + draw_scales(-1, 1, 1, 1))
    x_units, y_units, noise_scale = draw_scales(-2, 2, 1, p), draw_scales(-3, 3), draw_scales(-2, 1)
    errors = rng.normal(size=(k, n, m)) @ (np.eye(m) + rng.uniform(0, 2, (k, 1, 1)))
    noise_var = (noise_scale * y_units) ** 2
    if noise_name == "log-linear":
        Z = rng.normal(size=(k, n, 2))
        errors *= np.exp(Z @ rng.uniform(-1.5, 1.5, (k, 2, 1)))
        Z = Z * draw_scales(-1, 1, 1, 2) + rng.choice([0, 10, 2000], (k, 1, 2))
        noise = jaxreg.LogLinearNoise(Z.astype(dtype))
    elif noise_name == "known":
        noise = jaxreg.KnownNoise(noise_var)
    elif noise_name.endswith("floor"):
        noise = jaxreg.Noise(noise_name.split()[0], floor=noise_var * draw_scales(-1, 2))
    else:
        noise = jaxreg.Noise(noise_name)
    Y = features @ rng.normal(size=(k, p, m)) + 3 + errors * noise_scale[:, None, None]
    X, Y = (features + rng.normal(0, 10, (k, 1, p))) * x_units, Y * y_units[:, None, None]
    prior = {
        "none": None,
        "ridge": jaxreg.Ridge(draw_scales(-4, 1)),
        "gaussian": jaxreg.GaussianPrior(y_units**2 * draw_scales(-2, 2)),
    }[prior_name]
    problems = X.astype(dtype), Y.astype(dtype), rng.uniform(0.2, 3, (k, n)), prior, noise
    return [jax.tree.map(operator.itemgetter(index), problems) for index in range(k)]


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "model"), list(enumerate(MODELS)), ids=str)
def test_every_solver_converges_to_the_same_optimum(seed, model):
    rtol = 1e-9 if model[2] == np.float64 else 3e-5
    for X, Y, weights, prior, noise in make_problems(*model, seed):
        expected = jaxreg.fit(X, Y, weights, prior=prior, noise=noise)
        for name, solver in SOLVERS.items():
            actual = jaxreg.fit(X, Y, weights, prior=prior, noise=noise, solver=solver)
            differences = (X - X.mean(0)) @ (actual.coef - expected.coef)
            assert actual.ok, name
            assert (differences.std(0) < rtol * Y.std(0)).all(), name
            assert_allclose(actual.objective, expected.objective, rtol, rtol, err_msg=name)
