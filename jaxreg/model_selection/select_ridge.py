"""`select_ridge`: the best penalty, and the fit at it."""

from typing import Any, Unpack

import numpy as np

from jaxreg.errors import EdgeWarning, InputError
from jaxreg.fitting.config import Options, check_limits
from jaxreg.fitting.fit_result import Fit
from jaxreg.fitting.programs import fit_request
from jaxreg.fitting.status_checks import check_fit_status, warn_caller
from jaxreg.fitting.validation import Request, build_request
from jaxreg.inference.request import WeightKind
from jaxreg.model.model import Model
from jaxreg.model.priors import Ridge
from jaxreg.model_selection.bounded_lbfgs import MAX_EVALUATIONS
from jaxreg.model_selection.derivatives import (
    approximate_grid_selection,
    approximate_group_selection,
)
from jaxreg.model_selection.grid_search import search_grid
from jaxreg.model_selection.group_search import search_groups
from jaxreg.model_selection.search import Search, parse_search
from jaxreg.model_selection.selection_result import Criterion, RidgeSelection
from jaxreg.runtime.control_flow import is_tracing
from jaxreg.runtime.dispatch import dispatch, get_output_dtype, to_numpy
from jaxreg.runtime.host_transfer import make_writable
from jaxreg.runtime.pytree import replace


def select_ridge(
    X: Any,
    y: Any,
    weights: Any = None,
    *,
    precision: Any = None,
    penalties: Any = None,
    criterion: Criterion | None = None,
    folds: Any = None,
    feature_groups: Any = None,
    per_target: bool = False,
    weights_are: WeightKind | None = None,
    **options: Unpack[Options],
) -> RidgeSelection:
    """Choose λ for `Ridge(λ)`, and fit it. The other keywords are `fit`'s, with diagonal noise.

    Rows that are left out do not change the total penalty, λ·Σαq over all the rows. The
    function can be jitted, vmapped and differentiated.

    Args:
        penalties: the values of λ to try. By default, 64 that span the spectrum of X. With
            `feature_groups`, their least and greatest bound the search.
        criterion: "loo" (exact leave-one-out, the default), "gcv", "kfold" or "evidence".
        folds: for "kfold", which it implies: a number of consecutive runs, or one label per row.
        feature_groups: one label per column of X. Each group gets its own λ, found by gradient
            steps on the criterion.
        per_target: whether each column of y gets its own λ.
        weights_are: "counts" leaves out one copy of a row, as if the rows were repeated.
            Otherwise the entire row is left out, whatever its weight.

    >>> import jaxreg
    >>> best = jaxreg.select_ridge([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], penalties=[0.01, 0.5, 20])
    >>> print(best.penalty, best.fit.coef.round(2))
    0.5 [0.64]
    """
    model_options = options | {"noise": options.get("noise") or "diagonal"}
    request = build_request(X, y, weights, precision, model_options, folds=folds)
    search, labels = parse_search(
        request, penalties, criterion, folds, feature_groups, per_target, weights_are
    )
    data, config = request.data, request.config
    dtype = get_output_dtype(config.format.dtype, search, data, config)
    config = replace(config, format=replace(config.format, dtype=dtype))
    request = replace(request, config=config)
    if labels is None:
        selection = dispatch(
            search_grid, data, config, search, surrogate=approximate_grid_selection
        )
        lam = selection.penalty
    else:
        selection = dispatch(
            search_groups, data, config, search, surrogate=approximate_group_selection
        )
        lam = selection.penalty[search.group_indices]
    if not is_tracing() and np.isnan(to_numpy(selection.penalty)).any():
        _fit_ridge(request, Ridge(1.0))  # invalid data raises its own error
        raise InputError(
            "no penalty has a finite score: too few rows have weight for any to be left out, "
            "or the squared errors overflow"
        )
    fit = _fit_ridge(request, Ridge(lam, per_target=search.per_target))
    selection = replace(selection, fit=fit, group_labels=labels)
    if is_tracing():
        return selection
    _warn_about_search(to_numpy(replace(selection, fit=None, factors=None)), search)
    return make_writable(selection)


def _fit_ridge(request: Request, prior: Ridge) -> Fit:
    config = request.config
    model = Model.from_options(config.model.intercept, prior, config.model.noise)
    if config.uses_dual and not prior.supports_dual:
        check_limits(model, config.solver, request.data.X.shape[1], request.data.Y.shape[1])
        config = replace(config, uses_dual=False)
    fit = fit_request(replace(request, config=replace(config, model=model)))
    return fit if is_tracing() else check_fit_status(fit, config.solver, request.data)


def _warn_about_search(selection: RidgeSelection, search: Search) -> None:
    """Warn if a better penalty may exist. A group at a default bound is an ordinary result."""
    at_edge, penalty = selection.at_edge, selection.penalty
    if selection.converged is not None and not selection.converged.all():
        warn_caller(
            f"the search over feature_groups did not converge in {MAX_EVALUATIONS} evaluations, "
            "so .penalty is only the best that was tried; use fewer groups, or narrow penalties=",
            RuntimeWarning,
        )
    if not at_edge.any() or (search.group_count and search.penalties is None):
        return
    if at_edge.ndim:
        kind = "groups" if search.group_count else "targets"
        warn_caller(
            f"the best penalty is at an end of the grid for {at_edge.sum()} of {at_edge.size} "
            f"{kind}; see .at_edge",
            EdgeWarning,
        )
        return
    end, meaning = (
        ("largest", "X may predict nothing")
        if penalty == selection.penalties.max()
        else ("smallest", "no penalty may be needed")
    )
    warn_caller(
        f"the best penalty, {penalty:.3g}, is the {end} that was tried, so {meaning}; "
        "widen penalties= to be sure",
        EdgeWarning,
    )
