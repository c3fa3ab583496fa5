"""The terms of `Ridge(per_target=True)`, whose targets cannot share one penalised Gram matrix.

With a scalar λ per target, the principal axes of X diagonalize every target's penalty. Otherwise
each target has its own QR factorization of the reduced rows stacked on the penalty's rows.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from jaxreg.linalg.decompositions import compress_rows
from jaxreg.linalg.definite import factor_semidefinite
from jaxreg.linalg.rank import truncate_factor
from jaxreg.linalg.scaling import compute_norm, divide_or_zero
from jaxreg.model.noise.base import NoiseModel
from jaxreg.model.params import Scale
from jaxreg.model.priors.base import PriorTerms
from jaxreg.model.priors.quadratic import align_principal_axes
from jaxreg.model.priors.ridge import Ridge
from jaxreg.model.reduced import ReducedData
from jaxreg.runtime.dtypes import FLOAT64_EPS
from jaxreg.runtime.pytree import replace

_RANK_TOLERANCE = 2**10 * FLOAT64_EPS


class PerTargetRidge(PriorTerms):
    """An adapter for `prior`."""

    prior: Ridge

    has_closed_form: ClassVar[bool] = True
    is_in_gram: ClassVar[bool] = False

    @property
    def is_absolute(self) -> bool:
        return self.prior.is_absolute

    @property
    def supports_dual(self) -> bool:
        """Whether each target's penalty is a scalar."""
        return self.prior.supports_dual

    def compute_penalty(
        self, coef: Float[Array, "p m"], noise_scale: Scale, total_weight: Scalar
    ) -> Scalar:
        return self.prior.compute_penalty(coef, noise_scale, total_weight)

    def compute_scatter(self, coef: Array, total_weight: Scalar, is_full: bool) -> Any:
        return self.prior.compute_scatter(coef, total_weight, is_full)

    def check_noise(self, noise: NoiseModel, m: int) -> None:
        self.prior.check_noise(noise, m)

    def get_mean(self, p: int, m: int) -> Float[Array, "p m"] | None:
        return self.prior.get_mean(p, m)

    def get_feature_precision(self) -> Any:
        return 1.0

    def compute_precision_factors(self, total_weight: Scalar, variances: Array) -> Any:
        factors = self.prior.compute_precision_factors(total_weight, variances)
        return factors * self.prior.strength if self.supports_dual else factors

    def compute_equivalent_ridges(self, total_weight: Scalar, variances: Array, p: int) -> Array:
        return self.prior.compute_equivalent_ridges(total_weight, variances, p)

    def align_axes(self, reduced: ReducedData, noise: NoiseModel) -> ReducedData:
        """Also replace `coef` by the penalised solution, which does not depend on the noise."""
        if not self.supports_dual:
            coef, ranks = self._solve_targets(reduced)
            units = jnp.diag(self._compute_column_norms(reduced))
            # A cutoff of 0 keeps the null basis, whose exact zeros mark the identified terms.
            cutoff = jnp.where(ranks.min() == len(coef), 1.0, 0.0)
            reduced = align_principal_axes(reduced, divide_or_zero(1, units), units, cutoff)
            return replace(reduced, coef=coef)
        identity = jnp.eye(len(reduced.basis))
        cutoff = jnp.sqrt(self.prior.strength.min() * self._get_weight(reduced))
        reduced = align_principal_axes(reduced, identity, identity, cutoff)
        roots = self._compute_curvature_roots(reduced)
        shrinkage = jnp.where(roots > 0, 1 / (1 + reduced.is_kept[:, None] / roots**2), 0)
        filter_factors = 1 / (1 + roots**2)
        mean = reduced.factor @ self._get_dense_mean(reduced)
        coordinates = filter_factors * reduced.projected + shrinkage * mean
        return replace(reduced, coef=reduced.basis @ coordinates)

    def solve_coordinates(self, reduced: ReducedData, scale: Scale) -> Float[Array, "p m"]:
        return reduced.factor @ reduced.coef

    def solve_noise(self, reduced: ReducedData, noise: NoiseModel) -> tuple[Scale, Scale | None]:
        coordinates = reduced.factor @ reduced.coef
        penalised = reduced.add_residual_rows(self.compute_penalty_rows(reduced, coordinates))
        scale = noise.solve_scale(penalised, coordinates)
        exact_scale = noise.solve_scale(reduced, None)
        return jnp.where(self.find_exact_targets(reduced), exact_scale, scale), None

    def find_exact_targets(self, reduced: ReducedData) -> Array:
        """An exact fit remains if the penalty moves it by no more than rounding errors."""
        coordinates = reduced.factor @ reduced.coef
        penalty = self.compute_penalty_rows(reduced, coordinates)
        excess = compute_norm(jnp.vstack([reduced.compute_residual_rows(coordinates), penalty]))
        return reduced.is_exact & (excess <= _RANK_TOLERANCE * reduced.target_scale)

    def compute_penalty_rows(self, reduced: ReducedData, coordinates: Array) -> Any:
        totals = reduced.totals
        scatter = self.compute_scatter(reduced.basis @ coordinates, totals.weight, False)
        return jnp.sqrt(jnp.maximum(scatter, 0) / totals.divisor)[None]

    def compute_target_curvatures(self, reduced: ReducedData, scale: Scale) -> Array:
        return self._compute_curvature_roots(reduced) / scale

    def compute_curvature(self, reduced: ReducedData, scale: Scale) -> Float[Array, " p"]:
        roots = self._compute_curvature_roots(reduced)
        return compute_norm(roots, axis=1) / (len(scale) ** 0.5 * compute_norm(scale))

    def compute_rank(self, reduced: ReducedData, coef: Array, scale: Scale) -> Array:
        """Return the lowest rank among the targets."""
        if not self.supports_dual:
            return self._solve_targets(reduced)[1].min()
        is_penalised = (self.prior.strength > 0).all() & (self._get_weight(reduced) > 0)
        return jnp.where(is_penalised, len(coef), reduced.rank)

    def _get_weight(self, reduced: ReducedData) -> Scalar:
        return self.get_penalty_weight(reduced.totals.weight) / reduced.totals.divisor

    def _get_dense_mean(self, reduced: ReducedData) -> Float[Array, "p m"]:
        mean = self.get_mean(*reduced.coef.shape)
        return jnp.zeros_like(reduced.coef) if mean is None else mean

    def _compute_ridges(self, reduced: ReducedData) -> Array:
        totals, (p, m) = reduced.totals, reduced.coef.shape
        return self.compute_equivalent_ridges(totals.weight, jnp.ones(m), p) / totals.divisor

    def _compute_column_norms(self, reduced: ReducedData) -> Float[Array, " p"]:
        """Return the norm of each column of X stacked on its weakest penalty, or 1 for 0."""
        ridges = self._compute_ridges(reduced)
        diagonals = ridges if ridges.ndim == 2 else jnp.linalg.diagonal(ridges)
        norms = jnp.hypot(reduced.x_scale, jnp.sqrt(diagonals.min(0)))
        return jnp.where(norms > 0, norms, 1)

    def _compute_curvature_roots(self, reduced: ReducedData) -> Float[Array, "p m"]:
        """Return the square root of the diagonal of each ridge over N, in the coordinates."""
        basis = reduced.basis
        if self.supports_dual:
            roots = jnp.sqrt(self.prior.strength * self._get_weight(reduced))
            return compute_norm(basis)[:, None] * roots
        ridges = self._compute_ridges(reduced)
        squares = ridges @ basis**2 if ridges.ndim == 2 else jnp.sum(basis * (ridges @ basis), 1)
        return jnp.sqrt(jnp.maximum(squares, 0)).T

    def _solve_targets(self, reduced: ReducedData) -> tuple[Float[Array, "p m"], Array]:
        """Return each target's minimum-norm solution, and its rank."""
        p, design = len(reduced.coef), jnp.where(reduced.is_kept[:, None], reduced.factor, 0)
        if p == 0:
            return reduced.coef, reduced.rank[None]

        def solve_target(inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            ridge, projected, mean = inputs
            root = jnp.diag(jnp.sqrt(ridge)) if ridge.ndim == 1 else factor_semidefinite(ridge)
            rows = jnp.block([[design, projected[:, None]], [root, root @ mean[:, None]]])
            triangle = compress_rows(rows, is_full=True)
            norms = compute_norm(triangle[:p, :p])
            tolerances = jnp.where(norms > 0, _RANK_TOLERANCE * norms, 1)
            rotation, _, basis, rank = truncate_factor(triangle[:p, :p], tolerances, jnp.ones(p))
            return basis @ jnp.where(jnp.arange(p) < rank, triangle[:p, p] @ rotation, 0), rank

        mean = self._get_dense_mean(reduced)
        inputs = self._compute_ridges(reduced), reduced.projected.T, mean.T
        coef, ranks = jax.lax.map(solve_target, inputs)
        return coef.T, ranks
