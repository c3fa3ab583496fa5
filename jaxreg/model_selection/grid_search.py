"""The best λ of a grid, from one decomposition."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxreg.fitting.batch import Output
from jaxreg.fitting.batching import run_program
from jaxreg.fitting.config import FitConfig
from jaxreg.fitting.dual import compress_features
from jaxreg.fitting.pipeline import prepare_problem
from jaxreg.model.data import RegressionData
from jaxreg.model.reduced import ReducedData
from jaxreg.model_selection import criteria
from jaxreg.model_selection.criteria import Observations, Scores
from jaxreg.model_selection.cross_validation import score_folds
from jaxreg.model_selection.ridge_path import RidgePath
from jaxreg.model_selection.search import Search
from jaxreg.model_selection.selection_result import RidgeSelection, round_selection
from jaxreg.runtime.dtypes import FLOAT64
from jaxreg.runtime.host_transfer import stage
from jaxreg.runtime.pytree import replace
from jaxreg.statistics.device_rows import RowSource, sum_blocks


class GridOptimum(NamedTuple):
    best_index: Array
    penalties: Float[Array, " k"]
    extreme_axes: Float[Array, "p 2"]
    """The principal axes of the smallest and the largest nonzero singular value."""


def search_grid(
    data: RegressionData, config: FitConfig, search: Search
) -> tuple[RidgeSelection, GridOptimum]:
    """Return the selection without its fit, and the constants of its derivative."""
    narrow_data, compression = data, None
    if config.uses_dual:
        narrow_data, _, compression = compress_features(data, config.model)
    whole_rows = criteria.count_whole_rows(data) if search.has_whole_rows else None
    fold_stats = None if search.folds is None else search.folds.summarize(narrow_data, config)
    args = config, search.remove_fold_indices(), whole_rows, fold_stats
    selection, best_index, axis_indices = run_program(_score_penalties, narrow_data, args).result
    axes, *other_factors = selection.factors
    if compression is not None:
        axes = compression.expand(data, axes)[0]
        selection = replace(selection, factors=(axes, *other_factors))
    extreme_axes: Any = axes[:, axis_indices] if axes.size else np.zeros((0, 2))
    optimum = GridOptimum(best_index, selection.penalties, extreme_axes)
    return round_selection(selection, config.format.dtype), optimum


def _score_penalties(source: RowSource, args: tuple[Any, ...]) -> Output:
    config, search, whole_rows, fold_stats = args
    # Leverages near 1 need the digits of float64, whatever the dtype of the results.
    problem = prepare_problem(source, config.model, FLOAT64)
    path, observations = _build_path(problem.reduced, config, search, whole_rows)
    if search.criterion == "loo":
        scores = sum_blocks(
            source, criteria.score_block_leave_one_out, path, problem.model, observations
        )
    elif search.criterion == "kfold":
        scores = score_folds(fold_stats, path, problem.model)
    else:
        score = criteria.score_gcv if search.criterion == "gcv" else criteria.score_evidence
        scores = score(path, problem.model, observations)
    result = _choose_penalty(path, scores, observations, config, search)
    return Output(result, problem.reduced.needs_next_level)


@stage
def _build_path(
    reduced: ReducedData, config: FitConfig, search: Search, whole_rows: Array | None
) -> tuple[RidgePath, Observations]:
    observations, dtype = Observations.from_totals(reduced.totals, whole_rows), config.format.dtype
    path = RidgePath.from_reduced(reduced, search.penalties, observations.count, dtype)
    return path, observations


@stage
def _choose_penalty(
    path: RidgePath, scores: Scores, observations: Observations, config: FitConfig, search: Search
) -> tuple[RidgeSelection, Array, Array]:
    """Return the selection in float64, its index in the grid, and those of the extreme axes."""
    grid, curve = path.penalties, search.combine_targets(scores)
    is_defined = jnp.isfinite(curve)
    best_index = jnp.argmin(jnp.where(is_defined, curve, jnp.inf), axis=0)
    penalty = jnp.where(is_defined.any(0), grid[best_index], jnp.nan)
    at_edge = (penalty == grid.max()) | ((penalty == grid.min()) & (penalty > 0))
    selection = RidgeSelection(
        fit=None,  # type: ignore[arg-type]
        penalty=penalty,
        penalties=grid,
        scores=curve,
        effective_df=path.filter_factors.sum(1) + config.model.intercept,
        at_edge=at_edge & (grid.min() < grid.max()),
        whole_rows=observations.are_whole_rows,
        factors=(path.reduced.basis, path.filter_factors, path.reduced.projected),
        criterion=search.criterion,
    )
    return selection, best_index, jnp.stack([jnp.maximum(path.reduced.rank - 1, 0), 0])
