"""Steps on a random sample of the rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxreg.fitting.batch import Batch
from jaxreg.model.data import RegressionData
from jaxreg.runtime.dtypes import cast_floats
from jaxreg.runtime.pytree import get_in_axes, pytree, replace, static
from jaxreg.runtime.versioned_state import public


@public
@pytree
class MiniBatch:
    """A solver for `trace` and `compare` that sees `size` random rows at each step.

    Step t, counted from 0, draws the rows `randint(fold_in(key, t), (size,), 0, n, "int32")` and
    multiplies their weights by n / size, so its gradient is unbiased.

    Attributes:
        solver: an iterative solver or an optax optimizer.
        size: the number of rows in one step.
        key: a `jax.random.key`, or a vector of them for one run each.
    """

    solver: Any
    size: int = static()
    key: Array


@jax.jit
def prepare_rows(data: RegressionData, batch: Batch | None) -> RegressionData:
    """Return the rows on the device, made finite once so that no step has to."""
    if batch is not None:
        in_axes = get_in_axes(data, batch.get_flags(data)), None
        return jax.vmap(prepare_rows, in_axes, axis_size=batch.size)(data, None)
    return cast_floats(data.cast_weights().remove_hidden_values(), float)


def draw_row_indices(
    keys: Array, steps: Int[Array, " k"], size: int, n: int
) -> Int[Array, "k *seeds size"]:
    """Return the rows of many steps at once, which costs far less than drawing in each."""

    def draw(key: Array, step: Array) -> Array:
        return jax.random.randint(jax.random.fold_in(key, step), (size,), 0, n, jnp.int32)

    return jax.vmap(jax.vmap(draw, (0, None)) if keys.ndim else draw, (None, 0))(keys, steps)


def take_sample(rows: RegressionData, indices: Int[Array, "*seeds size"]) -> RegressionData:
    """Return the rows at `indices`. Their leading axes are any problems, then any seeds."""
    if rows.Y.ndim > 2:
        return jax.vmap(take_sample, (0, None))(rows, indices)
    sample = jax.tree.map(
        lambda a: a.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False), rows
    )
    return replace(sample, weights=sample.counts * (len(rows.Y) / indices.shape[-1]))
