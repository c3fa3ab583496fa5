"""Pickles that survive refactoring: a version, NumPy arrays, and the names of public classes."""

import dataclasses
from typing import Any

import jax
import numpy as np

STATE_VERSION = 1

_private_types: dict[str, type] = {}


def register_private_type[T](cls: type[T]) -> type[T]:
    """Let a public object store instances of the dataclass `cls`, as dicts tagged with its name."""
    _private_types[cls.__name__] = cls
    return cls


def public[T](cls: type[T]) -> type[T]:
    """Pickle the dataclass `cls` under its name in the `jaxreg` namespace, as a versioned state."""
    _private_types.pop(cls.__name__, None)
    cls.__module__ = "jaxreg"
    cls.__getstate__, cls.__setstate__ = _get_state, _set_state  # type: ignore[attr-defined, method-assign]
    return cls


def _get_state(self: Any) -> dict[str, Any]:
    if "_deferred" in vars(self):  # some fields are computed when they are read
        self = dataclasses.replace(self)
    return {"version": STATE_VERSION, "fields": _encode(vars(self))}


def _set_state(self: Any, state: dict[str, Any]) -> None:
    version = state.get("version", 0)
    if version > STATE_VERSION:
        raise ValueError(
            f"this {type(self).__name__} was pickled in format {version}, and this release reads "
            f"formats up to {STATE_VERSION}; upgrade jaxreg"
        )
    # Format 0 is the bare dict of fields. Classes whose fields have changed are in `migrations`.
    vars(self).update(_decode(state["fields"]) if version else state)


def _encode(value: Any) -> Any:
    if isinstance(value, jax.Array):
        return np.asarray(value)
    if _private_types.get(type(value).__name__) is type(value):
        return {"__type__": type(value).__name__, "fields": _encode(vars(value))}
    return _map_container(_encode, value)


def _decode(value: Any) -> Any:
    if type(value) is not dict or "__type__" not in value:
        return _map_container(_decode, value)
    instance: Any = object.__new__(_private_types[value["__type__"]])
    vars(instance).update(_decode(value["fields"]))
    return instance


def _map_container(function: Any, value: Any) -> Any:
    if type(value) is dict:
        return {key: function(item) for key, item in value.items()}
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value
