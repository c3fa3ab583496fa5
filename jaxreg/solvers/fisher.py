"""The functions whose Hessians give the Fisher information, and the curvature of a noise floor."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from jaxreg.model.likelihood import compute_gaussian_nll
from jaxreg.model.params import (
    Scale,
    convert_to_log_var,
    convert_to_scale,
    divide_scale,
    unwhiten,
    whiten,
)
from jaxreg.runtime.pytree import replace
from jaxreg.solvers.problem import Point, Problem


def compute_expected_nll(problem: Problem, point: Point, truth: Point) -> Scalar:
    """Return `nll` over N at `point`, up to linear terms, for targets drawn at `truth`."""
    error = replace(
        point, coordinates=point.coordinates - truth.coordinates, offset=point.offset - truth.offset
    )
    if problem.rows is not None:
        data = problem.get_weighted_rows(point)
        true_precision: Any = problem.get_weighted_rows(truth).precision
        variances = problem.compute_fitted_values(error)[:, 0] ** 2
        variances += truth.scale**2 / true_precision
        squares = data.effective_weights @ variances / point.scale[0] ** 2
        return compute_gaussian_nll(squares, point.scale, 1, data.compute_count_terms()[1].sum())
    noise_rows = jnp.diag(truth.scale) if truth.scale.ndim < 2 else truth.scale.T
    misfit = error.coordinates * problem.reduced.is_kept[:, None]
    rows = jnp.vstack([misfit, error.offset, noise_rows])
    value = compute_gaussian_nll(jnp.sum(whiten(rows, point.scale) ** 2), point.scale, 1, 0)
    if not problem.model.prior_terms.is_in_gram:
        return value
    # The reduced rows include the ridge, which is not part of the likelihood.
    return value - problem.compute_penalty(replace(point, scale=truth.scale))


def linearize_in_noise(
    problem: Problem, point: Point, scale: Scale, noise_unit: Scale, target_unit: Float[Array, " m"]
) -> Scalar:
    """Return the change of the objective from `point` to `scale`, to first order in log Σ.

    Its Hessian is the curvature of a smooth floor, on which the Fisher information is 0.
    """

    def compute_value(log_var: Array) -> Scalar:
        scale = unwhiten(convert_to_scale(log_var, len(log_var)).T, noise_unit).T
        return problem.compute_objective(replace(point, scale=scale), target_unit)

    start, end = (convert_to_log_var(divide_scale(s, noise_unit)) for s in (point.scale, scale))
    return jnp.sum(jax.grad(compute_value)(start) * (end - start))
