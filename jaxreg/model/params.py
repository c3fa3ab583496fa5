"""The model's parameters, and the two representations of its noise covariance Σ.

`log_var` is the unconstrained form that callers see. A *scale* is the form that formulas use: the
targets' standard deviations, or the lower Cholesky factor of a full Σ.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from jaxreg.errors import InputError
from jaxreg.linalg.matmul import matmul
from jaxreg.model.arrays import check_shape, convert_to_array
from jaxreg.runtime.control_flow import is_tracing
from jaxreg.runtime.dispatch import dispatch, to_numpy
from jaxreg.runtime.dtypes import FLOAT32_EPS, get_working_dtype
from jaxreg.runtime.host_transfer import make_writable, stage
from jaxreg.runtime.pytree import pytree
from jaxreg.runtime.versioned_state import public

type Scale = Float[Array, "m *m"]

_MAX_ASYMMETRY = FLOAT32_EPS**0.5  # in units of correlation; an inverse in float32 stays below it


@public
@pytree
class Params:
    """The variables that a solver optimizes.

    Attributes:
        coef: shape (p,) for one target, (p, m) for several.
        intercept: shape () or (m,).
        log_var: log σ², of shape () or (m,). For a full covariance Σ = LLᵀ it is (m, m): L below
            the diagonal, and log Lᵢᵢ² on it.
        gamma: the slopes of log σ² under `LogLinearNoise`, else None.
    """

    coef: Array
    intercept: Array
    log_var: Array
    gamma: Array | None = None

    field_axes: ClassVar = {
        "coef": ("features", "targets"),
        "intercept": ("targets",),
        "log_var": ("targets", "targets"),
        "gamma": ("noise_features",),
    }

    @classmethod
    def from_noise_var(cls, coef: Any, intercept: Any, noise_var: Any) -> Params:
        """Return the parameters with the noise `noise_var`, in any shape of `Fit.noise_var`.

        It is a covariance matrix, or a batch of them, if it has as many axes as `coef` and at
        least two. Otherwise its entries are variances. Under a trace, invalid noise gives NaN.

        >>> import jaxreg
        >>> print(jaxreg.Params.from_noise_var([2.0], 0.5, 1.0).log_var)
        0.0
        """
        variance = convert_to_array("noise_var", noise_var)
        is_full = variance.ndim >= max(convert_to_array("coef", coef).ndim, 2)
        if is_full and variance.shape[-1] != variance.shape[-2]:
            reason = f"noise_var must be square in its last two axes, not of shape {variance.shape}"
            raise InputError(reason, parameter="noise_var")
        log_var = dispatch(_encode_covariance if is_full else _encode_variance, variance)
        if not is_tracing() and not np.isfinite(to_numpy(log_var)).all():
            requirement = "symmetric and positive definite" if is_full else "finite and positive"
            reason = f"noise_var must be {requirement}, not {variance}"
            raise InputError(reason, parameter="noise_var")
        if hasattr(noise_var, "axes"):  # a frame or series keeps its labels
            log_var = 0 * noise_var + log_var
        return cls(coef, intercept, make_writable(log_var))


@stage
def _encode_variance(variance: Array) -> Array:
    return jnp.log(variance.astype(float)).astype(get_working_dtype(variance))


@stage
def _encode_covariance(covariance: Float[Array, "*batch m m"]) -> Array:
    dtype = get_working_dtype(covariance)

    def encode(matrix: Array) -> Array:
        deviations = jnp.sqrt(jnp.diag(matrix))
        tolerance = _MAX_ASYMMETRY * deviations * deviations[:, None]
        is_symmetric = (jnp.abs(matrix - matrix.T) <= tolerance).all()
        return jnp.where(is_symmetric, convert_to_log_var(factor_variance(matrix)), jnp.nan)

    # A loop, since a batched LAPACK call can deadlock.
    matrices = covariance.astype(float).reshape(-1, *covariance.shape[-2:])
    return jax.lax.map(encode, matrices).reshape(covariance.shape).astype(dtype)


def check_params(name: str, params: Params, p: int, m: int, gamma_size: int | None) -> None:
    """Raise unless `params` has the shapes for p features, m targets and `gamma_size` slopes."""
    if not isinstance(params, Params):
        reason = f"{name} must be a jaxreg.Params, not {type(params).__name__}"
        raise InputError(reason, parameter=name)
    check_shape(f"{name}.coef", params.coef, (p,) if m == 1 else (p, m), (p, m))
    check_shape(f"{name}.intercept", params.intercept, (), (m,))
    check_shape(f"{name}.log_var", params.log_var, (), (m,), (m, m))
    if gamma_size is not None:
        check_shape(f"{name}.gamma", params.gamma, (gamma_size,))
    elif params.gamma is not None:
        reason = f"{name}.gamma is set, which requires noise=LogLinearNoise(Z)"
        raise InputError(reason, parameter=name)


def convert_to_scale(log_var: Array, m: int) -> Scale:
    if np.ndim(log_var) < 2:
        return jnp.broadcast_to(jnp.exp(log_var / 2), (m,))
    return jnp.tril(log_var, -1) + jnp.diag(jnp.exp(jnp.diag(log_var) / 2))


def convert_to_log_var(scale: Scale) -> Array:
    if scale.ndim < 2:
        return 2 * jnp.log(scale)
    return jnp.tril(scale, -1) + jnp.diag(2 * jnp.log(jnp.diag(scale)))


def convert_to_variance(scale: Scale) -> Array:
    return scale**2 if scale.ndim < 2 else matmul(scale, scale.T)


def factor_variance(variance: Array) -> Scale:
    """The inverse of `convert_to_variance`."""
    return jnp.sqrt(variance) if variance.ndim < 2 else jnp.linalg.cholesky(variance)


def get_diagonal(scale: Array) -> Float[Array, " m"]:
    return scale if scale.ndim < 2 else jnp.diag(scale)


def whiten(residuals: Float[Array, "n m"], scale: Scale) -> Float[Array, "n m"]:
    """Return each row r as L⁻¹r, whose squared norm is rᵀΣ⁻¹r."""
    if scale.ndim < 2:
        return residuals / scale
    return jax.lax.linalg.triangular_solve(scale, residuals, lower=True, transpose_a=True)


def unwhiten(whitened: Float[Array, "n m"], scale: Scale) -> Float[Array, "n m"]:
    return whitened * scale if scale.ndim < 2 else matmul(whitened, scale.T)


def divide_scale(scale: Scale, unit: Scale) -> Scale:
    """Return the scale of the same noise, for targets that are whitened by `unit`."""
    return whiten(scale.T, unit).T


def compare_scales(scale: Scale, reference: Scale) -> Scalar:
    """Return the largest relative difference between two covariances."""
    ratio = convert_to_variance(divide_scale(scale, reference))
    return jnp.max(jnp.abs(ratio - (jnp.eye(len(scale)) if scale.ndim == 2 else 1)))
