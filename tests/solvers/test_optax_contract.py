"""Every optax optimizer must take the steps of a plain loop over the rows."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from optax import contrib

import jaxreg

pytestmark = pytest.mark.usefixtures("x64")

STEP_COUNT, LEARNING_RATE = 12, 0.05
rng = np.random.default_rng(0)
X = rng.normal(size=(60, 4))
Y = X @ rng.normal(size=(4, 2)) + 3 + rng.normal(size=(60, 2))
# Matrices and a vector, with exact zeros, on which LAMB and its relatives branch.
MATRIX_START = jaxreg.Params(rng.normal(size=(4, 2)) / 10, np.zeros(2), np.eye(2))
VECTOR_START = jaxreg.Params(np.full(4, 0.1), np.array(0.0), np.array(1.0))


def list_optimizer_factories():
    """Return each function of optax and optax.contrib that takes a learning rate."""
    functions = {
        name: function
        for module in (optax, contrib)
        for name, function in vars(module).items()
        if callable(function) and not name.startswith(("_", "scale_by_")) and name.islower()
    }
    return {
        name: function
        for name, function in functions.items()
        if next(iter(inspect.signature(function).parameters), "").endswith("learning_rate")
    }


def mask_matrices(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def label_params(params):
    return jaxreg.Params("mean", "mean", "noise")


ADAM, SGD, CLIP = optax.adam(0.1), optax.sgd(0.01), optax.clip_by_global_norm(1.0)
ASCENT = optax.chain(contrib.normalize(), optax.sgd(0.01))
FACTORIES = list_optimizer_factories()
UNSUPPORTED = {"dpsgd": FACTORIES.pop("dpsgd")(0.1, 1.0, 0.1, key=0)}
UNSUPPORTED["differentially_private_aggregate"] = contrib.differentially_private_aggregate(
    1.0, 0.1, key=0
)
GALORE = FACTORIES.pop("galore")
FACTORIES["noisy_sgd"] = lambda learning_rate: optax.noisy_sgd(learning_rate, key=0)
WRAPPERS = {
    "decay on matrices": optax.adamw(0.05, weight_decay=0.5, mask=mask_matrices),
    "partition": optax.partition({"mean": ADAM, "noise": SGD}, label_params),
    "masked": optax.masked(SGD, jaxreg.Params(True, True, True)),
    "freeze": optax.chain(ADAM, optax.freeze(jaxreg.Params(False, True, False))),
    "MultiSteps": optax.MultiSteps(ADAM, 3),
    "apply_if_finite": optax.apply_if_finite(ADAM, 2),
    "flatten": optax.flatten(ADAM),
    "inject_hyperparams": optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0, 20)),
    "backtracking": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(30)),
    "lookahead": optax.lookahead(ADAM, 3, 0.5),
    "chained lookahead": optax.chain(CLIP, optax.lookahead(ADAM, 3, 0.5)),
    "mechanize": contrib.mechanize(optax.adam(1.0)),
    "reduce_on_plateau": optax.chain(ADAM, contrib.reduce_on_plateau(patience=1, rtol=0.5)),
    "sam": contrib.sam(ADAM, ASCENT),
    "opaque sam": contrib.sam(ADAM, ASCENT, opaque_mode=True),
    "chained opaque sam": optax.chain(CLIP, contrib.sam(ADAM, ASCENT, opaque_mode=True)),
    "schedule_free": contrib.schedule_free(optax.sgd(0.1), 0.1),
    "chained schedule_free": optax.chain(CLIP, contrib.schedule_free_adamw(0.1)),
    "split_real_and_imaginary": contrib.split_real_and_imaginary(ADAM),
}
EXTRA_ARGS = {
    "value": ["polyak_sgd", "momo", "momo_adam", "reduce_on_plateau", "lbfgs", "backtracking"],
    "grad": ["lbfgs", "backtracking"],
    "value_fn": ["lbfgs", "backtracking"],
    "obj_fn": ["sophia"],
    "grad_fn": ["opaque sam", "chained opaque sam"],
}


def run_plain_loop(name, optimizer, start, y, **options):
    """Return the parameters to evaluate after each step, by optax's documented use."""

    def compute_loss(params):
        return jaxreg.map_objective(params, X, y, **options) / len(y)

    @jax.jit
    def take_step(params, state):
        value, gradient = jax.value_and_grad(compute_loss)(getattr(params, "fast", params))
        available = {"value": value, "grad": gradient, "value_fn": compute_loss}
        available |= {"obj_fn": compute_loss, "grad_fn": lambda p, _: jax.grad(compute_loss)(p)}
        extra_args = {key: available[key] for key, names in EXTRA_ARGS.items() if name in names}
        updates, state = optimizer.update(gradient, state, params, **extra_args)
        return optax.apply_updates(params, updates), state

    params = jax.tree.map(jnp.asarray, start)
    params = optax.LookaheadParams.init_synced(params) if "lookahead" in name else params
    state, iterates = optimizer.init(params), []
    for _ in range(STEP_COUNT):
        params, state = take_step(params, state)
        if "schedule_free" in name:
            inner_state = state[1] if "chained" in name else state
            iterates.append(contrib.schedule_free_eval_params(inner_state, params))
        else:
            iterates.append(getattr(params, "slow", params))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *iterates)


def assert_matches_plain_loop(name, start, y):
    if name in WRAPPERS:
        optimizer = WRAPPERS[name]
        solver = jaxreg.Optax(optimizer, coordinates="raw")
    else:
        optimizer = FACTORIES[name](LEARNING_RATE)
        solver = jaxreg.Optax(FACTORIES[name], LEARNING_RATE, coordinates="raw")
    expected = run_plain_loop(name, optimizer, start, y)
    actual = jaxreg.trace(X, y, solver=solver, init=start, steps=STEP_COUNT).params
    assert np.isfinite(expected.coef).all()
    assert (expected.coef[-1] != start.coef).any()
    assert_allclose(actual.coef[1:], expected.coef, rtol=1e-9, atol=1e-12)
    assert_allclose(actual.intercept[1:], expected.intercept, rtol=1e-9, atol=1e-12)
    lower = np.tril if expected.log_var.ndim == 3 else np.asarray
    assert_allclose(actual.log_var[1:], lower(expected.log_var), rtol=1e-9, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FACTORIES, *WRAPPERS])
def test_optimizer_matches_a_plain_loop(name):
    assert_matches_plain_loop(name, MATRIX_START, Y)


@pytest.mark.parametrize("name", ["muon", "decay on matrices", "polyak_sgd", "lamb"])
def test_optimizer_receives_a_vector_for_one_target(name):
    assert_matches_plain_loop(name, VECTOR_START, Y[:, 0])


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_optimizer_that_needs_row_gradients_is_rejected(name):
    with pytest.raises(jaxreg.InputError, match="one gradient per row"):
        jaxreg.trace(X, Y[:, 0], solver=UNSUPPORTED[name], init=VECTOR_START)


def test_galore_fails_in_a_plain_loop_and_is_rejected():
    with pytest.raises(AttributeError):
        GALORE(0.1).init(MATRIX_START)
    with pytest.raises(jaxreg.InputError, match="galore"):
        jaxreg.trace(X, Y[:, 0], solver=GALORE(0.1), init=VECTOR_START)


def test_raw_noise_floor_is_that_of_the_public_objective():
    options = {"noise": jaxreg.Noise(floor=4.0), "prior": jaxreg.Ridge(0.1)}
    start, optimizer = jaxreg.Params(np.zeros(4), np.array(3.0), np.array(2.0)), optax.adamw(0.2)
    expected = run_plain_loop("adamw", optimizer, start, Y[:, 0], **options)
    solver = jaxreg.Optax(optimizer, coordinates="raw")
    actual = jaxreg.trace(X, Y[:, 0], solver=solver, init=start, steps=STEP_COUNT, **options).params
    assert expected.log_var.min() < np.log(4)
    assert_allclose(actual.coef[1:], expected.coef, rtol=1e-9)
    assert_allclose(actual.log_var[1:], np.maximum(expected.log_var, np.log(4)), rtol=1e-9)


def test_schedule_is_a_learning_rate():
    schedule = optax.cosine_decay_schedule(0.1, STEP_COUNT)
    expected = run_plain_loop("sgd", optax.sgd(schedule), VECTOR_START, Y[:, 0])
    for solver in (
        jaxreg.Optax(optax.sgd, schedule, coordinates="raw"),
        jaxreg.GradientDescent(schedule, coordinates="raw"),
    ):
        actual = jaxreg.trace(X, Y[:, 0], solver=solver, init=VECTOR_START, steps=STEP_COUNT)
        assert_allclose(actual.params.coef[1:], expected.coef, rtol=1e-9)


def test_factory_without_its_learning_rate_is_rejected():
    with pytest.raises(jaxreg.InputError, match=r"adam: missing .*learning_rate"):
        jaxreg.trace(X, Y[:, 0], solver=jaxreg.Optax(optax.adam), init=VECTOR_START)
