"""Running a function of small arrays as one compiled call on a CPU.

XLA's runtime schedules each kernel separately, which costs more than a kernel of a few hundred
numbers does. In the body of a `scan`, that is most of the time.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.xla_metadata import xla_metadata_call

from jaxreg.runtime.chunking import is_cpu_target
from jaxreg.runtime.deferred_call import FlatFunction

_MAX_OPERAND_SIZE = 2**13  # larger kernels gain more from the runtime's threads


@dataclasses.dataclass(frozen=True)
class SmallCall:
    """A function for `call_deferred`. Under `vmap`, or on large operands, it is a plain call."""

    function: FlatFunction

    def vectorize(self, is_batched: tuple[bool, ...]) -> FlatFunction:
        return jax.vmap(self.function, tuple(0 if flag else None for flag in is_batched))

    def select_outputs(self, is_used: Sequence[bool]) -> SmallCall:
        """XLA would compute the unused outputs of a call that it does not inline."""
        return SmallCall(lambda *operands: [*itertools.compress(self.function(*operands), is_used)])

    def __call__(self, *operands: Any) -> Any:
        if not is_cpu_target() or any(operand.size > _MAX_OPERAND_SIZE for operand in operands):
            return self.function(*operands)
        # XLA gives this attribute to short loops itself. It changes no result.
        attributes = {"xla_cpu_small_call": True, "inlineable": False}
        return xla_metadata_call(self.function, **attributes)(*operands)
