"""Any optax optimizer as a solver."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array
lazy import optax

from jaxreg.errors import InputError
from jaxreg.model.params import Params
from jaxreg.runtime.dtypes import FLOAT64
from jaxreg.runtime.pytree import static
from jaxreg.runtime.versioned_state import public
from jaxreg.solvers.base import LearningRate, Solver
from jaxreg.solvers.coordinates import Objective


class OptaxState(NamedTuple):
    optimizer_state: Any
    training_params: Any
    """What the optimizer updates, if that differs from the parameters that it is evaluated at."""
    evaluation_count: Array


@public
class Optax(Solver):
    """Steps from an optax optimizer, such as `Optax(optax.lbfgs())`.

    Each new optimizer object compiles again. `Optax(optax.adam, learning_rate=0.1)` compiles once
    for all rates, and can be vmapped over them. The iterates of a schedule-free optimizer are its
    evaluation parameters, and those of `optax.lookahead` are its slow parameters.

    Attributes:
        optimizer: a gradient transformation, or a function from a learning rate to one.
        learning_rate: the argument of that function: a number or a schedule.
    """

    optimizer: Callable[..., Any] | tuple[Any, ...] = static()
    learning_rate: LearningRate | None = None

    def check_settings(self, parameter_count: int) -> None:
        if is_optax_optimizer(self.optimizer):
            if self.learning_rate is not None:
                reason = "learning_rate needs a function such as optax.adam, not its result"
                raise InputError(reason, parameter="learning_rate")
        elif not callable(self.optimizer):
            reason = f"Optax needs an optax optimizer, not {self.optimizer!r}"
            raise InputError(reason, parameter="optimizer")

    def init_state(self, objective: Objective, params: Params) -> OptaxState:
        transformation, synced = self._build_transformation(), optax.LookaheadParams(params, params)
        # `lookahead` also accepts plain parameters, but then logs a warning.
        is_lookahead = getattr(transformation.init, "__qualname__", "").startswith("lookahead.")
        try:
            state = transformation.init(synced if is_lookahead else params)
        except AttributeError as error:
            reason = (
                f"the optimizer's init fails on a Params: {error}. optax.contrib.galore does, "
                "because it treats gamma=None as an array"
            )
            raise InputError(reason, parameter="solver") from error
        if _find_nodes(state, optax.contrib.DifferentiallyPrivateAggregateState):
            raise InputError(
                "dpsgd and differentially_private_aggregate need one gradient per row, "
                "but a solver receives only their sum",
                parameter="solver",
                remedies=["write the loop with jax.vmap(jax.grad(...)) of jaxreg.log_density"],
            )
        if _find_nodes(state, optax.LookaheadState):
            return OptaxState(state, synced, jnp.int32(0))
        is_schedule_free = _find_nodes(state, optax.contrib.ScheduleFreeState)
        return OptaxState(state, params if is_schedule_free else None, jnp.int32(0))

    def update_params(
        self, objective: Objective, params: Params, state: OptaxState
    ) -> tuple[Params, OptaxState]:
        transformation = self._build_transformation()
        optimizer_state, training_params, evaluation_count = state
        variables = params if training_params is None else training_params
        value, gradient = jax.value_and_grad(objective)(getattr(variables, "fast", variables))

        def compute_gradient(params: Params, step: int) -> Params:
            nonlocal evaluation_count
            evaluation_count += 1
            return jax.grad(objective)(params)

        available_args = {
            "value": value,
            "grad": gradient,
            "value_fn": objective,
            "obj_fn": objective,
            "grad_fn": compute_gradient,
        }
        names = _select_extra_args(transformation.update, optimizer_state) & available_args.keys()
        updates, optimizer_state = transformation.update(
            gradient, optimizer_state, variables, **{name: available_args[name] for name in names}
        )
        variables = optax.apply_updates(variables, updates)
        kinds = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
        searches = _find_nodes(optimizer_state, kinds)
        trial_count = sum(search.info.num_linesearch_steps for search in searches)
        return _get_evaluation_params(optimizer_state, variables), OptaxState(
            optimizer_state,
            None if training_params is None else variables,
            evaluation_count + 1 + trial_count,
        )

    def _build_transformation(self) -> Any:
        optimizer: Any = self.optimizer
        if not is_optax_optimizer(optimizer):
            rate: Any = self.learning_rate
            if isinstance(rate, jax.Array):  # weakly typed, so that it promotes as a float does
                rate = jax.lax.convert_element_type_p.bind(
                    rate, new_dtype=FLOAT64, weak_type=True, sharding=None
                )
            arguments = () if rate is None else (rate,)
            try:
                inspect.signature(optimizer).bind(*arguments)
            except TypeError as error:
                name = getattr(optimizer, "__name__", "the optimizer's function")
                reason = f"Optax passes only learning_rate to {name}: {error}"
                raise InputError(reason, parameter="learning_rate") from None
            optimizer = optimizer(*arguments)
        if isinstance(optimizer, optax.MultiSteps):
            optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
        return optax.with_extra_args_support(optimizer)


def is_optax_optimizer(value: Any) -> bool:
    return callable(getattr(value, "init", None)) and callable(getattr(value, "update", None))


def _select_extra_args(update: Callable[..., Any], state: Any) -> set[str]:
    """Return the keywords to pass to `update`. Line searches and SAM reject unknown ones."""
    parameters = inspect.signature(update).parameters
    names = set(list(parameters)[3:])
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        return names
    if _find_nodes(state, optax.contrib.SAMState):
        return names | {"grad_fn"}
    if _find_nodes(state, optax.contrib.SophiaState):
        names.add("obj_fn")
    return names | {"value", "grad", "value_fn"}


def _get_evaluation_params(state: Any, variables: Any) -> Params:
    if isinstance(variables, optax.LookaheadParams):
        return variables.slow

    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    # Under `optax.partition`, each schedule-free optimizer has only some of the leaves.
    for node in _find_nodes(state, optax.contrib.ScheduleFreeState):
        variables = jax.tree.map(
            lambda z, y, node=node: (
                y
                if is_masked(z)
                else optax.contrib.schedule_free_eval_params(node._replace(z=z), y)
            ),
            node.z,
            variables,
            is_leaf=is_masked,
        )
    return variables


def _find_nodes(state: Any, types: Any) -> list[Any]:
    """Return the instances of `types` anywhere in an optimizer's state."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, types))
    return [node for node in nodes if isinstance(node, types)]
