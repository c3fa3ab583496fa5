"""`Fit.compute_metrics` against scikit-learn, SciPy and finite differences."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.metrics import mean_squared_error, r2_score

import jaxreg

X, Y, weights, _ = jaxreg.make_problem(30, 2, targets=3)
X_NEW, Y_NEW, NEW_WEIGHTS = (a[::-1] * 1.1 for a in (X, Y, weights))
y, y_new = Y[:, 0], Y_NEW[:, 0]


def compute_expected(coef, intercept, variance, X, y, weights, precision=1.0):
    mean, scale = intercept + X @ coef, np.sqrt(np.divide.outer(variance, precision).T)
    options = {"sample_weight": weights * precision, "multioutput": "raw_values"}
    return np.array(
        [
            r2_score(y, mean, **options).reshape(y.shape[1:]),
            mean_squared_error(y, mean, **options).reshape(y.shape[1:]),
            weights @ stats.norm.logpdf(y, mean, scale),
        ]
    )


def stack_fields(metrics):
    return np.array([metrics.r_squared, metrics.mse, metrics.log_likelihood])


@pytest.mark.parametrize("noise", ["full", "diagonal", "isotropic"])
def test_each_target_is_scored_under_its_marginal_variance(noise):
    fit = jaxreg.fit(X, Y, weights, noise=noise)
    variance = np.diag(fit.noise_var) if noise == "full" else fit.noise_var
    expected = compute_expected(fit.coef, fit.intercept, variance, X_NEW, Y_NEW, NEW_WEIGHTS)
    metrics = fit.compute_metrics(X_NEW, Y_NEW, NEW_WEIGHTS)
    assert_allclose(stack_fields(metrics), expected, rtol=1e-12, strict=True)


@pytest.mark.parametrize("shares_rows", [True, False])
def test_batch_takes_shared_rows_or_rows_per_fit(shares_rows):
    fits = jaxreg.fit_batch(X, Y, weights, in_axes={"y": 1})
    factors = np.ones(3) if shares_rows else np.arange(1.0, 4)
    rows = [np.multiply.outer(factors, a) for a in (X_NEW, y_new, NEW_WEIGHTS)]
    expected = [
        compute_expected(fit.coef, fit.intercept, fit.noise_var, *own_rows)
        for fit, *own_rows in zip(fits, *rows, strict=True)
    ]
    metrics = fits.compute_metrics(*(a[0] if shares_rows else a for a in rows))
    assert_allclose(stack_fields(metrics).T, expected, rtol=1e-12, strict=True)


def test_invalid_row_or_failed_fit_is_nan_only_in_its_member():
    fits = jaxreg.fit_batch(X, Y * [1, np.nan, 1], weights, in_axes={"y": 1})
    row_weights = np.multiply.outer([1, 1, -1], NEW_WEIGHTS)
    actual = stack_fields(fits.compute_metrics(X_NEW, y_new, row_weights))
    assert np.isnan(actual).tolist() == [[False, True, True]] * 3


def test_constant_target_affects_no_other():
    constant = np.where([True, True, False], Y, 0.1)
    fit, others = jaxreg.fit(X, Y, weights), np.s_[..., :2]
    expected = compute_expected(fit.coef, fit.intercept, np.diag(fit.noise_var), X, Y, weights)
    with pytest.warns(jaxreg.SingularNoiseWarning):
        fit = jaxreg.fit(X, constant, weights)
    actual = stack_fields(fit.compute_metrics(X, constant, weights))
    assert_allclose(actual[others], expected[others], rtol=1e-12)
    assert_allclose(actual[:, 2], [np.nan, 0, np.inf], atol=1e-30)
    assert fit.compute_metrics(X, Y, weights).log_likelihood[2] == -np.inf


def test_precision_is_required_and_divides_the_variance():
    fit, precision = jaxreg.fit(X, y, precision=weights), np.linspace(1, 2, 30)
    expected = compute_expected(
        fit.coef, fit.intercept, fit.noise_var, X_NEW, y_new, NEW_WEIGHTS, precision
    )
    metrics = fit.compute_metrics(X_NEW, y_new, NEW_WEIGHTS, precision=precision)
    assert_allclose(stack_fields(metrics), expected, rtol=1e-12)
    with pytest.raises(jaxreg.InputError, match="precision="):
        fit.compute_metrics(X_NEW, y_new)


@pytest.mark.slow
def test_log_linear_noise_uses_z_of_the_new_rows():
    z = np.linspace(2000, 2002, 30)
    fit = jaxreg.fit(
        X, y + np.exp(3 * (z - 2001)) * (-1) ** np.arange(30), noise=jaxreg.LogLinearNoise(z)
    )
    scale = np.exp((fit.params.log_var + fit.params.gamma * z[::-1]) / 2)
    expected = stats.norm.logpdf(y_new, fit.intercept + X_NEW @ fit.coef, scale).sum()
    assert_allclose(fit.compute_metrics(X_NEW, y_new, Z=z[::-1]).log_likelihood, expected)
    with pytest.raises(jaxreg.InputError, match="Z="):
        fit.compute_metrics(X_NEW, y_new)


def test_float32_fit_keeps_its_digits_at_a_large_offset():
    features, targets = (X + 1e4).astype(np.float32), (y + 1e4).astype(np.float32)
    design = np.column_stack([np.ones(30), features.astype(float) - 1e4])
    expected = np.linalg.lstsq(design, targets.astype(float))[1] / 30
    mse = jaxreg.fit(features, targets).compute_metrics(features, targets).mse
    assert mse.dtype == np.float32
    assert_allclose(mse, expected[0], rtol=1e-5)


def test_frames_are_matched_by_name():
    table = pd.DataFrame(np.hstack([X, Y]), columns=list("abuvw"))
    fit = jaxreg.fit(table[["a", "b"]], table[["u", "v", "w"]], weights)
    expected = compute_expected(fit.coef, fit.intercept, np.diag(fit.noise_var), X, Y, weights)
    metrics = fit.compute_metrics(table[["b", "a"]], table[["w", "u", "v"]], weights)
    assert_allclose(stack_fields(metrics), expected)
    with pytest.raises(jaxreg.InputError, match="row labels of y"):
        fit.compute_metrics(table, table[::-1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, y[1:]), r"y must have shape \(30,\).*\(29,\)"),
        ((X, Y), r"y must have shape \(30,\).*\(30, 3\)"),
        ((X[None], y), r"X must have shape \(30, 2\)"),
        ((X, y, weights[1:]), r"weights must have shape \(30,\)"),
        ((X, y, -weights), "weights contains -"),
        ((X, np.where(np.arange(30) == 7, np.nan, y), weights), r"y contains nan.*\b7\b"),
        ((X, y, 0 * weights), "no rows"),
        ((X[:0], y[:0]), "no rows"),
    ],
)
def test_invalid_rows_are_rejected(arguments, message):
    with pytest.raises(jaxreg.InputError, match=message):
        jaxreg.fit(X, y, weights).compute_metrics(*arguments)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_gradient_ignores_a_constant_target_and_a_hidden_nan():
    targets = np.where([True, True, False], Y, 0.1)
    hidden_X = np.where(np.arange(30)[:, None] == 0, np.nan, X_NEW)
    hidden_weights = NEW_WEIGHTS * (np.arange(30) > 0)

    @jax.jit
    @jax.grad
    def compute_gradient(weights):
        fit = jaxreg.fit(X, targets, weights)
        return sum(jax.tree.leaves(fit.compute_metrics(hidden_X, targets, hidden_weights)))[0]

    def compute_loss(weights):
        root, design = np.sqrt(weights), np.column_stack([np.ones(30), X])
        solution, squares = np.linalg.lstsq(design * root[:, None], y * root)[:2]
        variance = squares[0] / weights.sum()
        return compute_expected(solution[1:], solution[0], variance, X_NEW, y, hidden_weights).sum()

    direction = np.random.default_rng(0).normal(size=30) * 1e-6
    expected = (compute_loss(weights + direction) - compute_loss(weights - direction)) / 2
    assert_allclose(compute_gradient(weights) @ direction, expected, rtol=1e-6)
