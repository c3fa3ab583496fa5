"""The objective on the reduced data, and its closed-form optimum."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from jaxreg.linalg.matmul import matmul, sum_axis
from jaxreg.linalg.scaling import compute_norm
from jaxreg.model.data import RegressionData
from jaxreg.model.likelihood import compute_gaussian_nll
from jaxreg.model.model import Model
from jaxreg.model.objectives import apply_row_noise
from jaxreg.model.params import Params, Scale, convert_to_log_var, get_diagonal, whiten
from jaxreg.model.reduced import ReducedData
from jaxreg.runtime.dtypes import cast_floats
from jaxreg.runtime.pytree import pytree, replace
from jaxreg.solvers.row_noise import WhitenedRows
from jaxreg.status import Status


@pytree
class Point:
    """Parameters as the reduced data sees them, free of the conditioning and offsets of X."""

    coordinates: Float[Array, "p m"]
    """factor @ W."""
    offset: Float[Array, " m"]
    """√(Σαq / N) times the amount by which the fit misses the mean."""
    scale: Scale
    """The noise; if it varies by row, at the mean of Z."""
    gamma: Any = None
    """The slopes of log σ² on the whitened Z."""


@pytree
class Problem:
    """Reduced data, and the model that is fitted to it."""

    reduced: ReducedData
    model: Model
    rows: WhitenedRows | None
    optimum: Point
    """The global minimum, if the model has a closed form."""
    start: Point
    """Where `fit` starts a solver: at zero coefficients, or near the lowest of several minima."""
    rank: Array
    """Of the penalised problem, without the intercept."""
    status: Array
    """The flags that the data and the model determine, whatever the solver."""

    @classmethod
    def from_reduced(
        cls, reduced: ReducedData, model: Model, data: RegressionData | None
    ) -> Problem:
        """`data` is needed only if the noise varies by row."""
        prior = model.prior_terms
        reduced = prior.align_axes(reduced, model.noise)
        rows = None if data is None else WhitenedRows.from_data(data, reduced)
        problem = cls(reduced, model, rows, *[None] * 4)  # type: ignore[arg-type]
        zero = problem.get_zero_point()
        best_scale, start_scale = prior.solve_noise(reduced, model.noise)
        optimum, start = (
            zero
            if scale is None
            else replace(zero, coordinates=prior.solve_coordinates(reduced, scale), scale=scale)
            for scale in (best_scale, start_scale)
        )
        rank = prior.compute_rank(reduced, reduced.coef, zero.scale)
        return replace(
            problem, optimum=optimum, start=start, rank=rank, status=problem._compute_status(rank)
        )

    def _compute_status(self, rank: Array) -> Array:
        reduced, status = self.reduced, self.model.compute_status(self.reduced, rank)
        # A result that awaits the next level is discarded, so no solver needs to run on it.
        is_valid = ~reduced.needs_next_level
        for constraint in self.model.list_constraints():
            is_valid &= constraint.is_satisfied
        if self.rows is not None:
            is_valid &= jnp.isfinite(self.rows.z_basis).all()
        status = jnp.where(is_valid, status, Status.INVALID_DATA.value)
        return jnp.where(reduced.status == 0, status, reduced.status)

    def get_zero_point(self) -> Point:
        """Return zero coefficients, with the intercept and the noise that are optimal for them."""
        zeros = jnp.zeros_like(self.reduced.projected)
        scale = self.model.solve_scale(self.reduced, zeros)
        gamma = None if self.rows is None else jnp.zeros_like(self.rows.z_mean)
        return Point(zeros, jnp.zeros(len(scale)), scale, gamma)

    def compute_objective(self, point: Point, unit: Float[Array, " m"] | None = None) -> Scalar:
        """Return `map_objective` over N.

        The targets are first divided by `unit`, if given, so that no derivative overflows.
        """
        totals, scale = self.reduced.totals, point.scale
        if self.rows is None:
            rows = [self.reduced.compute_residual_rows(point.coordinates), point.offset[None]]
            residuals = jnp.vstack(rows)
            weights: Any = 1.0
            log_precision = totals.mean_log_precision
        else:
            data = self.get_weighted_rows(point)
            residuals = data.Y - self.compute_fitted_values(point)
            weights = data.effective_weights[:, None]
            log_precision = data.compute_count_terms()[1].sum()
        if unit is None:
            squares, log_unit = whiten(residuals, scale) ** 2, jnp.zeros(())
        else:
            residuals, scale = residuals * (1 / unit), (scale.T * (1 / unit)).T
            squares = residuals**2 / scale**2 if scale.ndim < 2 else whiten(residuals, scale) ** 2
            log_unit = sum_axis(jnp.log(unit))
        count = jnp.sign(totals.count) if self.model.allows_empty_data else 1
        squares = sum_axis(sum_axis(weights * squares))
        value = compute_gaussian_nll(squares, scale, count, log_precision) + count * log_unit
        if self.rows is None and self.model.prior_terms.is_in_gram:
            return value + self.model.noise.compute_penalty(point.scale) / totals.divisor
        return value + self.compute_penalty(point)

    def compute_penalty(self, point: Point) -> Scalar:
        """Return the penalty of the priors over N."""
        totals, coef = self.reduced.totals, self.compute_coefficients(point)[0]
        total_weight = totals.count * self.compute_mean_precision(point)
        return self.model.compute_penalty(coef, point.scale, total_weight) / totals.divisor

    def get_weighted_rows(self, point: Point) -> RegressionData:
        return apply_row_noise(self.rows.data, self.model.noise, point.gamma)  # type: ignore[union-attr]

    def compute_fitted_values(self, point: Point) -> Float[Array, "n m"]:
        """Return the fitted values of `rows`, about the mean of the targets."""
        return self._get_mean_error(point) + matmul(self.rows.data.X, point.coordinates)  # type: ignore[union-attr]

    def compute_mean_precision(self, point: Point) -> Scalar:
        if self.rows is None:
            return self.reduced.totals.mean_precision
        return self.get_weighted_rows(point).effective_weights.sum()

    def compute_stiffness(self, scale: Scale) -> Float[Array, " p"]:
        """Return the square root of the objective's curvature in each coordinate, times σ."""
        prior = self.model.prior_terms
        if prior.is_in_gram:
            return jnp.ones(len(self.reduced.coef))
        curvature = prior.compute_curvature(self.reduced, scale) * compute_norm(scale.ravel())
        stiffness = jnp.hypot(self.reduced.is_kept.astype(float), curvature)
        return jnp.where(stiffness == 0, 1, stiffness)

    def compute_coefficients(self, point: Point) -> tuple[Array, Array, Array]:
        """Return W, b and the fitted value at the mean of X.

        They are measured from the least-squares solution where possible, to keep its digits.
        """
        reduced, mean_error = self.reduced, self._get_mean_error(point)
        centered_intercept = reduced.y_mean.high + (reduced.y_mean.low + mean_error)
        if not self.model.prior_terms.is_in_gram:
            coef = matmul(reduced.basis, point.coordinates)
            return coef, centered_intercept - matmul(reduced.x_mean.high, coef), centered_intercept
        if point.coordinates is reduced.projected:
            return reduced.coef, reduced.intercept + mean_error, centered_intercept
        step = matmul(reduced.kept_basis, point.coordinates - reduced.projected)
        intercept = reduced.intercept + (mean_error - matmul(reduced.x_mean.high, step))
        return reduced.coef + step, intercept, centered_intercept

    def locate_point(self, coef: Array, intercept: Any, scale: Scale, gamma: Array | None) -> Point:
        """Return the point for parameters in the caller's units, after `center_noise`."""
        reduced = self.reduced
        mean_error = (
            intercept * self.model.intercept
            + matmul(reduced.x_mean.high, coef)
            - reduced.y_mean.high
        )
        if self.rows is not None:
            gamma = jnp.zeros_like(self.rows.z_mean) if gamma is None else gamma
            gamma = self.rows.z_factor @ gamma
        offset = jnp.sqrt(reduced.totals.mean_precision) * mean_error
        return Point(matmul(reduced.factor, coef), offset, scale, gamma)

    def center_noise(self, params: Params) -> Params:
        """Return the caller's `params` in float64, with `log_var` at the mean of Z."""
        params = cast_floats(params, float)
        if self.rows is None or params.gamma is None:
            return params
        return replace(params, log_var=params.log_var + params.gamma @ self.rows.z_mean)

    def compute_noise(self, point: Point) -> tuple[Array, Array | None]:
        """Return `log_var` at z = 0, and its slopes on the caller's Z."""
        log_var = convert_to_log_var(point.scale)
        if self.rows is None:
            return log_var, None
        gamma = self.rows.z_basis @ point.gamma
        return log_var - gamma @ self.rows.z_mean, gamma

    def compute_minimum(self) -> Scalar:
        """Return the objective at `optimum`, which is −∞ for an exact fit without a floor."""
        is_unbounded = (get_diagonal(self.optimum.scale) == 0).any()
        return jnp.where(is_unbounded, -jnp.inf, self.compute_objective(self.optimum))

    def _get_mean_error(self, point: Point) -> Float[Array, " m"]:
        return point.offset / jnp.sqrt(self.reduced.totals.mean_precision) * self.model.intercept
