"""Newton's method, safeguarded where the Hessian is indefinite."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxreg.model.params import Params
from jaxreg.runtime.versioned_state import public
from jaxreg.solvers.base import Solver
from jaxreg.solvers.coordinates import Objective
from jaxreg.solvers.line_search import backtrack
from jaxreg.solvers.second_order import check_parameter_count, solve_direction

_MAX_NOISE_STEP = 16  # in log σ², beyond which the quadratic model is meaningless


class NewtonState(NamedTuple):
    evaluation_count: Array


@public
class Newton(Solver):
    """Newton steps on all parameters at once, with backtracking.

    The Hessian is indefinite wherever the residual sum exceeds twice its minimum. There the step
    drops the coupling between coefficients and noise, and takes the absolute values of the noise's
    curvatures, so that it is still a descent direction.
    """

    default_max_steps: ClassVar[int] = 200
    needs_smooth_floor: ClassVar[bool] = True

    def check_settings(self, parameter_count: int) -> None:
        check_parameter_count(self, parameter_count)

    def init_state(self, objective: Objective, params: Params) -> NewtonState:
        return NewtonState(jnp.int32(0))

    def update_params(
        self, objective: Objective, params: Params, state: NewtonState
    ) -> tuple[Params, NewtonState]:
        x, unravel = ravel_pytree(params)

        def compute_value(x: Array) -> Array:
            return objective(unravel(x))

        (value, gradient), differentiate = jax.linearize(jax.value_and_grad(compute_value), x)
        hessian = jax.vmap(differentiate)(jnp.eye(len(x), dtype=x.dtype))[1]
        direction = solve_direction(hessian, gradient, params)
        noise_step = direction[params.coef.size + params.intercept.size :]
        step_size = jnp.minimum(1, _MAX_NOISE_STEP / jnp.max(jnp.abs(noise_step)))
        x, trial_count = backtrack(compute_value, x, value, gradient, direction, step_size)
        return unravel(x), NewtonState(state.evaluation_count + 1 + trial_count)
