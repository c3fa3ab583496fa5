"""A call that is traced only when it is lowered, inside `float64_scope`.

`jax.enable_x64` does not reach the rules that transform a function later, so float64 code cannot
be traced directly into a float32 program. Here each transformation only wraps the function, and
all of them run together at lowering. By then the batch axes and the platform are known too.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxreg.runtime.chunking import target_platform
from jaxreg.runtime.dtypes import float64_scope
from jaxreg.runtime.partition import Partition

type FlatFunction = Callable[..., Sequence[Any]]

_primitive = Primitive("jaxreg_deferred_call")
_primitive.multiple_results = True


def call_deferred(function: FlatFunction, operands: Sequence[Any], output_types: Any) -> list[Any]:
    """Return `function(*operands)`, whose shapes and dtypes are those of `output_types`.

    `function` must close over no tracer. If it has a method `vectorize(is_batched)`, `vmap` uses
    the function which that returns, on operands whose batch axis is the first. If it has
    `select_outputs(is_used)`, that gives the function to use once the others are eliminated.
    """
    # Inside `shard_map`, all operands and outputs vary over the same mesh axes.
    varying_axes = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    all_axes = frozenset().union(*varying_axes)
    operands = [
        operand
        if axes == all_axes
        else jax.lax.pcast(operand, tuple(all_axes - axes), to="varying")
        for operand, axes in zip(operands, varying_axes, strict=True)
    ]
    types = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in output_types)
    return _primitive.bind(*operands, function=function, output_types=types)


@_primitive.def_impl
def _evaluate(*operands: Any, function: FlatFunction, output_types: Any) -> Any:
    with float64_scope():
        return function(*operands)


@_primitive.def_abstract_eval
def _infer_types(*types: Any, function: FlatFunction, output_types: Any) -> Any:
    template = max(types, key=lambda aval: len(aval.sharding.mesh.axis_names))
    sharding = template.sharding.update(spec=jax.P())
    return [
        template.update(shape=leaf.shape, dtype=leaf.dtype, weak_type=False, sharding=sharding)
        for leaf in output_types
    ]


def _lower(context: Any, *operands: Any, function: FlatFunction, output_types: Any) -> Any:
    platforms = context.platforms or context.module_context.platforms
    plain_types = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in context.avals_in]
    with float64_scope(), target_platform(platforms[0]):
        return mlir.lower_fun(function)(context.replace(avals_in=plain_types), *operands)


def _batch(operands: Any, axes: Any, *, function: Any, output_types: Any) -> Any:
    is_batched = tuple(axis is not None for axis in axes)
    operands = [
        x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(operands, axes, strict=True)
    ]
    if hasattr(function, "vectorize"):
        function = function.vectorize(is_batched)
    else:
        function = jax.vmap(function, tuple(0 if flag else None for flag in is_batched))

    def call_batched(*operands: Any) -> list[Any]:
        size = len(operands[is_batched.index(True)])
        types = [leaf.update(shape=(size, *leaf.shape)) for leaf in output_types]
        return call_deferred(function, operands, types)

    partition = Partition.detect(operands, is_batched, splits_outputs=True)
    if partition:
        outputs = partition.map_shards(call_batched, *operands)
    else:
        outputs = call_batched(*operands)
    return outputs, [0] * len(outputs)


def _restrict(function: FlatFunction, operands: Any, inputs: Any, outputs: Any) -> FlatFunction:
    """Return `function` from the operands at indices `inputs` to the results at `outputs`."""

    def restricted(*values: Any) -> list[Any]:
        replaced = dict(zip(inputs, values, strict=True))
        results = function(*(replaced.get(i, operand) for i, operand in enumerate(operands)))
        return [results[i] for i in outputs]

    return restricted


def _wrap(function: Any, derivative: FlatFunction) -> FlatFunction:
    """Let a `function` with a method `wrap_derivative` pass its own rules on to `derivative`."""
    return (
        function.wrap_derivative(derivative) if hasattr(function, "wrap_derivative") else derivative
    )


def _differentiate(primals: Any, tangents: Any, *, function: Any, output_types: Any) -> Any:
    inputs = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    outputs = [i for i, leaf in enumerate(output_types) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    primal_count = len(primals)

    def push_forward(*values: Any) -> Any:
        restricted = _restrict(function, values[:primal_count], inputs, outputs)
        return jax.jvp(restricted, [values[i] for i in inputs], list(values[primal_count:]))[1]

    results = call_deferred(function, primals, output_types)
    operands = [*primals, *(tangents[i] for i in inputs)]
    pushed = iter(
        call_deferred(_wrap(function, push_forward), operands, [output_types[i] for i in outputs])
    )
    return results, [
        next(pushed) if i in outputs else ad.Zero(jax.typeof(result).to_tangent_aval())
        for i, result in enumerate(results)
    ]


def _transpose(cotangents: Any, *operands: Any, function: Any, output_types: Any) -> Any:
    inputs = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    outputs = [i for i, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero]
    types = [jax.ShapeDtypeStruct(operands[i].aval.shape, operands[i].aval.dtype) for i in inputs]
    known = [i for i in range(len(operands)) if i not in inputs]
    if not outputs:
        return [None] * len(operands)

    def pull_back(*values: Any) -> Any:
        constants = dict(zip(known, values, strict=False))
        padded = [constants.get(i) for i in range(len(known) + len(inputs))]
        transposed = jax.linear_transpose(_restrict(function, padded, inputs, outputs), *types)
        return transposed(list(values[len(known) :]))

    values = [*(operands[i] for i in known), *(cotangents[i] for i in outputs)]
    pulled = dict(
        zip(inputs, call_deferred(_wrap(function, pull_back), values, types), strict=True)
    )
    return [pulled.get(i) for i in range(len(operands))]


def _remove_unused_outputs(is_used: list[bool], *arguments: Any) -> tuple[list[bool], Any]:
    equation = arguments[-1]  # the arguments before it differ between JAX's releases
    if not any(is_used):
        return [False] * len(equation.invars), None
    if hasattr(function := equation.params["function"], "select_outputs"):
        types = tuple(itertools.compress(equation.params["output_types"], is_used))
        equation = equation.replace(
            outvars=list(itertools.compress(equation.outvars, is_used)),
            params={"function": function.select_outputs(is_used), "output_types": types},
        )
    return [True] * len(equation.invars), equation


partial_eval.dce_rules[_primitive] = _remove_unused_outputs
mlir.register_lowering(_primitive, _lower)
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _differentiate
ad.primitive_transposes[_primitive] = _transpose
