"""The `GaussianRegressor` pickles of 0.1.1, which name private classes and their modules.

`register_modules` makes the modules that were removed importable. Their classes convert the old
fields as they are unpickled. The other classes in those pickles still have the same fields.
"""

import collections
import sys
import types
from typing import Any

lazy import jax
lazy import numpy as np

lazy from jaxreg.fitting.fit_result import Fit
lazy from jaxreg.fitting.recovery import convert_factor_to_moments
lazy from jaxreg.linalg.double_double import DoubleDouble
lazy from jaxreg.model.model import Model
lazy from jaxreg.model.reduced import Summary, Totals
lazy from jaxreg.runtime.dispatch import dispatch
lazy from jaxreg.runtime.host_transfer import make_writable, stage
lazy from jaxreg.solvers.base import ClosedForm
lazy from jaxreg.statistics.sufficient_stats import SufficientStats

OldPair = collections.namedtuple("OldPair", "hi lo")
OldTotals = collections.namedtuple("OldTotals", "count mass log_precision fractional")
OldSummary = collections.namedtuple(
    "OldSummary", "totals x_mean y_mean basis rotated residual identified covariance"
)


class OldFit:
    def __setstate__(self, state: dict[str, Any]) -> None:
        old, params, model = state.pop("summary"), state["params"], state["model"]
        shift = np.zeros_like(
            params.coef, shape=state["status"].shape + params.coef.shape[state["status"].ndim :][:1]
        )
        level, summary = params.intercept, None
        # An estimator has one fit, with no prior or a ridge. Any other fit keeps its estimates.
        if (
            old is not None
            and not state["status"].ndim
            and model.has_closed_form
            and model.prior_terms.is_in_gram
        ):
            shift, level = old.x_mean, old.y_mean.reshape(np.shape(level))[()]
            summary = _convert_summary(old, max(int(state["rank"]) - model.intercept, 0))
        has_precision = np.full(state["status"].shape, state["has_precision"])[()]
        vars(self).update(
            state,
            shift=DoubleDouble(shift, 0 * shift),
            centered_intercept=level,
            summary=summary,
            covariance=None,
            has_precision=has_precision,
        )
        self.__class__ = Fit  # type: ignore[assignment]


class OldStats:
    def __setstate__(self, state: dict[str, Any]) -> None:
        data = state["data"]
        dtype, root = data.factor.dtype, np.sqrt(np.float64(data.totals.count))
        mean = DoubleDouble(*(word.astype(float) for word in data.mean))

        def convert(totals: Totals, mean: DoubleDouble, *rows: Any) -> SufficientStats:
            factor, projected, residual = rows
            moments = convert_factor_to_moments(totals, mean, factor, projected, residual, 0, dtype)
            return SufficientStats.pack(
                moments, dtype, state["has_precision"], state["target_shape"]
            )

        rows = (
            array.astype(float) / (root or 1)
            for array in (data.factor, data.rotated, data.residual)
        )
        with jax.core.eval_context():
            stats = make_writable(
                dispatch(stage(convert), _convert_totals(data.totals), mean, *rows)
            )
        vars(self).update(vars(stats), names=state["names"])
        self.__class__ = SufficientStats  # type: ignore[assignment]


def _convert_totals(old: OldTotals) -> Totals:
    count, weight, log_precision, fractional = map(np.float64, old)
    return Totals(count, weight / (count or 1), log_precision / (count or 1), fractional)  # type: ignore[arg-type]


def _convert_summary(old: OldSummary, rank: int) -> Summary:
    """Divide by √N, and add the null space, which is orthogonal to the old basis."""
    root, dtype = np.sqrt(np.float64(old.totals.count)), old.basis.dtype
    basis, is_free = old.basis * root, ~old.identified
    row_norms = np.hypot.reduce(basis, axis=1, initial=0)
    row_norms[row_norms == 0] = 1
    factor = np.linalg.pinv(basis / row_norms[:, None])
    x_scale = np.hypot.reduce(factor, axis=0, initial=0) / row_norms
    if nullity := len(basis) - rank:
        basis[is_free, rank:] = np.linalg.svd(basis[is_free])[0][:, -nullity:]
    arrays = (a.astype(dtype) for a in (basis, old.rotated / root, old.residual / root, x_scale))
    return Summary(_convert_totals(old.totals), *arrays, np.int32(rank))  # type: ignore[call-arg, arg-type]


def _get_class(name: str) -> type:
    if name in ("Model", "ClosedForm"):
        return Model if name == "Model" else ClosedForm
    if name not in _OLD_CLASSES:
        raise AttributeError(name)
    return _OLD_CLASSES[name]


_OLD_CLASSES: dict[str, type] = {
    "Fit": OldFit,
    "Summary": OldSummary,
    "SufficientStats": OldStats,
    "Factored": types.SimpleNamespace,
    "Totals": OldTotals,
    "Pair": OldPair,
}
_OLD_MODULES = (
    "fitting.result",
    "fitting.streaming",
    "linalg.doubleword",
    "model.rows",
    "model.spec",
    "reduction",
    "reduction.factored",
    "solvers.solve",
)


def register_modules() -> None:
    for name in _OLD_MODULES:
        module = types.ModuleType(f"jaxreg.{name}")
        module.__getattr__ = _get_class  # type: ignore[method-assign]
        sys.modules[module.__name__] = module
