"""The one derivative of a fit, whatever solved it: the implicit function theorem.

The coefficients satisfy two conditions. The criterion's gradient is 0 and, at deficient rank,
W = Gμ for some μ, where G is the Gram matrix: that is what minimum norm means. Multiplied by the
inverse Hessian at the fit, they have the identity as their Jacobian. The rule is built from
differentiable operations, so it also gives higher derivatives.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.fitting.config import FitConfig
from jaxreg.fitting.fit_result import Fit
from jaxreg.fitting.profile import (
    Estimates,
    Origin,
    Unknowns,
    center_rows,
    compute_estimates,
    compute_scatter,
    sum_residuals,
)
from jaxreg.fitting.summary_derivative import approximate_covariance, approximate_summary
from jaxreg.linalg.double_double import DoubleDouble
from jaxreg.linalg.scaling import compute_norm, divide_or_zero
from jaxreg.model.data import RegressionData
from jaxreg.model.model import Model
from jaxreg.model.params import Params, Scale, convert_to_log_var, get_diagonal
from jaxreg.model.reduced import Summary
from jaxreg.runtime.dtypes import FLOAT64_EPS, cast_floats, is_floating
from jaxreg.runtime.pytree import pytree, replace, select_tree
from jaxreg.solvers.problem import Point, Problem
from jaxreg.statistics.moments import Moments
from jaxreg.status import FAILED, Status, has_flag

_MAX_CG_ITERATIONS = 1000
_JITTER = 64 * FLOAT64_EPS


@pytree
class Subspace:
    """For a wide fit, W = `units`·`basis`·w on the row span. Off it, only the prior acts."""

    basis: Float[Array, "p r"]
    units: Float[Array, " p"]
    precision: Array


@pytree
class Linearization:
    """The float64 solution of one fit, and the factors of its Hessian."""

    unknowns: Unknowns
    origin: Origin
    scale: Scale
    summary: Summary
    variances: Float[Array, "p m"]
    """The diagonal of the objective's inverse Hessian in the coordinates, at fixed noise."""
    z_basis: Array | None
    ridge_weight: Array
    """The factor of a ridge's penalty in the Gram matrix over N."""
    precision_factors: Array
    """The factor of the prior's precision per feature, for each target, in the Hessian over N."""
    subspace: Subspace | None = None

    @classmethod
    def from_solution(cls, problem: Problem, point: Point) -> Linearization:
        reduced, rows = problem.reduced, problem.rows
        coef, _, level = problem.compute_coefficients(point)
        deviations = point.scale if point.scale.ndim < 2 else compute_norm(point.scale, axis=1)
        precision_ratio = problem.compute_mean_precision(point) / reduced.totals.mean_precision
        prior, totals = problem.model.prior_terms, reduced.totals
        curvature = prior.compute_target_curvatures(reduced, point.scale)
        variances = divide_or_zero(
            1, reduced.is_kept[:, None] * precision_ratio / deviations**2 + curvature**2
        )
        z_mean, z_basis = (None, None) if rows is None else (rows.z_mean, rows.z_basis)
        unknowns = Unknowns(coef, problem.compute_noise(point)[1])
        origin = Origin(reduced.x_mean, level, z_mean)
        ridge_weight = prior.get_penalty_weight(totals.weight) / totals.divisor
        factors = prior.compute_precision_factors(totals.weight, deviations**2) / totals.divisor
        summary = reduced.summarize(None if prior.is_in_gram else point.coordinates)
        return cls(
            unknowns,
            origin,
            point.scale,
            summary,
            variances,
            z_basis,
            ridge_weight,
            factors,
        )

    def apply_operator(
        self, vector: Array, diagonal: Array, get_complement: Callable[[Array], Array]
    ) -> Array:
        """Multiply by T·diag·Tᵀ, and off the span of a wide fit by `get_complement(precision)`."""
        basis, subspace = self.summary.basis, self.subspace
        if subspace is None:
            return basis @ (diagonal * (basis.T @ vector))
        scaled = subspace.units[:, None] * vector
        narrow = subspace.basis.T @ scaled
        outside = (scaled - subspace.basis @ narrow).T * get_complement(subspace.precision)
        return subspace.units[:, None] * (
            subspace.basis @ (basis @ (diagonal * (basis.T @ narrow))) + outside.T
        )

    def invert_gram(self, vector: Array) -> Array:
        """Multiply by the pseudo-inverse of the penalised Gram matrix over N."""
        return self.apply_operator(
            vector,
            self.summary.is_kept[:, None],
            lambda q: divide_or_zero(1, q * self.ridge_weight),
        )

    def project_on_null_space(self, vector: Array) -> Array:
        return self.apply_operator(
            vector, ~self.summary.is_kept[:, None], lambda precision: precision == 0
        )

    def precondition(self, vector: Unknowns) -> Unknowns:
        """Multiply by an approximation of the inverse Hessian of the objective over N."""
        factors = self.precision_factors[..., None]
        coef = self.apply_operator(
            vector.coef, self.variances, lambda q: divide_or_zero(1, factors * q)
        )
        return Unknowns(
            coef, None if self.z_basis is None else 2 * self.z_basis @ (vector.gamma @ self.z_basis)
        )


def approximate_fit(
    source: RegressionData | Moments, config: FitConfig, fit: Fit, state: Linearization
) -> Fit:
    """Return `fit` as a locally valid, differentiable function of `source` and `config`."""
    # The masks keep the NaN of a failed fit out of the gradient of an input that it shares.
    is_ok, origin = ~has_flag(fit.status, FAILED), state.origin

    def mask_inputs(tree: Any) -> Any:
        return jax.tree.map(lambda x: jnp.where(is_ok, x, 0) if is_floating(x) else x, tree)

    model = mask_inputs(cast_floats(config.model, float))
    if isinstance(source, Moments):
        source = mask_inputs(source)
    else:
        source = center_rows(source, origin, is_ok)
    jitter = compute_jitter(fit, state.summary, model)
    count, is_in_gram = state.summary.totals.divisor, model.prior_terms.is_in_gram

    def compute_squares(coef: Array) -> Array:
        sums = sum_residuals(source, origin, Unknowns(coef, None), model)
        _, scatter, ridge_scatter = compute_scatter(sums, coef, model)
        return get_diagonal(scatter + ridge_scatter).sum() / (2 * count)

    def compute_objective(unknowns: Unknowns, source: Any = source, model: Model = model) -> Array:
        estimates = compute_estimates(
            sum_residuals(source, origin, unknowns, model),
            unknowns.coef,
            model,
            jitter,
            state.scale,
        )
        return (estimates.nll + estimates.penalty) / count

    def multiply_by_hessian(vector: Unknowns) -> Unknowns:
        gradient = jax.grad(
            lambda at: compute_objective(at, *jax.lax.stop_gradient((source, model)))
        )
        return jax.jvp(gradient, (state.unknowns,), (vector,))[1]

    def compute_newton_step(unknowns: Unknowns) -> Unknowns:
        if is_in_gram and unknowns.gamma is None:
            return Unknowns(state.invert_gram(jax.grad(compute_squares)(unknowns.coef)), None)
        return jax.lax.custom_linear_solve(
            multiply_by_hessian,
            jax.grad(compute_objective)(unknowns),
            lambda operator, b: _solve_conjugate_gradients(operator, b, state.precondition),
            symmetric=True,
        )

    def compute_conditions(variables: tuple[Unknowns, Any]) -> tuple[Unknowns, Any]:
        unknowns, multipliers = variables
        step = compute_newton_step(unknowns)
        if multipliers is None:
            return step, None
        _, gram_product = jax.jvp(jax.grad(compute_squares), (unknowns.coef,), (multipliers,))
        excess = unknowns.coef - gram_product
        step = step._replace(coef=step.coef + state.project_on_null_space(excess))
        null_part = state.project_on_null_space(multipliers)
        return step, state.invert_gram(step.coef - excess) + null_part

    start = state.unknowns, state.invert_gram(state.unknowns.coef) if is_in_gram else None
    (coef, gamma), _ = jax.lax.custom_root(
        compute_conditions, start, lambda _, x: x, solve_identity
    )
    sums = sum_residuals(source, origin, Unknowns(coef, gamma), model)
    estimates = compute_estimates(sums, coef, model, jitter, state.scale)
    nearby = replace(fit, covariance=None)
    if isinstance(source, RegressionData) and gamma is not None:
        centered = Params(coef, estimates.level, convert_to_log_var(estimates.scale), gamma)
        nearby = replace(fit, covariance=approximate_covariance(source, origin, centered, model))
    if fit.summary is not None:
        summary, mean_change = approximate_summary(state.summary, source, origin, coef, model)
        shift = replace(fit.shift, low=fit.shift.low + mean_change)
        nearby = replace(nearby, summary=summary, shift=shift)
    nearby = replace_estimates(nearby, estimates, Unknowns(coef, gamma), origin, sums.count, config)
    return select_tree(is_ok, nearby, fit)


def replace_estimates(
    fit: Fit,
    estimates: Estimates,
    unknowns: Unknowns,
    origin: Origin,
    count: Array,
    config: FitConfig,
) -> Fit:
    """Return `fit` with the differentiable values of `estimates` and `unknowns`."""
    (level, scale, nll, penalty), (coef, gamma), noise = estimates, unknowns, config.model.noise
    log_var = convert_to_log_var(scale) - (0 if gamma is None else gamma @ origin.z)
    level, format = origin.y + level, config.format
    params = format.make_params(coef, level - origin.x.high @ coef, log_var, gamma, noise)
    shift_error = (DoubleDouble.convert(fit.shift.high) - origin.x).high + fit.shift.low
    return replace(
        fit,
        params=params,
        noise_var=format.compute_noise_var(scale, params, noise),
        log_likelihood=-nll,
        objective=(nll + penalty) / jnp.where(count == 0, 1, count),
        centered_intercept=(level + shift_error @ coef).reshape(format.target_shape),
        last_iterate=None if fit.last_iterate is None else params,
    )


def compute_jitter(fit: Fit, summary: Summary, model: Model) -> Array:
    """Return the variance that keeps the noise of an exact fit differentiable."""
    spread = summary.target_scale**2
    is_exact = summary.is_exact
    is_exact = is_exact if len(summary.residual) == 1 else is_exact.any()
    if model.noise.has_prior or not model.prior_terms.is_in_gram:  # the noise may still be above 0
        is_pooled = model.noise.kind == "isotropic" and not model.noise.has_prior
        is_exact &= has_flag(fit.status, Status.EXACT_FIT) | is_pooled
    return jnp.where(is_exact, _JITTER * jnp.where(spread > 0, spread, 1), 0)


def solve_identity[T](operator: Callable[[T], T], vector: T) -> T:
    """Solve with an `operator` that is the identity here, but not in higher derivatives."""
    return jax.lax.custom_linear_solve(operator, vector, lambda _, b: b, lambda _, b: b)


def _solve_conjugate_gradients[T](
    operator: Callable[[T], T], b: T, precondition: Callable[[T], T]
) -> T:
    """Solve to rounding, judged in the preconditioner's norm, which is free of units."""

    def dot(u: T, v: T) -> Array:
        return sum(map(jnp.sum, jax.tree.leaves(jax.tree.map(jnp.multiply, u, v))))  # type: ignore[return-value]

    def add_multiple(u: T, factor: Array, v: T) -> T:
        return jax.tree.map(lambda x, y: x + factor * y, u, v)

    def take_step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        x, residual, direction, size, count = state
        product = operator(direction)
        step_size = size / dot(direction, product)
        residual = add_multiple(residual, -step_size, product)
        preconditioned = precondition(residual)
        new_size = dot(residual, preconditioned)
        direction, x = (
            add_multiple(preconditioned, new_size / size, direction),
            add_multiple(x, step_size, direction),
        )
        return x, residual, direction, new_size, count + 1

    direction = precondition(b)
    size = dot(b, direction)
    return jax.lax.while_loop(
        lambda state: (state[3] > size * (16 * FLOAT64_EPS) ** 2) & (state[4] < _MAX_CG_ITERATIONS),
        take_step,
        (jax.tree.map(jnp.zeros_like, b), b, direction, size, 0),
    )[0]
