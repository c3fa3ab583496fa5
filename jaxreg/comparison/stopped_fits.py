"""The `Fit` at the iterate where a compared solver stopped."""

import jax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxreg.comparison.reference import ReferenceProblem, SolvedProblem
from jaxreg.fitting.fit_result import Fit
from jaxreg.fitting.pipeline import build_fit_result, round_fit
from jaxreg.runtime.dtypes import cast_floats
from jaxreg.runtime.host_transfer import stage
from jaxreg.runtime.pytree import replace
from jaxreg.solvers.coordinates import ParamsFormat
from jaxreg.solvers.iteration import Solution
from jaxreg.solvers.problem import Problem


@stage
def build_closed_form_fits(solved: SolvedProblem) -> Fit:
    if solved.problem.status.ndim:
        return jax.vmap(build_closed_form_fits)(solved)
    return _build_fit(solved.problem, solved.solution, solved.format)


@stage
def build_stopped_fits(
    reference: ReferenceProblem, iterates: Array, status: Array, step_count: Array
) -> Fit:
    """Return the fits at the flattened `iterates`, whose leading axes are those of `status`."""
    if status.ndim:
        in_axes = 0 if reference.status.ndim else None, 0, 0, 0
        return jax.vmap(build_stopped_fits, in_axes)(reference, iterates, status, step_count)
    objective = reference.objective
    point = objective.decode(ravel_pytree(reference.start)[1](iterates))
    return _build_fit(
        objective.problem,
        Solution.from_iterate(objective.problem, point, status, step_count),
        objective.format,
    )


def _build_fit(problem: Problem, solution: Solution, format: ParamsFormat) -> Fit:
    fit = round_fit(build_fit_result(problem, solution, format), format.dtype, False)
    return replace(fit, model=cast_floats(problem.model, format.dtype))
