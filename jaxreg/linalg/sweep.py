"""Gauss-Jordan elimination of a Gram matrix in double-double arithmetic.

Sweeping column j regresses every later column on it. Afterwards the matrix contains, in column j,
its regression on earlier columns above the diagonal, and its Cholesky column on and below it.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.linalg.double_double import DoubleDouble
from jaxreg.linalg.scaling import get_exponent, power_of_two
from jaxreg.linalg.sliced_product import multiply_accurately
from jaxreg.runtime.pytree import select_tree

_PANEL_WIDTH = 64
MIN_PIVOT = 2.0**-400
"""The pivot of a column of zeros."""


class Sweep(NamedTuple):
    """The elimination of the first q columns of an r × k matrix."""

    factor: Float[Array, "q k"]
    """The first q rows of the upper Cholesky factor."""
    inverse: Float[Array, "q q"]
    """The inverse of that factor's leading block."""
    solution: DoubleDouble
    """The q × (k − q) coefficients of the other columns."""
    complement: DoubleDouble
    """The Schur complement: (k − q) × (k − q) if r = k, and else its diagonal."""


def sweep_columns(matrix: DoubleDouble, tail: DoubleDouble, jitter: Float[Array, " q"]) -> Sweep:
    """Eliminate the first q columns, after adding `jitter` to their diagonal.

    Args:
        matrix: the first r rows of a Gram matrix of k columns, where r is q or k.
        tail: its other k − r diagonal entries.
        jitter: a bound on the error in the matrix, so that the sum is positive definite.
    """
    (r, k), q = matrix.shape, len(jitter)
    jitter = jnp.maximum(jitter, MIN_PIVOT)
    matrix = matrix + jnp.eye(r, k) * jnp.pad(jitter, (0, k - q))
    if r == k <= _PANEL_WIDTH:
        matrix = _sweep_panel(matrix, 0, q, jitter)
        rows = matrix.high[:, :q].T
    else:
        matrix, tail, rows = _sweep_blocked(matrix, tail, jitter)
    pivots = jnp.diag(matrix.high)[:q]
    is_skipped = pivots < jitter / 2
    roots, rows = jnp.sqrt(jnp.where(is_skipped, jitter, pivots)), rows * ~is_skipped[:, None]
    factor = jnp.triu(rows / roots[:, None], 1) + jnp.eye(q, k) * roots[:, None]
    inverse = (jnp.eye(q) - jnp.triu(matrix.high[:q, :q], 1)) / roots
    return Sweep(factor, inverse, matrix[:q, q:], matrix[q:, q:] if r == k else tail)


def _skip_small_pivots(pivots: DoubleDouble, jitter: Array) -> DoubleDouble:
    """Make a pivot huge, so that it eliminates nothing, if errors have cancelled its jitter."""
    return select_tree(pivots.high < jitter / 2, DoubleDouble.convert(1 / MIN_PIVOT), pivots)


def _sweep_panel(
    panel: DoubleDouble, start: Array | int, count: Array | int, jitter: Array
) -> DoubleDouble:
    """Sweep the first `count` columns of `panel`, whose diagonal begins at row `start`."""
    row_indices, column_indices = (jnp.arange(size) for size in panel.shape)

    def take(x: DoubleDouble, index: Array, axis: int) -> DoubleDouble:
        slice_axis = functools.partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)
        return jax.tree.map(lambda word: slice_axis(word, index, axis), x)

    def eliminate(j: Array, panel: DoubleDouble) -> DoubleDouble:
        row, is_later = take(panel, start + j, 0), column_indices > j
        pivot = _skip_small_pivots(take(row, j, 1), jax.lax.dynamic_slice_in_dim(jitter, j, 1))
        ratios = (row / pivot).mask(is_later)
        is_pivot_row = (row_indices == start + j)[:, None] & is_later
        return select_tree(is_pivot_row, ratios, panel - take(panel, j, 1) * ratios)

    return jax.lax.fori_loop(0, count, eliminate, panel)


def _sweep_blocked(
    matrix: DoubleDouble, tail: DoubleDouble, jitter: Array
) -> tuple[DoubleDouble, DoubleDouble, Array]:
    """Sweep a panel at a time, and update the columns beyond it by matrix products."""
    (r, k), q = matrix.shape, len(jitter)
    width = min(_PANEL_WIDTH, q)
    padded_count = -(-q // width) * width
    padding = ((0, max(padded_count - r, 0)), (0, max(padded_count - k, 0)))
    matrix = jax.tree.map(lambda word: jnp.pad(word, padding), matrix)
    jitter = jnp.pad(jitter, (0, padded_count - q), constant_values=1)
    row_indices, column_indices = (jnp.arange(size) for size in matrix.shape)

    def process_panel(index: Array, state: tuple[DoubleDouble, DoubleDouble, Array]) -> tuple:
        (matrix, tail, all_rows), start = state, index * width

        def take(x, axis: int):  # type: ignore[no-untyped-def]
            return jax.tree.map(lambda w: jax.lax.dynamic_slice_in_dim(w, start, width, axis), x)

        pivot_indices = start + jnp.arange(width)
        is_pivot = pivot_indices < q
        panel = _sweep_panel(take(matrix, 1), start, jnp.minimum(width, q - start), take(jitter, 0))
        block = take(panel, 0)
        pivots = _skip_small_pivots(jax.tree.map(jnp.diag, block), take(jitter, 0))[:, None]
        unit_inverse = -block.mask(~jnp.tri(width, dtype=bool)) + jnp.eye(width)
        rows = multiply_accurately(unit_inverse.T, take(matrix, 0)).mask(is_pivot[:, None])
        ratios = rows / pivots
        # Each pivot row is replaced by its ratios, less those of the later pivots in the panel.
        stop = jnp.minimum(start + width, q)
        is_panel_row = ((row_indices >= start) & (row_indices < stop))[:, None]
        columns = panel.mask(~is_panel_row | (row_indices[:, None] < pivot_indices))
        columns = (columns - 1.0 * (row_indices[:, None] == pivot_indices)).mask(is_pivot)
        balance = power_of_two(get_exponent(pivots.high) >> 1)
        update = multiply_accurately(columns.scale(1 / balance.T), ratios.scale(balance))
        updated = select_tree(column_indices >= start, matrix.mask(~is_panel_row) - update, matrix)
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start)
        return (
            jax.tree.map(functools.partial(put, axis=1), updated, panel),
            tail - (rows[:, r:k] * ratios[:, r:k]).sum() if k > r else tail,
            put(all_rows, rows.high, axis=0),
        )

    state = matrix, tail, jnp.zeros((padded_count, matrix.shape[1]))
    matrix, tail, rows = jax.lax.fori_loop(0, padded_count // width, process_panel, state)
    return matrix[:r, :k], tail, rows[:q, :k]
