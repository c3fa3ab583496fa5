"""The fit of every window, at the level of precision that it needs.

Levels 1 and 2 are sums over spans. Level 3 gathers the rows of a window and is a plain fit.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxreg.fitting.adaptive_precision import reduce_rows
from jaxreg.fitting.batch import Output
from jaxreg.fitting.config import FitConfig
from jaxreg.fitting.extended_factor import factor_moments, unscale_solution
from jaxreg.fitting.fit_result import Fit
from jaxreg.fitting.float64_factor import factor_gram, get_loss_limits
from jaxreg.fitting.implicit_diff import Linearization, approximate_fit
from jaxreg.fitting.pipeline import round_fit
from jaxreg.fitting.programs import solve_reduced
from jaxreg.model.data import RegressionData
from jaxreg.model.reduced import ReducedData
from jaxreg.runtime.chunking import get_chunk_size, map_chunks, round_up_to_power_of_two
from jaxreg.runtime.control_flow import is_tracing, run_if
from jaxreg.runtime.dtypes import FLOAT64, cast_floats
from jaxreg.runtime.host_transfer import stage, stage_on_one_core
from jaxreg.runtime.index_loops import map_indices, update_selected
from jaxreg.runtime.pytree import index_tree, pytree, replace, slice_tree, static
from jaxreg.statistics.device_rows import DeviceRows
from jaxreg.statistics.host_rows import get_staging_dtypes
from jaxreg.statistics.moments import Moments
from jaxreg.statistics.spans import Span, SpanRules
from jaxreg.statistics.windows import Blocks, sum_row_windows, sum_windows, take_rows
from jaxreg.status import Status, make_flag

MAX_REFINED_ROWS = 4096
"""Refining longer windows would make an expanding fit quadratic in the number of rows."""
_MAX_SHORT_ROWS = 32  # a window this short skips level 2, which computes its whole block
_MAX_BLOCK_SIZE = 256
_MAX_BLOCK_ENTRIES = 2**18
_CHUNKS_PER_CALL = 4
_CACHE_COST = 16  # a fit keeps about this many arrays of the size of its Gram matrix
_FALLBACK_COST = 8  # levels 2 and 3 keep this many times as much in memory
_MAX_UNREFINED_CONTRACTION = 2.0**-40  # as accurate as level 1


@pytree
class WindowConfig:
    fit: FitConfig
    rules: SpanRules
    min_rows: Any
    is_traced: bool = static(default=False)
    """Whether a derivative may need the constants."""


class WindowFitter:
    """Rows whose groups are consecutive, with `labels` that mark the first row of each."""

    def __init__(self, data: RegressionData, config: WindowConfig, window: int | None) -> None:
        (self.n, p), m = data.X.shape, data.Y.shape[1]
        self.data, self.config = data, config
        self.entry_count = (1 + p + m * config.rules.is_full) * (1 + p + m)
        self.max_length = window or round_up_to_power_of_two(self.n)
        limit = min(_MAX_BLOCK_SIZE, max(_MAX_BLOCK_ENTRIES // self.entry_count, 8))
        self.blocks = Blocks(min(self.max_length, limit), window)
        self.block_count = -(-self.n // self.blocks.size)
        self.chunk_size = _CHUNKS_PER_CALL * get_chunk_size(self.blocks.size * self.entry_count)
        self.is_parallel = m == 1  # batched LAPACK calls can deadlock from several threads

    def fit_all(self) -> Output:
        """`needs_next_level` is the length of each window whose result is not accurate, else 0."""
        middles = self._sum_middles(self.config.rules)
        output = self._map_blocks(
            lambda blocks: _fit_blocks(*self._take_blocks(blocks, middles), self.config)
        )
        if self.max_length > _MAX_SHORT_ROWS:
            output = run_if(output.needs_next_level.max() > _MAX_SHORT_ROWS, self._extend, output)
        return self._refine(output)

    def approximate_all(self, fit: Fit, state: Linearization) -> Fit:
        """Return the fits as a differentiable function of the rows."""
        rules, config, data = self.config.rules, self.config.fit, self.data
        blocks = jnp.arange(self.block_count)
        parts = self._take_blocks(blocks, self._sum_middles(rules))

        def approximate_window(span: Span, fit: Fit, state: Linearization) -> Fit:
            gram, request = span.sums.split(data.X.shape[1])
            moments = Moments.from_gram(gram, request, data.epsilons)
            return approximate_fit(moments, config, fit, state)

        spans = _join_blocks(jax.vmap(partial(sum_row_windows, rules))(*parts), self.n)
        return jax.vmap(approximate_window)(spans, fit, state)

    def _map_blocks(self, function: Any) -> Any:
        results = map_indices(function, self.block_count, self.chunk_size, self.is_parallel)
        return _join_blocks(results, self.n)

    def _take_rows(self, indices: Any) -> RegressionData:
        rows = take_rows(self.data, indices)
        dtypes = get_staging_dtypes(rows).items()
        return replace(rows, **{key: vars(rows)[key].astype(t, copy=False) for key, t in dtypes})

    def _take_blocks(self, blocks: Any, middles: Span | None) -> tuple[Any, Any, Any]:
        tail_indices = self.blocks.get_tail_indices(blocks)
        return (
            self._take_rows(self.blocks.get_head_indices(blocks)),
            None if tail_indices is None else self._take_rows(tail_indices),
            index_tree(middles, (blocks - 1).clip(0)),
        )

    def _sum_middles(self, rules: SpanRules) -> Span | None:
        """Return, for each block, the span of whole blocks that ends with it."""
        if (window := self.blocks.middle_count) == 0 or self.block_count == 1:
            return None
        totals = map_indices(
            lambda blocks: _sum_blocks(rules, self._take_blocks(blocks, None)[0]),
            self.block_count,
            self.chunk_size,
            is_parallel=True,
        )
        padded_count = round_up_to_power_of_two(self.block_count)  # few counts then compile
        outer = Blocks(window or padded_count, window)
        indices = np.arange(-(-padded_count // outer.size))
        head, tail = (
            None if i is None else index_tree(totals, i.clip(0, self.block_count - 1))
            for i in (outer.get_head_indices(indices), outer.get_tail_indices(indices))
        )
        return _join_blocks(_sum_windows(rules, head, tail), self.block_count)

    def _extend(self, output: Output) -> Output:
        """Fit again at level 2 each long window that needs it."""
        config = replace(self.config, rules=replace(self.config.rules, level=2))
        middles, size = self._sum_middles(config.rules), self.blocks.size
        is_rejected = output.needs_next_level > _MAX_SHORT_ROWS
        module = is_rejected.__array_namespace__()
        is_rejected = module.pad(is_rejected, (0, -self.n % size)).reshape(-1, size)

        def fit_blocks(blocks: Any) -> tuple[Any, Output]:
            rows = module.where(is_rejected[blocks], self.blocks.get_head_indices(blocks), self.n)
            return rows, _fit_blocks(*self._take_blocks(blocks, middles), config)

        chunk_size = max(self.chunk_size // _FALLBACK_COST, 1)
        return update_selected(fit_blocks, output, is_rejected.any(1), chunk_size, self.is_parallel)

    def _refine(self, output: Output) -> Output:
        lengths = output.needs_next_level
        is_refined = self.config.fit.format.dtype == FLOAT64
        capacity = min(self.max_length, MAX_REFINED_ROWS if is_refined else _MAX_SHORT_ROWS)
        is_rejected = (lengths > 0) & (lengths <= capacity)
        if not is_tracing() and lengths[is_rejected].max(initial=0) <= _MAX_SHORT_ROWS:
            capacity = _MAX_SHORT_ROWS

        def fit_rows(ends: Any) -> tuple[Any, Output]:
            rows = self._take_rows(ends[:, None] - np.arange(capacity, dtype=np.int32))
            return ends, _fit_gathered_rows(rows, lengths[ends], self.config)

        column_count = self.data.X.shape[1] + self.data.Y.shape[1]
        size = get_chunk_size(_FALLBACK_COST * (capacity * column_count + self.entry_count))
        return update_selected(fit_rows, output, is_rejected, size, self.is_parallel)


def _join_blocks[T](tree: T, count: int) -> T:
    def join(leaf: Any) -> Any:
        return leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:])[:count]

    return jax.tree.map(join, tree)


@stage
def _sum_windows(rules: SpanRules, head: Any, tail: Any) -> Span:
    return jax.vmap(partial(sum_windows, rules))(head, tail)


@stage_on_one_core
def _sum_blocks(rules: SpanRules, rows: RegressionData) -> Span:
    return jax.vmap(rules.sum_block)(rows)


@stage_on_one_core
def _fit_blocks(
    head: RegressionData, tail: RegressionData | None, middle: Span | None, config: WindowConfig
) -> Output:
    model, (block_count, size) = cast_floats(config.fit.model, float), head.Y.shape[:2]

    def fit_window(span: Span) -> Output:
        if config.rules.level == 1:
            gram, request = span.sums.split(head.X.shape[-1])
            limits = get_loss_limits(config.fit.format.dtype)
            reduced = factor_gram(gram, request, model, head.epsilons, limits)
            is_inaccurate = reduced.needs_next_level
        else:
            scaled = factor_moments(span.sums, model)
            reduced = unscale_solution(scaled, model, False)
            has_full_rank = scaled.rank == head.X.shape[-1]
            is_sensitive = has_full_rank | (scaled.contraction > _MAX_UNREFINED_CONTRACTION)
            is_inaccurate = scaled.is_inaccurate & is_sensitive
        length, active_count, invalid_count = span.row_counts
        status = make_flag(Status.NO_DATA, active_count < config.min_rows)
        status |= make_flag(Status.INVALID_DATA, invalid_count > 0)
        reduced = replace(reduced, status=jnp.where(status == 0, reduced.status, status))
        length = jnp.minimum(length, MAX_REFINED_ROWS + 1) * (is_inaccurate & (status == 0))
        return _solve_window(reduced, length, head, config)

    def fit_chunk(start: Array, count: int) -> Output:
        parts = slice_tree((head, tail, middle), start, count)
        spans = jax.vmap(partial(sum_row_windows, config.rules))(*parts)
        output = jax.vmap(fit_window)(_join_blocks(spans, count * size))
        return jax.tree.map(lambda leaf: leaf.reshape(count, size, *leaf.shape[1:]), output)

    entry_count = size * (1 + head.X.shape[-1] + head.Y.shape[-1]) ** 2
    return map_chunks(fit_chunk, block_count, get_chunk_size(_CACHE_COST * entry_count))


@stage_on_one_core
def _fit_gathered_rows(rows: RegressionData, lengths: Array, config: WindowConfig) -> Output:
    """Each window has its newest row first."""

    def fit_window(rows: RegressionData, length: Array) -> Output:
        if config.rules.half_life is not None:
            decays = config.rules.compute_decay(jnp.arange(len(rows.Y)))
            rows = replace(rows, weights=rows.cast_weights().counts * decays)
        source = DeviceRows(rows, length.astype(jnp.int32), levels=(3,))
        model = cast_floats(config.fit.model, float)
        return _solve_window(reduce_rows(source, model, config.fit.format.dtype), 0, rows, config)

    return jax.vmap(fit_window)(rows, lengths)


def _solve_window(
    reduced: ReducedData, rejected_length: Any, rows: RegressionData, config: WindowConfig
) -> Output:
    if config.rules.half_life is not None:  # decayed weights are not counts
        reduced = replace(reduced, totals=replace(reduced.totals, fractional=jnp.ones(())))
    output = solve_reduced((reduced, cast_floats(config.fit.model, float), None), config.fit)
    return Output(
        round_fit(output.result, config.fit.format.dtype, rows.precision is not None),
        jnp.asarray(rejected_length, jnp.int16),
        constants=output.constants if config.is_traced else None,
    )
