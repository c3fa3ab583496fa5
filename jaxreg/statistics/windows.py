"""The sums over the window that ends at each row, in a time that does not depend on its length.

The rows are cut into blocks, as in the running maximum of van Herk, Gil and Werman. A window is a
suffix of the *tail*, the rows that leave it during a block; then the *middle*, any whole blocks;
and then a prefix of the *head*, its own block. Nothing is subtracted, so no window contains a term
of a row outside it. The middles are the same sums one level up, with blocks in place of rows.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxreg.model.data import RegressionData
from jaxreg.runtime.pytree import index_tree, make_zeros, pytree, replace, static
from jaxreg.statistics.spans import ShiftedGram, Span, SpanRules, shift_rows


@pytree
class Blocks:
    """Which elements are the head and the tail of each block."""

    size: int = static()
    window: int | None = static()
    """None means that no element leaves."""

    @property
    def middle_count(self) -> int | None:
        return None if self.window is None else self.window // self.size - 1

    def get_head_indices(self, blocks: Any) -> Any:
        return blocks[:, None] * self.size + np.arange(self.size, dtype=np.int32)

    def get_tail_indices(self, blocks: Any) -> Any:
        """The first is the element just before the window of the head's first."""
        if self.window is None:
            return None
        offsets = np.arange(self.size + self.window % self.size, dtype=np.int32)
        return blocks[:, None] * self.size + (offsets - self.window)


def take_rows(data: RegressionData, indices: Any) -> RegressionData:
    """Return the rows at `indices`, which may be out of range. Row 0 starts a group."""
    clipped = indices.clip(0, len(data.Y) - 1)

    def take(array: Any) -> Any:
        """`take` is three times as fast, but would first copy a strided array whole."""
        is_contiguous = isinstance(array, np.ndarray) and array.flags.c_contiguous
        return array.take(clipped, axis=0) if is_contiguous else array[clipped]

    rows = jax.tree.map(take, data)
    return replace(rows, labels=indices <= 0) if data.labels is None else rows


def sum_windows(
    rules: SpanRules,
    head: Span,
    tail: Span | None,
    middle: Span | None = None,
    convert: Callable[[Span], Span] = lambda span: span,
) -> Span:
    """Return the window that ends at each element of `head`."""
    empty = make_zeros(jax.eval_shape(convert, index_tree(head, 0)))
    middle = empty if middle is None else middle

    def append(span: Span, element: Span) -> tuple[Span, Span]:
        return (rules.combine(span, convert(element)),) * 2

    def prepend(span: Span, element: Span) -> tuple[Span, Span]:
        return rules.combine(convert(element), span), span

    if tail is None:
        return jax.lax.scan(append, middle, head)[1]
    prefixes = jax.lax.scan(append, empty, head)[1]
    suffixes = jax.lax.scan(prepend, middle, tail, reverse=True)[1]
    return jax.vmap(rules.combine)(index_tree(suffixes, slice(len(head.has_start))), prefixes)


def sum_row_windows(
    rules: SpanRules, head_rows: RegressionData, tail_rows: RegressionData | None, middle: Any
) -> Span:
    """Return the window that ends at each row of one block.

    At level 1 the shift is the first active row of the group in the head. Its effect is only on
    the rounding, and the error estimate rejects a window that is far from it.
    """
    head = Span.from_rows(head_rows)
    tail = None if tail_rows is None else Span.from_rows(tail_rows)
    if rules.level == 2:
        return sum_windows(rules, head, tail, middle, rules.sum_row)
    indices = _find_first_active_rows(head)
    shifts = rules.make_shift(head.sums.X[indices], head.sums.Y[indices])
    head = replace(head, sums=shift_rows(head.sums, shifts))
    tail = tail and replace(tail, sums=shift_rows(tail.sums, shifts[0]))
    middle = middle and replace(middle, sums=middle.sums.move_to(shifts[0]))
    spans = sum_windows(rules, head, tail, middle, rules.sum_row)
    return replace(spans, sums=ShiftedGram(spans.sums, shifts))


def _find_first_active_rows(head: Span) -> Int[Array, " size"]:
    indices = jnp.arange(len(head.has_start), dtype=jnp.int32)
    starts = jax.lax.cummax(jnp.where(head.has_start, indices, 0))
    return jax.lax.cummin(jnp.where(head.sums.is_active, indices, indices[-1]), reverse=True)[
        starts
    ]
