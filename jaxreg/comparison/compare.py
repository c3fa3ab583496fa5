"""`compare`: named solvers on the same problems, against the exact optimum and the clock."""

import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, Unpack

import jax
import numpy as np
lazy import optax

from jaxreg.comparison.comparison_result import Comparison, SolverRuns
from jaxreg.comparison.minibatch import prepare_rows
from jaxreg.comparison.recording import Record, Recorder, StoppingRule, pack_reference
from jaxreg.comparison.reference import Scores, solve_problems
from jaxreg.comparison.stopped_fits import build_closed_form_fits
from jaxreg.comparison.sweep import SolverSpec, check_count
from jaxreg.comparison.trace import Trace, build_comparison_request, check_problem_status
from jaxreg.errors import InputError
from jaxreg.fitting.config import ModelOptions, parse_solver
from jaxreg.fitting.validation import InAxes, Request
from jaxreg.runtime.control_flow import is_tracing
from jaxreg.runtime.dispatch import to_numpy
from jaxreg.runtime.dtypes import float64_scope
from jaxreg.runtime.pytree import replace
from jaxreg.runtime.thread_pool import run_in_threads
from jaxreg.solvers.base import ClosedForm, Solver
from jaxreg.solvers.coordinates import Coordinates, CoordinateSystem
from jaxreg.solvers.gradient_descent import GradientDescent
from jaxreg.solvers.iteration import NO_OPTIMUM
from jaxreg.solvers.newton import Newton
from jaxreg.solvers.optax_solver import Optax
from jaxreg.status import has_flag

_MAX_RECORDED_NUMBERS = 2**24
_MAX_REPEATS, _REPEAT_SECONDS = 5, 0.001


@functools.cache
def get_default_solvers() -> Mapping[str, Any]:
    return {
        "closed form": ClosedForm(),
        "gradient descent": GradientDescent(),
        "Newton": Newton(),
        "Adam": Optax(optax.adam, learning_rate=0.01),
        "L-BFGS": Optax(optax.lbfgs()),
    }


def compare(
    X: Any,
    y: Any,
    weights: Any = None,
    *,
    precision: Any = None,
    solvers: Mapping[str, Any] | None = None,
    steps: int | None = None,
    tol: float | None = None,
    coordinates: Coordinates | None = None,
    every: int | None = None,
    in_axes: InAxes | None = None,
    progress: bool = True,
    **options: Unpack[ModelOptions],
) -> Comparison:
    """Run solvers from zero coefficients, or from `init`, and report how each converges.

    The result prints as a table. Divergence is a row of it, not an exception. The other keywords
    are `fit`'s.

    Args:
        solvers: by name, anything that `trace` takes, or `ClosedForm()`. By default the closed
            form, gradient descent, Newton, Adam and L-BFGS.
        steps: the steps that each solver takes, within any `max_steps` of its own. By default it
            takes twice as many as it needs to converge, which shows whether it stays.
        tol, coordinates: for the solvers that do not set their own.
        every: record every so many steps. By default all are, unless they would fill 128 MiB.
        in_axes: the axes of a batch of problems, as in `fit_batch`.
        progress: whether a run of more than two seconds shows a bar on standard error.

    >>> import jaxreg
    >>> solvers = {"exact": jaxreg.ClosedForm(), "Newton": jaxreg.Newton()}
    >>> jaxreg.compare([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], solvers=solvers).columns["status"]
    ['converged', 'converged']
    """
    if is_tracing():
        raise InputError("compare reads a clock, so it cannot be jitted or vmapped; trace can")
    steps = None if steps is None else check_count("steps", steps, 0)
    every = None if every is None else check_count("every", every, 1)
    request = build_comparison_request(X, y, weights, precision, in_axes, options)
    specs = _parse_solvers(solvers, request, tol, coordinates)
    iterative = {name: spec for name, spec in specs.items() if spec is not None}
    data, config, batch = to_numpy(request.arguments)
    with float64_scope():
        solved, row_count = solve_problems(data, config, batch), data.Y.shape[-2]
        check_problem_status(request, solved.problem.status)
        get_reference = functools.cache(functools.partial(pack_reference, solved))
        packed = {name: get_reference(spec.coordinate_system) for name, spec in iterative.items()}
        rows = (
            prepare_rows(data, batch)
            if any(spec.batch_size for spec in iterative.values())
            else None
        )

        def compile_solvers(indices: range) -> dict[str, Recorder]:
            named = map(list(iterative.items()).__getitem__, indices)
            recorders = {name: Recorder(packed[name], rows, spec) for name, spec in named}
            for recorder in recorders.values():
                recorder.replay(0)
            return recorders

        recorders = functools.reduce(dict.__or__, run_in_threads(compile_solvers, len(iterative)))
        runs = {}
        for name, spec in specs.items():
            if spec is None:
                status = build_closed_form_fits(solved).status
                runs[name] = SolverRuns(
                    status, _measure_seconds(lambda: build_closed_form_fits(solved)) / status.size
                )
                continue
            recorder, reference = recorders[name], recorders[name].reference
            record = _record_runs(recorder, spec.solver, steps, every, name if progress else None)
            runs[name] = _time_runs(
                recorder, record, Trace.from_record(record, reference, spec, row_count)
            )
        seconds = _measure_seconds(lambda: solve_problems(data, config, batch))
        references = {name: recorder.reference for name, recorder in recorders.items()}
        references = references or {"": get_reference(CoordinateSystem("standardized")).unpack()}
    noise_features = None if data.noise_features is None else data.noise_features.copy()
    return Comparison(
        runs,
        solved,
        references,
        noise_features,
        data.precision is not None,
        row_count,
        request.names,
        seconds,
    )


def _parse_solvers(
    solvers: Any, request: Request, tol: Any, coordinates: Coordinates | None
) -> dict[str, SolverSpec | None]:
    """Return the solvers with the common settings applied. None is the closed form."""
    model = request.config.model
    if solvers is None:
        solvers = {
            name: s
            for name, s in get_default_solvers().items()
            if isinstance(s, Solver) or model.has_closed_form
        }
    if not isinstance(solvers, Mapping) or not solvers:
        reason = f"solvers must be a dict of names and solvers, not {solvers!r}"
        raise InputError(reason, parameter="solvers")

    def parse(given: Any) -> SolverSpec | None:
        if isinstance(given, ClosedForm):
            parse_solver(given, model)
            return None
        spec = SolverSpec.parse(given, request)
        own = spec.solver
        solver = replace(
            own, tol=tol if own.tol is None else own.tol, coordinates=own.coordinates or coordinates
        )
        parse_solver(solver, model)
        if (
            not np.ndim(tolerance := solver.get_tolerance(request.config.format.dtype))
            == 0
            <= tolerance
        ):
            reason = f"tol must be a number, and at least 0, not {tolerance}"
            raise InputError(reason, parameter="tol")
        return replace(spec, solver=solver)

    return {str(name): parse(solver) for name, solver in solvers.items()}


def _record_runs(
    recorder: Recorder, solver: Solver, steps: int | None, every: int | None, label: str | None
) -> Record:
    status = np.asarray(recorder.reference.status)
    is_skipped = has_flag(status.reshape(status.shape + (1,) * len(recorder.spec.axes)), NO_OPTIMUM)
    limit = steps
    if limit is None or solver.max_steps is not None:
        own_limit = check_count("max_steps", np.asarray(solver.get_max_steps()).item(), 0)
        limit = own_limit if limit is None else min(own_limit, limit)
    limit = 0 if is_skipped.all() else limit
    # Each record contains an iterate, the parameters that it stands for, and the measures.
    record_size = 2 * sum(leaf.size for leaf in jax.tree.leaves(recorder.start.params))
    record_size += len(Scores._fields) * math.prod(recorder.shape)
    every = every or max(math.ceil(limit * record_size / _MAX_RECORDED_NUMBERS), 1)
    rule = _make_stopping_rule(
        np.broadcast_to(is_skipped, recorder.shape), limit, recorder.tol if steps is None else -1
    )
    return recorder.record(limit, every, label, rule)


def _make_stopping_rule(is_skipped: np.ndarray, limit: int, tol: Any) -> StoppingRule:
    """Continue until every run has diverged, or has taken twice the steps that it needed."""
    last_steps = np.where(is_skipped, 0, limit)

    def find_last_step(record: Record) -> int:
        nonlocal last_steps
        steps, distance = record.steps, np.moveaxis(np.asarray(record.scores.distance), 0, -1)
        ends = np.where(distance <= tol, 2 * steps, limit)
        ends = np.where(np.isfinite(distance), ends, steps)
        last_steps = np.minimum(last_steps, ends.min(axis=-1))
        return int(last_steps.max())

    return find_last_step


def _time_runs(recorder: Recorder, record: Record, trace: Trace) -> SolverRuns:
    stop_index = np.asarray(trace.stop_index)
    iterates = np.asarray(record.history.iterates)
    last_iterates = np.take_along_axis(iterates, stop_index[None, ..., None], axis=0)[0]
    step_count = int(trace.steps[stop_index.max()])
    seconds = recorder.step_seconds
    if step_count < recorder.step_count or seconds < _REPEAT_SECONDS:
        seconds = _measure_seconds(lambda: recorder.replay(step_count))
    seconds /= max(step_count, 1) * stop_index.size
    return SolverRuns(
        trace.status, seconds, trace, last_iterates, float(recorder.tol), recorder.spec.batch_size
    )


def _measure_seconds(call: Callable[[], Any]) -> float:
    """Return the duration of a compiled call: the shortest of a few, if it is short."""
    durations: list[float] = []
    while len(durations) < _MAX_REPEATS and sum(durations) < _REPEAT_SECONDS:
        start = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start)
    return min(durations)
