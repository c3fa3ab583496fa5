"""The variables that an iterative solver optimizes, and the objective as a function of them."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Scalar

from jaxreg.linalg.double_double import force_rounding
from jaxreg.linalg.matmul import matmul
from jaxreg.linalg.scaling import compute_norm
from jaxreg.model.data import RegressionData
from jaxreg.model.noise import NoiseModel
from jaxreg.model.objectives import compute_objective
from jaxreg.model.params import (
    Params,
    Scale,
    convert_to_log_var,
    convert_to_scale,
    convert_to_variance,
    divide_scale,
    get_diagonal,
    unwhiten,
    whiten,
)
from jaxreg.runtime.dtypes import FLOAT64, cast_floats
from jaxreg.runtime.pytree import pytree, replace, static
from jaxreg.solvers.fisher import compute_expected_nll, linearize_in_noise
from jaxreg.solvers.problem import Point, Problem

type Coordinates = Literal["whitened", "standardized", "raw"]


@pytree
class CoordinateSystem:
    name: Coordinates = static()
    has_smooth_floor: bool = static(default=True)
    """Whether `log_var` stands for the excess of Σ over its floor, or else is clipped to it."""


@pytree
class ParamsFormat:
    """The shapes and the dtype in which a caller sees parameters."""

    target_shape: tuple[int, ...] = static()
    """() if y is a vector, else (m,)."""
    dtype: Any = static()

    def reshape_noise(self, value: Array, noise: NoiseModel) -> Array:
        """Return a variance or its logarithm, given per target or as a matrix, in its shape."""
        shape = noise.get_variance_shape(self.target_shape)
        return value.reshape(shape) if shape else value.ravel()[0]

    def compute_noise_var(self, scale: Scale, params: Params, noise: NoiseModel) -> Array:
        """Return Σ for `scale`, or the variance at z = 0 if the noise varies by row."""
        if params.gamma is not None:
            return jnp.exp(params.log_var)
        return self.reshape_noise(convert_to_variance(scale), noise)

    def make_params(
        self, coef: Array, intercept: Array, log_var: Array, gamma: Any, noise: NoiseModel
    ) -> Params:
        shape = self.target_shape
        return Params(
            coef.reshape(len(coef), *shape),
            intercept.reshape(shape),
            self.reshape_noise(log_var, noise),
            gamma,
        )


@pytree
class Objective:
    """`map_objective` over N, as a function of a `Params` in a solver's coordinates.

    raw: the caller's own parameters.
    standardized: features and targets are centred, and have unit variance.
    whitened: they are also uncorrelated, so the Hessian in the coefficients is a multiple of I.
    """

    problem: Problem
    format: ParamsFormat
    coordinates: Coordinates = static()
    has_smooth_floor: bool = static()
    x_unit: Float[Array, " p"]
    y_unit: Scale
    target_scale: Scale
    """The noise at zero coefficients."""
    anchor: Float[Array, "p m"]
    """Coordinates that some whitened `coef` gives with no rounding error.

    In a close fit the curvature is huge, and would turn that error into a false gradient.
    """
    sample: RegressionData | None = None
    """A mini-batch, weighted to estimate the objective without bias."""

    @classmethod
    def from_problem(
        cls, problem: Problem, format: ParamsFormat, system: CoordinateSystem, start_scale: Scale
    ) -> Objective:
        reduced, prior = problem.reduced, problem.model.prior_terms
        target_scale = problem.get_zero_point().scale
        if system.name == "raw":
            x_unit = jnp.ones_like(reduced.x_scale)
            y_unit = jnp.ones(len(target_scale))
        elif system.name == "standardized":
            x_unit = jnp.where(reduced.x_scale > 0, reduced.x_scale, 1)
            y_unit = target_scale if target_scale.ndim < 2 else compute_norm(target_scale, axis=1)
        else:
            y_unit = _select_whitening_unit(problem, target_scale, start_scale)
            x_unit = problem.compute_stiffness(y_unit)
        anchor = prior.solve_coordinates(reduced, start_scale) * prior.has_closed_form
        return cls(
            problem,
            format,
            system.name,
            system.has_smooth_floor,
            x_unit,
            y_unit,
            target_scale,
            anchor,
        )

    @property
    def dtype(self) -> Any:
        """That of the solver's `Params`. Whitened ones are float64, even for float32 data.

        In a close fit, coefficients rounded to float32 have a gradient that hides the noise's.
        """
        return FLOAT64 if self.coordinates == "whitened" else self.format.dtype

    def __call__(self, params: Params) -> Scalar:
        if self.sample is None:
            value = self.problem.compute_objective(
                self.decode(params), get_diagonal(self.target_scale)
            )
        else:
            model, count = self.problem.model, self.problem.reduced.totals.divisor
            value = compute_objective(self.convert_to_raw(params), self.sample, model) / count
        return value.astype(self.dtype)

    def compute_fisher_information(
        self, params: Params, includes_penalty: bool = False
    ) -> Float[Array, "k k"]:
        """Return the Fisher information over N, for the parameters in `ravel_pytree(params)` order.

        It is the Hessian of the expected `nll` of targets drawn from the model at `params`.
        `includes_penalty` adds the Hessian of the penalty over N, and that of a smooth noise floor.
        """
        flat, unravel = ravel_pytree(params)
        problem, truth = self.problem, self.decode(params)

        def compute_value(flat: Array) -> Scalar:
            point = self.decode(unravel(flat))
            value = compute_expected_nll(problem, point, truth)
            if not includes_penalty:
                return value
            if problem.model.noise.has_floor and problem.model.noise.is_fitted:
                unit = get_diagonal(self.target_scale)
                value += linearize_in_noise(problem, truth, point.scale, self.y_unit, unit)
            return value + problem.compute_penalty(point)

        return jax.hessian(compute_value)(flat).astype(flat.dtype)

    def decode(self, params: Params) -> Point:
        """Return the point that a solver's `params` stand for."""
        coef, intercept, scale, gamma = self._unscale(params)
        problem = self.problem
        if self.coordinates == "raw":
            return problem.locate_point(coef, intercept, scale, gamma)
        if self.coordinates == "whitened":
            return Point(self.anchor + coef, intercept, scale, gamma)
        if problem.rows is not None:
            gamma = problem.rows.z_factor @ (gamma / compute_norm(problem.rows.z_factor))
        return Point(matmul(problem.reduced.factor, coef), intercept, scale, gamma)

    def encode_start(self, point: Point, init: Params | None) -> Params:
        """Return `encode(point)`. In raw coordinates, the fields of `init` are kept bit for bit.

        A rounding error in place of 0 would change the steps of optimizers such as LAMB.
        """
        params, model = self.encode(point), self.problem.model
        if init is None or self.coordinates != "raw":
            return params
        is_smoothed = self.has_smooth_floor and model.noise.has_floor and model.noise.is_fitted
        given = {
            "coef": init.coef,
            "intercept": init.intercept if model.intercept else None,
            "log_var": None if is_smoothed else init.log_var,
            "gamma": init.gamma,
        }
        kept = {
            name: jnp.reshape(value, shape).astype(self.dtype)
            for name, value in given.items()
            if value is not None
            and jnp.size(value) == math.prod(shape := getattr(params, name).shape)
        }
        return replace(params, **kept)

    def encode(self, point: Point) -> Params:
        """The inverse of `decode`."""
        problem, scale, gamma = self.problem, point.scale, point.gamma
        coef, intercept = point.coordinates, point.offset
        if self.coordinates != "whitened":
            coef = matmul(problem.reduced.basis, coef)
        if self.coordinates == "raw":
            log_var, gamma = problem.compute_noise(point)
            centered_intercept = problem.compute_coefficients(point)[2]
            intercept = centered_intercept - matmul(problem.reduced.x_mean.high, coef)
        elif self.coordinates == "standardized" and problem.rows is not None:
            gamma = problem.rows.z_basis @ gamma * compute_norm(problem.rows.z_factor)
        relative_scale = divide_scale(scale, self.y_unit)
        params = self.format.make_params(
            whiten(coef, self.y_unit) * self.x_unit[:, None],
            whiten(intercept[None], self.y_unit)[0],
            problem.model.noise.encode_log_var(relative_scale, self._compute_min_scale())
            if self.has_smooth_floor
            else convert_to_log_var(relative_scale),
            gamma,
            problem.model.noise,
        )
        if self.coordinates == "raw" and gamma is not None:
            params = replace(params, log_var=log_var.reshape(params.log_var.shape))
        return cast_floats(params, self.dtype)

    def convert_to_raw(self, params: Params) -> Params:
        """Return a solver's `params` in the caller's units, in float64, null space included."""
        problem, point = self.problem, self.decode(params)
        coef, intercept, centered_intercept = problem.compute_coefficients(point)
        if self.coordinates == "raw":
            coef, intercept, _, _ = self._unscale(params)
            intercept *= problem.model.intercept
        elif self.coordinates == "standardized":
            coef = self._unscale(params)[0]
            intercept = centered_intercept - matmul(problem.reduced.x_mean.high, coef)
        log_var, gamma = problem.compute_noise(point)
        return self.format.make_params(coef, intercept, log_var, gamma, problem.model.noise)

    def _compute_min_scale(self) -> Scale:
        floor = self.problem.model.noise.constrain(jnp.zeros_like(self.target_scale))
        return divide_scale(floor, self.y_unit)

    def _unscale(self, params: Params) -> tuple[Array, Array, Scale, Any]:
        """Return the fields of `params` as matrices in float64, multiplied by their units."""
        params, noise = cast_floats(params, float), self.problem.model.noise
        params = self.problem.center_noise(params) if self.coordinates == "raw" else params
        coef, log_var = params.coef.reshape(self.anchor.shape), params.log_var
        if self.coordinates == "whitened":
            coef -= force_rounding(whiten(self.anchor, self.y_unit) * self.x_unit[:, None])
        min_scale = self._compute_min_scale()
        log_var = log_var if len(min_scale) > 1 else log_var.reshape(1)
        if noise.has_floor and not self.has_smooth_floor:
            relative_scale = noise.constrain(convert_to_scale(log_var, len(min_scale)))
        else:
            relative_scale = noise.decode_log_var(log_var, min_scale)
        return (
            unwhiten(coef / self.x_unit[:, None], self.y_unit),
            unwhiten(params.intercept.reshape(1, -1), self.y_unit)[0],
            unwhiten(relative_scale.T, self.y_unit).T,
            params.gamma,
        )


def _select_whitening_unit(problem: Problem, target_scale: Scale, start_scale: Scale) -> Scale:
    """Return a unit for the targets in which all coefficients have one curvature at the optimum."""
    prior, best_scale = problem.model.prior_terms, problem.optimum.scale
    unit = target_scale if prior.is_in_gram else start_scale
    if problem.rows is not None:
        curvature = prior.compute_curvature(problem.reduced, start_scale)
        return unit * problem.rows.estimate_noise_ratio(unit[0], curvature)
    if len(unit) == 1 or not prior.is_in_gram:
        return unit
    ratio = compute_norm(divide_scale(unit, best_scale).ravel()) / len(unit) ** 0.5
    return jnp.where(jnp.isfinite(ratio), best_scale * ratio, unit)


def locate_init(problem: Problem, init: Params) -> Point:
    """Return the point for a caller's `init`, whose kind of noise may differ from the model's."""
    init, like = problem.center_noise(init), problem.start
    scale = convert_to_scale(jnp.asarray(init.log_var, float), len(like.scale))
    if scale.ndim != like.scale.ndim:
        scale = jnp.diag(scale) if scale.ndim < 2 else compute_norm(scale, axis=1)
    coef = jnp.reshape(init.coef, like.coordinates.shape).astype(float)
    return problem.locate_point(
        coef, init.intercept, problem.model.noise.constrain(scale), init.gamma
    )
