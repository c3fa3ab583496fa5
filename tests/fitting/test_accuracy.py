import json

import jax
import numpy as np
import pytest

import jaxreg
from tests.oracles import count_correct_digits, count_normwise_digits, fit_exactly, get_estimates

NIST = ["Norris", "Pontius", "NoInt1", "NoInt2", "Longley", *(f"Wampler{i}" for i in range(1, 6))]


@pytest.mark.parametrize("name", [*NIST, pytest.param("Filip", marks=pytest.mark.slow)])
def test_nist_sets_reach_the_limit_of_their_rounded_data(reference, name):
    case = json.loads((reference / "nist" / f"{name}.json").read_text())
    y = np.array(case["y"], float)
    X = np.array(case["x"], float).reshape(len(y), -1) ** np.arange(1, (case["degree"] or 1) + 1)
    certified = np.array(case["certified"]["coef"])
    limit = count_correct_digits(fit_exactly(X, y, intercept=case["intercept"])[0], certified)
    fit = jaxreg.fit(X, y, np.ones(len(y)), intercept=case["intercept"])
    assert count_correct_digits(get_estimates(fit)[-len(certified) :], certified) >= limit - 0.5


@pytest.mark.parametrize("condition", [1, 1e3, 1e6, 1e9, 1e12])
@pytest.mark.parametrize("noise", [1e-7, 1e3])
@pytest.mark.parametrize("lam", [0, 1e-20, 1e-3])
def test_weighted_ridge_matches_exact_arithmetic(condition, noise, lam):
    X, y, weights, _ = jaxreg.make_problem(
        30, 5, condition=condition, noise=noise, weight_spread=1e6
    )
    X = (X + 3) * [1, 1e3, 1e-3, 1, 1]
    fit = jaxreg.fit(X, y, weights, prior=jaxreg.Ridge(lam))
    expected, variance = fit_exactly(X, y, weights, lam)
    assert count_correct_digits(get_estimates(fit), expected) >= 14.5
    assert count_correct_digits(fit.noise_var, variance) >= 13


@pytest.mark.parametrize("condition", [1, 3, 10, 1e2, 1e3, 1e4])
@pytest.mark.parametrize("n", [40, 30_000])
def test_float32_keeps_five_and_a_half_digits(condition, n):
    X, y, weights, _ = jaxreg.make_problem(n, 2, condition=condition, dtype=np.float32)
    fit = jaxreg.fit(X, y, weights)
    design = np.column_stack([np.ones(n), X]) * np.sqrt(weights, dtype=float)[:, None]
    expected = np.linalg.lstsq(design, y * np.sqrt(weights, dtype=float))[0]
    assert fit.coef.dtype == np.float32
    assert count_normwise_digits(get_estimates(fit), expected) >= 5.5


@pytest.mark.parametrize("condition", [1, 1e4])
@pytest.mark.parametrize("transform", [lambda f: f, pytest.param(jax.jit, marks=pytest.mark.slow)])
def test_float32_does_not_drift_over_ten_million_rows(condition, transform):
    X, y, weights, _ = jaxreg.make_problem(125, 2, condition=condition, dtype=np.float32)
    X += 0.5
    tall = np.tile(X, (80_000, 1)), np.tile(y, 80_000), np.tile(weights, 80_000)
    fit, (expected, variance) = transform(jaxreg.fit)(*tall), fit_exactly(X, y, weights)
    assert count_normwise_digits(get_estimates(fit), expected) >= 5.5
    assert count_correct_digits(fit.noise_var, variance) >= 5.5


@pytest.mark.parametrize("noise", [1, 1e-5])
def test_single_pass_keeps_twelve_digits(noise):
    X, y, weights, _ = jaxreg.make_problem(100, 5, condition=30, noise=noise)
    fit = jaxreg.fit(np.tile(X, (300, 1)), np.tile(y, 300), np.tile(weights, 300))
    expected, variance = fit_exactly(X, y, weights)
    assert count_normwise_digits(get_estimates(fit), expected) >= 12
    assert count_correct_digits(fit.noise_var, variance) >= 10


@pytest.mark.usefixtures("x64")
def test_traced_fit_is_refined():
    X, y, weights, _ = jaxreg.make_problem(12, 2, condition=1e11)
    assert (
        count_correct_digits(
            get_estimates(jax.jit(jaxreg.fit)(X, y, weights)), fit_exactly(X, y, weights)[0]
        )
        >= 14.5
    )
