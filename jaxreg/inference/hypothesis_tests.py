"""Linear contrasts of the terms, and their joint Wald test."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxreg.errors import InputError
from jaxreg.fitting.fit_result import Fit
from jaxreg.inference.covariance import (
    SUM_ERROR,
    get_coef_matrix,
    is_estimable,
    prepare_fit,
    strip_fit,
)
from jaxreg.inference.statistics import InferenceStatistics
from jaxreg.linalg.definite import compute_safe_root
from jaxreg.linalg.matmul import matmul
from jaxreg.linalg.scaling import divide_or_zero
from jaxreg.model.data import get_epsilon
from jaxreg.runtime.chunking import get_chunk_size, map_chunks
from jaxreg.runtime.control_flow import is_tracing
from jaxreg.runtime.dispatch import dispatch
from jaxreg.runtime.dtypes import cast_floats
from jaxreg.runtime.host_transfer import make_writable, stage
from jaxreg.runtime.pytree import slice_tree
from jaxreg.status import FAILED, has_flag

_ROUNDING_COUNT = 16


class HypothesisTest(NamedTuple):
    """The test of q constraints Rθ = values. The batch and target axes are those of `Inference`.

    Attributes:
        estimate: Rθ, one value per constraint. It is NaN if the design does not identify it.
        stderr, lower, upper: its standard error and its interval.
        f: the joint Wald statistic over `rank`. With one constraint it is t². None under a prior.
        p: the p-value of `f`.
        rank: the number of independent constraints: the numerator's degrees of freedom.
        df: the denominator's degrees of freedom.
    """

    estimate: Array
    stderr: Array
    lower: Array
    upper: Array
    f: Any
    p: Any
    rank: Array
    df: Array


HypothesisTest.__module__ = "jaxreg"  # the name under which it is pickled


def compute_contrasts(
    fit: Fit, statistics: InferenceStatistics, matrix: Any, values: Any
) -> tuple[Array, Array, Array | None, Array]:
    """Return the estimates, their standard errors, F and the rank, with a target axis."""
    tol = max(SUM_ERROR, _ROUNDING_COUNT * max(get_epsilon(matrix), get_epsilon(values)))
    arguments = strip_fit(fit), statistics, matrix, values, tol
    contrasts, rank, is_solvable = make_writable(dispatch(_test_constraints, *arguments))
    if not is_tracing() and not is_solvable:
        reason = "the constraints in hypothesis contradict each other, or involve no term"
        raise InputError(reason, parameter="hypothesis")
    return *contrasts, rank


@stage
def _test_constraints(
    fit: Fit, statistics: InferenceStatistics, matrix: Array, values: Array, tol: Array
) -> Any:
    matrix = jnp.pad(matrix.astype(float), ((0, 0), (1 - fit.model.intercept, 0)))
    values = values.astype(float)
    is_independent, is_solvable = _find_independent_rows(matrix, values, tol)

    def test_fits(fit: Fit, statistics: InferenceStatistics) -> Any:
        if not fit.status.ndim:
            return _test_fit(fit, statistics, matrix, values, is_independent & is_solvable)
        return map_chunks(
            lambda *window: jax.vmap(test_fits)(*slice_tree((fit, statistics), *window)),
            len(fit),
            get_chunk_size(8 * matrix.shape[1] * max(matrix.shape)),
        )

    return test_fits(fit, statistics), is_independent.sum(dtype=jnp.int32), is_solvable


def _test_fit(
    fit: Fit,
    statistics: InferenceStatistics,
    matrix: Float[Array, "q p+1"],
    values: Float[Array, "q #m"],
    is_tested: Bool[Array, " q"],
) -> Any:
    dtype, fit, statistics = fit.coef.dtype, prepare_fit(fit), cast_floats(statistics, float)
    eps, covariance = float(jnp.finfo(dtype).eps), statistics.get_covariance(fit)
    levels, slopes = matrix[:, :1], matrix[:, 1:]
    centered = slopes - levels * fit.shift.high - levels * fit.shift.low
    estimate = levels * fit.centered_intercept.ravel() + matmul(centered, get_coef_matrix(fit))
    if fit.model.has_prior:
        variances = jnp.sum(matmul(matrix, covariance.compute_matrices()) * matrix, -1).T
        stderr, f = compute_safe_root(variances), None
    else:
        u = covariance.whiten_contrasts(matrix)
        stderr = statistics.compute_stderr(fit, u, eps)
        directions, coordinates = _orthonormalize_rows(
            u * is_tested[:, None], estimate - values, jnp.where(is_tested, 0, jnp.inf)
        )
        floor, rank = statistics.compute_covariance_floor(fit, eps), is_tested.sum()
        coordinates = jnp.where(directions.any(1, keepdims=True), coordinates, 0)
        f = covariance.compute_wald_statistic(directions, coordinates, rank, floor, eps) / rank
    is_known = is_estimable(fit, slopes, eps, levels)[:, None] & ~has_flag(fit.status, FAILED)
    estimate, stderr = (jnp.where(is_known, array, jnp.nan) for array in (estimate, stderr))
    f = None if f is None else jnp.where(is_known.all(), f, jnp.nan)
    return cast_floats((estimate, stderr, f), dtype)


def _find_independent_rows(matrix: Array, values: Array, tol: Array) -> tuple[Array, Array]:
    """Return which constraints the earlier ones do not imply, and whether all can be satisfied."""
    matrix, values = jax.lax.stop_gradient((matrix, values))
    matrix *= divide_or_zero(1, jnp.abs(matrix).max(0))  # the terms' units must not matter
    inverse_norms = jnp.where(matrix.any(1), 1 / jnp.linalg.norm(matrix, axis=1), 1)[:, None]
    values *= inverse_norms
    tolerances = jnp.full(len(matrix), tol)
    directions, remainders = _orthonormalize_rows(matrix * inverse_norms, values, tolerances)
    is_independent = directions.any(1)
    is_implied = jnp.abs(remainders) <= jnp.sqrt(tol) * jnp.abs(values).max(0)
    return is_independent, is_independent.any() & (is_independent | is_implied.all(1)).all()


def _orthonormalize_rows(
    rows: Float[Array, "q k"], values: Float[Array, "q m"], tolerances: Float[Array, " q"]
) -> tuple[Array, Array]:
    """Apply Gram-Schmidt to `rows`, and the same row operations to `values`.

    A row whose remainder is within its relative tolerance becomes 0, and its values keep theirs.
    """
    k = rows.shape[1]
    scales = jax.lax.stop_gradient(jnp.abs(rows).max(1, keepdims=True))
    stacked = jnp.hstack([rows, values]) / jnp.where(scales > 0, scales, 1)

    def add_row(result: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, None]:
        index, row, tol = inputs
        for _ in range(2):  # the second pass removes the rounding error of the first
            row -= jnp.sum(jnp.sum(result[:, :k] * row[:k], 1, keepdims=True) * result, 0)
        norm = compute_safe_root(jnp.sum(row[:k] ** 2))
        is_kept = norm > tol
        row = jnp.where(is_kept, row * divide_or_zero(1, norm), row.at[:k].set(0))
        return result.at[index].set(row), None

    inputs = jnp.arange(len(rows)), stacked, tolerances
    result, _ = jax.lax.scan(add_row, jnp.zeros_like(stacked), inputs)
    return result[:, :k], result[:, k:]
