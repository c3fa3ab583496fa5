"""NumPy input is neither rounded nor wrapped before the computation, even with x64 off."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.entry_points import ENTRY_POINTS
from tests.oracles import fit_exactly, solve_lstsq

ROW_COUNT = 30
INDICES = np.arange(ROW_COUNT)
TARGETS = (
    (INDICES + np.random.default_rng(0).normal(size=ROW_COUNT)).astype(np.float32).astype(float)
)
(INTERCEPT, SLOPE), NOISE_VAR = fit_exactly(INDICES, TARGETS)
PREDICTIONS = INTERCEPT + SLOPE * INDICES
X32, Y32, _ = jaxreg.make_problem(ROW_COUNT, 2, dtype=np.float32).data

parametrize_timestamps = pytest.mark.parametrize(
    ("timestamps", "interval"),
    [
        pytest.param(1.7e9 + 8.0 * INDICES, 8, id="float64 seconds"),
        pytest.param(1_700_000_000_000 + 250_000_000 * INDICES, 250_000_000, id="int64 ms"),
        pytest.param(1_700_000_000_000_000_001 + 3 * INDICES, 3, id="int64 ns"),
    ],
)
parametrize_entry_points = pytest.mark.parametrize("fit_function", ENTRY_POINTS)


@parametrize_timestamps
@pytest.mark.parametrize("jax_argument", ["y", "weights", "precision"])
def test_jax_argument_does_not_narrow_numpy_features(timestamps, interval, jax_argument):
    values = TARGETS if jax_argument == "y" else np.ones(ROW_COUNT)
    fit = jaxreg.fit(**{"X": timestamps, "y": TARGETS, jax_argument: jnp.asarray(values)})
    assert fit.status == 0
    assert_allclose(fit.coef, SLOPE / interval, rtol=1e-5)
    assert_allclose(fit.predict(timestamps), PREDICTIONS, atol=1e-3)


def test_jax_penalty_does_not_narrow_numpy_features():
    fit = jaxreg.fit(1.7e9 + INDICES, TARGETS, prior=jaxreg.Ridge(jnp.asarray(2.0)))
    assert_allclose(fit.coef, fit_exactly(INDICES, TARGETS, lam=2.0)[0][1:], rtol=1e-5)


def test_jax_features_do_not_narrow_numpy_targets():
    fit = jaxreg.fit(jnp.asarray(INDICES, jnp.float32), 1.7e9 + TARGETS)
    assert_allclose([fit.coef[0], fit.noise_var], [SLOPE, NOISE_VAR], rtol=1e-4)


@pytest.mark.slow
@parametrize_timestamps
def test_traced_weights_do_not_narrow_captured_features(timestamps, interval):
    @jax.jit
    @jax.value_and_grad
    def compute_slope(weights):
        return jaxreg.fit(timestamps, TARGETS, weights).coef[0] * interval

    slope, gradient = compute_slope(jnp.ones(ROW_COUNT))
    centered = INDICES - INDICES.mean()
    assert_allclose(slope, SLOPE, rtol=1e-5)
    assert_allclose(gradient, centered * (TARGETS - PREDICTIONS) / (centered @ centered), atol=1e-6)


@parametrize_entry_points
@pytest.mark.parametrize("offset", [np.int64(2**60 + 1), np.int64(-(2**62) - 1)])
def test_int64_features_beyond_float64_precision_are_exact(fit_function, offset):
    fit = fit_function(offset + INDICES, TARGETS)
    assert fit.status == 0
    assert_allclose([fit.coef[0], fit.noise_var], [SLOPE, NOISE_VAR], rtol=1e-11)
    assert_allclose(fit.predict(offset + INDICES), PREDICTIONS, atol=1e-10)


def test_int64_targets_beyond_float64_precision_are_exact():
    increments = np.round(10 * TARGETS).astype(np.int64)
    fit = jaxreg.fit(INDICES, 2**60 + increments)
    (_, slope), noise_var = fit_exactly(INDICES, increments)
    assert_allclose([fit.coef[0], fit.noise_var], [slope, noise_var], rtol=1e-11)


def test_float32_prediction_does_not_cancel_against_the_intercept():
    features = (1e6 + INDICES).astype(np.float32)
    fit = jaxreg.fit(features, TARGETS.astype(np.float32))
    assert_allclose(fit.predict(features), PREDICTIONS, atol=1e-4)


@parametrize_entry_points
@pytest.mark.parametrize("log_scale", [-86, -300, 100])
def test_weights_outside_the_float32_range_are_rescaled(fit_function, log_scale):
    relative_weights = np.exp(-np.linspace(0, 6, ROW_COUNT))
    fit = fit_function(X32, Y32, relative_weights * np.exp(log_scale))
    assert fit.coef.dtype == np.float32
    assert_allclose(fit.coef, solve_lstsq(X32, Y32, relative_weights)[1:], rtol=1e-4)


@pytest.mark.parametrize("scale", [1e-38, 1e-60])
def test_precisions_below_the_float32_range_are_rescaled(scale):
    relative_precision = np.exp(-np.linspace(0, 6, ROW_COUNT))
    fit = jaxreg.fit(X32, Y32, precision=relative_precision * scale)
    assert_allclose(fit.coef, solve_lstsq(X32, Y32, relative_precision)[1:], rtol=1e-4)


@parametrize_entry_points
@pytest.mark.parametrize("first_count", [2**24, 2**33 + 2])
def test_observation_count_is_not_rounded_to_float32(fit_function, first_count):
    counts = np.r_[first_count, np.full(ROW_COUNT - 1, 2**20 + 1)]
    report = jaxreg.infer(fit_function(X32, Y32, counts))
    assert (int(report.nobs), int(report.df_residual)) == (counts.sum(), counts.sum() - 3)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_objectives_do_not_narrow_numpy_input(dtype):
    timestamps = (3_000_000_000 + INDICES).astype(dtype)
    params = jaxreg.Params(np.array([1.0]), np.float64(-3e9), np.float64(0))
    log_densities = -(np.log(2 * np.pi) + (TARGETS - INDICES) ** 2) / 2
    expected = -log_densities.sum()
    arguments = params, timestamps, TARGETS

    assert_allclose(jaxreg.log_density(*arguments), log_densities, rtol=1e-6)
    assert_allclose(jaxreg.nll(*arguments), expected, rtol=1e-6)
    assert jaxreg.nll(*arguments).dtype == np.float64
    penalized = jaxreg.map_objective(*arguments, prior=jaxreg.GaussianPrior(0.25))
    assert_allclose(penalized, expected + 2, rtol=1e-6)
    assert_allclose(jaxreg.nll(*arguments, jnp.ones(ROW_COUNT)), expected, rtol=1e-5)
    traced = jax.jit(lambda weights: jaxreg.nll(*arguments, weights))(jnp.ones(ROW_COUNT))
    assert_allclose(traced, expected, rtol=1e-5)


def test_nll_of_fitted_params_matches_the_exact_likelihood_at_an_offset():
    timestamps = 1.7e9 + INDICES
    actual = jaxreg.nll(jaxreg.fit(timestamps, TARGETS).params, timestamps, TARGETS)
    assert_allclose(actual, ROW_COUNT * (np.log(2 * np.pi * NOISE_VAR) + 1) / 2, rtol=1e-6)
