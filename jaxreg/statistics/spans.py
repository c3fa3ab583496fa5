"""Sums over consecutive rows that combine in order, with a decay and a reset at each group."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Scalar

from jaxreg.linalg.matmul import matmul
from jaxreg.linalg.scaling import divide_or_zero
from jaxreg.model.data import RegressionData, subtract_shift
from jaxreg.runtime.pytree import index_tree, pytree, replace, select_tree, static
from jaxreg.statistics.device_rows import DeviceRows
from jaxreg.statistics.gram import Gram, GramRequest, compute_total_terms
from jaxreg.statistics.moments import accumulate_moments, merge_moments
from jaxreg.statistics.updates import scale_weights


@pytree
class Span:
    """Consecutive rows, from the last start of a group among them if there is one."""

    sums: Any
    """A `Gram` or a `ShiftedGram` at level 1, and `Moments` at level 2."""
    row_counts: Float[Array, " 3"]
    """The number of all rows, of active ones, and of invalid ones, which `sums` leaves out."""
    has_start: Bool[Array, ""]

    @classmethod
    def from_rows(cls, rows: RegressionData) -> Span:
        """Return a span per row, with the row in place of its sums. `labels` marks the starts."""
        rows = rows.cast_weights()
        is_finite = jnp.isfinite(rows.effective_weights)
        is_finite &= jnp.isfinite(rows.X).all(1) & jnp.isfinite(rows.Y).all(1)
        flags = jnp.ones_like(is_finite), rows.is_active, rows.is_active & ~is_finite
        valid_rows = replace(rows, labels=None).remove_hidden_values(is_finite)
        return cls(valid_rows, jnp.stack(flags, 1, dtype=float), rows.labels)  # type: ignore[arg-type]


@pytree
class ShiftedGram:
    gram: Gram
    shift: Float[Array, " k"]
    """Subtracted from [1 X Y]. Its first entry is 0."""

    def move_to(self, shift: Float[Array, " k"]) -> Gram:
        return self.gram.move(self.shift - shift)

    def split(self, feature_count: int) -> tuple[Gram, GramRequest]:
        q, is_full = 1 + feature_count, self.gram.tail.size == 0
        return self.gram, GramRequest(self.shift[1:q], self.shift[q:], is_full, "single")

    def merge(self, other: ShiftedGram) -> ShiftedGram:
        """Move both from their means to the common one, which cancels nothing on the diagonal."""
        weights = jax.lax.stop_gradient((self.gram.cross[0, 0], other.gram.cross[0, 0]))
        fractions = [divide_or_zero(weight, weights[0] + weights[1]) for weight in weights]
        shift = fractions[0] * self.shift + fractions[1] * other.shift
        return ShiftedGram(jax.tree.map(jnp.add, self.move_to(shift), other.move_to(shift)), shift)


@pytree
class SpanRules:
    """How rows are summed, and how spans combine."""

    half_life: Scalar | None
    level: Literal[1, 2] = static()
    is_full: bool = static()
    has_shift: bool = static()

    def compute_decay(self, age: Any) -> Any:
        """Return the factor of the weight of a row that has `age` later rows."""
        if self.half_life is None:
            return 1.0
        return jnp.exp2(-age / jnp.where(self.half_life > 0, self.half_life.astype(float), jnp.nan))

    def combine(self, older: Span, newer: Span) -> Span:
        sums, decay = older.sums, self.compute_decay(newer.row_counts[0])
        if type(sums) is Gram:
            sums = jax.tree.map(lambda a, b: a * decay + b, sums, newer.sums)
        elif type(sums) is ShiftedGram:
            sums = replace(sums, gram=jax.tree.map(lambda a: a * decay, sums.gram))
            sums = sums.merge(newer.sums)
        else:
            sums = sums if self.half_life is None else scale_weights(sums, decay)
            sums = merge_moments(sums, newer.sums)
        both = Span(sums, older.row_counts + newer.row_counts, older.has_start)
        return select_tree(newer.has_start, newer, both)

    def sum_row(self, row: Span) -> Span:
        """Return the sums of one span of `from_rows`. At level 1 the row is already shifted."""
        return replace(row, sums=self._sum_rows(index_tree(row.sums, None)))

    def sum_block(self, block: RegressionData) -> Span:
        """Return the span of all rows of `block`, at level 1 about their mean."""
        spans, indices = Span.from_rows(block), jnp.arange(len(block.Y))
        is_included = indices >= jnp.where(spans.has_start, indices, 0).max()
        weights = spans.sums.weights * is_included * self.compute_decay(indices[::-1])
        rows = replace(spans.sums, weights=weights)
        if self.level == 1:
            shares = divide_or_zero(rows.effective_weights, rows.effective_weights.sum())
            shift = self.make_shift(*(matmul(shares, a.astype(float)) for a in (rows.X, rows.Y)))
            sums: Any = ShiftedGram(self._sum_rows(shift_rows(rows, shift)), shift)
        else:
            sums = self._sum_rows(rows)
        return Span(sums, is_included @ spans.row_counts, spans.has_start.any())

    def make_shift(self, x: Array, y: Array) -> Float[Array, "*rows k"]:
        shift = jnp.concatenate([jnp.zeros((*x.shape[:-1], 1)), x, y], axis=-1, dtype=float)
        return jax.lax.stop_gradient(shift) if self.has_shift else jnp.zeros_like(shift)

    def _sum_rows(self, rows: RegressionData) -> Any:
        """Level 1 uses no square root of a weight, so that it is differentiable."""
        if self.level == 2:
            return accumulate_moments(DeviceRows(rows), self.is_full)
        columns = jnp.hstack([jnp.ones((len(rows.Y), 1)), rows.X, rows.Y])
        weighted = rows.effective_weights[:, None] * columns
        r = columns.shape[1] if self.is_full else 1 + rows.X.shape[1]
        totals = jnp.stack(compute_total_terms(rows, rows.counts)).sum(1)
        tail = jnp.sum(weighted * columns, axis=0)[r:]
        return Gram(totals, matmul(weighted[:, :r].T, columns), tail)


def shift_rows(rows: RegressionData, shift: Float[Array, "*n k"]) -> RegressionData:
    q = 1 + rows.X.shape[1]
    X, Y = subtract_shift(rows.X, shift[..., 1:q]), subtract_shift(rows.Y, shift[..., q:])
    return replace(rows, X=X, Y=Y)
