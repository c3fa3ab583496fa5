"""`fit`, `fit_batch` and `fit_groups`."""

from typing import Any, Unpack

from jaxreg.fitting.config import Options
from jaxreg.fitting.fit_result import Fit
from jaxreg.fitting.programs import fit_request
from jaxreg.fitting.status_checks import check_batch_status, check_fit_status
from jaxreg.fitting.validation import InAxes, build_request
from jaxreg.model.noise import NoiseKind, NoiseModel
from jaxreg.model.params import Params
from jaxreg.model.priors import Prior
from jaxreg.runtime.control_flow import is_tracing


def fit(
    X: Any,
    y: Any,
    weights: Any = None,
    *,
    precision: Any = None,
    intercept: bool = True,
    prior: Prior | None = None,
    noise: NoiseModel | NoiseKind | None = None,
    solver: Any = None,
    init: Params | None = None,
) -> Fit:
    """Fit y ≈ b + XW with Gaussian noise, jointly over the coefficients and the noise.

    NumPy input gives NumPy output, in the precision of X and y. The function can also be jitted,
    vmapped and differentiated. A fit that fails is then NaN and flagged in `status`.

    Args:
        X: features, of shape (n, p) or (n,).
        y: targets, of shape (n,) or (n, m).
        weights: how many times each row counts.
        precision: divides each row's noise variance, like the weights of R's `lm`.
        intercept: whether to fit b.
        prior: `Ridge`, `GaussianPrior` or another `Prior`.
        noise: "full", "diagonal", "isotropic", or a `Noise`, `KnownNoise` or `LogLinearNoise`.
        solver: `ClosedForm()`, a `Solver` or an optax optimizer. The default is the closed form,
            or `Newton()` where there is none.
        init: where an iterative solver starts.

    Raises:
        InputError: a `ValueError` that names the argument and the first invalid row.
        ConvergenceError: if the solver does not reach the optimum.

    >>> import jaxreg
    >>> line = jaxreg.fit([0, 1, 2, 3, 4], [1, 3, 2, 5, 4])
    >>> print(line.intercept, line.coef, line.noise_var.round(2))
    1.4 [0.8] 0.72
    """
    options = {
        "intercept": intercept,
        "prior": prior,
        "noise": noise,
        "solver": solver,
        "init": init,
    }
    request = build_request(X, y, weights, precision, options)
    result = fit_request(request)
    return result if is_tracing() else check_fit_status(result, request.config.solver, request.data)


def fit_batch(
    X: Any,
    y: Any,
    weights: Any = None,
    *,
    precision: Any = None,
    in_axes: InAxes = 0,
    **options: Unpack[Options],
) -> Fit:
    """Fit a batch of regressions, each with its own status. The other keywords are `fit`'s.

    Unlike `jax.vmap(fit)`, this keeps float64 NumPy input in float64, uses every core, and sends
    the batch to the device in chunks. A shared argument is never copied for each fit.

    Args:
        in_axes: the batch axis of X, y and the weights: one int, or a tuple with None for those
            that are shared. A dict names the arguments that have one, as in `{"prior": 0}`.

    >>> import jaxreg
    >>> fits = jaxreg.fit_batch([0, 1, 2], [[0, 1, 2], [4, 2, 0]], in_axes={"y": 0})
    >>> fits.coef.ravel().tolist()
    [1.0, -2.0]
    """
    axes = {} if in_axes is None else in_axes
    request = build_request(X, y, weights, precision, options, in_axes=axes)
    return check_batch_status(fit_request(request))


def fit_groups(
    X: Any,
    y: Any,
    weights: Any = None,
    *,
    groups: Any,
    precision: Any = None,
    **options: Unpack[Options],
) -> Fit:
    """Fit one regression per label, in sorted order. The other keywords are `fit`'s.

    Groups may differ in size by any amount. Each has its own status, and `.groups` has the labels.
    `groups` is one label per row, or several columns of labels as a frame or a tuple of arrays.

    >>> import jaxreg
    >>> fits = jaxreg.fit_groups([0, 0, 1, 1], [5, 0, 3, 1], groups=["b", "a", "b", "a"])
    >>> dict(zip(fits.groups.tolist(), fits.coef.ravel().tolist()))
    {'a': 1.0, 'b': -2.0}
    """
    labels = () if groups is None else groups
    request = build_request(X, y, weights, precision, options, groups=labels)
    return check_batch_status(fit_request(request))
