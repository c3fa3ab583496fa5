"""The criteria of `select_ridge` from dense textbook formulas, with one λ per feature."""

import numpy as np
from scipy.stats import multivariate_normal

FOLD_COUNT = 3


def solve_dense_ridge(X, Y, weights, total_penalty, intercept=True):
    """Return the design [1 X], and the matrix that maps Y to its coefficients."""
    design = np.column_stack([np.ones((len(X), int(intercept))), X])
    penalty = np.diag(np.r_[np.zeros(int(intercept)), np.broadcast_to(total_penalty, X.shape[1])])
    return design, np.linalg.solve(design.T * weights @ design + penalty, design.T * weights)


def compute_dense_score(criterion, X, y, weights, lam, intercept=True, counts=False, full=False):
    """Return the score of all targets together. `counts` makes each copy an observation."""
    Y, is_active = y.reshape(len(y), -1), weights != 0
    total_penalty = np.broadcast_to(lam, X.shape[1]) * weights.sum()

    def compute_residuals(training_weights):
        design, solver = solve_dense_ridge(X, Y, training_weights, total_penalty, intercept)
        return Y - design @ solver @ Y

    if criterion in ("loo", "kfold"):
        removed = np.minimum(weights, 1) if counts and criterion == "loo" else weights
        labels = np.arange(len(Y)) % (FOLD_COUNT if criterion == "kfold" else len(Y))
        masks = [labels == label for label in np.unique(labels)]
        errors = [
            (mask * weights) @ compute_residuals(weights - mask * removed) ** 2 for mask in masks
        ]
        return np.sum(errors, axis=0).mean() / weights.sum()
    design, solver = solve_dense_ridge(X, Y, weights, total_penalty, intercept)
    count, residuals = weights.sum() if counts else is_active.sum(), compute_residuals(weights)
    if criterion == "gcv":
        mean_square = (weights @ residuals**2).mean() / weights.sum()
        return mean_square / (1 - np.trace(design @ solver) / count) ** 2
    coef = (solver @ Y)[int(intercept) :]
    noise = (residuals.T * weights @ residuals + coef.T * total_penalty @ coef) / count
    noise = noise if full else np.diag(np.diag(noise))
    return -_compute_log_evidence(X, Y, weights, total_penalty, noise, intercept, counts)


def _compute_log_evidence(X, Y, weights, total_penalty, noise, intercept, counts):
    """Return the marginal density of Y, with the intercept integrated over the real line."""
    if counts:
        assert np.array_equal(weights, weights.round())
        X, Y = (np.repeat(a, weights.astype(int), axis=0) for a in (X, Y))
        weights = np.ones(len(Y))
    X, Y, weights = X[weights != 0], Y[weights != 0], weights[weights != 0]
    covariance, log_normalizer = np.diag(1 / weights) + X / total_penalty @ X.T, 0
    if intercept:
        row = np.linalg.solve(covariance, np.ones(len(Y)))
        Y = Y - row @ Y / row.sum()
        log_normalizer = np.linalg.slogdet(2 * np.pi * noise / row.sum())[1] / 2
    return multivariate_normal.logpdf(Y.ravel(), cov=np.kron(covariance, noise)) + log_normalizer


def make_grouped_data(n, p, seed=0):
    """Return X, Y, weights with one 0, and the labels of strong, weak and irrelevant features."""
    rng, labels = np.random.default_rng(seed), np.arange(p) % 3
    X, weights = rng.normal(size=(n, p)), rng.uniform(0.5, 2, n) * (np.arange(n) != 3)
    coef = rng.normal(size=(p, 2)) * np.array([1, 0.4, 0])[labels, None]
    return X, X @ coef + rng.normal(size=(n, 2)), weights, labels
