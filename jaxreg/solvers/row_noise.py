"""The rows that the objective reads at every step when the noise varies by row."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from jaxreg.linalg.cholesky import Square, compute_max_inflation, invert_cholesky
from jaxreg.model.data import RegressionData, subtract_shift
from jaxreg.model.reduced import ReducedData
from jaxreg.runtime.dtypes import FLOAT64_EPS
from jaxreg.runtime.pytree import pytree, replace

_PILOT_ROUND_COUNT = 3
_LOG_SQUARE_BIAS = 1.27  # −E[log z²] for a standard normal z


@pytree
class WhitenedRows:
    data: RegressionData
    """X in the reduced data's basis, y about its mean, Z whitened, and weights divided by N."""
    z_mean: Float[Array, " k"]
    z_factor: Square
    """The upper Cholesky factor of the covariance of Z."""
    z_basis: Square
    """Its inverse, which is NaN if Z has a constant column or collinear columns."""

    @classmethod
    def from_data(cls, data: RegressionData, reduced: ReducedData) -> WhitenedRows:
        data = data.cast_weights()
        is_active = data.is_active[:, None]
        shares = jnp.where(is_active, data.counts[:, None], 0) / reduced.totals.count
        features = jnp.asarray(data.noise_features, float)
        reference = features[jnp.argmax(shares)]
        Z = jnp.where(is_active, features - reference, 0)
        offset = jnp.sum(shares * Z, axis=0)
        Z = jnp.where(is_active, Z - offset, 0)
        covariance = (Z * shares).T @ Z
        basis = invert_cholesky(covariance)
        rounding = max(max(data.epsilons) ** 2 * 64, jnp.finfo(float).eps ** 0.75)
        basis = jnp.where(
            compute_max_inflation(jnp.diag(covariance), basis) * rounding < 1, basis, jnp.nan
        )
        whitened = replace(
            data,
            X=jnp.where(is_active, subtract_shift(data.X, reduced.x_mean), 0) @ reduced.basis,
            Y=jnp.where(is_active, subtract_shift(data.Y, reduced.y_mean), 0),
            weights=shares[:, 0],
            precision=None
            if data.precision is None
            else jnp.where(data.is_active, data.precision, 1),
            noise_features=Z @ basis,
        )
        return cls(whitened, reference + offset, jnp.triu(basis.T @ covariance), basis)

    def estimate_noise_ratio(self, unit: Scalar, prior_curvature: Float[Array, " p"]) -> Scalar:
        """Return roughly the harmonic mean of the noise's scale, as a fraction of `unit`.

        It sets the curvature in the coefficients. Each round fits weighted least squares, and then
        regresses the log squared residuals on Z (Harvey, 1976). `prior_curvature` is the square
        root of the Hessian of a penalty that does not scale with the noise.
        """
        data, weights = self.data, self.data.effective_weights
        design, y = jnp.column_stack([data.X, jnp.ones_like(weights)]), data.Y[:, 0] / unit
        Z: Any = data.noise_features
        noise_design = jnp.column_stack([Z, jnp.ones_like(weights)])
        precision = 1 if data.precision is None else data.precision
        # In the reduced data's basis, this remainder is any ridge, and the null space.
        remainder = jnp.eye(design.shape[1]) - (design.T * weights) @ design
        remainder = remainder.at[-1].set(0).at[:, -1].set(0)
        prior_hessian = jnp.diag(jnp.append(prior_curvature * unit, 0) ** 2)

        def refit(_: int, ratios: Array) -> Array:
            mean_ratio = data.counts @ ratios
            weighted = design.T * (weights * ratios / mean_ratio)
            inverse = invert_cholesky(weighted @ design + remainder + prior_hessian / mean_ratio)
            coef = inverse @ (weighted @ y @ inverse)
            squares = precision * (y - design @ coef) ** 2 + jnp.abs(coef @ remainder @ coef)
            log_squares = jnp.log(squares + FLOAT64_EPS**2) + _LOG_SQUARE_BIAS
            return jnp.exp(-noise_design @ (data.counts * log_squares @ noise_design))

        ratios = jax.lax.fori_loop(0, _PILOT_ROUND_COUNT, refit, jnp.ones_like(weights))
        ratio = (data.counts @ ratios) ** -0.5
        return jnp.where((ratio > 0) & (ratio < 1), ratio, 1)
