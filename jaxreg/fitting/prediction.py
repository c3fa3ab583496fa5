"""Predictions about a fit's shift, where a large offset in X cancels no digits."""

from typing import Any

from jaxreg.linalg.double_double import DoubleDouble
from jaxreg.model.data import subtract_shift
from jaxreg.runtime.dtypes import get_working_dtype
from jaxreg.runtime.pytree import index_tree


def compute_predictions(X: Any, shift: DoubleDouble, coef: Any, centered_intercept: Any) -> Any:
    """Return the predictions about `shift`. Only operators are used, so NumPy compiles nothing."""
    dtype, is_vector = get_working_dtype(X, coef), coef.ndim == shift.high.ndim
    coef, level = (a[..., None] if is_vector else a for a in (coef, centered_intercept))
    rows = X[None] if X.ndim == 1 else X
    high = shift.high[..., None, :]
    low = shift.low[..., None, :]
    if rows.dtype.kind in "iu":
        rows = subtract_shift(rows, high)
    elif rows.ndim >= high.ndim:
        rows = rows.astype(dtype) - high if rows.dtype != dtype else rows - high
    else:  # shifting would copy shared rows for each fit
        rows, low = rows.astype(float), high.astype(float) + low
    level = level[..., None, :] - low.astype(rows.dtype) @ coef
    predictions = (rows @ coef + level).astype(dtype)
    predictions = predictions[..., 0, :] if X.ndim == 1 else predictions
    return predictions[..., 0][()] if is_vector else predictions


def compute_group_predictions(X: Any, indices: Any, *terms: Any) -> Any:
    """Return each row's prediction from the fit at its index in the batch `terms`."""
    return compute_predictions(X[:, None], *index_tree(terms, indices))[:, 0]
