"""The rows of a regression, in the one form that all code behind the entry points expects."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.errors import InputError
from jaxreg.linalg.double_double import DoubleDouble
from jaxreg.linalg.scaling import scale_subnormal
from jaxreg.runtime.dtypes import FLOAT64_EPS
from jaxreg.runtime.pytree import pytree, replace, static

_LARGE_INTEGER = 2**31


@pytree
class RegressionData:
    """Features, targets as columns, and per-row values. Weights of None are all ones.

    Arrays keep the dtype that they arrived in. A row is *active* if neither its weight nor its
    precision is 0. The other rows may contain anything.
    """

    X: Float[Array, "n p"]
    Y: Float[Array, "n m"]
    weights: Float[Array, " n"] | None = None
    precision: Float[Array, " n"] | None = None
    noise_features: Float[Array, "n k"] | None = None
    labels: Int[Array, "n *columns"] | None = None
    """The indices of each row's clusters, panel or fold."""
    epsilons: tuple[float, float] = static(default=(FLOAT64_EPS, FLOAT64_EPS))
    """The relative rounding error in X and in Y as they arrived. It is 0 for large integers."""
    axis_names: Any = static(default=None)
    """The mesh axes over which the rows are sharded."""

    def cast_weights(self, exponent: Array | None = None) -> RegressionData:
        """Return the data with float64 weights and precisions, the weights times 2**`exponent`."""

        def cast(values: Any, exponent: Array | None) -> Any:
            if values.dtype == jnp.float32 or (
                values.dtype == jnp.float64 and exponent is not None
            ):
                return scale_subnormal(values, 0 if exponent is None else exponent)
            if exponent is None:
                return values.astype(float)
            return cast(values.astype(float), exponent)

        weights = jnp.ones(len(self.Y)) if self.weights is None else self.weights
        precision = None if self.precision is None else cast(self.precision, None)
        return replace(self, weights=cast(weights, exponent), precision=precision)

    @property
    def counts(self) -> Float[Array, " n"]:
        """α for each row."""
        return jnp.ones(len(self.Y), self.Y.dtype) if self.weights is None else self.weights

    @property
    def is_active(self) -> Bool[Array, " n"]:
        has_weight = self.counts != 0
        return has_weight if self.precision is None else has_weight & (self.precision != 0)

    @property
    def effective_weights(self) -> Float[Array, " n"]:
        """αq for each row, or NaN where either is negative."""
        counts, precision = self.counts, self.precision
        if precision is None:
            return jnp.where(counts < 0, jnp.nan, counts)
        product = jnp.where((counts < 0) | (precision < 0), jnp.nan, counts * precision)
        return jnp.where(self.is_active | jnp.isfinite(product), product, 0)

    def compute_count_terms(self) -> tuple[Array, Array]:
        """Return each row's α and α·log q, which are 0 where q is 0."""
        if self.precision is None:
            return self.counts, jnp.zeros_like(self.counts)
        is_counted = self.is_active | (self.precision > 0)
        counts = jnp.where(is_counted, self.counts, 0)
        return counts, counts * jnp.log(jnp.where(is_counted, self.precision, 1))

    def remove_hidden_values(self, is_kept: Any = True) -> RegressionData:
        """Return the data without the NaN and infinities that a zero weight hides.

        Finite rows keep their values, which the derivative with respect to that weight needs.
        Where `is_kept` is false, every row becomes zeros.
        """
        arrays = {name: getattr(self, name) for name in ("X", "Y", "precision", "noise_features")}
        arrays = {name: a for name, a in arrays.items() if a is not None} | {"weights": self.counts}
        is_finite = [jnp.isfinite(a).all(range(1, a.ndim)) for a in arrays.values()]
        is_kept &= self.is_active | jnp.stack(is_finite).all(0)
        return replace(self, **{name: jnp.where(is_kept, a.T, 0).T for name, a in arrays.items()})


def subtract_shift(values: Array, shift: Array | DoubleDouble) -> Array:
    """Return `values - shift` in float64. 64-bit integers are subtracted before any rounding."""
    if isinstance(shift, DoubleDouble):
        return subtract_shift(values, shift.high) - shift.low
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8:
        return ((values >> 32 << 32).astype(float) - shift) + (values & 0xFFFFFFFF).astype(float)
    return values.astype(float) - shift


def get_epsilon(array: Any) -> float:
    """Return the relative rounding error in `array`. Small integers count as float64."""
    if array.dtype.kind not in "iub":
        return FLOAT64_EPS if array.dtype.itemsize >= 8 else float(jnp.finfo(array.dtype).eps)
    if array.dtype.itemsize < 8 or array.size == 0:
        return FLOAT64_EPS
    if not isinstance(array, np.ndarray):
        return 0.0
    is_small = max(-int(array.min()), array.max()) < _LARGE_INTEGER
    return FLOAT64_EPS if is_small else 0.0


def check_data_shapes(X: Any, y: Any, weights: Any, precision: Any) -> None:
    """Raise unless the arrays are the rows of one regression."""
    if X.ndim not in (1, 2):
        reason = f"X must have shape (n,) or (n, p), not {X.shape}; for a batch, use fit_batch"
        raise InputError(reason, parameter="X")
    n = X.shape[0]
    if y.ndim not in (1, 2) or y.shape[0] != n or 0 in y.shape[1:]:
        reason = (
            f"y must have shape ({n},) or ({n}, m) to match X of shape {X.shape}, not {y.shape}"
        )
        raise InputError(reason, parameter="y")
    for name, value in (("weights", weights), ("precision", precision)):
        if value is not None and value.shape != (n,):
            reason = (
                f"{name} must have shape ({n},) to match X of shape {X.shape}, not {value.shape}"
            )
            in_axes = "(None, 1, 1)" if name == "weights" else '{"y": 1, "precision": 1}'
            argument = name if name == "weights" else f"{name}={name}"
            remedy = f"to give each target its own {name}, call "
            remedy += f"fit_batch(X, Y, {argument}, in_axes={in_axes})"
            is_per_target = y.ndim == 2 and value.shape == y.shape
            raise InputError(reason, parameter=name, remedies=[remedy] if is_per_target else [])
