"""The status flags of a fit."""

import enum
from typing import Any


class Status(enum.IntFlag):
    """Flags in `fit.status`, which is 0 for an ordinary fit. `Status(int(s))` names them."""

    RANK_DEFICIENT = 1
    """The columns are collinear. The coefficients are those of minimum norm."""
    EXACT_FIT = 2
    """The residuals are 0, or their covariance is singular. The noise is 0 or its floor."""
    MAX_STEPS = 4
    """The solver reached `max_steps`. The estimates are NaN."""
    DIVERGED = 8
    """The solver overflowed, or the objective has no minimum. The estimates are NaN."""
    LOCAL_MINIMUM = 16
    """The solver converged from `init` to a minimum that is not the global one."""
    INVALID_DATA = 32
    """A value is not finite, or a weight or hyperparameter is negative. The estimates are NaN."""
    NO_DATA = 64
    """No row has positive weight. The estimates are NaN."""


UNCONVERGED = Status.MAX_STEPS | Status.DIVERGED
FAILED = UNCONVERGED | Status.INVALID_DATA | Status.NO_DATA


def has_flag(status: Any, flags: Status) -> Any:
    """Return whether each element of the integer array `status` has any of `flags`."""
    return status & flags.value != 0


def make_flag(flag: Status, condition: Any) -> Any:
    """Return an int32 array that is `flag` where the array `condition` is true, and else 0."""
    return condition.astype("int32") * flag.value
