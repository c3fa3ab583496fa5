"""Scaled statistics, and one-row updates in a `scan`, against dense weighted least squares."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.oracles import fit_exactly, get_estimates

X, y, weights, _ = jaxreg.make_problem(40, 2)
STATS = jaxreg.sufficient_stats(X, y, weights)


def solve_dense(X, y, weights):
    """Return [b, W, σ²] by NumPy's least squares on centred rows."""
    X, y, root = np.asarray(X, float), np.asarray(y, float), np.sqrt(weights)
    x_mean, y_mean = np.average(X, 0, weights), np.average(y, 0, weights)
    coef, squares = np.linalg.lstsq((X - x_mean) * root[:, None], (y - y_mean) * root)[:2]
    return np.hstack([y_mean - x_mean @ coef, coef, squares / weights.sum()])


def stack_estimates(fit):
    return jnp.hstack([fit.intercept, fit.coef, fit.noise_var])


@jax.jit
def add_rows(stats, factor, *rows):
    def add_row(stats, row):
        return factor * stats + jaxreg.sufficient_stats(*(a[None] for a in row)), None

    return jax.lax.scan(add_row, stats, rows)[0]


@pytest.mark.parametrize("factor", [0.3, 3, np.float32(0.5), np.array(1e-200), 1e200])
def test_factor_multiplies_every_weight(factor):
    total = factor * STATS + jaxreg.sufficient_stats(X, -y, weights[::-1] * factor) * 0.25
    all_weights = np.hstack([weights, weights[::-1] / 4])
    fit = jaxreg.fit_stats(total)
    expected = solve_dense(np.vstack([X, X]), np.hstack([y, -y]), all_weights)
    assert_allclose([*get_estimates(fit), fit.noise_var], expected, rtol=1e-12)
    assert_allclose(total.count, all_weights.sum() * float(factor))
    log_density = -(np.log(2 * np.pi * expected[-1]) + 1) / 2
    assert_allclose(fit.log_likelihood, total.count * log_density)


def test_factor_of_zero_leaves_no_rows():
    fit = jaxreg.fit_stats(0 * jaxreg.sufficient_stats(X + 1e30, y, weights) + STATS)
    assert_allclose(get_estimates(fit), fit_exactly(X, y, weights)[0], rtol=1e-14)
    with pytest.raises(jaxreg.InputError, match="no rows"):
        jaxreg.fit_stats(0 * STATS)


def test_fractional_factor_is_not_taken_for_frequencies():
    stats = jaxreg.sufficient_stats(X, y)
    assert jaxreg.infer(jaxreg.fit_stats(2 * stats)).nobs == 80
    with pytest.raises(jaxreg.InputError, match="weights_are"):
        jaxreg.infer(jaxreg.fit_stats(0.5 * stats))


@pytest.mark.parametrize("factor", [-1, np.nan, np.inf, "2"])
def test_invalid_factor_is_rejected(factor):
    with pytest.raises(jaxreg.InputError, match="factor"):
        STATS * factor


@pytest.mark.slow
def test_batches_broadcast_and_are_indexed():
    first, second = np.array([[1.0], [2]]), np.array([0.5, 1, 0])
    batch = first * STATS + second * jaxreg.sufficient_stats(X, -y, weights)
    assert (batch.batch_shape, len(batch), batch[..., 0].batch_shape) == ((2, 3), 2, (2,))
    assert_allclose(sum(batch[1]).count, 7.5 * weights.sum())
    expected = np.multiply.outer((first - second) / (first + second), solve_dense(X, y, weights))
    assert_allclose(jaxreg.fit_stats(batch).coef, expected[..., 1:3], atol=1e-12)
    with pytest.raises(jaxreg.InputError, match=r"\(2, 3\) and \(2,\)"):
        batch + batch[:, 0]


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1.0, 0.999])
def test_million_float32_updates_match_one_fit(factor):
    rng, n = np.random.default_rng(0), 1_000_000
    features = rng.normal(size=(n, 2)) + np.linspace([100, 0], [100, 50], n)
    targets = 300 + features @ [2, -3] + rng.normal(size=n)
    rows = [a.astype(np.float32) for a in (features, targets, rng.exponential(size=n))]
    empty = jaxreg.sufficient_stats(np.zeros((0, 2)), np.zeros(0))  # float64, which JAX rounds
    stats = add_rows(empty, factor, *rows)
    all_weights = rows[2] * float(np.float32(factor)) ** np.arange(n)[::-1]
    expected = solve_dense(*rows[:2], all_weights)
    assert_allclose(stack_estimates(jaxreg.fit_stats(stats)), expected, rtol=1e-6)
    assert_allclose(stats.count, all_weights.sum(), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("scale", [1.0, 1e-150, 1e150])
def test_one_row_updates_keep_the_digits_of_ill_conditioned_rows(scale):
    features, targets, counts, _ = jaxreg.make_problem(40, 2, condition=1e5)
    features = (features + 1e6) * scale
    counts[[0, 9, 20]] = 0, 1e12, 0
    hidden = np.where(counts == 0, np.nan, targets)
    stats = add_rows(jaxreg.sufficient_stats(X[:0], y[:0]), 1.0, features, hidden, counts)
    expected = np.hstack(fit_exactly(features, targets, counts))
    assert_allclose(stack_estimates(jaxreg.fit_stats(stats)), expected, rtol=1e-12)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_invalid_update_is_flagged_until_it_is_forgotten():
    empty = jaxreg.sufficient_stats(X[:0], y[:0])
    is_last = np.arange(40) == 39
    for factor, targets, counts in [
        (-0.5, y, weights),
        (1.0, np.where(is_last, np.inf, y), weights),
        (1.0, y, np.where(is_last, -1e-3, weights)),
    ]:
        stats = add_rows(empty, factor, X, targets, counts)
        with pytest.raises(jaxreg.InputError):
            jaxreg.fit_stats(stats)
        fit = jaxreg.fit_stats(0 * stats + STATS)
        assert_allclose(stack_estimates(fit), solve_dense(X, y, weights))


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("intercept", [True, False])
def test_fit_at_every_step_is_that_of_the_rows_so_far(intercept):
    def take_step(stats, row):
        stats += jaxreg.sufficient_stats(*(a[None] for a in row))
        fit = jaxreg.fit_stats(stats, intercept=intercept)
        return stats, (fit.coef, fit.ok)

    empty = jaxreg.sufficient_stats(X[:0], y[:0])
    coef, is_ok = jax.lax.scan(take_step, empty, (X + 1, y, weights))[1]
    assert is_ok.tolist() == [n >= 2 + intercept for n in range(1, 41)]
    for n in range(3, 41):
        expected = fit_exactly(X[:n] + 1, y[:n], weights[:n], intercept=intercept)[0]
        assert_allclose(coef[n - 1], expected[-2:], rtol=1e-10)


@pytest.mark.slow
def test_forgotten_feature_returns_to_its_prior_in_float32():
    rows, factor = np.float32(np.tile(X, (10, 1))), 0.25
    rows[20:, 0] = 0
    targets, prior = np.float32(np.tile(y, 10)), jaxreg.GaussianPrior(2.0)

    def take_step(stats, row):
        stats = factor * stats + jaxreg.sufficient_stats(*(a[None] for a in row))
        fit = jaxreg.fit_stats(stats, intercept=False, prior=prior, noise=jaxreg.KnownNoise(1.0))
        return stats, (fit.coef, jaxreg.compute_posterior(fit).covariance)

    empty = jaxreg.sufficient_stats(rows[:0], targets[:0])
    coefs, covariances = jax.lax.scan(take_step, empty, (rows, targets))[1]
    for n in range(1, 401):
        weighted = rows[:n].T * factor ** np.arange(n)[::-1]
        expected = np.linalg.inv(weighted @ rows[:n] + np.eye(2) / 2)
        assert_allclose(covariances[n - 1], expected, atol=1e-5)
        assert_allclose(coefs[n - 1], expected @ weighted @ targets[:n], 1e-5, 1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_gradient_through_a_scan_matches_finite_differences():
    inputs = np.array(0.9), X, y, np.where(np.arange(40) % 13, weights, 0)
    empty, loadings = jaxreg.sufficient_stats(X[:0], y[:0]), np.arange(1.0, 5)

    def compute_loss(*inputs):
        return stack_estimates(jaxreg.fit_stats(add_rows(empty, *inputs))) @ loadings

    gradients, rng = jax.jit(jax.grad(compute_loss, range(4)))(*inputs), np.random.default_rng(0)
    for index, gradient in enumerate(gradients):
        direction, values = rng.uniform(size=gradient.shape) * 1e-5, []
        for step in range(3):  # one-sided, since some weights are 0
            factor, *rows, counts = (
                a + step * direction if i == index else a for i, a in enumerate(inputs)
            )
            values.append(solve_dense(*rows, counts * factor ** np.arange(40)[::-1]) @ loadings)
        assert_allclose(np.vdot(gradient, direction), np.dot([-1.5, 2, -0.5], values), rtol=1e-6)


@pytest.mark.slow
def test_float64_statistics_are_rounded_to_valid_float32_ones():
    features, targets, counts, _ = jaxreg.make_problem(40, 2, condition=1e4)
    stats = jaxreg.sufficient_stats(features + 1e6, targets, counts)
    fit = jaxreg.fit_stats(jax.device_put(stats))
    assert fit.coef.dtype == np.float32
    assert_allclose(fit.coef, fit_exactly(features + 1e6, targets, counts)[0][1:], rtol=1e-6)
