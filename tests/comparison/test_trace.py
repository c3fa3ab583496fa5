import math

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import MiniBatch, Newton, Optax, Status
from jaxreg.comparison import recording

X, y, weights = DATA = jaxreg.make_problem(40, 2, condition=3).data
RAW_ADAM = Optax(optax.adam, learning_rate=0.05, coordinates="raw")


def compute_reference_objective(theta, X, y, weights, lam=0.0):
    """Return the summed objective at theta = (w, b, log σ²)."""
    squares = (y - X @ theta[:-2] - theta[-2]) ** 2 + lam * jnp.sum(theta[:-2] ** 2)
    return weights @ (math.log(2 * math.pi) + theta[-1] + squares * jnp.exp(-theta[-1])) / 2


def run_reference_adam(loss, theta, steps):
    adam = optax.adam(0.05)

    def take_step(carry, t):
        value, gradient = jax.value_and_grad(loss)(carry[0], t)
        updates, state = adam.update(gradient, carry[1])
        return (carry[0] + updates, state), (carry[0], value, jnp.linalg.norm(gradient))

    return jax.lax.scan(take_step, (theta, adam.init(theta)), np.arange(steps + 1))[1]


def stack_params(params):
    return np.column_stack([params.coef, params.intercept, params.log_var])


def make_initial_theta():
    mean = np.average(y, weights=weights)
    return np.array([0, 0, mean, np.log(np.average((y - mean) ** 2, weights=weights))])


def test_raw_iterates_are_those_of_an_optax_loop_over_the_rows():
    init = jaxreg.Params(np.zeros(2), 0.0, 0.0)
    run = jaxreg.trace(*DATA, solver=RAW_ADAM, steps=150, init=init)
    with jax.enable_x64(True):
        thetas, values, norms = run_reference_adam(
            lambda theta, _: compute_reference_objective(theta, *DATA) / weights.sum(),
            np.zeros(4),
            150,
        )
    assert type(run.gap) is np.ndarray
    assert_allclose(stack_params(run.params), thetas, rtol=0, atol=1e-12)
    assert_allclose(run.objective, values, rtol=1e-12)
    assert_allclose(run.gradient_norm, norms, atol=1e-11)
    assert_array_equal(run.evaluations, np.arange(151))
    assert not run.passes.any()


def test_gap_is_accurate_below_the_rounding_error_of_the_objective():
    run = jaxreg.trace(*DATA, solver=Optax(optax.adam, learning_rate=0.05), steps=450, every=30)
    with mpmath.workdps(60):
        sqrt_weights = mpmath.diag([mpmath.sqrt(w) for w in weights])
        A = sqrt_weights * mpmath.matrix(np.column_stack([X, np.ones(len(y))]))
        b, weight_sum = sqrt_weights * mpmath.matrix(y), mpmath.fsum(weights)
        minimum_mse = mpmath.qr_solve(A, b)[1] ** 2 / weight_sum

        def compute_gap(theta):
            mean_square = mpmath.norm(A * mpmath.matrix(theta[:-1]) - b) ** 2 / weight_sum
            return (
                float(theta[-1] + mean_square / mpmath.exp(theta[-1]) - mpmath.log(minimum_mse) - 1)
                / 2
            )

        expected = np.array([compute_gap(theta) for theta in stack_params(run.params)])
    assert expected.min() < 1e-19
    assert_allclose(run.gap, expected, rtol=1e-3)
    assert_allclose(run.gap[expected > 1e-12], expected[expected > 1e-12], rtol=1e-7)
    assert_allclose(
        run.objective, (np.log(2 * np.pi * float(minimum_mse)) + 1) / 2 + expected, rtol=1e-13
    )


def test_errors_are_distances_in_fitted_values_and_in_variance():
    run = jaxreg.trace(*DATA, solver=RAW_ADAM, steps=20)
    A, sqrt_weights = np.column_stack([X, np.ones(len(y))]), np.sqrt(weights)
    optimum, squares = np.linalg.lstsq(A * sqrt_weights[:, None], y * sqrt_weights)[:2]
    mean_squared_distance = np.average(
        ((stack_params(run.params)[:, :-1] - optimum) @ A.T) ** 2, axis=1, weights=weights
    )
    assert_allclose(
        run.coef_error, np.sqrt(mean_squared_distance / np.exp(make_initial_theta()[-1]))
    )
    assert_allclose(run.noise_error, abs(np.exp(run.params.log_var) * weights.sum() / squares - 1))
    assert_allclose(run.optimum.coef, optimum[:2])


@pytest.mark.parametrize(("steps", "every"), [(2500, 7), (2500, 2000), (5, 10), (0, 3)])
def test_thinned_trace_matches_the_full_trace(steps, every):
    full = jaxreg.trace(*DATA, solver=RAW_ADAM, steps=2500)
    thinned = jaxreg.trace(*DATA, solver=RAW_ADAM, steps=steps, every=every)
    recorded_steps = sorted({*range(0, steps, every), steps})
    assert thinned.steps.tolist() == thinned.evaluations.tolist() == recorded_steps
    assert_array_equal(thinned.params.coef, full.params.coef[recorded_steps])


def test_new_row_count_steps_rate_and_tolerance_do_not_recompile(caplog):
    jaxreg.trace(*DATA, solver=RAW_ADAM, steps=3)
    other = Optax(optax.adam, learning_rate=0.3, tol=1e-3, coordinates="raw")
    with jax.log_compiles():
        jaxreg.trace(X[:31], y[:31], weights[:31], solver=other, steps=3000, every=2)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0)
        assert "Compiling" in caplog.text


def test_mini_batches_follow_a_loop_over_the_documented_draws():
    batch_size, key, lam = 300, jax.random.key(3), 0.2  # large, so that 60 steps span several draws
    padded_data = np.vstack([X, [np.nan, 0]]), np.append(y, 0), np.append(weights, 0)
    run = jaxreg.trace(
        *padded_data, solver=MiniBatch(RAW_ADAM, batch_size, key), steps=60, prior=jaxreg.Ridge(lam)
    )

    def loss(theta, t):
        row_indices = jax.random.randint(jax.random.fold_in(key, t), (batch_size,), 0, 41, "int32")
        batch = (jnp.asarray(np.nan_to_num(array))[row_indices] for array in padded_data)
        return compute_reference_objective(theta, *batch, lam) * 41 / batch_size / weights.sum()

    with jax.enable_x64(True):
        thetas = np.asarray(run_reference_adam(loss, make_initial_theta(), 60)[0])
        final_objective = float(compute_reference_objective(thetas[-1], *DATA, lam)) / weights.sum()
    assert_allclose(stack_params(run.params), thetas, rtol=0, atol=1e-11)
    assert_allclose(run.objective[-1], final_objective)
    assert_allclose(run.passes, np.arange(61) * batch_size / 41)


@pytest.mark.slow
def test_mean_mini_batch_step_is_the_full_gradient_step():
    solver = jaxreg.GradientDescent(learning_rate=1.0, coordinates="raw")
    keys = jax.random.split(jax.random.key(0), 4000)
    run = jaxreg.trace(*DATA, solver=MiniBatch(solver, 4, keys), steps=1)
    residuals = y - make_initial_theta()[2]
    expected = np.average(X * residuals[:, None], axis=0, weights=weights) / np.exp(
        make_initial_theta()[3]
    )
    coef_updates = run.params.coef[:, 1]
    assert run.axes == ("seed",)
    assert (
        abs(coef_updates.mean(axis=0) - expected) < 4 * coef_updates.std(axis=0) / np.sqrt(4000)
    ).all()


@pytest.mark.slow
def test_custom_optimizer_runs_under_jit_from_init_on_two_targets():
    halving = optax.stateless(lambda _, params: jax.tree.map(lambda array: -array / 2, params))
    init = jaxreg.Params(np.ones((2, 2)), np.array([2.0, 4]), np.array([[1.0, 0], [0.5, 2]]))
    X, Y, _ = jaxreg.make_problem(40, 2, targets=2, dtype=np.float32).data
    solver = Optax(halving, coordinates="raw")
    run = jax.jit(lambda Y: jaxreg.trace(X, Y, solver=solver, steps=3, every=2, init=init))(Y)
    flat = np.hstack([np.reshape(array, (3, -1)) for array in jax.tree.leaves(run.params)])
    assert_allclose(flat, np.outer([1, 1 / 4, 1 / 8], ravel_pytree(init)[0]), atol=1e-5)
    assert run.status == Status.MAX_STEPS


@pytest.mark.slow
def test_model_without_features_converges_to_the_weighted_mean():
    init = jaxreg.Params(np.zeros(0), 0.0, 0.0)
    run = jaxreg.trace(X[:, :0], y, weights, solver=RAW_ADAM, steps=600, init=init)
    assert_allclose(run.params.intercept[run.arrival], np.average(y, weights=weights))


def test_divergence_is_recorded_and_not_raised():
    solver = Optax(optax.adam, learning_rate=1e4, coordinates="raw")
    run = jaxreg.trace(*DATA, solver=solver, steps=20)
    assert (run.status, run.arrival) == (Status.DIVERGED, -1)
    assert np.isfinite(run.gap[0])


def test_long_run_shows_progress_unless_disabled(monkeypatch, capsys):
    jaxreg.trace(*DATA, solver=RAW_ADAM)
    monkeypatch.setattr(recording, "PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(recording, "_MAX_ROUND_SECONDS", 0)
    jaxreg.trace(*DATA, solver=RAW_ADAM, steps=3000, progress=False)
    assert capsys.readouterr().err == ""
    jaxreg.trace(*DATA, solver=RAW_ADAM, steps=3000)
    assert "/3000" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"steps": -1}, "steps.*-1"),
        ({"every": 0.5}, r"every.*0\.5"),
        ({"solver": jaxreg.ClosedForm()}, "ClosedForm.*iterative"),
        ({"solver": MiniBatch(RAW_ADAM, 8, 0)}, "key.*0"),
        ({"solver": MiniBatch(RAW_ADAM, 0, None)}, "size.*0"),
        ({"solver": Optax(optax.adam, np.ones((2, 2)))}, r"learning_rate.*\(2, 2\)"),
        ({"weights": -weights}, "weights.*row 0"),
        ({"weights": 0 * weights}, r"weights.*\b(0|zero)\b"),
        ({"X": np.zeros((3, 40, 2))}, "in_axes"),
        ({"in_axes": {"y": 1}}, "y .*axis 1"),
        ({"X": np.zeros((40, 5000)), "solver": Newton()}, "Newton.*4,?096"),
    ],
)
def test_invalid_argument_raises_value_error(overrides, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.trace(**{"X": X, "y": y, "weights": weights, "solver": RAW_ADAM} | overrides)
