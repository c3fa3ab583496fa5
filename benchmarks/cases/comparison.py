"""`trace` and `compare`, against the optax loops that one would write."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxreg
from benchmarks.peers import compute_blocked_gram
from benchmarks.specs import RuntimeCase, Workload

LEARNING_RATE = 0.01
PEER_LABEL = "jitted lax.scan of optax"


def _scan_adam(compute_loss, p, learning_rate, steps, every=1):
    """Return the coefficients and the objective at every `every`-th step."""
    adam = optax.adam(learning_rate)

    def take_step(carry, t):
        value, gradient = jax.value_and_grad(compute_loss)(carry[0], t)
        updates, state = adam.update(gradient, carry[1])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), (params[0], value)

    def take_steps(carry, step_numbers):
        carry, (coefs, values) = jax.lax.scan(take_step, carry, step_numbers)
        return carry, (coefs[-1], values[-1])

    params, step_numbers = (jnp.zeros(p), jnp.zeros(()), jnp.zeros(())), jnp.arange(steps)
    if every == 1:
        return jax.lax.scan(take_step, (params, adam.init(params)), step_numbers)[1]
    return jax.lax.scan(take_steps, (params, adam.init(params)), step_numbers.reshape(-1, every))[1]


def _compute_loss(mean_square, log_var):
    return (math.log(2 * math.pi) + log_var + mean_square * jnp.exp(-log_var)) / 2


def _run_on_rows(X, y, weights, learning_rate, *, steps, every=1, batch_size=None, key=None):
    n, shares = len(y), weights / weights.sum()

    def compute_loss(params, t):
        (coef, intercept, log_var), rows, sampling_fraction = params, slice(None), 1
        if batch_size:
            rows = jax.random.randint(jax.random.fold_in(key, t), (batch_size,), 0, n, "int32")
            sampling_fraction = batch_size / n
        squares = (y[rows] - X[rows] @ coef - intercept) ** 2
        return shares[rows] @ _compute_loss(squares, log_var) / sampling_fraction

    return _scan_adam(compute_loss, X.shape[1], learning_rate, steps, every)


@jax.jit(static_argnums=2)
def _run_on_gram(gram, learning_rate, steps):
    def compute_loss(params, t):
        coef, intercept, log_var = params
        loadings = jnp.concatenate([intercept[None], coef, -jnp.ones(1)])
        return _compute_loss(loadings @ gram @ loadings / gram[0, 0], log_var)

    return _scan_adam(compute_loss, len(gram) - 2, learning_rate, steps)


def _compile_peer(function, *arguments):
    """Return a call on device-resident arguments, which gives the coefficients."""
    compiled = jax.jit(function)
    with jax.enable_x64(True):
        arguments = jax.device_put(arguments)

    def run_peer():
        with jax.enable_x64(True):
            return np.asarray(compiled(*arguments)[0])

    return run_peer


def _build_trace_call(data, solver, **options):
    init = jaxreg.Params(np.zeros(data[0].shape[-1]), 0.0, 0.0)
    return lambda: jaxreg.trace(*data, solver=solver, init=init, **options).params.coef[..., 1:, :]


def _make_adam(learning_rate=LEARNING_RATE):
    return jaxreg.Optax(optax.adam, learning_rate=learning_rate, coordinates="raw")


def build_full_batch_workload(n, p, steps=1000):
    data = jaxreg.make_problem(n, p).data
    run_peer = _compile_peer(functools.partial(_run_on_rows, steps=steps), *data, LEARNING_RATE)
    return Workload(_build_trace_call(data, _make_adam(), steps=steps), {PEER_LABEL: run_peer})


def build_jitted_workload(n, p, steps=1000):
    """The jitted call returns the whole `Trace`, so that XLA drops none of its measures."""
    data, init = jaxreg.make_problem(n, p).data, jaxreg.Params(np.zeros(p), 0.0, 0.0)
    compiled = jax.jit(functools.partial(jaxreg.trace, solver=_make_adam(), steps=steps, init=init))
    with jax.enable_x64(True):
        data = jax.device_put(data)

    def run_jaxreg():
        with jax.enable_x64(True):
            return np.asarray(compiled(*data).params.coef)[1:]

    return Workload(run_jaxreg, build_full_batch_workload(n, p, steps).peers)


def build_gram_workload(n, p, steps=1000):
    data = jaxreg.make_problem(n, p).data

    def run_peer():
        with jax.enable_x64(True):
            return np.asarray(_run_on_gram(compute_blocked_gram(*data), LEARNING_RATE, steps)[0])

    return Workload(
        _build_trace_call(data, _make_adam(), steps=steps),
        {"blocked Gram matrix, then a scan of optax": run_peer},
    )


def build_mini_batch_workload(n, p, batch_size, steps=10_000, every=100):
    data, key = jaxreg.make_problem(n, p).data, jax.random.key(0)
    solver = jaxreg.MiniBatch(_make_adam(), batch_size, key)
    run = functools.partial(_run_on_rows, steps=steps, every=every, batch_size=batch_size, key=key)
    return Workload(
        _build_trace_call(data, solver, steps=steps, every=every),
        {PEER_LABEL: _compile_peer(run, *data, LEARNING_RATE)},
    )


def build_sweep_workload(n, p, rate_count, problem_count, steps=500):
    data = jaxreg.make_problem(n, p, batch=problem_count).data
    rates = np.geomspace(LEARNING_RATE / 10, LEARNING_RATE, rate_count)
    sweep = jax.vmap(functools.partial(_run_on_rows, steps=steps), (None, None, None, 0))
    return Workload(
        _build_trace_call(data, _make_adam(rates), steps=steps, in_axes=0),
        {f"vmapped, {PEER_LABEL}": _compile_peer(jax.vmap(sweep, (0, 0, 0, None)), *data, rates)},
    )


def _make_case(name, target, build_workload, *sizes):
    return RuntimeCase(f"trace, {name}", functools.partial(build_workload, *sizes), target)


CASES = [
    _make_case("1,000 Adam steps, 100,000 × 20", 150, build_full_batch_workload, 100_000, 20),
    _make_case("1,000 Adam steps, 12,347 × 7", 2, build_full_batch_workload, 12_347, 7),
    _make_case("1,000 Adam steps, 200 × 5", 1, build_full_batch_workload, 200, 5),
    _make_case("jitted, 1,000 Adam steps, 200 × 5", 1, build_jitted_workload, 200, 5),
    _make_case("against a Gram loop, 100,000 × 20", 1, build_gram_workload, 100_000, 20),
    _make_case("10,000 steps on 64 of 100,000 × 20", 1, build_mini_batch_workload, 100_000, 20, 64),
    _make_case("10,000 steps on 13 of 12,347 × 7", 1, build_mini_batch_workload, 12_347, 7, 13),
    _make_case("32 rates × 32 problems of 200 × 5", 2, build_sweep_workload, 200, 5, 32, 32),
    _make_case("9 rates × 3 problems of 3,011 × 13", 2, build_sweep_workload, 3011, 13, 9, 3),
]
