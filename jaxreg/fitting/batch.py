"""What a per-fit program returns, and which of its arguments differ between the fits of a batch."""

from collections.abc import Callable
from typing import Any

import jax

from jaxreg.fitting.grouping import Grouping
from jaxreg.runtime.pytree import pytree, static
from jaxreg.statistics.device_rows import RowSource


@pytree
class Output:
    """What a program returns for one fit."""

    result: Any
    needs_next_level: Any = False
    row_values: Any = None
    """A pytree with one entry per row."""
    constants: Any = None
    """What the derivative needs. It is dropped for NumPy data."""


type Program = Callable[[RowSource, Any], Output]


@pytree
class Batch:
    size: int = static()
    is_mapped: tuple[bool, ...] = static()
    """Whether each leaf of `(data, args)` has a leading batch axis. Any further leaves have one."""
    grouping: Grouping | None = None
    """If given, `data` is one long table, and counts as mapped."""

    def get_flags(self, tree: Any) -> tuple[bool, ...]:
        leaf_count = len(jax.tree.leaves(tree))
        return (*self.is_mapped, *[True] * leaf_count)[:leaf_count]
