"""Finite differences of a fit, at 60 digits."""

import mpmath
import numpy as np

from tests.oracles import solve_ridge


def compute_precise_outputs(X, y, weights, lam=0, tau2=None):
    """Return [b, W, σ², log-likelihood] for mpmath arrays. With `tau2`, iterate on σ²."""
    weight_sum, p = weights.sum(), X.shape[1]
    penalty, noise_var = np.broadcast_to(lam, p) * weight_sum, None
    for _ in range(1 if tau2 is None else 60):
        solution, residuals = solve_ridge(X, y[:, None], weights, penalty, True)
        residual_sum_of_squares = weights @ residuals[:, 0] ** 2
        noise_var = (
            residual_sum_of_squares + (penalty @ solution[1:, 0] ** 2 if tau2 is None else 0)
        ) / weight_sum
        if tau2 is not None:
            penalty = noise_var / np.broadcast_to(tau2, p)
    log_likelihood = (
        -(weight_sum * mpmath.log(2 * mpmath.pi * noise_var) + residual_sum_of_squares / noise_var)
        / 2
    )
    return np.array([*solution[:, 0], noise_var, log_likelihood])


def compute_precise_derivative(function, inputs, direction, order=1):
    """Return the central difference of `function(**inputs)` along `direction`, at 60 digits."""
    to_mpf = np.vectorize(lambda v: mpmath.mpf(float(v)), otypes=[object])
    with mpmath.workdps(60):
        step_size = mpmath.mpf(10) ** -12

        def evaluate_at(t):
            return function(**{k: to_mpf(v) + t * to_mpf(direction[k]) for k, v in inputs.items()})

        derivative = (
            (evaluate_at(step_size) - evaluate_at(-step_size)) / (2 * step_size)
            if order == 1
            else (evaluate_at(step_size) - 2 * evaluate_at(0) + evaluate_at(-step_size))
            / step_size**2
        )
        return derivative.astype(float)
