"""L-BFGS between bounds, for an objective that estimates the diagonal of its own Hessian."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Scalar

from jaxreg.linalg.scaling import divide_or_zero
from jaxreg.runtime.pytree import select_tree

type Vector = Float[Array, " d"]
type Objective = Callable[[Vector], tuple[Scalar, tuple[Vector, Any]]]
"""Returns the value, the estimated curvature of each coordinate, and any auxiliary output."""

MAX_EVALUATIONS = 1000
_HISTORY_LENGTH = 6
_ARMIJO_FRACTION = 1e-4
_BACKTRACKING_FACTOR = 0.25


class Iterate(NamedTuple):
    position: Vector
    value: Scalar
    gradient: Vector
    curvature: Vector
    auxiliary: Any


class _State(NamedTuple):
    iterate: Iterate
    direction: Vector
    history: Float[Array, "length 2 d"]
    """The latest changes of the position and of the gradient, newest first."""
    evaluation_count: Array
    is_converged: Bool[Array, ""]


def minimize_between_bounds(
    objective: Objective,
    starts: Float[Array, "count d"],
    lower: Vector,
    upper: Vector,
    tolerance: Scalar,
) -> tuple[Iterate, Bool[Array, ""]]:
    """Return the last iterate, and whether the predicted decrease fell below `tolerance`.

    The search begins at the best of `starts`. Each pass of the loop evaluates one start or one
    trial step, so the objective is compiled once.
    """

    @jax.jit
    def evaluate_position(position: Vector) -> Iterate:
        (value, outputs), gradient = jax.value_and_grad(objective, has_aux=True)(position)
        return Iterate(position, value, gradient, *outputs)

    def try_step(state: _State) -> _State:
        old, count = state.iterate, state.evaluation_count
        is_start = count < len(starts)
        # The objectives here grow exponentially, where a full Newton step would overshoot.
        step = jnp.sign(state.direction) * jnp.log1p(jnp.abs(state.direction))
        position = jnp.where(is_start, starts[count % len(starts)], old.position + step)
        trial = evaluate_position(jnp.clip(position, lower, upper))
        change = jnp.stack([trial.position - old.position, trial.gradient - old.gradient])
        required = _ARMIJO_FRACTION * jnp.minimum(old.gradient @ change[0], 0) * ~is_start
        is_accepted = (trial.value < old.value + required) & jnp.isfinite(change).all()
        is_accepted |= is_start & ((count == 0) | jnp.isnan(old.value))
        shorter = _BACKTRACKING_FACTOR * step
        has_stalled = ~is_accepted & ~is_start & ~(-old.gradient @ shorter > tolerance)
        # A direction that gives no decrease is tried again without the history.
        history = jnp.where(
            is_accepted & ~is_start,
            jnp.concatenate([change[None], state.history[:-1]]),
            state.history * ~has_stalled,
        )
        iterate = select_tree(is_accepted, trial, old)
        direction, decrease = _compute_direction(iterate, history, lower, upper)
        is_converged = ~(decrease > tolerance) | (has_stalled & ~state.history.any())
        return _State(
            iterate,
            jnp.where(is_accepted | is_start | has_stalled, direction, shorter),
            history,
            count + 1,
            is_converged & (count + 1 >= len(starts)),
        )

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate_position, lower))
    history = jnp.zeros((_HISTORY_LENGTH, 2, len(lower)))
    state = jax.lax.while_loop(
        lambda state: ~state.is_converged & (state.evaluation_count < MAX_EVALUATIONS),
        try_step,
        _State(zeros, zeros.position, history, jnp.int32(0), jnp.bool(0)),
    )
    return state.iterate, state.is_converged


def _compute_direction(
    iterate: Iterate, history: Array, lower: Vector, upper: Vector
) -> tuple[Vector, Scalar]:
    """Return the search direction, and the decrease that it gives to first order.

    As in Bertsekas's projected Newton method, a coordinate whose own Newton step reaches a bound
    takes that step. The others take the two-loop recursion.
    """
    position, gradient = iterate.position, iterate.gradient
    inverse_curvature = divide_or_zero(1, iterate.curvature)
    own_target = position - inverse_curvature * gradient
    is_free = (lower < own_target) & (own_target < upper)
    steps, changes = jnp.unstack(history * is_free, axis=1)
    products = jnp.sum(steps * changes, axis=1)
    factors = divide_or_zero(1, jnp.maximum(products, 0))

    def remove_pair(vector: Vector, pair: Any) -> tuple[Vector, Scalar]:
        step, change, factor = pair
        coefficient = factor * jnp.sum(step * vector)
        return vector - coefficient * change, coefficient

    def restore_pair(vector: Vector, pair: Any) -> tuple[Vector, None]:
        step, change, factor, coefficient = pair
        return vector + (coefficient - factor * jnp.sum(change * vector)) * step, None

    pairs = steps, changes, factors
    vector, coefficients = jax.lax.scan(remove_pair, gradient * is_free, pairs)
    scale = divide_or_zero(products[0], jnp.sum(inverse_curvature * changes[0] ** 2))
    vector *= jnp.where(scale > 0, scale, 1) * inverse_curvature
    vector, _ = jax.lax.scan(restore_pair, vector, (*pairs, coefficients), reverse=True)
    bounded_step = jnp.clip(own_target, lower, upper) - position
    decrease = jnp.sum(gradient * jnp.where(is_free, vector, -bounded_step))
    return jnp.where(is_free, -vector, own_target - position), decrease
