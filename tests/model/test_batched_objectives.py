"""The objectives on batched `Params`, and `Params.from_noise_var`, against SciPy."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxreg

rng = np.random.default_rng(0)
COVARIANCE = np.array([[2.0, 0.5], [0.5, 1]])
NOISE_VARS = {"one target": 2.0, "isotropic": 2.0, "diagonal": [2.0, 1], "full": COVARIANCE}
X, Y, coef = rng.normal(size=(5, 2)), rng.normal(size=(5, 2)), rng.normal(size=(2, 2))


def compute_log_density(coef, intercept, noise_var, X, y):
    residuals = (y - intercept - X @ coef).reshape(len(y), -1)
    return stats.multivariate_normal(np.zeros(residuals.shape[1]), noise_var).logpdf(residuals)


@pytest.mark.parametrize(
    ("kind", "batch_shape", "mapped_names"),
    [
        ("one target", (2,), ["weights"]),  # coef is 2 × 2, as for one fit of two targets
        ("one target", (2,), ["X", "y", "weights"]),
        ("one target", (5,), ["y"]),
        ("one target", (3, 2), ["X"]),
        ("isotropic", (2,), []),
        ("diagonal", (2,), ["X", "y"]),
        ("full", (), []),
        ("full", (3, 2), ["weights"]),
    ],
)
def test_batched_params_give_one_value_per_member(kind, batch_shape, mapped_names):
    target_shape = () if kind == "one target" else (2,)
    coefs = rng.normal(size=(*batch_shape, 2, *target_shape))
    intercepts = rng.normal(size=(*batch_shape, *target_shape))
    noise_vars = np.multiply.outer(rng.uniform(1, 2, batch_shape), NOISE_VARS[kind])
    shapes = {"X": (5, 2), "y": (5, *target_shape), "weights": (5,)}
    rows = {
        name: rng.uniform(size=batch_shape * (name in mapped_names) + shape)
        for name, shape in shapes.items()
    }
    Xs, ys, ws = (np.broadcast_to(rows[name], batch_shape + shapes[name]) for name in rows)
    expected = np.empty((*batch_shape, 5))
    for i in np.ndindex(batch_shape):
        expected[i] = compute_log_density(coefs[i], intercepts[i], noise_vars[i], Xs[i], ys[i])
    params = jaxreg.Params.from_noise_var(coefs, intercepts, noise_vars)
    assert_allclose(jaxreg.log_density(params, rows["X"], rows["y"]), expected, strict=True)
    assert_allclose(jaxreg.nll(params, **rows), -np.vecdot(ws, expected), strict=True)


@pytest.mark.slow
def test_map_objective_of_a_trace_is_its_objective():
    prior = jaxreg.Ridge(0.3)
    trace = jaxreg.trace(X, Y[:, 0], solver=jaxreg.Newton(), steps=5, prior=prior)
    assert_allclose(
        jaxreg.map_objective(trace.params, X, Y[:, 0], prior=prior) / 5, trace.objective
    )


def test_scalar_fields_and_a_vector_of_features_are_shared():
    slopes, x, y = np.arange(5.0)[:, None], X[:, 0], Y[:, 0]
    expected = stats.norm.logpdf(y, 1 + slopes * x)
    assert_allclose(jaxreg.log_density(jaxreg.Params(slopes, 1.0, 0.0), x, y), expected)


def test_mismatched_batch_axes_are_rejected():
    params = jaxreg.Params(np.ones((3, 2)), np.ones(3), np.ones(3))
    with pytest.raises(jaxreg.InputError, match=r"weights must have shape \(5,\).*\(4, 5\)"):
        jaxreg.nll(params, X, Y[:, 0], np.ones((4, 5)))
    with pytest.raises(jaxreg.InputError, match=r"params.intercept has shape \(4,\)"):
        jaxreg.nll(jaxreg.Params(params.coef, np.ones(4), 0.0), X, Y[:, 0])


@pytest.mark.usefixtures("x64")
def test_gradient_in_a_batch_of_covariances_matches_finite_differences():
    covariances, weights = np.array([COVARIANCE, np.eye(2)]), np.arange(10.0).reshape(2, 5)
    direction = np.array([[[1.0, 2], [2, -1]]]) * 1e-6

    def compute_nll(covariances):
        params = jaxreg.Params.from_noise_var(np.array([coef, coef]), 0.0, covariances)
        return jaxreg.nll(params, X, Y, weights).sum()

    upper, lower = (
        -np.vdot(weights, [compute_log_density(coef, 0, each, X, Y) for each in moved])
        for moved in (covariances + direction, covariances - direction)
    )
    gradient = jax.jit(jax.grad(compute_nll))(covariances)
    assert_allclose(np.sum(gradient * direction), (upper - lower) / 2, rtol=1e-6)


@pytest.mark.parametrize(
    "noise_var", [0.0, [1.0, -1], np.nan, [[1.0, 2], [2, 1]], [[1.0, 0.5], [0, 1]]]
)
def test_invalid_noise_var_is_rejected_or_not_finite_under_a_trace(noise_var):
    with pytest.raises(jaxreg.InputError, match=r"noise_var must be .*positive"):
        jaxreg.Params.from_noise_var(coef, 0.0, noise_var)
    params = jax.jit(jaxreg.Params.from_noise_var)(coef, 0.0, np.array(noise_var))
    assert not np.isfinite(params.log_var).all()


def test_labelled_variances_are_matched_by_name():
    params = jaxreg.Params.from_noise_var(coef, 0.0, pd.Series({"v": 1.0, "u": 2.0}))
    actual = jaxreg.log_density(params, X, pd.DataFrame(Y, columns=["u", "v"]))
    assert_allclose(actual, compute_log_density(coef, 0, [2.0, 1], X, Y))
