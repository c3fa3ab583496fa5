"""Expected values computed without jaxreg, mostly in exact rational arithmetic."""

import contextlib
from fractions import Fraction

import jax
import numpy as np

x = np.arange(5.0)
y = np.array([1.0, 3, 2, 5, 4])
frequencies = np.array([1.0, 2, 1, 2, 4])
z = np.array([1.0, 0, 0, 1, 0])

R_CASES = [
    "savings_unweighted",
    "longley_ill_conditioned",
    "states_weighted",
    "stackloss_zero_weights",
    "crimtab_frequency",
    "iris_multi_output",
    "warpbreaks_factors",
    "swiss_collinear",
]


def to_fractions(array):
    return np.vectorize(Fraction, otypes=[object])(np.asarray(array, np.float64))


def solve_positive_definite(A, B):
    """Return the solution of A X = B, by Gauss-Jordan elimination without pivoting."""
    augmented = np.hstack([A, B])
    for j in range(len(A)):
        augmented[j] = augmented[j] / augmented[j, j]
        for i in set(range(len(A))) - {j}:
            augmented[i] = augmented[i] - augmented[i, j] * augmented[j]
    return augmented[:, len(A) :]


def solve_ridge(X, Y, weights, penalty, intercept):
    """Return [b; W] and the residuals, computed in the arithmetic of the array entries."""
    design = np.hstack([X[:, :1] * 0 + 1, X]) if intercept else X
    diagonal = np.diag([0 * weights[0]] * intercept + list(penalty))
    solution = solve_positive_definite(
        (design.T * weights) @ design + diagonal, (design.T * weights) @ Y
    )
    return solution, Y - design @ solution


def fit_exactly(X, y, weights=None, lam=0.0, intercept=True):
    """Return the exact [b, W] and noise variance of one target, rounded to float64."""
    X, Y = (to_fractions(A).reshape(len(y), -1) for A in (X, y))
    weights = to_fractions(np.ones(len(y)) if weights is None else weights)
    penalty = to_fractions(np.broadcast_to(lam, X.shape[1])) * weights.sum()
    solution, residuals = solve_ridge(X, Y, weights, penalty, intercept)
    residual_sum_of_squares = (
        weights @ residuals[:, 0] ** 2 + penalty @ solution[int(intercept) :, 0] ** 2
    )
    return solution[:, 0].astype(float), float(residual_sum_of_squares / weights.sum())


def count_correct_digits(actual, expected):
    """Return the number of correct digits in the least accurate entry, at most 15."""
    error = np.max(np.abs(np.asarray(actual, np.float64) / expected - 1))
    return -np.log10(np.maximum(error, 1e-15))


def count_normwise_digits(actual, expected):
    return -np.log10(np.linalg.norm(actual - expected) / np.linalg.norm(expected) + 1e-17)


def get_estimates(fit):
    """Return [b, W] of a single-target fit."""
    return np.append(fit.intercept, fit.coef)


def solve_lstsq(X, y, weights):
    """Return [b; W] from NumPy. Accurate only for well-conditioned data."""
    design, sqrt_weights = (
        np.column_stack([np.ones(len(y)), X]),
        np.sqrt(np.asarray(weights, float)),
    )
    return np.linalg.lstsq(design * sqrt_weights[:, None], (y.T * sqrt_weights).T)[0]


@contextlib.contextmanager
def record_compilations():
    """Yield a list that receives one event per lowered program."""
    events = []

    def record_event(event, duration, **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
