import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxreg
from tests.oracles import (
    fit_exactly,
    frequencies,
    get_estimates,
    record_compilations,
    solve_lstsq,
    x,
    y,
    z,
)

X = np.column_stack([x, z])
EXPECTED = fit_exactly(X, y, frequencies)[0]


def make_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


ARRAY_CONVERTERS = {
    "list": lambda array: array.tolist(),
    "integer": lambda array: array.astype(np.uint8),
    "object": lambda array: array.astype(object),
    "big-endian": lambda array: array.astype(">f8"),
    "fortran": np.asfortranarray,
    "strided": lambda array: array.repeat(2, 0)[::2],
    "read-only": make_read_only,
    "unmasked": np.ma.array,
}


@pytest.mark.parametrize("array_kind", ARRAY_CONVERTERS)
def test_every_kind_of_array_gives_the_float64_fit(array_kind):
    fit = jaxreg.fit(*map(ARRAY_CONVERTERS[array_kind], (X, y, frequencies)))
    assert type(fit.coef) is np.ndarray
    assert_allclose(get_estimates(fit), EXPECTED, rtol=1e-15)
    assert not jax.config.jax_enable_x64


def test_booleans_are_converted_to_numbers():
    assert_allclose(get_estimates(jaxreg.fit(z > 0, y, frequencies > 0)), [3, 0], atol=1e-15)


def test_memory_map_of_many_chunks_is_read_completely(tmp_path):
    features, target, weights, _ = jaxreg.make_problem(400_003, 2)
    np.save(tmp_path / "X.npy", features)
    fit = jaxreg.fit(np.load(tmp_path / "X.npy", mmap_mode="r"), target, weights)
    assert_allclose(get_estimates(fit), solve_lstsq(features, target, weights), rtol=1e-11)
    features[399_999, 1] = np.nan
    with pytest.raises(ValueError, match=r"X .*nan.*row 399,?999.*column 1"):
        jaxreg.fit(features, target, weights)


def test_no_features_give_the_weighted_mean():
    fit = jaxreg.fit(np.empty((5, 0)), y, frequencies)
    assert (fit.intercept, fit.noise_var) == pytest.approx((3.5, 1.45))


def test_one_row_is_fitted_by_the_intercept():
    with pytest.warns(jaxreg.RankWarning):
        fit = jaxreg.fit([[2.0, 3]], [7.0], [1.0])
    assert get_estimates(fit).tolist() == [7, 0, 0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"X": X + 1j}, "X .*complex"),
        ({"X": scipy.sparse.csr_array(X)}, "X .*sparse"),
        ({"y": np.ma.masked_equal(y, 2)}, "y .*masked"),
        ({"y": y.astype(str)}, "y .*(text|str)"),
        ({"y": np.array([1, 2, "3", 4, 5], object)}, "y .*'3'"),
        ({"y": [1, 2, None, 4, 5]}, "y .*None"),
        ({"X": x.astype("datetime64[D]")}, "X .*date"),
        ({"X": [[1, 2], [3]]}, "X .*rectangular"),
        ({"y": y[:4]}, r"y (?=.*\(5, 2\))(?=.*\(4,\))"),
        ({"weights": frequencies[:, None]}, r"weights(?=.*\(5,\))(?=.*\(5, 1\))"),
        ({"weights": frequencies * [1, 1, -1, 1, 1]}, r"weights.*-1\.0.*row 2"),
        ({"weights": frequencies * [1, np.inf, 1, 1, 1]}, "weights.*inf.*row 1"),
        ({"weights": 0 * frequencies}, r"weights.*\b(0|zero)\b"),
        ({"y": y * [1, 1, 1, np.nan, np.nan]}, "y .*nan.*row 3"),
        ({"X": X[:0], "y": y[:0], "weights": frequencies[:0]}, "X .*rows"),
        ({"prior": jaxreg.Ridge(-1e-3)}, "lam .*finite"),
        ({"prior": jaxreg.Ridge([1, 2, 3])}, r"lam(?=.*\(2,\))(?=.*\(3,\))"),
        ({"prior": 0.1}, r"prior.*0\.1"),
        ({"noise": "spherical"}, "noise.*spherical"),
        ({"solver": "newton"}, "solver.*newton"),
        ({"solver": jaxreg.Newton(coordinates="white")}, "coordinates.*'white'"),
        ({"solver": jaxreg.Optax(optax.adam(1), learning_rate=1)}, "learning_rate.*optax"),
        (
            {"noise": jaxreg.LogLinearNoise(x), "solver": jaxreg.ClosedForm()},
            "LogLinearNoise.*[Cc]losed",
        ),
    ],
)
def test_invalid_argument_raises_value_error(overrides, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.fit(**{"X": X, "y": y, "weights": frequencies} | overrides)


def test_jax_arrays_follow_the_x64_setting():
    fit = jaxreg.fit(jnp.asarray(X), y, frequencies)
    assert isinstance(fit.coef, jax.Array)
    assert fit.coef.dtype == np.float32
    assert_allclose(fit.predict(X), EXPECTED[0] + X @ EXPECTED[1:], rtol=1e-6)


@pytest.mark.parametrize("device", [None, jax.devices()[0]], ids=["uncommitted", "committed"])
def test_jax_arrays_give_jax_arrays_and_the_same_errors(device):
    data = jax.device_put([v.astype(np.float32) for v in (X, y, frequencies)], device)
    fit = jaxreg.fit(*data)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(fit))
    assert_allclose(fit.coef, EXPECTED[1:], rtol=1e-6)
    with pytest.raises(ValueError, match=r"weights.*-1"):
        jaxreg.fit(*data[:2], -data[2])


def test_array_captured_by_a_float32_trace_is_still_read_in_float64():
    captured_X = X + 0.1
    jax.jit(lambda v: v * captured_X)(1.0)
    assert_allclose(jaxreg.fit(captured_X, y, frequencies).coef, EXPECTED[1:], rtol=1e-14)


def test_result_shares_no_memory_with_inputs_or_later_results():
    lam = np.array(0.5)
    first = jaxreg.fit(X, y, frequencies, prior=jaxreg.Ridge(lam))
    before = pickle.dumps(first)
    lam[()] = 9
    jaxreg.fit(X + 1, -y, frequencies, prior=jaxreg.Ridge(lam))
    assert pickle.dumps(first) == before


def test_new_row_count_or_penalty_does_not_recompile():
    for n in (10, 1000):  # small and large row counts use different buffer sizes
        jaxreg.fit(*jaxreg.make_problem(n, 2).data, prior=jaxreg.Ridge(1.0))
    with record_compilations() as events:
        for n in (7, 300, 20_000):
            jaxreg.fit(*jaxreg.make_problem(n, 2).data, prior=jaxreg.Ridge(n))
        assert not events
        jax.jit(lambda v: v + 1)(0)
        assert events


def test_new_row_count_of_cpu_jax_arrays_does_not_recompile():
    problems = (jaxreg.make_problem(n, 2, dtype=np.float32).data for n in (10, 23))
    first, second = map(jax.device_put, problems)
    jaxreg.fit(*first)
    with record_compilations() as events:
        jaxreg.fit(*second)
    assert not events


def test_importing_loads_no_optional_package_and_changes_no_setting():
    script = """
import sys, jax
before = dict(jax.config.values)
import jaxreg
assert jax.config.values == before
print(*{"sklearn", "matplotlib", "formulaic", "pandas", "duckdb", "narwhals"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
