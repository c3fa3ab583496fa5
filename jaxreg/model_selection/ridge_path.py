"""The reduced data on its principal axes, where every ridge is a set of filter factors."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from jaxreg.linalg.decompositions import compress_rows, compute_svd
from jaxreg.model.reduced import ReducedData
from jaxreg.runtime.pytree import pytree, replace

GRID_SIZE = 64
_GRID_MARGIN = 1e3  # this far beyond the spectrum, a penalty has all the effect that it ever will


@pytree
class RidgePath:
    reduced: ReducedData
    """Its basis is the principal axes."""
    singular_values: Float[Array, " p"]
    """Of the weighted, centred X over √Σαq, largest first. They are 0 beyond the rank."""
    penalties: Float[Array, " k"]

    @classmethod
    def from_reduced(
        cls,
        reduced: ReducedData,
        penalties: Array | None,
        observation_count: Scalar,
        dtype: jnp.dtype,
    ) -> RidgePath:
        """Without `penalties`, the grid runs from no shrinkage to all, in the range of `dtype`."""
        values, is_kept = reduced.x_scale, reduced.is_kept
        if reduced.basis.size:
            # With the largest columns first, the small singular values keep their digits.
            order = jnp.argsort(-reduced.x_scale)
            factor = jnp.where(is_kept[:, None], reduced.factor, 0)[:, order]
            rotation, values, _ = compute_svd(factor)
            rotation = jnp.where(is_kept & is_kept[:, None], rotation, 0)
            values /= jnp.sqrt(reduced.totals.mean_precision)
            values = jnp.where(is_kept, jnp.maximum(values, jnp.finfo(float).tiny), 0)
            reduced = replace(
                reduced, basis=reduced.basis @ rotation, projected=rotation.T @ reduced.projected
            )
        if penalties is None:
            logs, info = 2 * jnp.log(values), jnp.finfo(dtype)
            high = jnp.where(is_kept.any(), logs.max(initial=-jnp.inf), 0)
            low = jnp.minimum(jnp.where(is_kept, logs, jnp.inf).min(initial=jnp.inf), high)
            # The low end decreases as 1/N, like the best penalty.
            low -= jnp.log(_GRID_MARGIN * jnp.maximum(observation_count, 1))
            ends = jnp.stack([low, high + jnp.log(_GRID_MARGIN)])
            ends = jnp.clip(ends, jnp.log(float(info.tiny)) + 1, jnp.log(float(info.max)) - 1)
            penalties = jnp.exp(jnp.linspace(ends[0], ends[1], GRID_SIZE))
        return cls(reduced, values, penalties.astype(float))

    @property
    def filter_factors(self) -> Float[Array, "k p"]:
        """The fraction of each least-squares coordinate that each penalty keeps."""
        return jnp.where(self.reduced.is_kept, 1 / (1 + self._strengths**2), 0)

    @property
    def shrinkage(self) -> Float[Array, "k p"]:
        """1 − `filter_factors`, without cancellation."""
        return jnp.where(self.reduced.is_kept, 1 / (1 + self._strengths**-2), 0)

    @property
    def _strengths(self) -> Float[Array, "k p"]:
        return jnp.sqrt(self.penalties)[:, None] / self.singular_values

    def compute_residual(self, shrinkage: Float[Array, "p #m"]) -> Float[Array, "_ m"]:
        """Return the `residual` of the reduced data of a ridge with this `shrinkage`."""
        rows = jnp.vstack([jnp.sqrt(shrinkage) * self.reduced.projected, self.reduced.residual])
        return compress_rows(rows, len(self.reduced.residual) > 1)
