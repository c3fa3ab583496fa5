"""One-row updates in a `scan`, and the M-step of a mixture."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg
from benchmarks import peers
from benchmarks.specs import RuntimeCase, Workload

_SKIPPED_STEP_COUNT = 1000  # `RecursiveLS` differs until its diffuse start has decayed


def _make_rows(n: int, p: int, dtype: Any = np.float64) -> tuple[Any, Any]:
    jax.config.update("jax_enable_x64", dtype == np.float64)
    return jax.device_put(jaxreg.make_problem(n, p, dtype=dtype).data[:2])


@partial(jax.jit, static_argnames="fits_every_step")
def _scan_rows(X: Any, y: Any, fits_every_step: bool) -> Any:
    def add_row(stats: Any, row: Any) -> tuple[Any, Any]:
        stats += jaxreg.sufficient_stats(row[0][None], row[1][None])
        return stats, jaxreg.fit_stats(stats).coef if fits_every_step else None

    stats, coefs = jax.lax.scan(add_row, jaxreg.sufficient_stats(X[:0], y[:0]), (X, y))
    return coefs[_SKIPPED_STEP_COUNT:] if fits_every_step else jaxreg.fit_stats(stats).coef


@jax.jit
def _scan_outer_products(X: Any, y: Any) -> Any:
    def add_row(gram: Any, row: Any) -> tuple[Any, None]:
        values = jnp.hstack([1, *row])
        return gram + jnp.outer(values, values), None

    gram = jax.lax.scan(add_row, jnp.zeros((X.shape[1] + 2,) * 2), (X, y))[0]
    return jnp.linalg.solve(gram[:-1, :-1], gram[:-1, -1])[1:]


def build_update_workload(n: int, p: int) -> Workload:
    X, y = _make_rows(n, p)
    peer = {"scan of outer products": lambda: _scan_outer_products(X, y)}
    return Workload(lambda: _scan_rows(X, y, False), peer)


def build_recursive_fit_workload(n: int, p: int) -> Workload:
    import statsmodels.api as sm

    X, y = _make_rows(n, p)
    design, targets = sm.add_constant(np.asarray(X)), np.asarray(y)

    def run_peer() -> Any:
        coefs = sm.RecursiveLS(targets, design).fit().recursive_coefficients.filtered
        return coefs[1:, _SKIPPED_STEP_COUNT:].T

    return Workload(lambda: _scan_rows(X, y, True), {"statsmodels RecursiveLS": run_peer}, 1e-6)


def build_m_step_workload(component_count: int, n: int, p: int, dtype: Any) -> Workload:
    X, y = _make_rows(n, p, dtype)
    logits = np.random.default_rng(0).normal(size=(component_count, n)).astype(dtype)
    data = X, y, jax.nn.softmax(logits, axis=0)

    def fit_component(*data: Any) -> tuple[Any, Any]:
        fit = jaxreg.fit(*data)
        return fit.coef, fit.noise_var

    def compile_step(function: Any) -> Any:
        step = jax.jit(jax.vmap(function, (None, None, 0)))
        return lambda: jax.block_until_ready(step(*data))[0]

    peer = {"vmap normal equations": compile_step(peers.solve_normal_equations_in_jax)}
    return Workload(compile_step(fit_component), peer, 1e-3 if dtype == np.float32 else 1e-8)


CASES = [
    RuntimeCase("one-row updates 100,000 × 8", partial(build_update_workload, 100_000, 8), 1),
    RuntimeCase(
        "one-row updates and fits 100,000 × 8",
        partial(build_recursive_fit_workload, 100_000, 8),
        10,
        ("statsmodels",),
    ),
    *(
        RuntimeCase(
            f"M-step 32 × 200,000 × 10{label}",
            partial(build_m_step_workload, 32, 200_000, 10, dtype),
            10,
        )
        for label, dtype in [("", np.float64), (", float32", np.float32)]
    ),
]
