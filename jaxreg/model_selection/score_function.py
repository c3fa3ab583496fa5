"""A criterion as a differentiable function of one λ per feature, and of the rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from jaxreg.model.data import RegressionData
from jaxreg.model.model import Model
from jaxreg.model.params import get_diagonal
from jaxreg.model.reduced import Totals
from jaxreg.model_selection.criteria import (
    Observations,
    compute_gcv,
    compute_negative_evidence,
    count_block_rows,
    factor_scatter,
)
from jaxreg.model_selection.ridge_forms import CenteredRows, DualForm, Penalties, PrimalForm
from jaxreg.model_selection.search import Search
from jaxreg.runtime.pytree import pytree, replace


class Evaluation(NamedTuple):
    scores: Float[Array, " m"]
    feature_df: Float[Array, " p"]


@pytree
class ScoreInputs:
    """What a score depends on, apart from λ."""

    rows: CenteredRows
    copies: Any
    """The number of observations in each row."""
    total_weight: Scalar
    observations: Observations
    model: Model

    @classmethod
    def from_data(cls, data: RegressionData, model: Model, search: Search) -> ScoreInputs:
        """`data` has float64 weights and no hidden values, and its `labels` are the folds."""
        fold_count = 0 if search.folds is None else search.folds.count
        is_full = model.noise.couples_targets(data.Y.shape[1])
        rows = CenteredRows.from_data(data, fold_count, model.intercept, is_full)
        count, log_precision = (terms.sum() for terms in data.compute_count_terms())
        weight = data.effective_weights.sum()
        observations = Observations.from_totals(
            Totals(count, weight / count, log_precision / count, jnp.zeros(())),
            count_block_rows(data) if search.has_whole_rows else None,
        )
        return cls(rows, observations.count_copies(data), weight, observations, model)

    def select_target(self, index: Array) -> ScoreInputs:
        """Return the inputs for one target of diagonal noise."""
        noise = jax.tree.map(
            lambda a: get_diagonal(a)[index, None] if a.ndim else a, self.model.noise
        )
        rows, model = self.rows.select_target(index), replace(self.model, noise=noise)
        return replace(self, rows=rows, model=model)


def build_score_function(inputs: ScoreInputs, search: Search) -> Callable[[Penalties], Evaluation]:
    """Return `search.criterion` as a function of positive penalties."""
    rows, model, observations = inputs.rows, inputs.model, inputs.observations
    form = DualForm(rows) if search.uses_dual else PrimalForm(rows)

    def evaluate_penalties(penalties: Penalties) -> Evaluation:
        solution = form.solve_ridge(penalties)
        if search.criterion == "loo":
            remaining = (solution.one_minus_leverage + (inputs.copies - 1)) / inputs.copies
            scores = rows.sum_squares(solution.residuals / remaining[:, None])
        elif search.criterion == "kfold":
            scores = form.score_folds(penalties)
        elif search.criterion == "gcv":
            residual_df = observations.count - model.intercept - solution.feature_df.sum()
            scores = compute_gcv(rows.sum_squares(solution.residuals), residual_df, observations)
        else:
            residual = factor_scatter(solution.scatter * inputs.total_weight / observations.count)
            scores = compute_negative_evidence(
                residual, solution.log_volume, inputs.total_weight, model, observations
            )
        return Evaluation(scores, solution.feature_df)

    return evaluate_penalties
