"""Numerical edge cases on small inputs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Status
from tests.oracles import count_correct_digits, fit_exactly, frequencies, get_estimates, x, y, z


def test_counts_and_precisions_share_coefficients_but_not_noise():
    frequency_fit, precision_fit = (
        jaxreg.fit(x, y, frequencies),
        jaxreg.fit(x, y, precision=frequencies),
    )
    actual = [
        [*get_estimates(fit), fit.noise_var, fit.log_likelihood]
        for fit in (frequency_fit, precision_fit)
    ]
    expected = [1.843137, 0.637255, 0.621569, -11.811841], [1.843137, 0.637255, 1.243137, -6.252494]
    assert_allclose(actual, expected, atol=1e-6)
    assert frequency_fit.objective == pytest.approx(11.811841 / 10)


@pytest.mark.parametrize(
    ("offset", "dtype"), [(2020, np.float32), (1e6, np.float32), (1.7e9, float), (1e15, float)]
)
def test_offset_preserves_accuracy(offset, dtype):
    fit = jaxreg.fit((x + offset).astype(dtype), y.astype(dtype), np.ones(5))
    assert_allclose(get_estimates(fit), [1.4 - 0.8 * offset, 0.8], rtol=2 * np.finfo(dtype).eps)
    assert_allclose(fit.noise_var, 0.72, rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("scales", "dtype"),
    [
        ((1e6, 1), float),
        ((1e300, 1e-300), float),
        ((1e-170, 1e160), float),
        ((1e35, 1e-35), np.float32),
    ],
)
def test_fit_is_equivariant_to_column_scales(scales, dtype):
    X = (np.column_stack([x, z]) * scales).astype(dtype)
    fit = jaxreg.fit(X, (y + 2 * z).astype(dtype), frequencies)
    expected, noise = fit_exactly(X, y + 2 * z, frequencies)
    assert_allclose(
        [*get_estimates(fit), fit.noise_var], [*expected, noise], rtol=8 * np.finfo(dtype).eps
    )


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_targets_whose_variance_overflows_keep_their_coefficients_and_log_variance(scale):
    fit = jaxreg.fit(x, y * scale, np.ones(5))
    assert_allclose(get_estimates(fit), [1.4 * scale, 0.8 * scale], rtol=1e-14)
    assert fit.params.log_var == pytest.approx(np.log(0.72) + 2 * np.log(scale))


def test_parabola_in_years_is_exact():
    year = x + 2020
    fit = jaxreg.fit(np.column_stack([year, year**2]), (x - 2) ** 2, frequencies)
    assert_allclose(get_estimates(fit), [2022**2, -4044, 1], rtol=1e-15)
    assert fit.status == Status.EXACT_FIT


@pytest.mark.parametrize("repeat_count", [1, 2000])
def test_rank_does_not_depend_on_the_row_count(repeat_count):
    X = np.tile(np.column_stack([1000 * x, z]), (repeat_count, 1)).astype(np.float32)
    fit = jaxreg.fit(
        X, np.tile(y, repeat_count).astype(np.float32), np.tile(frequencies, repeat_count)
    )
    assert count_correct_digits(get_estimates(fit), fit_exactly(X[:5], y, frequencies)[0]) > 6
    with pytest.warns(jaxreg.RankWarning):
        collinear_fit = jaxreg.fit(
            X[:, :1] * np.float32([1, 0.3]), X[:, 1], np.tile(frequencies, repeat_count)
        )
    assert collinear_fit.rank == 2


@pytest.mark.parametrize("factor", [1, 3, 1e-9, 0])
def test_collinear_columns_get_the_minimum_norm_solution(factor):
    with pytest.warns(jaxreg.RankWarning, match="rank\\D+2\\D+3") as recorded:
        fit = jaxreg.fit(np.column_stack([x, factor * x]), y, np.ones(5))
    assert_allclose(fit.coef, 0.8 * np.array([1, factor]) / (1 + factor**2), atol=1e-15)
    assert (fit.status, fit.rank, fit.ok) == (Status.RANK_DEFICIENT, 2, False)
    assert recorded[0].filename == __file__


def test_collinear_blocks_at_different_scales_are_independent():
    u, array, w, noise = np.random.default_rng(0).normal(size=(4, 30))
    X, target = (
        np.column_stack([1e9 * u, 1e9 * u, 1e-9 * array, 1e-9 * array, 1e-6 * w]),
        u + array + w + noise,
    )
    with pytest.warns(jaxreg.RankWarning, match=r"\[0, 1, 2, 3\]"):
        fit = jaxreg.fit(X, target, np.ones(30))
    _, first, second, third = fit_exactly(X[:, ::2], target)[0]
    assert_allclose(fit.coef, [first / 2, first / 2, second / 2, second / 2, third], rtol=1e-12)


@pytest.mark.parametrize("row", [(9, 99), (np.nan, np.nan), (np.inf, 1e308)])
@pytest.mark.parametrize("kind", ["weights", "precision"])
def test_zero_weight_row_does_not_affect_the_fit(row, kind):
    expected_fit = jaxreg.fit(x, y, **{kind: frequencies})
    padded = jaxreg.fit(np.r_[row[0], x], np.r_[row[1], y], **{kind: np.r_[0, frequencies]})
    assert_allclose(get_estimates(padded), get_estimates(expected_fit), rtol=1e-15)
    assert padded.log_likelihood == pytest.approx(expected_fit.log_likelihood, rel=1e-14)


@pytest.mark.parametrize("weight", [1e-40, 1e-300, 1e12, 1e40, 1e200])
@pytest.mark.parametrize("index", [0, 5])
def test_extreme_weight_ratios_preserve_accuracy(weight, index):
    data = [
        np.insert(array, index, value)
        for array, value in ((x, 9.1), (y, 99.3), (frequencies, weight))
    ]
    fit, (expected, noise) = jaxreg.fit(*data), fit_exactly(*data)
    assert fit.status == 0
    assert count_correct_digits([*get_estimates(fit), fit.noise_var], [*expected, noise]) > 14


@pytest.mark.parametrize(
    ("target", "expected_estimates"), [(1 + 2 * x, [1, 2]), (0 * x + 3, [3, 0]), (0 * x, [0, 0])]
)
def test_exact_fit_is_flagged_and_has_no_noise(target, expected_estimates):
    fit = jaxreg.fit(x, target, frequencies)
    assert_allclose(get_estimates(fit), expected_estimates, atol=1e-15)
    assert (fit.status, fit.ok, fit.noise_var) == (Status.EXACT_FIT, True, 0)
    assert fit.log_likelihood == np.inf


def test_noise_just_above_rounding_is_not_an_exact_fit():
    target = 1 + 2 * x + 1e-12 * y
    fit = jaxreg.fit(x, target, frequencies)
    assert fit.status == 0
    assert fit.noise_var == pytest.approx(fit_exactly(x, target, frequencies)[1], rel=1e-12, abs=0)


def test_ridge_does_not_penalize_the_intercept():
    fit = jaxreg.fit(x, y + 100, np.ones(5), prior=jaxreg.Ridge(2.0))
    assert_allclose([*get_estimates(fit), fit.noise_var], [102.2, 0.4, 1.36])
    squares = np.sum((y - 2.2 - 0.4 * x) ** 2)
    assert fit.log_likelihood == pytest.approx(-(5 * np.log(2 * np.pi * 1.36) + squares / 1.36) / 2)


def test_two_targets_get_their_full_covariance():
    fit = jaxreg.fit(x, np.column_stack([y, [2, 1, 4, 3, 7]]), frequencies)
    assert_allclose(fit.noise_var, [[0.621569, -0.862745], [-0.862745, 1.309804]], atol=1e-6)


def test_dependent_targets_are_an_exact_fit_with_singular_noise():
    with pytest.warns(jaxreg.SingularNoiseWarning, match='noise="diagonal"'):
        fit = jaxreg.fit(x, np.column_stack([y, x - 3 * y]), frequencies)
    assert fit.status == Status.EXACT_FIT
    assert_allclose(fit.noise_var, 0.621569 * np.array([[1, -3], [-3, 9]]), rtol=1e-6)


def test_known_noise_enters_the_likelihood():
    fit = jaxreg.fit(x, y, precision=frequencies, noise=jaxreg.KnownNoise(1.0))
    assert (fit.noise_var, fit.log_likelihood) == pytest.approx((1, -6.3162), abs=1e-4)
