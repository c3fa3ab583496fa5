"""One fit per row. Each implementation fits every window, and the full ones are compared."""

from functools import partial

import numpy as np

import jaxreg
from benchmarks.specs import RuntimeCase, Workload

_RTOL = 1e-6  # the peers subtract the rows that leave a window


def _fit_with_polars(X, y, weights, window, groups):
    import polars as pl
    import polars_ols  # noqa: F401

    features = {f"x{i}": column for i, column in enumerate(X.T)}
    frame = pl.DataFrame(features | {"y": y, "weights": weights, "group": groups})
    fits = pl.col("y").least_squares.rolling_ols(
        *features,
        window_size=window,
        sample_weights="weights",
        add_intercept=True,
        mode="coefficients",
    )
    fits = fits if groups is None else fits.over("group")
    return frame.select(fits.struct.unnest()).to_numpy()[:, :-1]


def _fit_with_cumulative_sums(X, y, weights, window):
    columns = np.column_stack([np.ones(len(y)), X, y])
    sums = np.cumsum((weights[:, None] * columns[:, :-1])[:, :, None] * columns[:, None], axis=0)
    sums[window:] -= sums[:-window].copy()
    sums = sums[window - 1 :]
    return np.linalg.solve(sums[..., :-1], sums[..., -1:])[:, 1:, 0]


def build_workload(peer: str, n: int, p: int, window: int, group_count: int = 1) -> Workload:
    """`n` rows in each of `group_count` consecutive groups."""
    X, y, weights = jaxreg.make_problem(group_count * n, p).data
    groups = None if group_count == 1 else np.arange(group_count).repeat(n)

    def select_full_windows(coef):
        return coef.reshape(group_count, n, p)[:, window - 1 :]

    def run_jaxreg():
        fits = jaxreg.fit_rolling(X, y, weights, window=window, groups=groups)
        return select_full_windows(fits.coef)

    peers = {
        "polars-ols": lambda: select_full_windows(_fit_with_polars(X, y, weights, window, groups)),
        "cumulative sums": lambda: _fit_with_cumulative_sums(X, y, weights, window)[None],
    }
    return Workload(run_jaxreg, {peer: peers[peer]}, _RTOL)


def _make_case(name: str, target: float, peer: str, *sizes: int) -> RuntimeCase:
    packages = ("polars_ols",) if peer == "polars-ols" else ()
    return RuntimeCase(
        f"fit_rolling {name}", partial(build_workload, peer, *sizes), target, packages
    )


CASES = [
    _make_case("500,000 × 4, window 250", 4, "polars-ols", 500_000, 4, 250),
    _make_case("500,000 × 4, window 250, against NumPy", 2, "cumulative sums", 500_000, 4, 250),
    _make_case("500,000 × 4, window 25,013", 2, "polars-ols", 500_000, 4, 25_013),
    _make_case("2,000 groups × 1,000 × 3, window 60", 3, "polars-ols", 1000, 3, 60, 2000),
    _make_case("50,021 × 13, window 97", 2, "polars-ols", 50_021, 13, 97),
    _make_case("1,009 × 2, window 30", 2, "polars-ols", 1009, 2, 30),
]
