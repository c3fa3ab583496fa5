"""Rows and columns of extreme scale, and the tolerances for rank and exactness."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Status
from tests.entry_points import ENTRY_POINTS
from tests.oracles import fit_exactly, solve_positive_definite, to_fractions

WIDE_SHAPE = 20, 129
parametrize_narrow_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])


def make_data(row_count, feature_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, feature_count))
    return X, X[:, :6].sum(axis=1) + rng.normal(size=row_count)


def solve_wide_ridge_exactly(X, y, lam):
    """Return the ridge coefficients, as a rational problem in the row space of centered X."""
    X, y = to_fractions(X), to_fractions(y)
    X, y = X - X.sum(axis=0) / len(y), y - y.sum() / len(y)
    kernel = X @ X.T + np.diag(to_fractions(np.full(len(y), lam)) * len(y))
    return (X.T @ solve_positive_definite(kernel, y[:, None])[:, 0]).astype(float)


@pytest.mark.parametrize("column_index", [0, 100])
@pytest.mark.parametrize(
    ("dtype", "scale", "atol"), [(np.float32, 1e7, 1e-3), (np.float64, 1e15, 1e-9)]
)
def test_large_column_preserves_the_other_wide_coefficients(dtype, scale, atol, column_index):
    X, y = make_data(*WIDE_SHAPE)
    column_scales = np.where(np.arange(X.shape[1]) == column_index, scale, 1)
    X, y = (X * column_scales).astype(dtype), y.astype(dtype)
    fit = jaxreg.fit(X, y, prior=jaxreg.Ridge(0.125))
    expected = solve_wide_ridge_exactly(X, y, 0.125)
    assert fit.status == 0
    assert_allclose(fit.coef * column_scales, expected * column_scales, atol=atol)


@pytest.mark.parametrize(
    ("dtype", "scale", "rtol"), [(np.float32, 1e6, 1e-3), (np.float64, 1e13, 1e-9)]
)
def test_wide_fit_with_a_large_row_is_invariant_to_row_order(dtype, scale, rtol):
    X, y = (array.astype(dtype) for array in make_data(*WIDE_SHAPE))
    X[0] *= scale
    expected = solve_wide_ridge_exactly(X, y, 0.125)
    for row_index in (0, 7, len(y) - 1):
        data = (np.roll(array, row_index, axis=0) for array in (X, y))
        actual = jaxreg.fit(*data, prior=jaxreg.Ridge(0.125)).coef
        assert np.linalg.norm(actual - expected) < rtol * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("dtype", "scale", "rtol"), [(np.float32, 1e7, 1e-4), (np.float64, 1e14, 1e-9)]
)
def test_large_row_at_any_index_preserves_accuracy(dtype, scale, rtol):
    X, y = (array.astype(dtype) for array in make_data(3000, 3))
    X[0] *= scale
    expected = fit_exactly(X, y)[0][1:]
    for row_index in (0, 1, 1500, len(y) - 1):
        fit = jaxreg.fit(*(np.roll(array, row_index, axis=0) for array in (X, y)))
        assert_allclose(fit.coef, expected, rtol=rtol)


@pytest.mark.filterwarnings("ignore::jaxreg.RankWarning")
@parametrize_narrow_dtypes
@pytest.mark.parametrize("fit_function", ENTRY_POINTS)
def test_rank_tolerance_follows_the_input_dtype_of_the_features(fit_function, dtype):
    """The proportions sum to 1 before rounding, and float64 y makes the working dtype float64."""
    rng = np.random.default_rng(0)
    proportions = rng.dirichlet(np.ones(3), 40)
    y = proportions @ [3, 1, 2] + rng.normal(size=40)
    centered = proportions - proportions.mean(axis=0)
    expected = np.linalg.pinv(centered, rtol=1e-10) @ y
    fit = fit_function(proportions.astype(dtype), y)
    assert (fit.status, fit.rank) == (Status.RANK_DEFICIENT, 3)
    assert_allclose(fit.coef, expected, atol=max(1e-4, 10 * float(jnp.finfo(dtype).eps)))


@parametrize_narrow_dtypes
def test_independent_features_of_a_narrow_dtype_have_full_rank(dtype):
    X, y = make_data(40, 3)
    fit = jaxreg.fit(X.astype(dtype), y)
    assert (fit.status, fit.rank) == (0, 4)
    assert_allclose(fit.coef, fit_exactly(X.astype(dtype), y)[0][1:], rtol=1e-11)


@pytest.mark.parametrize("fit_function", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("dtype", "x_offset", "y_offset"),
    [
        (np.float32, 2_460_000, 0),
        (np.float32, 0, 1e6),
        (np.float64, 1e15, 0),
        (np.float64, 0, 1e15),
    ],
)
def test_noise_above_one_ulp_is_not_an_exact_fit(fit_function, dtype, x_offset, y_offset):
    indices = np.arange(30)
    x = (x_offset + indices).astype(dtype)
    y = (y_offset + indices + np.random.default_rng(0).normal(0, 0.5, 30)).astype(dtype)
    fit, (_, noise_var) = fit_function(x, y), fit_exactly(x, y)
    assert fit.status == 0
    assert_allclose(fit.noise_var, noise_var, rtol=0.01)
    assert_allclose(jaxreg.infer(fit).stderr[1], np.sqrt(noise_var / 28 / indices.var()), rtol=0.01)
