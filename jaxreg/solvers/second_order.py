"""What Newton's method and the natural gradient share: a descent direction from a curvature."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.errors import InputError, Remedy
from jaxreg.linalg.cholesky import Square, invert_cholesky
from jaxreg.linalg.decompositions import compute_eigh
from jaxreg.linalg.matmul import matmul
from jaxreg.model.params import Params
from jaxreg.solvers.base import Solver
from jaxreg.solvers.convergence import regularize_hessian

MAX_PARAMETER_COUNT = 4096
"""The curvature of more takes gigabytes to differentiate and factor."""


def check_parameter_count(solver: Solver, parameter_count: int) -> None:
    if parameter_count > MAX_PARAMETER_COUNT:
        raise InputError(
            f"{type(solver).__name__} is limited to {MAX_PARAMETER_COUNT:,} parameters, "
            f"and this model has {parameter_count:,}",
            parameter="solver",
            remedies=[Remedy.USE_CLOSED_FORM, Remedy.USE_LBFGS],
        )


def solve_direction(
    curvature: Square, gradient: Float[Array, " k"], params: Params
) -> Float[Array, " k"]:
    """Return −curvature⁻¹·gradient, in the order of `ravel_pytree(params)`.

    The block of the coefficients and the intercept is convex for any noise. If the whole matrix is
    not, the coupling of that block with the noise is dropped, and the noise's curvatures are
    replaced by their absolute values, so that the result is still a descent direction.
    """
    dtype, mean_count = gradient.dtype, params.coef.size + params.intercept.size
    hessian = regularize_hessian(curvature.astype(float), float(jnp.finfo(dtype).eps))
    gradient = gradient[:, None].astype(float)
    inverse = invert_cholesky(hessian[:mean_count, :mean_count])
    coupling = matmul(inverse.T, hessian[:mean_count, mean_count:])
    mean_gradient = matmul(inverse.T, gradient[:mean_count])
    noise_block = hessian[mean_count:, mean_count:]
    complement = noise_block - matmul(coupling.T, coupling)
    is_convex = jnp.isfinite(invert_cholesky(complement)).all()
    coupling = jnp.where(is_convex, coupling, 0)
    noise_gradient = gradient[mean_count:] - matmul(coupling.T, mean_gradient)
    noise_step = _solve_absolute(jnp.where(is_convex, complement, noise_block), noise_gradient)
    mean_step = matmul(inverse, mean_gradient - matmul(coupling, noise_step))
    return -jnp.vstack([mean_step, noise_step])[:, 0].astype(dtype)


def _solve_absolute(A: Square, b: Float[Array, "k 1"]) -> Float[Array, "k 1"]:
    """Return |A|⁻¹b, where |A| has the absolute eigenvalues of A scaled to a unit diagonal."""
    if len(A) == 1:
        return b / jnp.abs(A)
    unit = jnp.sqrt(jnp.abs(jnp.diag(A)))[:, None]
    eigenvalues, axes = compute_eigh(A / unit / unit.T)
    eigenvalues = jnp.maximum(jnp.abs(eigenvalues), len(A) * jnp.finfo(A.dtype).eps)
    return matmul(axes / eigenvalues, matmul(axes.T, b / unit)) / unit
