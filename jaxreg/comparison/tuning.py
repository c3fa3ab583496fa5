"""The best learning rate of a sweep."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxreg.comparison.run_axes import arrange_runs, broadcast_steps, compute_quantile
from jaxreg.status import Status, has_flag

if TYPE_CHECKING:
    from jaxreg.comparison.trace import Trace


def get_costs(trace: Trace, cost: str, step_seconds: float = np.nan) -> np.ndarray:
    """Return the cumulative "steps", "evaluations", "passes" or "time" at each record."""
    if cost in ("steps", "time"):
        return broadcast_steps(trace) * (step_seconds if cost == "time" else 1)
    return np.asarray(getattr(trace, cost))


def compute_convergence_costs(trace: Trace, costs: np.ndarray) -> np.ndarray:
    """Return `costs` where each run converged to the global minimum, and else infinity.

    The result has the shape (problems, rates, seeds).
    """
    at_stop = np.take_along_axis(costs, np.asarray(trace.stop_index)[..., None], -1)[..., 0]
    is_optimal = (trace.arrival >= 0) & ~has_flag(trace.status, Status.LOCAL_MINIMUM)
    return arrange_runs(trace, np.where(is_optimal, at_stop, np.inf))


def find_best_rates(trace: Trace) -> np.ndarray:
    """Return the index of each problem's best rate, by the medians over seeds.

    Rates are ordered by steps to converge, then by final gap with NaN last, then by value.
    """
    steps = compute_convergence_costs(trace, get_costs(trace, "steps"))
    final_gaps = arrange_runs(trace, trace.gap[..., -1])
    steps, final_gaps = (compute_quantile(values, 0.5, axis=-1) for values in (steps, final_gaps))
    rates = np.broadcast_to(np.asarray(trace.learning_rate), steps.shape)
    best = np.lexsort((rates, final_gaps, steps))[:, 0]
    return best if "problem" in trace.axes else best.reshape(())


def find_grid_edges(rates: Any, rate_index: np.ndarray) -> np.ndarray:
    """Return "smallest" or "largest" where `rate_index` selects that of `rates`, and else None."""
    grid = np.asarray(rates)
    edges = np.full(len(grid), None)
    edges[grid == np.nanmax(grid)], edges[grid == np.nanmin(grid)] = "largest", "smallest"
    return np.asarray(edges[rate_index], object)
