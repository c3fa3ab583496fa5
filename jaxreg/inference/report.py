"""What `infer` returns. Whatever costs more than a standard error is computed when it is read."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxreg.errors import InputError
from jaxreg.fitting.fit_result import Fit
from jaxreg.inference.constraints import read_constraints
from jaxreg.inference.covariance import get_coef_matrix, prepare_fit, stack_terms, strip_fit
from jaxreg.inference.data_frame import FrameLibrary, build_data_frame
from jaxreg.inference.distributions import compute_f_tail, compute_t_critical
from jaxreg.inference.hypothesis_tests import HypothesisTest, compute_contrasts
from jaxreg.inference.intervals import Interval, compute_interval
from jaxreg.inference.regression_table import build_regression_table, get_term_names
from jaxreg.inference.request import InferenceRequest, check_level
from jaxreg.inference.sandwich import Influence
from jaxreg.inference.statistics import InferenceStatistics
from jaxreg.reporting.residual_plots import plot_residuals
from jaxreg.reporting.table import Table
from jaxreg.runtime.dispatch import dispatch
from jaxreg.runtime.dtypes import cast_floats
from jaxreg.runtime.host_transfer import make_writable, stage
from jaxreg.runtime.pytree import pytree, static
from jaxreg.runtime.versioned_state import public

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@public
@pytree
class Inference:
    """The uncertainty of a fit. It prints as a regression table.

    Values per term have the intercept first. With several targets, they and the measures of fit
    have a last axis of length m, as `fit.coef` does. A batch adds its leading axes. A value is
    None if the model does not define it, and NaN if the data does not.
    """

    fit: Fit
    statistics: InferenceStatistics
    influence: Influence | None
    request: InferenceRequest
    level: float = static()

    @property
    def is_posterior(self) -> bool:
        """Whether there is a prior, so that errors and intervals are the posterior's."""
        return self.fit.model.has_prior

    @property
    def terms(self) -> tuple[str, ...]:
        return get_term_names(self.fit)

    @property
    def estimate(self) -> Array:
        return stack_terms(self.fit)

    @property
    def stderr(self) -> Array:
        """NaN for a term that the design does not identify, or whose robust variance is 0."""
        return self._squeeze_targets(self.statistics.stderr[..., 1 - self.fit.model.intercept :, :])

    @property
    def covariance(self) -> Array:
        """Of shape (k, k), or (m, k, k) with several targets."""
        matrices = dispatch(_compute_covariance, strip_fit(self.fit), self.statistics)
        first = 1 - self.fit.model.intercept
        return make_writable(matrices)[
            ..., slice(None) if self._has_target_axis else 0, first:, first:
        ]

    @property
    @np.errstate(all="ignore")
    def t(self) -> Any:
        """The estimate over its standard error: z, if `df` is infinite."""
        return None if self.is_posterior else self.estimate / self.stderr

    @property
    @np.errstate(all="ignore")
    def p(self) -> Any:
        """Two-sided."""
        return None if self.is_posterior else compute_f_tail(self.t**2, 1, self._expand(self.df, 1))

    @property
    def lower(self) -> Array:
        return self.estimate - self._compute_margin(self.stderr)

    @property
    def upper(self) -> Array:
        return self.estimate + self._compute_margin(self.stderr)

    @property
    def nobs(self) -> Array:
        """The sum of the counts; under sampling weights, the number of rows of positive weight."""
        return self.statistics.nobs

    @property
    def effective_df(self) -> Array:
        """The trace of the hat matrix, intercept included: the rank, if there is no prior."""
        return self.statistics.effective_df

    @property
    def df_residual(self) -> Array:
        return self.nobs - self.effective_df

    @property
    def df(self) -> Array:
        """The degrees of freedom of tests and intervals. Infinite means the normal distribution."""
        return self.statistics.df

    @property
    def sigma(self) -> Array:
        """Each target's noise standard deviation: the square root of `noise_var`."""
        return self._squeeze_targets(self.statistics.sigma)

    @property
    def noise_var(self) -> Array:
        """The unbiased estimate. Known noise, a prior or `LogLinearNoise` leave the fitted one."""
        return self.statistics.noise_var

    @property
    def noise_var_ml(self) -> Array:
        """`fit.noise_var`, which minimises the objective."""
        return self.fit.noise_var

    @property
    def noise_stderr(self) -> Any:
        """Under `LogLinearNoise`, the standard errors of log σ² and then of γ."""
        return self.statistics.noise_stderr

    @property
    def r_squared(self) -> Any:
        """Weighted, and about 0 if there is no intercept. None under `LogLinearNoise`."""
        if self.fit.model.noise.varies_by_row:
            return None
        return self._squeeze_targets(self.statistics.r_squared)

    @property
    def adj_r_squared(self) -> Any:
        if self.r_squared is None:
            return None
        return self._squeeze_targets(self.statistics.adj_r_squared)

    @property
    def f(self) -> Any:
        """The Wald statistic for W = 0, from `covariance`, over its degrees of freedom."""
        if self.is_posterior:
            return None
        return self._squeeze_targets(
            make_writable(dispatch(_compute_f, strip_fit(self.fit), self.statistics))
        )

    @property
    def f_p(self) -> Any:
        if self.is_posterior:
            return None
        return compute_f_tail(
            self.f,
            self._expand(self.effective_df - self.fit.model.intercept),
            self._expand(self.df),
        )

    @property
    def log_likelihood(self) -> Any:
        """Of all targets together. Sampling weights define none."""
        return None if self.request.is_sampling else self.statistics.log_likelihood

    @property
    def aic(self) -> Any:
        """The noise's parameters are counted, as in R."""
        return None if self.is_posterior or self.request.is_sampling else self.statistics.aic

    @property
    def bic(self) -> Any:
        return None if self.aic is None else self.statistics.bic

    @property
    def log_evidence(self) -> Any:
        """Under a prior, log p(y | X) at the fitted noise, with a flat prior on the intercept."""
        return self.statistics.log_evidence

    @property
    def fitted(self) -> Array:
        return self._squeeze_targets(self._get_influence().fitted)

    @property
    def standardized_residuals(self) -> Array:
        """Each residual over its own standard deviation, as R's `rstandard`."""
        return self._squeeze_targets(self._get_influence().standardized_residuals)

    @property
    def leverage(self) -> Any:
        """Of one copy of each row, and NaN if its weight is 0."""
        return self._get_influence().leverage

    @property
    def cooks_distance(self) -> Any:
        """Of one copy of each row."""
        distance = self._get_influence().cooks_distance
        return None if distance is None else self._squeeze_targets(distance)

    def confidence_interval(self, X: Any, *, level: float | None = None) -> Interval:
        """Return the interval for the mean at new rows; under a prior, a credible interval."""
        return compute_interval(
            self.fit, self.statistics, X, self._get_level(level), includes_noise=False
        )

    def prediction_interval(
        self, X: Any, *, precision: Any = None, Z: Any = None, level: float | None = None
    ) -> Interval:
        """Return the interval for new observations. Pass `precision` and `Z` if the fit had any."""
        return compute_interval(
            self.fit, self.statistics, X, self._get_level(level), True, precision, Z
        )

    def test_hypothesis(self, hypothesis: Any, values: Any = None) -> HypothesisTest:
        """Return linear contrasts of the terms and their joint Wald test, under `covariance`.

        Args:
            hypothesis: equations in the names of `terms`, such as "a = b, 2 * c = 1", or the
                matrix R of Rθ = `values`, with one column per term.
            values: for a matrix, one value per row, or one per row and target. The default is 0.

        >>> import jaxreg
        >>> report = jaxreg.infer(jaxreg.fit([0, 1, 2, 3, 4], [1, 3, 2, 5, 4]))
        >>> test = report.test_hypothesis("x0 = 1")
        >>> print(test.estimate.round(3), test.stderr.round(3), test.p.round(3))
        [0.8] [0.346] 0.604
        """
        target_shape = np.shape(self.fit.intercept)[np.ndim(self.fit.status) :]
        constraints = read_constraints(hypothesis, values, self.terms, target_shape)
        estimate, stderr, f, rank = compute_contrasts(self.fit, self.statistics, *constraints)
        estimate, stderr = self._squeeze_targets(estimate), self._squeeze_targets(stderr)
        margin, p = self._compute_margin(stderr), None
        if f is not None:
            f = self._squeeze_targets(f)
            p = compute_f_tail(f, rank, self._expand(self.df))
        bounds = estimate - margin, estimate + margin
        return HypothesisTest(estimate, stderr, *bounds, f, p, rank, self.df)

    def to_frame(self, library: FrameLibrary | None = None) -> Any:
        """Return a data frame with one row per fit, target and term: `table`, and the status.

        `library` is "pandas" or "polars". The default is pandas, or polars if only it is installed.
        """
        return build_data_frame(self, library)

    def table(self, *, describe_weights: bool = True) -> Table:
        """Return one row per term, target and fit."""
        return build_regression_table(self, describe_weights)

    @property
    def columns(self) -> dict[str, list[Any]]:
        """The table as `pandas.DataFrame` and `polars.DataFrame` take it."""
        return self.table().columns

    def plot(self, target: int = 0) -> Figure:
        """Draw standardized residuals against the fitted values, and against normal quantiles."""
        influence = self._get_influence()
        return plot_residuals(
            influence.fitted, influence.standardized_residuals, target, self.fit.names.targets
        )

    def __repr__(self) -> str:
        stderr = getattr(self.statistics, "stderr", None)
        if isinstance(stderr, jax.core.Tracer) or not hasattr(stderr, "dtype"):
            return f"Inference(stderr={stderr!r}, ...)"
        return repr(build_regression_table(self, True, is_truncated=True))

    def _repr_html_(self) -> str:
        return build_regression_table(self, True, is_truncated=True)._repr_html_()

    @property
    def _has_target_axis(self) -> bool:
        return self.fit.intercept.ndim > self.fit.status.ndim

    def _compute_margin(self, stderr: Array) -> Array:
        critical = compute_t_critical(self.level, self.df).astype(stderr.dtype)
        return self._expand(critical, 1) * stderr

    def _get_influence(self) -> Influence:
        if self.influence is None:
            raise InputError("this needs the rows: infer(fit, X, y, weights)", parameter="X")
        return self.influence

    def _get_level(self, level: float | None) -> float:
        return self.level if level is None else check_level(level)

    def _squeeze_targets(self, values: Array) -> Array:
        return values if self._has_target_axis else values[..., 0][()]

    def _expand(self, per_fit: Array, term_axes: int = 0) -> Array:
        """Return `per_fit` with axes of length 1 for the terms and any targets."""
        return per_fit[(..., *[None] * (term_axes + self._has_target_axis))]


@stage
def _compute_covariance(fit: Fit, statistics: InferenceStatistics) -> Array:
    if fit.status.ndim:
        return jax.vmap(_compute_covariance)(fit, statistics)
    is_unknown = jnp.isnan(statistics.stderr).T
    covariance = cast_floats(statistics, float).get_covariance(prepare_fit(fit))
    matrices = covariance.compute_matrices().astype(fit.coef.dtype)
    return jnp.where(is_unknown[:, None] | is_unknown[..., None], jnp.nan, matrices)


@stage
def _compute_f(fit: Fit, statistics: InferenceStatistics) -> Array:
    if fit.status.ndim:
        return jax.vmap(_compute_f)(fit, statistics)
    dtype, (fit, statistics) = fit.coef.dtype, cast_floats((fit, statistics), float)
    summary: Any = fit.summary
    coordinates = (
        summary.projected * jnp.sqrt(summary.totals.count)
        if fit.covariance is None
        else get_coef_matrix(fit)
    )
    rank = statistics.effective_df - fit.model.intercept
    eps = float(jnp.finfo(dtype).eps)
    floor = statistics.compute_covariance_floor(fit, eps)
    covariance, slopes = statistics.get_covariance(fit), jnp.eye(len(coordinates) + 1)[1:]
    wald = covariance.compute_wald_statistic(slopes, coordinates, rank, floor, eps)
    return (wald / rank).astype(dtype)
