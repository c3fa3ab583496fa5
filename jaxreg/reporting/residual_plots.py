"""Residual and Q-Q plots."""

from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxreg.errors import InputError
from jaxreg.reporting.table import escape_control_characters
from jaxreg.runtime.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_QUANTILES = 4000  # more points than this add nothing to a curve, if its ends are all drawn
_MAX_VECTOR_POINTS = 10_000


def plot_residuals(
    fitted: Any, residuals: Any, target: int, names: tuple[str, ...] | None
) -> Figure:
    """Draw each row of positive weight as one point, however many times it counts."""
    if fitted.ndim > 2:
        raise InputError("plot takes one fit; use infer(fits[i], X[i], y[i]).plot()")
    m = fitted.shape[1]
    if not isinstance(target, int | np.integer) or not -m <= target < m:
        raise InputError(f"target must be a column of y, from 0 to {m - 1}, not {target!r}")
    fitted, residuals = (np.asarray(a)[:, target] for a in (fitted, residuals))
    is_drawn = np.isfinite(residuals)
    fitted, residuals = fitted[is_drawn], residuals[is_drawn]

    pyplot = import_extra("matplotlib.pyplot", "plot")
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 4), sharey=True, layout="constrained")
    left.plot(fitted, residuals, ".", alpha=0.6, rasterized=len(fitted) > _MAX_VECTOR_POINTS)
    left.axhline(0, color="gray", linewidth=1)
    left.set(title="Residuals", xlabel="Fitted value", ylabel="Standardized residual")
    right.plot(*_select_quantiles(residuals), ".", alpha=0.6)
    right.axline((0, 0), slope=1, color="gray", linewidth=1)
    right.set(title="Normal Q-Q", xlabel="Normal quantile")
    if names:
        figure.suptitle(escape_control_characters(names[target]), parse_math=False, usetex=False)
    return figure


def _select_quantiles(residuals: np.ndarray) -> tuple[list[float], np.ndarray]:
    n, ranks = len(residuals), np.arange(len(residuals))
    from_end = np.minimum(ranks, n - 1 - ranks)
    ranks = ranks[(from_end < _MAX_QUANTILES // 2) | (ranks % (n // _MAX_QUANTILES + 1) == 0)]
    return [NormalDist().inv_cdf(p) for p in (ranks + 0.5) / n], np.sort(residuals)[ranks]
