"""Statistics and fits through pickle and orbax, with x64 on or off at either end."""

import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.oracles import fit_exactly

pytestmark = pytest.mark.slow

X, y, weights, _ = jaxreg.make_problem(40, 2, condition=1e3)
X = X + 1e4
EXPECTED = fit_exactly(X, y, weights)[0]


def copy_by_pickle(tree, template, directory, restore_context):
    data = pickle.dumps(tree)
    with restore_context:
        return pickle.loads(data)


def copy_by_orbax(tree, template, directory, restore_context):
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(directory / "checkpoint", tree)
        with restore_context:
            return checkpointer.restore(directory / "checkpoint", item=template)


@pytest.mark.parametrize("copy", [copy_by_pickle, copy_by_orbax])
@pytest.mark.parametrize("restores_with_x64", [False, True])
@pytest.mark.parametrize("storage", ["NumPy", "JAX with x64", "JAX without x64"])
def test_stream_resumes_from_a_checkpoint(copy, restores_with_x64, storage, tmp_path):
    state = jaxreg.sufficient_stats(X[:20], y[:20], weights[:20]), jaxreg.fit(X, y, weights)
    template = jaxreg.sufficient_stats(X[:0], y[:0]), jaxreg.fit(X, -y, weights)
    with jax.enable_x64(storage == "JAX with x64"):
        saved = state if storage == "NumPy" else jax.device_put(state)
        stats, fit = copy(saved, template, tmp_path, jax.enable_x64(restores_with_x64))
    with jax.enable_x64(restores_with_x64):
        stats += jaxreg.sufficient_stats(X[20:], y[20:], weights[20:])
        rtol = 1e-12 if storage == "NumPy" else 1e-6
        assert_allclose(jaxreg.fit_stats(stats).coef, EXPECTED[1:], rtol=rtol)
        assert_allclose(fit.coef, EXPECTED[1:], rtol=rtol)
        rounding = rtol * np.abs(X * EXPECTED[1:]).max()
        assert_allclose(fit.predict(X), EXPECTED[0] + X @ EXPECTED[1:], atol=rounding)
        assert_allclose(jaxreg.infer(fit, weights_are="counts").nobs, weights.sum(), rtol=1e-6)


def test_standard_checkpointer_restores_a_batch_with_its_model(tmp_path):
    priors = jaxreg.Ridge(np.array([0.1, 1.0]))
    fits = jaxreg.fit_batch(X, y, prior=priors, in_axes={"prior": 0})
    state = {"fits": fits, "fit": fits[1], "stats": jaxreg.sufficient_stats(X, y)}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "checkpoint", state)
        template = jax.tree.map(np.zeros_like, state)
        restored = checkpointer.restore(tmp_path / "checkpoint", template)
    assert jax.tree.all(jax.tree.map(np.array_equal, restored, state))
