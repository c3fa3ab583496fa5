"""`trace`: every step of a solver, measured against the exact optimum."""

from typing import Any, Unpack

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxreg.comparison import plots
from jaxreg.comparison.minibatch import prepare_rows
from jaxreg.comparison.recording import Record, Recorder, pack_reference
from jaxreg.comparison.reference import (
    ReferenceProblem,
    Scores,
    solve_problems,
)
from jaxreg.comparison.run_axes import broadcast_steps, get_run_labels
from jaxreg.comparison.sweep import SolverSpec, check_count
from jaxreg.errors import InputError
from jaxreg.fitting.batch import Batch
from jaxreg.fitting.config import FitConfig, ModelOptions
from jaxreg.fitting.status_checks import check_data_status
from jaxreg.fitting.validation import InAxes, Request, build_request
from jaxreg.model.data import RegressionData
from jaxreg.model.params import Params
from jaxreg.runtime.control_flow import is_tracing
from jaxreg.runtime.dispatch import dispatch, to_numpy
from jaxreg.runtime.host_transfer import make_writable
from jaxreg.runtime.pytree import pytree, static
from jaxreg.runtime.versioned_state import public
from jaxreg.solvers.coordinates import Coordinates
from jaxreg.solvers.iteration import NO_OPTIMUM
from jaxreg.status import Status, has_flag

_MEASURE_NAMES = "objective", "gap", "gradient_norm", "coef_error", "noise_error", "error"


@public
@pytree
class Trace:
    """The start of a run, then each recorded step.

    Several runs have leading axes: problems, learning rates and keys, where there are several.

    Attributes:
        steps: the number of each recorded step, which all runs share.
        params: the iterates, in the caller's units.
        objective: `map_objective` over all rows, divided by the sum of the weights.
        gap: `objective` minus its minimum. It stays accurate far below the objective's rounding.
        gradient_norm: the norm of the gradient over all rows, in the solver's coordinates.
        coef_error: the distance of the fitted values from the optimum's, as a fraction of the
            targets' standard deviation.
        noise_error: the relative distance of the noise variance from the optimum's.
        error: the larger of those two.
        evaluations: objective evaluations so far, those of line searches included.
        passes: passes over the rows so far. Steps on the factor take none.
        arrival: the first recorded step within the solver's `tol` of a minimum, or -1.
        stop_index: the record at which `fit` would stop: at `arrival`, divergence or the end.
        status: the flags of a fit that stopped there.
        optimum: the parameters that the run is measured against.
        learning_rate: the solver's rate or rates, if it was given any. After
            `select_best_rates` on a batch, it has one element per problem.
        coordinates: the variables that the solver optimized.
        axes: the names of the leading axes: some of "problem", "learning rate" and "seed".
    """

    steps: Int[Array, " t"]
    params: Params
    objective: Float[Array, "*runs t"]
    gap: Float[Array, "*runs t"]
    gradient_norm: Float[Array, "*runs t"]
    coef_error: Float[Array, "*runs t"]
    noise_error: Float[Array, "*runs t"]
    error: Float[Array, "*runs t"]
    evaluations: Int[Array, "*runs t"]
    passes: Float[Array, "*runs t"]
    arrival: Int[Array, "*runs"]
    stop_index: Int[Array, "*runs"]
    status: Int[Array, "*runs"]
    optimum: Params
    learning_rate: Array | None
    coordinates: Coordinates = static()
    axes: tuple[str, ...] = static()

    @classmethod
    def from_record(
        cls, record: Record, reference: ReferenceProblem, spec: SolverSpec, row_count: int
    ) -> Trace:
        """Only operators are used, so that a NumPy record of a new length compiles nothing."""
        steps, run_ndim = record.steps, record.scores.gap.ndim - 1

        def move_step_axis(leaf: Any) -> Any:
            return leaf.transpose(*range(1, run_ndim + 1), 0, *range(run_ndim + 1, leaf.ndim))

        scores = Scores._make(jax.tree.map(move_step_axis, record.scores))
        evaluations = move_step_axis(record.history.evaluation_counts)
        stops = (scores.outcome != Status.MAX_STEPS.value) | (steps == steps[-1])
        stop_index = stops.argmax(-1).astype(np.int32)
        is_stop = stop_index[..., None] == np.arange(len(steps), dtype=np.int32)
        outcome = (scores.outcome * is_stop).sum(-1)
        has_converged = ~has_flag(outcome, Status.MAX_STEPS | Status.DIVERGED)
        shared_status = reference.status.reshape(reference.status.shape + (1,) * len(spec.axes))
        reads_rows = reference.objective.problem.rows is not None
        rows_per_evaluation = spec.batch_size or row_count * reads_rows
        return cls(
            steps,  # type: ignore[arg-type]
            *scores[:-2],
            evaluations=evaluations,
            passes=evaluations.astype(scores.gap.dtype) * (rows_per_evaluation / row_count),
            arrival=(((steps * is_stop).sum(-1) + 1) * has_converged - 1).astype(np.int32),
            stop_index=stop_index,
            status=(shared_status | outcome * ~has_flag(shared_status, NO_OPTIMUM)).astype(
                np.int32
            ),
            optimum=reference.optimum_params,
            learning_rate=None if spec.learning_rate is None else spec.learning_rate.copy(),
            coordinates=reference.objective.coordinates,
            axes=("problem",) * reference.status.ndim + tuple(spec.axes),
        )

    @property
    def columns(self) -> dict[str, list[Any]]:
        """One row per run and recorded step, as plain lists that any data frame takes."""
        steps = broadcast_steps(self)
        arrays = {name: labels[..., None] for name, labels in get_run_labels(self).items()}
        arrays["steps"] = steps
        arrays |= {name: getattr(self, name) for name in ("evaluations", "passes", *_MEASURE_NAMES)}
        return {
            name: np.broadcast_to(values, steps.shape).ravel().tolist()
            for name, values in arrays.items()
        }

    def plot(
        self, x: str = "steps", y: str = "gap", *, panels: plots.Panels = False, ax: Any = None
    ) -> Any:
        """Draw a measure against "steps", "evaluations" or "passes", like `Comparison.plot`."""
        return plots.plot_convergence({"": self}, None, x, y, ax, panels)

    def __repr__(self) -> str:
        return (
            f"Trace(shape={np.shape(self.gap)}, axes={self.axes}, coordinates={self.coordinates!r})"
        )


@pytree
class Schedule:
    step_count: int = static()
    every: int = static()
    label: str | None = static()


def trace(
    X: Any,
    y: Any,
    weights: Any = None,
    *,
    precision: Any = None,
    solver: Any,
    steps: int = 200,
    every: int = 1,
    in_axes: InAxes | None = None,
    progress: bool = True,
    **options: Unpack[ModelOptions],
) -> Trace:
    """Take `steps` steps from zero coefficients, or from `init`, and measure each.

    Divergence is recorded, not raised. The function can be jitted and vmapped. The other keywords
    are `fit`'s.

    Args:
        solver: a `Solver`, an optax optimizer or a `MiniBatch`. Its coordinates are standardized
            unless it names others. A vector as its `learning_rate` gives one run per rate.
        every: record every so many steps, and the last.
        in_axes: the axes of a batch of problems, as in `fit_batch`.
        progress: whether a run of more than two seconds shows a bar on standard error.

    >>> import jaxreg
    >>> run = jaxreg.trace([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], solver=jaxreg.Newton(), steps=10)
    >>> print(run.params.coef[[0, -1], 0].round(6), run.gap[-1] < 1e-25)
    [0.  0.8] True
    """
    schedule = Schedule(
        check_count("steps", steps, 0),
        check_count("every", every, 1),
        "trace" if progress else None,
    )
    request = build_comparison_request(X, y, weights, precision, in_axes, options)
    result = dispatch(
        _record_trace, *request.arguments, SolverSpec.parse(solver, request), schedule
    )
    if not is_tracing():
        check_problem_status(request, result.status)
    return make_writable(result)


def build_comparison_request(
    X: Any, y: Any, weights: Any, precision: Any, in_axes: InAxes | None, options: ModelOptions
) -> Request:
    if "solver" in options:
        raise TypeError("unexpected keyword argument 'solver'; pass solvers={'name': solver}")
    if in_axes is None and getattr(X, "ndim", 0) == 3:
        raise InputError(f"X has shape {X.shape}; for a batch, pass in_axes=0", parameter="X")
    request = build_request(X, y, weights, precision, options, in_axes=in_axes, allows_dual=False)
    if request.batch is not None and request.batch.size == 0:
        raise InputError("the mapped axes contain no problems", parameter="in_axes")
    return request


def check_problem_status(request: Request, status: Any) -> None:
    """Raise what `fit` raises for invalid data. In a batch, the flags are enough."""
    if request.batch is None:
        check_data_status(
            Status(int(to_numpy(status).flat[0])), request.data, request.config.model, request.names
        )


def _record_trace(
    data: RegressionData,
    config: FitConfig,
    batch: Batch | None,
    spec: SolverSpec,
    schedule: Schedule,
) -> Trace:
    reference = pack_reference(solve_problems(data, config, batch), spec.coordinate_system)
    recorder = Recorder(reference, prepare_rows(data, batch) if spec.batch_size else None, spec)
    record = recorder.record(schedule.step_count, schedule.every, schedule.label)
    return Trace.from_record(record, recorder.reference, spec, data.Y.shape[-2])
