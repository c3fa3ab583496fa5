"""Standard errors and the choice of penalty."""

import functools
import warnings

import numpy as np

import jaxreg
from benchmarks.specs import RuntimeCase, Workload

PENALTIES = np.geomspace(1e-6, 1e2, 50)
HAC_LAGS = 4


def _build_covariance_options(cov: str, n: int) -> tuple[dict, dict]:
    """Return the keywords of `infer` and of statsmodels' `fit`."""
    firms = np.arange(n) % max(n // 100, 2)
    if cov == "HAC":
        peer_keywords = {"maxlags": HAC_LAGS, "use_correction": True}
        return {"cov": cov, "lags": HAC_LAGS}, {"cov_type": cov, "cov_kwds": peer_keywords}
    if cov in ("cluster", "two-way"):
        years = np.random.default_rng(0).integers(100, size=n)  # some pairs repeat, and some do not
        clusters = firms if cov == "cluster" else (firms, years)
        peer_keywords = {"groups": np.transpose(clusters)}
        return {"clusters": clusters}, {"cov_type": "cluster", "cov_kwds": peer_keywords}
    return {"cov": cov}, {"cov_type": "nonrobust" if cov == "classical" else cov}


def build_summary_workload(n: int, p: int, cov: str = "classical") -> Workload:
    """The fit and its printed table. The standard errors are compared."""
    import statsmodels.api as sm

    X, y, precision = jaxreg.make_problem(n, p).data
    design = sm.add_constant(X)
    options, peer_options = _build_covariance_options(cov, n)
    options |= {} if cov == "classical" else {"X": X, "y": y, "precision": precision}

    def run_jaxreg():
        fit = jaxreg.fit(X, y, precision=precision)
        report = jaxreg.infer(fit, **options)
        str(report)
        return report.stderr

    def run_statsmodels():
        results = sm.WLS(y, design, precision).fit(use_t=True, **peer_options)
        str(results.summary(slim=True))
        return results.bse

    return Workload(run_jaxreg, {"statsmodels": run_statsmodels})


def build_batch_workload(batch_size: int, n: int, p: int) -> Workload:
    """The fits with their standard errors, which should be at most half of the time."""
    X, y, precision = jaxreg.make_problem(n, p, batch=batch_size).data
    design = np.concatenate([np.ones((batch_size, n, 1)), X], axis=2)

    def fit_batch():
        return jaxreg.fit_batch(X, y, precision=precision)

    fits = fit_batch()

    def run_numpy():
        weighted = design.mT * precision[:, None]
        inverse = np.linalg.inv(weighted @ design)
        residuals = y - (design @ (inverse @ (weighted @ y[..., None])))[..., 0]
        noise_var = np.sum(precision * residuals**2, axis=1, keepdims=True) / (n - p - 1)
        return np.sqrt(noise_var * np.linalg.diagonal(inverse))

    return Workload(
        lambda: jaxreg.infer(fit_batch()).stderr,
        {"NumPy normal equations": run_numpy},
        lower_bounds={"infer alone": lambda: jaxreg.infer(fits).stderr},
    )


def build_leave_one_out_workload(n: int, p: int, targets: int | None = None) -> Workload:
    """The coefficients at the best of 50 penalties."""
    from sklearn.linear_model import RidgeCV

    X, y, precision = jaxreg.make_problem(n, p, targets=targets, noise=10).data
    peer = RidgeCV(PENALTIES * precision.sum())

    def run_jaxreg():
        with warnings.catch_warnings(action="ignore", category=jaxreg.EdgeWarning):
            return jaxreg.select_ridge(X, y, precision=precision, penalties=PENALTIES).fit.coef

    return Workload(run_jaxreg, {"RidgeCV": lambda: peer.fit(X, y, precision).coef_.T})


def _make_case(
    name: str, target: float, required_packages: tuple[str, ...], build_workload, *sizes
) -> RuntimeCase:
    return RuntimeCase(name, functools.partial(build_workload, *sizes), target, required_packages)


STATSMODELS, SKLEARN = ("statsmodels",), ("sklearn",)

CASES = [
    _make_case("table, 1,000,000 × 10", 10, STATSMODELS, build_summary_workload, 1_000_000, 10),
    _make_case(
        "table with HC3, 1,000,000 × 10",
        5,
        STATSMODELS,
        build_summary_workload,
        1_000_000,
        10,
        "HC3",
    ),
    _make_case(
        "table with clusters, 300,007 × 7",
        2,
        STATSMODELS,
        build_summary_workload,
        300_007,
        7,
        "cluster",
    ),
    *(
        _make_case(
            f"table with {name}, 1,000,000 × 10",
            5,
            STATSMODELS,
            build_summary_workload,
            1_000_000,
            10,
            cov,
        )
        for name, cov in (("HAC", "HAC"), ("two-way clusters", "two-way"))
    ),
    _make_case("table, 200 × 5", 2, STATSMODELS, build_summary_workload, 200, 5),
    _make_case("standard errors, 100,000 × (32 × 4)", 2, (), build_batch_workload, 100_000, 32, 4),
    _make_case(
        "leave-one-out, 100,000 × 50", 8, SKLEARN, build_leave_one_out_workload, 100_000, 50
    ),
    _make_case(
        "leave-one-out, 10,000 × 50, 1,000 targets",
        2,
        SKLEARN,
        build_leave_one_out_workload,
        10_000,
        50,
        1000,
    ),
    _make_case("leave-one-out, 7,919 × 23", 2, SKLEARN, build_leave_one_out_workload, 7919, 23),
    _make_case("leave-one-out, 200 × 5", 2, SKLEARN, build_leave_one_out_workload, 200, 5),
]
