"""A prior and solvers that are defined outside the package."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import optimize

import jaxreg


class LogCoshPrior(jaxreg.Prior):
    strength: float

    def compute_penalty(self, coef, noise_scale, total_weight):
        return self.strength * jnp.sum(jnp.log(jnp.cosh(coef)))


class HeavyBall(jaxreg.Solver):
    learning_rate: float = 0.1

    def init_state(self, objective, params):
        return jax.tree.map(jnp.zeros_like, params)

    def update_params(self, objective, params, velocity):
        gradient = jax.grad(objective)(params)
        velocity = jax.tree.map(lambda v, g: v / 2 - self.learning_rate * g, velocity, gradient)
        return jax.tree.map(jnp.add, params, velocity), velocity


class FisherScoring(jaxreg.Solver):
    def update_params(self, objective, params, state):
        flat, unravel = ravel_pytree(params)
        gradient = ravel_pytree(jax.grad(objective)(params))[0]
        step = jnp.linalg.solve(objective.compute_fisher_information(params), gradient)
        return unravel(flat - step), state


class LogCoshRidge(jaxreg.Ridge):
    def compute_penalty(self, coef, noise_scale, total_weight):
        return self.lam * jnp.sum(jnp.log(jnp.cosh(coef)))


random = np.random.default_rng(0)
X, weights = random.normal(size=(40, 3)) * [1, 2, 0.5] + 1, random.uniform(0.5, 2, 40)
y = X @ [1.0, -0.5, 0.3] + 2 + random.normal(size=40)

pytestmark = pytest.mark.usefixtures("x64")


def solve_with_scipy(y, strength):
    """Return the coefficients at the root of the gradient, with the noise profiled out."""

    def compute_gradient(estimates):
        residuals = y - estimates[0] - X @ estimates[1:]
        noise_var = np.average(residuals**2, weights=weights)
        scores = np.c_[np.ones(len(y)), X].T @ (weights * residuals) / noise_var
        return scores - strength * np.r_[0, np.tanh(estimates[1:])]

    return optimize.root(compute_gradient, [2, 1, -0.5, 0.3], tol=1e-13).x[1:]


def fit_coef(y, strength):
    return jaxreg.fit(X, y, weights, prior=LogCoshPrior(strength), solver=HeavyBall()).coef


@pytest.mark.parametrize("solver", [None, HeavyBall()], ids=["default", "heavy ball"])
def test_fit_reaches_the_optimum(solver):
    fit = jaxreg.fit(X, y, weights, prior=LogCoshPrior(8.0), solver=solver)
    assert_allclose(fit.coef, solve_with_scipy(y, 8.0), rtol=1e-9)


def test_vmap_maps_the_prior():
    strengths = np.array([0.5, 8.0, 20.0])
    actual = jax.jit(jax.vmap(fit_coef, (None, 0)))(y, strengths)
    assert_allclose(actual, [solve_with_scipy(y, strength) for strength in strengths], rtol=1e-9)


def test_grad_matches_finite_differences_of_the_optimum():
    actual = jax.grad(lambda y, strength: fit_coef(y, strength)[0], (0, 1))(y, 8.0)
    step, direction = 1e-4, np.eye(40)[5]
    expected = [
        (solve_with_scipy(y + dy, 8 + ds) - solve_with_scipy(y - dy, 8 - ds))[0] / (2 * step)
        for dy, ds in [(step * direction, 0), (0, step)]
    ]
    assert_allclose([actual[0][5], actual[1]], expected, rtol=1e-6)


def test_compare_runs_the_solver_beside_a_built_in_one():
    solvers = {"heavy ball": HeavyBall(), "newton": jaxreg.Newton()}
    comparison = jaxreg.compare(X, y, weights, prior=LogCoshPrior(8.0), solvers=solvers)
    for name in solvers:
        assert_allclose(comparison.fits[name].coef, solve_with_scipy(y, 8.0), rtol=1e-5)


def test_solver_runs_in_a_batch_and_in_a_sweep():
    Y, expected = np.stack([y, 2 * y]), solve_with_scipy(y, 0.0)
    fits = jaxreg.fit_batch(X, Y, weights, in_axes=(None, 0, None), solver=HeavyBall())
    assert_allclose(fits.coef, [expected, 2 * expected], rtol=1e-9)
    sweep = jaxreg.trace(X, y, weights, solver=HeavyBall(np.array([0.05, 0.1])), steps=1000)
    assert_allclose(sweep.params.coef[:, -1], [expected, expected], rtol=1e-9)
    assert sweep.arrival[1] < sweep.arrival[0]


def test_fisher_scoring_finds_the_coefficients_in_one_step_and_the_noise_after():
    fit = jaxreg.fit(X, y, weights, solver=FisherScoring())
    assert_allclose(fit.coef, solve_with_scipy(y, 0.0), rtol=1e-9)
    assert fit.steps < 12


def test_subclass_of_ridge_can_replace_the_penalty():
    fit = jaxreg.fit(X, y, weights, prior=LogCoshRidge(8.0))
    assert_allclose(fit.coef, solve_with_scipy(y, 8.0), rtol=1e-9)
