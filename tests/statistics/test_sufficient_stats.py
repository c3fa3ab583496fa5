"""Sufficient statistics under JAX transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.oracles import solve_lstsq

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("batch_shape", [(6,), (2, 3)])
def test_batched_statistics_can_be_added_and_fitted(batch_shape):
    data = jaxreg.make_problem(30, 2, batch=6, dtype=np.float32).data
    expected = [solve_lstsq(*problem)[1:] for problem in zip(*data, strict=True)]
    compute_stats = jaxreg.sufficient_stats
    for _ in batch_shape:
        compute_stats = jax.vmap(compute_stats)
    first, second = (
        compute_stats(
            *(array[:, rows].reshape(*batch_shape, 15, *array.shape[2:]) for array in data)
        )
        for rows in (slice(15), slice(15, None))
    )
    fits = jaxreg.fit_stats(first + second)
    assert_allclose(fits.coef, np.reshape(expected, (*batch_shape, 2)), rtol=1e-4, atol=1e-6)


def test_long_float32_stream_does_not_accumulate_rounding_error():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60_000, 8, 2))
    y = X.sum(axis=-1) + rng.normal(size=X.shape[:2])
    X, y = (X + 100).astype(np.float32), (y + 1000).astype(np.float32)

    def add_chunk(stats, chunk):
        return stats + jaxreg.sufficient_stats(*chunk), None

    initial_stats = jaxreg.sufficient_stats(jnp.asarray(X[0]), jnp.asarray(y[0]))
    fit = jaxreg.fit_stats(jax.lax.scan(add_chunk, initial_stats, (X[1:], y[1:]))[0])
    rows, targets = X.reshape(-1, 2), y.ravel()
    expected = solve_lstsq(rows, targets, np.ones(y.size))
    assert_allclose(fit.coef, expected[1:], rtol=1e-5)
    assert_allclose(fit.noise_var, np.var(targets - rows @ expected[1:]), rtol=1e-4)
