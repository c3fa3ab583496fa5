"""The keywords of `select_ridge`, checked once."""

import typing
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxreg.errors import InputError
from jaxreg.fitting.alignment import find_label_order
from jaxreg.fitting.frames import extract_array, get_axis_labels
from jaxreg.fitting.grouping import encode_labels
from jaxreg.fitting.validation import Request
from jaxreg.inference.request import check_weight_kind
from jaxreg.model.arrays import convert_to_array
from jaxreg.model.data import RegressionData
from jaxreg.model_selection.cross_validation import DEFAULT_FOLD_COUNT, Folds
from jaxreg.model_selection.selection_result import Criterion
from jaxreg.runtime.dispatch import to_numpy
from jaxreg.runtime.pytree import pytree, replace, static
from jaxreg.solvers.base import ClosedForm


@pytree
class Search:
    """Which penalties to try, and how to score them."""

    penalties: Float[Array, " k"] | None
    folds: Folds | None
    group_indices: Any
    """The group of each feature. None means one λ for all."""
    group_count: int = static()
    criterion: Criterion = static()
    per_target: bool = static()
    has_whole_rows: bool = static()
    """Whether there are weights, and a row is one observation whatever its weight."""
    uses_dual: bool = static()
    """Whether an n × n matrix is smaller than a p × p one."""

    def attach_folds(self, data: RegressionData) -> RegressionData:
        """Return `data` with each row's fold, if there are any, as its label."""
        return data if self.folds is None else replace(data, labels=self.folds.get_indices(data))

    def remove_fold_indices(self) -> Search:
        """Return the search without per-row arrays, whose length would select the program."""
        return self if self.folds is None else replace(self, folds=Folds(self.folds.count))

    def combine_targets(self, scores: Float[Array, "... m"]) -> Array:
        """Return the score that a λ is chosen by."""
        if self.per_target:
            return scores
        return scores.sum(-1) if self.criterion == "evidence" else scores.mean(-1)


def parse_search(
    request: Request,
    penalties: Any,
    criterion: Any,
    folds: Any,
    feature_groups: Any,
    per_target: Any,
    weights_are: Any,
) -> tuple[Search, tuple[Any, ...] | None]:
    """Return the search, and the distinct labels of `feature_groups` in sorted order."""
    config, (n, p) = request.config, request.data.X.shape
    criterion, noise = criterion or ("loo" if folds is None else "kfold"), config.model.noise
    if criterion not in (choices := typing.get_args(Criterion.__value__)):
        reason = f"criterion must be one of {', '.join(choices)}, not {criterion!r}"
        raise InputError(reason, parameter="criterion")
    if folds is not None and criterion != "kfold":
        raise InputError(f'folds= is for criterion="kfold", not {criterion!r}', parameter="folds")
    if config.model.prior is not None:
        reason = "select_ridge chooses the prior; pass the values to try as penalties="
        raise InputError(reason, parameter="prior")
    if noise.varies_by_row:
        reason = f"select_ridge needs noise that is known up to Σ, not {type(noise).__name__}"
        raise InputError(reason, parameter="noise")
    per_target = bool(per_target) and config.format.target_shape != ()
    is_coupled = noise.kind == "full" or (noise.is_fitted and noise.kind == "isotropic")
    if per_target and (is_coupled or not isinstance(config.solver, ClosedForm)):
        reason = 'per_target needs noise="diagonal" and the closed form, its defaults'
        raise InputError(reason, parameter="per_target")
    check_weight_kind(weights_are)
    if criterion == "kfold":
        folds = Folds.parse(DEFAULT_FOLD_COUNT if folds is None else folds, n)
    labels = indices = None
    if feature_groups is not None:
        labels, indices = _parse_feature_groups(feature_groups, request)
    search = Search(
        None if penalties is None else _parse_penalties(penalties),
        folds,
        indices,
        len(labels or ()),
        criterion,
        per_target,
        request.data.weights is not None and weights_are != "counts",
        p >= n,
    )
    return search, labels


def _parse_penalties(penalties: Any) -> Any:
    penalties = convert_to_array("penalties", extract_array("penalties", penalties))
    if penalties.ndim != 1 or len(penalties) == 0:
        reason = f"penalties must be a list of values, not of shape {penalties.shape}"
        raise InputError(reason, parameter="penalties")
    if not isinstance(penalties, jax.core.Tracer):
        values = to_numpy(penalties)
        if len(invalid := values[~np.isfinite(values) | (values < 0)]):
            reason = f"penalties must be finite and at least 0, but contain {invalid[0]}"
            raise InputError(reason, parameter="penalties")
    return penalties


def _parse_feature_groups(feature_groups: Any, request: Request) -> tuple[tuple[Any, ...], Any]:
    """Return the distinct labels in sorted order, and the index of each feature's label."""
    name, p = "feature_groups", request.data.X.shape[1]
    if p == 0 or (np.shape(feature_groups) != (p,)):
        reason = (
            f"{name} must have one label for each of the {p} columns of X, and at least one, "
            f"but has shape {np.shape(feature_groups)}"
        )
        raise InputError(reason, parameter=name)
    labels, codes = encode_labels(name, feature_groups, p)
    used_codes, indices = np.unique(codes, return_inverse=True)
    if (axis_labels := get_axis_labels(feature_groups)) and axis_labels[0] is not None:
        order = find_label_order(name, axis_labels[0], ("features",), request.names)
        indices = indices if order is None else indices[order]
    return tuple(labels[used_codes].tolist()), indices.astype(np.int32)
