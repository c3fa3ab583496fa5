"""The solver protocol."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxreg.model.params import Params
from jaxreg.runtime.pytree import Extensible, static
from jaxreg.runtime.versioned_state import public
from jaxreg.solvers.coordinates import Coordinates, CoordinateSystem, Objective

type LearningRate = ArrayLike | Callable[[Array], ArrayLike]
"""A step size, or a schedule: a function of the number of steps taken so far."""


def evaluate_learning_rate(learning_rate: LearningRate, step_count: Array, dtype: Any) -> Array:
    rate = learning_rate(step_count) if callable(learning_rate) else learning_rate
    return jnp.asarray(rate, dtype)


@public
class ClosedForm(Extensible):
    """The exact optimum, with no iteration. Under `GaussianPrior` it is the global one."""


@public
class Solver(Extensible):
    """The base class of iterative solvers. A subclass declares its fields and defines two methods.

    It is then a frozen dataclass and a pytree. Its state is any pytree. If that has an attribute
    `evaluation_count`, it is reported as the number of objective evaluations so far.

    Attributes:
        tol: the relative distance from the optimum that counts as converged. By default it is
            eps^¾: 2e-12 in float64 and 6e-6 in float32.
        max_steps: the number of steps after which the fit fails.
        coordinates: "whitened", "standardized" or "raw". `fit` whitens by default, and `trace`
            and `compare` standardize.
    """

    tol: ArrayLike | None = dataclasses.field(default=None, kw_only=True)
    max_steps: ArrayLike | None = dataclasses.field(default=None, kw_only=True)
    coordinates: Coordinates | None = static(default=None, kw_only=True)

    default_max_steps: ClassVar[int] = 10_000
    needs_smooth_floor: ClassVar[bool] = False
    """Whether a noise floor is smooth in raw coordinates too, as it is in the others. If not, the
    objective is `map_objective` itself, which has no gradient in a variance below its floor."""

    def init_state(self, objective: Objective, params: Params) -> Any:
        """Return the state that is carried from step to step."""
        return None

    def update_params(self, objective: Objective, params: Params, state: Any) -> tuple[Params, Any]:
        """Take one step, and return the new parameters and state."""
        raise NotImplementedError(f"{type(self).__name__} must define update_params")

    def check_settings(self, parameter_count: int) -> None:
        """Raise if this solver is misconfigured, or cannot handle `parameter_count` parameters."""

    def select_coordinates(self, default: Coordinates) -> CoordinateSystem:
        name = self.coordinates or default
        return CoordinateSystem(name, name != "raw" or self.needs_smooth_floor)

    def get_tolerance(self, dtype: Any) -> Any:
        return float(jnp.finfo(dtype).eps) ** 0.75 if self.tol is None else self.tol

    def get_max_steps(self) -> Any:
        return self.default_max_steps if self.max_steps is None else self.max_steps


type AnySolver = Solver | ClosedForm
