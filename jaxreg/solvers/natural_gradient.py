"""The natural gradient, which is also called Fisher scoring."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxreg.model.params import Params
from jaxreg.runtime.versioned_state import public
from jaxreg.solvers.base import LearningRate, Solver, evaluate_learning_rate
from jaxreg.solvers.coordinates import Objective
from jaxreg.solvers.line_search import backtrack
from jaxreg.solvers.second_order import check_parameter_count, solve_direction


class NaturalGradientState(NamedTuple):
    step_count: Array
    evaluation_count: Array


@public
class NaturalGradient(Solver):
    """Steps along −(F + P)⁻¹g: F is the Fisher information, and P the Hessian of the penalty.

    The steps do not depend on the units or the conditioning of X, in any coordinates.

    Attributes:
        learning_rate: the step size from which the line search backtracks, or a schedule of them.
    """

    learning_rate: LearningRate = 1.0

    needs_smooth_floor: ClassVar[bool] = True

    def check_settings(self, parameter_count: int) -> None:
        check_parameter_count(self, parameter_count)

    def init_state(self, objective: Objective, params: Params) -> NaturalGradientState:
        return NaturalGradientState(jnp.int32(0), jnp.int32(0))

    def update_params(
        self, objective: Objective, params: Params, state: NaturalGradientState
    ) -> tuple[Params, NaturalGradientState]:
        x, unravel = ravel_pytree(params)

        def compute_value(x: Array) -> Array:
            return objective(unravel(x))

        value, gradient = jax.value_and_grad(compute_value)(x)
        curvature = objective.compute_fisher_information(params, includes_penalty=True)
        direction = solve_direction(curvature, gradient, params)
        step_size = evaluate_learning_rate(self.learning_rate, state.step_count, x.dtype)
        x, trial_count = backtrack(compute_value, x, value, gradient, direction, step_size)
        evaluation_count = state.evaluation_count + 1 + trial_count
        return unravel(x), NaturalGradientState(state.step_count + 1, evaluation_count)
