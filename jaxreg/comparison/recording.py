"""Recording runs: under a trace in one loop, and from Python in segments.

A segment has a fixed number of slots, so a new number of steps compiles nothing. After a round of
segments the iterates are scored, progress is shown, and a comparison may stop.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
lazy from tqdm import tqdm

from jaxreg.comparison.reference import Scores, SolvedProblem, build_reference, score_iterates
from jaxreg.comparison.sweep import History, SolverSpec, advance_runs, start_runs
from jaxreg.model.data import RegressionData
from jaxreg.reporting.table import escape_control_characters
from jaxreg.runtime.chunking import round_up_to_power_of_two
from jaxreg.runtime.control_flow import is_tracing
from jaxreg.runtime.host_transfer import PackedTree, get_compiler_options, jit_to_numpy
from jaxreg.runtime.pytree import index_tree
from jaxreg.runtime.thread_pool import run_in_threads
from jaxreg.solvers.coordinates import CoordinateSystem

PROGRESS_DELAY_SECONDS = 2
_MAX_SLOT_COUNT = 1024
_SCORE_BUDGET = 2**20
_MAX_STEPS_PER_SLOT = 16  # on average, so that the progress bar keeps moving
_MAX_ROUND_SECONDS, _CHEAP_SECONDS = 0.5, 0.005


@jax.jit
def pack_reference(solved: SolvedProblem, system: CoordinateSystem) -> PackedTree:
    """Return the reference problem as few arrays, which stay on the device between calls."""
    return PackedTree.pack(build_reference(solved, system))


# An optimizer's state may contain random keys, so it is not packed.
_start_runs = jax.jit(lambda reference, spec: (spec, start_runs(reference.unpack(jnp), spec)))
_advance_runs = jax.jit(
    lambda reference, *arguments: advance_runs(reference.unpack(jnp), *arguments),
    static_argnums=5,
    compiler_options=get_compiler_options(single_core=False),
)
_score_iterates = jit_to_numpy(
    lambda reference, *arguments: score_iterates(reference.unpack(jnp), *arguments),
    single_core=True,
)


class Record(NamedTuple):
    """The recorded steps, which are the first axis of `history` and `scores`."""

    steps: np.ndarray
    history: History
    scores: Scores


class Segment(NamedTuple):
    steps: np.ndarray
    history: History
    """On the device, with more slots than `steps`."""


type StoppingRule = Callable[[Record], int]
"""From the latest part of a record to the step at which to stop."""


class Recorder:
    """The runs of one solver on one reference problem, ready to start."""

    def __init__(
        self, packed_reference: PackedTree, rows: RegressionData | None, spec: SolverSpec
    ) -> None:
        self.packed_reference = packed_reference
        self.spec, self.start = _start_runs(packed_reference, spec.drop_stopping_rule())
        reference = packed_reference.unpack(jnp if is_tracing() else np)
        self.tol = spec.solver.get_tolerance(reference.objective.format.dtype)
        self.tol = self.tol if is_tracing() else np.float64(self.tol)
        self.reference, self.rows = reference, rows if spec.batch_size else None
        self.shape = (*reference.status.shape, *spec.axes.values())
        slot_count = _SCORE_BUDGET / (reference.score_cost * math.prod(self.shape))
        self.slot_count = min(max(round_up_to_power_of_two(slot_count), 2), _MAX_SLOT_COUNT)
        self.step_count, self.step_seconds = 0, 0.0
        """The steps that `record` took, and their duration."""

    def replay(self, step_count: int) -> None:
        """Take the first steps in one call, and score nothing: the work that is to be timed."""
        self._advance(self.start, 0, step_count, max(step_count, 1))

    def record(
        self,
        step_count: int,
        every: int,
        label: str | None,
        stopping_rule: StoppingRule | None = None,
    ) -> Record:
        """Record up to `step_count` steps. With a `label`, a long run shows its progress."""
        if is_tracing():
            steps = _list_recorded_steps(0, step_count, every)
            segment = jnp.array([0, step_count, every], jnp.int32)
            _, history = advance_runs(
                self.reference, self.rows, self.spec, self.start, segment, len(steps)
            )
            scores = score_iterates(self.reference, history.iterates, self.tol, len(steps))
            return Record(steps, history, scores)
        max_length = every * min(
            self.slot_count - 1, max(_MAX_STEPS_PER_SLOT * self.slot_count // every, 1)
        )
        self.step_seconds = 0.0
        runs, first, goal, parts = self.start, 0, step_count, list[Record]()
        with contextlib.ExitStack() as stack:
            progress = None
            while first < goal or not parts:
                # Few steps are wasted if a round at most doubles the run, or if they are cheap.
                growth = 4 if self.step_seconds < _CHEAP_SECONDS else 2
                end = max(growth * first, every * max(self.slot_count // 16, 2))
                end = min(end, goal) if stopping_rule else goal
                segments, start_seconds = list[Segment](), self.step_seconds
                while not segments or (
                    first < end and self.step_seconds - start_seconds < _MAX_ROUND_SECONDS
                ):
                    last = min(first + max_length, end)
                    runs, history = self._advance(runs, first, last, every)
                    segments.append(Segment(_list_recorded_steps(first, last, every), history))
                    first = last
                parts.append(self._score(segments))
                goal = min(stopping_rule(parts[-1]), step_count) if stopping_rule else goal
                if label is not None and first < goal and self.step_seconds >= _MAX_ROUND_SECONDS:
                    progress = progress or stack.enter_context(_open_progress(label, step_count))
                    progress.update(first - progress.n)
        self.step_count, record = first, parts[0]
        if len(parts) > 1:
            record = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
        return record if first == goal else index_tree(record, record.steps <= goal)

    def _advance(self, runs: Any, *segment: int) -> tuple[Any, History]:
        start = time.perf_counter()
        runs, history = _advance_runs(
            self.packed_reference,
            self.rows,
            self.spec,
            runs,
            np.array(segment, np.int32),
            self.slot_count,
        )
        history.evaluation_counts.block_until_ready()
        self.step_seconds += time.perf_counter() - start
        return runs, history

    def _score(self, segments: list[Segment]) -> Record:
        """Return the record of consecutive segments. Each repeats the last step before it."""
        ends = list(itertools.accumulate(len(segment.steps) - 1 for segment in segments))
        arrays: dict[int, np.ndarray] = {}

        def score_segments(indices: range) -> Any:
            for index in indices:
                steps, history = segments[index]
                scores = _score_iterates(
                    self.packed_reference, history.iterates, self.tol, np.int32(len(steps))
                )
                leaves, structure = jax.tree.flatten(Record(steps, history, scores))
                rows = slice(ends[index] + 1 - len(steps), ends[index] + 1)
                for i, leaf in enumerate(leaves):
                    array = arrays.setdefault(
                        i, np.empty((ends[-1] + 1, *leaf.shape[1:]), leaf.dtype)
                    )
                    array[rows] = np.asarray(leaf)[: len(steps)]
            return structure

        # Several targets make batched LAPACK calls, which can deadlock from several threads.
        if self.reference.optimum.offset.shape[-1] > 1:
            structure = score_segments(range(len(segments)))
        else:
            structure = run_in_threads(score_segments, len(segments))[0]
        record = structure.unflatten([arrays[i] for i in range(len(arrays))])
        return record if segments[0].steps[0] == 0 else index_tree(record, slice(1, None))


def _open_progress(label: str, step_count: int) -> Any:
    description = escape_control_characters(label)
    return tqdm(
        total=step_count, desc=description, unit="step", delay=PROGRESS_DELAY_SECONDS, leave=False
    )


def _list_recorded_steps(first: int, last: int, every: int) -> np.ndarray:
    return np.minimum(np.arange(first, last + every, every), last).astype(np.int32)
