"""The cost of `compare` beyond its solvers' steps: `python -m benchmarks.compare_overhead`.

The first call is measured against compiling and running hand-written loops for the same solvers,
each in a new process. A warm call is measured against the sum of its own `ms` column.
"""

import importlib
import time
import timeit

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxreg
from benchmarks.isolation import run_in_new_process

SHAPE = 200, 5


def _build_peer_loops(X, y, weights):
    design, shares = jnp.column_stack([X, jnp.ones_like(y)]), weights / weights.sum()

    def compute_loss(x):
        return (x[-1] + shares @ (y - design @ x[:-1]) ** 2 * jnp.exp(-x[-1])) / 2

    def backtrack(x, direction):
        value, slope = jax.jvp(compute_loss, (x,), (direction,))

        def is_too_long(size):
            return (compute_loss(x + size * direction) > value + size * slope / 10) & (size > 1e-9)

        return x + jax.lax.while_loop(is_too_long, lambda size: size / 2, 1.0) * direction

    def step_newton(x, state):
        curvatures, axes = jnp.linalg.eigh(jax.hessian(compute_loss)(x))
        return backtrack(x, -axes @ (jax.grad(compute_loss)(x) @ axes / abs(curvatures))), state

    def run_loop(take_step, state, step_count):
        def record(carry, _):
            return take_step(*carry), (carry[0], compute_loss(carry[0]))

        return jax.lax.scan(record, (start, state), length=step_count)[1]

    def run_optax(optimizer, step_count):
        def take_step(x, state):
            value, grad = jax.value_and_grad(compute_loss)(x)
            updates, state = optimizer.update(
                grad, state, x, value=value, grad=grad, value_fn=compute_loss
            )
            return x + updates, state

        return run_loop(take_step, optimizer.init(start), step_count)

    start = jnp.zeros(design.shape[1] + 1)
    return [
        lambda: jnp.linalg.solve((design.T * shares) @ design, (design.T * shares) @ y),
        lambda: run_loop(lambda x, _: (backtrack(x, -jax.grad(compute_loss)(x)), None), None, 100),
        lambda: run_loop(step_newton, None, 20),
        lambda: run_optax(optax.adam(0.01), 2000),
        lambda: run_optax(optax.lbfgs(), 50),
    ]


def measure_first_call(use_peer: bool) -> dict[str, float]:
    """Return durations in seconds. Imports and the start of the backend are excluded."""
    jax.config.update("jax_enable_compilation_cache", False)
    jax.config.update("jax_enable_x64", True)
    importlib.import_module("jaxreg.comparison.compare")
    data = jaxreg.make_problem(*SHAPE).data
    jax.jit(jnp.sin)(1.0)
    start = time.perf_counter()
    if use_peer:
        for i in range(5):
            jax.block_until_ready(jax.jit(lambda *data, i=i: _build_peer_loops(*data)[i]())(*data))
        return {"first": time.perf_counter() - start}
    jaxreg.compare(*data)
    first_seconds = time.perf_counter() - start
    return {
        "first": first_seconds,
        "warm": np.median(timeit.repeat(lambda: jaxreg.compare(*data), number=1, repeat=21)),
        "column": np.median([sum(jaxreg.compare(*data).columns["seconds"]) for _ in range(21)]),
    }


if __name__ == "__main__":
    from benchmarks.compare_overhead import measure_first_call as measure  # picklable by name

    actual, peer = (run_in_new_process(measure, use_peer) for use_peer in (False, True))
    print(f"first call: {actual['first']:.2f} s; hand-written loops: {peer['first']:.2f} s")
    print(f"warm call: {1e3 * actual['warm']:.1f} ms; ms column: {1e3 * actual['column']:.1f} ms")
