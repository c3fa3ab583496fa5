"""`log_density`, `nll` and `map_objective`: pure JAX functions to jit, differentiate and vmap.

`params` may have leading batch axes, which the result then has too. Each of X, y, the weights, the
precisions and Z is either shared by the batch or has the same leading axes.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxreg.errors import InputError
from jaxreg.fitting.alignment import align_fields
from jaxreg.fitting.validation import read_arguments
from jaxreg.model.arrays import convert_fields
from jaxreg.model.data import RegressionData, check_data_shapes
from jaxreg.model.model import Model
from jaxreg.model.noise import NoiseKind, NoiseModel
from jaxreg.model.objectives import compute_guarded_objective, compute_log_density
from jaxreg.model.params import Params, check_params
from jaxreg.model.priors import Prior
from jaxreg.runtime.chunking import get_chunk_size
from jaxreg.runtime.dispatch import dispatch, returns_numpy
from jaxreg.runtime.dtypes import get_working_dtype
from jaxreg.runtime.host_transfer import stage
from jaxreg.runtime.pytree import replace


def log_density(
    params: Params,
    X: ArrayLike,
    y: ArrayLike,
    *,
    precision: ArrayLike | None = None,
    noise: NoiseModel | NoiseKind | None = None,
) -> Float[Array, "*batch n"]:
    """Return log p(yᵢ | xᵢ), one value per row."""
    return _evaluate(compute_log_density, params, X, y, None, precision, None, noise)


def nll(
    params: Params,
    X: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    precision: ArrayLike | None = None,
    noise: NoiseModel | NoiseKind | None = None,
) -> Float[Array, "*batch"]:
    """Return the weighted Gaussian negative log-likelihood, −Σ αᵢ log p(yᵢ | xᵢ).

    The shape of `params.log_var` gives the form of Σ. `noise` matters only if it fixes Σ, gives it
    a floor, or lets it vary by row.
    """
    noise = noise.remove_prior() if isinstance(noise, NoiseModel) else noise
    return map_objective(params, X, y, weights, precision=precision, noise=noise)


def map_objective(
    params: Params,
    X: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    precision: ArrayLike | None = None,
    prior: Prior | None = None,
    noise: NoiseModel | NoiseKind | None = None,
) -> Float[Array, "*batch"]:
    """Return `nll` plus the prior's penalty. Solvers minimise this sum divided by N = Σαᵢ."""
    return _evaluate(compute_guarded_objective, params, X, y, weights, precision, prior, noise)


def _evaluate(
    function: Callable[..., Array],
    params: Params,
    X: Any,
    y: Any,
    weights: Any,
    precision: Any,
    prior: Any,
    noise: Any,
) -> Any:
    """Check the arguments, and call `function` on them in the working dtype."""
    data = {"X": X, "y": y, "weights": weights, "precision": precision}
    given, names, _ = read_arguments(data, {"prior": prior, "noise": noise})
    model = Model.from_options(True, given["prior"], given["noise"])
    model.prior_terms.check_noise(model.noise, m=1)  # for m > 1, `params` gives the form of Σ
    rows = [*(given[name] for name in data), model.noise.get_row_features()]
    if isinstance(params, Params):
        params = convert_fields(align_fields(params, names))
    batch_shape, is_mapped = _find_batch_axes(params, rows, model)
    X, Y, weights, precision, Z = rows
    X, Y, Z = (
        a[..., None] if a is not None and a.ndim == 1 + len(batch_shape) * flag else a
        for a, flag in zip((X, Y, Z), (*is_mapped[:2], is_mapped[4]), strict=True)
    )
    model = replace(model, noise=model.noise.replace_row_features(None))
    arguments = params, RegressionData(X, Y, weights, precision, Z), model
    dtype = get_working_dtype(X, Y)
    compiled = _compile_in_dtype(function, dtype, len(batch_shape), is_mapped)
    needs_x64 = dtype != jax.dtypes.canonicalize_dtype(dtype)
    if returns_numpy(arguments) or (
        needs_x64 and any(type(a) is np.ndarray and a.itemsize > 2 for a in (X, Y))
    ):
        return dispatch(_compile_stage(compiled), *arguments)
    return compiled(*arguments)


def _find_batch_axes(
    params: Params, rows: list[Any], model: Model
) -> tuple[tuple[int, ...], tuple[bool, ...]]:
    """Return the batch shape of `params`, and which of X, y, weights, precision and Z have it.

    A `coef` of shape (a, b) is either b targets or a batch of a fits, so the rows decide.
    """
    coef_shape = np.shape(params.coef) if isinstance(params, Params) else ()
    X, y = rows[:2]
    errors = []
    for target_ndim in (1, 0) if y.ndim > 1 else (0, 1):
        batch_shape = coef_shape[: -1 - target_ndim]
        is_x_vector = coef_shape[len(batch_shape) :][:1] == (1,) and X.shape[-1:] != (1,)
        ndims = 2 - is_x_vector, 1 + target_ndim, 1, 1, 2
        is_mapped = tuple(
            bool(batch_shape) and np.shape(a)[:-ndim] == batch_shape
            for a, ndim in zip(rows, ndims, strict=True)
        )
        members = [
            _get_member(a, len(batch_shape) * flag) for a, flag in zip(rows, is_mapped, strict=True)
        ]
        try:
            _check_member(_get_member_params(params, batch_shape), members, model)
        except InputError as error:
            errors.append(error)
        else:
            return batch_shape, is_mapped
    if len(coef_shape) > 1:
        errors[0].add_note(
            f"params.coef has shape {coef_shape}. If it is a batch, every other argument must be "
            "shared or have all its leading axes."
        )
    raise errors[0]


def _get_member(array: Any, batch_ndim: int) -> Any:
    """Return a placeholder with the shape of one element of a batch."""
    return np.broadcast_to(0.0, array.shape[batch_ndim:]) if batch_ndim else array


def _get_member_params(params: Params, batch_shape: tuple[int, ...]) -> Params:
    """Return placeholders for one element of a batch. A scalar field is shared."""
    if not batch_shape:
        return params
    for name, value in vars(params).items():
        if np.ndim(value) and value.shape[: len(batch_shape)] != batch_shape:
            reason = f"params.{name} has shape {value.shape}, but the batch has {batch_shape}"
            raise InputError(reason, parameter="params")
    return jax.tree.map(lambda leaf: _get_member(leaf, len(batch_shape)), params)


def _check_member(params: Params, rows: list[Any], model: Model) -> None:
    X, y, weights, precision, Z = rows
    check_data_shapes(X, y, weights, precision)
    p, m, k = (math.prod(np.shape(array)[1:]) for array in (X, y, Z))
    replace(model, noise=model.noise.replace_row_features(Z)).check_shapes(len(X), p, m)
    check_params("params", params, p, m, None if Z is None else k)


@functools.cache
def _compile_in_dtype(
    function: Callable[..., Array], dtype: np.dtype, batch_ndim: int, is_mapped: tuple[bool, ...]
) -> Callable[..., Array]:
    def call(*arguments: Any) -> Array:
        available = jax.dtypes.canonicalize_dtype(dtype)
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            arguments = jax.tree.map(lambda leaf: jnp.asarray(leaf, available), arguments)
            if not batch_ndim:
                return function(*arguments)
            return _map_batch(function, batch_ndim, is_mapped, *arguments)

    return jax.jit(call)


def _map_batch(
    function: Callable[..., Array],
    batch_ndim: int,
    is_mapped: tuple[bool, ...],
    params: Params,
    data: RegressionData,
    model: Model,
) -> Array:
    """Return `function` for each element of a batch, in chunks, so that X is not copied for all."""
    batch_shape = params.coef.shape[:batch_ndim]
    size = math.prod(batch_shape)
    params = jax.tree.map(lambda a: a if a.ndim else jnp.broadcast_to(a, batch_shape), params)
    mapped_rows = dict(itertools.compress(vars(data).items(), is_mapped))
    members = jax.tree.map(lambda a: a.reshape(size, *a.shape[batch_ndim:]), (params, mapped_rows))
    is_copied = not is_mapped[0] and any(is_mapped[1:])
    values = jax.lax.map(
        jax.checkpoint(lambda member: function(member[0], replace(data, **member[1]), model)),
        members,
        batch_size=get_chunk_size(data.X.size) if is_copied else size,
    )
    return values.reshape(*batch_shape, *values.shape[1:])


_compile_stage = functools.cache(stage)
