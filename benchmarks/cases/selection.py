"""Ridge heads inside a gradient, and one penalty per group of features."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg
from benchmarks.specs import RuntimeCase, Workload

_GRADIENT_RTOL = 1e-4
_QUERY_COUNT = 15
_HELD_OUT_COUNT = 2000
_RANDOM_SEARCH_ITERATIONS = 10  # himalaya's default of 100 takes ten times as long


def _solve_dual_ridge(X, Y, lam):
    x_mean, y_mean = X.mean(0), Y.mean(0)
    centered = X - x_mean
    # The constant removes the null vector of the centred kernel, which float32 cannot resolve.
    kernel = centered @ centered.T + len(X) * lam * jnp.eye(len(X), dtype=X.dtype) + 1
    coef = centered.T @ jax.scipy.linalg.solve(kernel, Y - y_mean, assume_a="pos")
    return coef, y_mean - x_mean @ coef


def _fit_ridge(X, Y, lam):
    fit = jaxreg.fit(X, Y, prior=jaxreg.Ridge(lam), noise="diagonal")
    return fit.coef, fit.intercept


def _build_head_gradient(fit_head):
    def compute_loss(X, lam, Y, query_X):
        coef, intercept = jax.vmap(fit_head, (0, 0, None))(X, Y, lam)
        return -jax.nn.log_softmax(query_X @ coef + intercept[:, None])[..., 0].mean()

    return jax.jit(jax.grad(compute_loss))


def build_heads_workload(head_count: int, n: int, p: int, class_count: int = 5) -> Workload:
    """The gradient of a few-shot loss in the support features, at λ = 1e-6 in float32."""
    rng = np.random.default_rng(0)
    X, query_X = (rng.normal(size=(head_count, k, p)).astype("f4") for k in (n, _QUERY_COUNT))
    Y = np.tile(np.eye(class_count, dtype="f4")[np.arange(n) % class_count], (head_count, 1, 1))
    arguments = X, np.float32(1e-6), Y, query_X
    gradient, peer_gradient = map(_build_head_gradient, (_fit_ridge, _solve_dual_ridge))
    with jax.enable_x64(True):
        expected = np.asarray(peer_gradient(*(a.astype(float) for a in arguments)))
    arguments = jax.device_put(arguments)
    error = np.abs(np.asarray(gradient(*arguments)) - expected).max() / np.abs(expected).max()
    if not error < _GRADIENT_RTOL:
        raise AssertionError(f"the gradient differs from that in float64 by {error:.1e}")
    jax.clear_caches()  # so that the first timed call compiles
    peers = {"dual form by hand": lambda: peer_gradient(*arguments)}
    return Workload(lambda: gradient(*arguments), peers, _GRADIENT_RTOL)


def _compute_log_evidence(X, y, precisions, noise_var):
    """Return log p(y), with a flat intercept, for coefficients of the given prior precisions."""
    X, y, n = X - X.mean(0), y - y.mean(), len(y)
    posterior_precision = X.T @ X / noise_var + np.diag(precisions)
    coef = np.linalg.solve(posterior_precision, X.T @ y / noise_var)
    squares = np.sum((y - X @ coef) ** 2) / noise_var + precisions @ coef**2
    log_det = np.linalg.slogdet(posterior_precision)[1] - np.log(precisions).sum()
    return -((n - 1) * np.log(2 * np.pi * noise_var) + np.log(n) + log_det + squares) / 2


def build_relevance_workload(n: int, p: int) -> Workload:
    """The coefficients under automatic relevance determination. A fifth of them are not 0."""
    from sklearn.linear_model import ARDRegression

    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    y = X[:, ::5] @ rng.normal(size=len(X.T[::5])) + rng.normal(size=n)
    select = functools.partial(
        jaxreg.select_ridge, X, y, criterion="evidence", feature_groups=np.arange(p)
    )
    best, peer = select(), ARDRegression().fit(X, y)
    noise_var = best.fit.noise_var
    evidence = _compute_log_evidence(X, y, n * best.penalty / noise_var, noise_var)
    peer_evidence = _compute_log_evidence(X, y, peer.lambda_, 1 / peer.alpha_)
    if not evidence >= peer_evidence:
        raise AssertionError(f"the log evidence {evidence} is below the peer's {peer_evidence}")
    jax.clear_caches()
    peers = {"ARDRegression": lambda: peer.fit(X, y).coef_}
    return Workload(lambda: select().fit.coef, peers, 2e-2)


def build_groups_workload(n: int, p: int, m: int, criterion: str) -> Workload:
    """The held-out error of a ridge with four groups, from strong to irrelevant."""
    from himalaya.ridge import GroupRidgeCV

    rng, labels = np.random.default_rng(0), np.arange(p) * 4 // p
    all_X = rng.normal(size=(n + _HELD_OUT_COUNT, p))
    coef = rng.normal(size=(p, m)) * np.array([0.1, 0.03, 0.01, 0])[labels, None]
    all_Y = all_X @ coef + rng.normal(size=(len(all_X), m))
    X, Y = all_X[:n], all_Y[:n]
    settings = {"n_iter": _RANDOM_SEARCH_ITERATIONS, "alphas": np.logspace(0, 5, 6)}
    settings |= {"local_alpha": False, "progress_bar": False}
    peer = GroupRidgeCV(labels, solver_params=settings, fit_intercept=True, random_state=0)

    def compute_error(model):
        return np.mean((model.predict(all_X[n:]) - all_Y[n:]) ** 2)

    def run_jaxreg():
        best = jaxreg.select_ridge(X, Y, criterion=criterion, feature_groups=labels)
        return compute_error(best.fit)

    error = run_jaxreg()
    jax.clear_caches()

    def run_peer():
        if not (peer_error := compute_error(peer.fit(X, Y))) >= error:
            raise AssertionError(f"the held-out error {error} is above the peer's {peer_error}")
        return peer_error

    return Workload(run_jaxreg, {"himalaya, 10 samples": run_peer}, 5e-2)


CASES = [
    RuntimeCase(
        "grad of ridge heads 256 × 25 × 512, float32",
        functools.partial(build_heads_workload, 256, 25, 512),
        1,
    ),
    RuntimeCase(
        "relevance, 20,000 × 50",
        functools.partial(build_relevance_workload, 20_000, 50),
        5,
        ("sklearn",),
    ),
    RuntimeCase(
        "4 feature groups, 5,000 × 400, 50 targets",
        functools.partial(build_groups_workload, 5000, 400, 50, "kfold"),
        10,
        ("himalaya",),
    ),
]
