"""The runs of one solver over problems, learning rates and seeds, with their iterates recorded."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxreg.comparison.minibatch import MiniBatch, draw_row_indices, take_sample
from jaxreg.comparison.reference import ReferenceProblem
from jaxreg.errors import InputError
from jaxreg.fitting.config import check_limits, parse_solver
from jaxreg.fitting.validation import Request
from jaxreg.runtime.control_flow import is_tracing
from jaxreg.runtime.dispatch import to_numpy
from jaxreg.runtime.pytree import index_tree, pytree, replace, static, update_tree
from jaxreg.solvers.base import Solver
from jaxreg.solvers.coordinates import CoordinateSystem
from jaxreg.solvers.iteration import Run

_ROWS_PER_DRAW = 2**13
_MAX_COUNT = 2**30


def check_count(name: str, value: Any, minimum: int) -> int:
    """Return `value` as a count that fits the loop's 32-bit counter."""
    if not isinstance(value, numbers.Integral) or not minimum <= int(value) < _MAX_COUNT:
        reason = f"{name} must be a whole number from {minimum} to 2**30 - 1, not {value!r}"
        raise InputError(reason, parameter=name)
    return int(value)


@pytree
class SolverSpec:
    """A solver, and the learning rates and keys that it runs with. Each may be a vector."""

    solver: Solver
    learning_rate: Array | None
    key_data: Array | None
    key_impl: Any = static()
    batch_size: int | None = static()

    @classmethod
    def parse(cls, solver: Any, request: Request) -> SolverSpec:
        key_data = key_impl = size = None
        if isinstance(solver, MiniBatch):
            size, key = check_count("size", solver.size, 1), _parse_key(solver.key)
            solver = solver.solver
            key_data = jax.random.key_data(key)
            key_impl = jax.random.key_impl(key)
        model, data = request.config.model, request.data
        solver = parse_solver(solver, model)
        if not isinstance(solver, Solver):
            reason = "ClosedForm() takes no steps; pass an iterative solver"
            raise InputError(reason, parameter="solver")
        check_limits(model, solver, data.X.shape[-1], data.Y.shape[-1])
        rate = getattr(solver, "learning_rate", None)
        rate = None if callable(rate) else rate
        if rate is not None:
            if rate.ndim > 1 or rate.size == 0:
                reason = f"learning_rate must be a number or a vector, not shape {rate.shape}"
                raise InputError(reason, parameter="learning_rate")
            solver = replace(solver, learning_rate=None)
        spec = cls(solver, rate, key_data, key_impl, size)
        return spec if is_tracing() else to_numpy(spec)

    @property
    def coordinate_system(self) -> CoordinateSystem:
        return self.solver.select_coordinates("standardized")

    @property
    def axes(self) -> dict[str, int]:
        """The length of each axis of the sweep, by name."""
        axes = {}
        if self.learning_rate is not None and self.learning_rate.ndim:
            axes["learning rate"] = len(self.learning_rate)
        if self.key_data is not None and self.key_data.ndim > 1:
            axes["seed"] = len(self.key_data)
        return axes

    def drop_stopping_rule(self) -> SolverSpec:
        """Return the spec without the settings that no step reads, so that they compile nothing."""
        return replace(self, solver=replace(self.solver, tol=None, max_steps=None))


def _parse_key(key: Any) -> Array:
    if getattr(key, "dtype", None) == jnp.uint32 and key.shape[-1:] == (2,):
        key = jax.random.wrap_key_data(key)
    is_key = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not is_key or key.ndim > 1 or key.size == 0:
        reason = f"key must be jax.random.key(seed) or a vector of keys, not {key!r}"
        raise InputError(reason, parameter="key")
    return key


class History(NamedTuple):
    """Slot 0 is where a segment began, and slot j is `j * every` steps later, or where it ended."""

    iterates: Float[Array, "slots *runs k"]
    evaluation_counts: Int[Array, "slots *runs"]


def start_runs(reference: ReferenceProblem, spec: SolverSpec) -> Run:
    def start(reference: ReferenceProblem, solver: Solver, sample: None, run: None) -> Run:
        return Run.start(solver, reference.objective, reference.start)

    return _map_runs(start, reference, spec, None, None)


def advance_runs(
    reference: ReferenceProblem,
    rows: Any,
    spec: SolverSpec,
    runs: Run,
    segment: Int[Array, " 3"],
    slot_count: int,
) -> tuple[Run, History]:
    """Take every run through `segment`, which is (first step, last step, steps per slot)."""
    first, last, every = segment
    shape = runs.step_count.shape
    draw_length = max(_ROWS_PER_DRAW // ((spec.batch_size or 1) * spec.axes.get("seed", 1)), 1)

    def list_entries(runs: Run) -> History:
        leaves = jax.tree.leaves(runs.params)
        columns = [leaf.reshape(*shape, math.prod(leaf.shape[len(shape) :])) for leaf in leaves]
        return index_tree(History(jnp.concatenate(columns, -1), runs.evaluation_count), None)

    def step_run(reference: ReferenceProblem, solver: Solver, sample: Any, run: Run) -> Run:
        return run.take_step(solver, replace(reference.objective, sample=sample))

    def take_step(
        step: Array, carry: tuple[Run, History], samples: Any = None
    ) -> tuple[Run, History]:
        runs = _map_runs(step_run, reference, spec, samples, carry[0])
        return runs, update_tree(carry[1], list_entries(runs), jax.lax.div(step - first, every) + 1)

    def take_sampled_steps(index: Array, carry: tuple[Run, History]) -> tuple[Run, History]:
        start = first + index * draw_length
        key_data: Any = spec.key_data
        keys = jax.random.wrap_key_data(key_data, impl=spec.key_impl)
        steps = start + jnp.arange(draw_length, dtype=jnp.int32)
        indices = draw_row_indices(keys, steps, spec.batch_size or 1, rows.Y.shape[-2])
        return jax.lax.fori_loop(
            start,
            jnp.minimum(start + draw_length, last),
            lambda step, carry: take_step(step, carry, take_sample(rows, indices[step - start])),
            carry,
        )

    history = jax.tree.map(lambda entry: entry.repeat(slot_count, 0), list_entries(runs))
    if rows is None:
        return jax.lax.fori_loop(first, last, take_step, (runs, history))
    draw_count = -(-(last - first) // draw_length)
    return jax.lax.fori_loop(jnp.int32(0), draw_count, take_sampled_steps, (runs, history))


def _map_runs(
    function: Callable[..., Any],
    reference: ReferenceProblem,
    spec: SolverSpec,
    samples: Any,
    runs: Any,
) -> Any:
    """Map `function(reference, solver, sample, run)` over problems, learning rates and seeds."""

    def call(reference: ReferenceProblem, rate: Any, sample: Any, run: Any) -> Any:
        solver = spec.solver if rate is None else replace(spec.solver, learning_rate=rate)
        return function(reference, solver, sample, run)

    mapped: Callable[..., Any] = call
    for size, in_axes in (
        (spec.axes.get("seed"), (None, None, 0, 0)),
        (spec.axes.get("learning rate"), (None, 0, None, 0)),
        (reference.status.ndim and len(reference.status), (0, None, 0, 0)),
    ):
        mapped = jax.vmap(mapped, in_axes, axis_size=size) if size else mapped
    return mapped(reference, spec.learning_rate, samples, runs)
