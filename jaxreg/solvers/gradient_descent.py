"""Gradient descent."""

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

_SHORT_STEP_COUNT, _THRESHOLD_FACTOR = 5, 1.1


class DescentState(NamedTuple):
    last_x: Array
    last_gradient: Array
    short_steps: Array
    """The latest short estimates of the step size."""
    threshold: Array
    """The ratio of the short estimate to the long one below which a short one is taken."""
    evaluation_count: Array


@public
class GradientDescent(Solver):
    """Steps along the negative gradient.

    By default a line search sets each step. It backtracks from Barzilai and Borwein's estimate
    of the inverse curvature, so the objective never increases by more than its rounding error.

    Attributes:
        learning_rate: a fixed step size or a schedule instead. The curvature in w is 1/σ², so a
            size that works at the start can diverge as the fit improves.
    """

    learning_rate: LearningRate | None = None

    needs_smooth_floor: ClassVar[bool] = True

    def init_state(self, objective: Objective, params: Params) -> DescentState:
        x, _ = ravel_pytree(params)
        short_steps = jnp.full(_SHORT_STEP_COUNT, jnp.inf, x.dtype)
        return DescentState(
            x, jnp.zeros_like(x), short_steps, jnp.array(0.5, x.dtype), jnp.int32(0)
        )

    def update_params(
        self, objective: Objective, params: Params, state: DescentState
    ) -> tuple[Params, DescentState]:
        x, unravel = ravel_pytree(params)

        def compute_value(x: Array) -> Array:
            return objective(unravel(x))

        value, gradient = jax.value_and_grad(compute_value)(x)
        if self.learning_rate is not None:
            step_size = evaluate_learning_rate(self.learning_rate, state.evaluation_count, x.dtype)
            state = state._replace(evaluation_count=state.evaluation_count + 1)
            return unravel(x - step_size * gradient), state
        step_size, state = _propose_step_size(x, gradient, state)
        # Without ties, rounding errors in the stiff directions would block every long step.
        x, trial_count = backtrack(
            compute_value, x, value, gradient, -gradient, step_size, accepts_ties=True
        )
        return unravel(x), state._replace(evaluation_count=state.evaluation_count + 1 + trial_count)


def _propose_step_size(
    x: Array, gradient: Array, state: DescentState
) -> tuple[Array, DescentState]:
    """Choose between Barzilai and Borwein's two estimates of the inverse curvature.

    Estimates that are far apart indicate a stiff direction, which a few short steps remove. The
    threshold adapts so that neither kind repeats forever (Bonettini, Zanella and Zanni, 2009).
    """
    x_change, gradient_change = x - state.last_x, gradient - state.last_gradient
    curvature = jnp.abs(jnp.sum(x_change * gradient_change))
    long_step = jnp.sum(x_change**2) / curvature
    short_step = curvature / jnp.sum(gradient_change**2)
    short_steps = jnp.append(state.short_steps[1:], jnp.where(short_step > 0, short_step, jnp.inf))
    is_stiff = short_step < state.threshold * long_step
    step_size = jnp.where(is_stiff, short_steps.min(), long_step)
    threshold = state.threshold * jnp.where(is_stiff, 1 / _THRESHOLD_FACTOR, _THRESHOLD_FACTOR)
    return (
        jnp.where((step_size > 0) & jnp.isfinite(step_size), step_size, 1),
        DescentState(x, gradient, short_steps, threshold, state.evaluation_count),
    )
