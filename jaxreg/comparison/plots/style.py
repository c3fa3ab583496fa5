"""The labels, colours, bands and legends that all plots share."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxreg.comparison.run_axes import compute_quantile
from jaxreg.errors import InputError
from jaxreg.reporting.table import escape_control_characters
from jaxreg.runtime.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxreg.comparison.trace import Trace

COST_LABELS = {
    "steps": "steps",
    "evaluations": "objective evaluations",
    "passes": "passes over the rows",
    "time": "seconds",
}
MEASURE_LABELS = {
    "gap": "optimality gap",
    "error": "distance from the optimum",
    "coef_error": "distance in the coefficients",
    "noise_error": "distance in the noise",
    "gradient_norm": "gradient norm",
}
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_MAX_RISE = 1e3  # the y axis ends at this multiple of the start, so divergence flattens no curve
_BAND_QUANTILES = 0.1, 0.9
_ROUNDING_COUNT = 8  # a converged iterate moves by about this many eps in each step
_HANDLE_INCHES, _CHARACTER_INCHES = 0.55, 0.065  # of a legend entry in the small font
_MARKERS = "osD^vP<X>"


@dataclasses.dataclass(frozen=True)
class SolverStyle:
    """A solver's colour and marker, and for a sweep the map from learning rate to colour."""

    name: str
    color: Any
    marker: str
    color_scale: Any = None

    def get_color(self, trace: Trace, rate_index: int) -> Any:
        if self.color_scale is None:
            return self.color
        rates = np.asarray(trace.learning_rate).reshape(-1)
        return self.color_scale.to_rgba(rates[rate_index])


def build_styles(traces: Mapping[str, Trace], ax: Axes) -> dict[str, SolverStyle]:
    """Style each solver by its index, counted from the number of lines already on `ax`."""
    styles = {}
    for index, (name, trace) in enumerate(traces.items(), len(ax.lines)):
        color, scale = f"C{index}", None
        if "learning rate" in trace.axes:
            scale = _build_color_scale(trace.learning_rate, color if len(traces) > 1 else None)
        marker = _MARKERS[index % len(_MARKERS)]
        styles[name] = SolverStyle(escape_control_characters(name), color, marker, scale)
    return styles


def _build_color_scale(rates: Any, color: str | None) -> Any:
    """Map `rates` to light and dark shades of `color`, or to viridis if it is None."""
    colors, cm = (import_extra(f"matplotlib.{name}", "plot") for name in ("colors", "cm"))
    colormap = "viridis"
    if color is not None:
        rgb = np.array(colors.to_rgb(color))
        colormap = colors.LinearSegmentedColormap.from_list("", [0.75 + rgb / 4, rgb, rgb / 3])
    low, high = float(np.nanmin(rates)), float(np.nanmax(rates))
    if low == high:
        low, high = sorted((low / 2, 2 * high))
    return cm.ScalarMappable((colors.LogNorm if low > 0 else colors.Normalize)(low, high), colormap)


def add_color_bars(axes: Sequence[Axes], styles: Mapping[str, SolverStyle]) -> None:
    parents = axes if len(axes) > 1 else axes[0]  # tight layout supports only the bar of one axes
    for style in list(styles.values())[::-1]:  # each new bar is placed nearest to `axes`
        if style.color_scale is not None:
            bar = axes[0].figure.colorbar(style.color_scale, ax=parents, aspect=35, pad=0.02)
            bar.set_label(f"{style.name} learning rate".strip(), **PLAIN_TEXT)


def add_legend(
    ax: Axes,
    entries: Sequence[tuple[Any, str]],
    title: str | None = None,
    *,
    spans_figure: bool = False,
) -> None:
    """Add a legend of (artist, label) pairs: below `ax`, if a layout engine makes room for it."""
    if not (named := [entry for entry in entries if entry[1]]):
        return
    owner: Any = ax.figure if spans_figure else ax
    options: dict[str, Any] = {"edgecolor": "none", "fontsize": "small", "title_fontsize": "small"}
    if ax.figure.get_layout_engine() is not None:
        entry_width = _HANDLE_INCHES + _CHARACTER_INCHES * max(len(label) for _, label in named)
        max_column_count = max(int(owner.bbox.width / ax.figure.dpi / entry_width), 1)
        options["ncols"] = math.ceil(len(named) / math.ceil(len(named) / max_column_count))
        below_labels = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 4.5}
        options |= {"loc": "outside lower center"} if spans_figure else below_labels
    for text in owner.legend(*zip(*named, strict=True), title=title, **options).get_texts():
        text.set(**PLAIN_TEXT)


def draw_band(ax: Axes, x: np.ndarray, runs: np.ndarray, color: Any, ceiling: float) -> None:
    """Fill between two quantiles of `runs`, up to `ceiling` where the upper one is not finite."""
    if len(runs) > 1:
        low, high = (compute_quantile(runs, fraction) for fraction in _BAND_QUANTILES)
        high = np.fmin(high, ceiling)
        ax.fill_between(x, np.minimum(low, high), high, color=color, alpha=0.18, linewidth=0)


def describe_bands(run_count: int, has_bands: bool = True) -> str | None:
    """Return a legend title that says what curves and bands summarize."""
    percentages = "–".join(f"{100 * fraction:.0f}" for fraction in _BAND_QUANTILES)
    return None if run_count < 2 else "median" + f" and {percentages}% range" * has_bands


def get_measure(trace: Trace, name: str) -> np.ndarray:
    """Return a field of `trace` for a log scale, raised to its rounding error."""
    values = np.asarray(getattr(trace, name))
    rounding_error = _ROUNDING_COUNT * float(np.finfo(values.dtype).eps)
    if name == "gradient_norm":  # its scale depends on the coordinates
        return np.maximum(values, values[values > 0].min(initial=1), dtype=float)
    return np.maximum(values, rounding_error ** (2 if name == "gap" else 1), dtype=float)


def compute_ceiling(measures: Sequence[np.ndarray]) -> float:
    """Return the upper limit for `measures`, whose last axis is the step."""
    starts = np.concatenate([values[..., 0].ravel() for values in measures])
    return _MAX_RISE * starts[np.isfinite(starts)].max() if np.isfinite(starts).any() else np.inf


def limit_height(ax: Axes, ceiling: float) -> None:
    """End the logarithmic y axis at `ceiling`, if the data reach it."""
    low, high = ax.dataLim.intervaly
    if high >= ceiling > low > 0:
        ax.set_ylim(low / (ceiling / low) ** 0.04, ceiling)


def check_choice(name: str, value: Any, choices: list[Any]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices[:12])) + ", ..." * (len(choices) > 12)
        raise InputError(f"{name} must be one of {listed}, not {value!r}", parameter=name)


def check_traces(traces: Mapping[str, Trace]) -> None:
    if not traces:
        raise InputError("the comparison has no iterative solver to plot", parameter="solvers")


def create_figure(width: float = 7, height: float = 4.6) -> Any:
    pyplot = import_extra("matplotlib.pyplot", "plot")
    return pyplot.figure(figsize=(width, height), layout="constrained")


def prepare_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or new axes, with a light grid and two spines."""
    ax = create_figure().subplots() if ax is None else ax
    ax.grid(color="0.92")
    ax.set_axisbelow(True)
    ax.spines[["top", "right"]].set_visible(False)
    return ax
