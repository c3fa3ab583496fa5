import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxreg.inference.distributions import compute_f_tail, compute_t_critical

DF = np.array([0.5, 1, 2, 7, 19.5, 20, 300, 1e4, 1e7, 1e10])


@pytest.fixture(params=["concrete", "traced"])
def transform(request, x64):
    return jax.jit if request.param == "traced" else lambda function: function


@pytest.mark.parametrize("numerator", [1, 4, 50])
def test_f_tail_has_twelve_correct_digits(numerator, transform):
    F, df = np.meshgrid([1e-9, 0.3, 1, 1.9, 2.1, 5, 25], DF[:8])
    with mpmath.workdps(40):
        a, b = np.vectorize(mpmath.mpf)(df / 2), mpmath.mpf(numerator) / 2
        tail = np.vectorize(lambda a, F: mpmath.betainc(a, b, 0, a / (a + b * F), regularized=True))
        expected = tail(a, F).astype(float)
    assert_allclose(transform(compute_f_tail)(F, numerator, df), expected, rtol=1e-12)


def test_t_tail_matches_scipy_for_all_degrees_of_freedom(transform):
    t, df = np.meshgrid([0, 1e-4, 0.5, 1.2, 1.5, 2, 4, 9, 20, 36, 1e9, np.inf], [*DF, np.inf])
    assert_allclose(transform(compute_f_tail)(t**2, 1, df), 2 * stats.t.sf(t, df), rtol=1e-11)


def test_tail_is_nan_for_invalid_statistic_or_degrees_of_freedom(transform):
    arguments = np.array([[2, 2, np.nan, np.inf], [1, 0, 1, 1], [0, 5, 5, np.nan]])
    assert np.isnan(transform(compute_f_tail)(*arguments)).all()


@pytest.mark.parametrize("level", [0.01, 0.5, 0.95, 1 - 2.0**-30])
def test_critical_values_invert_the_tail(level, transform):
    df = np.array([*DF, np.inf, np.nan])
    assert_allclose(
        transform(compute_t_critical)(level, df), stats.t.isf((1 - level) / 2, df), rtol=1e-10
    )


def test_float32_on_the_device_stays_accurate_with_many_rows():
    df = np.array([1, 30, 1e7, np.inf])
    assert_allclose(
        compute_f_tail(jnp.full(4, 9.0), 1, jnp.array(df)), 2 * stats.t.sf(3, df), rtol=3e-5
    )
    assert_allclose(compute_t_critical(0.95, jnp.array(df)), stats.t.isf(0.025, df), rtol=3e-5)
