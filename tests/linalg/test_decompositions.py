import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxreg.linalg.decompositions import compute_eigh, compute_svd
from jaxreg.runtime.chunking import target_platform

pytestmark = pytest.mark.usefixtures("x64")
MATRICES = np.random.default_rng(0).normal(size=(2, 3, 4, 4))


def test_nested_batches_match_numpy():
    singular_values = jax.jit(jax.vmap(jax.vmap(compute_svd)))(MATRICES)[1]
    assert_allclose(singular_values, np.linalg.svdvals(MATRICES))


def test_nested_batches_reach_cusolver_in_chunks_below_its_limit():
    traced = jax.jit(jax.vmap(jax.vmap(compute_eigh))).trace(np.zeros((300, 200, 2, 2)))
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    sizes = [int(size) for size in re.findall(r"syevd.*?: \(tensor<(\d+)x2x2x", program)]
    assert sizes
    assert max(sizes) < 32_000


def test_svd_is_repeated_with_another_algorithm_if_it_does_not_converge(monkeypatch):
    original_svd = jax.lax.linalg.svd

    def fail_by_default(matrix, *, algorithm=None, **options):
        return original_svd(matrix if algorithm else matrix * np.nan, **options)

    monkeypatch.setattr(jax.lax.linalg, "svd", fail_by_default)
    with target_platform("cuda"):
        singular_values = jax.jit(lambda matrix: compute_svd(matrix)[1])(MATRICES[0, 0])
    assert_allclose(singular_values, np.linalg.svdvals(MATRICES[0, 0]))
