"""A ridge with one λ per feature, as an explicit function of λ and the rows.

The principal axes of `ridge_path` serve only a shared λ, and have no derivative at repeated
singular values. These forms factor one matrix per λ instead: p × p in the primal, n × n in the
dual. Their derivatives contain no square root of a weight. The weights sum to 1, and the rows are
centred if there is an intercept.
"""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Scalar

from jaxreg.fitting.kernel_ridge import invert_weighted_kernel
from jaxreg.linalg.cholesky import Square
from jaxreg.linalg.definite import compute_inverse_root
from jaxreg.linalg.matmul import matmul, multiply_columns
from jaxreg.model.data import RegressionData, subtract_shift
from jaxreg.model.reduced import ReducedData
from jaxreg.runtime.dtypes import FLOAT64_EPS
from jaxreg.runtime.pytree import pytree, replace, static

type Penalties = Float[Array, " p"]

_JITTER = 16 * FLOAT64_EPS  # about the rounding error, which could make a pivot negative


class RidgeSolution(NamedTuple):
    residuals: Float[Array, "n m"]
    one_minus_leverage: Float[Array, " n"]
    scatter: Float[Array, "m *m"]
    """The weighted cross-products of the residuals, plus the penalty."""
    log_volume: Scalar
    """log det Λ − log det(XᵀAX + Λ)."""
    feature_df: Float[Array, " p"]
    """Each feature's part of the trace of the hat matrix."""


@pytree
class CenteredRows:
    """The input of both forms."""

    X: Float[Array, "n p"]
    Y: Float[Array, "n m"]
    weights: Float[Array, " n"]
    omitted_residual: Float[Array, "_ m"]
    """Rows with the cross-products of the residuals that no coefficient changes."""
    fold_masks: Float[Array, "folds n"]
    has_intercept: bool = static()
    is_full: bool = static()
    """Whether `scatter` is m × m."""

    @classmethod
    def from_data(
        cls, data: RegressionData, fold_count: int, has_intercept: bool, is_full: bool
    ) -> Self:
        """`data` has float64 weights, and its `labels` are the folds if `fold_count` > 0."""
        weights = data.effective_weights / data.effective_weights.sum()

        def center_columns(values: Array) -> Array:
            if not has_intercept:
                return values.astype(float)
            # Subtracting a row first makes a constant column exactly 0.
            shift = jax.lax.stop_gradient(values[jnp.argmax(weights)].astype(float))
            values = subtract_shift(values, shift)
            return values - matmul(weights, values)

        labels = data.labels if fold_count else jnp.zeros(len(weights))
        masks = jnp.asarray(labels == jnp.arange(fold_count)[:, None], float)
        X, Y = center_columns(data.X), center_columns(data.Y)
        return cls(X, Y, weights, Y[:0], masks, has_intercept, is_full)

    @classmethod
    def from_reduced(cls, reduced: ReducedData, has_intercept: bool, is_full: bool) -> Self:
        """The result has the scatter and the volume of the original rows, but no leverages."""
        scale, p = reduced.totals.mean_precision**-0.5, len(reduced.basis)
        X = jnp.where(reduced.is_kept[:, None], reduced.factor, 0) * scale
        Y, residual = reduced.projected * scale, reduced.residual * scale
        return cls(X, Y, jnp.ones(p), residual, jnp.zeros((0, p)), has_intercept, is_full)

    def select_target(self, index: Array) -> Self:
        Y, residual = (a[:, index, None] for a in (self.Y, self.omitted_residual))
        return replace(self, Y=Y, omitted_residual=residual)

    def sum_squares(self, residuals: Float[Array, "n m"]) -> Float[Array, " m"]:
        return matmul(self.weights, residuals**2) + jnp.sum(self.omitted_residual**2, axis=0)

    @property
    def feature_variances(self) -> Float[Array, " p"]:
        return matmul(self.weights, self.X**2)


class PrimalForm:
    """Holds the cross-products that every λ shares."""

    def __init__(self, rows: CenteredRows) -> None:
        self.rows = rows
        self.gram, self.cross = self._multiply_columns(rows.X, rows.weights)
        design = jnp.pad(rows.X, ((0, 0), (1, 0)), constant_values=rows.has_intercept)
        self.fold_products = jax.lax.map(
            lambda mask: self._multiply_columns(design, mask * rows.weights), rows.fold_masks
        )

    def _multiply_columns(self, design: Array, weights: Array) -> tuple[Array, Array]:
        weighted = design.T * weights
        return matmul(weighted, design), matmul(weighted, self.rows.Y)

    def solve_ridge(self, penalties: Penalties) -> RidgeSolution:
        rows, omitted = self.rows, self.rows.omitted_residual
        basis, coef = _solve_normal_equations(self.gram, penalties, self.cross)
        residuals = rows.Y - matmul(rows.X, coef)
        leverages = rows.weights * (rows.has_intercept + jnp.sum(matmul(rows.X, basis) ** 2, 1))
        terms = (residuals, rows.weights[:, None]), (coef, penalties[:, None]), (omitted, 1)
        return RidgeSolution(
            residuals,
            1 - leverages,
            sum(multiply_columns(a * factor, a, rows.is_full) for a, factor in terms),  # type: ignore[arg-type]
            _compute_log_volume(self.gram, penalties, basis),
            1 - penalties * jnp.sum(basis**2, axis=1),
        )

    def score_folds(self, penalties: Penalties) -> Float[Array, " m"]:
        """Return the weighted mean squared error of the predictions from the other folds."""
        rows = self.rows
        total_gram, total_cross = (a.sum(0) for a in self.fold_products)
        diagonal = jnp.pad(penalties, (1, 0), constant_values=not rows.has_intercept)

        def sum_error_terms(products: tuple[Array, Array]) -> Array:
            gram, cross = products
            _, coef = _solve_normal_equations(total_gram - gram, diagonal, total_cross - cross)
            return jnp.sum(coef * (matmul(gram, coef) - 2 * cross), axis=0)

        return rows.sum_squares(rows.Y) + jax.lax.map(sum_error_terms, self.fold_products).sum(0)


class DualForm:
    """Takes the residuals from the solve, so that they keep their digits as λ approaches 0."""

    def __init__(self, rows: CenteredRows) -> None:
        self.rows = rows

    def _compute_kernel(self, penalties: Penalties) -> Float[Array, "n n"]:
        rows = self.rows
        kernel = matmul(rows.X / penalties, rows.X.T)
        # The intercept absorbs a constant, which removes the null vector of the centred kernel.
        offset = jax.lax.stop_gradient(matmul(rows.weights, jnp.diag(kernel)))
        return kernel + rows.has_intercept * offset / len(kernel)

    def _compute_annihilator(self, kernel: Array, weights: Array) -> tuple[Array, Scalar]:
        """Return I − H, where H is the hat matrix, and the log volume."""
        inverse, log_det = _invert_kernel(kernel, weights)
        if not self.rows.has_intercept:
            return inverse, -log_det
        column, row = inverse.sum(1), matmul(weights, inverse)
        return inverse - jnp.outer(column, row / row.sum()), -log_det - jnp.log(row.sum())

    def solve_ridge(self, penalties: Penalties) -> RidgeSolution:
        rows, kernel = self.rows, self._compute_kernel(penalties)
        annihilator, log_volume = self._compute_annihilator(kernel, rows.weights)
        residuals = matmul(annihilator, rows.Y)
        return RidgeSolution(
            residuals,
            jnp.diag(annihilator),
            multiply_columns(rows.Y * rows.weights[:, None], residuals, rows.is_full),
            log_volume,
            matmul(rows.weights, rows.X * matmul(annihilator, rows.X)) / penalties,
        )

    def score_folds(self, penalties: Penalties) -> Float[Array, " m"]:
        """Return the weighted mean squared error of the predictions from the other folds."""
        rows, kernel = self.rows, self._compute_kernel(penalties)

        def sum_errors(mask: Array) -> Array:
            annihilator, _ = self._compute_annihilator(kernel, (1 - mask) * rows.weights)
            return matmul(mask * rows.weights, matmul(annihilator, rows.Y) ** 2)

        return jax.lax.map(sum_errors, rows.fold_masks).sum(0)


def _solve_normal_equations(
    gram: Square, penalties: Penalties, cross: Float[Array, "p m"]
) -> tuple[Square, Float[Array, "p m"]]:
    """Return the inverse Cholesky factor of `gram` + diag(`penalties`), and the coefficients.

    Their derivative is another solve, which costs O(p²m) where that of the factor costs O(p³).
    """
    diagonal = penalties + _JITTER * (jnp.diag(gram) + penalties)
    basis = compute_inverse_root(gram + jnp.diag(diagonal))
    constant = jax.lax.stop_gradient(basis)
    return basis, jax.lax.custom_linear_solve(
        lambda coef: matmul(gram, coef) + diagonal[:, None] * coef,
        cross,
        lambda _, values: matmul(constant, matmul(constant.T, values)),
        symmetric=True,
    )


@jax.custom_jvp
def _compute_log_volume(gram: Square, penalties: Penalties, basis: Square) -> Scalar:
    """Return `RidgeSolution.log_volume`, given the `basis` of `_solve_normal_equations`."""
    return jnp.sum(jnp.log(penalties * jnp.diag(basis) ** 2))


@functools.partial(_compute_log_volume.defjvp, symbolic_zeros=True)
def _differentiate_log_volume(primals: Any, tangents: Any) -> tuple[Scalar, Scalar]:
    """A change of `penalties` alone costs O(p²)."""
    (_, penalties, basis), (gram_change, penalty_change, _) = primals, tangents
    change = jnp.zeros(())
    if not isinstance(gram_change, SymbolicZero):
        change -= jnp.sum(basis * matmul(gram_change, basis))
    if not isinstance(penalty_change, SymbolicZero):
        change += jnp.sum(penalty_change * (1 / penalties - jnp.sum(basis**2, axis=1)))
    return _compute_log_volume(*primals), change


@jax.custom_jvp
def _invert_kernel(kernel: Float[Array, "n n"], weights: Array) -> tuple[Array, Scalar]:
    """Return the inverse of K·diag(weights) + I, and the logarithm of its determinant."""
    inverse, basis = invert_weighted_kernel(kernel, weights)
    return inverse, -2 * jnp.sum(jnp.log(jnp.diag(basis)))


@_invert_kernel.defjvp
def _differentiate_inverse_kernel(primals: Any, tangents: Any) -> tuple[Any, Any]:
    inverse, log_det = _invert_kernel(*primals)
    change = matmul(inverse, jax.jvp(jnp.multiply, primals, tangents)[1])
    return (inverse, log_det), (-matmul(change, inverse), jnp.trace(change))
