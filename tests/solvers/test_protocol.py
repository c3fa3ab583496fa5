"""What a solver receives: the documented coordinates, the true objective and its Fisher matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import jaxreg

pytestmark = pytest.mark.usefixtures("x64")

rng = np.random.default_rng(0)
X, weights = rng.normal(size=(60, 4)) @ rng.normal(size=(4, 4)) + 5, rng.uniform(0.5, 2, 60)
y = X @ [1.0, -2, 0.5, 0] + 3 + rng.normal(size=60)
START = jaxreg.Params(np.array([0.1, -0.2, 0.3, 0.4]), np.array(2.0), np.array(3.0))
SHARES = weights / weights.sum()


class Recorder(jaxreg.Solver):
    """Appends the parameters and the value that it receives to `calls`."""

    def update_params(self, objective, params, state):
        jax.debug.callback(lambda *call: calls.append(call), params, objective(params))
        return params, state


calls = []


@pytest.mark.parametrize("known_var", [None, 2.5])
@pytest.mark.parametrize("coordinates", ["standardized", "whitened"])
def test_solver_receives_the_documented_variables_and_the_true_objective(coordinates, known_var):
    noise = known_var and jaxreg.KnownNoise(known_var)
    solver = Recorder(coordinates=coordinates)
    jaxreg.trace(X, y, weights, solver=solver, init=START, steps=1, noise=noise)
    params, value = calls[-1]
    covariance = np.cov(X.T, aweights=weights, bias=True)
    unit = np.sqrt(known_var or np.cov(y, aweights=weights, bias=True))
    assert jax.tree.map(np.shape, params) == jax.tree.map(np.shape, START)
    if coordinates == "standardized":
        assert_allclose(params.coef, np.sqrt(np.diag(covariance)) * START.coef / unit)
    else:
        assert_allclose(params.coef @ params.coef, START.coef @ covariance @ START.coef / unit**2)
    assert_allclose(params.intercept, SHARES @ (START.intercept + X @ START.coef - y) / unit)
    noise_var = known_var or np.exp(START.log_var)
    assert_allclose(np.exp(params.log_var), noise_var / unit**2)
    log_densities = scipy.stats.norm.logpdf(y, START.intercept + X @ START.coef, noise_var**0.5)
    assert_allclose(value, -SHARES @ log_densities)


@pytest.mark.parametrize("model", ["ridge", "gaussian prior", "log-linear noise"])
def test_natural_gradient_step_divides_by_the_textbook_fisher_information(model):
    Z, gamma = rng.normal(size=(60, 2)), np.array([0.3, -0.2])
    design, noise_design, start = np.c_[X, np.ones(60)], np.ones((60, 1)), START
    options = {
        "ridge": {"prior": jaxreg.Ridge(0.01)},
        "gaussian prior": {"prior": jaxreg.GaussianPrior(0.5)},
        "log-linear noise": {"noise": jaxreg.LogLinearNoise(Z)},
    }[model]
    if "noise" in options:
        noise_design = np.c_[noise_design, Z]
        start = jaxreg.Params(START.coef, START.intercept, START.log_var, gamma)
    flat, unravel = ravel_pytree(start)

    def compute_penalty(flat):
        ridge = 0.01 * jnp.sum(flat[:4] ** 2) / 2 / jnp.exp(flat[5])
        return {"ridge": ridge, "gaussian prior": jnp.sum(flat[:4] ** 2) / weights.sum()}.get(
            model, 0.0
        )

    def compute_objective(flat):
        log_vars = noise_design @ flat[5:]
        losses = log_vars + (y - design @ flat[:5]) ** 2 / jnp.exp(log_vars)
        return SHARES @ losses / 2 + compute_penalty(flat)

    fisher = scipy.linalg.block_diag(
        (design.T * SHARES / np.exp(noise_design @ flat[5:])) @ design,
        (noise_design.T * SHARES) @ noise_design / 2,
    )
    curvature = fisher + jax.jit(jax.hessian(compute_penalty))(flat)
    expected = flat - 0.1 * np.linalg.solve(curvature, jax.jit(jax.grad(compute_objective))(flat))
    solver = jaxreg.NaturalGradient(0.1, coordinates="raw")
    run = jaxreg.trace(X, y, weights, solver=solver, init=unravel(flat), steps=1, **options)
    actual = np.hstack([leaf[1] for leaf in jax.tree.leaves(run.params)])
    assert_allclose(actual, expected, rtol=1e-9)


def test_integer_state_that_becomes_a_float_is_rejected():
    class Accumulator(jaxreg.Solver):
        def init_state(self, objective, params):
            return 0

        def update_params(self, objective, params, total):
            return params, total + objective(params)

    with pytest.raises(TypeError, match="state starts as int"):
        jaxreg.trace(X, y, weights, solver=Accumulator(), init=START)


@pytest.mark.parametrize("coordinates", ["standardized", "whitened"])
def test_ridge_penalty_enters_the_documented_coordinates(coordinates):
    solver = Recorder(coordinates=coordinates)
    jaxreg.trace(X, y, weights, solver=solver, init=START, steps=1, prior=jaxreg.Ridge(2.0))
    gram = np.cov(X.T, aweights=weights, bias=True) + 2 * np.eye(4)
    gram = gram if coordinates == "whitened" else np.diag(np.diag(gram))
    expected = START.coef @ gram @ START.coef / np.cov(y, aweights=weights, bias=True)
    assert_allclose(np.sum(calls[-1][0].coef ** 2), expected)
