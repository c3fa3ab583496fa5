"""Weighted regressions with an intercept, as users write them. Each returns (coef, σ²)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_BLOCK_BYTES = 2**19


def solve_normal_equations(xp: Any, X: Any, y: Any, weights: Any) -> tuple[Any, Any]:
    """In NumPy or JAX, for any leading batch axes."""
    design = xp.concatenate([xp.ones_like(X[..., :1]), X], axis=-1)
    weighted = (design * weights[..., None]).mT
    gram, moment = weighted @ design, weighted @ y[..., None]
    if xp is np:
        solution = np.linalg.solve(gram, moment)
    else:
        solution = jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(gram), moment)
    return _append_noise_var(solution[..., 0], design, y, weights)


def _append_noise_var(solution: Any, design: Any, y: Any, weights: Any) -> tuple[Any, Any]:
    residuals = y - (design @ solution[..., None])[..., 0]
    return solution[..., 1:], (weights * residuals**2).sum(-1) / weights.sum(-1)


def solve_in_chunks(X: Any, y: Any, weights: Any) -> tuple[Any, Any]:
    """NumPy's normal equations on a batch, in chunks that stay in the cache."""
    size = max(_BLOCK_BYTES // X[0].nbytes, 1)
    chunks = (slice(start, start + size) for start in range(0, len(X), size))
    results = [solve_normal_equations(np, X[i], y[i], weights[i]) for i in chunks]
    return tuple(map(np.concatenate, zip(*results, strict=True)))


def _solve_gram_matrices(gram: Any) -> tuple[Any, Any]:
    """Given the weighted cross-products of [1 X y], for any leading batch axes."""
    solution = np.linalg.solve(gram[..., :-1, :-1], gram[..., :-1, -1:])[..., 0]
    residual_squares = gram[..., -1, -1] - np.sum(solution * gram[..., -1, :-1], axis=-1)
    return solution[..., 1:], residual_squares / gram[..., 0, 0]


def solve_blocked_gram(X: Any, y: Any, weights: Any) -> tuple[Any, Any]:
    return _solve_gram_matrices(compute_blocked_gram(X, y, weights))


def compute_blocked_gram(X: Any, y: Any, weights: Any) -> Any:
    """Of [1 X y], with a symmetric BLAS product for each block of rows that stays in the cache."""
    size, gram = max(_BLOCK_BYTES // X[0].nbytes, 1), 0
    for start in range(0, len(X), size):
        rows = slice(start, start + size)
        block = np.column_stack([np.ones_like(y[rows]), X[rows], y[rows]])
        block *= np.sqrt(weights[rows])[:, None]
        gram += block.T @ block
    return gram


def solve_shared_design(X: Any, y: Any, weights: Any) -> tuple[Any, Any]:
    """One fit per row of `weights`, and of `y` if that is a matrix, from one product with X."""
    design = np.column_stack([np.ones_like(X[:, 0]), X, *([y] if y.ndim == 1 else [])])
    rows, columns = np.triu_indices(design.shape[1])
    gram = np.empty((len(weights), X.shape[1] + 2, X.shape[1] + 2), X.dtype)
    gram[:, rows, columns] = gram[:, columns, rows] = weights @ (
        design[:, rows] * design[:, columns]
    )
    if y.ndim == 2:
        weighted = weights * y
        gram[:, -1, :-1] = gram[:, :-1, -1] = weighted @ design
        gram[:, -1, -1] = np.vecdot(weighted, y)
    return _solve_gram_matrices(gram)


def solve_normal_equations_in_jax(X: Any, y: Any, weights: Any) -> tuple[Any, Any]:
    with jax.default_matmul_precision("highest"):
        return solve_normal_equations(jnp, X, y, weights)


def _solve_scaled_rows(X: Any, y: Any, weights: Any, solve_least_squares: Any) -> tuple[Any, Any]:
    design, sqrt_weights = jnp.column_stack([jnp.ones_like(y), X]), jnp.sqrt(weights)
    return _append_noise_var(
        solve_least_squares(design * sqrt_weights[:, None], y * sqrt_weights), design, y, weights
    )


def solve_with_jax_lstsq(X: Any, y: Any, weights: Any) -> tuple[Any, Any]:
    return _solve_scaled_rows(X, y, weights, lambda A, b: jnp.linalg.lstsq(A, b)[0])


def solve_with_lineax_qr(X: Any, y: Any, weights: Any) -> tuple[Any, Any]:
    import lineax

    def solve_least_squares(A: Any, b: Any) -> Any:
        return lineax.linear_solve(
            lineax.MatrixLinearOperator(A), b, lineax.QR(), throw=False
        ).value

    return _solve_scaled_rows(X, y, weights, solve_least_squares)


def solve_with_optimistix_bfgs(X: Any, y: Any, weights: Any) -> tuple[Any, Any]:
    """From zero coefficients and the targets' variance, which is jaxreg's initial point."""
    import optimistix

    def compute_objective(theta: Any, _: None) -> Any:
        residual_squares = jnp.average((y - theta[0] - X @ theta[1:-1]) ** 2, weights=weights)
        return (theta[-1] + residual_squares * jnp.exp(-theta[-1])) / 2

    initial_theta = jnp.zeros(X.shape[1] + 2).at[0].set(y.mean()).at[-1].set(jnp.log(y.var()))
    theta = optimistix.minimise(
        compute_objective, optimistix.BFGS(1e-8, 1e-8), initial_theta, throw=False
    ).value
    return theta[1:-1], jnp.exp(theta[-1])


def solve_groups_with_bincount(X: Any, y: Any, weights: Any, group_indices: Any) -> tuple[Any, Any]:
    """One regression per group; `group_indices` contains 0, 1, ..."""
    columns = [np.ones_like(y), *np.ascontiguousarray(X.T), y]
    sums = np.empty((group_indices.max() + 1, len(columns), len(columns)))
    for i, column in enumerate(columns):
        weighted = weights * column
        for j in range(i, len(columns)):
            sums[:, i, j] = sums[:, j, i] = np.bincount(group_indices, weighted * columns[j])
    return _solve_gram_matrices(sums)


def build_numba_kernel() -> Any:
    """A parallel, compiled loop of normal equations: a practical lower bound on CPU time."""
    import numba

    @numba.njit(parallel=True, fastmath=True)
    def solve_batch(X: Any, y: Any, weights: Any) -> tuple[Any, Any]:
        batch_size, n, p = X.shape
        k = p + 2
        coef, noise_var = np.empty((batch_size, p), X.dtype), np.empty(batch_size, X.dtype)
        for batch_index in numba.prange(batch_size):
            gram, row = np.zeros((k, k), X.dtype), np.ones(k, X.dtype)
            for row_index in range(n):
                for i in range(p):
                    row[i + 1] = X[batch_index, row_index, i]
                row[k - 1] = y[batch_index, row_index]
                for i in range(k):
                    scaled = weights[batch_index, row_index] * row[i]
                    for j in range(k):
                        gram[i, j] += scaled * row[j]
            for i in range(k - 1):
                for lower_index in range(i + 1, k):
                    factor = gram[i, lower_index] / gram[i, i]
                    for j in range(lower_index, k):
                        gram[lower_index, j] -= factor * gram[i, j]
            for i in range(p, 0, -1):
                remainder = gram[i, k - 1]
                for j in range(i + 1, p + 1):
                    remainder -= gram[i, j] * coef[batch_index, j - 1]
                coef[batch_index, i - 1] = remainder / gram[i, i]
            noise_var[batch_index] = gram[k - 1, k - 1] / gram[0, 0]
        return coef, noise_var

    return solve_batch
