import operator

import jax
import numpy as np
import pytest

from jaxreg.linalg.double_double import DoubleDouble, add_exactly
from jaxreg.linalg.sliced_product import RELATIVE_ERROR, multiply_accurately
from jaxreg.linalg.sweep import sweep_columns
from tests.oracles import to_fractions

pytestmark = pytest.mark.usefixtures("x64")
EPS = np.finfo(float).eps


def sum_words(number):
    return to_fractions(number.high) + to_fractions(number.low)


def draw_numbers(seed, shape):
    random = np.random.default_rng(seed)
    return random.normal(size=shape) * 10.0 ** random.integers(-3, 4, shape)


@pytest.mark.parametrize("is_constant", [False, True])
def test_compiled_sums_and_products_keep_twice_the_digits(is_constant):
    a, b = draw_numbers(0, (2, 200))

    def compute(a, argument):
        other = b if is_constant else argument  # XLA simplifies more around a constant
        return add_exactly(a, other), (DoubleDouble.convert(a) * other).sum()

    total, dot = jax.jit(compute)(a, b)
    assert (sum_words(total) == to_fractions(a) + to_fractions(b)).all()
    error = float(sum_words(dot) - to_fractions(a) @ to_fractions(b))
    assert abs(error) < 16 * EPS**2 * (np.abs(a) @ np.abs(b))


@pytest.mark.parametrize("operation", [operator.mul, operator.truediv])
def test_products_and_quotients_keep_twice_the_digits(operation):
    a, b = (add_exactly(*draw_numbers(seed, (2, 50))) for seed in (1, 2))
    ratios = sum_words(jax.jit(operation)(a, b)) / operation(sum_words(a), sum_words(b))
    assert abs(ratios - 1).max() < 4 * EPS**2


def test_64_bit_integers_convert_exactly():
    integers = [2**62 + 1, -(2**63) + 3, 7]
    assert sum_words(DoubleDouble.convert(np.array(integers))).tolist() == integers


@pytest.mark.parametrize("length", [50, 256, 4099])
def test_sliced_products_meet_their_error_bound(length):
    # Entries of one sign near the top of their binade make the largest possible partial sums.
    a, b = np.random.default_rng(length).uniform(1.9, 2, (2, 3, length))
    actual = jax.jit(multiply_accurately)(DoubleDouble.convert(a), DoubleDouble.convert(b.T))
    ratios = sum_words(actual) / (to_fractions(a) @ to_fractions(b.T))
    assert abs(ratios - 1).max() < RELATIVE_ERROR


@pytest.mark.parametrize(("column_count", "stored_rows"), [(6, 8), (6, 6), (70, 72), (70, 70)])
def test_sweep_recovers_integer_coefficients_of_nearly_collinear_columns(column_count, stored_rows):
    random = np.random.default_rng(0)
    X = random.integers(-2, 3, (150, column_count)) + random.integers(-(10**6), 10**6, (150, 1))
    coef = random.integers(1, 10, (column_count, 2))
    columns = np.hstack([X, X @ coef]).astype(object)
    exact_gram = columns.T @ columns
    high = exact_gram.astype(float)
    gram = DoubleDouble(high, (to_fractions(-high) + exact_gram).astype(float))
    tail = jax.tree.map(lambda word: np.diag(word)[stored_rows:], gram)
    sweep = jax.jit(sweep_columns)(gram[:stored_rows], tail, np.zeros(column_count))
    np.testing.assert_allclose(sweep.solution.high, coef, rtol=1e-12)
    assert abs(sweep.complement.high).max() < 1e-27 * high.max()
