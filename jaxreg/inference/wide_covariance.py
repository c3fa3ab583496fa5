"""The inverse of XᵀAX + diag(ridge) for a wide X, in factors of about n columns.

The intercept and the n features of largest prior variance in the fitted values, which include all
without a penalty, are *primal*: their precision is factored directly. The other features are
integrated out through their n × n kernel, by Woodbury's identity.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from jaxreg.linalg.definite import compute_inverse_root, compute_safe_root
from jaxreg.linalg.double_double import DoubleDouble
from jaxreg.linalg.scaling import divide_or_zero
from jaxreg.model.data import RegressionData, subtract_shift
from jaxreg.runtime.pytree import pytree

_MIN_ROOT_WEIGHT = 1e-20  # changes no value, but gives a weight of 0 its derivative


@pytree
class WideCovariance:
    """Cov(W) = diag(`prior_variances`) − `gain`·`gain`ᵀ + `loadings`·`loadings`ᵀ, over σ²."""

    center: DoubleDouble
    prior_variances: Float[Array, " p"]
    """0 for the primal features."""
    gain: Float[Array, "p n"]
    loadings: Float[Array, "p n+1"]
    level_loadings: Float[Array, " n+1"]
    """Those of the fitted value at `center`."""
    whitening: Float[Array, "n n"]
    """Maps the noise of the rows to the variables of `gain`."""
    log_det: Scalar
    """Of the precision of the intercept and the coefficients."""

    @classmethod
    def from_rows(
        cls, rows: RegressionData, center: DoubleDouble, ridge: Float[Array, " p"], intercept: bool
    ) -> WideCovariance:
        """`rows` must be finite, with float64 weights, and `center` near them."""
        if intercept:  # a draw depends on `center`, so it must be a differentiable function of X
            shares = rows.effective_weights / rows.effective_weights.sum()
            center = DoubleDouble(center.high, shares @ subtract_shift(rows.X, center.high))
        (n, p), centered = rows.X.shape, subtract_shift(rows.X, center)
        roots = _compute_root_weights(rows, centered)
        design = centered * roots[:, None]
        sizes = jnp.where(ridge == 0, jnp.inf, jnp.abs(design).max(0) / jnp.sqrt(ridge))
        _, primal_indices = jax.lax.top_k(jax.lax.stop_gradient(sizes), min(n, p))
        dual_ridge = ridge.at[primal_indices].set(0)
        variances = divide_or_zero(1, dual_ridge)
        whitening = compute_inverse_root(jnp.eye(n) + (design * variances) @ design.T)
        gain = design.T @ whitening * variances[:, None]

        primal = whitening.T @ jnp.hstack([roots[:, None] * intercept, design[:, primal_indices]])
        primal_ridge = jnp.append(1.0 - intercept, ridge[primal_indices])
        root = compute_inverse_root(primal.T @ primal + jnp.diag(primal_ridge))
        loadings = (gain @ -(primal @ root)).at[primal_indices].add(root[1:])
        log_det = jnp.log(jnp.where(dual_ridge == 0, 1, dual_ridge)).sum()
        log_det -= 2 * (jnp.log(jnp.diag(whitening)).sum() + jnp.log(jnp.diag(root)).sum())
        whitening *= rows.is_active[:, None]
        return cls(center, variances, gain, loadings, root[0] * intercept, whitening, log_det)

    def compute_row_stderr(self, X: Float[Array, "k p"]) -> Float[Array, "k 1"]:
        centered = subtract_shift(X, self.center)
        variances = _combine_variances(
            centered**2 @ self.prior_variances,
            centered @ self.gain,
            centered @ self.loadings + self.level_loadings,
        )
        return compute_safe_root(variances)[:, None]

    def compute_term_stderr(self) -> Float[Array, "p+1 1"]:
        variances = _combine_variances(self.prior_variances, self.gain, self.loadings)
        at_origin = self.compute_row_stderr(jnp.zeros((1, len(variances))))
        return jnp.vstack([at_origin, compute_safe_root(variances)[:, None]])

    def compute_matrices(self) -> Float[Array, "1 p+1 p+1"]:
        gain, loadings = self._add_intercept(self.gain), self._add_intercept(self.loadings)
        loadings = loadings.at[0].add(self.level_loadings)
        prior = self._add_intercept(self._add_intercept(jnp.diag(self.prior_variances)).T)
        return (prior - gain @ gain.T + loadings @ loadings.T)[None]

    def transform_normals(self, normals: Float[Array, "p+2n+1 s"]) -> Float[Array, "p+1 s"]:
        """Correct a draw from the prior by the simulated data, as in Matheron's rule."""
        p, n = self.gain.shape
        prior_normals, noise, primal_normals = jnp.split(normals, [p, p + n])
        roots = compute_safe_root(self.prior_variances)[:, None]
        simulated = self.gain.T @ divide_or_zero(prior_normals, roots) + self.whitening.T @ noise
        errors = roots * prior_normals - self.gain @ simulated + self.loadings @ primal_normals
        return self._add_intercept(errors).at[0].add(self.level_loadings @ primal_normals)

    def _add_intercept(self, coef: Float[Array, "p k"]) -> Float[Array, "p+1 k"]:
        """Prepend the intercept that keeps the fitted value at `center`."""
        return jnp.vstack([-(self.center.high + self.center.low) @ coef, coef])


def _combine_variances(prior_variances: Array, gain: Array, loadings: Array) -> Array:
    return jnp.maximum(prior_variances - jnp.sum(gain**2, 1), 0) + jnp.sum(loadings**2, 1)


def _compute_root_weights(rows: RegressionData, centered: Array) -> Float[Array, " n"]:
    """Return √(αq), with a negligible positive value for each inactive row."""
    weights, sizes = rows.effective_weights, jnp.abs(centered).max(1)
    largest = jnp.max(jnp.sqrt(weights) * sizes)
    floor = jnp.minimum(jnp.sqrt(weights.max()), divide_or_zero(largest, sizes))
    floor = jnp.where(floor > 0, floor, 1 / jnp.maximum(sizes, 1))
    floor = jax.lax.stop_gradient(jnp.where(rows.is_active, 0, _MIN_ROOT_WEIGHT * floor))
    return compute_safe_root(weights + floor**2)
