"""Control flow that runs in Python on concrete values, and in XLA under a trace.

In Python, a branch that is not taken is never compiled, and a step may stream NumPy rows.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import custom_vmap
from jax.extend.core import get_opaque_trace_state

from jaxreg.runtime.pytree import select_tree

with jax.core.eval_context():  # this module may be imported inside a trace
    _UNTRACED_STATE = get_opaque_trace_state()


def is_tracing() -> bool:
    """Return whether the caller is inside `jit`, `vmap`, `grad` or another transformation."""
    return get_opaque_trace_state() != _UNTRACED_STATE


def run_while[T](condition: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    if is_tracing():
        return jax.lax.while_loop(condition, step, state)
    while condition(state):
        state = step(state)
    return state


def run_if[T](condition: Any, update: Callable[[T], T], state: T) -> T:
    """Return `update(state)` if `condition` is true, and else `state`.

    Under `vmap`, `lax.cond` runs both branches. This runs `update` only if some element needs it.
    """
    if not is_tracing():
        return update(state) if condition else state
    return jax.lax.cond(
        _reduce_batch_any(condition),
        lambda: select_tree(condition, update(state), state),
        lambda: state,
    )


def run_shortcut[T](is_valid: Any, shortcut: Callable[[], T], general: Callable[[], T]) -> T:
    """Return `shortcut()` if `is_valid`, under `vmap` for every element, and else `general()`."""
    return jax.lax.cond(_reduce_batch_any(~is_valid), general, shortcut)


@custom_vmap
def _reduce_batch_any(condition: jax.Array) -> jax.Array:
    return condition


_reduce_batch_any.def_vmap(lambda _, __, condition: (_reduce_batch_any(condition.any()), False))
