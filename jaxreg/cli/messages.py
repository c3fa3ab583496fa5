"""Errors and warnings in the terms of the command line: options, and rows counted from 1."""

import contextlib
import re
import sys

from jaxreg.errors import JaxregError, Remedy
from jaxreg.reporting.table import escape_control_characters

REMEDY_TRANSLATIONS: dict[str, str] = {
    Remedy.SET_NOISE_FLOOR: "pass --noise-floor",
    Remedy.USE_RIDGE: "use --ridge",
    Remedy.USE_DIAGONAL_NOISE: "pass --noise diagonal",
    Remedy.USE_WHITENED_COORDINATES: "pass --coordinates whitened",
    Remedy.INCREASE_MAX_STEPS: "increase --max-steps or --tol",
    Remedy.REDUCE_LEARNING_RATE: "use a smaller --learning-rate",
    Remedy.CHANGE_LEARNING_RATE: "use another --learning-rate",
    Remedy.USE_NEWTON: "pass --solver newton",
    # Both commands report the next two, and their options differ: --solver and --solvers.
    Remedy.USE_CLOSED_FORM: "use the solver closed-form",
    Remedy.USE_LBFGS: "use the solver lbfgs",
    Remedy.DROP_MISSING_ROWS: "pass --missing drop",
}


def format_error(error: Exception) -> str:
    """Return the message of `error`, with its row index and remedies translated."""
    if not isinstance(error, JaxregError):
        is_descriptive = isinstance(error, ValueError | RuntimeError | ImportError | OSError)
        parts = [] if is_descriptive and str(error) else [type(error).__name__]
        return ": ".join(filter(None, [*parts, str(error)]))
    row_number = None if error.row_index is None else error.row_index + 1
    renumbered = JaxregError(
        error.reason, column=error.column, row_index=row_number, remedies=error.remedies
    )
    return renumbered.format_message(lambda remedy: REMEDY_TRANSLATIONS.get(remedy, remedy))


def translate_remedies(text: str) -> str:
    """Return a warning or a note, which has no fields, with options in place of keywords."""
    return re.sub("|".join(map(re.escape, Remedy)), lambda m: REMEDY_TRANSLATIONS[m[0]], text)


def print_diagnostic(severity: str, message: object) -> None:
    if sys.stderr is not None:  # `print` would use standard output
        with contextlib.suppress(OSError):
            print(f"jaxreg: {severity}: {escape_control_characters(message)}", file=sys.stderr)
