"""Seeded test problems with a planted solution."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.errors import InputError
from jaxreg.model.params import Params


class PlantedProblem(NamedTuple):
    """Data, and the parameters that it was drawn from."""

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    truth: Params

    @property
    def data(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(X, y, weights), as in `fit(*problem.data)`."""
        return self.X, self.y, self.weights


PlantedProblem.__module__ = "jaxreg"  # the name under which it is pickled


def make_problem(
    n: int,
    p: int,
    *,
    targets: int | None = None,
    batch: int | None = None,
    condition: float = 1.0,
    noise: float = 1.0,
    weight_spread: float = 10.0,
    seed: int = 0,
    dtype: Any = np.float64,
) -> PlantedProblem:
    """Draw a regression with Gaussian features and standard normal coefficients.

    Args:
        n, p: the numbers of rows and features.
        targets: the columns of y, or None for a vector.
        batch: the length of a leading axis of independent problems, or None for one problem.
        condition: the condition number of X as n grows. Its singular values are evenly spaced in
            the logarithm, on random axes, so standardizing the columns does not undo it.
        noise: the noise's standard deviation, which does not depend on the weights.
        weight_spread: the weights are log-uniform between 1 and this.

    >>> import jaxreg
    >>> problem = jaxreg.make_problem(50, 3, noise=0)
    >>> np.allclose(jaxreg.fit(*problem.data).coef, problem.truth.coef)
    True
    """
    if condition < 1 or weight_spread < 1 or noise < 0:
        raise InputError("condition and weight_spread must be at least 1, and noise at least 0")
    rng = np.random.default_rng(seed)
    batch_shape, m = () if batch is None else (batch,), targets or 1
    X = rng.standard_normal((*batch_shape, n, p))
    if condition > 1:
        axes, _ = np.linalg.qr(rng.standard_normal((*batch_shape, p, min(n, p))))
        X = (X[..., : min(n, p)] * np.geomspace(1, 1 / condition, min(n, p))) @ axes.mT
    X = X.astype(dtype, copy=False)
    coef, intercept = (rng.standard_normal((*batch_shape, k, m)).astype(dtype) for k in (p, 1))
    y = X @ coef + intercept + noise * rng.standard_normal((*batch_shape, n, m))
    weights = weight_spread ** rng.random((*batch_shape, n))
    intercept = intercept[..., 0, :]
    if targets is None:
        y, coef, intercept = y[..., 0], coef[..., 0], intercept[..., 0]
    log_var = np.full_like(intercept, 2 * np.log(noise) if noise else -np.inf)
    truth = Params(coef, intercept, log_var)  # type: ignore[arg-type]
    return PlantedProblem(X, y.astype(dtype), weights.astype(dtype), truth)
