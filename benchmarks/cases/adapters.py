"""Frames, formulas and the scikit-learn estimator, against the tools that they replace."""

from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import jaxreg
from benchmarks.specs import RuntimeCase, Workload


def build_estimator_workload(n: int, p: int, alpha: float = 0.0) -> Workload:
    from sklearn.linear_model import LinearRegression, Ridge

    from jaxreg.sklearn import GaussianRegressor

    data = jaxreg.make_problem(n, p).data
    peer = Ridge(alpha) if alpha else LinearRegression()
    return Workload(
        lambda: GaussianRegressor(alpha).fit(*data).coef_,
        {type(peer).__name__: lambda: peer.fit(*data).coef_},
    )


def build_partial_fit_workload(n: int, p: int, batch_count: int) -> Workload:
    from sklearn.linear_model import LinearRegression

    from jaxreg.sklearn import GaussianRegressor

    data = jaxreg.make_problem(n, p).data

    def run_jaxreg() -> np.ndarray:
        model = GaussianRegressor()
        for batch in zip(*(np.array_split(array, batch_count) for array in data), strict=True):
            model.partial_fit(*batch)
        return model.coef_

    return Workload(
        run_jaxreg, {"LinearRegression, all at once": lambda: LinearRegression().fit(*data).coef_}
    )


def make_columns(n: int, p: int) -> tuple[dict[str, Any], list[str]]:
    X, y, weights = jaxreg.make_problem(n, p).data
    feature_names = [f"x{j}" for j in range(p)]
    return dict(zip(feature_names, X.T.copy(), strict=True)) | {"y": y, "w": weights}, feature_names


def build_frame_workload(n: int, p: int, library: str) -> Workload:
    from sklearn.linear_model import LinearRegression

    named_columns, feature_names = make_columns(n, p)
    table = import_module(library).DataFrame(named_columns)
    data = table[feature_names], table["y"], table["w"]
    return Workload(
        lambda: jaxreg.fit(*data).coef,
        {"LinearRegression": lambda: LinearRegression().fit(*data).coef_},
    )


def build_formula_workload(n: int, p: int, level_count: int) -> Workload:
    import pandas as pd
    import statsmodels.formula.api as smf

    data, feature_names = make_columns(n, p)
    table = pd.DataFrame(
        data | {"g": np.char.add("level ", (np.arange(n) % level_count).astype(str))}
    )
    model = f"y ~ g + {' + '.join(feature_names)}"
    return Workload(
        lambda: jaxreg.fit_formula(model, table, precision="w").coef,
        {"statsmodels": lambda: smf.wls(model, table, weights=table["w"]).fit().params.iloc[1:]},
    )


_SKLEARN, _FORMULA = ("sklearn",), ("formulaic", "statsmodels")

CASES = [
    RuntimeCase(
        "GaussianRegressor, 1,000,000 × 10",
        partial(build_estimator_workload, 1_000_000, 10),
        5.0,
        _SKLEARN,
    ),
    RuntimeCase(
        "GaussianRegressor, 500,000 × 64",
        partial(build_estimator_workload, 500_000, 64),
        5.0,
        _SKLEARN,
    ),
    RuntimeCase(
        "GaussianRegressor, 123,457 × 13",
        partial(build_estimator_workload, 123_457, 13),
        5.0,
        _SKLEARN,
    ),
    RuntimeCase(
        "GaussianRegressor, 200 × 5", partial(build_estimator_workload, 200, 5), 2.0, _SKLEARN
    ),
    RuntimeCase(
        "GaussianRegressor, ridge, 1,000,000 × 10",
        partial(build_estimator_workload, 1_000_000, 10, 50.0),
        2.0,
        _SKLEARN,
    ),
    RuntimeCase(
        "partial_fit, 1,000,000 × 10 in 10 batches",
        partial(build_partial_fit_workload, 1_000_000, 10, 10),
        2.0,
        _SKLEARN,
    ),
    RuntimeCase(
        "pandas, 1,000,000 × 10",
        partial(build_frame_workload, 1_000_000, 10, "pandas"),
        2.0,
        ("sklearn", "pandas"),
    ),
    RuntimeCase(
        "polars, 123,457 × 13",
        partial(build_frame_workload, 123_457, 13, "polars"),
        2.0,
        ("sklearn", "polars"),
    ),
    RuntimeCase(
        "pandas, 200 × 5",
        partial(build_frame_workload, 200, 5, "pandas"),
        2.0,
        ("sklearn", "pandas"),
    ),
    RuntimeCase(
        "fit_formula, 1,000,000 × 10 and 5 levels",
        partial(build_formula_workload, 1_000_000, 10, 5),
        2.0,
        _FORMULA,
    ),
    RuntimeCase(
        "fit_formula, 123,457 × 7 and 7 levels",
        partial(build_formula_workload, 123_457, 7, 7),
        2.0,
        _FORMULA,
    ),
    RuntimeCase(
        "fit_formula, 200 × 3 and 3 levels",
        partial(build_formula_workload, 200, 3, 3),
        2.0,
        _FORMULA,
    ),
]
