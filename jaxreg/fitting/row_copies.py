"""Copies of each fit's rows, for results that are computed after the caller may have changed X."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.fitting.batch import Batch
from jaxreg.fitting.config import FitConfig
from jaxreg.model.data import RegressionData
from jaxreg.runtime.control_flow import is_tracing
from jaxreg.runtime.pytree import index_tree, replace


def copy_rows(data: RegressionData, batch: Batch | None) -> Any:
    """Return a copy of `data` with weights, in which inactive rows have weight and precision 0.

    Groups get a leading axis, and are padded to one length.
    """
    module: Any = jnp if is_tracing() else np
    weights = np.ones(data.Y.shape[-2], np.float32) if data.weights is None else data.weights
    rows = replace(data, weights=weights)
    is_active: Any = True
    if batch is None or (grouping := batch.grouping) is None:
        rows = jax.tree.map(module.array, rows)
    else:
        capacity = max(grouping.capacities)
        rows = index_tree(rows, grouping.get_row_indices(np.arange(batch.size), capacity))
        is_active = np.arange(capacity) < grouping.sizes[:, None]
    if rows.precision is None:
        return replace(rows, weights=module.where(is_active, rows.weights, 0))
    is_active &= rows.precision != 0
    weights = module.where(is_active, rows.weights, 0)
    is_hidden = (weights == 0) & ~module.isfinite(rows.precision)
    return replace(rows, weights=weights, precision=module.where(is_hidden, 0, rows.precision))


def copy_wide_rows(
    data: RegressionData | None, config: FitConfig, batch: Batch | None
) -> RegressionData | None:
    """Return `Fit.rows`, whose every leaf has the leading axis of any batch."""
    if data is None or not config.uses_dual or config.model.prior is None:
        return None
    rows = replace(copy_rows(data, batch), epsilons=RegressionData.epsilons)
    if batch is None:
        return rows
    module: Any = jnp if is_tracing() else np
    leaves, structure = jax.tree.flatten(rows)
    pairs = zip(leaves, (2, 2, 1, 1), strict=False)
    leaves = [module.broadcast_to(leaf, (batch.size, *leaf.shape[-ndim:])) for leaf, ndim in pairs]
    return jax.tree.unflatten(structure, leaves)
