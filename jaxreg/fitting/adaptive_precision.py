"""Which level of precision a fit gets, alone or in a batch.

Level 1 is float64. Level 2 is double-double, for the fits that fail level 1's error estimate.
Level 3 is level 2 followed by refinement, for the fits that fail level 2's.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxreg.fitting.extended_factor import factor_moments, unscale_solution
from jaxreg.fitting.float64_factor import LossLimits, factor_gram, get_loss_limits
from jaxreg.fitting.refinement import can_refine, refine_solution
from jaxreg.model.model import Model
from jaxreg.model.reduced import ReducedData
from jaxreg.runtime.chunking import get_chunk_size, map_chunks
from jaxreg.runtime.control_flow import run_if
from jaxreg.runtime.deferred_call import call_deferred
from jaxreg.runtime.host_transfer import stage
from jaxreg.runtime.index_loops import update_selected
from jaxreg.runtime.pytree import replace, slice_tree
from jaxreg.runtime.small_call import SmallCall
from jaxreg.statistics.device_rows import DeviceRows, RowSource
from jaxreg.statistics.gram import BatchLayout, accumulate_gram
from jaxreg.statistics.host_rows import SHORT_ROW_COUNT
from jaxreg.statistics.moments import Moments, accumulate_moments
from jaxreg.statistics.sufficient_stats import SufficientStats

_MAX_SHORT_COLUMNS = 16
_FALLBACK_COST = 8  # level 2 keeps this many times as much in memory per row
_MAX_FALLBACK_SIZE = 4096
_MAX_CACHED_ROWS = 2048
# Statistics cannot be recomputed from the rows, so level 1 must be about as accurate as QR.
_STATS_LIMITS = {"float64": LossLimits(16.0, 256.0), "float32": LossLimits(2.0**16, 2.0**20)}


def is_short(row_count: int, column_count: int) -> bool:
    """Return whether a problem is so small that level 2 costs little more than level 1."""
    return row_count <= SHORT_ROW_COUNT and column_count <= _MAX_SHORT_COLUMNS


def reduce_rows(source: RowSource | SufficientStats, model: Model, dtype: Any) -> ReducedData:
    """Return the reduced data, accurate enough for results in `dtype`."""
    if not isinstance(source, DeviceRows | SufficientStats):
        reduced = _reduce_at_level(source, model, dtype, 1)
        return _reduce_at_level(source, model, dtype, 3) if reduced.needs_next_level else reduced
    _, p, m = source.shape
    types, output_structure = jax.tree.flatten(
        ReducedData.get_types(p, m, model.noise.couples_targets(m))
    )
    operands, structure = jax.tree.flatten((source, model))
    kernel = _BatchKernel(structure, dtype, ((),) * len(operands))
    return jax.tree.unflatten(output_structure, call_deferred(kernel, operands, types))


def _reduce_at_level(
    source: RowSource | SufficientStats,
    model: Model,
    dtype: Any,
    level: int,
    layout: BatchLayout = "single",
) -> ReducedData:
    limits = get_loss_limits(dtype)
    if isinstance(source, SufficientStats):
        if level > 1:
            return reduce_moments(source.unpack(), model)
        moments = source.unpack()
        gram, request = jax.lax.optimization_barrier(moments.to_gram(model.intercept))
        epsilons: Any = tuple(moments.epsilons)
        return factor_gram(gram, request, model, epsilons, limits)
    is_full = model.noise.couples_targets(source.shape[2])
    if level == 1:
        gram, request = accumulate_gram(source, model.intercept, is_full, layout)
        return factor_gram(gram, request, model, source.data.epsilons, limits)
    scaled = factor_moments(accumulate_moments(source, is_full), model)
    if dtype != jnp.float64 or not can_refine(*source.shape):
        return unscale_solution(scaled, model, False)
    if level == 2:
        return unscale_solution(scaled, model, scaled.is_inaccurate)
    return unscale_solution(refine_solution(source, scaled, model), model, False)


def reduce_moments(moments: Moments, model: Model) -> ReducedData:
    return unscale_solution(factor_moments(moments, model), model, False)


def compute_moments(source: RowSource, model: Model, dtype: Any) -> tuple[Moments, Any]:
    """Return the moments of `source` for later use, and whether they need the next level."""
    is_full = model.noise.couples_targets(source.shape[2])
    levels = _choose_levels(source, 1)
    if levels[0] > 1:
        return accumulate_moments(source, is_full), False
    gram, request = accumulate_gram(source, True, is_full)
    epsilons = source.data.epsilons
    limits = _STATS_LIMITS[dtype.name]
    is_rejected = factor_gram(gram, request, model, epsilons, limits).needs_next_level
    moments = _scale_gram(gram, request, epsilons)
    if len(levels) == 1:
        return moments, is_rejected
    return run_if(is_rejected, lambda _: accumulate_moments(source, is_full), moments), False


_scale_gram = stage(Moments.from_gram)


def _choose_levels(source: RowSource | SufficientStats, batch_size: int) -> tuple[int, ...]:
    if isinstance(source, SufficientStats):
        return 1, 2
    if levels := getattr(source, "levels", None):
        return levels
    n, p, m = source.shape
    return (3,) if is_short(batch_size * n, p + m) else (1, 3)


@dataclasses.dataclass(frozen=True)
class _BatchKernel:
    """`reduce_rows` for any number of batch axes. A single fit is a batch with none.

    A plain `vmap` would pass the whole batch through each operation in turn, and give every fit
    the levels that any one needs. Here fits go through level 1 in chunks that stay in cache, and
    only those that fail it are gathered. An operand that fits share is never copied.
    """

    structure: Any
    dtype: Any
    batch_axes: tuple[tuple[bool, ...], ...]
    """Per operand, which of the batch axes it has, outermost first."""

    def vectorize(self, is_batched: tuple[bool, ...]) -> _BatchKernel:
        pairs = zip(is_batched, self.batch_axes, strict=True)
        return replace(self, batch_axes=tuple((new, *old) for new, old in pairs))

    def __call__(self, *operands: Array) -> list[Array]:
        pairs = list(zip(operands, self.batch_axes, strict=True))
        shape = tuple(
            next(x.shape[sum(axes[:i])] for x, axes in pairs if axes[i])
            for i in range(len(self.batch_axes[0]))
        )
        if not shape:
            return jax.tree.leaves(self._reduce_single(operands))
        member_types = (jax.ShapeDtypeStruct(x.shape[sum(axes) :], x.dtype) for x, axes in pairs)
        source, size = self.structure.unflatten(member_types)[0], math.prod(shape)
        in_axes = self.structure.unflatten(0 if any(axes) else None for axes in self.batch_axes)
        layout = _get_layout(in_axes[0])
        first_level, *next_levels = _choose_levels(source, size)

        def reduce_fits(level: int, indices: Array, start: Array | None = None) -> ReducedData:
            inputs = (_select_fits(x, axes, shape, indices, start) for x, axes in pairs)

            def reduce_fit(source: DeviceRows, model: Model) -> ReducedData:
                return _reduce_at_level(source, model, self.dtype, level, layout)

            return jax.vmap(reduce_fit, in_axes)(*self.structure.unflatten(inputs))

        def reduce_chunk(start: Array, length: int) -> ReducedData:
            return reduce_fits(first_level, start + jnp.arange(length, dtype=jnp.int32), start)

        reduced = map_chunks(reduce_chunk, size, _get_fits_per_chunk(source, layout, first_level))
        for level in next_levels if size else ():
            reduced = update_selected(
                lambda indices, level=level: (indices, reduce_fits(level, indices)),  # type: ignore[misc]
                reduced,
                reduced.needs_next_level,
                _get_fits_per_chunk(source, layout, level),
            )
        return [leaf.reshape(*shape, *leaf.shape[1:]) for leaf in jax.tree.leaves(reduced)]

    def _reduce_single(self, operands: tuple[Array, ...]) -> ReducedData:
        def reduce(level: int, *operands: Array) -> ReducedData:
            source, model = self.structure.unflatten(operands)
            return _reduce_at_level(source, model, self.dtype, level)

        levels = _choose_levels(self.structure.unflatten(operands)[0], 1)
        # The SVD of level 2 keeps XLA from compiling a whole fit as one call.
        reduce_first: Any = functools.partial(reduce, levels[0])
        reduced = (SmallCall(reduce_first) if levels == (1, 2) else reduce_first)(*operands)
        if len(levels) == 1:
            return reduced
        return run_if(reduced.needs_next_level, lambda _: reduce(levels[1], *operands), reduced)


def _select_fits(
    operand: Array, axes: tuple[bool, ...], shape: tuple[int, ...], indices: Array, start: Any
) -> Array:
    """Return the part of `operand` for the flat `indices`, which run from `start` if it is set."""
    if not any(axes):
        return operand
    if all(axes) and start is not None:
        flat = operand.reshape(math.prod(shape), *operand.shape[len(axes) :])
        return slice_tree(flat, start, len(indices))
    coordinates = jnp.unravel_index(indices, shape) if len(shape) > 1 else (indices,)
    return operand[tuple(itertools.compress(coordinates, axes))]


def _get_fits_per_chunk(source: DeviceRows, layout: BatchLayout, level: int) -> int:
    n, p, m = source.shape
    rows, k = min(n, _MAX_CACHED_ROWS), 1 + p + m
    if level > 1:
        return min(get_chunk_size(_FALLBACK_COST * (rows + p + m) * k), _MAX_FALLBACK_SIZE)
    row_size = {"separate": k, "shared_rows": 1 / 8}.get(layout, m / 8)
    return get_chunk_size(int(rows * row_size) + p * (p + m))


def _get_layout(source_axes: DeviceRows | SufficientStats) -> BatchLayout:
    if isinstance(source_axes, SufficientStats):
        return "separate"
    data = source_axes.data
    if data.X is not None or source_axes.row_count is not None:
        return "separate"
    if data.weights is None and data.precision is None:
        return "shared_features"
    return "shared_rows" if data.Y is None else "shared_design"
