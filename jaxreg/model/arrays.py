"""Conversion of arguments to arrays, and checks of their shapes."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.errors import InputError
from jaxreg.model.component import ModelComponent

_REJECTED_KINDS = {"c": "complex numbers", "U": "text", "S": "text", "T": "text", "M": "dates"}


def convert_to_array(name: str, value: Any) -> Any:
    """Return `value` as a NumPy or JAX array of real numbers, without a copy if it is one."""
    if type(value) is not np.ndarray and not isinstance(value, jax.Array):
        value = _convert_array_like(name, value)
    if value.dtype.kind in "fiub" or jnp.issubdtype(value.dtype, jnp.floating):
        return value
    if value.dtype.kind == "O":
        return _convert_objects(name, value)
    content = _REJECTED_KINDS.get(value.dtype.kind, f"values of type {value.dtype}")
    raise InputError(f"{name} contains {content}; jaxreg fits real numbers", parameter=name)


def _convert_array_like(name: str, value: Any) -> Any:
    if hasattr(value, "todense"):
        raise InputError(f"{name} is a sparse matrix; pass {name}.todense()", parameter=name)
    is_sequence = isinstance(value, list | tuple)
    if is_sequence and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        check_unmasked(name, value)
        return jnp.asarray(value)
    return convert_to_numpy(name, value)


def convert_to_numpy(name: str, value: Any) -> np.ndarray:
    """Return `np.asarray(value)`, unless that would discard a mask."""
    check_unmasked(name, value)
    try:
        array = np.asanyarray(value)
    except ValueError as error:
        raise InputError(f"{name} is not a rectangular array: {error}", parameter=name) from None
    if np.ma.isMaskedArray(array):  # `__array__` may return one, as that of a netCDF variable does
        check_unmasked(name, array)
    return np.asarray(array)


def check_unmasked(name: str, value: Any) -> None:
    """Raise if `value`, or an element of a nested sequence, has masked entries."""
    if isinstance(value, np.ma.MaskedArray):
        if np.any(value.recordmask):
            raise InputError(
                f"{name} has masked entries",
                parameter=name,
                remedies=["remove their rows", "fill them, and give their rows weight 0"],
            )
    elif isinstance(value, np.ndarray) and value.dtype.kind == "O":
        check_unmasked(name, value.ravel().tolist())
    elif _is_container_type(type(value)) and any(map(_is_container_type, set(map(type, value)))):
        for element in value:
            check_unmasked(name, element)


def _is_container_type(kind: type) -> bool:
    return issubclass(kind, np.ma.MaskedArray | Sequence) and not issubclass(kind, str | bytes)


def _convert_objects(name: str, value: np.ndarray) -> np.ndarray:
    check_unmasked(name, value)
    for entry in value.flat:
        if isinstance(entry, str | bytes | complex) or not hasattr(entry, "__float__"):
            is_text = isinstance(entry, str | bytes)
            content = "text" if is_text else "a value that is not a real number"
            reason = f"{name} contains {content}, {entry!r:.40}; jaxreg fits real numbers"
            raise InputError(reason, parameter=name)
    return value.astype(np.float64)


def convert_fields[T](instance: T, keeps_integers: bool = False) -> T:
    """Return a prior, noise model, solver or `Params` with each number or list as an array.

    NumPy arrays become float64, so that the type of a number selects no compiled program.
    """
    result = object.__new__(type(instance))
    for name, value in vars(instance).items():
        is_leaf = name not in getattr(instance, "static_names", ()) and not callable(value)
        is_numeric = isinstance(value, float | int | list | tuple) or hasattr(value, "shape")
        is_key = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.extended)
        converts = is_leaf and (is_numeric or isinstance(value, complex)) and not is_key
        if isinstance(value, ModelComponent):
            value = convert_fields(value, keeps_integers)
        elif converts:
            value = convert_to_array(name, value)
            if type(value) is np.ndarray and not (keeps_integers and value.dtype.kind in "iub"):
                value = value.astype(np.float64, copy=False)
        vars(result)[name] = value
    return result


def check_shape(name: str, value: Any, *allowed_shapes: tuple[int, ...]) -> None:
    is_array = not isinstance(value, str | Mapping | None)
    if not is_array or np.shape(value) not in allowed_shapes:
        choices = " or ".join(map(str, dict.fromkeys(allowed_shapes)))
        actual = np.shape(value) if is_array else f"be {value!r}"
        raise InputError(f"{name} must have shape {choices}, not {actual}", parameter=name)
