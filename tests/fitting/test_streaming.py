import pickle

import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose

import jaxreg
from tests.oracles import fit_exactly, frequencies, get_estimates, solve_lstsq, x, y

X, Y, weights, _ = jaxreg.make_problem(40, 2, condition=1e3)
X = X + 1e9 + 50 * (np.arange(40) // 20)[:, None]
EXPECTED, VARIANCE = fit_exactly(X, Y, weights)


@given(st.lists(st.integers(0, 40), max_size=12), st.randoms())
def test_chunks_of_any_size_merge_in_any_order(split_indices, rng):
    chunk_indices = np.split(np.arange(40), sorted(split_indices))
    chunk_stats = [
        jaxreg.sufficient_stats(X[rows], Y[rows], weights[rows]) for rows in chunk_indices
    ]
    while len(chunk_stats) > 1:
        rng.shuffle(chunk_stats)
        chunk_stats.append(chunk_stats.pop() + chunk_stats.pop())
    fit = jaxreg.fit_stats(pickle.loads(pickle.dumps(chunk_stats[0])))
    assert_allclose([*get_estimates(fit), fit.noise_var], [*EXPECTED, VARIANCE], rtol=1e-9)


def test_collinearity_is_detected_after_a_thousand_merges():
    column, target = np.random.default_rng(0).normal(size=(2, 1000, 3))
    stats = sum(
        map(
            jaxreg.sufficient_stats,
            column[..., None] * [1, 0.3],
            target,
            1 + 0 * target,
            strict=True,
        )
    )
    with pytest.warns(jaxreg.RankWarning):
        assert jaxreg.fit_stats(stats).rank == 2


def test_statistics_support_any_model():
    stats = jaxreg.sufficient_stats(x[:2], y[:2], frequencies[:2]) + jaxreg.sufficient_stats(
        x[2:], y[2:], frequencies[2:]
    )
    fit = jaxreg.fit_stats(stats, intercept=False, prior=jaxreg.Ridge(0.5), solver=jaxreg.Newton())
    coef, variance = fit_exactly(x, y, frequencies, 0.5, intercept=False)
    assert_allclose([*get_estimates(fit), fit.noise_var], [0, *coef, variance], rtol=1e-10)


def test_diagonal_noise_storage_is_linear_in_the_target_count():
    features, targets, counts, _ = jaxreg.make_problem(30, 2, targets=500)
    halves = (slice(15), slice(15, None))
    stats = sum(
        jaxreg.sufficient_stats(features[rows], targets[rows], counts[rows], noise="diagonal")
        for rows in halves
    )
    assert sum(leaf.size for leaf in jax.tree.leaves(stats)) < 25 * 500
    fit = jaxreg.fit_stats(stats, noise="diagonal")
    assert_allclose(fit.coef, solve_lstsq(features, targets, counts)[1:], atol=1e-12)
    assert_allclose(fit.noise_var, np.average((targets - fit.predict(features)) ** 2, 0, counts))
    with pytest.raises(ValueError, match=r"noise=.diagonal"):
        jaxreg.fit_stats(stats)


def test_invalid_or_mismatched_chunks_are_rejected():
    with pytest.raises(ValueError, match=r"weights.*-1"):
        jaxreg.sufficient_stats(x, y, -frequencies)
    with pytest.raises(ValueError, match=r"\b1 feature.*\b2 features"):
        jaxreg.sufficient_stats(x, y, frequencies) + jaxreg.sufficient_stats(X, Y, weights)
