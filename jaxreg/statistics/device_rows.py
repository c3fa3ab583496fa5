"""Rows in device memory, read block by block."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array

from jaxreg.linalg.double_double import DoubleDouble, add_trees, is_double_double
from jaxreg.model.data import RegressionData
from jaxreg.runtime.chunking import get_block_rows
from jaxreg.runtime.pytree import index_tree, make_zeros, pytree, replace, static

HEAD_ROW_COUNT = 4
ROWS_PER_OVERLAP = 4  # bounds the share of rows that overlapping blocks read twice
_MAX_PLAIN_BLOCK_COUNT = 64  # a sum of more blocks is compensated
_MAX_COUNTED_TARGETS = 32  # more targets are no reason for shorter blocks


class RowSource(Protocol):
    """Rows that can be read in blocks, whose padding has weight 0.

    The functions that the methods take select compiled code, so they must be module-level.
    """

    @property
    def data(self) -> RegressionData:
        """The storage. Only its dtypes, `epsilons` and trailing shapes are meaningful."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """The number of rows, padding included, of features and of targets."""

    def get_all(self) -> RegressionData:
        """Return all rows, without a copy."""

    def get_head(self) -> RegressionData:
        """Return the first few rows."""

    def reduce[T](self, function: Callable[..., T], combine: Callable[[T, T], T], *args: Any) -> T:
        """Return `function(chunk, *args)` combined over chunks, which are `DeviceRows`."""

    def map[T](self, term: Callable[..., T], *args: Any) -> T:
        """Return `term(block, *args)`, which has one entry per row, for all rows."""

    def sum_by_label(
        self, term: Callable[..., Array], label_counts: tuple[int, ...], *args: Any
    ) -> list[Array]:
        """Return the sums of the rows of `term(block, *args)` per label, for each label column.

        They are in any order, and omit the rows whose label is negative.
        """

    def sum_with_overlap[T](self, term: Callable[..., T], overlap: int, *args: Any) -> T:
        """Return the sum of `term(block, is_included, *args)`, which includes each row once.

        The `overlap` rows that follow an included row are in its block, as far as they exist.
        """


def sum_blocks[T](source: RowSource, term: Callable[..., T], *args: Any) -> T:
    """Return the sum of `term(block, *args)` over all blocks of `source`."""
    return source.reduce(DeviceRows.sum_blocks, add_trees, Partial(term), *args)


@pytree
class DeviceRows:
    """A `RowSource` on one device, or one shard of one."""

    data: RegressionData
    row_count: Array | None = None
    """The number of leading rows that are not padding. None means all."""
    levels: tuple[int, ...] | None = static(default=None)
    """The levels of precision to compile. None means all that may be needed."""
    is_transposed: bool = static(default=False)
    """Whether `data` stores Xᵀ."""

    @property
    def shape(self) -> tuple[int, int, int]:
        n, m = self.data.Y.shape
        return n, self.data.X.shape[0 if self.is_transposed else 1], m

    def get_block(self, start: Any, size: int, first_row: Any = None) -> RegressionData:
        """Return `size` rows from `start` on. Any before `first_row` are given weight 0."""

        def take(array: Array, axis: int = 0) -> Array:
            if size == self.shape[0]:
                return array
            return jax.lax.dynamic_slice_in_dim(
                array, start, size, axis, allow_negative_indices=False
            )

        X = take(self.data.X, 1).T if self.is_transposed else take(self.data.X)
        block = replace(jax.tree.map(take, replace(self.data, X=None)), X=X)
        if self.row_count is None and first_row is None:
            return block
        indices = start + jnp.arange(size, dtype=jnp.int32)
        is_included = True if first_row is None else indices >= first_row
        is_included &= True if self.row_count is None else indices < self.row_count
        weights = jnp.ones(size) if block.weights is None else block.weights
        return replace(block, weights=jax.lax.select(is_included, weights, jnp.zeros_like(weights)))

    def get_all(self) -> RegressionData:
        return self.get_block(0, self.shape[0])

    def get_head(self) -> RegressionData:
        head = self.get_block(0, min(HEAD_ROW_COUNT, self.shape[0]))
        return head if self.data.axis_names is None else index_tree(self._gather_shards(head), 0)

    def reduce[T](self, function: Callable[..., T], combine: Callable[[T, T], T], *args: Any) -> T:
        result = function(self, *args)
        if self.data.axis_names is None:
            return result
        shards = self._gather_shards(result)
        first, others = index_tree(shards, 0), index_tree(shards, slice(1, None))
        return jax.lax.scan(lambda a, b: (combine(a, b), None), first, others)[0]

    def map[T](self, term: Callable[..., T], *args: Any) -> T:
        return term(self.get_all(), *args)

    def sum_by_label(
        self, term: Callable[..., Array], label_counts: tuple[int, ...], *args: Any
    ) -> list[Array]:
        values, n, sums = self.map(term, *args), self.shape[0], []
        for labels, count in zip(jnp.asarray(self.data.labels).T, label_counts, strict=True):
            if count > 2 * n:  # a group contains few of a table's labels
                codes = jnp.unique(labels, return_inverse=True, size=n)[1]
                labels, count = jnp.where(labels < 0, -1, codes), n
            sums.append(jax.ops.segment_sum(values, labels, count))
        return sums

    def sum_with_overlap[T](
        self, term: Callable[..., T], overlap: int, *args: Any, stop: int | None = None
    ) -> T:
        """The rows from `stop` on are included in no block."""
        n, step = self.shape[0], max(self._get_block_size(), ROWS_PER_OVERLAP * overlap)
        stop, size = n if stop is None else stop, min(step + overlap, n)

        @jax.jit
        def compute_term(first: Array) -> T:
            start = jnp.minimum(first, n - size)
            indices = start + jnp.arange(size, dtype=jnp.int32)
            is_included = (indices >= first) & (indices < jnp.minimum(first + step, stop))
            return term(self.get_block(start, size), is_included, *args)

        firsts = jnp.arange(0, stop, step, jnp.int32)
        total = make_zeros(jax.eval_shape(compute_term, jnp.int32(0)))
        return jax.lax.scan(lambda a, i: (add_trees(a, compute_term(i)), None), total, firsts)[0]

    def reduce_blocks[T](
        self, term: Callable[..., T], combine: Callable[[T, T], T], *args: Any, block_rows: int = 0
    ) -> T:
        """Return `term(block, *args)` combined over the blocks. `combine` must ignore zeros."""
        n, size = self.shape[0], self._get_block_size(block_rows)
        if size == n:
            return term(self.get_all(), *args)

        @jax.jit
        def compute_term(index: Array) -> T:
            start = jnp.minimum(index * size, n - size)  # the last block overlaps the one before
            return term(self.get_block(start, size, index * size if n % size else None), *args)

        block_count = -(-(jnp.int32(n) if self.row_count is None else self.row_count) // size)
        return jax.lax.fori_loop(
            jnp.int32(0),
            block_count,
            lambda index, total: combine(total, compute_term(index)),
            make_zeros(jax.eval_shape(compute_term, jnp.int32(0))),
        )

    def sum_blocks[T](self, term: Callable[..., T], *args: Any) -> T:
        if self.shape[0] <= _MAX_PLAIN_BLOCK_COUNT * self._get_block_size():
            return self.reduce_blocks(term, add_trees, *args)

        def compute_extended_term(block: RegressionData, *args: Any) -> Any:
            return jax.tree.map(
                lambda x: (x,) if is_double_double(x) else DoubleDouble.convert(x),
                term(block, *args),
                is_leaf=is_double_double,
            )

        total = self.reduce_blocks(compute_extended_term, add_trees, *args)
        types = jax.eval_shape(lambda: term(self.get_head(), *args))
        return jax.tree.map(
            lambda like, x: x[0] if is_double_double(like) else x.high,
            types,
            total,
            is_leaf=is_double_double,
        )

    def _get_block_size(self, block_rows: int = 0) -> int:
        """Return `block_rows` at most, or else a size near the default that divides n evenly."""
        n, p, m = self.shape
        if block_rows:
            return -(-n // -(-n // block_rows))
        size = get_block_rows(p + min(m, _MAX_COUNTED_TARGETS))
        return n if n < 2 * size else -(-n // (n // size))

    def _gather_shards[T](self, tree: T) -> T:
        return jax.tree.map(
            functools.partial(jax.lax.all_gather, axis_name=self.data.axis_names), tree
        )
