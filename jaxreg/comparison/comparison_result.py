"""What `compare` returns, and its tables."""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxreg.comparison import plots
from jaxreg.comparison.reference import ReferenceProblem, SolvedProblem
from jaxreg.comparison.run_axes import (
    AXIS_NAMES,
    compute_quantile,
    get_run_labels,
    take_rate_axis,
    take_rates,
)
from jaxreg.comparison.stopped_fits import build_closed_form_fits, build_stopped_fits
from jaxreg.comparison.trace import Trace
from jaxreg.comparison.tuning import find_best_rates, find_grid_edges
from jaxreg.fitting.fit_result import Fit
from jaxreg.model.names import Names
from jaxreg.reporting.table import Table
from jaxreg.runtime.dtypes import float64_scope
from jaxreg.runtime.host_transfer import make_writable
from jaxreg.runtime.pytree import replace
from jaxreg.runtime.versioned_state import public, register_private_type
from jaxreg.solvers.iteration import NO_OPTIMUM
from jaxreg.status import FAILED, Status, has_flag

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_OPTIONAL_COLUMNS = *AXIS_NAMES, "grid edge"
_FORMATS = {"steps": ".0f", "evaluations": ".0f", "passes": ".4g", "ms": ".3f"}
_FORMATS |= {"learning rate": ".3g", "final error": ".1e"}


@register_private_type
@dataclasses.dataclass(frozen=True)
class SolverRuns:
    """The runs of one solver. The closed form has only a status and a duration."""

    status: Any
    seconds: float
    """For one step of one run, or for one closed form."""
    trace: Trace | None = None
    last_iterates: Any = None
    tol: float | None = None
    batch_size: int | None = None
    grid_edges: Any = None
    """If the rates were selected from a sweep: "smallest", "largest" or None, per problem."""

    def select_best_rates(self, has_optimum: np.ndarray) -> SolverRuns:
        if self.trace is None or "learning rate" not in self.trace.axes:
            return self
        rate_index = find_best_rates(self.trace)
        edges = find_grid_edges(self.trace.learning_rate, rate_index)
        edges[~has_optimum] = None
        trace = take_rates(self.trace, rate_index)
        last_iterates = take_rate_axis(self.last_iterates, rate_index)
        return dataclasses.replace(
            self, status=trace.status, trace=trace, last_iterates=last_iterates, grid_edges=edges
        )


@public
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """How each solver performed. It prints as `table`.

    Attributes:
        reduction_seconds: the time to reduce the rows to the factor, which all solvers share.
    """

    _runs: dict[str, SolverRuns]
    _solved: SolvedProblem
    _references: dict[str, ReferenceProblem]
    _noise_features: Any
    _has_precision: bool
    _row_count: int
    _names: Names
    reduction_seconds: float

    @property
    def traces(self) -> dict[str, Trace]:
        """The steps of each iterative solver."""
        return {name: runs.trace for name, runs in self._runs.items() if runs.trace is not None}

    @functools.cached_property
    def fits(self) -> dict[str, Fit]:
        """Each solver's result, where `fit` would have stopped it.

        If it never converged, the estimates are NaN and `last_iterate` is where it ended.
        """
        with float64_scope():
            return {name: self._build_fits(name) for name in self._runs}

    @property
    def columns(self) -> dict[str, list[Any]]:
        """One row per run, as plain lists that any data frame takes.

        "steps", "evaluations", "passes" and "seconds" count up to the run's convergence, or else to
        its end. "error" is the distance from the optimum there, and "final error" at the last step.
        """
        return Table("", _transpose_rows(list(self._list_rows()))).columns

    @property
    def table(self) -> Table:
        """One row per solver and swept learning rate, with medians over problems and seeds."""
        groups = collections.defaultdict(list)
        for row in self._list_rows():
            is_tuned = self._runs[row["solver"]].grid_edges is not None
            groups[row["solver"], is_tuned or repr(row["learning rate"])].append(row)
        columns = _transpose_rows([_summarize_rows(rows) for rows in groups.values()])
        if not any(columns["passes"]):
            del columns["passes"]
        has_medians = any(len(rows) > 1 for rows in groups.values())
        return Table(self._format_title(), columns, list(self._list_notes(has_medians)), _FORMATS)

    def select_best_rates(self) -> Comparison:
        """Return the comparison with each sweep reduced to its best learning rate per problem.

        The best rate converges in the fewest steps or, if none converges, ends with the least gap.
        Both are medians over seeds. A best rate that is the smallest or largest of its sweep causes
        a `UserWarning`, a note in the table, and a value in the "grid edge" column.

        >>> import jaxreg
        >>> solvers = {"descent": jaxreg.GradientDescent(learning_rate=[0.01, 0.3, 30])}
        >>> sweep = jaxreg.compare([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], solvers=solvers, steps=200)
        >>> sweep.select_best_rates().columns["learning rate"]
        [0.3]
        """
        return self._tune_solvers()

    def plot(
        self, x: str = "steps", y: str = "gap", *, panels: plots.Panels = False, ax: Any = None
    ) -> Any:
        """Draw the gap, or another measure of `Trace`, with bands over problems and seeds.

        Args:
            x: "steps", "evaluations", "passes" or "time".
            panels: True, or a title per problem, to draw each problem on its own axes. The result
                is then a vector of axes.
            ax: the matplotlib axes to draw on; with `panels`, one per problem.
        """
        return plots.plot_convergence(self.traces, self._step_seconds, x, y, ax, panels)

    def plot_profile(self, cost: str = "steps", *, ax: Axes | None = None) -> Axes:
        """Draw Dolan and Moré's performance profile, with each sweep at its best rates.

        A solver's curve is the fraction of problems on which it converges within τ times the least
        `cost` of any solver: "steps", "evaluations", "passes" or "time", by the median over seeds.
        """
        traces = self._tune_solvers().traces
        return plots.plot_profile(traces, self._step_seconds, self._has_optimum, cost, ax)

    def plot_sweep(self, y: str = "gap", *, ax: Axes | None = None) -> Axes:
        """Draw the final gap or "error", or the "steps" to converge, against the learning rate."""
        return plots.plot_sweep(self.traces, y, ax)

    def plot_paths(self, feature: int | str = 0, *, ax: Axes | None = None) -> Axes:
        """Draw each solver's path in one coefficient and log σ², over the objective's contours.

        For several starting points, pass `compare` a batched `init` and `in_axes={"init": 0}`.
        """
        return plots.plot_paths(
            self.traces, self._references[min(self._references)], self._names.features, feature, ax
        )

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> str:
        return self.table._repr_html_()

    @property
    def _step_seconds(self) -> dict[str, float]:
        return {name: runs.seconds for name, runs in self._runs.items()}

    @property
    def _has_optimum(self) -> np.ndarray:
        return np.asarray(~has_flag(np.asarray(self._solved.solution.status), NO_OPTIMUM))

    def _tune_solvers(self) -> Comparison:
        """Select the rates, and warn the caller of a public method about those at a grid edge."""
        tuned = {
            name: runs.select_best_rates(self._has_optimum) for name, runs in self._runs.items()
        }
        for name, runs in tuned.items():
            if runs is not self._runs[name]:
                for message in _describe_grid_edges(name, runs):
                    warnings.warn(message, stacklevel=3)
        return dataclasses.replace(self, _runs=tuned)

    def _build_fits(self, name: str) -> Fit:
        runs = self._runs[name]
        if (trace := runs.trace) is None:
            fit = build_closed_form_fits(self._solved)
        else:
            fit = build_stopped_fits(
                self._references[name],
                runs.last_iterates,
                trace.status,
                trace.steps[trace.stop_index],
            )
        shape, model, features = fit.status.shape, fit.model, self._noise_features
        if features is not None:
            features = np.expand_dims(features, tuple(range(features.ndim - 2, len(shape))))
            features = np.broadcast_to(features, shape + features.shape[-2:])
            model = replace(model, noise=model.noise.replace_row_features(features))
        return replace(
            make_writable(fit),
            model=model,
            names=self._names,
            has_precision=np.full(shape, self._has_precision)[()],
        )

    def _list_rows(self) -> Iterator[dict[str, Any]]:
        for name, runs in self._runs.items():
            cost = "factor" if self._solved.problem.rows is None else "rows"
            cost = f"{runs.batch_size} rows" if runs.batch_size else cost
            shape = np.shape(runs.status)
            measures = (
                _measure_closed_form(runs)
                if runs.trace is None
                else _measure_trace(runs, self._solved.solution.status)
            )
            measures = {key: np.broadcast_to(values, shape) for key, values in measures.items()}
            for index in np.ndindex(shape):
                row = (
                    {"solver": name}
                    | dict.fromkeys(_OPTIONAL_COLUMNS)
                    | {"status": _describe_status(runs.status[index])}
                )
                yield (
                    row | {key: values[index] for key, values in measures.items()} | {"cost": cost}
                )

    def _format_title(self) -> str:
        *batch_shape, p, m = self._solved.problem.reduced.coef.shape
        sizes = [(self._row_count, "row"), (p, "feature")] + [(m, "target")] * (m > 1)
        title = ", ".join(f"{count:,} {noun}{'s' * (count != 1)}" for count, noun in sizes)
        title += f", {self._solved.format.dtype}"
        return f"{batch_shape[0]:,} problems of {title}" if batch_shape else title

    def _list_notes(self, has_medians: bool) -> Iterator[str]:
        if tolerances := sorted({runs.tol for runs in self._runs.values() if runs.tol is not None}):
            listed = " or ".join(f"{tol:.2g}" for tol in tolerances)
            yield f"Counts and times run until within {listed} of the optimum, or else to the end."
        if strides := {int(t.steps[1]) for t in self.traces.values() if len(t.steps) > 2} - {1}:
            yield f"Measured steps are up to {max(strides):,} steps apart."
        if has_medians:
            yield "Numbers are medians over problems and seeds."
        tuned = {name: runs for name, runs in self._runs.items() if runs.grid_edges is not None}
        if tuned:
            scope = " for each problem" * self._has_optimum.ndim
            yield f"The learning rate is the best of a sweep{scope}: {', '.join(tuned)}."
        for name, runs in tuned.items():
            yield from (
                f"{text[0].upper()}{text[1:]}." for text in _describe_grid_edges(name, runs)
            )
        if tuned or any(trace.axes for trace in self.traces.values()):
            yield "Runs that were vectorised together share their time."
        milliseconds = 1000 * self.reduction_seconds
        yield f"Times exclude compilation, scoring, and {milliseconds:.3f} ms to reduce the rows."


def _describe_grid_edges(name: str, runs: SolverRuns) -> Iterator[str]:
    trace: Any = runs.trace
    for edge in ("smallest", "largest"):
        if (is_at_edge := np.asarray(runs.grid_edges == edge)).any():
            rate = np.asarray(trace.learning_rate)[is_at_edge][0]
            scope = f" on {is_at_edge.sum()} of {is_at_edge.size} problems" * is_at_edge.ndim
            yield (
                f"the best learning_rate of {name!r}{scope} is at the edge of the grid: "
                f"{rate:.3g} is the {edge} rate in the sweep"
            )


def _measure_closed_form(runs: SolverRuns) -> dict[str, Any]:
    error = np.where(has_flag(runs.status, FAILED), np.nan, 0)
    indices = {"problem": np.arange(len(error))} if error.ndim else {}
    counts = {"steps": 0, "evaluations": 0, "passes": 0.0, "seconds": runs.seconds}
    return (
        indices
        | counts
        | dict.fromkeys(("error", "final error", "final gap"), error)
        | {"coordinates": None}
    )


def _measure_trace(runs: SolverRuns, problem_status: Any) -> dict[str, Any]:
    trace: Any = runs.trace
    run_axes = (1,) * (len(trace.axes) - problem_status.ndim)
    is_skipped = has_flag(np.reshape(problem_status, problem_status.shape + run_axes), NO_OPTIMUM)
    stop_index = np.where(is_skipped, 0, trace.stop_index)

    def take_at_stop(values: Any) -> np.ndarray:
        return np.take_along_axis(values, stop_index[..., None], axis=-1)[..., 0]

    indices = get_run_labels(trace)
    if runs.grid_edges is not None:
        indices["grid edge"] = runs.grid_edges.reshape(np.shape(is_skipped))
    counts = {
        "steps": trace.steps[stop_index],
        "evaluations": take_at_stop(trace.evaluations),
        "passes": take_at_stop(trace.passes),
        "seconds": trace.steps[stop_index] * runs.seconds,
    }
    errors = {
        "error": take_at_stop(trace.error),
        "final error": trace.error[..., -1],
        "final gap": trace.gap[..., -1],
    }
    # Like `fit`, every solver returns the closed form for an exact fit.
    errors = {
        key: np.where(is_skipped, _measure_closed_form(runs)[key], values)
        for key, values in errors.items()
    }
    return indices | counts | errors | {"coordinates": trace.coordinates}


def _describe_status(status: Any) -> str:
    flags = Status(int(status))
    words = [str(flag.name).lower().replace("_", " ") for flag in flags]
    return ", ".join(["converged"] * (flags in Status.RANK_DEFICIENT) + words)


def _summarize_rows(rows: list[dict[str, Any]]) -> dict[str, Any]:
    def compute_median(key: str) -> float:
        return float(compute_quantile(np.array([row[key] for row in rows], float), 0.5))

    counts = collections.Counter(row["status"] for row in rows).most_common()
    status = "; ".join(
        f"{words} ({count}/{len(rows)})" if len(rows) > 1 else words for words, count in counts
    )
    return (
        {"solver": rows[0]["solver"]}
        | {"learning rate": rows[0]["learning rate"] and compute_median("learning rate")}
        | {"status": status}
        | {key: compute_median(key) for key in ("steps", "evaluations", "passes")}
        | {"ms": 1000 * compute_median("seconds"), "final error": compute_median("final error")}
        | {key: rows[0][key] for key in ("coordinates", "cost")}
    )


def _transpose_rows(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Return the rows as columns, without the axes that none of them has."""
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    unused = {
        key for key in _OPTIONAL_COLUMNS if all(value is None for value in columns.get(key, ()))
    }
    return {key: values for key, values in columns.items() if key not in unused}
