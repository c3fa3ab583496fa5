"""A call whose `vmap`, and that of its derivatives, is a loop over chunks that stay in cache."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax

from jaxreg.runtime.chunking import get_chunk_size
from jaxreg.runtime.deferred_call import FlatFunction, call_deferred

_CHUNK_SIZE_FACTOR = 2


def call_in_chunks[T](function: Callable[..., T], *arguments: Any, output_types: Any = None) -> T:
    """Return `function(*arguments)`. It must close over no tracer.

    As under `jax.checkpoint`, reverse mode keeps only the arguments. The results are cast to
    any `output_types`.
    """
    operands, structure = jax.tree.flatten(arguments)
    if output_types is None:
        output_types = jax.eval_shape(function := jax.jit(function), *arguments)
    types, output_structure = jax.tree.flatten(output_types)

    def call_flat(*operands: Any) -> list[Any]:
        outputs = jax.tree.leaves(function(*jax.tree.unflatten(structure, operands)))
        return [output.astype(like.dtype) for output, like in zip(outputs, types, strict=True)]

    outputs = call_deferred(_ChunkedCall(call_flat), operands, types)
    return jax.tree.unflatten(output_structure, outputs)


@dataclasses.dataclass(frozen=True)
class _ChunkedCall:
    function: FlatFunction

    def __call__(self, *operands: Any) -> Any:
        return self.function(*operands)

    def wrap_derivative(self, derivative: FlatFunction) -> _ChunkedCall:
        return _ChunkedCall(derivative)

    def vectorize(self, is_batched: tuple[bool, ...]) -> FlatFunction:
        def call_chunks(*operands: Any) -> Any:
            mapped = list(itertools.compress(operands, is_batched))
            size = len(mapped[0])

            def call_member(members: list[Any]) -> Any:
                remaining = iter(members)
                pairs = zip(operands, is_batched, strict=True)
                return self(*(next(remaining) if flag else shared for shared, flag in pairs))

            limit = _CHUNK_SIZE_FACTOR * get_chunk_size(
                max(a.size for a in operands) // max(size, 1)
            )
            if size <= limit:
                return jax.vmap(call_member)(mapped)
            # A remainder would be compiled separately.
            divisors = (k for k in range(limit, limit // 4, -1) if size % k == 0)
            return jax.lax.map(
                jax.checkpoint(call_member), mapped, batch_size=next(divisors, limit)
            )

        return call_chunks
