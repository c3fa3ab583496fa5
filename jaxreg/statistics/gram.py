"""Level 1: the weighted Gram matrix of [1 X Y] about a shift, in plain float64."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxreg.linalg.matmul import (
    compute_gram_matrix,
    matmul,
    multiply_columns,
    reduce_together,
    sum_axis,
)
from jaxreg.linalg.scaling import divide_or_zero
from jaxreg.model.data import RegressionData, subtract_shift
from jaxreg.runtime.host_transfer import stage
from jaxreg.runtime.pytree import pytree, replace, static
from jaxreg.statistics.device_rows import RowSource, sum_blocks

type BatchLayout = Literal["single", "separate", "shared_design", "shared_rows", "shared_features"]
"""What the fits of a batch share: nothing; X; X and Y; or X and the weights."""

# A variadic reduction slows sharply beyond 100 operands. One long product overtakes it sooner.
_MAX_REDUCED_COLUMNS = {"separate": 12, "single": 6}
_MAX_STACKED_TARGETS = 16  # up to here, one product of all columns is faster than three
_MAX_PAIRWISE_COLUMNS = 65


@pytree
class Gram:
    """Sums over the rows, for the k = 1 + p + m columns of [1 X Y]."""

    totals: Float[Array, " 3"]
    """Σα, Σα·log q, and the sum of the fractional parts of α."""
    cross: Float[Array, "r k"]
    """The first r rows of the matrix: all of them if m = 1 or the noise is full, else 1 + p."""
    tail: Float[Array, " k-r"]
    """The rest of its diagonal."""

    @property
    def diagonal(self) -> Float[Array, " k"]:
        return jnp.concatenate([jnp.diag(self.cross), self.tail])

    def move(self, offsets: Float[Array, " k"]) -> Gram:
        """Return the sums after `offsets` is added to each row. Its first entry is 0."""
        r, midpoints = len(self.cross), self.cross[0] + offsets * (self.cross[0, 0] / 2)
        cross = self.cross + offsets[:r, None] * midpoints + midpoints[:r, None] * offsets
        return Gram(self.totals, cross, self.tail + 2 * (offsets * midpoints)[r:])


@pytree
class GramRequest:
    x_shift: Float[Array, " p"]
    y_shift: Float[Array, " m"]
    is_full: bool = static()
    layout: BatchLayout = static()


def accumulate_gram(
    source: RowSource, has_shift: bool, is_full: bool, layout: BatchLayout = "single"
) -> tuple[Gram, GramRequest]:
    """Return the Gram matrix of `source`, and the shift that was subtracted from its rows."""
    _, p, m = source.shape
    x_shift: Any = np.zeros(p)
    y_shift: Any = np.zeros(m)
    if has_shift:
        head = source.get_head()
        x_shift, y_shift = _average_rows(head)
        if layout in ("shared_design", "shared_rows"):  # a shared array needs a shared shift
            x_shift, shared_shift = _average_rows(replace(head, weights=None, precision=None))
            y_shift = shared_shift if layout == "shared_rows" else y_shift
    request = GramRequest(x_shift, y_shift, is_full or m == 1, layout)
    return sum_blocks(source, _compute_block_gram, request), request


@stage
def _average_rows(head: RegressionData) -> tuple[Array, Array]:
    """Return the weighted means of a few rows, rounded to the dtype of float32 data."""
    weights = head.effective_weights.astype(float)[:, None]
    scale = divide_or_zero(1, sum_axis(weights))

    def average(values: Array) -> Array:
        mean = scale * sum_axis(jnp.where(weights > 0, weights * values, 0))
        return jax.lax.reduce_precision(mean, 8, 23) if values.dtype == jnp.float32 else mean

    # Without the barrier, XLA would recompute the means in each kernel that uses them.
    return jax.lax.optimization_barrier((average(head.X), average(head.Y)))


def compute_total_terms(block: RegressionData, fractional_counts: Array) -> list[Array]:
    """Return each row's terms of `Gram.totals`."""
    counts, log_precisions = block.compute_count_terms()
    fractions = jnp.where(counts != 0, fractional_counts != jnp.floor(fractional_counts), False)
    return [counts, log_precisions, fractions.astype(float)]


def _compute_block_gram(block: RegressionData, request: GramRequest) -> Gram:
    block, layout = block.cast_weights(), request.layout
    (n, p), m = block.X.shape, block.Y.shape[1]
    k, r = 1 + p + m, 1 + p + m * request.is_full
    weights, total_terms = block.effective_weights, compute_total_terms(block, block.counts)
    is_reduced = k <= _MAX_REDUCED_COLUMNS.get(layout, 0)
    is_pairwise = layout in ("shared_rows", "shared_design") and k <= _MAX_PAIRWISE_COLUMNS
    X, Y = subtract_shift(block.X, request.x_shift), subtract_shift(block.Y, request.y_shift)
    # A mask would copy a shared array for each fit. A NaN that it hides sends the fit to level 2.
    X = X if is_pairwise else jnp.where(block.is_active[:, None], X, 0)
    Y = Y if is_pairwise and layout == "shared_rows" else jnp.where(block.is_active[:, None], Y, 0)
    if is_reduced:
        columns = [jnp.ones(n), *jnp.unstack(X, axis=1), *jnp.unstack(Y, axis=1)]
        weighted = [jax.lax.mul(weights, column) for column in columns]
        products = [jax.lax.mul(a, b) for i, a in enumerate(weighted) for b in columns[i:]]
        sums = reduce_together(jax.lax.add, [*total_terms, *products])
        square = jnp.stack([sums[3 + index] for index in _index_triangle(k).flat]).reshape(k, k)
        return Gram(jnp.stack(sums[:3]), square[:r], jnp.diag(square)[r:])
    totals = jnp.stack(reduce_together(jax.lax.add, total_terms))
    if is_pairwise:
        Z = jnp.vstack([jnp.ones(n), X.T, *([Y.T] if layout == "shared_rows" else [])])
        Z = jax.lax.optimization_barrier(Z)
        pairs = jnp.vstack([Z[i] * Z[i:] for i in range(len(Z))])
        square = matmul(*jax.lax.optimization_barrier((pairs, weights)))[_index_triangle(len(Z))]
        if block.precision is None:  # the product has summed the weights, and much faster
            totals = jnp.stack([square[0, 0], 0, (block.counts != jnp.floor(block.counts)).any()])
        if layout == "shared_design":
            return _append_targets(totals, square, Z, weights[:, None] * Y, Y, r == k)
    else:
        root = jnp.sqrt(weights)[:, None]
        X, Y = X * root, Y * root
        if (r < k and m > _MAX_STACKED_TARGETS) or layout == "shared_features":
            design = jnp.vstack([root.T, X.T])
            return _append_targets(totals, compute_gram_matrix([root, X]), design, Y, Y, r == k)
        square = compute_gram_matrix([root, X, Y])
    return Gram(totals, square[:r], jnp.diag(square)[r:])


def _append_targets(
    totals: Array, square: Array, design: Array, weighted_Y: Array, Y: Array, is_full: bool
) -> Gram:
    """Multiply the targets separately. A product with `weighted_Y` has the full weights."""
    border = matmul(design, weighted_Y)
    cross, squares = jnp.hstack([square, border]), multiply_columns(Y, weighted_Y, is_full)
    if not is_full:
        return Gram(totals, cross, squares)
    return Gram(totals, jnp.vstack([cross, jnp.hstack([border.T, squares])]), jnp.zeros(0))


def _index_triangle(k: int) -> np.ndarray:
    """Return, for each entry of a symmetric matrix, its index in the packed upper triangle."""
    indices = np.zeros((k, k), np.int32)
    indices[np.triu_indices(k)] = np.arange(k * (k + 1) // 2)
    return np.maximum(indices, indices.T)
