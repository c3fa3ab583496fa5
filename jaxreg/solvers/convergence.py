"""The scale-free distance from a point to the optimum, which decides convergence."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Scalar

from jaxreg.linalg.cholesky import Square, invert_cholesky
from jaxreg.linalg.scaling import compute_norm
from jaxreg.model.params import (
    Scale,
    compare_scales,
    convert_to_scale,
    get_diagonal,
    unwhiten,
    whiten,
)
from jaxreg.runtime.pytree import replace
from jaxreg.solvers.problem import Point, Problem

_MIN_SIGNAL = 0.01  # coefficients this far below the targets' scale are judged against it


def compute_distance(problem: Problem, point: Point, target_scale: Scale, dtype: Any) -> Scalar:
    """Return the larger of the relative distances in the fitted values and in the noise.

    With several minima, it is the distance from the optimum for the current noise, so any counts.
    """
    if not problem.model.has_closed_form:
        return _estimate_distance(problem, point, target_scale, dtype)
    reduced, prior = problem.reduced, problem.model.prior_terms
    best = prior.solve_coordinates(reduced, point.scale)
    stiffness = reduced.is_kept if prior.is_in_gram else problem.compute_stiffness(point.scale)
    signal = measure_step(best * stiffness[:, None], jnp.zeros_like(point.offset), target_scale)
    error = measure_step(
        (point.coordinates - best) * stiffness[:, None], point.offset, target_scale
    )
    best_scale = problem.model.solve_scale(reduced, None if prior.is_in_gram else best)
    return jnp.maximum(
        error / jnp.maximum(signal, _MIN_SIGNAL), compare_scales(point.scale, best_scale)
    )


def measure_step(coordinates: Array, offset: Array, target_scale: Scale) -> Scalar:
    """Return the change in the fitted values that a step causes, as a fraction of their scale."""
    return jnp.sqrt(jnp.sum(whiten(jnp.vstack([coordinates, offset]), target_scale) ** 2))


def _estimate_distance(problem: Problem, point: Point, target_scale: Scale, dtype: Any) -> Scalar:
    """Return the length of the gradient divided by the curvature."""
    unit, m = get_diagonal(target_scale), len(target_scale)

    def stretch_scale(log_stretch: Array) -> Scale:
        return unwhiten(convert_to_scale(log_stretch, m).T, point.scale).T

    def compute_value(point: Point, log_stretch: Array) -> Scalar:
        return problem.compute_objective(replace(point, scale=stretch_scale(log_stretch)), unit)

    gradient, noise_gradient = jax.grad(compute_value, (0, 1))(point, jnp.zeros_like(point.scale))
    scale = _compute_mean_scale(problem, point)
    stiffness = problem.compute_stiffness(scale)[:, None]

    def multiply_by_noise(rows: Array) -> Array:
        return unwhiten(unwhiten(rows, scale.T), scale)

    step = multiply_by_noise(gradient.coordinates) / stiffness
    if not problem.model.prior_terms.has_closed_form:  # its Hessian is not diagonal

        def compute_at_coordinates(coordinates: Array) -> Array:
            return problem.compute_objective(replace(point, coordinates=coordinates), unit)

        hessian = jax.hessian(compute_at_coordinates)(point.coordinates)
        inverse = invert_cholesky(regularize_hessian(hessian.reshape(step.size, step.size)))
        newton_step = (inverse @ (gradient.coordinates.ravel() @ inverse)).reshape(step.shape)
        step = jnp.where(jnp.isfinite(newton_step).all(), newton_step * stiffness, step + unit)
    error = measure_step(step, multiply_by_noise(gradient.offset[None])[0], target_scale)
    proposal = problem.model.noise.constrain(stretch_scale(jnp.clip(-2 * noise_gradient, -1, 1)))
    noise_error = compare_scales(proposal, point.scale) / 2
    if gradient.gamma is not None:
        noise_error = jnp.hypot(noise_error, compute_norm(gradient.gamma))
    allowance = compute_noise_allowance(scale, target_scale, dtype)
    return jnp.maximum(error, noise_error / allowance)


def compute_noise_allowance(scale: Scale, target_scale: Scale, dtype: Any) -> Scalar:
    """Return the factor by which the noise may exceed the default tolerance.

    Without a closed form the noise is fitted to the rounded coefficients. In a close fit, that
    rounding moves it by about eps times the ratio of the targets' scale to the noise.
    """
    ratio = jnp.max(get_diagonal(target_scale) / get_diagonal(scale))
    return jnp.maximum(float(jnp.finfo(dtype).eps) ** 0.25 * ratio, 1)


def confirm_distance(
    problem: Problem, point: Point, target_scale: Scale, dtype: Any, estimate: Scalar, tol: Any
) -> Scalar:
    """Return `estimate`, or the length of a Newton step if it is within `tol` and uncertain.

    When the noise varies by row, a few rows can dominate the mean curvature that the estimate uses.
    """
    if problem.rows is None:
        return estimate
    unit = get_diagonal(target_scale)
    is_free = problem.reduced.is_kept | (not problem.model.prior_terms.is_in_gram)
    zeros, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, point))

    def take_step(flat: Array) -> Point:
        step = unravel(flat)
        return Point(
            point.coordinates + step.coordinates * is_free[:, None] * unit,
            point.offset + step.offset * unit,
            point.scale * jnp.exp(step.scale / 2),
            point.gamma + step.gamma,
        )

    def measure_newton_step() -> Scalar:
        compute_gradient = jax.grad(lambda flat: problem.compute_objective(take_step(flat), unit))
        gradient, differentiate = jax.linearize(compute_gradient, zeros)
        inverse = invert_cholesky(regularize_hessian(jax.vmap(differentiate)(jnp.eye(len(zeros)))))
        end = take_step(-inverse @ (gradient @ inverse))
        distance = measure_distance(problem, point, end, target_scale, dtype)
        return jnp.where(jnp.isfinite(distance), distance, 1)

    return jax.lax.cond(estimate <= tol, measure_newton_step, lambda: estimate)


def compute_errors(
    problem: Problem, point: Point, optimum: Point, target_scale: Scale
) -> tuple[Scalar, Scalar]:
    """Return the relative distances from `optimum` in the fitted values and in the noise."""
    misfit = jnp.where(problem.reduced.is_kept[:, None], point.coordinates - optimum.coordinates, 0)
    coef_error = measure_step(misfit, point.offset - optimum.offset, target_scale)
    noise_error = compare_scales(point.scale, optimum.scale)
    if point.gamma is not None:
        noise_error = jnp.maximum(noise_error, compute_norm(point.gamma - optimum.gamma))
    return coef_error, noise_error


def measure_distance(
    problem: Problem, point: Point, optimum: Point, target_scale: Scale, dtype: Any
) -> Scalar:
    """Return the distance from a known `optimum`, when the noise varies by row."""
    coef_error, noise_error = compute_errors(problem, point, optimum, target_scale)
    allowance = compute_noise_allowance(_compute_mean_scale(problem, optimum), target_scale, dtype)
    return jnp.maximum(coef_error, noise_error / allowance)


def _compute_mean_scale(problem: Problem, point: Point) -> Scale:
    """Return the constant noise that gives the coefficients the same mean curvature."""
    precision_ratio = problem.compute_mean_precision(point) / problem.reduced.totals.mean_precision
    return point.scale / jnp.sqrt(precision_ratio)


def regularize_hessian(hessian: Square, eps: float = float(jnp.finfo("float64").eps)) -> Square:
    """Give some curvature to parameters that the objective ignores, whose gradient is 0."""
    diagonal = jnp.diag(hessian)
    return hessian + jnp.diag(jnp.where(diagonal == 0, 1, len(hessian) * eps * diagonal))
