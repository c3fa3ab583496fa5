"""The objectives, as functions of `Params` and the rows."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Scalar

from jaxreg.linalg.matmul import matmul
from jaxreg.model.data import RegressionData
from jaxreg.model.likelihood import compute_gaussian_nll
from jaxreg.model.model import Model
from jaxreg.model.noise import NoiseModel
from jaxreg.model.params import Params, Scale, convert_to_scale, whiten
from jaxreg.runtime.pytree import replace


def compute_objective(params: Params, data: RegressionData, model: Model) -> Scalar:
    """Return `map_objective`, for data in which the inactive rows are finite too."""
    params, data = absorb_row_noise(params, data, model.noise)
    distances, coef, scale = _compute_distances(params, data, model.noise)
    weights = data.effective_weights
    counts, log_precisions = data.compute_count_terms()
    value = compute_gaussian_nll(
        jnp.sum(weights * distances), scale, counts.sum(), log_precisions.sum()
    )
    return value + model.compute_penalty(coef, scale, weights.sum())


def absorb_row_noise(
    params: Params, data: RegressionData, noise: NoiseModel
) -> tuple[Params, RegressionData]:
    """Return the same model with σ² = 1, if the noise varies by row.

    σ² is the variance at z = 0, which can be out of range if Z has an offset, as a year has.
    """
    if data.noise_features is None or params.gamma is None:
        return params, data
    data = apply_row_noise(data, noise, params.gamma, jnp.reshape(params.log_var, ()))
    return replace(params, log_var=jnp.zeros_like(params.log_var), gamma=None), data


def apply_row_noise(
    data: RegressionData, noise: NoiseModel, gamma: Array | None, log_var: ArrayLike = 0
) -> RegressionData:
    """Return `data` with any noise that varies by row, times exp(`log_var`), in its precisions."""
    if data.noise_features is None or gamma is None:
        return data
    precision = jnp.exp(noise.compute_log_precision(gamma, data.noise_features) - log_var)
    precision = precision if data.precision is None else precision * data.precision
    return replace(data, precision=precision, noise_features=None)


def _compute_distances(
    params: Params, data: RegressionData, noise: NoiseModel
) -> tuple[Array, Array, Scale]:
    """Return rᵢᵀΣ⁻¹rᵢ for each row, the coefficients as a matrix, and the scale of Σ."""
    p, m = data.X.shape[1], data.Y.shape[1]
    coef = jnp.reshape(params.coef, (p, m))
    scale = convert_to_scale(params.log_var, m)
    scale = noise.constrain(scale) if noise.has_floor else scale
    residuals = data.Y - params.intercept - matmul(data.X, coef)
    return jnp.sum(whiten(residuals, scale) ** 2, axis=1), coef, scale


def compute_log_density(params: Params, data: RegressionData, model: Model) -> Array:
    params, data = absorb_row_noise(params, data, model.noise)
    distances, _, scale = _compute_distances(params, data, model.noise)
    precision = jnp.ones_like(distances) if data.precision is None else data.precision
    return -compute_gaussian_nll(precision * distances, scale, 1, jnp.log(precision))


def compute_guarded_objective(params: Params, data: RegressionData, model: Model) -> Scalar:
    """Return `map_objective`. X is masked, and so copied, only if some row is inactive."""
    if data.weights is None and data.precision is None:
        return compute_objective(params, data, model)
    return jax.lax.cond(
        data.is_active.all(),
        jax.checkpoint(lambda: compute_objective(params, data, model)),
        jax.checkpoint(lambda: compute_objective(params, data.remove_hidden_values(), model)),
    )
