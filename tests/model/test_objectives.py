import jax
import numpy as np
import pytest

import jaxreg
from tests.oracles import frequencies, x, y

pytestmark = pytest.mark.usefixtures("x64")

Y = np.column_stack([y, [2, 1, 4, 3, 7]])
W, b, q = np.array([[0.5, 1.5]]), np.array([1.0, 0.2]), np.array([1, 0.5, 2, 3, 0.1])
L = np.array([[1.5, 0], [-0.4, 0.7]])
NOISES = {
    "isotropic": (np.log(2.0), 2 * np.eye(2)),
    "diagonal": (np.log([2.0, 0.5]), np.diag([2, 0.5])),
    "full": (np.array([[2 * np.log(1.5), 0], [-0.4, 2 * np.log(0.7)]]), L @ L.T),
}
LINE_PARAMS = jaxreg.Params(coef=np.array([0.8]), intercept=1.4, log_var=np.log(0.72))


def compute_normal_log_density(covariance, precision):
    residuals, row_covariances = Y - b - x[:, None] @ W, covariance / precision[:, None, None]
    distance = np.einsum("ni,nij,nj->n", residuals, np.linalg.inv(row_covariances), residuals)
    return -(np.linalg.slogdet(2 * np.pi * row_covariances)[1] + distance) / 2


@pytest.mark.parametrize("kind", NOISES)
def test_objectives_are_weighted_normal_densities_plus_the_penalty(kind):
    log_var, covariance = NOISES[kind]
    params, density = jaxreg.Params(W, b, log_var), compute_normal_log_density(covariance, q)
    ridge = (frequencies @ q) * 0.3 * np.trace(np.linalg.solve(covariance, W.T @ W)) / 2

    @jax.jit
    def compute_objectives(params):
        priors = None, jaxreg.Ridge(0.3), jaxreg.GaussianPrior(4.0)
        sums = [
            jaxreg.map_objective(params, x, Y, frequencies, precision=q, prior=p) for p in priors
        ]
        return jaxreg.log_density(params, x, Y, precision=q), sums

    actual, sums = compute_objectives(params)
    np.testing.assert_allclose(actual, density, rtol=1e-13)
    np.testing.assert_allclose(
        sums, -frequencies @ density + np.array([0, ridge, np.sum(W**2) / 8])
    )


def test_known_noise_and_a_floor_override_log_var():
    params = jaxreg.Params(W, b, np.log([2.0, 0.5]))
    known = jaxreg.nll(params, x, Y, noise=jaxreg.KnownNoise(L @ L.T))
    floored = jaxreg.nll(params, x, Y, noise=jaxreg.Noise("diagonal", floor=1.0))
    assert known == pytest.approx(-compute_normal_log_density(L @ L.T, np.ones(5)).sum())
    assert floored == pytest.approx(-compute_normal_log_density(np.diag([2, 1]), np.ones(5)).sum())


def test_nan_row_at_zero_weight_affects_no_value_or_gradient():
    padded = np.append(x, np.nan), np.append(y, np.inf), np.append(np.ones(5), 0)
    value, (params_gradient, weights_gradient) = jax.jit(jax.value_and_grad(jaxreg.nll, (0, 3)))(
        LINE_PARAMS, *padded
    )
    assert value == pytest.approx(6.273432, abs=1e-6)
    np.testing.assert_allclose(np.hstack(jax.tree.leaves(params_gradient)), 0, atol=1e-12)
    assert weights_gradient[-1] == 0


def test_derivative_at_a_zero_weight_is_that_rows_density():
    weights_gradient = jax.jit(jax.grad(jaxreg.nll, 3))(
        LINE_PARAMS, x, y, frequencies * [1, 1, 0, 1, 1]
    )
    assert weights_gradient[2] == pytest.approx((np.log(2 * np.pi * 0.72) + 1 / 0.72) / 2)


def test_params_of_the_wrong_shape_are_rejected():
    with pytest.raises(ValueError, match=r"params.coef(?=.*\(1, 2\))(?=.*\(1,\))"):
        jaxreg.nll(LINE_PARAMS, x, Y)


@pytest.mark.parametrize("kind", NOISES)
def test_objectives_accept_the_noise_kind_as_a_string(kind):
    log_var, covariance = NOISES[kind]
    params, expected = (
        jaxreg.Params(W, b, log_var),
        compute_normal_log_density(covariance, np.ones(5)),
    )
    np.testing.assert_allclose(jaxreg.log_density(params, x, Y, noise=kind), expected)
    assert jaxreg.nll(params, x, Y, noise=kind) == pytest.approx(-expected.sum())
    assert jaxreg.map_objective(params, x, Y, noise=kind) == pytest.approx(-expected.sum())
