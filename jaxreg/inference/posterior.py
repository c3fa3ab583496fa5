"""`compute_posterior`: the Gaussian posterior of a fit's coefficients."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxreg.errors import InputError
from jaxreg.fitting.fit_result import Fit
from jaxreg.inference.covariance import (
    check_fit,
    find_known_terms,
    get_coef_matrix,
    prepare_fit,
    stack_terms,
    strip_fit,
)
from jaxreg.inference.intervals import compute_prediction_stderr
from jaxreg.inference.posterior_covariance import PosteriorCovariance, build_posterior_covariance
from jaxreg.model.params import Params
from jaxreg.runtime.dispatch import dispatch
from jaxreg.runtime.host_transfer import make_writable, stage
from jaxreg.runtime.pytree import pytree, replace
from jaxreg.runtime.versioned_state import public
from jaxreg.status import FAILED, has_flag


class Prediction(NamedTuple):
    """Each field has the shape of `fit.predict(X)`."""

    mean: Array
    variance: Array


Prediction.__module__ = "jaxreg"  # the name under which it is pickled


@public
@pytree
class Posterior:
    """The distribution of the intercept and the coefficients, with Σ held at `fit.noise_var`.

    Each value is computed when it is read, and can be differentiated. There are k terms, with any
    intercept first. A batch adds its leading axes. A value is NaN if its fit failed, or if neither
    the data nor the prior determines it.
    """

    fit: Fit

    @property
    def mean(self) -> Array:
        """Of shape (k,), or (k, m) with several targets."""
        return stack_terms(self.fit)

    @property
    def covariance(self) -> Array:
        """Of shape (k, k), or (m, k, k) with several targets."""
        return make_writable(dispatch(_compute_covariance, strip_fit(self.fit)))

    @property
    def log_evidence(self) -> Any:
        """log p(y | X, Σ). None without a prior on the coefficients, or if Σ varies by row."""
        if self.fit.model.prior is None or self.fit.model.noise.varies_by_row:
            return None
        return make_writable(dispatch(_compute_log_evidence, strip_fit(self.fit)))

    def predict(
        self, X: Any, noise: bool = False, *, precision: Any = None, Z: Any = None
    ) -> Prediction:
        """Return the mean of b + XW and its variance. A batch takes one X, or one per fit.

        Args:
            noise: whether to add the noise variance, which gives that of a new observation.
            precision: divides that noise variance. The default is 1.
            Z: the new rows' features for `LogLinearNoise`.
        """
        precision = 1.0 if precision is None else precision
        mean, stderr = compute_prediction_stderr(self.fit, None, X, noise, precision, Z)
        return Prediction(mean, stderr**2)

    def sample_params(self, key: Array, shape: int | tuple[int, ...] = ()) -> Params:
        """Return independent draws, with the axes of `shape` before those of `fit.params`.

        The draws of different targets are correlated as the posterior is. The noise is not drawn.
        """
        fit, sizes = self.fit, np.atleast_1d(shape)
        if sizes.size and (sizes.dtype.kind not in "iu" or sizes.min() < 0):
            reason = f"shape must be a non-negative integer or a tuple of them, not {shape!r}"
            raise InputError(reason, parameter="shape")
        shape = tuple(sizes.tolist())
        batch_shape = np.shape(fit.status)
        p, *target_shape = fit.coef.shape[len(batch_shape) :]
        normal_count = p + 1 + (0 if fit.rows is None else 2 * fit.rows.X.shape[-2])
        normal_shape = *batch_shape, normal_count, math.prod(shape), math.prod(target_shape)
        dtype = jax.dtypes.canonicalize_dtype(fit.coef.dtype)
        params = dispatch(_draw_params, strip_fit(fit), jax.random.normal(key, normal_shape, dtype))
        return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), params)

    def __repr__(self) -> str:
        return f"Posterior({self.fit!r})"


def compute_posterior(fit: Fit) -> Posterior:
    """Return the posterior of a fit or a batch. The intercept has a flat prior.

    Without `prior=`, so do the coefficients. A row counts as many times as its weight.

    >>> import jaxreg
    >>> prior, noise = jaxreg.GaussianPrior(1.0), jaxreg.KnownNoise(1.0)
    >>> fit = jaxreg.fit([1, 1, 1], [1, 2, 5], intercept=False, prior=prior, noise=noise)
    >>> posterior = jaxreg.compute_posterior(fit)
    >>> print(posterior.mean.round(6), posterior.covariance.round(6))
    [2.] [[0.25]]
    """
    return Posterior(check_fit("compute_posterior", fit))


@stage
def _compute_covariance(fit: Fit) -> Array:
    if fit.status.ndim:
        return jax.vmap(_compute_covariance)(fit)
    dtype, fit, first = fit.coef.dtype, prepare_fit(fit), 1 - fit.model.intercept
    is_known = find_known_terms(fit, float(jnp.finfo(dtype).eps))
    matrices = build_posterior_covariance(fit).compute_matrices()
    matrices = jnp.where(is_known & is_known[:, None], matrices, jnp.nan)[:, first:, first:]
    return (matrices if fit.intercept.ndim else matrices[0]).astype(dtype)


@stage
def _compute_log_evidence(fit: Fit) -> Array:
    if fit.status.ndim:
        return jax.vmap(_compute_log_evidence)(fit)
    dtype = fit.coef.dtype
    value = PosteriorCovariance(prepare_fit(fit)).compute_log_evidence(float(jnp.finfo(dtype).eps))
    return jnp.where(has_flag(fit.status, FAILED), jnp.nan, value).astype(dtype)


@stage
def _draw_params(fit: Fit, normals: Array) -> Params:
    """Return `Params` whose first axis indexes the draws."""
    if fit.status.ndim:
        return jax.vmap(_draw_params, out_axes=1)(fit, normals)
    params, dtype, fit = fit.params, fit.coef.dtype, prepare_fit(fit)
    count = normals.shape[1]
    errors = build_posterior_covariance(fit).transform_normals(normals.astype(float))
    terms = jnp.vstack([fit.intercept.ravel(), get_coef_matrix(fit)]) + errors.swapaxes(0, 1)
    is_known = find_known_terms(fit, float(jnp.finfo(dtype).eps))
    terms = jnp.where(is_known[:, None], terms, jnp.nan).astype(dtype)
    return replace(
        jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), params),
        coef=terms[:, 1:].reshape(count, *fit.coef.shape),
        intercept=terms[:, 0].reshape(count, *fit.intercept.shape),
    )
