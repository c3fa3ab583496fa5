"""A problem whose optimum is known, and the distance of a solver's iterates from it."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Scalar

from jaxreg.fitting.batch import Batch, Output
from jaxreg.fitting.batching import run_program
from jaxreg.fitting.config import FitConfig
from jaxreg.fitting.pipeline import convert_to_params, prepare_problem
from jaxreg.linalg.double_double import force_rounding
from jaxreg.linalg.matmul import sum_axis
from jaxreg.model.data import RegressionData
from jaxreg.model.params import Params, get_diagonal
from jaxreg.runtime.chunking import get_chunk_size, map_windows
from jaxreg.runtime.dtypes import FLOAT64_EPS, cast_floats
from jaxreg.runtime.host_transfer import stage
from jaxreg.runtime.pytree import pytree, slice_tree
from jaxreg.solvers.convergence import compute_distance, compute_errors, measure_distance
from jaxreg.solvers.coordinates import CoordinateSystem, Objective, ParamsFormat, locate_init
from jaxreg.solvers.iteration import Solution, classify_outcome, run_solver
from jaxreg.solvers.problem import Point, Problem
from jaxreg.statistics.device_rows import RowSource

_VALUE_ROUNDING_COUNT = 16
_WINDOW_COST_FACTOR = 16  # the scores of a window have many intermediate arrays


@pytree
class SolvedProblem:
    """What all solvers share. In a batch, every leaf has a leading axis."""

    problem: Problem
    solution: Solution
    """The closed form, or where there is none, the end of Newton's method."""
    init: Params | None
    format: ParamsFormat


def solve_problems(data: RegressionData, config: FitConfig, batch: Batch | None) -> SolvedProblem:
    return run_program(_solve_rows, data, config, batch).result


def _solve_rows(source: RowSource, config: FitConfig) -> Output:
    problem = prepare_problem(source, config.model, config.format.dtype)
    return Output(_solve_problem(problem, config), problem.reduced.needs_next_level)


@stage
def _solve_problem(problem: Problem, config: FitConfig) -> SolvedProblem:
    return SolvedProblem(
        problem, run_solver(problem, config.solver, None, config.format), config.init, config.format
    )


class Scores(NamedTuple):
    """Measures of an iterate. `Trace` describes most of them."""

    params: Params
    objective: Scalar
    gap: Scalar
    gradient_norm: Scalar
    coef_error: Scalar
    noise_error: Scalar
    error: Scalar
    distance: Scalar
    """What `fit` compares with `tol`."""
    outcome: Array
    """The flags of a fit that stopped here."""


@pytree
class ReferenceProblem:
    """An objective in given coordinates, with a solver's start and the optimum."""

    objective: Objective
    start: Params
    optimum: Point
    optimum_params: Params
    status: Array
    """The flags that hold for every solver."""

    def compute_value(self, point: Point) -> Scalar:
        return self.objective.problem.compute_objective(
            point, get_diagonal(self.objective.target_scale)
        )

    def compute_gap(self, point: Point, value: Scalar, gradient: Point) -> Scalar:
        """Return the objective's `value` at `point`, where it has `gradient`, minus its minimum.

        The difference of the two values is lost in their rounding below about eps. The integral of
        the slope from the optimum is not, and Simpson's rule gives it when the path is short, which
        shows in the two agreeing.
        """
        # The slope's terms cancel only if every copy that XLA makes of the path rounds alike.
        path = jax.tree.map(lambda end, start: force_rounding(end) - start, point, self.optimum)
        midpoint = jax.tree.map(lambda start, step: start + step / 2, self.optimum, path)
        minimum, first_gradient = jax.value_and_grad(self.compute_value)(self.optimum)
        end_slopes = jax.tree.map(lambda a, b, step: (a + b) * step, first_gradient, gradient, path)
        middle_slope = jax.jvp(self.compute_value, (midpoint,), (path,))[1]
        integral = (_sum_leaves(end_slopes) + 4 * middle_slope) / 6
        size = jnp.abs(minimum) + jnp.sum(1 + jnp.abs(jnp.log(get_diagonal(self.optimum.scale))))
        is_short = abs(integral - (value - minimum)) < _VALUE_ROUNDING_COUNT * FLOAT64_EPS * size
        return jnp.maximum(jnp.where(is_short, integral, value - minimum), 0)

    def compute_scores(self, params: Params, tol: Scalar) -> Scores:
        objective, optimum, problem = self.objective, self.optimum, self.objective.problem
        scale, dtype = objective.target_scale, objective.dtype
        point, pull_back = jax.vjp(objective.decode, cast_floats(params, float))
        value, gradient = jax.value_and_grad(self.compute_value)(point)
        gap = self.compute_gap(point, value, gradient)
        coef_error, noise_error = compute_errors(problem, point, optimum, scale)
        if problem.rows is None:
            distance = compute_distance(problem, point, scale, dtype)
        else:
            distance = measure_distance(problem, point, optimum, scale, dtype)
        scores = Scores(
            objective.convert_to_raw(params),
            value,
            gap,
            jnp.sqrt(_sum_leaves(jax.tree.map(jnp.square, pull_back(gradient)))),
            coef_error,
            noise_error,
            jnp.maximum(coef_error, noise_error),
            distance,
            classify_outcome(problem, distance, tol, gap),
        )
        return cast_floats(scores, objective.format.dtype)._replace(distance=distance)

    @property
    def score_cost(self) -> int:
        """About how many numbers the scores of one iterate touch."""
        p, m = self.optimum.coordinates.shape[-2:]
        rows = self.objective.problem.rows
        return (p + m) ** 2 * m + (0 if rows is None else 8 * rows.data.Y.shape[-2])


def build_reference(solved: SolvedProblem, system: CoordinateSystem) -> ReferenceProblem:
    if solved.problem.status.ndim:
        return jax.vmap(build_reference, (0, None))(solved, system)
    problem, optimum = solved.problem, solved.solution.point
    start = problem.get_zero_point() if solved.init is None else locate_init(problem, solved.init)
    # These are the coordinates of `fit`, although under GaussianPrior it starts elsewhere.
    scale = problem.start.scale if solved.init is None else start.scale
    objective = Objective.from_problem(problem, solved.format, system, scale)
    optimum_params = cast_floats(
        convert_to_params(problem, optimum, solved.format), solved.format.dtype
    )
    return ReferenceProblem(
        objective,
        objective.encode_start(start, solved.init),
        optimum,
        optimum_params,
        solved.solution.status,
    )


def _sum_leaves(tree: Any) -> Scalar:
    return functools.reduce(jnp.add, (sum_axis(leaf.ravel()) for leaf in jax.tree.leaves(tree)))


def score_iterates(
    reference: ReferenceProblem, iterates: Float[Array, "slots *runs k"], tol: Any, slot_count: Any
) -> Scores:
    """Return the scores of the flattened iterates in the first `slot_count` slots."""

    def score_window(reference: ReferenceProblem, window: Array) -> Scores:
        if reference.status.ndim:
            return jax.vmap(score_window, (0, 1), 1)(reference, window)
        unravel, shape = ravel_pytree(reference.start)[1], window.shape[:-1]
        flat = window.reshape(math.prod(shape), window.shape[-1])
        scores = jax.vmap(lambda x: reference.compute_scores(unravel(x), tol))(flat)
        return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), scores)

    slot_cost = reference.score_cost * math.prod(iterates.shape[1:-1])
    width = min(get_chunk_size(_WINDOW_COST_FACTOR * slot_cost), len(iterates))
    return map_windows(
        lambda start: score_window(reference, slice_tree(iterates, start, width)),
        len(iterates),
        width,
        -(-slot_count // width),
    )


@stage
def compute_gap_grid(
    reference: ReferenceProblem, feature: Array, coefs: Array, log_vars: Array
) -> Array:
    """Return the gap over a grid of log σ² and one coefficient, with the others optimal."""
    problem, optimum = reference.objective.problem, reference.optimum

    def compute_gap(coef: Scalar, log_var: Scalar) -> Scalar:
        step = problem.reduced.factor[:, feature, None] * (
            coef - reference.optimum_params.coef.ravel()[feature]
        )
        point = Point(optimum.coordinates + step, optimum.offset, jnp.exp(log_var / 2)[None])
        return problem.compute_objective(point) - problem.compute_objective(optimum)

    return jax.lax.map(lambda log_var: jax.vmap(compute_gap, (0, None))(coefs, log_var), log_vars)
