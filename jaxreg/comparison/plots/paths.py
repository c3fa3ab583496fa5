"""Solvers' paths over the contours of the objective."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxreg.comparison.plots import style
from jaxreg.comparison.reference import ReferenceProblem, compute_gap_grid
from jaxreg.comparison.run_axes import arrange_runs
from jaxreg.errors import InputError
from jaxreg.reporting.table import escape_control_characters
from jaxreg.runtime.dtypes import float64_scope
from jaxreg.runtime.pytree import index_tree

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxreg.comparison.trace import Trace

_GRID_SIZE = 160
_SAME_PROBLEM_TOLERANCE = 1e-9  # fits of the same rows differ by rounding at most


def plot_paths(
    traces: Mapping[str, Trace],
    reference: ReferenceProblem,
    features: Sequence[str] | None,
    feature: int | str,
    ax: Axes | None,
) -> Axes:
    """Draw the first seed's path from each start, over a slice through the optimum."""
    reference = _get_common_problem(reference)
    optimum: Any = reference.optimum_params
    if optimum.intercept.size > 1 or optimum.gamma is not None:
        raise InputError("paths are drawn for one target and one noise level")
    if not np.isfinite(optimum.log_var).all():
        raise InputError("the fit is exact, so the objective has no minimum to draw")
    style.check_choice("feature", feature, [*range(len(optimum.coef)), *(features or ())])
    index = list(features or ()).index(feature) if isinstance(feature, str) else feature
    target = np.array([optimum.coef.ravel()[index], optimum.log_var.item()])
    paths = {name: _extract_paths(trace, index) for name, trace in traces.items()}
    starts = next((own[:, 0, 0] for own in paths.values()), np.zeros((0, 2)))

    x_scale = reference.objective.problem.reduced.x_scale[index]
    unit = np.array([reference.objective.target_scale.item() / (x_scale or 1), 1])
    window = _compute_window(target, unit, starts, list(paths.values()))
    ax = style.prepare_axes(ax)
    _draw_contours(ax, reference, index, window)
    styles, entries = style.build_styles(traces, ax), []
    for name, own in paths.items():
        for start_index, rate_index in np.ndindex(own.shape[:2]):
            color = styles[name].get_color(traces[name], rate_index)
            marks: dict[str, Any] = {"marker": styles[name].marker, "markersize": 2.5}
            (line,) = ax.plot(*own[start_index, rate_index].T, color=color, linewidth=1, **marks)
        if styles[name].color_scale is None:
            entries.append((line, styles[name].name))
    if len(starts):
        entries.append((ax.plot(*starts.T, "ko", markerfacecolor="white")[0], "start"))
    entries.append((ax.plot(*target, "k*", markersize=11)[0], "optimum"))
    ax.set(xlim=window[:, 0], ylim=window[:, 1], ylabel="log σ²")
    label = f"of {escape_control_characters(features[index])}" if features else index
    ax.set_xlabel(f"coefficient {label}", **style.PLAIN_TEXT)
    ax.grid(False)
    style.add_color_bars([ax], styles)
    style.add_legend(ax, entries)
    return ax


def _get_common_problem(reference: ReferenceProblem) -> ReferenceProblem:
    """Return the first problem of a batch, whose problems must differ only in their starts."""
    if not reference.status.ndim:
        return reference
    reference = jax.tree.map(np.asarray, reference)
    for leaf in jax.tree.leaves((reference.optimum, reference.objective.problem.reduced.factor)):
        tolerance = _SAME_PROBLEM_TOLERANCE * abs(np.nan_to_num(leaf[0])).max(initial=0)
        if not np.allclose(leaf, leaf[0], rtol=0, atol=tolerance, equal_nan=True):
            reason = "paths are drawn for one problem; a batch may map only init"
            raise InputError(f"{reason}, with in_axes={{'init': 0}}", parameter="in_axes")
    return index_tree(reference, 0)


def _extract_paths(trace: Trace, feature: int) -> np.ndarray:
    """Return the coefficient and log σ² of the first seed, as (starts, rates, records, 2)."""
    coef = trace.params.coef.reshape(*trace.gap.shape, -1)[..., feature]
    points = np.stack([coef, trace.params.log_var.reshape(coef.shape)], axis=-1)
    return arrange_runs(trace, points)[:, :, 0]


def _compute_window(
    target: np.ndarray, unit: np.ndarray, starts: np.ndarray, paths: list[np.ndarray]
) -> np.ndarray:
    """Return the corners around `starts`, `target`, and the steps within a few `unit`s."""
    points = np.vstack([target, *(path.reshape(-1, 2) for path in paths)])
    radius = 3 * np.fmax.reduce(np.vstack([unit, abs(starts - target)]))
    near = points[(np.abs(points - target) <= radius).all(axis=1)]
    margin = np.maximum(np.ptp(near, axis=0) / 8, unit / 10)
    return np.stack([near.min(axis=0) - margin, near.max(axis=0) + margin])


def _draw_contours(ax: Axes, reference: ReferenceProblem, feature: int, window: np.ndarray) -> None:
    grid = np.linspace(window[0], window[1], _GRID_SIZE).T
    with float64_scope():
        gap = np.asarray(compute_gap_grid(reference, np.int32(feature), *grid))  # type: ignore[arg-type]
    # Levels at quantiles put lines everywhere, however steep the objective is.
    levels = np.unique(np.quantile(gap[np.isfinite(gap)], np.linspace(0, 1, 18)[1:-1] ** 2))
    ax.contour(*grid, gap, levels, colors="0.78", linewidths=0.7, linestyles="solid")
