"""Backtracking along a descent direction."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

_ARMIJO_FRACTION = 0.1
_VALUE_ROUNDING_COUNT = 8
_MAX_VALUE_ERROR = 1e-9  # residuals of very precise rows cancel, and leave far more than eps
_MAX_TRIALS = 200


class Trial(NamedTuple):
    step_size: Scalar
    is_accepted: Array
    evaluation_count: Array
    slope: Scalar
    is_stalled: Array
    """Whether halving changes neither value nor slope, as for a fit that has converged."""


def backtrack(
    objective: Callable[[Array], Scalar],
    x: Float[Array, " k"],
    value: Scalar,
    gradient: Float[Array, " k"],
    direction: Float[Array, " k"],
    step_size: Scalar,
    accepts_ties: bool = False,
) -> tuple[Float[Array, " k"], Array]:
    """Halve `step_size` until Armijo's condition holds. Return the point and the number of trials.

    Near the optimum the decrease is lost in rounding. There the condition is tested on the slope
    at the trial point, which is equivalent on a quadratic. `accepts_ties` also accepts any step
    whose change of the objective is lost in rounding.
    """
    slope = jnp.sum(gradient * direction)
    rounding = _VALUE_ROUNDING_COUNT * jnp.finfo(x.dtype).eps * (1 + jnp.abs(value))

    def try_half_step(last: Trial) -> Trial:
        size = last.step_size / 2
        new_value, new_slope = jax.jvp(objective, (x + size * direction,), (direction,))
        decreases = new_value <= value + _ARMIJO_FRACTION * size * slope - rounding
        flattens = (new_value <= value + jnp.maximum(rounding, _MAX_VALUE_ERROR)) & (
            new_slope <= (2 * _ARMIJO_FRACTION - 1) * slope
        )
        is_tie = abs(new_value - value) <= rounding
        is_stalled = is_tie & (abs(new_slope - last.slope) <= -slope / 64)
        is_accepted = jnp.isfinite(new_value) & (decreases | flattens | (is_tie & accepts_ties))
        return Trial(size, is_accepted, last.evaluation_count + 1, new_slope, is_stalled)

    def should_continue(trial: Trial) -> Array:
        return ~trial.is_accepted & ~trial.is_stalled & (trial.evaluation_count < _MAX_TRIALS)

    start = Trial(2 * step_size, jnp.bool(False), jnp.int32(0), slope + jnp.inf, ~(slope < 0))
    trial = jax.lax.while_loop(should_continue, try_half_step, start)
    return x + jnp.where(trial.is_accepted, trial.step_size, 0) * direction, trial.evaluation_count
