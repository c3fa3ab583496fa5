import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxreg.linalg.cholesky import invert_cholesky
from jaxreg.linalg.matmul import compute_gram_matrix
from jaxreg.linalg.rank import truncate_factor
from jaxreg.linalg.scaling import compute_norm
from jaxreg.runtime.chunking import target_platform

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("size", [1, 3, 40])
def test_inverse_cholesky_factor_matches_numpy_alone_and_in_a_batch(size, platform):
    rows = np.random.default_rng(size).normal(size=(4, 3 * size, size))
    grams = rows.mT @ rows
    expected = np.linalg.inv(np.linalg.cholesky(grams).mT)
    with target_platform(platform):  # this selects the algorithm, which runs on the default device
        assert_allclose(jax.jit(jax.vmap(invert_cholesky))(grams), expected, atol=1e-12)
        assert_allclose(jax.jit(invert_cholesky)(grams[0]), expected[0], atol=1e-12)


def test_large_inverse_cholesky_factor_matches_numpy():
    rows = np.random.default_rng(0).normal(size=(900, 701))
    expected = np.linalg.inv(np.linalg.cholesky(rows.T @ rows).T)
    assert_allclose(jax.jit(invert_cholesky)(rows.T @ rows), expected, atol=1e-12)


def test_gram_matrix_from_tiles_is_the_whole_product():
    rows = np.random.default_rng(0).normal(size=(20, 401))
    actual = jax.jit(compute_gram_matrix)([rows[:, :1], rows[:, 1:]])
    assert_allclose(actual, rows.T @ rows, atol=1e-12)


def test_norms_hold_where_squares_overflow_or_underflow():
    units = np.array([1e300, 1e-300, 0])
    assert_allclose(jax.jit(compute_norm)(np.outer([3, 4], units)), 5 * units, rtol=1e-15)


def test_truncated_factor_gives_the_pseudoinverse():
    random = np.random.default_rng(0)
    factor = np.linalg.qr(random.normal(size=(9, 3)) @ random.normal(size=(3, 5)), mode="r")
    rotation, _, basis, rank = jax.jit(truncate_factor)(factor, np.full(5, 1e-12), np.ones(5))
    assert rank == 3
    assert_allclose(basis[:, :3] @ rotation[:, :3].T, np.linalg.pinv(factor, 1e-10), atol=1e-12)
