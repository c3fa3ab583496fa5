"""Scores for each penalty and target, of which the lowest is the best."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Scalar

from jaxreg.fitting.batching import open_rows
from jaxreg.linalg.definite import compute_safe_root
from jaxreg.linalg.matmul import matmul, multiply_columns
from jaxreg.linalg.scaling import compute_norm
from jaxreg.model.data import RegressionData, subtract_shift
from jaxreg.model.likelihood import compute_gaussian_nll
from jaxreg.model.model import Model
from jaxreg.model.params import factor_variance, get_diagonal, whiten
from jaxreg.model.reduced import Totals
from jaxreg.model_selection.ridge_path import RidgePath
from jaxreg.runtime.dtypes import FLOAT64_EPS
from jaxreg.runtime.host_transfer import stage
from jaxreg.runtime.pytree import replace
from jaxreg.statistics.device_rows import sum_blocks

type Scores = Float[Array, "k m"]

_MAX_STACKED_TARGETS = 8  # up to here all penalties share one product; beyond, it leaves the cache
_LEVERAGE_TOLERANCE = 2**12 * FLOAT64_EPS
_JITTER = 64 * FLOAT64_EPS  # keeps the factor of a singular covariance finite


class Observations(NamedTuple):
    """What counts as one observation."""

    are_whole_rows: Bool[Array, ""]
    """Whether it is a row with all its weight. Otherwise it is one copy of a row."""
    count: Scalar  # type: ignore[assignment]
    log_precision: Scalar
    """The sum of the logarithms of their weights."""

    @classmethod
    def from_totals(cls, totals: Totals, whole_rows: Array | None) -> Observations:
        """`whole_rows` is the sum of `count_block_rows`, or None if weights are counts."""
        copies = totals.count, totals.count * totals.mean_log_precision
        return cls(
            jnp.bool(whole_rows is not None), *(copies if whole_rows is None else whole_rows)
        )

    def count_copies(self, rows: RegressionData) -> Float[Array, " n"]:
        """Return the number of observations in each row, or 1 if it has fewer."""
        return jnp.where(rows.is_active & ~self.are_whole_rows, jnp.maximum(rows.counts, 1), 1)


def count_block_rows(block: RegressionData) -> Float[Array, " 2"]:
    """Return `Observations.count` and `log_precision` for whole rows."""
    block = block.cast_weights()
    log_weights = jnp.log(jnp.where(block.is_active, block.effective_weights, 1))
    return jnp.stack([block.is_active.sum(), log_weights.sum()])


def count_whole_rows(data: RegressionData) -> Float[Array, " 2"]:
    """Return the sum of `count_block_rows`, without reading X."""
    return sum_blocks(open_rows(replace(data, X=data.X[:, :0], Y=data.Y[:, :1])), count_block_rows)


def score_block_leave_one_out(
    block: RegressionData, path: RidgePath, model: Model, observations: Observations
) -> Scores:
    """Return the block's part of the weighted mean of (r / (1 − h))².

    Both r and 1 − h are their least-squares values plus what the penalty adds. So they keep their
    digits when those values are 0, as they are when the features outnumber the rows.
    """
    block, reduced = block.cast_weights(), path.reduced
    totals = reduced.totals
    projected = reduced.projected
    p, m = reduced.projected.shape
    is_active = block.is_active
    whitened = matmul(
        jnp.where(is_active[:, None], subtract_shift(block.X, reduced.x_mean), 0), reduced.basis
    )
    targets = jnp.where(is_active[:, None], subtract_shift(block.Y, reduced.y_mean), 0)
    residuals = targets - matmul(whitened, projected)
    weights = jnp.where(is_active, block.effective_weights, 0)
    removed = (weights / observations.count_copies(block) / totals.count)[:, None]
    leverages = removed * whitened**2
    intercept_leverage = removed / totals.mean_precision * model.intercept
    one_minus_leverage = 1 - intercept_leverage - leverages.sum(1, keepdims=True)
    is_interpolated = one_minus_leverage < _LEVERAGE_TOLERANCE * (p + 1) ** 0.5
    one_minus_leverage, residuals = (
        jnp.where(is_interpolated, 0, a) for a in (one_minus_leverage, residuals)
    )

    def score(shrinkage: Float[Array, "g p"]) -> Float[Array, "g m"]:
        steps = (shrinkage.T[:, :, None] * projected[:, None]).reshape(p, len(shrinkage) * m)
        shape = len(shrinkage), m
        errors = residuals[:, None] + matmul(whitened, steps).reshape(len(weights), *shape)
        errors *= (1 / (one_minus_leverage + matmul(leverages, shrinkage.T)))[:, :, None]
        squares = errors.reshape(len(weights), -1) ** 2
        return matmul(weights[None] / totals.weight, squares).reshape(shape)

    if m <= _MAX_STACKED_TARGETS:
        return score(path.shrinkage)
    return jax.lax.map(score, path.shrinkage[:, None])[:, 0]


def compute_gcv(mean_squares: Array, residual_df: Array, observations: Observations) -> Array:
    """Return the mean squared residual over (1 − df/N)²."""
    free_fraction = residual_df / observations.count
    return jnp.where(free_fraction > 0, mean_squares / free_fraction**2, jnp.nan)


def factor_scatter(scatter: Float[Array, "m *m"]) -> Float[Array, "_ m"]:
    """Return rows with these cross-products. A constant target has zeros, and no derivative."""
    if scatter.ndim == 1:
        return compute_safe_root(scatter)[None]
    is_constant = jnp.diag(scatter) == 0
    factor = factor_variance(scatter + jnp.diag(_JITTER * jnp.diag(scatter) + is_constant))
    return jnp.where(is_constant, 0, factor.T)


def compute_negative_evidence(
    residual: Float[Array, "_ m"],
    log_volume: Scalar,
    total_weight: Scalar,
    model: Model,
    observations: Observations,
) -> Float[Array, " m"]:
    """Return −log p(y | X, Σ) at a ridge's fitted Σ, with a flat intercept integrated out.

    `residual` has the cross-products of the residuals plus the penalty, per observation. Under a
    full Σ, each target's score is conditional on the targets before it.
    """
    count, noise_rows = observations.count, residual
    if (pseudo_data := model.noise.compute_pseudo_rows(residual.shape[1])) is not None:
        rows = jnp.vstack([residual * jnp.sqrt(count), pseudo_data[1]])
        scatter = multiply_columns(rows, rows, len(residual) > 1)
        noise_rows = factor_scatter(scatter / (count + pseudo_data[0]))
    scale = model.noise.constrain(noise_rows[0] if len(residual) == 1 else noise_rows.T)
    is_constant = get_diagonal(scale) == 0
    scale += jnp.diag(is_constant) if scale.ndim == 2 else is_constant
    squares, sigma = count * jnp.sum(whiten(residual, scale) ** 2, axis=0), get_diagonal(scale)
    compute_nlls = jax.vmap(compute_gaussian_nll, (0, 0, None, None))
    nll = compute_nlls(squares, sigma[:, None], count, observations.log_precision)
    volume = log_volume + model.intercept * jnp.log(2 * jnp.pi * sigma**2 / total_weight)
    # A constant target has no noise under any penalty, and so does not affect the choice.
    return jnp.where(is_constant & jnp.isfinite(log_volume), 0, nll - volume / 2)


@stage
def score_gcv(path: RidgePath, model: Model, observations: Observations) -> Scores:
    reduced, shrinkage = path.reduced, path.shrinkage
    squares = compute_norm(reduced.residual) ** 2 + shrinkage**2 @ reduced.projected**2
    residual_df = observations.count - reduced.rank - model.intercept + shrinkage.sum(1)
    return compute_gcv(squares / reduced.totals.mean_precision, residual_df[:, None], observations)


@stage
def score_evidence(path: RidgePath, model: Model, observations: Observations) -> Scores:
    totals = path.reduced.totals

    def score(shrinkage: Float[Array, " p"]) -> Float[Array, " m"]:
        rows = path.compute_residual(shrinkage[:, None])
        rows *= jnp.sqrt(totals.count / observations.count)
        log_volume = jnp.sum(jnp.log(jnp.where(path.reduced.is_kept, shrinkage, 1)))
        return compute_negative_evidence(rows, log_volume, totals.weight, model, observations)

    return jax.lax.map(score, path.shrinkage)
