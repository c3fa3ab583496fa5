"""More features than rows: a narrow design with the same fits, at a cost of n²p.

A penalised or minimum-norm solution lies in the span of the rows. Let D be the rows less a
reference, with each feature in the units S of the prior. Any F with FFᵀ = DDᵀ serves as the design,
and its solution w gives W = SQw, where Q = DᵀF⁻ᵀ is orthonormal. The passes run over Xᵀ.

DDᵀ loses the features that are much smaller than others. Where that can happen, the n largest
features stay columns of the design, and only the rest are compressed.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.fitting.batching import open_rows
from jaxreg.fitting.float64_factor import FLOAT64_LIMITS
from jaxreg.linalg.cholesky import compute_max_inflation, invert_cholesky
from jaxreg.linalg.double_double import DoubleDouble
from jaxreg.linalg.matmul import multiply_by_transpose
from jaxreg.linalg.rank import may_be_singular, truncate_factor
from jaxreg.linalg.scaling import divide_or_zero, get_exponent, power_of_two
from jaxreg.linalg.sliced_product import bound_gram_error, multiply_slices, split_mantissa
from jaxreg.linalg.sweep import sweep_columns
from jaxreg.model.data import RegressionData, subtract_shift
from jaxreg.model.model import Model
from jaxreg.runtime.control_flow import is_tracing, run_if
from jaxreg.runtime.host_transfer import stage
from jaxreg.runtime.pytree import pytree, replace, static
from jaxreg.statistics.device_rows import RowSource, sum_blocks

_ROUNDING_MARGIN = 64
_MIN_SQUARE, _MAX_SQUARE = 2.0**-500, 2.0**500


@pytree
class Reference:
    """The median of the three heaviest rows, which resists an outlier. 0 without an intercept."""

    row_indices: Int[Array, " 3"]
    is_active: Bool[Array, " n"]
    has_intercept: bool = static()

    def compute_values(self, features: RegressionData) -> Float[Array, " b"]:
        # A gather would transpose the whole block.
        rows = (jax.lax.dynamic_index_in_dim(features.X.T, i, 0, False) for i in self.row_indices)
        a, b, c = (row.astype(float) for row in rows)
        median = jnp.maximum(jnp.minimum(a, b), jnp.minimum(jnp.maximum(a, b), c))
        return median * self.has_intercept

    def subtract_from(self, features: RegressionData) -> Float[Array, "n b"]:
        """Return D for a block of features, whose weights are their units."""
        differences = subtract_shift(features.X.T, self.compute_values(features))
        is_included = self.is_active[:, None] & features.is_active
        return jnp.where(is_included, differences, 0) * features.counts


@pytree
class FeatureGroup:
    """Features that are compressed together. Those without a penalty form a group of their own."""

    units: Float[Array, " p"]
    """S times a power of two, and 0 outside the group."""
    design: Float[Array, "n n"]
    inverse: Float[Array, "n n"]
    """F⁻ᵀ for those units, on the directions that are kept."""


@pytree
class Compression:
    reference: Reference
    units: Float[Array, " p"]
    precision: Array
    """The strength of the penalty in those units: a scalar, or 1 or 0 per feature."""
    groups: list[FeatureGroup]
    primal_indices: Int[Array, " q"]
    """The features that stay columns of the design."""
    mean: Float[Array, "p m"] | None = None
    """The prior's mean, over S. Off the span of the rows, the solution equals it."""
    narrow_mean: Float[Array, "r m"] | None = None

    def expand_coef(self, data: RegressionData, coef: Float[Array, "r m"]) -> tuple[Array, Array]:
        """Return the wide equivalent of `coef` over S, and the reference row."""
        if self.mean is None or self.narrow_mean is None:
            return self.expand(data, coef)
        deviations, reference = self.expand(data, coef - self.narrow_mean)
        return self.mean + deviations, reference

    def expand(
        self, data: RegressionData, narrow: Float[Array, "r k"]
    ) -> tuple[Float[Array, "p k"], Array]:
        """Return Q @ `narrow`, and the reference row."""
        n = len(data.Y)
        expanded = _scatter_primal(self.units, self.primal_indices, narrow)
        for i, group in enumerate(self.groups):
            dual = _multiply(group.inverse, narrow[i * n : (i + 1) * n])
            features = _open_features(data, group.units)
            part, reference = features.map(_expand_block, self.reference, dual)
            expanded = expanded + part
        return expanded, reference

    def contract(self, data: RegressionData, coef: Float[Array, "p m"]) -> tuple[Array, Array]:
        """Return the narrow equivalent of `coef`, and `coef` times the reference row."""
        scaled, parts = coef / self.units[:, None], []
        for group in self.groups:
            features = _open_features(data, group.units, scaled)
            fitted, _ = sum_blocks(features, _fit_block, self.reference)
            parts.append(_multiply(group.inverse.T, fitted))
        features = _open_features(data, self.units**0, coef)
        _, offset = sum_blocks(features, _fit_block, self.reference)
        return _concatenate([*parts, scaled[self.primal_indices]]), offset


def compress_features(
    data: RegressionData, model: Model
) -> tuple[RegressionData, Model, Compression]:
    """Return narrow data and a model for it, with the same objective on the span of the rows."""
    (n, p), precision = data.X.shape, model.prior_terms.get_feature_precision()
    reference = _choose_reference(
        replace(data, X=None, Y=data.Y[:, :0]), replace(model, prior=None)
    )
    units: Any = np.ones(p)
    group_units, primal_indices = [units], np.zeros(0, np.int32)
    if np.ndim(precision):
        units, group_units = _compute_units(precision)
        group_units = group_units if is_tracing() or group_units[1].any() else group_units[:1]
        precision = 1.0 * (precision != 0)
    # Python can try without primal columns. A traced program needs one shape that always works.
    attempts = (
        [] if is_tracing() else [_compress_group(data, reference, u, False) for u in group_units]
    )
    if is_tracing() or any(is_inaccurate for _, is_inaccurate in attempts):
        magnitudes = _open_features(data, units).map(_measure_block, reference)
        primal_indices, group_units, exponents = _select_primal(magnitudes, group_units, reference)
        attempts = [_compress_group(data, reference, u, True) for u in group_units]
        attempts = [
            (replace(g, design=g.design * e), None)
            for (g, _), e in zip(attempts, exponents, strict=True)
        ]
    groups = [group for group, _ in attempts]
    columns = [group.design.T for group in groups]
    if len(primal_indices):
        primal = replace(data, X=data.X[:, primal_indices])
        columns.append(
            _open_features(primal, _take(units, primal_indices)).map(_center_block, reference)
        )
    if np.ndim(precision):
        group_precisions = [np.full(n, value) for value in (1.0, 0.0)[: len(groups)]]
        narrow_precision = _concatenate([*group_precisions, precision[primal_indices]])
        model = replace(model, prior=model.prior_terms.replace_feature_precision(narrow_precision))
    narrow = replace(
        data, X=_concatenate(columns).T, epsilons=(data.epsilons[0] or 2.0**-52, data.epsilons[1])
    )
    compression = Compression(reference, units, precision, groups, primal_indices)  # type: ignore[arg-type]
    if getattr(model.prior, "mean", None) is None:
        return narrow, model, compression
    mean = _mask_mean(replace(model, noise=None), precision * np.ones(p), data.Y[:0])
    narrow_mean, _ = compression.contract(data, mean)
    model = replace(model, prior=replace(model.prior, mean=narrow_mean))
    return narrow, model, replace(compression, mean=mean / units[:, None], narrow_mean=narrow_mean)


def _open_features(data: RegressionData, units: Any, values: Any = None) -> RowSource:
    values = np.zeros((data.X.shape[1], 0)) if values is None else values
    return open_rows(RegressionData(data.X.T, values, units, epsilons=(data.epsilons[0], 1.0)))


_multiply = stage(lambda a, b: a @ b)
_concatenate = stage(lambda parts: jnp.concatenate(parts))
_take = stage(lambda a, i: jnp.asarray(a)[i])


@stage
def _choose_reference(data: RegressionData, model: Model) -> Reference:
    data = data.cast_weights()
    weights, indices = jax.lax.top_k(jnp.pad(data.effective_weights, (0, 2)), 3)
    return Reference(jnp.where(weights > 0, indices, indices[0]), data.is_active, model.intercept)


@stage
def _mask_mean(model: Model, precision: Float[Array, " p"], targets: Array) -> Float[Array, "p m"]:
    """Return the prior's mean, with 0 for the features that have no penalty."""
    mean: Any = model.prior_terms.get_mean(len(precision), targets.shape[1])
    return mean.astype(float) * (precision[:, None] != 0)


@stage
def _compute_units(precision: Array) -> tuple[Array, list[Array]]:
    is_free = precision == 0
    units = jnp.where(is_free, 1, 1 / jnp.sqrt(precision * (precision / precision)))
    return units, [jnp.where(is_free, 0, units), is_free.astype(float)]


@stage
def _select_primal(
    magnitudes: Array, group_units: list[Array], reference: Reference
) -> tuple[Any, ...]:
    """Return the largest features, each group's units for the rest, and their power of two."""
    _, indices = jax.lax.top_k(magnitudes, min(len(reference.is_active), len(magnitudes)))
    group_units = [jnp.asarray(units).at[indices].set(0) for units in group_units]
    scales = [
        power_of_two(get_exponent(jnp.where(units == 0, 0, magnitudes).max()))
        for units in group_units
    ]
    scales = [jnp.where(scale < _MIN_SQUARE**2 * 2, 1, scale) for scale in scales]
    return (
        indices,
        [units / scale for units, scale in zip(group_units, scales, strict=True)],
        scales,
    )


@stage
def _scatter_primal(units: Array, indices: Array, narrow: Array) -> Array:
    return (
        jnp.zeros((len(units), narrow.shape[1]))
        .at[indices]
        .set(narrow[len(narrow) - len(indices) :])
    )


def _compress_group(
    data: RegressionData, reference: Reference, units: Any, allows_level_2: bool
) -> tuple[FeatureGroup, Any]:
    features, epsilon = _open_features(data, units), data.epsilons[0]
    kernel, reference_squares = sum_blocks(features, _compute_block_kernel, reference)
    factors, is_inaccurate = _factor_kernel(kernel, reference_squares, epsilon)

    def factor_accurately(_: Any) -> Any:
        return _factor_extended_kernel(
            sum_blocks(features, _compute_extended_kernel, reference), reference_squares, epsilon
        )

    factors = run_if(is_inaccurate, factor_accurately, factors) if allows_level_2 else factors
    return FeatureGroup(units, *factors), is_inaccurate


def _center_block(features: RegressionData, reference: Reference) -> Array:
    return reference.subtract_from(features).T


def _measure_block(features: RegressionData, reference: Reference) -> Array:
    return jnp.abs(reference.subtract_from(features)).max(axis=0)


def _expand_block(
    features: RegressionData, reference: Reference, dual: Array
) -> tuple[Array, Array]:
    return reference.subtract_from(features).T @ dual, reference.compute_values(features)


def _fit_block(features: RegressionData, reference: Reference) -> tuple[Array, Array]:
    is_included = features.is_active[:, None]
    coef, values = (
        jnp.where(is_included, a, 0)
        for a in (features.Y, reference.compute_values(features)[:, None])
    )
    return reference.subtract_from(features) @ coef, values[:, 0] @ coef


def _compute_block_kernel(features: RegressionData, reference: Reference) -> tuple[Array, Array]:
    values = jnp.where(features.is_active, reference.compute_values(features), 0)
    scaled_reference = values * features.counts
    return multiply_by_transpose(reference.subtract_from(features)), jnp.sum(scaled_reference**2)


def _compute_extended_kernel(features: RegressionData, reference: Reference) -> DoubleDouble:
    return multiply_slices(split_mantissa(DoubleDouble.convert(reference.subtract_from(features))))


@stage
def _factor_kernel(
    kernel: Array, reference_squares: Array, epsilon: Any
) -> tuple[tuple[Array, Array], Array]:
    diagonal = jnp.diag(kernel)
    is_empty = diagonal == 0
    inverse = jnp.where(is_empty, 0, invert_cholesky(kernel + jnp.diag(is_empty)))
    rounding = _ROUNDING_MARGIN * epsilon**2 * (diagonal + reference_squares)
    sizes = diagonal / FLOAT64_LIMITS.coef + rounding
    is_accurate = (compute_max_inflation(sizes, inverse) <= 1) & (diagonal.max() < _MAX_SQUARE)
    is_accurate &= ((diagonal > _MIN_SQUARE) | is_empty).all() & ~is_empty.all()
    return (jnp.tril(kernel @ inverse), inverse), ~is_accurate


@stage
def _factor_extended_kernel(
    kernel: DoubleDouble, reference_squares: Array, epsilon: Any
) -> tuple[Array, Array]:
    diagonal = jnp.diag(kernel.high)
    n, is_empty = len(diagonal), diagonal == 0
    scale = jnp.where(is_empty, 1, power_of_two(-get_exponent(jnp.sqrt(diagonal))))
    kernel = kernel.scale(scale).scale(scale[:, None]) + jnp.diag(is_empty)
    sweep = sweep_columns(
        kernel, DoubleDouble.convert(jnp.zeros(0)), bound_gram_error(n) * jnp.diag(kernel.high)
    )
    squares = 4 * bound_gram_error(n) * diagonal + epsilon**2 * (diagonal + reference_squares)
    tolerances = jnp.where(is_empty, 0.5 / n, jnp.sqrt(squares) * scale)

    def truncate(_: Any) -> tuple[Array, Array]:
        _, factor, basis, rank = truncate_factor(sweep.factor, tolerances, jnp.ones(n))
        is_kept = jnp.arange(n) < rank
        return jnp.where(is_kept[:, None], factor, 0), jnp.where(is_kept, basis, 0)

    is_finite = jnp.isfinite(diagonal).all()
    factor, inverse = run_if(
        may_be_singular(sweep.inverse, tolerances) & is_finite,
        truncate,
        (sweep.factor, sweep.inverse),
    )
    scale = jnp.where(is_empty, 0, scale)
    return (factor * divide_or_zero(1, scale)).T, inverse * scale[:, None]
