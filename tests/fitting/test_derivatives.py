import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.finite_differences import compute_precise_derivative, compute_precise_outputs
from tests.oracles import frequencies, x, y

pytestmark = pytest.mark.usefixtures("x64")
slow = pytest.mark.slow

X, Y, weights, _ = jaxreg.make_problem(8, 2, noise=0.3)
BALANCED = np.array([[1.0, 1], [1, -1], [-1, 1], [-1, -1]] * 2)
CASES = {
    "plain": {"X": X, "y": Y, "weights": weights},
    "zero weight": {"X": X, "y": Y, "weights": weights * (np.arange(8) != 2)},
    "balanced": {"X": BALANCED, "y": Y, "weights": np.ones(8)},
    "offset": {"X": X + 1e4, "y": Y, "weights": weights},
}


def stack_outputs(fit):
    return jnp.hstack([fit.intercept, fit.coef, fit.noise_var, fit.log_likelihood])


def compute_fit_outputs(inputs, solver=None, fit_function=jaxreg.fit):
    prior = jaxreg.Ridge(inputs["lam"]) if "lam" in inputs else jaxreg.GaussianPrior(inputs["tau2"])
    return stack_outputs(
        fit_function(inputs["X"], inputs["y"], inputs["weights"], prior=prior, solver=solver)
    )


def fit_streamed(X, y, weights, **options):
    chunk_stats = (
        jaxreg.sufficient_stats(X[rows], y[rows], weights[rows])
        for rows in (slice(1), slice(1, None))
    )
    return jaxreg.fit_stats(sum(chunk_stats), **options)


def sample_direction(inputs):
    rng = np.random.default_rng(1)
    return {name: rng.normal(size=np.shape(value)) for name, value in inputs.items()}


def contract_with_direction(tree, direction):
    return sum(np.tensordot(tree[k], direction[k], np.ndim(direction[k])) for k in direction)


@pytest.mark.parametrize(
    ("name", "values", "solver", "fit_function"),
    [
        ("lam", [[0.0, 0], [0.3, 2]], None, jaxreg.fit),
        pytest.param("tau2", [4.0], None, jaxreg.fit, marks=slow),
        pytest.param("lam", [0.0, 0.3], None, fit_streamed, marks=slow),
        pytest.param("lam", [0.3], jaxreg.Newton(), jaxreg.fit, marks=slow),
        pytest.param("tau2", [[4.0, 9]], jaxreg.GradientDescent(), jaxreg.fit, marks=slow),
        pytest.param("lam", [0.0], optax.lbfgs(), jaxreg.fit, marks=slow),
    ],
)
def test_jacobians_match_precise_differences(name, values, solver, fit_function):
    jacobian = jax.jit(jax.jacrev(lambda inputs: compute_fit_outputs(inputs, solver, fit_function)))
    for data in CASES.values():
        for value in values:
            inputs = data | {name: np.array(value)}
            direction = sample_direction(inputs)
            expected = compute_precise_derivative(compute_precise_outputs, inputs, direction)
            assert_allclose(
                contract_with_direction(jacobian(inputs), direction),
                expected,
                rtol=1e-8,
                atol=1e-10,
            )


@pytest.mark.parametrize(
    ("name", "value", "fit_function"),
    [
        ("lam", 0.0, jaxreg.fit),
        pytest.param("tau2", 4.0, jaxreg.fit, marks=slow),
        pytest.param("lam", 0.1, fit_streamed, marks=slow),
    ],
)
def test_hessians_match_precise_differences(name, value, fit_function):
    def evaluate_along_direction(t, inputs, direction):
        return compute_fit_outputs(
            {k: inputs[k] + t * direction[k] for k in inputs}, fit_function=fit_function
        )

    hessian = jax.jit(jax.hessian(evaluate_along_direction))
    for data in CASES.values():
        inputs = data | {name: np.array(value)}
        direction = sample_direction(inputs)
        expected = compute_precise_derivative(compute_precise_outputs, inputs, direction, order=2)
        assert_allclose(hessian(0.0, inputs, direction), expected, rtol=1e-7, atol=1e-9)


@pytest.fixture(scope="module")
def slope_gradient():
    return jax.jit(jax.grad(lambda w, X, y: jaxreg.fit(X, y, w).predict(X[1] - X[0])))


def test_zero_weight_derivative_uses_the_row_unless_it_is_nan(slope_gradient):
    def compute_slope(X, y, weights):
        return compute_precise_outputs(X, y, weights)[:2].sum(keepdims=True)

    masked_weights, duplicated_X = frequencies * [1, 1, 0, 1, 1], np.c_[x, x]
    direction = {"X": 0 * x[:, None], "y": 0 * y, "weights": np.eye(5)[2]}
    expected = compute_precise_derivative(
        compute_slope, {"X": x[:, None], "y": y, "weights": masked_weights}, direction
    )
    assert slope_gradient(masked_weights, duplicated_X, y)[2] == pytest.approx(
        expected[0]
    )  # and rank 2 of 3
    nan_row_gradient = slope_gradient(
        masked_weights, duplicated_X, np.where(masked_weights, y, np.nan)
    )
    assert nan_row_gradient[2] == 0
    assert np.isfinite(nan_row_gradient).all()


def test_exact_fit_has_finite_derivatives(slope_gradient):
    assert_allclose(slope_gradient(frequencies, np.c_[x, x**2], 1 + 2 * x), 0, atol=1e-14)


@slow
def test_failed_fit_contributes_zero_to_a_shared_gradient():
    def loss(lam, targets):
        fits = jax.vmap(lambda y: jaxreg.fit(x, y, prior=jaxreg.Ridge(lam)))(targets)
        return jnp.where(fits.ok, fits.coef[:, 0], 0).sum()

    # The slope is 1.6 / (2 + λ).
    assert jax.grad(loss)(2.0, np.stack([y, y * np.nan])) == pytest.approx(-0.1)


@slow
@pytest.mark.parametrize(
    "make_options",
    [
        lambda t: {"noise": jaxreg.Noise(floor=0.1 + t), "precision": weights + t},
        lambda t: {"prior": jaxreg.GaussianPrior(0.5 + t), "intercept": False},
        lambda t: {"noise": jaxreg.KnownNoise(np.array([1, 2]) + t), "prior": jaxreg.Ridge(t + 1)},
        lambda t: {
            "noise": jaxreg.LogLinearNoise(X[:, 0] + t * X[:, 1]),
            "prior": jaxreg.Ridge(0.1),
        },
    ],
    ids=["floor", "gaussian prior", "known", "log-linear"],
)
def test_other_models_match_differences_of_their_fits(make_options):
    features, targets, counts, _ = jaxreg.make_problem(8, 2, targets=2, noise=0.5, seed=3)
    if isinstance(make_options(0).get("noise"), jaxreg.LogLinearNoise):
        targets = targets[:, 0]

    def compute_outputs(t):
        fit = jaxreg.fit(features + t * X, targets * (1 + t), counts + t, **make_options(t))
        parts = fit.params, fit.noise_var, fit.log_likelihood, fit.objective
        return jnp.hstack([leaf.ravel() for leaf in jax.tree.leaves(parts)])

    compute_jvp = jax.jit(lambda t: jax.jvp(compute_outputs, (t,), (1.0,)))
    expected = (compute_jvp(1e-5)[0] - compute_jvp(-1e-5)[0]) / 2e-5
    assert_allclose(compute_jvp(0.0)[1], expected, rtol=1e-5, atol=1e-7, equal_nan=False)
