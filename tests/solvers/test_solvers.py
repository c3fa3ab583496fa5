import dataclasses
import pickle

import formulaic
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Status
from tests.datasets import STATSMODELS_CASES
from tests.oracles import (
    R_CASES,
    fit_exactly,
    frequencies,
    get_estimates,
    record_compilations,
    x,
    y,
)

SOLVERS = {
    "gradient descent": jaxreg.GradientDescent(),
    "Newton": jaxreg.Newton(),
    "L-BFGS": jaxreg.Optax(optax.lbfgs()),
}
EXPECTED_ESTIMATES, EXPECTED_NOISE_VAR = fit_exactly(x, y, frequencies)
parametrize_solvers = pytest.mark.parametrize("solver", SOLVERS.values(), ids=SOLVERS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxreg.RankWarning")
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("regression_case", [*STATSMODELS_CASES, *R_CASES], indirect=True)
def test_every_solver_matches_the_reference_on_unscaled_data(regression_case, dtype):
    table, case = regression_case
    table = table.drop(case["missing_rows"] or [])
    X = formulaic.model_matrix(case["python_formula"].split("~")[1], table).to_numpy(dtype)[:, 1:]
    Y = table[case["responses"]].to_numpy(dtype)
    kind = "precision" if case["weight_kind"] == "precision" else "weights"
    weights = {kind: table[case["weights"]].to_numpy()} if case["weights"] else {}
    exact, is_float64 = jaxreg.fit(X, Y, **weights), dtype == np.float64
    if is_float64:
        fitted = np.transpose([output["fitted"] for output in case["outputs"]])
        assert_allclose(exact.predict(X), fitted, rtol=1e-8)
        assert_allclose(exact.log_likelihood, (case["joint"] or case["outputs"][0])["loglik"])
    for label, solver in SOLVERS.items():
        fit = jaxreg.fit(X, Y, **weights, solver=solver)
        assert 0 < fit.steps <= (15 if label == "Newton" else 10_000)
        prediction_difference = (X - X.mean(0)) @ (fit.coef - exact.coef)
        assert np.linalg.norm(prediction_difference / Y.std(0)) / len(X) ** 0.5 < (
            1e-8 if is_float64 else 1e-4
        )
        assert_allclose(fit.noise_var, exact.noise_var, rtol=1e-6 if is_float64 else 1e-4)
        if is_float64:
            assert_allclose(fit.coef, exact.coef, rtol=1e-6)


@parametrize_solvers
@pytest.mark.parametrize("scale", [1e-150, 1e-3, 1, 1e3])
def test_convergence_is_invariant_to_target_scale(solver, scale):
    fit = jaxreg.fit(x + 2020, y * scale, frequencies, solver=solver)
    assert fit.steps > 0
    assert_allclose(
        [fit.coef[0] / scale, fit.noise_var / scale**2],
        [EXPECTED_ESTIMATES[1], EXPECTED_NOISE_VAR],
        rtol=1e-10,
    )


@parametrize_solvers
@pytest.mark.parametrize("noise", [1e-2, 1e-5, 1e-9])
def test_nearly_exact_fit_converges(solver, noise):
    target = 1 + 2 * x + noise * y
    fit = jaxreg.fit(x, target, frequencies, solver=solver)
    assert_allclose(fit.noise_var, fit_exactly(x, target, frequencies)[1], rtol=1e-9)


@parametrize_solvers
def test_exact_fit_takes_no_steps(solver):
    fit = jaxreg.fit(x, 1 + 2 * x, frequencies, solver=solver)
    assert (*get_estimates(fit), fit.noise_var, fit.steps, fit.status) == (
        1,
        2,
        0,
        0,
        Status.EXACT_FIT,
    )


@pytest.mark.parametrize("coordinates", ["standardized", "raw"])
def test_other_coordinates_converge_to_the_minimum_norm_solution(coordinates):
    with pytest.warns(jaxreg.RankWarning):
        fit = jaxreg.fit(
            np.c_[x, 2 * x], y, frequencies, solver=jaxreg.Newton(coordinates=coordinates)
        )
    assert_allclose(
        get_estimates(fit),
        [EXPECTED_ESTIMATES[0], EXPECTED_ESTIMATES[1] / 5, EXPECTED_ESTIMATES[1] * 2 / 5],
        rtol=1e-9,
    )


def test_fixed_learning_rate_converges_or_raises_convergence_error():
    def run_gradient_descent(learning_rate, max_steps):
        return jaxreg.fit(
            x, y, frequencies, solver=jaxreg.GradientDescent(learning_rate, max_steps=max_steps)
        )

    assert_allclose(get_estimates(run_gradient_descent(0.3, 1000)), EXPECTED_ESTIMATES, rtol=1e-10)
    with (
        record_compilations() as events,
        pytest.raises(jaxreg.ConvergenceError, match="max_steps") as raised,
    ):
        run_gradient_descent(0.3, 2)
    assert not events
    failed = pickle.loads(pickle.dumps(raised.value)).fit
    assert (failed.status, failed.steps, failed.ok) == (Status.MAX_STEPS, 2, False)
    assert np.isnan([*get_estimates(failed), failed.noise_var]).all()
    assert 0 < failed.last_iterate.coef[0] < EXPECTED_ESTIMATES[1]
    with pytest.raises(jaxreg.ConvergenceError, match=r"diverged.*learning.rate"):
        run_gradient_descent(1e4, 1000)


OPTIMIZERS = {
    "adam": optax.adam(0.05),
    "backtracking": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(30)),
    "lookahead": optax.lookahead(optax.sgd(0.2), 3, 0.5),
    "sophia": optax.contrib.sophia(optax.exponential_decay(0.1, 100, 0.5), weight_decay=0),
    "sam": optax.contrib.sam(optax.sgd(0.2), optax.sgd(1e-3), opaque_mode=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optax_optimizer_is_a_solver(name):
    fit = jaxreg.fit(x, y, frequencies, solver=jaxreg.Optax(OPTIMIZERS[name], tol=1e-6))
    assert_allclose(get_estimates(fit), EXPECTED_ESTIMATES, rtol=1e-5)


def test_bare_optimizer_is_accepted():
    assert_allclose(
        get_estimates(jaxreg.fit(x, y, frequencies, solver=SOLVERS["L-BFGS"].optimizer)),
        EXPECTED_ESTIMATES,
    )


@pytest.mark.slow
@parametrize_solvers
def test_every_solver_runs_under_jit_and_vmap_in_float32(solver):
    Y = np.stack([y, 1 + 2 * x, y * np.nan])
    fits = jax.jit(
        jax.vmap(lambda y, solver: jaxreg.fit(x, y, frequencies, solver=solver), (0, None))
    )(Y, solver)
    assert fits.status.tolist() == [0, Status.EXACT_FIT, Status.INVALID_DATA]
    assert_allclose(fits.coef[:, 0], [EXPECTED_ESTIMATES[1], 2, np.nan], rtol=2e-5)
    stopped = jax.jit(jaxreg.fit)(
        x, y, frequencies, solver=dataclasses.replace(solver, max_steps=1)
    )
    assert stopped.status == Status.MAX_STEPS
