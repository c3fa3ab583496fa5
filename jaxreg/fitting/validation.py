"""Where data enters: every entry point's arguments become one `Request`."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxreg.errors import InputError
from jaxreg.fitting.alignment import align_fields
from jaxreg.fitting.batch import Batch
from jaxreg.fitting.config import FitConfig, check_init, check_limits, is_wide, parse_options
from jaxreg.fitting.frames import (
    check_fit_labels,
    check_row_labels,
    extract_array,
    get_column_names,
)
from jaxreg.fitting.grouping import Grouping, encode_labels, get_label_column_names, list_labels
from jaxreg.model.arrays import convert_to_array
from jaxreg.model.data import RegressionData, check_data_shapes, get_epsilon
from jaxreg.model.model import Model
from jaxreg.model.names import Names
from jaxreg.model.noise import NoiseModel
from jaxreg.runtime.dispatch import append_axis, get_output_dtype
from jaxreg.runtime.dtypes import get_working_dtype
from jaxreg.runtime.partition import Partition
from jaxreg.runtime.pytree import fill_tree, replace
from jaxreg.solvers.coordinates import ParamsFormat

type InAxes = int | Sequence[int | None] | Mapping[str, int | None]

DATA_NAMES = "X", "y", "weights", "precision"
_ROW_NAMES = *DATA_NAMES, "noise"
"""The argument that each leading field of `RegressionData` comes from."""


@dataclasses.dataclass(frozen=True)
class Request:
    """Checked arguments. In a batch, the mapped axis of each array is its first."""

    data: RegressionData
    config: FitConfig
    """Its noise model has no per-row hyperparameter: that is in `data`."""
    batch: Batch | None
    names: Names

    @property
    def arguments(self) -> tuple[RegressionData, FitConfig, Batch | None]:
        return self.data, self.config, self.batch

    def detect_partition(self) -> tuple[Request, Partition | None]:
        """Return how the rows of one fit, or the fits of a batch, are sharded, if they are."""
        data, config, batch = self.arguments
        if type(data.X) is np.ndarray or (batch is not None and batch.grouping is not None):
            return self, None
        flags = (
            jax.tree.leaves((fill_tree(data, True), fill_tree(config, False)))
            if batch is None
            else batch.is_mapped
        )
        partition = Partition.detect((data, config), flags, splits_outputs=batch is not None)
        if partition is None or batch is not None:
            return self, partition
        if data.noise_features is not None:
            reason = "LogLinearNoise needs its rows on one device; shard a batch of fits instead"
            raise InputError(reason, parameter="noise")
        data = replace(data, axis_names=partition.axis_names)
        config = replace(config, uses_dual=False)
        return replace(self, data=data, config=config), partition


def read_arrays(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `DATA_NAMES` as arrays that are neither copied nor cast."""
    if data["X"] is None or data["y"] is None:
        parameter = "X" if data["X"] is None else "y"
        raise InputError("X and y must be arrays, not None", parameter=parameter)
    return {
        name: value if value is None else convert_to_array(name, extract_array(name, value))
        for name, value in data.items()
    }


def read_arguments(
    data: Mapping[str, Any],
    options: Mapping[str, Any],
    in_axes: InAxes | None = None,
    **row_labels: Any,
) -> tuple[dict[str, Any], Names, dict[str, int]]:
    """Return `data` and `options` with their labels checked, the names, and the batch axes."""
    arrays, names = read_arrays(data), Names()
    axes = {} if in_axes is None else _parse_in_axes(in_axes, arrays, options)
    noise = options.get("noise")
    Z = noise.get_row_features() if isinstance(noise, NoiseModel) else None
    labelled = {
        name: value
        for name, value in {**data, "Z": Z, **row_labels}.items()
        if value is not None and type(value) is not np.ndarray
    }
    if labelled or axes:
        mapped = {name: (value, axes[name]) for name, value in data.items() if name in axes}
        for name in [name for name in options if name in axes]:
            fields = getattr(options[name], "__dict__", {})
            mapped |= {field: (value, axes[name]) for field, value in fields.items()}
        check_fit_labels(mapped)
        check_row_labels(axes | {"Z": axes.get("noise")}, **labelled)
        names = Names(
            get_column_names("X", data["X"], axes.get("X")),
            get_column_names("y", data["y"], axes.get("y")),
            noise_features=get_column_names("Z", Z, axes.get("noise")),
        )
    aligned = {name: align_fields(value, names, axes.get(name)) for name, value in options.items()}
    return arrays | aligned, names, axes


def build_data(
    arrays: Mapping[str, Any], mapped_names: Any = (), noise_features: Any = None
) -> RegressionData:
    """Return the arrays as `RegressionData`. Those in `mapped_names` have a leading batch axis."""

    def add_column_axis(name: str, array: Any) -> Any:
        is_vector = array is not None and array.ndim == 1 + (name in mapped_names)
        return append_axis(array) if is_vector else array

    members = {name: _get_member(arrays[name]) for name in DATA_NAMES if name in mapped_names}
    check_data_shapes(*(members.get(name, arrays[name]) for name in DATA_NAMES))
    X, Y = add_column_axis("X", arrays["X"]), add_column_axis("y", arrays["y"])
    weights, precision = arrays["weights"], arrays["precision"]
    Z, epsilons = add_column_axis("noise", noise_features), (get_epsilon(X), get_epsilon(Y))
    if X.shape[-2] == 0:  # XLA cannot reduce zero rows, so they become one row of weight 0
        parts = X, Y, np.zeros(0) if weights is None else weights, precision, Z
        pairs = zip(parts, (name in mapped_names for name in _ROW_NAMES), strict=True)
        X, Y, weights, precision, Z = itertools.starmap(_make_zero_row, pairs)
    return RegressionData(X, Y, weights, precision, Z, None, epsilons)


def _make_zero_row(array: Any, axis: int) -> Any:
    if array is None:
        return None
    return np.zeros((*array.shape[:axis], 1, *array.shape[axis + 1 :]), array.dtype)


def build_request(
    X: Any,
    y: Any,
    weights: Any,
    precision: Any,
    options: Any,
    *,
    in_axes: InAxes | None = None,
    groups: Any = None,
    allows_dual: bool = True,
    **row_labels: Any,
) -> Request:
    """Check the arguments of one fit, of a batch along `in_axes`, or of `groups`.

    `row_labels` are further per-row arguments, of which only the labels are checked.
    """
    arguments = {"X": X, "y": y, "weights": weights, "precision": precision}
    given, names, axes = read_arguments(arguments, options, in_axes, groups=groups, **row_labels)
    model, solver, init = parse_options(**{name: given[name] for name in options})
    settings = {"prior": model.prior, "noise": model.noise, "solver": solver, "init": init}
    given |= settings
    for name, axis in axes.items():
        given[name] = jax.tree.map(functools.partial(_move_to_front, name, axis), given[name])
    size = None if in_axes is None else _get_batch_size({name: given[name] for name in axes})
    data = build_data(given, axes, given["noise"].get_row_features())

    member = given | {name: jax.tree.map(_get_member, given[name]) for name in axes}
    member_model = Model(model.intercept, member["prior"], member["noise"])
    n, p, m = len(member["X"]), data.X.shape[-1], data.Y.shape[-1]
    member_model.check_shapes(n, p, m)
    check_init(member["init"], member_model, p, m)
    grouping = None
    if groups is not None:
        grouping, labels = read_groups(groups, n)
        size = len(labels)
        n = int(grouping.sizes.max())
        columns = get_label_column_names("groups", groups)
        names = replace(names, labels=labels, group_columns=columns)
    uses_dual = allows_dual and is_wide(n, p, member_model)
    check_limits(member_model, solver, n if uses_dual else p, m)

    format = ParamsFormat(
        member["y"].shape[1:], get_output_dtype(get_working_dtype(data.X, data.Y), given)
    )
    model = Model(model.intercept, given["prior"], given["noise"].replace_row_features(None))
    config = FitConfig(model, given["solver"], given["init"], format, uses_dual)
    if size is None:
        return Request(data, config, None, names)
    row_parts = zip(_ROW_NAMES, vars(data).values(), strict=False)
    flags = [fill_tree(part, name in axes or grouping is not None) for name, part in row_parts]
    parts = model.prior, model.noise, config.solver, config.init
    flags += [fill_tree(part, name in axes) for name, part in zip(settings, parts, strict=True)]
    return Request(data, config, Batch(size, tuple(jax.tree.leaves(flags)), grouping), names)


def read_groups(groups: Any, n: int, name: str = "groups") -> tuple[Grouping, tuple[Any, ...]]:
    """Return the grouping of n rows by their labels, and the distinct labels in sorted order."""
    labels, codes = encode_labels(name, groups, n)
    if n == 0:
        raise InputError("X has no rows", parameter="X")
    grouping, used_codes = Grouping.from_codes(codes)
    return grouping, tuple(list_labels(labels[used_codes]))


def _get_member(array: Any) -> Any:
    """Return a placeholder with the shape of one element of a batch."""
    return None if array is None else np.broadcast_to(0.0, array.shape[1:])


def _parse_in_axes(
    in_axes: InAxes, arrays: Mapping[str, Any], options: Mapping[str, Any]
) -> dict[str, int]:
    """Return the batch axis of each of the arguments that has one."""
    given = {**arrays, **{name: options.get(name) for name in ("prior", "noise", "solver", "init")}}
    if not isinstance(in_axes, Mapping):
        axis_list = in_axes if isinstance(in_axes, Sequence) else (in_axes,) * 3
        if len(axis_list) not in (2, 3):
            reason = f"a tuple of in_axes is for (X, y, weights), but it is {in_axes}"
            raise InputError(reason, parameter="in_axes")
        in_axes = dict(zip(DATA_NAMES, axis_list, strict=False))
    if unknown := in_axes.keys() - given.keys():
        reason = f"in_axes names {min(unknown)!r}, but can only name {', '.join(given)}"
        raise InputError(reason, parameter="in_axes")
    axes = {name: axis for name, axis in in_axes.items() if axis is not None}
    if (
        axes and "precision" not in in_axes and np.ndim(given["precision"]) == 2
    ):  # it cannot be shared
        axes["precision"] = axes.get("weights", 0)
    return {name: axis for name, axis in axes.items() if given[name] is not None}


def _move_to_front(name: str, axis: int, array: Any) -> Any:
    if not -array.ndim <= axis < array.ndim:
        reason = f"{name} has shape {array.shape}, so it has no axis {axis} to map"
        raise InputError(reason, parameter=name)
    others = [i for i in range(array.ndim) if i != axis % array.ndim]
    return array.transpose(axis, *others) if axis else array


def _get_batch_size(mapped: dict[str, Any]) -> int:
    sizes = {(name, len(leaf)) for name, value in mapped.items() for leaf in jax.tree.leaves(value)}
    if len({size for _, size in sizes}) != 1:
        actual = ", ".join(f"{size} in {name}" for name, size in sorted(sizes)) or "none"
        reason = f"the mapped axes must have one size, but found {actual}"
        raise InputError(reason, parameter="in_axes")
    return sizes.pop()[1]
