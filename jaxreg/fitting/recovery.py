"""The statistics of the rows behind a finished fit, so that more rows can be added to it."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.errors import InputError
from jaxreg.fitting.fit_result import Fit
from jaxreg.linalg.double_double import DoubleDouble
from jaxreg.linalg.scaling import compute_norm, get_exponent, power_of_two
from jaxreg.linalg.sliced_product import multiply_slices, split_mantissa
from jaxreg.model.names import Names
from jaxreg.model.reduced import Totals
from jaxreg.runtime.dispatch import dispatch
from jaxreg.runtime.dtypes import cast_floats
from jaxreg.runtime.host_transfer import make_writable, stage
from jaxreg.runtime.pytree import replace
from jaxreg.statistics.moments import Moments, Scaling
from jaxreg.statistics.sufficient_stats import SufficientStats


def recover_stats(fit: Fit) -> SufficientStats:
    """Return the statistics behind one fit of full rank, with no prior or a `Ridge`.

    They serve only fits with the same choice of intercept. At deficient rank, the rounding errors
    in the basis would make collinear columns look independent.
    """
    if fit.summary is None:
        raise InputError("a fit with more features than rows keeps no summary to add rows to")
    return replace(
        make_writable(dispatch(_invert_summary, replace(fit, names=Names()))), names=fit.names
    )


@stage
def _invert_summary(fit: Fit) -> SufficientStats:
    dtype, fit = fit.coef.dtype, cast_floats(fit, float)
    summary: Any = fit.summary
    scale = jnp.where(summary.x_scale > 0, summary.x_scale, 1)
    factor = jnp.linalg.inv(summary.basis * scale[:, None]) * scale
    mean = jax.tree.map(jnp.append, fit.shift, DoubleDouble.convert(fit.centered_intercept))
    penalty = fit.model.prior_terms.get_ridge_penalty()
    moments = convert_factor_to_moments(
        summary.totals,
        mean,
        factor,
        summary.projected,
        summary.residual,
        0 if penalty is None else penalty,
        dtype,
    )
    stats = SufficientStats.pack(moments, dtype, fit.has_precision, fit.intercept.shape)
    return replace(stats, has_weights=fit.has_weights)


def convert_factor_to_moments(
    totals: Totals,
    mean: DoubleDouble,
    factor: Float[Array, "p p"],
    projected: Array,
    residual: Array,
    penalty: Any,
    dtype: Any,
) -> Moments:
    """Return the moments of rows with this reduced form, less its ridge `penalty`."""
    (p, m), root = projected.shape, jnp.sqrt(totals.mean_precision)
    x_rows = jnp.pad(jnp.hstack([factor, projected]), ((0, 0), (1, 0)))
    y_rows = jnp.pad(residual, ((0, 0), (1 + p, 0)))
    rows = jnp.vstack([jnp.append(1, mean.low) * root, x_rows, y_rows])
    weight_exponent, norms = get_exponent(totals.count) & ~1, compute_norm(rows)
    count = totals.count * power_of_two(-weight_exponent)
    exponents = jnp.where(norms == 0, 0, get_exponent(norms))
    gram = multiply_slices(
        split_mantissa(DoubleDouble.convert((rows * power_of_two(-exponents)).T))
    )
    ridge = jnp.pad(jnp.zeros(p) + jnp.sqrt(penalty) * root, (1, m)) * power_of_two(-exponents)
    gram = (gram - jnp.diag(ridge**2)) * count
    r, shift = 1 + p + m * (len(residual) == m), jnp.append(0, mean.high)
    return Moments(
        Scaling(shift, exponents, weight_exponent),
        jnp.stack([count, count * totals.mean_log_precision, totals.fractional]),
        gram[:r],
        jax.tree.map(jnp.diag, gram)[r:],
        largest=jnp.zeros_like(shift),
        bulk=jnp.hypot(norms, shift * root) * jnp.sqrt(count),
        epsilons=jnp.full(2, float(jnp.finfo(dtype).eps)),
        feature_count=p,
    )
