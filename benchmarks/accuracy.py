"""Correct digits on NIST's sets: `python -m benchmarks.accuracy DIRECTORY` of JSON files."""

import json
import sys
import warnings
from pathlib import Path

import jax
import lineax
import numpy as np
from sklearn.linear_model import LinearRegression
from statsmodels.api import OLS

import jaxreg
from tests.oracles import count_correct_digits, fit_exactly, get_estimates


def compute_solutions(X: np.ndarray, y: np.ndarray, intercept: bool) -> dict[str, np.ndarray]:
    design = np.column_stack([np.ones(len(y)), X]) if intercept else X
    operator = lineax.MatrixLinearOperator(jax.numpy.asarray(design))

    def fit_scikit_learn(**options: float) -> np.ndarray:
        model = LinearRegression(fit_intercept=intercept, **options).fit(X, y)
        return np.append(model.intercept_, model.coef_)

    return {
        "Limit": fit_exactly(X, y, intercept=intercept)[0],
        "jaxreg": get_estimates(jaxreg.fit(X, y, intercept=intercept)),
        "NumPy": np.linalg.lstsq(design, y)[0],
        "scikit-learn": fit_scikit_learn(),
        "with `tol=0`": fit_scikit_learn(tol=0),
        "statsmodels": OLS(y, design).fit().params,
        "lineax QR": lineax.linear_solve(operator, y, lineax.QR()).value,
    }


def main(directory: Path) -> None:
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    for index, path in enumerate(sorted(directory.glob("*.json"))):
        case = json.loads(path.read_text())
        y, certified = np.array(case["y"], float), np.array(case["certified"]["coef"])
        X = np.array(case["x"], float).reshape(len(y), -1) ** np.arange(
            1, (case["degree"] or 1) + 1
        )
        solutions = compute_solutions(X, y, case["intercept"])
        if index == 0:
            print("| Set |", " | ".join(solutions), "|\n|", " --- |" * (len(solutions) + 1))
        scores = (
            max(count_correct_digits(coef[-len(certified) :], certified), 0)
            for coef in solutions.values()
        )
        print(f"| {case['name']} |", " | ".join(f"{score:.1f}" for score in scores), "|")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
