"""A wide ridge with one λ, from one Cholesky factor of its n × n kernel; and its derivative.

Let D be the rows less a reference row, a the weights over their sum, and ρ the residuals over λ:

    W = Dᵀ(aρ),    DW + b + λρ = Y,    aᵀρ = 0.

Under a trace, `dual` must prepare for features of any scale and for deficient rank. This path is
taken instead when the factor passes the error estimate of level 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Scalar

from jaxreg.fitting.batch import Output
from jaxreg.fitting.config import FitConfig
from jaxreg.fitting.fit_result import Fit
from jaxreg.fitting.float64_factor import FLOAT64_LIMITS
from jaxreg.fitting.implicit_diff import (
    Linearization,
    compute_jitter,
    replace_estimates,
    solve_identity,
)
from jaxreg.fitting.profile import Origin, ResidualSums, Unknowns, compute_estimates
from jaxreg.linalg.cholesky import compute_max_inflation, invert_cholesky
from jaxreg.linalg.double_double import DoubleDouble
from jaxreg.linalg.matmul import matmul, multiply_columns
from jaxreg.linalg.scaling import divide_or_zero
from jaxreg.model.data import RegressionData, subtract_shift
from jaxreg.model.model import Model
from jaxreg.model.params import get_diagonal
from jaxreg.runtime.chunked_call import call_in_chunks
from jaxreg.runtime.dtypes import cast_floats
from jaxreg.runtime.pytree import replace
from jaxreg.solvers.base import ClosedForm
from jaxreg.statistics.device_rows import DeviceRows
from jaxreg.status import FAILED, has_flag

# In float32 the limit is below that of level 1, because the derivative applies the inverse twice.
_MAX_INFLATION = {"float64": FLOAT64_LIMITS.coef, "float32": 2.0**20}
_WHITENED_EPSILON = 2.0**-44  # the rounding error of the whitened residuals, at that inflation
_MIN_SQUARE, _MAX_SQUARE = 2.0**-500, 2.0**500


class DualUnknowns(NamedTuple):
    coef: Float[Array, "p m"]
    multipliers: Float[Array, "n m"]
    level: Float[Array, " m"]


class KernelState(NamedTuple):
    """What the derivative needs, apart from the fit."""

    inverse: Float[Array, "n n"]
    """Of (DDᵀ/λ + `offset`)·diag(a) + I."""
    offset: Scalar
    multipliers: Float[Array, "n m"]
    level: Float[Array, " m"]


class _ShiftedRows(NamedTuple):
    data: RegressionData
    origin: Origin
    weights: Float[Array, " n"]
    penalty: Scalar


def is_kernel_ridge(data: RegressionData, config: FitConfig) -> bool:
    prior, p, m = config.model.prior_terms, data.X.shape[1], data.Y.shape[1]
    penalty = prior.get_ridge_penalty()
    is_scalar_ridge = prior.is_in_gram and penalty is not None and np.ndim(penalty) == 0
    return is_scalar_ridge and prior.get_mean(p, m) is None and type(config.solver) is ClosedForm


def invert_weighted_kernel(kernel: Float[Array, "n n"], weights: Array) -> tuple[Array, Array]:
    """Return the inverse of K·A + I, and the inverse Cholesky factor of √A·K·√A + I."""
    root, identity = jnp.sqrt(weights), jnp.eye(len(weights))
    basis = invert_cholesky(root[:, None] * kernel * root + identity)
    product = matmul(basis, basis.T * root)
    inverse = jnp.where(
        root[:, None] == 0,
        identity - matmul(kernel * root, product),
        divide_or_zero(product, root[:, None]),
    )
    return inverse, basis


def _shift_rows(data: RegressionData, model: Model) -> _ShiftedRows:
    """Return the rows in float64, less the one of greatest weight if there is an intercept."""
    can_hide_values = data.weights is not None or data.precision is not None
    data = data.cast_weights()
    data = data.remove_hidden_values() if can_hide_values else data
    total_weight, prior = data.effective_weights.sum(), model.prior_terms
    index = jnp.argmax(data.effective_weights) if can_hide_values else 0
    x_shift, y_shift = (
        jax.lax.stop_gradient(a)[index].astype(float) * model.intercept for a in (data.X, data.Y)
    )
    return _ShiftedRows(
        replace(data, X=subtract_shift(data.X, x_shift), Y=subtract_shift(data.Y, y_shift)),
        Origin(DoubleDouble.convert(x_shift), y_shift, None),
        data.effective_weights / total_weight,
        prior.get_ridge_penalty() * (prior.get_penalty_weight(total_weight) / total_weight),
    )


def _solve_kernel(data: RegressionData, model: Model, dtype: np.dtype) -> tuple[Any, ...]:
    """Return the state, W, the intercept, the origin, whitened rows and the accuracy."""
    rows, origin, weights, penalty = _shift_rows(data, model)
    squares = matmul(rows.X, rows.X.T)
    mean_square = matmul(weights, jnp.diag(squares))
    # The intercept absorbs a constant, without which the reference row would make K singular.
    offset = model.intercept * mean_square / penalty / len(weights)
    kernel = squares / penalty + offset
    inverse, basis = invert_weighted_kernel(kernel, weights)
    row = matmul(weights, inverse)
    level = matmul(row, rows.Y) / row.sum() * model.intercept
    multipliers = matmul(inverse, rows.Y - level) / penalty
    coef = matmul((weights[:, None] * multipliers).T, rows.X).T
    root = jnp.sqrt(weights)[:, None]
    whitened = matmul(basis.T, root * (rows.Y - level))
    intercept = origin.y + level - matmul(origin.x.high, coef)
    inflation = compute_max_inflation(weights * jnp.diag(kernel) + 1, basis)
    coef_bound = jnp.sqrt(jnp.sum(whitened**2) / penalty) + jnp.abs(intercept).max()
    is_accurate = (inflation <= _MAX_INFLATION[dtype.name]) & (coef_bound < jnp.finfo(dtype).max)
    is_accurate &= (mean_square > _MIN_SQUARE) & (mean_square < _MAX_SQUARE)
    state = KernelState(inverse, offset, multipliers, level)
    return state, coef, intercept, origin, divide_or_zero(whitened, root), is_accurate


def fit_kernel_ridge(
    data: RegressionData, config: FitConfig, fit_source: Callable[..., Output]
) -> tuple[Fit, tuple[KernelState, Linearization], Bool[Array, ""]]:
    """Return the fit in float64, the constants of its derivative, and whether they are valid.

    The noise and the status are those of a fit without features, whose targets have the scatter of
    the residuals plus the penalty.
    """
    model, format = cast_floats(config.model, float), config.format
    state, coef, intercept, origin, whitened, is_accurate = call_in_chunks(
        lambda data, model: _solve_kernel(data, model, format.dtype), data, model
    )
    epsilons = data.epsilons[0], max(data.epsilons[1], _WHITENED_EPSILON)
    noise_config = replace(
        config, model=Model(False, None, model.noise), init=None, uses_dual=False
    )
    output = fit_source(
        DeviceRows(replace(data, X=data.X[:, :0], Y=whitened, epsilons=epsilons)), noise_config
    )
    fit, noise_state = output.result, output.constants
    scale, total_weight = noise_state.scale, noise_state.summary.totals.weight
    penalty = model.prior_terms.compute_penalty(coef, scale, total_weight)
    shape = format.target_shape
    fit = replace(
        fit,
        params=replace(
            fit.params, coef=coef.reshape(-1, *shape), intercept=intercept.reshape(shape)
        ),
        log_likelihood=fit.log_likelihood + jnp.where(get_diagonal(scale).all(), penalty, 0),
        rank=jnp.int32(len(coef) + model.intercept),
        shift=origin.x,
        centered_intercept=(origin.y + state.level).reshape(shape),
        summary=None,
    )
    return fit, (state, noise_state), is_accurate & ~has_flag(fit.status, FAILED)


def approximate_kernel_fit(
    data: RegressionData, config: FitConfig, fit: Fit, constants: tuple[KernelState, Linearization]
) -> Fit:
    """Return `fit` as a differentiable function, by the method of `implicit_diff`."""
    (state, noise_state), model = constants, cast_floats(config.model, float)
    rows, origin, weights, penalty = _shift_rows(data, model)
    fixed_X, fixed_weights, fixed_penalty = jax.lax.stop_gradient((rows.X, weights, penalty))
    row = matmul(fixed_weights, state.inverse)

    def compute_newton_step(unknowns: DualUnknowns) -> DualUnknowns:
        coef, multipliers, level = unknowns
        coef_error = coef - matmul(rows.X.T, weights[:, None] * multipliers)
        errors = matmul(rows.X, coef) + level + penalty * multipliers - rows.Y
        errors -= matmul(fixed_X, coef_error)
        if model.intercept:
            imbalance = fixed_penalty * matmul(weights, multipliers)
            common_error = (matmul(row, errors) - imbalance) / row.sum()
            errors, level = errors - common_error, common_error + state.offset * imbalance
        else:
            errors -= level
        step = matmul(state.inverse, errors) / fixed_penalty
        return DualUnknowns(
            coef_error + matmul(fixed_X.T, fixed_weights[:, None] * step), step, level
        )

    coef = fit.coef.astype(float).reshape(len(fit.coef), -1)
    start = DualUnknowns(coef, state.multipliers, state.level)
    coef, multipliers, level = jax.lax.custom_root(
        compute_newton_step, start, lambda _, x: x, solve_identity
    )
    residuals, is_full = penalty * multipliers, model.noise.couples_targets(len(level))
    count, log_precision = (terms.sum() for terms in rows.compute_count_terms())
    scatter = multiply_columns(rows.effective_weights[:, None] * residuals, residuals, is_full)
    sums = ResidualSums(count, rows.effective_weights.sum(), log_precision, 0 * level, scatter)
    jitter = compute_jitter(fit, noise_state.summary, model)
    estimates = compute_estimates(sums, coef, model, jitter, noise_state.scale)._replace(
        level=level
    )
    return replace_estimates(fit, estimates, Unknowns(coef, None), origin, count, config)
