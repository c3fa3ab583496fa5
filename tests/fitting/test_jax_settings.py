"""Fits under JAX's strict settings and transformations, and their effects on the process."""

import functools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.oracles import record_compilations, solve_lstsq

BATCH = jaxreg.make_problem(20, 3, batch=4, dtype=np.float32).data
EXPECTED_COEF = np.array([solve_lstsq(*problem)[1:] for problem in zip(*BATCH, strict=True)])
STRICT_SETTINGS = {
    "dtype promotion": functools.partial(jax.numpy_dtype_promotion, "strict"),
    "rank promotion": functools.partial(jax.numpy_rank_promotion, "raise"),
    "transfer guard": functools.partial(jax.transfer_guard, "disallow"),
    "debug_nans": functools.partial(jax.debug_nans, True),
    "tracer leaks": jax.checking_leaks,
}


def run_script(directory, source, arguments=("script.py",)):
    """Write `source` to script.py in `directory`, and run Python there with `arguments`."""
    (directory / "script.py").write_text(textwrap.dedent(source))
    environment = os.environ | {"PYTHONPATH": str(Path(jaxreg.__file__).parents[1])}
    process = subprocess.run(
        [sys.executable, *arguments], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("setting", STRICT_SETTINGS)
def test_fits_run_under_a_strict_setting(setting):
    batch, problem = jax.device_put((BATCH, [array[0] for array in BATCH]))
    with STRICT_SETTINGS[setting]():
        single_fits = jaxreg.fit(*problem), jaxreg.fit_stats(jaxreg.sufficient_stats(*problem))
        batch_fits = jaxreg.fit_batch(*batch), jax.jit(jax.vmap(jaxreg.fit))(*batch)
    for fit in single_fits:
        assert_allclose(fit.coef, EXPECTED_COEF[0], rtol=1e-4)
    for fits in batch_fits:
        assert_allclose(fits.coef, EXPECTED_COEF, rtol=1e-4)


@pytest.mark.slow
def test_fit_carried_by_scan_can_gain_a_precision():
    X, y, precision = (array[0] for array in BATCH)

    def refit(_, precision):
        return jaxreg.fit(X, y, precision=precision), None

    initial_fit = jaxreg.fit(jnp.asarray(X), jnp.asarray(y))
    final_fit, _ = jax.lax.scan(refit, initial_fit, jnp.stack([precision**2, precision]))
    assert_allclose(final_fit.coef, EXPECTED_COEF[0], rtol=1e-4)


@pytest.mark.slow
def test_fit_runs_inside_shard_map(tmp_path):
    source = """
        import jax
        import numpy as np

        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)
        import jaxreg

        X = np.random.default_rng(0).normal(size=(6, 20, 2))
        mesh, spec = jax.make_mesh((2,), ("batch",)), jax.P("batch")
        data = jax.device_put((X, X @ [2, 3]), jax.NamedSharding(mesh, spec))
        fit_shards = jax.shard_map(jax.vmap(jaxreg.fit), mesh=mesh, in_specs=spec, out_specs=spec)
        fits = jax.jit(fit_shards)(*data)
        assert np.all(fits.ok) and np.allclose(np.asarray(fits.coef), [2, 3], atol=1e-4)
    """
    run_script(tmp_path, source)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [["script.py"], ["-m", "project.train"]], ids=["script", "-m"]
)
def test_first_use_of_jaxreg_can_be_inside_a_trace(tmp_path, arguments):
    """With -m, jaxreg is imported while `sys.argv[0]` is "-m"; otherwise, within the trace."""
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "__init__.py").write_text("import jaxreg\n")
    (tmp_path / "project" / "train.py").write_text("import script\n")
    source = """
        import jax
        import numpy as np

        def fit_coef(X, y):
            import jaxreg

            return jaxreg.fit(X, y).coef

        X = np.random.default_rng(0).normal(size=(3, 9, 2))
        assert np.allclose(jax.jit(jax.vmap(fit_coef))(X, X @ [2, 3]), [2, 3], atol=1e-4)
        coef = fit_coef(X[0], X[0] @ [2, 3])
        assert type(coef) is np.ndarray and np.allclose(coef, [2, 3], rtol=1e-12, atol=0)
    """
    run_script(tmp_path, source, arguments)


@pytest.mark.slow
def test_concurrent_fits_do_not_change_blas_thread_counts(tmp_path):
    source = """
        from concurrent.futures import ThreadPoolExecutor

        import numpy as np
        import scipy.linalg
        import threadpoolctl

        import jaxreg

        def get_thread_counts():
            return {pool["filepath"]: pool["num_threads"] for pool in controller.info()}

        def fit_and_get_thread_counts(index):
            jaxreg.fit(X, np.cos(X[:, index % 8]))
            return get_thread_counts()

        X = np.random.default_rng(0).normal(size=(200_000, 8))
        controller = threadpoolctl.ThreadpoolController()
        expected = get_thread_counts()
        with ThreadPoolExecutor(4) as executor:
            snapshots = list(executor.map(fit_and_get_thread_counts, range(100)))
        assert all(actual == expected for actual in [*snapshots, get_thread_counts()])
    """
    run_script(tmp_path, source)


def test_fit_batch_does_not_read_numpy_input_after_returning():
    """JAX aliases a 64-byte-aligned NumPy buffer on a CPU, and dispatches asynchronously."""
    batch_size, alignment = 2000, 64
    X, y, weights = (np.repeat(array[:1], batch_size, axis=0) for array in BATCH)
    storage = np.empty(X.nbytes + alignment, np.uint8)
    buffer = np.ndarray(X.shape, X.dtype, storage, offset=-storage.ctypes.data % alignment)
    device_y = jnp.asarray(y)
    for _ in range(20):
        buffer[:] = X
        fits = jaxreg.fit_batch(buffer, device_y, weights)
        buffer *= 2
        assert_allclose(fits.coef, np.tile(EXPECTED_COEF[0], (batch_size, 1)), rtol=1e-3)


@pytest.mark.slow
def test_batches_and_cross_checks_share_programs_between_row_counts():
    def fit_and_check(row_count):
        X, y, _ = jaxreg.make_problem(row_count, 3, batch=50).data
        jaxreg.fit_batch(X, y)
        assert jaxreg.cross_check(jaxreg.fit(X[0], y[0]), X[0], y[0]).ok

    fit_and_check(40)
    with record_compilations() as events:
        for row_count in range(41, 53):
            fit_and_check(row_count)
    assert len(events) <= 6
