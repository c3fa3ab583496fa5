"""The leading axes of a `Trace`: problems, learning rates and seeds."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

if TYPE_CHECKING:
    from jaxreg.comparison.trace import Trace

AXIS_NAMES = "problem", "learning rate", "seed"
_SHARED_FIELDS = "steps", "optimum", "learning_rate", "coordinates", "axes"


def compute_quantile(values: np.ndarray, fraction: float, axis: int = 0) -> np.ndarray:
    """Return `np.quantile` along `axis`, with NaN ordered above every other value."""
    position = fraction * (values.shape[axis] - 1)
    ordered, weight = np.sort(values, axis), position % 1
    low, high = (
        ordered.take(round_index(position), axis) for round_index in (math.floor, math.ceil)
    )
    return (1 - weight) * low + weight * high if weight else low


def arrange_runs(trace: Trace, values: Any) -> np.ndarray:
    """Reshape the run axes of `values` to (problems, rates, seeds), of length 1 where absent.

    The axes that a caller's `vmap` added count as problems.
    """
    run_shape = np.shape(trace.status)
    sizes = dict(zip(reversed(trace.axes), reversed(run_shape), strict=False))
    inner_shape = sizes.get("learning rate", 1), sizes.get("seed", 1)
    problem_count = math.prod(run_shape) // math.prod(inner_shape)
    array = np.asarray(values)
    return array.reshape(problem_count, *inner_shape, *array.shape[len(run_shape) :])


def broadcast_steps(trace: Trace) -> np.ndarray:
    """Return `trace.steps` with the shape of `trace.gap`."""
    steps = np.expand_dims(trace.steps, tuple(range(-len(trace.axes) - 1, -1)))
    return np.broadcast_to(steps, np.shape(trace.gap))


def get_run_labels(trace: Trace) -> dict[str, np.ndarray]:
    """Return each run's problem index, learning rate and seed index, where it has one."""
    shape = np.shape(trace.status)
    outer_count = len(shape) - len(trace.axes)  # the axes of a caller's `vmap`
    names = [f"vmap axis {i}" for i in range(outer_count)] + list(trace.axes)
    labels = dict(zip(names, np.indices(shape), strict=True))
    if trace.learning_rate is not None:
        rates = np.asarray(trace.learning_rate)
        # Without a sweep, a vector contains the selected rate of each problem.
        rate_axis = "learning rate" if "learning rate" in names else "problem"
        index = tuple(labels[name] for name in [*names[:outer_count], rate_axis][: rates.ndim])
        labels["learning rate"] = np.broadcast_to(rates[index], shape)
    return {name: labels[name] for name in (*names[:outer_count], *AXIS_NAMES) if name in labels}


def take_rates(trace: Trace, rate_index: np.ndarray) -> Trace:
    """Return the runs of a sweep at `rate_index`, which has one element per problem."""
    names = [field.name for field in dataclasses.fields(trace) if field.name not in _SHARED_FIELDS]
    per_run = {name: getattr(trace, name) for name in names}
    return dataclasses.replace(
        trace,
        **jax.tree.map(lambda values: take_rate_axis(values, rate_index), per_run),
        learning_rate=np.asarray(trace.learning_rate)[rate_index],
        axes=tuple(name for name in trace.axes if name != "learning rate"),
    )


def take_rate_axis(values: Any, rate_index: np.ndarray) -> np.ndarray:
    """Return a copy of `values` without its rate axis, which follows the axes of `rate_index`."""
    return np.array(np.asarray(values)[*np.indices(rate_index.shape), rate_index])
