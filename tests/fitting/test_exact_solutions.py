"""Generated problems in the style of NIST's linear regression sets, solved in rationals.

The data are decimal fractions, so rounding them to float64 limits the attainable accuracy. Each
fit must come within half a digit of that limit.
"""

from fractions import Fraction

import numpy as np
import pytest
import statsmodels.api as sm

import jaxreg
from tests.oracles import count_correct_digits, fit_exactly, get_estimates, solve_ridge


def round_to_decimals(values, decimal_count):
    return np.vectorize(lambda value: round(Fraction(value), decimal_count), [object])(values)


def make_polynomial_problem(x, coefficients, noise_std):
    """Return the powers of `x`, and the polynomial plus noise. `coefficients[0]` is constant."""
    x = round_to_decimals(np.asarray(x, float), 6)
    powers = np.column_stack([x**degree for degree in range(len(coefficients))])
    noise = round_to_decimals(np.random.default_rng(0).normal(0, noise_std, len(x)), 6)
    return powers[:, 1:], powers @ round_to_decimals(np.array(coefficients, float), 20) + noise


def load_longley():
    dataset = sm.datasets.longley.load_pandas()
    return (round_to_decimals(frame.to_numpy(), 1) for frame in (dataset.exog, dataset.endog))


def assert_fit_reaches_the_rounding_limit(X, y, intercept=True):
    unit_weights, penalty = np.full(len(y), Fraction(1)), [0] * X.shape[1]
    expected = solve_ridge(X, y[:, None], unit_weights, penalty, intercept)[0][:, 0].astype(float)
    X, y = X.astype(float), y.astype(float)
    limit = count_correct_digits(fit_exactly(X, y, intercept=intercept)[0], expected)
    fit = jaxreg.fit(X, y, np.ones(len(y)), intercept=intercept)
    assert count_correct_digits(get_estimates(fit)[-len(expected) :], expected) >= limit - 0.5


@pytest.mark.parametrize(
    ("x", "coefficients", "noise_std"),
    [
        pytest.param(np.linspace(0.2, 999, 36), [-0.25, 1.002], 0.9, id="line"),
        pytest.param(np.linspace(1.5e5, 3e6, 40), [7e-4, 7e-7, -3e-15], 2e-4, id="large x"),
        pytest.param(range(21), [1] * 6, 0, id="exact quintic"),
        pytest.param(range(21), 0.1 ** np.arange(6), 0, id="graded quintic"),
        *(
            pytest.param(range(21), [1] * 6, noise_std, id=f"quintic with noise {noise_std:g}")
            for noise_std in (2e3, 2e5, 2e7)
        ),
        pytest.param(
            np.linspace(-8.8, -3.1, 82),
            [0.9, 0.01] + [0] * 9,
            3e-3,
            id="degree 10",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_polynomial_fit_reaches_the_rounding_limit(x, coefficients, noise_std):
    assert_fit_reaches_the_rounding_limit(*make_polynomial_problem(x, coefficients, noise_std))


@pytest.mark.parametrize("x", [range(60, 71), range(4, 7)])
def test_fit_without_an_intercept_reaches_the_rounding_limit(x):
    X, y = make_polynomial_problem(x, [70, 1], 0.5)
    assert_fit_reaches_the_rounding_limit(X, y, intercept=False)


def test_longley_fit_reaches_the_rounding_limit():
    assert_fit_reaches_the_rounding_limit(*load_longley())
