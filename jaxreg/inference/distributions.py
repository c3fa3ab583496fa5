"""Tail probabilities that keep their relative accuracy however small they are.

One function serves four distributions: t² is F with one numerator degree of freedom, and with
infinitely many in the denominator, t is normal and F is a scaled χ².

SciPy evaluates concrete arrays. A traced program needs the continued fraction below: JAX 0.12's
`betainc` has relative errors of 4e-9 at 1e4 degrees of freedom, 1e-5 at 1e7 and no correct digit
at 1e16, where the fraction's stay near 1e-13, and JAX has no inverse for the critical values.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
lazy from scipy import special

from jaxreg.runtime.control_flow import is_tracing
from jaxreg.runtime.dispatch import dispatch

_MAX_DF = 1e24  # this many degrees of freedom leave no trace in float64
_MAX_TERMS = 10_000
_MAX_STEPS = 50
_STIRLING_COEFFICIENTS = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_MIN_STIRLING_ARGUMENT = 10


def compute_f_tail(statistic: Any, numerator: Any, denominator: Any) -> Any:
    """Return P(F > statistic), for the given degrees of freedom."""
    return dispatch(_map_f_tail, statistic, numerator, denominator)


def compute_t_critical(level: float, df: Any) -> Any:
    """Return the t with P(|T| ≤ t) = level."""
    return dispatch(_map_t_critical, 1 - level, df)


def _map_f_tail(statistic: Any, numerator: Any, denominator: Any) -> Any:
    if is_tracing():
        return _call_traced(_compute_tail, statistic, numerator, denominator).astype(
            statistic.dtype
        )
    tail = special.fdtrc(numerator, np.minimum(denominator, _MAX_DF), statistic, dtype=np.float64)
    return tail.astype(statistic.dtype)


def _map_t_critical(alpha: Any, df: Any) -> Any:
    if is_tracing():
        return _call_traced(_solve_critical, alpha, df)
    distinct = np.unique(df)  # a long batch has few
    return -special.stdtrit(distinct.astype(np.float64), alpha / 2)[distinct.searchsorted(df)]


def _call_traced(function: Callable[..., Array], *arguments: Any) -> Array:
    arrays = (jnp.asarray(argument, float) for argument in arguments)
    return _differentiate_elementwise(function, len(arguments))(*arrays)


def _differentiate_elementwise(function: Callable[..., Array], argument_count: int) -> Any:
    """Give an elementwise `function` slopes from forward mode, as its loops cannot be reversed."""
    differentiable = jax.custom_jvp(function)

    def make_rule(index: int) -> Callable[..., Array]:
        def scale_tangent(tangent: Array, _: Array, *arguments: Array) -> Array:
            def call(value: Array) -> Array:
                return function(*arguments[:index], value, *arguments[index + 1 :])

            _, slope = jax.jvp(call, (arguments[index],), (jnp.ones_like(arguments[index]),))
            return jnp.where(jnp.isfinite(slope), slope, 0) * tangent

        return scale_tangent

    differentiable.defjvps(*map(make_rule, range(argument_count)))
    return differentiable


def _compute_tail(statistic: Array, numerator: Array, denominator: Array) -> Array:
    log_tail, _ = _compute_log_tail(statistic, numerator, denominator)
    return jnp.where(jnp.isposinf(statistic) & (denominator > 0), 0, jnp.exp(log_tail))


def _solve_critical(alpha: Array, df: Array) -> Array:
    """Apply Newton's method to log P(F > t²). It is concave in log t², so any start converges."""
    alpha = jnp.zeros_like(df) + alpha
    tol = jnp.finfo(df.dtype).eps ** 0.6  # the step after one this small would be below rounding

    def take_step(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        square, _, count = state
        log_tail, log_slope = _compute_log_tail(square, jnp.ones_like(df), df)
        log_step = (log_tail - jnp.log(alpha)) * jnp.exp(log_tail - log_slope)
        return square * jnp.exp(log_step), log_step, count + 1

    start = 2 * jax.lax.erf_inv(jnp.minimum(1 - alpha, 1 - tol)) ** 2, jnp.ones_like(df), 0
    end = jax.lax.while_loop(
        lambda s: (jnp.abs(s[1]) > tol).any() & (s[2] < _MAX_STEPS), take_step, start
    )
    return jnp.sqrt(end[0])


def _compute_log_tail(F: Array, numerator: Array, denominator: Array) -> tuple[Array, Array]:
    """Return the logs of the tail, Iₓ(a, b) at x = a / (a + bF), and of −d(tail)/d(log F)."""
    F, a, b = jnp.broadcast_arrays(F, jnp.minimum(denominator, _MAX_DF) / 2, numerator / 2)
    a = jnp.where((a > 0) & (b > 0), a, jnp.nan)
    ratio = b / (a + b)
    # log(xᵃyᵇ / B(a, b)) by Stirling's formula, in which the large terms cancel analytically.
    log_slope = b * jnp.log(F) - (a + b) * jnp.log1p(ratio * (F - 1))
    remainders = _compute_stirling_remainder(jnp.stack([a + b, a, b]))
    log_slope += jnp.log(a * ratio / (2 * math.pi)) / 2 + remainders[0] - remainders[1:].sum(0)

    x = 1 / (1 + F * (b / a))
    y, imbalance = F * (b / a) * x, b * x * (F - 1)
    direct = imbalance > (x - y) / 2  # elsewhere the fraction for 1 − Iₓ converges faster
    terms = jnp.where(direct, jnp.stack([a, b, x, imbalance]), jnp.stack([b, a, y, -imbalance]))
    log_part = log_slope - jnp.log(_evaluate_beta_fraction(*terms))
    return jnp.where(direct, log_part, jnp.log1p(-jnp.exp(log_part))), log_slope


def _compute_stirling_remainder(z: Array) -> Array:
    """Return log Γ(z) minus Stirling's approximation."""
    series = sum(c * z ** (1 - 2 * k) for k, c in enumerate(reversed(_STIRLING_COEFFICIENTS), 1))
    direct = jax.lax.lgamma(z) - (z - 0.5) * jnp.log(z) + z - math.log(2 * math.pi) / 2
    return jnp.where(z < _MIN_STIRLING_ARGUMENT, direct, series)


def _evaluate_beta_fraction(a: Array, b: Array, x: Array, imbalance: Array) -> Array:
    """Return xᵃyᵇ / (B(a, b)·Iₓ(a, b)), by DiDonato and Morris's continued fraction.

    It is evaluated by Lentz's method. `imbalance` is ay − bx, computed without cancellation,
    which keeps the digits when a is huge.
    """
    tol = 2 * jnp.finfo(x.dtype).eps

    def take_step(state: Any) -> Any:
        k, value, lentz_c, lentz_d, is_running = state
        span = a + (2 * k - 1)
        common = k * ((b - k) * x / span)
        numerator = common * (a + (k - 1)) * ((a + b + (k - 1)) * x / span)
        denominator = k + common + (a + k) / (span + 2) * (imbalance + 1 + k * (2 - x))
        lentz_c = denominator + numerator / lentz_c
        lentz_d = 1 / (denominator + numerator * lentz_d)
        value = jnp.where(is_running, value * lentz_c * lentz_d, value)
        return k + 1, value, lentz_c, lentz_d, is_running & (jnp.abs(lentz_c * lentz_d - 1) > tol)

    first = a / (a + 1) * (imbalance + 1)
    start = jnp.ones((), x.dtype), first, first, jnp.zeros_like(x), jnp.isfinite(first)
    return jax.lax.while_loop(lambda s: s[4].any() & (s[0] < _MAX_TERMS), take_step, start)[1]
