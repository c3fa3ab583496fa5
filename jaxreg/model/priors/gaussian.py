"""The prior W ~ N(mean, τ²), whose penalty does not scale with the noise.

On the prior's principal axes, a least-squares coordinate z about the mean shrinks to
z / (1 + σ²s²), where s² is the penalty's curvature. The objective is then a cheap function of σ².
It can have several minima, so a grid locates all of them before any is refined.
"""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Scalar

from jaxreg.linalg.decompositions import compress_rows, compute_svd
from jaxreg.linalg.definite import compute_inverse_root
from jaxreg.linalg.matmul import matmul
from jaxreg.linalg.scaling import compute_norm
from jaxreg.model.arrays import check_shape
from jaxreg.model.component import Constraint
from jaxreg.model.likelihood import compute_gaussian_nll
from jaxreg.model.noise.base import NoiseModel
from jaxreg.model.params import Scale, compare_scales, get_diagonal, whiten
from jaxreg.model.priors.quadratic import QuadraticPrior, align_principal_axes, expand_penalty
from jaxreg.model.reduced import ReducedData, Summary
from jaxreg.runtime.dtypes import FLOAT64_EPS
from jaxreg.runtime.pytree import replace
from jaxreg.runtime.versioned_state import public

_GRID_SIZE = 192  # a minimum is about one unit of log σ² wide, and the range is at most 72
_REFINED_MINIMUM_COUNT = 4
_BISECTION_STEPS = 56
_MAX_ALTERNATIONS = 5000
_START_OFFSET = 1.1  # about one grid step, for full noise, which has no grid


@public
class GaussianPrior(QuadraticPrior):
    """Give each target's coefficients the prior N(mean, τ²), whatever the noise.

    The joint objective can have several minima. `fit` finds the lowest.

    Attributes:
        tau2: τ² > 0: a scalar, one value per feature, or a positive definite p × p covariance.
        mean: of shape (), (p,) or (p, m). The default is 0.
    """

    tau2: ArrayLike

    has_closed_form: ClassVar[bool] = True
    is_in_gram: ClassVar[bool] = False
    scales_with_noise: ClassVar[bool] = False
    field_axes: ClassVar = {"tau2": ("features", "features"), "mean": ("features", "targets")}

    @property
    def is_absolute(self) -> bool:
        return True

    @property
    def supports_dual(self) -> bool:
        return not self._is_matrix

    @property
    def _is_matrix(self) -> bool:
        return np.ndim(self.tau2) == 2

    def compute_penalty(
        self, coef: Float[Array, "p m"], noise_scale: Scale, total_weight: Scalar
    ) -> Scalar:
        """Return ‖W − mean‖² / 2τ²."""
        return jnp.sum(self._standardize(self.subtract_mean(coef)) ** 2) / 2

    def _standardize(self, coef: Float[Array, "p k"]) -> Float[Array, "p k"]:
        """Return `coef` in the units in which the prior's covariance is I."""
        if self._is_matrix:
            return matmul(compute_inverse_root(expand_penalty(self.tau2, len(coef))).T, coef)
        return (coef.T / jnp.sqrt(self.tau2)).T

    def check_shapes(self, n: int, p: int, m: int) -> None:
        super().check_shapes(n, p, m)
        check_shape("tau2", self.tau2, (), (p,), (p, p))

    def list_constraints(self) -> list[Constraint]:
        return [Constraint.require_covariance("tau2", self.tau2), *super().list_constraints()]

    def get_coef_units(self) -> Any:
        return jnp.sqrt(get_diagonal(jnp.asarray(self.tau2)))

    def get_feature_precision(self) -> Any:
        return 1 / self.tau2

    def replace_feature_precision(self, precision: Any) -> Self:
        return replace(self, tau2=1 / precision)

    def compute_equivalent_ridges(self, total_weight: Scalar, variances: Array, p: int) -> Array:
        if not self._is_matrix:
            return variances[:, None] / jnp.broadcast_to(self.tau2, p)
        root = self._standardize(jnp.eye(p))
        return variances[:, None, None] * (root.T @ root)

    def align_axes(self, reduced: ReducedData, noise: NoiseModel) -> ReducedData:
        identity = jnp.eye(len(reduced.basis))
        inverse_root, root = self._standardize(identity), identity * self.get_coef_units()
        if self._is_matrix and reduced.basis.size:
            reduced = self._decouple_null_space(reduced)
            root = jax.lax.linalg.triangular_solve(inverse_root, identity, lower=True)
        least_sigma = get_diagonal(noise.solve_scale(reduced, None)).min()
        cutoff = least_sigma / jnp.sqrt(reduced.totals.divisor)
        return align_principal_axes(reduced, root, inverse_root, cutoff)

    def _decouple_null_space(self, reduced: ReducedData) -> ReducedData:
        """Make the null basis orthonormal under the prior, and orthogonal to the kept basis."""
        # With the null basis first, a QR factorization is Gram-Schmidt in that order.
        lower = compress_rows(self._standardize(reduced.basis)[:, ::-1], is_full=True)[::-1, ::-1]
        change = jnp.where(reduced.is_kept[:, None], jnp.eye(len(lower)), lower)
        basis = jax.lax.linalg.triangular_solve(change, reduced.basis, lower=True)
        return replace(reduced, basis=basis, factor=change @ reduced.factor)

    def compute_curvature(self, summary: Summary, scale: Scale | None = None) -> Float[Array, " p"]:
        return compute_norm(self._standardize(summary.basis)) / jnp.sqrt(summary.totals.divisor)

    def compute_rank(self, reduced: ReducedData, coef: Array, scale: Scale) -> Array:
        return jnp.int32(len(coef))

    def solve_coordinates(self, reduced: ReducedData, scale: Scale) -> Float[Array, "p m"]:
        centered, mean = self._center_coordinates(reduced)
        return mean + self._shrink_coordinates(centered, scale)

    def _center_coordinates(self, reduced: ReducedData) -> tuple[Summary, Any]:
        """Return the summary of the problem in W − mean, and the coordinates of the mean."""
        if (mean := self.get_mean(*reduced.projected.shape)) is None:
            return reduced, 0.0
        coordinates = matmul(reduced.factor, mean)
        projected = jnp.where(reduced.is_kept[:, None], reduced.projected - coordinates, 0)
        return replace(reduced, projected=projected), coordinates

    def _shrink_coordinates(self, summary: Summary, scale: Scale) -> Float[Array, "p m"]:
        """Solve one ridge problem per eigenvector of Σ."""
        curvature = self.compute_curvature(summary)[:, None]
        if scale.ndim < 2:
            return summary.projected / (1 + (curvature * scale) ** 2)
        axes, singular_values, _ = compute_svd(scale)
        return (summary.projected @ axes / (1 + (curvature * singular_values) ** 2)) @ axes.T

    def solve_noise(self, reduced: ReducedData, noise: NoiseModel) -> tuple[Scale, Scale | None]:
        summary, _ = noise.add_pseudo_rows(self._center_coordinates(reduced)[0])
        least_squares = noise.constrain(summary.compute_residual_scale(None))
        if not noise.is_fitted:
            return least_squares, None
        if least_squares.ndim < 2:
            return self._scan_targets(summary, noise, summary.projected, summary.residual)
        best = self._alternate(summary, noise, least_squares)
        return best, _START_OFFSET * best

    def _scan_targets(
        self, summary: Summary, noise: NoiseModel, projected: Array, residual: Array
    ) -> tuple[Scale, Scale]:
        """Return the optimal noise and the best grid point, for uncorrelated targets."""
        m, curvature = projected.shape[1], self.compute_curvature(summary)
        min_scale = noise.constrain(jnp.zeros(m))
        residual_scale = compute_norm(residual)
        if noise.kind != "isotropic":
            return jax.vmap(_scan_noise, (1, 0, None, 0))(
                projected, residual_scale, curvature, min_scale
            )
        pooled = compute_norm(projected, axis=1) / m**0.5, compute_norm(residual_scale) / m**0.5
        best, start = _scan_noise(*pooled, curvature, min_scale[0])
        return jnp.full(m, best), jnp.full(m, start)

    def _alternate(self, summary: Summary, noise: NoiseModel, least_squares: Scale) -> Scale:
        """For full noise, alternate between W and Σ from four starts, and return the best Σ."""

        def scan_on_axes(scale: Scale) -> Scale:
            axes = compute_svd(scale)[0]
            best, _ = self._scan_targets(
                summary, noise, summary.projected @ axes, summary.residual @ axes
            )
            return compress_rows((axes * best).T, is_full=True).T

        def update_scale(state: tuple[Scale, Any, int]) -> tuple[Scale, Any, int]:
            coordinates = self._shrink_coordinates(summary, state[0])
            scale = noise.constrain(summary.compute_residual_scale(coordinates))
            return scale, compare_scales(scale, state[0]), state[2] + 1

        def descend(scale: Scale) -> tuple[Scale, Scalar]:
            scale, _, _ = jax.lax.while_loop(
                lambda state: (state[1] > 16 * FLOAT64_EPS) & (state[2] < _MAX_ALTERNATIONS),
                update_scale,
                (scale, jnp.inf, 0),
            )
            coordinates = self._shrink_coordinates(summary, scale)
            squares = jnp.sum(whiten(summary.compute_residual_rows(coordinates), scale) ** 2)
            squares += jnp.sum((self.compute_curvature(summary)[:, None] * coordinates) ** 2)
            return scale, compute_gaussian_nll(squares, scale, 1, 0)

        at_zero = noise.constrain(summary.compute_residual_scale(jnp.zeros_like(summary.projected)))
        ends = jnp.stack([least_squares, at_zero])
        scales, values = jax.vmap(descend)(jnp.concatenate([ends, jax.vmap(scan_on_axes)(ends)]))
        return scales[jnp.nanargmin(values)]


def _scan_noise(
    projected: Float[Array, " p"], residual_scale: Scalar, curvature: Array, min_scale: Scalar
) -> tuple[Scalar, Scalar]:
    """Return the best σ ≥ `min_scale` of one target, and the best on a grid."""
    unit = jnp.maximum(jnp.hypot(compute_norm(projected), residual_scale), min_scale)
    explained, unexplained = (projected / unit) ** 2, (residual_scale / unit) ** 2
    prior_variances = 1 / jnp.clip((curvature * unit) ** 2, 1e-150, 1e75)

    def compute_profile(log_var: Scalar) -> Scalar:
        variance = jnp.exp(log_var)
        return log_var + unexplained / variance + jnp.sum(explained / (variance + prior_variances))

    def bisect(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        is_rising = jax.vmap(jax.grad(compute_profile))(middle) > 0
        return jnp.where(is_rising, bracket[0], middle), jnp.where(is_rising, middle, bracket[1])

    lowest = 2 * jnp.log(jnp.maximum(residual_scale, min_scale) / unit)
    grid = lowest * jnp.linspace(1, 0, _GRID_SIZE)
    values = jax.vmap(compute_profile)(grid)
    padded = jnp.pad(values, 1, constant_values=jnp.inf)
    is_minimum = (values <= padded[:-2]) & (values <= padded[2:])
    _, indices = jax.lax.top_k(jnp.where(is_minimum, -values, -jnp.inf), _REFINED_MINIMUM_COUNT)
    bracket = grid[jnp.maximum(indices - 2, 0)], grid[jnp.minimum(indices + 2, _GRID_SIZE - 1)]
    minima, _ = jax.lax.fori_loop(0, _BISECTION_STEPS, bisect, bracket)
    best = minima[jnp.argmin(jax.vmap(compute_profile)(minima))]
    return unit * jnp.exp(best / 2), unit * jnp.exp(grid[indices[0]] / 2)
