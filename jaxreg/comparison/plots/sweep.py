"""The outcome of each run of a sweep against its learning rate."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxreg.comparison.plots import style
from jaxreg.comparison.run_axes import arrange_runs, compute_quantile
from jaxreg.comparison.tuning import compute_convergence_costs, get_costs
from jaxreg.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxreg.comparison.trace import Trace


def plot_sweep(traces: Mapping[str, Trace], y: str, ax: Axes | None) -> Axes:
    """Draw the end of each run against its learning rate, with a cross where most diverged."""
    style.check_choice("y", y, ["steps", *style.MEASURE_LABELS])
    swept = {name: trace for name, trace in traces.items() if "learning rate" in trace.axes}
    if not swept:
        raise InputError("no solver has a sweep; give one a vector as its learning_rate")
    ax = style.prepare_axes(ax)
    styles, entries, run_count = style.build_styles(traces, ax), list[tuple[Any, str]](), 1
    has_points = False
    ax.set_xlabel("learning rate")
    if y == "steps":
        ceiling = max(float(trace.steps[-1]) for trace in swept.values())
    else:
        ceiling = style.compute_ceiling([style.get_measure(trace, y) for trace in swept.values()])
    for name, trace in swept.items():
        order = np.argsort(np.asarray(trace.learning_rate))
        rates, color = np.asarray(trace.learning_rate)[order], styles[name].color
        runs = _list_outcomes(trace, y)[:, order]
        medians = compute_quantile(runs, 0.5)
        has_points |= bool(np.isfinite(medians).any())
        (line,) = ax.plot(rates, medians, color=color, marker=styles[name].marker, markersize=4)
        style.draw_band(ax, rates, runs, color, ceiling)
        errors = compute_quantile(_list_outcomes(trace, "error")[:, order], 0.5)
        if len(diverged_rates := rates[~np.isfinite(errors)]):
            placement: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "clip_on": False}
            height = np.full(len(diverged_rates), 1.02 + 0.03 * len(entries))
            ax.plot(diverged_rates, height, "x", color=color, **placement)
            ax.set_xlabel("learning rate (× diverged)")
        ax.update_datalim(np.column_stack([rates, rates]), updatey=False)  # those without a point
        entries.append((line, styles[name].name))
        run_count = max(run_count, len(runs))
    label = "steps to converge" if y == "steps" else f"final {style.MEASURE_LABELS[y]}"
    if not has_points:
        ax.set_ylim(1, 10)  # a log scale requires positive limits
        message = "most runs did not converge" if y == "steps" else "most runs have no finite value"
        ax.text(0.5, 0.5, message, ha="center", transform=ax.transAxes)
    ax.set(ylabel=label, xscale="log", yscale="log")
    style.limit_height(ax, ceiling)
    style.add_legend(ax, entries, title=style.describe_bands(run_count))
    return ax


def _list_outcomes(trace: Trace, y: str) -> np.ndarray:
    """Return the steps to converge or the final measure, as (problems and seeds, rates)."""
    if y == "steps":
        values = np.maximum(compute_convergence_costs(trace, get_costs(trace, "steps")), 1)
    else:
        values = arrange_runs(trace, style.get_measure(trace, y)[..., -1])
    return np.moveaxis(values, 1, -1).reshape(-1, values.shape[1])
