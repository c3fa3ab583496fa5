"""The one step function of all iterative solvers, and `run_solver`."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Scalar

from jaxreg.model.params import Params
from jaxreg.runtime.dtypes import cast_floats, is_floating
from jaxreg.runtime.pytree import pytree, replace, select_tree, static
from jaxreg.solvers.base import ClosedForm, Solver
from jaxreg.solvers.convergence import compute_distance, confirm_distance
from jaxreg.solvers.coordinates import Objective, locate_init
from jaxreg.solvers.problem import Point, Problem
from jaxreg.status import FAILED, Status, has_flag, make_flag

NO_OPTIMUM = FAILED | Status.EXACT_FIT
"""The flags of a problem that leave a solver no optimum to find."""


@pytree
class Run:
    """A solver in progress."""

    params: Params
    state: Any
    step_count: Array

    @classmethod
    def start(cls, solver: Solver, objective: Objective, params: Params) -> Run:
        state = cast_floats(solver, objective.dtype).init_state(objective, params)
        # A weakly typed state would change its type in the first step.
        state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
        return cls(params, state, jnp.int32(0))

    @property
    def evaluation_count(self) -> Array:
        return jnp.asarray(getattr(self.state, "evaluation_count", self.step_count), jnp.int32)

    def take_step(self, solver: Solver, objective: Objective) -> Run:
        solver = cast_floats(solver, objective.dtype)
        updated = Run(
            *solver.update_params(objective, self.params, self.state), self.step_count + 1
        )
        return jax.tree.map_with_path(_restore_dtype, updated, self)


def _restore_dtype(path: Any, new: Any, old: Array) -> Array:
    if is_floating(new) and not is_floating(old):
        raise TypeError(
            f"{jax.tree_util.keystr(path)[1:]} starts as {old.dtype} but becomes a float; "
            "return a float from init_state"
        )
    return jnp.asarray(new, old.dtype)


@pytree
class Solution:
    point: Point
    """Where the solver stopped."""
    objective: Scalar
    status: Array
    step_count: Array
    is_iterative: bool = static(default=False)

    @classmethod
    def from_iterate(
        cls, problem: Problem, point: Point, status: Array, step_count: Array
    ) -> Solution:
        """Return the solution at `point`, or the closed form if there is no optimum to find."""
        closed_form = replace(run_solver(problem, ClosedForm()), is_iterative=True)
        reached = cls(
            point, problem.compute_objective(point), status, step_count, is_iterative=True
        )
        return select_tree(has_flag(problem.status, NO_OPTIMUM), closed_form, reached)


def run_solver(
    problem: Problem, solver: Solver | ClosedForm, init: Params | None = None, format: Any = None
) -> Solution:
    """Minimise the objective of `problem`, from `init` if it is given.

    `format` is the `ParamsFormat` that an iterative solver sees.
    """
    if isinstance(solver, ClosedForm):
        return Solution(problem.optimum, problem.compute_minimum(), problem.status, jnp.int32(0))
    start = problem.start if init is None else locate_init(problem, init)
    objective = Objective.from_problem(
        problem, format, solver.select_coordinates("whitened"), start.scale
    )
    tol = solver.get_tolerance(format.dtype)
    is_skipped = has_flag(problem.status, NO_OPTIMUM)

    def measure(run: Run) -> tuple[Run, Scalar]:
        arguments = problem, objective.decode(run.params), objective.target_scale, objective.dtype
        return run, confirm_distance(*arguments, compute_distance(*arguments), tol)

    def should_continue(carry: tuple[Run, Scalar]) -> Array:
        run, distance = carry
        return (
            ~is_skipped
            & (distance > tol)
            & jnp.isfinite(distance)
            & (run.step_count < solver.get_max_steps())
        )

    run, distance = jax.lax.while_loop(
        should_continue,
        lambda carry: measure(carry[0].take_step(solver, objective)),
        measure(Run.start(solver, objective, objective.encode_start(start, init))),
    )
    point = objective.decode(run.params)
    gap = problem.compute_objective(point) - problem.compute_minimum()
    status = problem.status | classify_outcome(problem, distance, tol, gap)
    return Solution.from_iterate(problem, point, status, run.step_count)


def classify_outcome(problem: Problem, distance: Array, tol: Any, gap: Array) -> Array:
    """Return the flags of a solver that stopped at `distance`, and `gap` above the minimum."""
    is_finite = jnp.isfinite(distance)
    status = make_flag(Status.DIVERGED, ~is_finite)
    status |= make_flag(Status.MAX_STEPS, is_finite & (distance > tol))
    if problem.model.prior_terms.is_in_gram or not problem.model.has_closed_form:
        return status
    is_higher = gap > jnp.sqrt(jnp.maximum(tol, jnp.finfo(float).eps))
    return status | make_flag(Status.LOCAL_MINIMUM, (status == 0) & is_higher)
