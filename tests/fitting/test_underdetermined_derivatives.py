"""Derivatives with fewer rows of positive weight than features, against the dual solution."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.entry_points import ENTRY_POINTS

pytestmark = pytest.mark.slow


def make_data(row_count, feature_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, feature_count))
    return X, X.sum(axis=1) + rng.normal(size=row_count)


def solve_dual(X, y, lam=0.0, intercept=False):
    """Return the ridge coefficients, or the minimum-norm solution if `lam` is 0."""
    regularizer = len(y) * lam * jnp.eye(len(y))
    if intercept:
        X, y = X - X.mean(axis=0), y - y.mean()
        regularizer += 1  # removes the null vector of ones, to which centered y is orthogonal
    return X.T @ jnp.linalg.solve(X @ X.T + regularizer, y)


def fit_with_padding(X, y, **options):
    """Append rows of zero weight, so that X has more rows than features."""
    padding_count = X.shape[1]
    weights = np.r_[np.ones(len(y)), np.zeros(padding_count)]
    padded_X = jnp.pad(X, ((0, padding_count), (0, 0)))
    return jaxreg.fit(padded_X, jnp.pad(y, (0, padding_count)), weights, **options)


def fit_beside_a_larger_group(X, y, **options):
    other_X, other_y = make_data(12, X.shape[1], seed=2)
    groups = np.repeat([0, 1], [len(y), len(other_y)])
    data = jnp.concatenate([X, other_X]), jnp.concatenate([y, other_y])
    return jaxreg.fit_groups(*data, groups=groups, **options)[0]


FIT_FUNCTIONS = [*ENTRY_POINTS, fit_with_padding, fit_beside_a_larger_group]


def differentiate(compute_coef, order):
    """Return the gradient in (X, y) of a nonlinear loss, or a Hessian-vector product."""
    compute_gradient = jax.grad(lambda data: jnp.sin(compute_coef(*data)).sum())

    def compute_hvp(data):
        return jax.jvp(compute_gradient, (data,), (make_data(5, 8, seed=1),))[1]

    derivatives = jax.jit(compute_gradient if order == 1 else compute_hvp)(make_data(5, 8))
    return np.column_stack(derivatives)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("order", "intercept"), [(1, False), (1, True), (2, False)])
@pytest.mark.parametrize("fit_function", FIT_FUNCTIONS)
def test_minimum_norm_derivatives_include_the_null_space_term(fit_function, order, intercept):
    actual = differentiate(lambda X, y: fit_function(X, y, intercept=intercept).coef, order)
    expected = differentiate(functools.partial(solve_dual, intercept=intercept), order)
    assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.parametrize(
    ("fit_function", "feature_count"), [(jaxreg.fit, 200), (jaxreg.fit, 60), (fit_with_padding, 60)]
)
def test_float32_gradient_is_accurate_under_a_small_penalty(fit_function, feature_count):
    X, y = make_data(25, feature_count)
    query_X, query_y = make_data(40, feature_count, seed=1)

    def compute_loss(X, y, lam):
        predictions = fit_function(X, y, prior=jaxreg.Ridge(lam)).predict(query_X)
        return jnp.mean((predictions - query_y) ** 2)

    def compute_dual_loss(X, y, query_X, query_y, lam):
        predictions = y.mean() + (query_X - X.mean(axis=0)) @ solve_dual(X, y, lam, intercept=True)
        return jnp.mean((predictions - query_y) ** 2)

    compute_gradient = jax.jit(jax.grad(compute_loss))
    for lam in (1e-4, 1e-6):
        actual = np.asarray(compute_gradient(X.astype(np.float32), y.astype(np.float32), lam))
        with jax.enable_x64(True):
            # JAX caches its float32 conversion of a captured NumPy array, so pass copies.
            arrays = (jnp.asarray(array.copy()) for array in (X, y, query_X, query_y))
            expected = np.asarray(jax.grad(compute_dual_loss)(*arrays, lam))
        assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)
