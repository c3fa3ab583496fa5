import numpy as np
import pytest

import jaxreg


def test_problem_has_the_requested_condition_noise_and_weight_spread():
    X, y, weights, truth = jaxreg.make_problem(
        20_000, 4, condition=1e3, noise=0.1, weight_spread=50
    )
    assert np.linalg.cond(X) == pytest.approx(1e3, rel=0.05)
    assert np.std(y - truth.intercept - X @ truth.coef) == pytest.approx(0.1, rel=0.05)
    assert weights.max() / weights.min() == pytest.approx(50, rel=0.05)


def test_seed_determines_a_multi_target_batch():
    first, repeated, other = (
        jaxreg.make_problem(9, 4, targets=3, batch=2, seed=seed) for seed in (1, 1, 2)
    )
    assert (first.y.shape, first.truth.coef.shape) == ((2, 9, 3), (2, 4, 3))
    assert np.array_equal(first.y, repeated.y)
    assert not np.array_equal(first.y, other.y)
