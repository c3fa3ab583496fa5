"""What priors and noise models have in common: hyperparameters that can be invalid."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxreg.linalg.cholesky import compute_max_inflation, invert_cholesky
from jaxreg.linalg.definite import scale_to_unit_diagonal
from jaxreg.runtime.dtypes import FLOAT32_EPS, FLOAT64_EPS
from jaxreg.runtime.pytree import Extensible

# A matrix may have been computed in float32, and by an inversion, before it is checked in float64.
_SYMMETRY_TOLERANCE, _EIGENVALUE_TOLERANCE = FLOAT32_EPS**0.5, 4 * FLOAT32_EPS


class Constraint(NamedTuple):
    """A condition on a hyperparameter, which sets `INVALID_DATA` if it is violated."""

    parameter: str
    requirement: str
    is_satisfied: Array

    @classmethod
    def require_positive(cls, parameter: str, value: Any) -> Constraint:
        return cls(parameter, "finite and above 0", jnp.all((value > 0) & jnp.isfinite(value)))

    @classmethod
    def require_covariance(cls, parameter: str, value: Any) -> Constraint:
        """Require positive variances, or a matrix that is not singular to within rounding."""
        if jnp.ndim(value) < 2:
            return cls.require_positive(parameter, value)
        scaled, _ = scale_to_unit_diagonal(jnp.asarray(value, float))
        inflation = compute_max_inflation(jnp.diag(scaled), invert_cholesky(scaled))
        is_valid = _is_symmetric(scaled) & (inflation * len(scaled) * FLOAT64_EPS < 1)
        return cls(parameter, "finite, symmetric and positive definite", is_valid)

    @classmethod
    def require_semidefinite(cls, parameter: str, matrices: Array) -> Constraint:
        """`matrices` is one matrix, or a stack of them."""

        def is_semidefinite(matrix: Array) -> Array:
            scaled, _ = scale_to_unit_diagonal(matrix)
            jitter = _EIGENVALUE_TOLERANCE * len(matrix) ** 0.5 * jnp.eye(len(matrix))
            has_factor = jnp.isfinite(invert_cholesky(scaled + jitter)).all()
            is_in_range = (jnp.diag(matrix) > 0) | (matrix == 0)
            return has_factor & is_in_range.all() & _is_symmetric(scaled)

        stack = matrices[None] if matrices.ndim == 2 else matrices
        is_valid = jax.lax.map(is_semidefinite, stack.astype(float)).all()
        return cls(parameter, "finite, symmetric and positive semidefinite", is_valid)


def _is_symmetric(scaled: Array) -> Array:
    return (jnp.abs(scaled - scaled.T) <= _SYMMETRY_TOLERANCE).all()


class ModelComponent(Extensible):
    field_axes: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """What each axis of a field indexes: "rows", or a field of `Names`.

    A field with fewer axes has the first ones, or after a leading "...", the last ones.
    """

    def check_shapes(self, n: int, p: int, m: int) -> None:
        """Raise unless the hyperparameters suit n rows, p features and m targets."""

    def list_constraints(self) -> list[Constraint]:
        return []
