"""Fits of several chunks. The rows repeat, so that exact arithmetic remains feasible."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.oracles import count_correct_digits, fit_exactly, get_estimates, solve_lstsq

REPEAT_COUNT = 2500


def repeat_rows(*arrays):
    return [np.concatenate([array] * REPEAT_COUNT) for array in arrays]


@pytest.mark.parametrize("condition", [1e3, 1e7, 1e13])
@pytest.mark.parametrize("noise", [1e-7, 1e3])
def test_refinement_reaches_the_exact_solution(condition, noise):
    problem = jaxreg.make_problem(60, 5, condition=condition, noise=noise, weight_spread=1e6)
    expected, variance = fit_exactly(*problem.data)
    fit = jaxreg.fit(*repeat_rows(*problem.data))
    assert count_correct_digits(get_estimates(fit), expected) >= 14.5
    assert count_correct_digits(fit.noise_var, variance) >= 13


@pytest.mark.parametrize("repeat_count", [50, REPEAT_COUNT], ids=["one chunk", "several"])
@pytest.mark.parametrize("outlier", [1, 1e10])
def test_refinement_keeps_the_digits_of_small_coefficients_and_residuals(outlier, repeat_count):
    X, noise = np.split(np.random.default_rng(0).normal(size=(60, 6)), [5], axis=1)
    X[:, 1] = X[:, 0] + X[:, 1] / 300
    X[17, 2] *= outlier
    y = 1e3 * (X[:, 0] - X[:, 1]) + X[:, 2] + 1 + 1e-3 * noise[:, 0]
    expected, variance = fit_exactly(X, y)
    fit = jaxreg.fit(
        np.tile(X, (repeat_count, 1)), np.tile(y, repeat_count), np.ones(60 * repeat_count)
    )
    assert count_correct_digits([*get_estimates(fit), fit.noise_var], [*expected, variance]) >= 14


@pytest.mark.parametrize("condition", [1, 300, 1e5])
def test_float32_is_accurate_to_the_last_digit(condition):
    data = jaxreg.make_problem(60, 5, condition=condition, dtype=np.float32).data
    fit = jaxreg.fit(*repeat_rows(*data))
    assert fit.coef.dtype == fit.noise_var.dtype == np.float32
    assert count_correct_digits(get_estimates(fit), fit_exactly(*data)[0]) >= 6.8


def test_float32_rank_and_exactness_use_float32_tolerances():
    X, y, weights, _ = jaxreg.make_problem(60, 5, dtype=np.float32)
    assert jaxreg.fit(*repeat_rows(X, X.sum(axis=1), weights)).status == jaxreg.Status.EXACT_FIT
    X[:, 2] = X[:, 0] + X[:, 1]
    with pytest.warns(jaxreg.RankWarning):
        assert jaxreg.fit(*repeat_rows(X, y, weights)).rank == 5


@pytest.mark.parametrize("condition", [1, 1e7])
def test_fortran_order_preserves_accuracy(condition):
    data = jaxreg.make_problem(60, 5, condition=condition).data
    X, y, weights = repeat_rows(*data)
    fit = jaxreg.fit(np.asfortranarray(X), y, weights)
    assert count_correct_digits(get_estimates(fit), fit_exactly(*data)[0]) >= 12


@pytest.mark.parametrize("offset", [0, 1e5])
def test_large_chunks_merge_with_qr_accuracy(offset):
    X, y, weights, _ = jaxreg.make_problem(60, 5, noise=1e-4)
    X[30:] += offset
    chunks = (repeat_rows(X[half], y[half], weights[half]) for half in (slice(30), slice(30, None)))
    fit = jaxreg.fit_stats(sum(jaxreg.sufficient_stats(*chunk) for chunk in chunks))
    expected, variance = fit_exactly(X, y, weights)
    assert_allclose([*get_estimates(fit), fit.noise_var], [*expected, variance], rtol=1e-9)


def test_hundreds_of_features_match_numpy():
    data = jaxreg.make_problem(2500, 300).data
    assert_allclose(get_estimates(jaxreg.fit(*data)), solve_lstsq(*data), atol=1e-12)
