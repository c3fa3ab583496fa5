"""The derivative of a fit's `Summary`, and so of its posterior and its standard errors.

Each field keeps its accurate value, and takes only its change from plain products of the data.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxreg.fitting.profile import Origin, Unknowns, compute_scatter, sum_residuals
from jaxreg.linalg.definite import compute_inverse_root
from jaxreg.linalg.scaling import compute_norm, divide_or_zero, power_of_two
from jaxreg.model.data import RegressionData, subtract_shift
from jaxreg.model.model import Model
from jaxreg.model.objectives import compute_objective
from jaxreg.model.params import Params, get_diagonal
from jaxreg.model.priors.quadratic import apply_penalty
from jaxreg.model.reduced import Summary, Totals, UnpenalizedTerms
from jaxreg.runtime.pytree import replace
from jaxreg.statistics.moments import Moments


def approximate_summary(
    summary: Summary, source: RegressionData | Moments, origin: Origin, coef: Array, model: Model
) -> tuple[Summary, Float[Array, " p"]]:
    """Return `summary` as a function of the other arguments, and the change in the mean of X.

    Only the norms of the columns of `residual` have a derivative. `x_scale` has none.
    """
    prior, sums = model.prior_terms, sum_residuals(source, origin, Unknowns(coef, None), model)
    is_empty = summary.totals.count == 0
    divisor = jnp.where(is_empty, 1, sums.count)
    x_sums, gram = _sum_features(source, origin, summary.basis)
    mean_change = _get_change(x_sums / sums.weight) if model.intercept else jnp.zeros_like(x_sums)
    gram -= jnp.outer(x_sums @ summary.basis, mean_change @ summary.basis)
    totals = Totals(
        sums.count,
        jnp.where(is_empty, 1, sums.weight / divisor),
        sums.log_precision / divisor,
        summary.totals.fractional,
    )

    def compute_mean_squares(coef: Array) -> Float[Array, " m"]:
        sums = sum_residuals(source, origin, Unknowns(coef, None), model)
        _, scatter, ridge_scatter = compute_scatter(sums, coef, model)
        return get_diagonal(scatter + ridge_scatter * prior.is_in_gram) / divisor

    zeros, residual_squares = jnp.zeros_like(coef), compute_mean_squares(coef)
    if (terms := summary.unpenalized) is not None:
        terms = UnpenalizedTerms(
            terms.gram + _get_change(gram / divisor),
            _move_norms(terms.residual_scale[None], residual_squares)[0],
            _move_norms(terms.target_scale[None], compute_mean_squares(zeros))[0],
        )
        return replace(summary, totals=totals, unpenalized=terms), mean_change
    if (penalty := prior.get_ridge_penalty()) is not None:
        ridge = summary.basis.T @ apply_penalty(penalty, summary.basis)
        gram += prior.get_penalty_weight(sums.weight) * ridge
    change = jnp.where(summary.is_kept & summary.is_kept[:, None], _get_change(gram / divisor), 0)
    basis = summary.basis @ compute_inverse_root(jnp.eye(len(gram)) + change)
    cross_products = jax.grad(lambda coef: compute_mean_squares(coef).sum() / -2)(zeros)
    projected = summary.projected + _get_change((basis * summary.is_kept).T @ cross_products)
    residual = _move_norms(summary.residual, residual_squares)
    nearby = replace(summary, totals=totals, basis=basis, projected=projected, residual=residual)
    return nearby, mean_change


def approximate_covariance(
    rows: RegressionData, origin: Origin, centered: Params, model: Model
) -> Float[Array, "k k"]:
    """Return `Fit.covariance`, given the rows and the optimal parameters about `origin`."""
    flat, unravel = ravel_pytree(centered)

    def compute_value(flat: Array) -> Array:
        params = unravel(flat)
        if model.intercept:
            return compute_objective(params, rows, model)
        fixed = replace(params, intercept=jnp.zeros(1))
        return compute_objective(fixed, rows, model) + jnp.sum(params.intercept**2)

    def compute_estimates(flat: Array) -> Array:
        params = unravel(flat)
        intercept = (params.intercept - origin.x.high @ params.coef) * model.intercept
        log_var = params.log_var - params.gamma @ origin.z
        return ravel_pytree((intercept, params.coef, log_var, params.gamma))[0]

    root = compute_inverse_root(jax.hessian(compute_value)(flat))
    root = jax.jacfwd(compute_estimates)(flat) @ root
    return root @ root.T


def _get_change(value: Array) -> Array:
    """Return zeros with the derivatives of `value`."""
    return value - jax.lax.stop_gradient(value)


def _move_norms(rows: Float[Array, "_ m"], squares: Float[Array, " m"]) -> Float[Array, "_ m"]:
    """Return `rows`, with the derivatives of `squares` in the squared norms of its columns."""
    inverse = divide_or_zero(1, compute_norm(rows))
    return rows * jnp.sqrt(1 + _get_change(squares) * inverse * inverse)


def _sum_features(source: RegressionData | Moments, origin: Origin, basis: Array) -> Any:
    """Return the weighted sums of X about `origin`, and the Gram matrix of that X times `basis`."""
    if not isinstance(source, Moments):
        weights, coordinates = source.effective_weights, source.X @ basis
        sums = weights @ source.X, (coordinates.T * weights) @ coordinates
        return sums if source.axis_names is None else jax.lax.psum(sums, source.axis_names)
    q, scaling = 1 + len(basis), source.scaling
    cross = source.cross.high[:q, :q] * power_of_two(scaling.weight_exponent)
    units = power_of_two(scaling.exponents[:q])
    # Each centred feature is the scaled [1 X] times `loadings`.
    offset = subtract_shift(scaling.shift[1:q], origin.x)
    loadings = jnp.vstack([offset, jnp.eye(q - 1)]) * units[:, None]
    coordinates = loadings @ basis
    return units[0] * cross[0] @ loadings, coordinates.T @ cross @ coordinates
