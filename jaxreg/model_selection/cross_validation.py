"""k-fold validation. Each fold is summarised once, and its statistics both train and test."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxreg.errors import InputError
from jaxreg.fitting.adaptive_precision import reduce_moments
from jaxreg.fitting.batch import Batch
from jaxreg.fitting.config import FitConfig
from jaxreg.fitting.grouping import Grouping, encode_labels
from jaxreg.fitting.profile import Origin, Unknowns, sum_residuals
from jaxreg.fitting.streams import summarize_data
from jaxreg.model.data import RegressionData
from jaxreg.model.model import Model
from jaxreg.model.noise import Noise
from jaxreg.model_selection.criteria import Scores
from jaxreg.model_selection.ridge_path import RidgePath
from jaxreg.runtime.control_flow import is_tracing
from jaxreg.runtime.dtypes import FLOAT64
from jaxreg.runtime.host_transfer import stage
from jaxreg.runtime.pytree import fill_tree, index_tree, pytree, replace, static
from jaxreg.statistics.moments import Moments, merge_moments
from jaxreg.statistics.sufficient_stats import SufficientStats

DEFAULT_FOLD_COUNT = 5


@pytree
class Folds:
    count: int = static()
    indices: Any = None
    """Each row's fold. None means runs of consecutive rows of positive weight."""

    @classmethod
    def parse(cls, folds: Any, n: int) -> Folds:
        if isinstance(folds, int | np.integer):
            if not 2 <= folds <= n:
                reason = f"folds must be from 2 to the {n} rows, not {folds}"
                raise InputError(reason, parameter="folds")
            return cls(int(folds))
        used_codes, indices = np.unique(encode_labels("folds", folds, n)[1], return_inverse=True)
        if len(used_codes) < 2:
            raise InputError("folds must contain at least two different labels", parameter="folds")
        return cls(len(used_codes), indices.astype(np.int32))

    def get_indices(self, data: RegressionData) -> Any:
        """Return the fold of each row."""
        indices, is_active = self.indices, np.ones(len(data.Y), bool)
        for values in (data.weights, data.precision):
            is_active = is_active if values is None else is_active & (values != 0)
        if indices is None:  # as in scikit-learn, the first folds have one more row
            ranks = (is_active.cumsum() - 1).clip(min=0)
            size, extra = divmod(is_active.sum(), self.count)
            indices = (ranks // (size + 1)).clip(min=(ranks - extra) // size.clip(min=1))
        return indices

    def summarize(self, data: RegressionData, config: FitConfig) -> SufficientStats:
        """Return the float64 statistics of each fold that has rows."""
        config = replace(
            config,
            model=Model(noise=Noise("diagonal")),
            init=None,
            format=replace(config.format, dtype=FLOAT64),
        )
        indices = self.get_indices(data)
        config_flags = jax.tree.leaves(fill_tree(config, False))
        if (
            is_tracing()
        ):  # the folds may depend on traced weights, so each is a weighting of all rows
            data = replace(
                data, weights=jnp.where(indices == jnp.arange(self.count)[:, None], data.counts, 0)
            )
            flags = jax.tree.leaves(replace(fill_tree(data, False), weights=True))
            return summarize_data(data, config, Batch(self.count, (*flags, *config_flags)))[0]
        grouping, used_indices = Grouping.from_codes(indices)
        flags = jax.tree.leaves(fill_tree(data, True))
        batch = Batch(len(used_indices), (*flags, *config_flags), grouping)
        return summarize_data(data, config, batch)[0]


@stage
def score_folds(fold_stats: SufficientStats, path: RidgePath, model: Model) -> Scores:
    """Return the weighted mean squared error of each row's prediction from the other folds."""
    folds = jax.vmap(SufficientStats.unpack)(fold_stats)
    model = replace(model, noise=Noise("diagonal"))
    total, _ = jax.lax.scan(
        lambda a, b: (merge_moments(a, b), None),
        index_tree(folds, 0),
        index_tree(folds, slice(1, None)),
    )
    total_weight = path.reduced.totals.weight

    def score_fold(fold: Moments) -> Scores:
        part = fold.rescale(total.scaling)
        rest = replace(
            total,
            totals=total.totals - part.totals,
            cross=total.cross - part.cross,
            tail=total.tail - part.tail,
        )
        train = reduce_moments(rest, model)
        penalties = path.penalties * (total_weight / train.totals.weight)
        train_path = RidgePath.from_reduced(train, penalties, train.totals.count, FLOAT64)
        origin = Origin(train.x_mean, train.y_mean.high, None)
        reduced = train_path.reduced

        def sum_squares(factors: Float[Array, " p"]) -> Float[Array, " m"]:
            coef = reduced.basis @ (factors[:, None] * reduced.projected)
            return jnp.maximum(sum_residuals(fold, origin, Unknowns(coef, None), model).scatter, 0)

        has_training_rows = train.totals.weight > 1e-25 * total_weight
        return jnp.where(
            has_training_rows, jax.lax.map(sum_squares, train_path.filter_factors), jnp.nan
        )

    return jax.lax.map(score_fold, folds).sum(0) / total_weight
