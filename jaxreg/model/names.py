"""The labels that a result carries beside its numbers."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxreg.errors import InputError
from jaxreg.runtime.versioned_state import register_private_type


@register_private_type
@dataclasses.dataclass(frozen=True, eq=False)
class LabelColumns:
    """Arrays with one label per fit, for batches too long for a tuple. It must own the arrays."""

    arrays: dict[str, np.ndarray]

    def __hash__(self) -> int:
        return hash(tuple((name, len(array)) for name, array in self.arrays.items()))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, LabelColumns) or list(self.arrays) != list(other.arrays):
            return False
        pairs = zip(self.arrays.values(), other.arrays.values(), strict=True)
        return all(a is b or (a.dtype == b.dtype and np.array_equal(a, b)) for a, b in pairs)


@register_private_type
@dataclasses.dataclass(frozen=True)
class Names:
    features: tuple[str, ...] | None = None
    targets: tuple[str, ...] | None = None
    labels: tuple[Any, ...] | None = None
    """One label per fit of `fit_groups`. With several `group_columns`, each is a tuple."""
    encoder: Callable[[Any], Any] | None = None
    """After `fit_formula`, the function from a new table to the columns of X."""
    dropped: int = 0
    """The number of rows that `fit_formula` dropped for missing values."""
    noise_features: tuple[str, ...] | None = None
    """The columns of Z under `LogLinearNoise`."""
    group_columns: tuple[str, ...] = ("group",)
    """The names of the columns of `groups`."""
    label_columns: LabelColumns | None = None
    """The labels of a batch that has no `labels`. They include any `group_columns`."""

    def merge(self, other: Names) -> Names:
        """Return the names of the rows of both. Raise if they name the columns differently."""
        merged = {}
        for field, parameter in (("features", "X"), ("targets", "y")):
            first, second = getattr(self, field), getattr(other, field)
            if first and second and first != second:
                raise InputError(
                    f"the columns of {parameter} differ: {first} and {second}",
                    parameter=parameter,
                    remedies=["select the same columns in the same order"],
                )
            merged[field] = first or second
        return dataclasses.replace(self, **merged)

    def select_labels(self, index: Any, batch_shape: tuple[int, ...]) -> Names:
        """Return the names of `fits[index]`. The labels are those of the last batch axis."""
        if self.labels is None and self.label_columns is None:
            return self
        labels = columns = None
        if (indices := _find_last_axis_indices(index, batch_shape)) is not None:
            if self.labels is not None:
                labels = tuple(self.labels[i] for i in indices)
            if self.label_columns is not None:
                arrays = self.label_columns.arrays.items()
                columns = LabelColumns({name: array[indices] for name, array in arrays})
        return dataclasses.replace(self, labels=labels, label_columns=columns)

    def build_label_columns(self, batch_shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        """Return the columns that identify each fit of a batch, in row-major order."""
        if not batch_shape:
            return {}
        if self.label_columns is not None:
            columns = self.label_columns.arrays
        elif self.labels is not None:
            is_single = len(self.group_columns) == 1
            columns = {
                name: convert_labels(self.labels if is_single else [a[i] for a in self.labels])
                for i, name in enumerate(self.group_columns)
            }
        else:
            return {"fit": np.arange(math.prod(batch_shape))}
        if len(batch_shape) == 1:
            return dict(columns)
        fit_indices, indices = np.divmod(np.arange(math.prod(batch_shape)), batch_shape[-1])
        return {"fit": fit_indices} | {name: array[indices] for name, array in columns.items()}


def convert_labels(labels: Sequence[Any]) -> np.ndarray:
    """Return one array element per label, even if the labels are tuples."""
    if labels and isinstance(labels[0], tuple):
        return np.fromiter(labels, object, len(labels))
    return np.array(labels)


def _find_last_axis_indices(index: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return the last-axis indices that `index` selects, if all leading axes share them."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(index)):
        return None
    if len(shape) == 1 and isinstance(index, int | np.integer | slice):  # no array of that length
        return np.arange(*index.indices(shape[0])) if isinstance(index, slice) else None
    indices = np.broadcast_to(np.arange(shape[-1]), shape)[index]
    if indices.ndim == 0 or 0 in indices.shape[:-1]:
        return None
    first = indices[(0,) * (indices.ndim - 1)]
    return first if (indices == first).all() else None
