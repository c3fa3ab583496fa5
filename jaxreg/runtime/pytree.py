"""Frozen dataclasses that JAX can trace, and operations on pytrees."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.runtime.versioned_state import register_private_type


def static(*, default: Any = dataclasses.MISSING, kw_only: bool = False) -> Any:
    """Declare a field that selects the compiled program, where other fields are its inputs."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def pytree[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass, and register it with JAX."""
    make_dataclass = dataclasses.dataclass(frozen=True, repr="__repr__" not in vars(cls))
    return register_private_type(jax.tree_util.register_dataclass(make_dataclass(cls)))


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
class Extensible:
    """A base class whose every subclass is a frozen dataclass and a pytree, with no decorator.

    `static` fields, and attributes that are or contain text or functions, are static. The others
    are traced.
    """

    __slots__ = ("__dict__", "__weakref__", "_text_leaf_names")
    static_names: ClassVar[set[str]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, init="__init__" not in vars(cls))(cls)
        del cls.__setattr__, cls.__delattr__  # a subclass may apply `dataclass` again
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        cls.static_names = {field.name for field in fields if field.metadata.get("static")}

        def flatten(self: Any) -> tuple[list[Any], Any]:
            traced, constants, leaf_names = {}, [], getattr(self, "_text_leaf_names", ())
            for name, value in sorted(vars(self).items()):
                if name in cls.static_names or (name not in leaf_names and _is_constant(value)):
                    constants.append((name, value))
                else:
                    traced[name] = value
            return list(traced.values()), (tuple(traced), tuple(constants))

        def unflatten(layout: Any, values: Any) -> Any:
            instance = object.__new__(cls)
            vars(instance).update(zip(layout[0], values, strict=True), **dict(layout[1]))
            if any(map(_is_constant, values)):  # orbax replaces each leaf with its name
                object.__setattr__(instance, "_text_leaf_names", layout[0])
            return instance

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")
        vars(self)[name] = value


def _is_constant(value: Any) -> bool:
    return callable(value) or any(isinstance(a, str) or callable(a) for a in jax.tree.leaves(value))


class Batched:
    """A base class for pytrees whose leaves all have the leading axes `batch_shape`."""

    @property
    def batch_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError(f"this is one {type(self).__name__}, not a batch")
        return self.batch_shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> Self:
        shape, indices = self.batch_shape, index if isinstance(index, tuple) else (index,)
        index_count = sum(i is not None and i is not ... for i in indices)
        if index_count > len(shape):
            raise IndexError(f"too many indices for a batch of shape {shape}")
        if isinstance(index, int) and not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for a batch of {len(self)}")
        filler = (slice(None),) * (len(shape) - index_count)  # `...` spans only the batch axes
        indices = tuple(j for i in indices for j in (filler if i is ... else (i,)))
        return convert_flags(index_tree(self, indices))

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))


def replace[T](instance: T, **changes: Any) -> T:
    """Return a copy of `instance` with `changes`, without calling its `__init__`."""
    result = object.__new__(type(instance))
    vars(result).update(vars(instance), **changes)
    return result


def convert_flags[T](instance: T) -> T:
    """Return `instance` with each `np.bool_` field as an array, since orbax rejects that scalar."""
    fields = vars(instance).items()
    return replace(instance, **{name: np.array(a) for name, a in fields if type(a) is np.bool_})


def select_tree[T](condition: Any, if_true: T, if_false: T) -> T:
    """Apply `jnp.where` to two pytrees of one structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def index_tree[T](tree: T, index: Any) -> T:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def slice_tree[T](tree: T, start: Any, length: int) -> T:
    """Return `length` elements of each leaf, from a `start` that may be traced."""
    take = functools.partial(jax.lax.dynamic_slice_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda leaf: take(leaf, start, length), tree)


def update_tree[T](tree: T, values: T, start: Any) -> T:
    """Return `tree` with `values` written from `start` on: the inverse of `slice_tree`."""
    put = functools.partial(jax.lax.dynamic_update_slice_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda old, new: put(old, new, start, 0), tree, values)


def fill_tree(tree: Any, value: Any) -> Any:
    """Return a pytree with the structure of `tree` and `value` at every leaf."""
    return jax.tree.map(lambda _: value, tree)


def make_zeros(types: Any, *leading_shape: int) -> Any:
    """Return zeros with the shapes and dtypes of the leaves of `types`, after `leading_shape`."""
    return jax.tree.map(lambda leaf: jnp.zeros((*leading_shape, *leaf.shape), leaf.dtype), types)


def get_in_axes(tree: Any, is_mapped: Sequence[bool]) -> Any:
    """Return the `in_axes` of `jax.vmap` for `tree`, given a flag per leaf."""
    return jax.tree.unflatten(jax.tree.structure(tree), [0 if flag else None for flag in is_mapped])
