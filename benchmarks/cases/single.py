"""One fit: tall, tiny, wide, ill-conditioned, with many targets, and its gradient."""

import warnings
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

import jaxreg
from benchmarks.peers import solve_blocked_gram
from benchmarks.specs import RuntimeCase, Workload, is_installed


def build_scikit_learn_workload(
    n: int,
    p: int,
    *,
    lam: float = 0.0,
    convert_array: Any = np.asarray,
    use_lstsq_peer: bool = False,
    **problem_options: Any,
) -> Workload:
    from sklearn.linear_model import LinearRegression, Ridge

    X, y, weights, _ = jaxreg.make_problem(n, p, **problem_options)
    if convert_array is np.asfortranarray:
        X = convert_array(X)
    arguments = [convert_array(a) for a in (X, y, weights)]
    prior, alpha = jaxreg.Ridge(lam) if lam else None, lam * weights.sum()
    peers = {"Ridge(cholesky)": lambda: Ridge(alpha, solver="cholesky").fit(X, y, weights).coef_.T}
    if use_lstsq_peer:
        peers = {"LinearRegression": lambda: LinearRegression(tol=0).fit(X, y, weights).coef_.T}
    rtol = 1e-3 if X.dtype == np.float32 else 1e-7
    return Workload(lambda: jaxreg.fit(*arguments, prior=prior, noise="diagonal").coef, peers, rtol)


def build_blocked_gram_workload(n: int, p: int) -> Workload:
    data = jaxreg.make_problem(n, p).data
    peer = {"blocked Gram matrix": lambda: solve_blocked_gram(*data)[0]}
    return Workload(lambda: jaxreg.fit(*data).coef, peer)


def transfer_to_device(array: np.ndarray) -> jax.Array:
    jax.config.update("jax_enable_x64", True)
    return jax.device_put(array)


def build_statsmodels_workload(n: int, p: int) -> Workload:
    from statsmodels.api import WLS

    X, y, weights, _ = jaxreg.make_problem(n, p)

    def run_peer() -> np.ndarray:
        result = WLS(y, np.column_stack([np.ones(n), X]), weights).fit()
        return np.append(result.params[1:], result.llf)

    def run_jaxreg() -> np.ndarray:
        fit = jaxreg.fit(X, y, precision=weights)
        return np.append(fit.coef, fit.log_likelihood)

    return Workload(run_jaxreg, {"WLS": run_peer})


def build_scipy_workload(n: int, p: int, solver: Any) -> Workload:
    from scipy.optimize import minimize

    X, y, weights, _ = jaxreg.make_problem(n, p)
    normalized_weights = weights / weights.sum()

    def compute_objective(theta: np.ndarray) -> tuple[float, np.ndarray]:
        residuals = y - theta[0] - X @ theta[1:-1]
        scaled_residuals = normalized_weights * residuals * np.exp(-theta[-1])
        return (theta[-1] + scaled_residuals @ residuals) / 2, np.r_[
            -scaled_residuals.sum(), -scaled_residuals @ X, (1 - scaled_residuals @ residuals) / 2
        ]

    def run_peer() -> np.ndarray:
        initial_theta = np.r_[y.mean(), np.zeros(p), np.log(y.var())]
        return minimize(compute_objective, initial_theta, jac=True, method="L-BFGS-B", tol=1e-12).x[
            1:-1
        ]

    return Workload(
        lambda: jaxreg.fit(X, y, weights, solver=solver).coef, {"SciPy L-BFGS-B": run_peer}, 1e-5
    )


def build_multi_target_workload(n: int, p: int, targets: int) -> Workload:
    from sklearn.linear_model import Ridge

    X, Y, _, _ = jaxreg.make_problem(n, p, targets=targets)
    peers = {"Ridge(cholesky)": lambda: Ridge(n * 0.1, solver="cholesky").fit(X, Y).coef_.T}
    if is_installed("himalaya"):
        import himalaya.ridge

        peers["himalaya"] = lambda: himalaya.ridge.Ridge(n * 0.1, True).fit(X, Y).coef_
    return Workload(lambda: jaxreg.fit(X, Y, prior=jaxreg.Ridge(0.1), noise="diagonal").coef, peers)


def build_singular_noise_workload(n: int, p: int, targets: int, is_one_hot: bool) -> Workload:
    X, Y, _, _ = jaxreg.make_problem(n, p, targets=targets)
    Y = np.eye(targets)[np.arange(n) % targets] if is_one_hot else Y

    def fit_full_noise() -> np.ndarray:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return jaxreg.fit(X, Y).coef

    peers = {"diagonal noise": lambda: jaxreg.fit(X, Y, noise="diagonal").coef}
    return Workload(fit_full_noise, peers)


def build_streaming_workload(n: int, p: int, chunk_count: int) -> Workload:
    """The peer is a streaming QR: it factors the previous R and the new rows."""
    X, y, weights, _ = jaxreg.make_problem(n, p)

    def run_peer() -> np.ndarray:
        R = np.zeros((0, p + 2))
        for _ in range(chunk_count):
            R = np.linalg.qr(
                np.vstack([R, np.c_[np.ones(n), X, y] * np.sqrt(weights)[:, None]]), "r"
            )
        return np.linalg.solve(R[:-1, :-1], R[:-1, -1])[1:]

    def run_jaxreg() -> np.ndarray:
        return jaxreg.fit_stats(
            sum(jaxreg.sufficient_stats(X, y, weights) for _ in range(chunk_count))
        ).coef

    return Workload(run_jaxreg, {"NumPy QR": run_peer})


def build_fit_gradient_workload(n: int, p: int, argnum: int) -> Workload:
    from benchmarks.peers import solve_normal_equations_in_jax

    inputs = [transfer_to_device(a) for a in jaxreg.make_problem(n, p).data]
    run_jaxreg = jax.jit(jax.grad(lambda *data: jaxreg.fit(*data).coef.sum(), argnum))
    run_peer = jax.jit(
        jax.grad(lambda *data: solve_normal_equations_in_jax(*data)[0].sum(), argnum)
    )
    forward, expected = jax.jit(lambda *data: jaxreg.fit(*data).coef), run_peer(*inputs)
    lower_bounds = {"the fit alone": lambda: (forward(*inputs).block_until_ready(), expected)[1]}
    return Workload(
        lambda: run_jaxreg(*inputs),
        {"grad of normal equations": lambda: run_peer(*inputs)},
        lower_bounds=lower_bounds,
    )


def build_nll_gradient_workload(n: int, p: int) -> Workload:
    X, y, weights, truth = jax.tree.map(transfer_to_device, jaxreg.make_problem(n, p))

    def compute_reference_nll(params: jaxreg.Params, X: Any, y: Any, weights: Any) -> Any:
        mean, noise_std = params.intercept + X @ params.coef, jax.numpy.exp(params.log_var / 2)
        return -weights @ jax.scipy.stats.norm.logpdf(y, mean, noise_std)

    run_jaxreg, run_peer = jax.jit(jax.grad(jaxreg.nll)), jax.jit(jax.grad(compute_reference_nll))
    return Workload(
        lambda: run_jaxreg(truth, X, y, weights).coef,
        {"by hand": lambda: run_peer(truth, X, y, weights).coef},
    )


def _make_fit_case(
    n: int, p: int, suffix: str = "", target: float = 2, **options: Any
) -> RuntimeCase:
    build_workload = partial(build_scikit_learn_workload, n, p, **options)
    return RuntimeCase(
        f"fit {n:,} × {p:,}{suffix and ', '}{suffix}", build_workload, target, ("sklearn",)
    )


_SOLVERS = {
    "Newton": jaxreg.Newton(),
    "GradientDescent": jaxreg.GradientDescent(),
    "L-BFGS": optax.lbfgs(),
}

CASES = [
    _make_fit_case(1_000_000, 10),
    _make_fit_case(500_000, 64),
    _make_fit_case(1_000_000, 10, "against LinearRegression", 5, use_lstsq_peer=True),
    _make_fit_case(500_000, 64, "against LinearRegression", 5, use_lstsq_peer=True),
    *(
        RuntimeCase(
            f"fit {n:,} × {p}, against NumPy", partial(build_blocked_gram_workload, n, p), target
        )
        for n, p, target in [(1_000_000, 10, 2), (25_000, 10, 1), (100_000, 60, 1)]
    ),
    _make_fit_case(10_000_019, 10),
    _make_fit_case(3_001, 7),
    _make_fit_case(23_017, 29),
    _make_fit_case(2_000_003, 1),
    _make_fit_case(100_003, 173),
    _make_fit_case(40_000, 512),
    _make_fit_case(6_007, 2_000),
    _make_fit_case(700_001, 21, "float32", dtype=np.float32),
    _make_fit_case(700_001, 21, "Fortran order", convert_array=np.asfortranarray),
    _make_fit_case(700_001, 21, "JAX arrays", convert_array=transfer_to_device),
    _make_fit_case(300_007, 21, "condition 1e3", condition=1e3),
    _make_fit_case(300_007, 21, "condition 1e7", condition=1e7, use_lstsq_peer=True),
    _make_fit_case(200_003, 40, "float32, condition 30", condition=30, dtype=np.float32),
    _make_fit_case(20_011, 300, "float32, condition 30", condition=30, dtype=np.float32),
    _make_fit_case(200, 100_000, "ridge", lam=0.1),
    _make_fit_case(1_009, 3_001, "ridge", lam=0.1),
    RuntimeCase(
        "fit 200 × 5",
        partial(build_statsmodels_workload, 200, 5),
        required_packages=("statsmodels",),
    ),
    RuntimeCase(
        "fit 37 × 2", partial(build_statsmodels_workload, 37, 2), required_packages=("statsmodels",)
    ),
    *(
        RuntimeCase(
            f"fit {n:,} × {p}, {name}",
            partial(build_scipy_workload, n, p, solver),
            required_packages=("scipy",),
        )
        for name, solver in _SOLVERS.items()
        for n, p in [(211, 5), (100_003, 20)][: 2 if name == "Newton" else 1]
    ),
    RuntimeCase(
        "fit 20,011 × 50, 100 targets",
        partial(build_multi_target_workload, 20_011, 50, 100),
        required_packages=("sklearn",),
    ),
    RuntimeCase(
        "fit 5,003 × 100, 5,000 targets",
        partial(build_multi_target_workload, 5_003, 100, 5_000),
        required_packages=("sklearn",),
    ),
    RuntimeCase(
        "fit 100 × 10, 1,000 targets, full noise",
        partial(build_singular_noise_workload, 100, 10, 1_000, False),
        target=0.5,
    ),
    RuntimeCase(
        "fit 20,000 × 10, 50 one-hot targets",
        partial(build_singular_noise_workload, 20_000, 10, 50, True),
        target=0.5,
    ),
    RuntimeCase(
        "fit_stats 100 chunks of 100,000 × 10", partial(build_streaming_workload, 100_000, 10, 100)
    ),
    RuntimeCase(
        "grad of fit 300,007 × 20 in the weights",
        partial(build_fit_gradient_workload, 300_007, 20, 2),
    ),
    RuntimeCase(
        "grad of fit 300,007 × 20 in X", partial(build_fit_gradient_workload, 300_007, 20, 0)
    ),
    RuntimeCase("grad of nll 300,007 × 20", partial(build_nll_gradient_workload, 300_007, 20)),
]
