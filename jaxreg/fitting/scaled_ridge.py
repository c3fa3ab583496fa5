"""A ridge penalty in the units of the scaled rows, as levels 2 and 3 add it to the moments."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.linalg.double_double import DoubleDouble
from jaxreg.linalg.scaling import compute_norm, get_exponent, scale_by_power
from jaxreg.linalg.sliced_product import multiply_accurately
from jaxreg.model.model import Model
from jaxreg.model.params import get_diagonal
from jaxreg.model.priors.quadratic import expand_penalty
from jaxreg.runtime.dtypes import FLOAT64_EPS
from jaxreg.runtime.pytree import pytree, replace
from jaxreg.statistics.moments import NO_EXPONENT, Moments, Scaling, clip_exponents


@pytree
class ScaledRidge:
    """The penalty (W − `mean`)ᵀ·`strength`·(W − `mean`)."""

    strength: DoubleDouble
    """A p × p matrix, or its diagonal."""
    mean: Float[Array, "p m"] | None

    @property
    def is_matrix(self) -> bool:
        return len(self.strength.shape) == 2

    def subtract_mean(self, coef: DoubleDouble) -> DoubleDouble:
        return coef if self.mean is None else coef - self.mean

    def multiply(self, coef: DoubleDouble) -> DoubleDouble:
        if self.is_matrix:
            return multiply_accurately(self.strength, coef)
        return self.strength[:, None] * coef

    def bound_error(self, column_count: int) -> Any:
        """Return how far rounding a matrix can have moved each pivot of [1 X Y]."""
        if not self.is_matrix:
            return 0
        diagonal = jnp.diag(self.strength.high)
        errors = FLOAT64_EPS * len(diagonal) ** 0.5 * diagonal
        return jnp.pad(errors, (1, column_count - 1 - len(diagonal)))

    def add_to(self, moments: Moments) -> Moments:
        """Return `moments` with the penalty's rows, which are 0 in the column of ones."""
        (r, k), q = moments.cross.shape, 1 + moments.feature_count

        def embed(block: DoubleDouble, row: int, column: int) -> DoubleDouble:
            widths = (row, r - row - block.shape[0]), (column, k - column - block.shape[1])
            return jax.tree.map(lambda word: jnp.pad(word, widths), block)

        matrix = self.strength if self.is_matrix else jax.tree.map(jnp.diag, self.strength)
        cross = moments.cross + embed(matrix, 1, 1)
        if self.mean is None or q == 1:
            return replace(moments, cross=cross)
        mean = DoubleDouble.convert(self.mean)
        border = self.multiply(mean)
        cross += embed(border, 1, q)
        if r < k:
            return replace(moments, cross=cross, tail=moments.tail + (border * mean).sum())
        cross += embed(border.T, q, 1) + embed(multiply_accurately(border.T, mean), q, q)
        return replace(moments, cross=cross)


def scale_model(moments: Moments, model: Model) -> tuple[Moments, ScaledRidge | None]:
    """Return the moments in units that suit the ridge, about 0 if there is no intercept."""
    prior, scaling, q = model.prior_terms, moments.scaling, 1 + moments.feature_count
    penalty = prior.get_ridge_penalty()
    if penalty is None and model.intercept:
        return moments, None
    shift, weight_exponent = scaling.shift * model.intercept, scaling.weight_exponent
    exponents = moments.bound_exponents(shift, weight_exponent)
    if penalty is None:
        return moments.rescale(Scaling(shift, clip_exponents(exponents), weight_exponent)), None

    is_matrix, mean = jnp.ndim(penalty) == 2, prior.get_mean(q - 1, len(shift) - q)
    penalty = expand_penalty(penalty, q - 1) if is_matrix else jnp.zeros(q - 1) + penalty
    # The exponent of the square root of the penalty's weight, which is Σαq or 1.
    root_exponent = -weight_exponent >> 1 if prior.is_absolute else clip_exponents(exponents[0])
    roots = jnp.sqrt(get_diagonal(penalty))
    target_norms = jnp.zeros(len(shift) - q) if mean is None else compute_norm(mean.T * roots, 1)
    norms = jnp.concatenate([jnp.zeros(1), roots, target_norms])
    bounds = jnp.where(norms > 0, get_exponent(norms) + root_exponent, NO_EXPONENT)
    exponents = clip_exponents(jnp.maximum(exponents, bounds))
    moments = moments.rescale(Scaling(shift, exponents, weight_exponent))
    powers = jnp.where(roots > 0, root_exponent - exponents[1:q], 0)
    strength = scale_by_power(penalty, powers + (powers[:, None] if is_matrix else powers))
    if mean is not None:
        mean = scale_by_power(mean * (roots > 0)[:, None], exponents[1:q, None] - exponents[q:])
    weight = prior.get_penalty_weight(moments.cross[0, 0])
    return moments, ScaledRidge(DoubleDouble.convert(strength) * weight, mean)
