"""A traced wide ridge, on the kernel path and on its fallback, against the dense formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg

pytestmark = pytest.mark.slow


def compute_dense_outputs(X, y, weights, lam):
    """Return the coefficients, intercept, noise variance and log-likelihood, in one vector."""
    count = weights.sum()
    x_mean, y_mean = weights @ X / count, weights @ y / count
    centered = X - x_mean
    kernel = (centered @ centered.T + 1) * weights + count * lam * jnp.eye(len(y))
    multipliers = jnp.linalg.solve(kernel, y - y_mean)
    coef, residuals = centered.T @ (weights * multipliers), count * lam * multipliers
    squares = weights @ residuals**2
    noise_var = squares / count + lam * coef @ coef
    log_likelihood = -(count * jnp.log(2 * jnp.pi * noise_var) + squares / noise_var) / 2
    return jnp.hstack([coef, y_mean - x_mean @ coef, noise_var, log_likelihood])


def compute_outputs(X, y, weights, lam):
    fit = jaxreg.fit(X, y, weights, prior=jaxreg.Ridge(lam))
    return jnp.hstack([fit.coef, fit.intercept, fit.noise_var, fit.log_likelihood])


def differentiate(function):
    """Return a function that gives the outputs, and the gradient of a weighted sum of them."""

    def compute_loss(*inputs):
        outputs = function(*inputs)
        return outputs @ jnp.cos(jnp.arange(len(outputs))), outputs

    return jax.jit(jax.grad(compute_loss, range(4), has_aux=True))


@pytest.mark.usefixtures("x64")
def test_values_and_gradients_match_the_dense_formulas_on_both_paths():
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(6, 130)) + 3, rng.normal(size=6), np.r_[0, 1, 2, 3, 1, 0.5]
    ill_conditioned_X = X * np.r_[1e3, np.ones(129)]
    actual, expected = map(differentiate, (compute_outputs, compute_dense_outputs))
    for design, lam in [(X, 1.0), (X, 1e-4), (ill_conditioned_X, 1.0)]:
        results = (jax.tree.leaves(f(design, y, weights, lam)) for f in (actual, expected))
        for actual_leaf, expected_leaf in zip(*results, strict=True):
            assert_allclose(actual_leaf, expected_leaf, atol=1e-7 * np.abs(expected_leaf).max())
