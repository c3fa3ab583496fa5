"""What `select_ridge` returns."""

from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxreg.errors import InputError
from jaxreg.fitting.fit_result import Fit
from jaxreg.reporting.table import Table
from jaxreg.runtime.dispatch import dispatch, forbid_derivatives
from jaxreg.runtime.extras import import_extra
from jaxreg.runtime.pytree import pytree, static
from jaxreg.runtime.versioned_state import public

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Criterion = Literal["loo", "gcv", "kfold", "evidence"]

_SCORE_NAMES = {
    "loo": "leave-one-out mean squared error",
    "gcv": "generalised cross-validation error",
    "kfold": "k-fold mean squared error",
    "evidence": "negative log evidence",
}


@public
@pytree
class RidgeSelection:
    """The best ridge, and the curve that it was chosen from. It prints as a table.

    Attributes:
        fit: the fit at `penalty`.
        penalty: the best λ. It has an axis of groups with `feature_groups`, and a last axis of
            targets with `per_target`.
        penalties: the k values of λ that were tried. With `feature_groups`, only the best: k is 1.
        scores: their scores, of shape (k,), or (k, m) per target. The lowest is the best.
        effective_df: the trace of each one's hat matrix, intercept included.
        at_edge: whether `penalty` is at an end of the grid, so that a better one may lie beyond.
        whole_rows: whether a row is one observation, whatever its weight, and not that many.
        converged: with `feature_groups`, whether the search reached a minimum. Otherwise None.
    """

    fit: Fit
    penalty: Array
    penalties: Float[Array, "... k"]
    scores: Float[Array, "... k"]
    effective_df: Float[Array, "... k"]
    at_edge: Array
    whole_rows: Array
    factors: tuple[Array, Array, Array] | None
    """The path's principal axes, filter factors and least-squares coordinates."""
    criterion: Criterion = static()
    converged: Array | None = None
    group_labels: tuple[Any, ...] | None = static(default=None)

    @property
    def groups(self) -> np.ndarray | None:
        """With `feature_groups`, the distinct labels in the order of `penalty`."""
        return None if self.group_labels is None else np.array(self.group_labels)

    @property
    def path(self) -> Array:
        """The coefficients at every penalty, of shape (k, p) or (k, p, m)."""
        if self.factors is None:
            batch_axes = (slice(None),) * np.ndim(self.whole_rows)
            return self.fit.coef[*batch_axes, None]
        path = dispatch(_multiply_factors, *forbid_derivatives("RidgeSelection.path", self.factors))
        return path[..., 0] if self.fit.coef.ndim < self.factors[2].ndim else path

    def table(self) -> Table:
        """Return the curve, or if each target or group has its own penalty, those."""
        if self.group_labels is not None:
            return self._tabulate_groups()
        penalties, scores, df = self._get_curve()
        best = np.argmax(penalties[:, None] == np.ravel(self.penalty), axis=0)
        data: dict[str, Any] = {"penalty": penalties, "score": scores, "effective_df": df}
        if scores.ndim == 1:
            notes = [f"Best penalty {self.penalty:.6g}, with score {scores[best[0]]:.6g}"]
        else:
            targets = self.fit.names.targets or [f"y{i}" for i in range(len(best))]
            data = {"target": targets, "penalty": penalties[best]}
            data |= {"score": scores[best, np.arange(len(best))], "effective_df": df[best]}
            data, notes = data | {"at_edge": np.asarray(self.at_edge)}, []
        return self._build_table(data, notes)

    def _tabulate_groups(self) -> Table:
        penalty, scores, df = (values[0] for values in self._get_curve())
        data: dict[str, Any] = {"group": np.repeat(list(map(str, self.groups)), scores.size)}  # type: ignore[arg-type]
        notes = []
        if scores.ndim:
            targets = self.fit.names.targets or [f"y{i}" for i in range(scores.size)]
            data |= {"target": list(targets) * len(penalty), "score": np.tile(scores, len(penalty))}
        else:
            notes.append(f"Score {scores:.6g}, with effective_df {df:.6g}")
        if not np.all(self.converged):
            notes.append("The search did not converge")
        data |= {"penalty": penalty.ravel(), "at_edge": np.ravel(self.at_edge)}
        return self._build_table(data, notes)

    def _build_table(self, data: dict[str, Any], notes: list[str]) -> Table:
        if self.whole_rows:
            notes.append("Weights: each row is one observation, whatever its weight")
        if np.any(self.at_edge) and self.group_labels is None:
            notes.append("A best penalty is at an end of the grid")
        return Table(f"Ridge penalty by {_SCORE_NAMES[self.criterion]}", data, notes)

    def plot(self) -> Figure:
        """Draw the scores against the penalties, with the best marked; or each group's λ."""
        penalties, scores, _ = self._get_curve()
        figure, axes = import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")
        if self.group_labels is not None:
            axes.plot(list(map(str, self.group_labels)), penalties[0], "o")
            axes.set(xlabel="Feature group", ylabel="Penalty λ", yscale="log")
            return figure
        order, positive = np.argsort(penalties), penalties[penalties > 0]
        axes.plot(penalties[order], scores[order], linewidth=1.5 if scores.ndim == 1 else 0.8)
        lowest = np.where(np.isfinite(scores), scores, np.inf).min(axis=0)
        axes.plot(np.asarray(self.penalty), lowest, "o", color="black", label="best")
        if len(positive) == len(penalties):
            axes.set_xscale("log")
        elif len(positive):
            axes.set_xscale("symlog", linthresh=positive.min())
        axes.set(xlabel="Penalty λ", ylabel=_SCORE_NAMES[self.criterion].capitalize())
        axes.legend()
        return figure

    def __repr__(self) -> str:
        is_traced = isinstance(self.penalty, jax.core.Tracer)
        is_array = hasattr(self.penalties, "dtype") and not is_traced
        if is_array and self.whole_rows.ndim == 0:
            return repr(self.table())
        return f"RidgeSelection(penalty={self.penalty!r}, ...)"

    def _repr_html_(self) -> str | None:
        return self.table()._repr_html_() if self.whole_rows.ndim == 0 else None

    def _get_curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if self.whole_rows.ndim:
            raise InputError("a batch of selections has no one curve; index its leaves first")
        return np.asarray(self.penalties), np.asarray(self.scores), np.asarray(self.effective_df)


def round_selection(selection: RidgeSelection, dtype: np.dtype) -> RidgeSelection:
    """Return a float64 `selection` in `dtype`. NumPy arrays stay NumPy arrays."""
    return jax.tree.map(lambda a: a.astype(dtype) if a.dtype.kind == "f" else a, selection)


def _multiply_factors(axes: Array, filter_factors: Array, coordinates: Array) -> Array:
    if coordinates.shape[-1] == 1:  # one product serves all penalties
        return ((filter_factors * coordinates.mT) @ axes.mT)[..., None]
    return axes[..., None, :, :] @ (filter_factors[..., None] * coordinates[..., None, :, :])
