"""Exceptions and warnings. Their fields state the cause, so no caller has to parse a message."""

import enum
from collections.abc import Callable, Sequence
from typing import Any


class Remedy(enum.StrEnum):
    """A change of arguments that resolves an error. Another interface can restate each one."""

    SET_NOISE_FLOOR = "set noise=Noise(floor=...)"
    USE_RIDGE = "use Ridge"
    USE_DIAGONAL_NOISE = 'pass noise="diagonal"'
    USE_WHITENED_COORDINATES = 'set coordinates="whitened"'
    INCREASE_MAX_STEPS = "increase max_steps or tol"
    REDUCE_LEARNING_RATE = "use a smaller learning rate"
    CHANGE_LEARNING_RATE = "use another learning rate"
    USE_NEWTON = "use Newton()"
    USE_CLOSED_FORM = "use ClosedForm()"
    USE_LBFGS = "use Optax(optax.lbfgs())"
    DROP_MISSING_ROWS = 'pass missing="drop"'


class JaxregError(Exception):
    """The base class of jaxreg's exceptions.

    Attributes:
        reason: what is wrong, without the location or the remedies.
        parameter: the name of the offending argument, if there is one.
        column: the name or index of the offending column, if there is one.
        row_index: the index of the first offending row, counted from 0, if there is one.
        remedies: alternative corrections, each a `Remedy` or plain text.
    """

    def __init__(
        self,
        reason: str,
        *,
        parameter: str | None = None,
        column: str | int | None = None,
        row_index: int | None = None,
        remedies: Sequence[str] = (),
    ) -> None:
        super().__init__(reason)
        self.reason, self.parameter, self.column = reason, parameter, column
        self.row_index, self.remedies = row_index, tuple(remedies)

    def format_message(self, format_remedy: Callable[[str], str] = str) -> str:
        """Return the reason, the location and the remedies as one line."""
        location = [] if self.row_index is None else [f"row {self.row_index}"]
        location += [] if self.column is None else [f"column {self.column!r}"]
        message = f"{self.reason} at {', '.join(location)}" if location else self.reason
        remedies = ", or ".join(map(format_remedy, self.remedies))
        return f"{message}; {remedies}" if remedies else message

    def __str__(self) -> str:
        return self.format_message()


class InputError(JaxregError, ValueError):
    """An argument is invalid."""


class ConvergenceError(JaxregError, RuntimeError):
    """A solver did not reach the optimum. `fit.last_iterate` is where it stopped."""

    def __init__(self, reason: str, fit: Any = None, *, remedies: Sequence[str] = ()) -> None:
        super().__init__(reason, parameter="solver", remedies=remedies)
        self.fit = fit


class RankWarning(UserWarning):
    """The columns of X are collinear, so the coefficients are one solution of many."""


class SingularNoiseWarning(UserWarning):
    """The targets' residuals are linearly dependent, so full noise has an infinite likelihood."""


class EdgeWarning(UserWarning):
    """The best penalty is at an end of the grid, so a better one may lie beyond it."""
