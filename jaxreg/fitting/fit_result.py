"""What a fit returns."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxreg.errors import InputError
from jaxreg.fitting.frames import check_row_labels, is_table, select_fitted_columns
from jaxreg.fitting.grouping import find_group, find_group_indices
from jaxreg.fitting.metrics import Metrics, Predictor, evaluate_rows
from jaxreg.fitting.prediction import compute_group_predictions, compute_predictions
from jaxreg.linalg.double_double import DoubleDouble
from jaxreg.model.arrays import convert_to_array
from jaxreg.model.data import RegressionData
from jaxreg.model.model import Model
from jaxreg.model.names import Names, convert_labels
from jaxreg.model.params import Params
from jaxreg.model.reduced import Summary
from jaxreg.runtime.dispatch import dispatch
from jaxreg.runtime.pytree import Batched, pytree, replace, static
from jaxreg.runtime.versioned_state import public
from jaxreg.status import Status

_NOISE_FIELDS = "params", "noise_var", "summary"


class DeferredNoise(NamedTuple):
    """Stands in for the fields of a `Fit` that contain m × m arrays, until they are read."""

    diagonal_fit: Fit
    build_fields: Callable[[], dict[str, Any]]


@public
@pytree
class Fit(Batched):
    """A fitted model, or a batch of them along leading axes, which `fit[i]` indexes.

    Attributes:
        params: the estimates, as the objectives take them.
        noise_var: the fitted σ², or with several targets Σ: (m, m), (m,) or () by kind of noise.
        log_likelihood: −`nll` at the estimates.
        objective: `map_objective` at the estimates, divided by the sum of the weights.
        status: `Status` flags.
        rank: the rank of the penalised design, intercept included.
        steps: the number of steps that the solver took.
        last_iterate: where an iterative solver stopped, kept even if it failed.
        shift: the point that `predict` measures rows from. Unless X is wide, it is their mean.
        centered_intercept: the prediction at `shift`.
        summary: what `infer` needs. None if X was wide.
        covariance: if the noise varies by row, the inverse Hessian over (b, W, log σ², γ).
        has_precision: whether `precision=` was given.
        model: the intercept, prior and noise that were requested.
        has_weights: whether `weights=` was given. None if that was not recorded.
        names: the column names and group labels, if there were any.
        rows: after a wide fit with a prior, a copy of the data, for the posterior.
    """

    params: Params
    noise_var: Array
    log_likelihood: Array
    objective: Array
    status: Array
    rank: Array
    steps: Array
    last_iterate: Params | None
    shift: DoubleDouble
    centered_intercept: Array
    summary: Summary | None
    covariance: Array | None
    has_precision: Array
    model: Model
    names: Names = static(default=Names())
    has_weights: Array | None = None
    rows: RegressionData | None = None

    def __post_init__(self) -> None:
        """Restore the dtypes of the scalars, which orbax returns as Python numbers."""
        if type(self.objective) is not float or not isinstance(self.coef, np.ndarray):
            return
        for name, value in vars(self).items():
            dtypes = {
                int: np.int32,
                float: np.float64 if name == "summary" else self.coef.dtype.type,
            }
            vars(self)[name] = jax.tree.map(
                lambda leaf, dtypes=dtypes: (
                    dtypes[type(leaf)](leaf) if type(leaf) in dtypes else leaf
                ),
                value,
            )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in _NOISE_FIELDS or "_deferred" not in vars(self):
                raise AttributeError(f"'Fit' object has no attribute {name!r}", name=name, obj=self)
            return self._deferred.build_fields()[name]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.status)

    @property
    def coef(self) -> Array:
        """Shape (p,), or (p, m) when y is (n, m)."""
        return peek_field(self, "params").coef

    @property
    def intercept(self) -> Array:
        """Shape (), or (m,) when y is (n, m). It is 0 if none was fitted."""
        return peek_field(self, "params").intercept

    @property
    def ok(self) -> Array:
        """Whether no flag but `EXACT_FIT` is set."""
        return (self.status | Status.EXACT_FIT.value) == Status.EXACT_FIT.value

    @property
    def groups(self) -> np.ndarray | None:
        """After `fit_groups`, the label of each fit: a tuple, if there were several columns."""
        return None if self.names.labels is None else convert_labels(self.names.labels)

    def build_design(self, X: Any) -> Any:
        """Return new rows as an array of shape (..., p), with a frame's columns matched by name."""
        X = convert_to_array("X", select_fitted_columns(X, self.names))
        p = self.coef.shape[np.ndim(self.status)]
        X = X[:, None] if X.ndim == 1 and p == 1 else X
        if X.shape[-1:] != (p,):
            reason = f"X must have {p} columns, to match the fit, but has shape {X.shape}"
            raise InputError(reason, parameter="X")
        return X

    def get_group(self, label: Any) -> Fit:
        """Return the fit of one label of `fit_groups`, or that group's windows of `fit_rolling`."""
        index = find_group(self.names, label)
        return self[index] if len(self.batch_shape) == 1 else self[..., index]

    def predict(self, X: Any, *, groups: Any = None) -> Array:
        """Return b + XW. A batch takes one X for all its fits, or one for each.

        After `fit_groups`, `groups` selects each row's own fit. It has the form that `fit_groups`
        takes, or is the name of a column of X.
        """
        design, terms = self.build_design(X), (self.shift, self.coef, self.centered_intercept)
        if groups is None:
            return dispatch(compute_predictions, design, *terms)
        if self.names.labels is None or len(self.batch_shape) != 1:
            reason = "groups= needs the result of fit_groups, with one batch axis"
            raise InputError(reason, parameter="groups")
        if design.ndim != 2:
            reason = f"with groups=, X must have shape (n, p), not {design.shape}"
            raise InputError(reason, parameter="X")
        if isinstance(groups, str) and (is_table(X) or isinstance(X, Mapping)):
            groups = X[groups]
        check_row_labels(X=X, groups=groups)
        indices = find_group_indices(self.names, groups, len(design))
        return dispatch(compute_group_predictions, design, indices, *terms)

    def compute_metrics(
        self, X: Any, y: Any, weights: Any = None, *, precision: Any = None, Z: Any = None
    ) -> Metrics:
        """Return the weighted R², mean squared error and log-likelihood of any rows, per target.

        A batch takes each argument once for all its fits, or with its leading axes. A fit that was
        made with `precision` or with `LogLinearNoise` needs the `precision` or `Z` of these rows.

        >>> import jaxreg
        >>> line = jaxreg.fit([0, 1, 2, 3, 4], [1, 3, 2, 5, 4])
        >>> print(line.compute_metrics([5, 6], [5, 7]).mse.round(6))
        0.4
        """
        predictor = Predictor(
            self.shift,
            self.coef,
            self.centered_intercept,
            peek_field(self, "noise_var"),
            peek_field(self, "params").log_var,
            peek_field(self, "params").gamma,
            self.has_precision,
            self.model.noise.replace_row_features(None),
        )
        arguments = {"X": X, "y": y, "weights": weights, "precision": precision, "Z": Z}
        return evaluate_rows(predictor, self.names, self.build_design(X), arguments)

    def __getitem__(self, index: Any) -> Fit:
        fits = super().__getitem__(index)
        return replace(fits, names=self.names.select_labels(index, self.batch_shape))

    def __repr__(self) -> str:
        if isinstance(self.status, jax.core.Tracer) or not hasattr(self.status, "dtype"):
            return f"Fit(coef={self.coef!r}, ...)"
        if self.status.ndim:
            return f"Fit(batch of shape {self.status.shape}, {int(self.ok.sum())} ok)"
        coef: Any = self.coef
        if self.names.features:
            coef = dict(zip(self.names.features, self.coef.tolist(), strict=True))
        return (
            f"Fit(coef={coef}, intercept={self.intercept}, noise_var={self.noise_var}, "
            f"status={Status(int(self.status)).name or 'ok'}, steps={self.steps})"
        )


def defer_noise(fit: Fit, build_noise: Callable[[], tuple[Any, ...]]) -> Fit:
    """Return `fit` with the `noise_var`, `log_var` and `residual` of `build_noise`, once read."""

    @functools.cache
    def build_fields() -> dict[str, Any]:
        noise_var, log_var, residual = build_noise()
        summary = None if fit.summary is None else replace(fit.summary, residual=residual)
        params = replace(fit.params, log_var=log_var)
        return {"params": params, "noise_var": noise_var, "summary": summary}

    result = replace(fit, _deferred=DeferredNoise(fit, build_fields))
    for name in _NOISE_FIELDS:
        del vars(result)[name]
    return result


def peek_field(fit: Fit, name: str) -> Any:
    """Return a field, or while it is deferred, that of the fit with diagonal noise."""
    fields = vars(fit)
    return fields[name] if name in fields else getattr(fields["_deferred"].diagonal_fit, name)
