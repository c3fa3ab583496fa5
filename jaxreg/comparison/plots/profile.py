"""Dolan and Moré's performance profile."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from jaxreg.comparison.plots import style
from jaxreg.comparison.run_axes import compute_quantile
from jaxreg.comparison.tuning import compute_convergence_costs, get_costs
from jaxreg.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxreg.comparison.trace import Trace

_LINE_STYLES = "-", "--", "-.", ":"


def plot_profile(
    traces: Mapping[str, Trace],
    seconds: Mapping[str, float],
    has_optimum: np.ndarray,
    cost: str,
    ax: Axes | None,
) -> Axes:
    """Draw the fraction of problems that each solver solves within τ times the least cost.

    `traces` have no sweeps, and `has_optimum` selects the problems that count.
    """
    style.check_traces(traces)
    style.check_choice("cost", cost, list(style.COST_LABELS))
    if not has_optimum.any():
        raise InputError("no problem has a minimum: each is invalid or an exact fit")
    costs = []
    for name, trace in traces.items():
        if cost == "passes" and not np.any(trace.passes):
            reason = f"cost='passes' is 0 for {name!r}, whose steps read no rows"
            raise InputError(reason, parameter="cost", remedies=["pass cost='evaluations'"])
        run_costs = compute_convergence_costs(trace, get_costs(trace, cost, seconds[name]))
        costs.append(compute_quantile(run_costs[has_optimum.ravel(), 0], 0.5, axis=-1))
    ratios = _compute_ratios(np.array(costs))
    limit = 2 * ratios[np.isfinite(ratios)].max(initial=1)

    ax = style.prepare_axes(ax)
    styles, entries = style.build_styles(traces, ax).values(), []
    for index, (solver_style, own_ratios) in enumerate(zip(styles, ratios, strict=True)):
        taus = np.unique([1, *own_ratios[np.isfinite(own_ratios)], limit])
        fractions = np.searchsorted(np.sort(own_ratios), taus, "right") / len(own_ratios)
        line_style = _LINE_STYLES[index % len(_LINE_STYLES)]
        (line,) = ax.step(taus, fractions, where="post", color=solver_style.color, ls=line_style)
        line.set_label(solver_style.name)
        entries.append((line, solver_style.name))
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.set(
        xlim=(limit**-0.02, limit),
        ylim=(-0.02, 1.02),
        xlabel=f"τ: {style.COST_LABELS[cost]} to converge, relative to the best solver",
        ylabel=f"fraction of problems solved (of {ratios.shape[1]:,})",
    )
    style.add_legend(ax, entries)
    return ax


def _compute_ratios(costs: np.ndarray) -> np.ndarray:
    """Divide `costs`, of shape (solvers, problems), by each problem's least. 0 / 0 is 1."""
    least = costs.min(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.where(costs == least, 1, costs / least)
    return np.where(np.isfinite(costs), ratios, np.inf)
