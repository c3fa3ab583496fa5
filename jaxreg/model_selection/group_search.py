"""One λ per group of features, by quasi-Newton steps on the criterion.

The variable of a group of variance s² is θ = log(1 + s²/λ). For uncorrelated features, the
negative log evidence is convex in θ, with a curvature at its minimum that does not depend on the
data. An irrelevant group, whose λ is infinite, reaches θ = 0 in a finite step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Scalar

from jaxreg.fitting.batch import Output
from jaxreg.fitting.batching import run_program
from jaxreg.fitting.config import FitConfig
from jaxreg.fitting.pipeline import prepare_problem
from jaxreg.model.data import RegressionData
from jaxreg.model.reduced import ReducedData
from jaxreg.model_selection.bounded_lbfgs import Objective, minimize_between_bounds
from jaxreg.model_selection.criteria import Observations, count_whole_rows
from jaxreg.model_selection.ridge_forms import CenteredRows
from jaxreg.model_selection.score_function import ScoreInputs, build_score_function
from jaxreg.model_selection.search import Search
from jaxreg.model_selection.selection_result import RidgeSelection, round_selection
from jaxreg.runtime.dtypes import FLOAT64, cast_floats
from jaxreg.runtime.host_transfer import stage
from jaxreg.statistics.device_rows import RowSource

# The limits of λ/s². Below the first, collinear features have no Cholesky factor in float64.
# Above the second, the derivative of the log volume cancels.
_MIN_RELATIVE_PENALTY, _MAX_RELATIVE_PENALTY = 1e-13, 1e9
_INITIAL_SIGNAL_RATIOS = 1e-2, 1.0, 1e2, 1e5, 1e8  # the prior variance of XW, over the noise's
_TOLERANCE = 1e-14  # per observation and target; near the rounding error of the objective


class GroupOptimum(NamedTuple):
    """With `per_target`, each field has a last axis of targets."""

    position: Float[Array, " groups"]
    variances: Float[Array, " groups"]
    penalty: Float[Array, " groups"]
    is_at_bound: Bool[Array, " groups"]
    score: Scalar
    effective_df: Scalar
    is_converged: Bool[Array, ""]


def search_groups(
    data: RegressionData, config: FitConfig, search: Search
) -> tuple[RidgeSelection, GroupOptimum]:
    """Return the selection without its fit, and the constants of its derivative."""
    if search.criterion in ("gcv", "evidence") and not search.uses_dual:
        whole_rows = count_whole_rows(data) if search.has_whole_rows else None
        optimum = run_program(_search_reduced_rows, data, (config, search, whole_rows)).result
    else:
        args = config, search.remove_fold_indices()
        data = search.attach_folds(data)
        optimum = run_program(_search_rows, data, args, needs_all_rows=True).result
    return build_group_selection(optimum, config, search), optimum


def build_group_selection(
    optimum: GroupOptimum, config: FitConfig, search: Search
) -> RidgeSelection:
    selection = RidgeSelection(
        fit=None,  # type: ignore[arg-type]
        penalty=optimum.penalty,
        penalties=optimum.penalty[None],
        scores=optimum.score[None],
        effective_df=optimum.effective_df[None],
        at_edge=optimum.is_at_bound,
        whole_rows=np.bool_(search.has_whole_rows),  # type: ignore[arg-type]
        factors=None,
        criterion=search.criterion,
        converged=optimum.is_converged,
    )
    return round_selection(selection, config.format.dtype)


def _search_reduced_rows(source: RowSource, args: tuple[Any, ...]) -> Output:
    config, search, whole_rows = args
    problem = prepare_problem(source, config.model, FLOAT64)
    optimum = _search_reduced_data(problem.reduced, config, search, whole_rows)
    return Output(optimum, problem.reduced.needs_next_level)


@stage
def _search_reduced_data(
    reduced: ReducedData, config: FitConfig, search: Search, whole_rows: Array | None
) -> GroupOptimum:
    model = cast_floats(config.model, float)
    rows = CenteredRows.from_reduced(reduced, model.intercept, len(reduced.residual) > 1)
    observations = Observations.from_totals(reduced.totals, whole_rows)
    inputs = ScoreInputs(rows, None, reduced.totals.weight, observations, model)
    return _find_optima(inputs, config, search)


def _search_rows(source: RowSource, args: tuple[FitConfig, Search]) -> Output:
    config, search = args
    data = source.get_all().cast_weights().remove_hidden_values()
    inputs = ScoreInputs.from_data(data, cast_floats(config.model, float), search)
    return Output(_find_optima(inputs, config, search))


def map_targets[T](
    function: Callable[..., T], inputs: ScoreInputs, search: Search, *arguments: Any
) -> T:
    """Return `function(inputs, *arguments)`, with `per_target` along a last axis of targets."""
    if not search.per_target:
        return function(inputs, *arguments)

    def apply_to_target(index: Array) -> T:
        own_arguments = jax.tree.map(lambda a: a[..., index], arguments)
        return function(inputs.select_target(index), *own_arguments)

    results = jax.lax.map(apply_to_target, jnp.arange(inputs.rows.Y.shape[1]))
    return jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), results)


def _find_optima(inputs: ScoreInputs, config: FitConfig, search: Search) -> GroupOptimum:
    def find_optimum(inputs: ScoreInputs) -> GroupOptimum:
        (_, p), m, count = inputs.rows.X.shape, inputs.rows.Y.shape[1], inputs.observations.count
        variances = compute_group_variances(inputs, search)
        min_penalty, max_penalty = compute_penalty_bounds(inputs, config, search)
        lower, upper = jnp.log1p(variances / max_penalty), jnp.log1p(variances / min_penalty)
        starts = jnp.log1p(count / p * jnp.array(_INITIAL_SIGNAL_RATIOS))[:, None]
        objective = build_objective(inputs, variances, search)
        iterate, is_converged = minimize_between_bounds(
            objective, starts, lower, upper, _TOLERANCE * count * m
        )
        position, (score, df) = iterate.position, iterate.auxiliary
        penalty = jnp.select(
            [~jnp.isfinite(score), position <= lower, position >= upper],
            [jnp.nan, max_penalty, min_penalty],
            variances / jnp.expm1(position),
        )
        is_at_bound = (position <= lower) | (position >= upper)
        return GroupOptimum(position, variances, penalty, is_at_bound, score, df, is_converged)

    return map_targets(find_optimum, inputs, search)


def _sum_by_group(values: Float[Array, " p"], search: Search) -> Float[Array, " groups"]:
    return jax.ops.segment_sum(values, search.group_indices, search.group_count)


def compute_group_variances(inputs: ScoreInputs, search: Search) -> Float[Array, " groups"]:
    """Return the mean of each group's nonzero eigenvalues at full rank, or 1 if it is constant."""
    variances = inputs.rows.feature_variances
    ranks = jnp.minimum(_sum_by_group(jnp.ones_like(variances), search), len(inputs.rows.X))
    totals = _sum_by_group(variances, search)
    return jnp.where(totals == 0, 1, totals / ranks)


def compute_penalty_bounds(
    inputs: ScoreInputs, config: FitConfig, search: Search
) -> tuple[Array, Array]:
    """Return the range of `search.penalties`, within what the arithmetic and the dtype allow."""
    info, variances = jnp.finfo(config.format.dtype), inputs.rows.feature_variances
    means = compute_group_variances(inputs, search)
    nonzero = jnp.where(variances == 0, means[search.group_indices], variances)
    smallest = jax.ops.segment_min(nonzero, search.group_indices, search.group_count)
    low, high = (
        jnp.clip(limit, float(info.tiny), float(info.max) / 2)
        for limit in (_MIN_RELATIVE_PENALTY * smallest, _MAX_RELATIVE_PENALTY * means)
    )
    if search.penalties is None:  # a constant group is irrelevant
        return jnp.where(_sum_by_group(variances, search) == 0, high, low), high
    penalties = search.penalties.astype(float)
    least, greatest = penalties.min(), penalties.max()
    greatest = jnp.where(least >= 0, greatest, jnp.nan)
    high = jnp.maximum(jnp.clip(high, least, greatest), low * (greatest == 0))
    return jnp.minimum(jnp.maximum(low, least), high), high


def build_objective(inputs: ScoreInputs, variances: Array, search: Search) -> Objective:
    """Return the criterion as a function of θ, on the scale of a negative log-likelihood."""
    evaluate_penalties = build_score_function(inputs, search)
    m, is_evidence = inputs.rows.Y.shape[1], search.criterion == "evidence"

    def compute_objective(position: Array) -> tuple[Scalar, tuple[Array, Any]]:
        penalty = variances / jnp.expm1(position)
        scores, feature_df = evaluate_penalties(penalty[search.group_indices])
        score = search.combine_targets(scores).reshape(())
        log_score = jnp.log(jnp.maximum(score, jnp.finfo(float).tiny))
        value = score if is_evidence else inputs.observations.count * m / 2 * log_score
        # The expected curvature in log λ for uncorrelated features, and its conversion to θ.
        terms = feature_df**2 * (0.5 if is_evidence else jnp.abs(1 - feature_df))
        curvature = m * _sum_by_group(terms, search) / jnp.expm1(-position) ** 2
        return value, (curvature, (score, feature_df.sum() + inputs.model.intercept))

    return compute_objective
