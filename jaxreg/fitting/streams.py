"""`sufficient_stats` and `fit_stats`: summarise chunks of the data, add them, and fit the sum."""

import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.errors import InputError, Remedy
from jaxreg.fitting.adaptive_precision import compute_moments
from jaxreg.fitting.alignment import align_fields
from jaxreg.fitting.batch import Batch, Output
from jaxreg.fitting.batching import run_program
from jaxreg.fitting.config import FitConfig, Options, check_init, check_limits, parse_options
from jaxreg.fitting.fit_result import Fit
from jaxreg.fitting.implicit_diff import Linearization, approximate_fit
from jaxreg.fitting.pipeline import round_fit
from jaxreg.fitting.programs import fit_source
from jaxreg.fitting.status_checks import check_batch_status, check_data_status, check_fit_status
from jaxreg.fitting.validation import build_request
from jaxreg.linalg.double_double import DoubleDouble
from jaxreg.linalg.scaling import power_of_two
from jaxreg.model.data import RegressionData, subtract_shift
from jaxreg.model.model import Model
from jaxreg.model.names import Names
from jaxreg.model.noise import NoiseKind
from jaxreg.runtime.control_flow import is_tracing
from jaxreg.runtime.dispatch import dispatch, get_output_dtype, to_numpy
from jaxreg.runtime.dtypes import cast_floats
from jaxreg.runtime.host_transfer import make_writable, stage
from jaxreg.runtime.pytree import convert_flags, replace
from jaxreg.solvers.coordinates import ParamsFormat
from jaxreg.statistics.device_rows import RowSource
from jaxreg.statistics.moments import Moments
from jaxreg.statistics.sufficient_stats import SufficientStats
from jaxreg.status import Status


def sufficient_stats(
    X: Any, y: Any, weights: Any = None, *, precision: Any = None, noise: NoiseKind = "full"
) -> SufficientStats:
    """Summarise some rows. With many targets, `noise="diagonal"` omits their m × m block.

    >>> import jaxreg
    >>> stats = jaxreg.sufficient_stats([0, 1], [1, 3]) + jaxreg.sufficient_stats([2, 3], [2, 5])
    >>> jaxreg.fit_stats(stats).coef.round(6).tolist()
    [1.1]
    """
    request = build_request(X, y, weights, precision, {"noise": noise}, allows_dual=False)
    request, partition = request.detect_partition()
    check_streamable(request.config.model)
    stats = dispatch(
        summarize_data,
        *request.arguments,
        surrogate=_approximate_stats,
        partition=partition,
        is_loop_step=True,
    )
    if not is_tracing() and not np.isfinite(to_numpy(stats.words)).all():
        check_data_status(Status.INVALID_DATA, request.data, request.config.model, request.names)
    return convert_flags(replace(stats, names=request.names))


def fit_stats(stats: SufficientStats, **options: Unpack[Options]) -> Fit:
    """Fit the summarised rows, or each summary of a batch. The keywords are `fit`'s."""
    if not isinstance(stats, SufficientStats):
        reason = f"stats must come from sufficient_stats, not be a {type(stats).__name__}"
        raise InputError(reason, parameter="stats")
    aligned: Any = {name: align_fields(value, stats.names) for name, value in options.items()}
    model, solver, init = parse_options(**aligned)
    check_streamable(model)
    p, m = stats.feature_count, math.prod(stats.target_shape)
    model.check_shapes(0, p, m)
    if model.noise.couples_targets(m) and not stats.is_full:
        reason = "these summaries have no block for full noise"
        raise InputError(reason, parameter="noise", remedies=[Remedy.USE_DIAGONAL_NOISE])
    check_init(init, model, p, m)
    check_limits(model, solver, p, m)
    dtype = get_output_dtype(np.dtype(stats.words.dtype), stats, model, solver, init)
    config = FitConfig(model, solver, init, ParamsFormat(stats.target_shape, dtype))
    fit = dispatch(
        _fit_summaries,
        replace(stats, names=Names()),
        config,
        surrogate=_approximate_stats_fit,
        is_loop_step=True,
    )
    fit = convert_flags(replace(make_writable(fit), names=stats.names))
    if is_tracing() or stats.batch_shape:
        return check_batch_status(fit)
    return check_fit_status(fit, solver)


def check_streamable(model: Model) -> None:
    if model.noise.varies_by_row:
        reason = (
            f"{type(model.noise).__name__} needs the rows at every step, so it cannot be streamed"
        )
        raise InputError(reason, parameter="noise")


def summarize_data(
    data: RegressionData, config: FitConfig, batch: Batch | None
) -> tuple[SufficientStats, None]:
    return run_program(_summarize_rows, data, config, batch).result, None


def _summarize_rows(source: RowSource, config: FitConfig) -> Output:
    moments, needs_next_level = compute_moments(source, config.model, config.format.dtype)
    stats = _pack_moments(moments, config.format, source.data.precision is not None)
    return Output(
        replace(stats, has_weights=np.bool_(source.data.weights is not None)), needs_next_level
    )


@stage
def _pack_moments(moments: Moments, format: ParamsFormat, has_precision: Any) -> SufficientStats:
    return SufficientStats.pack(moments, format.dtype, has_precision, format.target_shape)


def _approximate_stats(
    stats: SufficientStats, _: None, data: RegressionData, config: FitConfig, batch: None
) -> SufficientStats:
    """Return the statistics by plain products, which are differentiable at a weight of 0."""
    moments = stats.unpack()
    scaling, r, q = moments.scaling, moments.cross.shape[0], 1 + stats.feature_count
    data = data.cast_weights(-scaling.weight_exponent).remove_hidden_values()
    columns = [
        jnp.ones((len(data.Y), 1)),
        subtract_shift(data.X, scaling.shift[1:q]),
        subtract_shift(data.Y, scaling.shift[q:]),
    ]
    scaled = jnp.hstack(columns) * power_of_two(-scaling.exponents)
    weighted = scaled * data.effective_weights[:, None]
    totals = jnp.stack([*map(jnp.sum, data.compute_count_terms()), jnp.zeros(())])
    sums = totals, weighted[:, :r].T @ scaled, jnp.sum(weighted[:, r:] * scaled[:, r:], axis=0)
    totals, cross, tail = sums if data.axis_names is None else jax.lax.psum(sums, data.axis_names)
    moments = replace(
        moments, totals=totals, cross=DoubleDouble.convert(cross), tail=DoubleDouble.convert(tail)
    )
    nearby = _pack_moments(moments, config.format, stats.has_precision)
    return replace(nearby, has_weights=stats.has_weights)


def _fit_summaries(stats: SufficientStats, config: FitConfig) -> tuple[Fit, Linearization]:
    """One fit from Python starts at level 2, which then costs little more than level 1."""
    if is_tracing() or stats.batch_shape:
        return _fit_from_level_1(stats, config)
    return _fit_at_level_2(stats, config)


@stage
def _fit_from_level_1(stats: SufficientStats, config: FitConfig) -> tuple[Fit, Linearization]:
    if stats.batch_shape:
        return jax.vmap(_fit_from_level_1, (0, None))(stats, config)
    source: Any = stats  # `reduce_rows` takes it in place of rows
    return _finish_fit(fit_source(source, config), stats, config)


@stage
def _fit_at_level_2(stats: SufficientStats, config: FitConfig) -> tuple[Fit, Linearization]:
    return _finish_fit(fit_source(stats.unpack(), config), stats, config)


def _finish_fit(
    output: Output, stats: SufficientStats, config: FitConfig
) -> tuple[Fit, Linearization]:
    dtype = config.format.dtype
    fit = round_fit(output.result, dtype, stats.has_precision)
    model = cast_floats(config.model, dtype)
    return replace(fit, model=model, has_weights=stats.has_weights), output.constants


def _approximate_stats_fit(
    fit: Fit, state: Linearization, stats: SufficientStats, config: FitConfig
) -> Fit:
    if stats.batch_shape:
        return jax.vmap(_approximate_stats_fit, (0, 0, 0, None))(fit, state, stats, config)
    return replace(approximate_fit(stats.unpack(), config, fit, state), model=config.model)
