"""Matching labelled hyperparameters and `Params` with the columns of the data, by name."""

from typing import Any

import numpy as np

from jaxreg.errors import InputError
from jaxreg.fitting.frames import NamedArray, extract_array, get_axis_labels, is_table_list
from jaxreg.model.arrays import convert_to_array
from jaxreg.model.component import ModelComponent
from jaxreg.model.names import Names
from jaxreg.runtime.pytree import replace

_SOURCES = {"features": "X", "targets": "y", "noise_features": "Z"}


def align_fields[T](instance: T, names: Names, batch_axis: int | None = None) -> T:
    """Return a prior, noise model or `Params` with each frame or series in the order of `names`.

    `instance.field_axes` gives the field of `Names` for each axis of a field. The labels of any
    other field must be the features or the targets. `batch_axis` indexes fits, and is skipped.
    """
    if (field_axes := getattr(instance, "field_axes", None)) is None:
        return instance
    aligned = {
        name: _align_value(name, value, field_axes.get(name), names, batch_axis)
        for name, value in vars(instance).items()
        if not isinstance(value, np.ndarray | float | None)
        if get_axis_labels(value) or is_table_list(value) or isinstance(value, NamedArray)
    }
    aligned |= {
        name: align_fields(value, names, batch_axis)
        for name, value in vars(instance).items()
        if isinstance(value, ModelComponent)
    }
    return replace(instance, **aligned) if aligned else instance


def _align_value(
    name: str, value: Any, roles: tuple[str, ...] | None, names: Names, batch_axis: int | None
) -> Any:
    if is_table_list(value) and batch_axis == 0:
        return [_align_value(name, member, roles, names, None) for member in value]
    if is_table_list(value):
        reason = f"{name} is a list of frames or series; combine them in one frame"
        raise InputError(reason, parameter=name)
    array = convert_to_array(name, extract_array(name, value))
    axes = [i for i in range(array.ndim) if batch_axis is None or i != batch_axis % array.ndim]
    if roles is not None and "rows" in roles:  # these labels are checked with those of X
        return array
    if roles is not None and roles[0] == "...":
        roles = roles[max(len(roles) - len(axes), 1) :]
    axis_labels, orders = get_axis_labels(value), {}
    for position, axis in enumerate(axes[: None if roles is None else len(roles)]):
        if axis_labels and axis_labels[axis] is not None:
            candidates = ("features", "targets") if roles is None else (roles[position],)
            if (order := find_label_order(name, axis_labels[axis], candidates, names)) is not None:
                orders[axis] = order
    if orders and len(axes) == 2 and roles is not None and roles == roles[:1] * 2:
        first_order = next(iter(orders.values()))
        orders = dict.fromkeys(axes, first_order) | orders  # one labelled axis describes both
        if name == "log_var" and any(order != sorted(order) for order in orders.values()):
            reason = "log_var is a Cholesky factor, so its labels must be in the order of y"
            raise InputError(reason, parameter=name, remedies=["reorder the columns of y"])
    for axis, order in orders.items():
        if len(order) == array.shape[axis]:  # the check of the shapes reports any other length
            array = np.take(array, order, axis)
    return array


def find_label_order(
    name: str, labels: Any, candidates: tuple[str, ...], names: Names
) -> list[int] | None:
    """Return the index in `labels` of each column, or None if they are paired by position."""
    given = list(map(str, labels))
    columns = {_SOURCES[role]: getattr(names, role) for role in candidates if getattr(names, role)}
    for expected in columns.values():
        if sorted(given) == sorted(expected):
            indices = {label: index for index, label in enumerate(given)}
            return [indices[label] for label in expected]
    is_named = any(not set(given).isdisjoint(expected) for expected in columns.values())
    if not columns or (given == list(map(str, range(len(given)))) and not is_named):
        return None
    described = " or ".join(f"of {key}, {list(value)!r:.200}" for key, value in columns.items())
    raise InputError(
        f"the labels of {name}, {given!r:.200}, are not the column names {described}",
        parameter=name,
        remedies=["label it with those names", f"pass {name}.to_numpy() to match by position"],
    )
