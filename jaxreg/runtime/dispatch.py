"""The boundary between a caller's arrays and jaxreg's float64 arithmetic.

Concrete arrays in host memory are processed from Python, which streams rows, uses every core and
compiles only the stages that the data needs. Anything else becomes one XLA program.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.runtime.chunking import is_cpu_target
from jaxreg.runtime.control_flow import is_tracing
from jaxreg.runtime.deferred_call import call_deferred
from jaxreg.runtime.dtypes import FLOAT32, float64_scope
from jaxreg.runtime.partition import Partition
from jaxreg.runtime.pytree import pytree, static
from jaxreg.runtime.small_call import SmallCall


def returns_numpy(*arguments: Any) -> bool:
    """Return whether a call involves neither a JAX array nor a trace."""
    return not _list_jax_arrays(jax.tree.leaves(arguments)) and not is_tracing()


def _list_jax_arrays(leaves: list[Any]) -> list[jax.Array]:
    return [a for a in leaves if type(a) is not np.ndarray and isinstance(a, jax.Array)]


def get_output_dtype(dtype: np.dtype, *arguments: Any) -> np.dtype:
    """Return `dtype` for a NumPy call, and else the nearest dtype that JAX's setting allows."""
    if dtype == FLOAT32 or jax.enable_x64.value or returns_numpy(arguments):
        return dtype
    return FLOAT32


def dispatch(
    function: Callable[..., Any],
    *arguments: Any,
    surrogate: Callable[..., Any] | None = None,
    partition: Partition | None = None,
    is_loop_step: bool = False,
) -> Any:
    """Return `function(*arguments)`, computed in `float64_scope` from unrounded arguments.

    Args:
        surrogate: defines the derivatives. `function` then returns `(outputs, constants)`, and
            `surrogate(outputs, constants, *arguments)` is a differentiable function that equals
            `outputs` near these arguments. Only the outputs are returned.
        partition: how the leaves of `arguments` are sharded, if they are.
        is_loop_step: whether `function` is often the body of a `scan`, and so a `SmallCall`.
            It then needs a `surrogate`.
    """
    leaves, structure = jax.tree.flatten(arguments)
    jax_arrays = _list_jax_arrays(leaves)
    if is_tracing() or (jax_arrays and not _are_in_host_memory(jax_arrays)):
        with jax.transfer_guard("allow"):
            leaves = [leaf if isinstance(leaf, jax.Array) else _protect(leaf) for leaf in leaves]
            outputs = _run_program(function, surrogate, partition, is_loop_step, structure, leaves)
        # Dispatch is asynchronous, and XLA may read a NumPy buffer that the caller then reuses.
        must_wait = not is_tracing() and len(jax_arrays) < len(leaves)
        return jax.block_until_ready(outputs) if must_wait else outputs
    with float64_scope():
        outputs = function(*(to_numpy(arguments) if jax_arrays else arguments))
    outputs = outputs[0] if surrogate else outputs
    return to_device(outputs) if jax_arrays else outputs


def to_numpy[T](tree: T) -> T:
    """Return `tree` with each JAX array, apart from random keys, as a NumPy view or copy."""

    def convert(leaf: Any) -> Any:
        is_array = isinstance(leaf, jax.Array)
        is_plain = is_array and not jnp.issubdtype(leaf.dtype, jax.dtypes.extended)
        return np.asarray(leaf) if is_plain else leaf

    with jax.transfer_guard("allow"):
        return jax.tree.map(convert, tree)


def to_device[T](tree: T) -> T:
    leaves, structure = jax.tree.flatten(tree)
    with jax.transfer_guard("allow"), jax.debug_nans(False), jax.debug_infs(False):
        return jax.tree.unflatten(
            structure, _copy_to_device([np.asarray(leaf).view() for leaf in leaves])
        )


_copy_to_device = jax.jit(lambda leaves: leaves)  # faster than `device_put` on many leaves


def append_axis(array: Any) -> Any:
    """Return `array[..., None]`. In host memory that is a view, for which nothing is compiled."""
    if isinstance(array, np.ndarray) or is_tracing() or not _are_in_host_memory([array]):
        return array[..., None]
    with jax.transfer_guard("allow"), jax.enable_x64(True):
        return jax.device_put(np.asarray(array)[..., None], may_alias=True)


def _are_in_host_memory(arrays: list[jax.Array]) -> bool:
    return is_cpu_target() and not any(array.committed for array in arrays)


@pytree
class RawBits:
    """A 64-bit array as pairs of uint32, which JAX does not round when x64 is off."""

    bits: Any
    dtype: np.dtype = static()


def _protect(leaf: Any) -> Any:
    array = np.asarray(leaf)
    dtype = np.dtype(np.float64 if array.itemsize > 8 else array.dtype.newbyteorder("="))
    array = array.astype(dtype, copy=False)
    if dtype.itemsize < 8 or jax.enable_x64.value:
        return array.view()  # JAX caches a conversion by the identity of the array
    return RawBits(np.ascontiguousarray(array[..., None]).view(np.uint32), dtype)


def _encode_bits(leaf: jax.Array) -> Any:
    leaf = jnp.asarray(leaf)
    if leaf.dtype.itemsize < 8:
        return RawBits(leaf, leaf.dtype)
    return RawBits(jax.lax.bitcast_convert_type(leaf, jnp.uint32), leaf.dtype)


def _decode_bits(tree: Any) -> Any:
    def decode(node: Any) -> Any:
        if not isinstance(node, RawBits):
            return node
        is_raw = node.bits.dtype != node.dtype
        return jax.lax.bitcast_convert_type(node.bits, node.dtype) if is_raw else node.bits

    return jax.tree.map(decode, tree, is_leaf=lambda node: isinstance(node, RawBits))


@jax.jit(static_argnums=(0, 1, 2, 3, 4))
def _run_program(
    function: Any,
    surrogate: Any,
    partition: Partition | None,
    is_loop_step: bool,
    structure: Any,
    leaves: list[Any],
) -> Any:
    has_x64 = jax.enable_x64.value

    def narrow(leaf: Any) -> jax.Array:
        leaf = jnp.asarray(leaf)
        with jax.enable_x64(has_x64):
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
        return jax.lax.convert_element_type(leaf, dtype)

    def compute(keeps_constants: bool, leaves: Any) -> tuple[Any, Any]:
        outputs = function(*structure.unflatten(_decode_bits(leaves)))
        outputs, constants = outputs if surrogate else (outputs, None)
        constants = jax.tree.map(_encode_bits, constants) if keeps_constants else None
        return jax.tree.map(narrow, outputs), constants

    def approximate(outputs: Any, constants: Any, leaves: Any) -> Any:
        arguments = structure.unflatten(_decode_bits(leaves))
        nearby = surrogate(outputs, _decode_bits(constants), *arguments)
        return jax.tree.map(lambda new, old: new.astype(old.dtype), nearby, outputs)

    def solve(keeps_constants: bool, leaves: Any) -> Any:
        is_small = is_loop_step and partition is None
        return _call_in_float64(
            functools.partial(compute, keeps_constants), leaves, is_small=is_small
        )

    def run(*leaves: Any) -> Any:
        return (_define_jvp(solve, approximate) if surrogate else solve)(False, list(leaves))[0]

    return partition.map_shards(run, *leaves) if partition else run(*leaves)


def _define_jvp(solve: Callable[..., Any], approximate: Callable[..., Any]) -> Callable[..., Any]:
    """Give `solve(keeps_constants, leaves)` the derivative of `approximate` at its results."""
    differentiable = jax.custom_jvp(solve, nondiff_argnums=(0,))

    def differentiate(keeps_constants: bool, primals: Any, tangents: Any) -> Any:
        results = differentiable(True, *primals)
        outputs, constants = jax.lax.stop_gradient(results)
        values, structure = jax.tree.flatten(primals[0])
        changes = {
            i: tangent
            for i, tangent in enumerate(jax.tree.leaves(tangents))
            if isinstance(tangent, jax.Array) and tangent.dtype != jax.float0
        }

        def evaluate(moved: dict[int, Any]) -> Any:
            leaves = jax.tree.unflatten(structure, [moved.get(i, v) for i, v in enumerate(values)])
            nearby = _call_in_float64(approximate, outputs, constants, leaves, output_types=outputs)
            return nearby, constants if keeps_constants else None

        pushed = jax.jvp(evaluate, ({i: values[i] for i in changes},), (changes,))[1]
        return results if keeps_constants else (results[0], None), pushed

    differentiable.defjvp(differentiate, symbolic_zeros=True)
    return differentiable


def _call_in_float64(
    function: Callable[..., Any], *arguments: Any, output_types: Any = None, is_small: bool = False
) -> Any:
    """Defer `function`. Without `output_types` it is traced now, and may close over tracers."""
    operands, structure = jax.tree.flatten(arguments)

    def call_flat(*operands: Any) -> Any:
        return jax.tree.leaves(function(*jax.tree.unflatten(structure, operands)))

    if output_types is None:
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
        with float64_scope():
            jaxpr, output_types = jax.make_jaxpr(function, return_shape=True)(*types)
        constants = [None if isinstance(c, jax.core.Tracer) else c for c in jaxpr.consts]
        operands = [*(c for c in jaxpr.consts if isinstance(c, jax.core.Tracer)), *operands]

        def call_flat(*operands: Any) -> Any:
            remaining = iter(operands)
            values = [next(remaining) if constant is None else constant for constant in constants]
            return jax.core.eval_jaxpr(jaxpr.jaxpr, values, *remaining)

    types, output_structure = jax.tree.flatten(output_types)
    outputs = call_deferred(SmallCall(call_flat) if is_small else call_flat, operands, types)
    return jax.tree.unflatten(output_structure, outputs)


def forbid_derivatives[T](caller: str, tree: T) -> T:
    """Return `tree`, or raise if it is being differentiated, which would give silent zeros."""
    return jax.tree.map(
        lambda leaf: _identity(caller, leaf) if isinstance(leaf, jax.core.Tracer) else leaf, tree
    )


_identity = jax.custom_jvp(lambda caller, leaf: leaf, nondiff_argnums=(0,))


@_identity.defjvp
def _reject_derivative(caller: str, primals: Any, tangents: Any) -> Any:
    raise TypeError(
        f"{caller} cannot be differentiated; to treat its results as constants, pass its "
        "arguments through jax.lax.stop_gradient"
    )
