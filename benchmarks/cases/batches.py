"""Many fits at once. JAX peers get arrays that are already on the device."""

import warnings
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxreg
from benchmarks import peers
from benchmarks.specs import RuntimeCase, Workload, format_shape, is_installed


def _build_jax_peers(data: Any, in_axes: Any = 0, **extra_peers: Any) -> dict[str, Any]:
    functions = {"vmap normal equations": peers.solve_normal_equations_in_jax, **extra_peers}
    device_data = jax.device_put(data)
    return {
        label: lambda f=jax.jit(jax.vmap(f, in_axes)): jax.block_until_ready(f(*device_data))[0]  # noqa: B008
        for label, f in functions.items()
    }


def _make_batch(
    batch_size: int, n: int, p: int, dtype: Any, condition: float = 1
) -> tuple[Any, float]:
    jax.config.update("jax_enable_x64", dtype == np.float64)
    return jaxreg.make_problem(
        n, p, batch=batch_size, dtype=dtype, condition=condition
    ).data, 1e-3 if dtype == np.float32 else 1e-8


def _get_lineax_peer() -> dict[str, Any]:
    return {"vmap lineax QR": peers.solve_with_lineax_qr} if is_installed("lineax") else {}


def _build_batch_peers(data: Any) -> dict[str, Any]:
    return _build_jax_peers(data, **_get_lineax_peer()) | {
        "NumPy": lambda: peers.solve_normal_equations(np, *data)[0],
        "NumPy in chunks": lambda: peers.solve_in_chunks(*data)[0],
    }


def build_fit_batch_workload(
    batch_size: int, n: int, p: int, dtype: Any, condition: float = 1
) -> Workload:
    data, rtol = _make_batch(batch_size, n, p, dtype, condition)
    peer_calls = _build_batch_peers(data)
    lower_bounds = {}
    if is_installed("numba"):
        kernel = peers.build_numba_kernel()
        lower_bounds["numba"] = lambda: kernel(*data)[0]
    return Workload(lambda: jaxreg.fit_batch(*data).coef, peer_calls, rtol, lower_bounds)


def build_vmap_workload(
    batch_size: int, n: int, p: int, dtype: Any, **extra_peers: Any
) -> Workload:
    data, rtol = _make_batch(batch_size, n, p, dtype)
    device_data = jax.device_put(data)

    @jax.jit
    def run_jaxreg(*data: Any) -> tuple[Any, ...]:
        fits = jax.vmap(jaxreg.fit)(*data)
        return fits.coef, fits.noise_var, fits.status

    return Workload(
        lambda: jax.block_until_ready(run_jaxreg(*device_data))[0],
        _build_jax_peers(data, **extra_peers) if extra_peers else _build_batch_peers(data),
        rtol,
    )


def build_ill_conditioned_workload(batch_size: int, n: int, p: int) -> Workload:
    """The normal equations are no peer here, since they lose twice as many digits."""
    data, _ = _make_batch(batch_size, n, p, np.float64, 1e5)
    qr = _build_jax_peers(data, **_get_lineax_peer())["vmap lineax QR"]
    return Workload(lambda: jaxreg.fit_batch(*data).coef, {"vmap lineax QR": qr}, 1e-6)


def build_gradient_workload(batch_size: int, n: int, p: int, dtype: Any) -> Workload:
    data, rtol = _make_batch(batch_size, n, p, dtype)
    device_data = jax.device_put(data)

    def make_gradient(compute_coef: Any) -> Any:
        def compute_loss(*data: Any) -> Any:
            return (jax.vmap(compute_coef)(*data) ** 2).sum()

        gradient = jax.jit(jax.grad(compute_loss, (0, 1, 2)))
        return lambda: jax.block_until_ready(gradient(*device_data))[2]

    peer = make_gradient(lambda *data: peers.solve_normal_equations_in_jax(*data)[0])
    run_jaxreg = make_gradient(lambda *data: jaxreg.fit(*data).coef)
    return Workload(run_jaxreg, {"grad of normal equations": peer}, rtol)


def build_gpu_workload(batch_size: int, n: int, p: int) -> Workload:
    workload = build_vmap_workload(
        batch_size,
        n,
        p,
        np.float32,
        **{"vmap lstsq": peers.solve_with_jax_lstsq} | _get_lineax_peer(),
    )
    if not is_installed("torch"):
        return workload
    import torch

    X, y, weights = (
        torch.from_numpy(a).cuda() for a in _make_batch(batch_size, n, p, np.float32)[0]
    )

    def run_torch() -> Any:
        sqrt_weights = weights.sqrt()[..., None]
        design = torch.cat([torch.ones_like(sqrt_weights), X], dim=-1) * sqrt_weights
        coef = torch.linalg.lstsq(design, y[..., None] * sqrt_weights).solution[:, 1:, 0]
        return jax.dlpack.from_dlpack(coef.contiguous())

    return Workload(workload.run_jaxreg, workload.peers | {"torch lstsq": run_torch}, workload.rtol)


def build_bandwidth_workload(n: int, p: int) -> Workload:
    """The peer reads the data once, so the ratio is the fraction of memory bandwidth used."""
    data = jax.device_put(jaxreg.make_problem(n, p, dtype=np.float32).data)
    fit_coef, read_data = (
        jax.jit(lambda *data: jaxreg.fit(*data).coef),
        jax.jit(lambda *data: [a.sum() for a in data]),
    )
    expected = fit_coef(*data)
    return Workload(
        lambda: fit_coef(*data),
        {"one read": lambda: (jax.block_until_ready(read_data(*data)), expected)[1]},
    )


def build_degenerate_batch_workload(batch_size: int, n: int, p: int, dtype: Any) -> Workload:
    """1% of the designs are degenerate: half of them singular, half ill-conditioned."""
    (X, y, weights), rtol = _make_batch(batch_size, n, p, dtype)
    degenerate_X = X.copy()
    degenerate_X[::100, :, 1] = degenerate_X[::100, :, 0]
    degenerate_X[::200, :, 1] += np.finfo(dtype).eps ** 0.5 * X[::200, :, 1]
    peer_calls = {"the clean batch": lambda: jaxreg.fit_batch(X, y, weights).coef[1::100]}

    def fit_degenerate_batch() -> Any:
        with warnings.catch_warnings(action="ignore", category=jaxreg.RankWarning):
            return jaxreg.fit_batch(degenerate_X, y, weights).coef[1::100]

    return Workload(fit_degenerate_batch, peer_calls, rtol)


def build_newton_workload(batch_size: int, n: int, p: int) -> Workload:
    data, _ = _make_batch(batch_size, n, p, np.float64)
    bfgs = {
        "vmap optimistix BFGS": _build_jax_peers(data, bfgs=peers.solve_with_optimistix_bfgs)[
            "bfgs"
        ]
    }
    return Workload(lambda: jaxreg.fit_batch(*data, solver=jaxreg.Newton()).coef, bfgs, 1e-4)


def build_shared_design_workload(
    batch_size: int, n: int, p: int, dtype: Any, shares_targets: bool = True
) -> Workload:
    (X, y, _), rtol = _make_batch(1, n, p, dtype)
    random = np.random.default_rng(0)
    weights = random.exponential(size=(batch_size, n)).astype(dtype)
    y = y[0] if shares_targets else y + random.normal(size=weights.shape).astype(dtype)
    data, in_axes = (X[0], y, weights), (None, None if shares_targets else 0, 0)
    peer_calls = {"one product": lambda: peers.solve_shared_design(*data)[0]}
    return Workload(lambda: jaxreg.fit_batch(*data, in_axes=in_axes).coef, peer_calls, rtol)


def build_groups_workload(n: int, p: int, group_count: int, dtype: Any = np.float64) -> Workload:
    data = jaxreg.make_problem(n, p, dtype=dtype).data
    group_indices = np.random.default_rng(0).integers(group_count, size=n)
    peer = {"bincount": lambda: peers.solve_groups_with_bincount(*data, group_indices)[0]}
    return Workload(
        lambda: jaxreg.fit_groups(*data, groups=group_indices).coef,
        peer,
        1e-3 if dtype == np.float32 else 1e-8,
    )


def _make_case(
    label: str, build_workload: Any, target: float, *shape: int, dtype: Any = None
) -> RuntimeCase:
    name = f"{label} {format_shape(shape)}"
    name += ", float32" if dtype == np.float32 else ""
    return RuntimeCase(name, partial(build_workload, *shape, *([dtype] if dtype else [])), target)


_TARGETS = {
    (500_000, 12, 1): 4,
    (100_000, 32, 4): 4,
    (20_000, 100, 8): 3,
    (5_000, 200, 16): 2,
    (2_000, 500, 32): 2,
}
_DTYPES = [np.float64, np.float32]
_INTERFACES = {"fit_batch": build_fit_batch_workload, "jit(vmap(fit))": build_vmap_workload}

CASES = [
    *(
        _make_case(*interface, target, *shape, dtype=dtype)
        for interface in _INTERFACES.items()
        for shape, target in _TARGETS.items()
        for dtype in _DTYPES
    ),
    *(
        _make_case("1% bad of", build_degenerate_batch_workload, 0.67, *shape, dtype=dtype)
        for shape in [(100_000, 32, 4), (20_000, 100, 8), (2_000, 500, 32)]
        for dtype in _DTYPES
    ),
    *(
        _make_case("grad of a batch", build_gradient_workload, 3, 20_000, 100, 8, dtype=dtype)
        for dtype in _DTYPES
    ),
    *(
        _make_case("fit_batch", build_fit_batch_workload, 2, *shape, dtype=np.float64)
        for shape in [(301, 47, 3), (7_001, 173, 17), (1_000_003, 11, 1)]
    ),
    *(
        _make_case("weightings", build_shared_design_workload, 0.8, 2_000, 5_000, 10, dtype=dtype)
        for dtype in _DTYPES
    ),
    RuntimeCase(
        "weighted targets 3,000 × 2,000 × 10",
        partial(build_shared_design_workload, 3_000, 2_000, 10, np.float64, False),
        0.8,
    ),
    RuntimeCase(
        "fit_batch 10,007 × 100 × 8, condition 1e3",
        partial(build_fit_batch_workload, 10_007, 100, 8, np.float64, 1e3),
    ),
    RuntimeCase(
        "fit_batch 10,007 × 100 × 8, condition 1e5",
        partial(build_ill_conditioned_workload, 10_007, 100, 8),
        0.5,
        ("lineax",),
    ),
    RuntimeCase(
        "fit_batch 10,007 × 100 × 8, float32, condition 10",
        partial(build_fit_batch_workload, 10_007, 100, 8, np.float32, 10),
    ),
    RuntimeCase(
        "fit_batch Newton 5,000 × 100 × 8",
        partial(build_newton_workload, 5_000, 100, 8),
        15,
        ("optimistix",),
    ),
    RuntimeCase(
        "fit_groups 2,000,000 × 5 in 50,000",
        partial(build_groups_workload, 2_000_000, 5, 50_000),
        4,
    ),
    RuntimeCase(
        "fit_groups 2,000,000 × 5 in 50,000, float32",
        partial(build_groups_workload, 2_000_000, 5, 50_000, np.float32),
        4,
    ),
    RuntimeCase("fit_groups 300,007 × 13 in 211", partial(build_groups_workload, 300_007, 13, 211)),
]
if is_installed("jax_plugins"):
    CASES += [
        _make_case("GPU batch", build_gpu_workload, 3, 1_000_000, 32, 4),
        _make_case("GPU batch", build_gpu_workload, 3, 100_000, 100, 8),
        _make_case("GPU bandwidth", build_bandwidth_workload, 0.5, 50_000_000, 16),
    ]
