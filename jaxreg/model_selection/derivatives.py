"""A selection as a differentiable function of its inputs, valid near those that it was made from.

Neither the singular value decomposition nor the steps of a search are differentiated.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.fitting.config import FitConfig
from jaxreg.linalg.matmul import matmul
from jaxreg.linalg.scaling import divide_or_zero
from jaxreg.model.data import RegressionData
from jaxreg.model_selection.grid_search import GridOptimum
from jaxreg.model_selection.group_search import (
    GroupOptimum,
    build_group_selection,
    build_objective,
    compute_penalty_bounds,
    map_targets,
)
from jaxreg.model_selection.score_function import ScoreInputs, build_score_function
from jaxreg.model_selection.search import Search
from jaxreg.model_selection.selection_result import RidgeSelection
from jaxreg.runtime.dtypes import FLOAT64_EPS
from jaxreg.runtime.pytree import replace

_MIN_RELATIVE_PENALTY = 64 * FLOAT64_EPS  # gives collinear features a Cholesky factor at λ = 0
_CG_TOLERANCE = 1e-10


def approximate_grid_selection(
    selection: RidgeSelection,
    optimum: GridOptimum,
    data: RegressionData,
    config: FitConfig,
    search: Search,
) -> RidgeSelection:
    inputs, search = _mask_inputs(selection, data, config, search)
    grid = _move_default_grid(optimum, inputs) if search.penalties is None else search.penalties
    evaluate_penalties = build_score_function(inputs, search)
    variances = jax.lax.stop_gradient(inputs.rows.feature_variances)
    jitter = _MIN_RELATIVE_PENALTY * jnp.where(variances == 0, variances.max(initial=0), variances)

    @jax.checkpoint
    def score_penalty(penalty: Array) -> tuple[Array, Array]:
        floor = jnp.where(jitter == 0, 1, jitter)
        scores, feature_df = evaluate_penalties(
            penalty + jax.lax.stop_gradient(jnp.maximum(floor - penalty, 0))
        )
        return search.combine_targets(scores), feature_df.sum() + config.model.intercept

    # A λ without a finite score is replaced, so that the gradient of the others stays finite.
    is_defined = jnp.isfinite(selection.scores.reshape(len(grid), -1)).all(1)
    scores, df = jax.lax.map(score_penalty, jnp.where(is_defined, grid, optimum.penalties.max()))
    return replace(
        selection,
        penalty=grid[optimum.best_index],
        penalties=grid,
        scores=jnp.where(is_defined, scores.T, selection.scores.T).T,
        effective_df=jnp.where(is_defined, df, selection.effective_df),
    )


def _move_default_grid(optimum: GridOptimum, inputs: ScoreInputs) -> Float[Array, " k"]:
    """Return the grid, whose ends follow the extreme singular values to first order."""
    rows = inputs.rows
    quotients = matmul(rows.weights, matmul(rows.X, optimum.extreme_axes) ** 2)
    low, high = jnp.log(quotients + (quotients == 0))
    low -= jnp.log(jnp.maximum(inputs.observations.count, 1))
    logs = jnp.linspace(low, high, len(optimum.penalties))
    return optimum.penalties * jnp.exp(logs - jax.lax.stop_gradient(logs))


def approximate_group_selection(
    selection: RidgeSelection,
    optima: GroupOptimum,
    data: RegressionData,
    config: FitConfig,
    search: Search,
) -> RidgeSelection:
    """Apply the implicit function theorem to the groups that are not at a bound."""
    all_inputs, search = _mask_inputs(selection, data, config, search)

    def move_optimum(inputs: ScoreInputs, optimum: GroupOptimum) -> GroupOptimum:
        objective = build_objective(inputs, optimum.variances, search)
        curvature = jax.lax.stop_gradient(objective(optimum.position)[1][0])
        is_free = ~optimum.is_at_bound & (curvature > 0)
        low, high = compute_penalty_bounds(inputs, config, search)
        bound = jnp.where(optimum.penalty < jnp.sqrt(low * high), low, high)
        fixed = jnp.where(
            optimum.is_at_bound, jnp.log1p(optimum.variances / bound), optimum.position
        )
        unit = jnp.where(is_free, divide_or_zero(1, jnp.sqrt(curvature)), 0)

        def compute_conditions(offset: Array) -> Array:
            slope = jax.grad(lambda x: objective(fixed + unit * x)[0])(offset)
            return jnp.where(is_free, slope, offset)

        offset = jax.lax.custom_root(
            compute_conditions, jnp.zeros_like(fixed), lambda _, x: x, _solve_symmetric
        )
        position = fixed + unit * offset
        score, df = objective(position)[1][1]
        penalty = optimum.variances / jnp.expm1(position)
        return optimum._replace(penalty=penalty, score=score, effective_df=df)

    return build_group_selection(
        map_targets(move_optimum, all_inputs, search, optima), config, search
    )


def _solve_symmetric(operator: Any, vector: Array) -> Array:
    return jax.scipy.sparse.linalg.cg(operator, vector, tol=_CG_TOLERANCE)[0]


def _mask_inputs(
    selection: RidgeSelection, data: RegressionData, config: FitConfig, search: Search
) -> tuple[ScoreInputs, Search]:
    """Keep the NaN of a failed selection out of the gradient of an input that it shares."""
    is_ok = jnp.isfinite(selection.penalty).all()
    model, penalties = jax.tree.map(
        lambda leaf: jnp.where(is_ok, leaf.astype(float), 0), (config.model, search.penalties)
    )
    data = search.attach_folds(data).cast_weights().remove_hidden_values(is_ok)
    return ScoreInputs.from_data(data, model, search), replace(search, penalties=penalties)
