"""A measure of each solver's error against its cost."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxreg.comparison.plots import style
from jaxreg.comparison.run_axes import arrange_runs, compute_quantile
from jaxreg.comparison.tuning import get_costs
from jaxreg.errors import InputError
from jaxreg.reporting.table import escape_control_characters

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxreg.comparison.trace import Trace

type Panels = bool | Sequence[Any] | np.ndarray

_MAX_PANEL_COUNT, _MAX_COLUMN_COUNT = 36, 4
_MAX_BAND_COUNT = 6  # of one sweep; more would hide its curves
_MARKER_COUNT = 7
_MAX_LINEAR_RATIO = 5  # of the costs of the longest and the shortest run


class _Curves(NamedTuple):
    """One solver's costs and measures, of shape (problems, rates, seeds, records)."""

    trace: Trace
    style: style.SolverStyle
    costs: np.ndarray
    values: np.ndarray

    @property
    def has_bands(self) -> bool:
        return self.values.shape[1] <= _MAX_BAND_COUNT


def plot_convergence(
    traces: Mapping[str, Trace],
    seconds: Mapping[str, float] | None,
    x: str,
    y: str,
    ax: Any,
    panels: Panels = False,
) -> Any:
    """Draw the measure `y` against the cost `x`. `seconds` is the time of each solver's step."""
    style.check_traces(traces)
    style.check_choice("x", x, [cost for cost in style.COST_LABELS if seconds or cost != "time"])
    style.check_choice("y", y, list(style.MEASURE_LABELS))
    first_trace = next(iter(traces.values()))
    titles = _parse_titles(panels, len(arrange_runs(first_trace, first_trace.status)))
    axes = _prepare_panels(ax, titles)
    styles = style.build_styles(traces, axes[0])
    solvers = [
        _Curves(
            trace,
            styles[name],
            arrange_runs(trace, get_costs(trace, x, (seconds or {}).get(name, np.nan))),
            arrange_runs(trace, style.get_measure(trace, y)),
        )
        for name, trace in traces.items()
    ]
    ceiling = style.compute_ceiling([curves.values for curves in solvers])
    for index, panel in enumerate(axes):
        problems = slice(index, index + 1) if titles else slice(None)
        entries = _draw_panel(panel, solvers, problems, ceiling)
        panel.set(xlabel=style.COST_LABELS[x], ylabel=style.MEASURE_LABELS[y])
    _limit_panels(axes, ceiling)
    style.add_color_bars(axes, styles)
    run_count = max(curves.values[problems, 0, :, 0].size for curves in solvers)
    title = style.describe_bands(run_count, any(curves.has_bands for curves in solvers))
    if is_new_grid := bool(titles) and ax is None:
        _remove_inner_labels(axes)
    style.add_legend(axes[0], entries, title, spans_figure=is_new_grid)
    return np.array(axes, object) if titles else axes[0]


def _parse_titles(panels: Panels, problem_count: int) -> list[str]:
    """Return the title of each problem's panel, or none if all problems share one."""
    if isinstance(panels, bool | np.bool_):
        titles = [f"problem {index}" for index in range(problem_count * bool(panels))]
    elif np.ndim(panels) != 1 or len(titles := list(map(str, panels))) != problem_count:
        reason = f"panels must be True, False or {problem_count} titles, one per problem"
        raise InputError(f"{reason}, not {panels!r}", parameter="panels")
    if len(titles) > _MAX_PANEL_COUNT:
        reason = f"panels is limited to {_MAX_PANEL_COUNT} problems, and there are {len(titles)}"
        raise InputError(reason, parameter="panels", remedies=["use plot_profile()"])
    return titles


def _prepare_panels(ax: Any, titles: list[str]) -> list[Axes]:
    count = len(titles) or 1
    if ax is None and titles:
        row_count = math.ceil(count / _MAX_COLUMN_COUNT)
        column_count = math.ceil(count / row_count)
        figure = style.create_figure(2.8 * column_count + 1.5, 2.6 * row_count + 0.9)
        ax = [figure.add_subplot(row_count, column_count, i + 1) for i in range(count)]
    if np.size(ax) != count:
        reason = f"ax must contain {count} axes, one per panel, not {np.size(ax)}"
        raise InputError(reason, parameter="ax")
    axes = list(map(style.prepare_axes, np.ravel(ax)))
    for panel, title in zip(axes, titles, strict=False):
        panel.set_title(escape_control_characters(title), fontsize="medium")
    return axes


def _draw_panel(
    ax: Axes, solvers: list[_Curves], problems: slice, ceiling: float
) -> list[tuple[Any, str]]:
    """Draw the medians over seeds and `problems`, and return the legend's entries."""
    entries, all_costs = [], []
    for curves in solvers:
        is_sweep = curves.style.color_scale is not None
        for rate_index in range(curves.values.shape[1]):
            costs, runs = (
                array[problems, rate_index].reshape(-1, array.shape[-1])
                for array in (curves.costs, curves.values)
            )
            all_costs.append(median_costs := compute_quantile(costs, 0.5))
            color = curves.style.get_color(curves.trace, rate_index)
            (line,) = ax.plot(
                median_costs, compute_quantile(runs, 0.5), color=color, linewidth=1.3, markersize=4
            )
            if curves.has_bands:
                style.draw_band(ax, median_costs, runs, color, ceiling)
        if not is_sweep:
            line.set(marker=curves.style.marker, label=curves.style.name)
            entries.append((line, curves.style.name))
    ax.set_yscale("log")
    _scale_costs(ax, all_costs)
    _space_markers(ax, [line for line, _ in entries])
    return entries


def _scale_costs(ax: Axes, costs: list[np.ndarray]) -> None:
    """If runs differ much in length, use a log scale that still shows the start at 0."""
    moving = [cost for cost in costs if cost[-1] > 0]
    lengths = [cost[-1] for cost in moving]
    if moving and max(lengths) > _MAX_LINEAR_RATIO * min(lengths):
        smallest = min(cost[cost > 0][0] for cost in moving)
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(smallest)), linscale=0.3)
    ax.autoscale(axis="x")  # an earlier plot on `ax` has fixed the limits
    ax.set_xlim(left=0)


def _space_markers(ax: Axes, lines: list[Any]) -> None:
    """Stagger a few markers, which identify curves that coincide or are printed in greyscale."""
    for index, line in enumerate(lines):
        positions = ax.xaxis.get_transform().transform(line.get_xdata())
        fractions = (np.arange(_MARKER_COUNT) + (index + 1) / (len(lines) + 1)) / _MARKER_COUNT
        line.set_markevery(np.unique(np.searchsorted(positions, fractions * positions[-1])))


def _limit_panels(axes: list[Axes], ceiling: float) -> None:
    """Give all panels the same y limits."""
    for panel in axes:
        style.limit_height(panel, ceiling)
    if len(axes) > 1:
        limits = np.array([panel.get_ylim() for panel in axes])
        for panel in axes:
            panel.set_ylim(limits.min(), limits.max())


def _remove_inner_labels(axes: list[Any]) -> None:
    for index, panel in enumerate(axes):
        spec = panel.get_subplotspec()
        if not spec.is_first_col():
            panel.set_ylabel("")
            panel.tick_params(labelleft=False, which="both")
        if index + spec.get_gridspec().ncols < len(axes):
            panel.set_xlabel("")
