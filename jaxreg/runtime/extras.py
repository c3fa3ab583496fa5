"""Optional dependencies."""

import importlib
from types import ModuleType
from typing import Literal


def import_extra(
    module: str, extra: Literal["plot", "formula", "sklearn", "spreadsheet"]
) -> ModuleType:
    """Import `module`, or raise an ImportError that says how to install `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"this feature requires {error.name or module}, which is not installed; "
            f"run pip install '.[{extra}]' in a clone of jaxreg",
            name=error.name,
        ) from error
