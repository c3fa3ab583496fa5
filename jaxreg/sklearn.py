"""jaxreg as a scikit-learn estimator."""

import numbers
from typing import Any, Self

import numpy as np

from jaxreg.errors import InputError
from jaxreg.fitting.config import Options
from jaxreg.fitting.fit import fit
from jaxreg.fitting.fit_result import Fit
from jaxreg.fitting.frames import NamedArray, get_column_names
from jaxreg.fitting.recovery import recover_stats
from jaxreg.fitting.streams import fit_stats, sufficient_stats
from jaxreg.inference.infer import infer
from jaxreg.model.arrays import check_unmasked, convert_to_array
from jaxreg.model.noise import NoiseKind
from jaxreg.model.priors import Ridge
from jaxreg.runtime.extras import import_extra
from jaxreg.statistics.sufficient_stats import SufficientStats

import_extra("sklearn", "sklearn")

from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin  # noqa: E402
from sklearn.utils import assert_all_finite  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402


class GaussianRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Least squares or ridge regression, with the noise fitted too.

    As in scikit-learn, rows are paired by position, and `predict` uses `coef_` and `intercept_`.

    Args:
        alpha: the penalty of `sklearn.linear_model.Ridge`, one number for all targets. At 0 this
            is `LinearRegression`.
        fit_intercept: whether to fit an intercept, which is never penalised.
        solver: any solver of `jaxreg.fit`; the closed form by default.
        noise: the form of Σ with several targets. It moves no coefficient.

    Attributes:
        coef_: shape (p,), or (m, p) when y is (n, m).
        intercept_: shape (), or (m,).
        fit_: the underlying `jaxreg.Fit`, for `jaxreg.infer` or `jaxreg.cross_check`.

    >>> model = GaussianRegressor().fit([[0], [1], [2], [3], [4]], [1, 3, 2, 5, 4])
    >>> mean, std = model.predict([[2]], return_std=True)
    >>> print(model.coef_, mean.round(6), std.round(6))
    [0.8] [3.] [1.2]
    """

    def __init__(
        self,
        alpha: float = 0.0,
        *,
        fit_intercept: bool = True,
        solver: Any = None,
        noise: NoiseKind = "full",
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.noise = noise

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit these rows, and forget any others. A row counts `sample_weight` times."""
        X, y, weights = self._validate_rows(X, y, sample_weight, reset=True)
        count = len(y.values) if weights is None else weights.sum(dtype=np.float64)
        try:
            result = fit(X, y, weights, **self._build_options(count))
        except ValueError:  # scikit-learn's message for NaN, without its pass over good data
            assert_all_finite(X.values, estimator_name=type(self).__name__, input_name="X")
            raise
        if result.ok or result.summary is None:
            return self._store_fit(result, None)
        # Collinear columns are the one case where `partial_fit` could not start from the result.
        return self._store_fit(result, sufficient_stats(X, y, weights, noise=self.noise))

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add rows to those of earlier calls, `fit` included. The result is the fit of them all."""
        is_first = not hasattr(self, "_stats")
        rows = self._validate_rows(X, y, sample_weight, reset=is_first)
        stats = sufficient_stats(*rows, noise=self.noise)
        if not is_first:
            stats = self._get_earlier_stats() + stats
        if (count := stats.count) == 0:  # the estimator is not fitted until some row has weight
            self._stats: SufficientStats | None = stats
            return self
        return self._store_fit(fit_stats(stats, **self._build_options(count)), stats)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the means, and on request the standard deviations of new observations about them.

        These cover both the noise and the error in the coefficients.
        """
        check_is_fitted(self)
        check_unmasked("X", X)
        X = validate_data(self, X, reset=False)
        mean = self._predict_mean(X)
        if not return_std:
            return mean
        if self.fit_.summary is not None and self.fit_.summary.totals.fractional:
            raise InputError(
                "return_std needs sample_weight to contain whole counts; for others, say what "
                "they mean in jaxreg.infer(model.fit_, weights_are=...), or fit them as precisions "
                "with jaxreg.fit"
            )
        return mean, infer(self.fit_).prediction_interval(X).stderr

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R² of the predictions for X."""
        check_unmasked("y", y)
        check_unmasked("sample_weight", sample_weight)
        return super().score(X, y, sample_weight)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def _predict_mean(self, X: np.ndarray) -> Any:
        """Return X·coef_ᵀ + intercept_. Unless they were changed, `fit_` gives more digits."""
        coef = convert_to_array("coef_", self.coef_).T
        intercept = convert_to_array("intercept_", self.intercept_)
        result = getattr(self, "fit_", None)
        if result and np.array_equal(coef, result.coef) and np.all(intercept == result.intercept):
            return result.predict(X)
        return X @ coef + intercept

    def _validate_rows(
        self, X: Any, y: Any, sample_weight: Any, reset: bool
    ) -> tuple[NamedArray, NamedArray, np.ndarray | None]:
        check_unmasked("X", X)
        check_unmasked("y", y)
        features, targets = get_column_names("X", X), get_column_names("y", y)
        X, y = validate_data(
            self, X, y, reset=reset, ensure_all_finite=False, multi_output=True, y_numeric=True
        )
        weights = None
        if sample_weight is not None:
            weights = np.asarray(convert_to_array("sample_weight", sample_weight))
            weights = weights if weights.ndim else np.broadcast_to(weights, len(y))
        return NamedArray(X, features), NamedArray(y, targets), weights

    def _build_options(self, count: float) -> Options:
        """Return the model's keywords, for rows whose weights sum to `count`."""
        if not (isinstance(self.alpha, numbers.Real) and 0 <= float(self.alpha) < np.inf):
            reason = f"alpha must be one finite number of at least 0, not {self.alpha!r}"
            raise InputError(reason, parameter="alpha")
        if count == 0:
            reason = "sample_weight sums to zero, so no rows count"
            raise InputError(reason, parameter="sample_weight")
        prior = Ridge(self.alpha / count) if self.alpha and 0 < count < np.inf else None
        return Options(
            intercept=self.fit_intercept, prior=prior, noise=self.noise, solver=self.solver
        )

    def _get_earlier_stats(self) -> SufficientStats:
        """Return the statistics of the earlier rows. `fit` seldom stores them, to save a pass."""
        if self._stats is not None:
            return self._stats
        if self.fit_.model.intercept != self.fit_intercept:
            raise InputError("fit_intercept cannot change between fit and partial_fit")
        return recover_stats(self.fit_)

    def _store_fit(self, result: Fit, stats: SufficientStats | None) -> Self:
        self.fit_, self._stats = result, stats
        self.coef_, self.intercept_ = result.coef.T.copy(), result.intercept.copy()
        return self
