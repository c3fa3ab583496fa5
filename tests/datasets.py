"""Regression cases on the data sets that statsmodels ships, with statsmodels' results.

`load_statsmodels_case` returns the same structure as the `r_case` fixture, and follows R's
conventions where statsmodels differs:

- AIC and BIC count the noise variance as a parameter.
- Rows of zero weight are not observations, and frequency weights are repeated rows.
- Leverage and Cook's distance are those of the rows scaled by the square root of their precision.
"""

import dataclasses
import functools

import formulaic
import numpy as np
import statsmodels.api as sm


@dataclasses.dataclass(frozen=True)
class CaseSpec:
    dataset: str
    responses: tuple[str, ...]
    terms: str
    weight_kind: str | None = None
    weight_expression: str | None = None
    collinear_terms: tuple[str, ...] = ()
    """Terms of which the last is a linear combination of the others."""


# Most cases have three features, so that they share compiled programs.
_CRIME_TERMS = "hs_grad + poverty + single"
STATSMODELS_CASES = {
    "statecrime_unweighted": CaseSpec("statecrime", ("violent",), _CRIME_TERMS),
    "longley_employment": CaseSpec(
        "longley", ("TOTEMP",), "GNPDEFL + GNP + UNEMP + ARMED + POP + YEAR"
    ),
    "statecrime_precision": CaseSpec("statecrime", ("murder",), _CRIME_TERMS, "precision", "urban"),
    "stackloss_zero_precision": CaseSpec(
        "stackloss", ("STACKLOSS",), "AIRFLOW + WATERTEMP + ACIDCONC", "precision", "ACIDCONC % 4"
    ),
    "ccard_frequency": CaseSpec(
        "ccard", ("AVGEXP",), "AGE + INCOME + OWNRENT", "frequency", "AGE % 5 + 1"
    ),
    "statecrime_multi_output": CaseSpec("statecrime", ("violent", "murder"), _CRIME_TERMS),
    "ccard_factors": CaseSpec("ccard", ("AVGEXP",), "C(OWNRENT > 0) * C(AGE > 30)"),
    "stackloss_collinear": CaseSpec(
        "stackloss",
        ("STACKLOSS",),
        "ACIDCONC + AIRFLOW + WATERTEMP + I(AIRFLOW + WATERTEMP)",
        collinear_terms=("AIRFLOW", "WATERTEMP", "I(AIRFLOW + WATERTEMP)"),
    ),
}


def _compute_output(design, y, counts, precision, dropped_count):
    """Return the results for one response. Dropped trailing columns get NaN entries."""
    row_indices = np.repeat(np.arange(len(y)), counts)
    model = sm.WLS(y[row_indices], design[row_indices], precision[row_indices])
    results = model.fit(method="qr")
    influence = sm.OLS(model.wendog, model.wexog).fit().get_influence()
    parameter_count = design.shape[1] + 1

    def pad_terms(values):
        return np.pad(values, (0, dropped_count), constant_values=np.nan)

    def scatter_rows(values):
        scattered = np.full(len(y), np.nan)
        scattered[row_indices] = values
        return scattered

    new_precision = np.where(precision[:3] > 0, precision[:3], 1)
    prediction = results.get_prediction(design[:3], weights=new_precision)
    return {
        "coef": pad_terms(results.params),
        "stderr": pad_terms(results.bse),
        "t": pad_terms(results.tvalues),
        "p": pad_terms(results.pvalues),
        "confint_lower": pad_terms(results.conf_int()[:, 0]),
        "confint_upper": pad_terms(results.conf_int()[:, 1]),
        "vcov": pad_terms(results.cov_params()),
        "rss": results.ssr,
        "sigma": np.sqrt(results.scale),
        "r_squared": results.rsquared,
        "adj_r_squared": results.rsquared_adj,
        "f": {
            "value": results.fvalue,
            "p": results.f_pvalue,
            "df_num": results.df_model,
            "df_den": results.df_resid,
        },
        "loglik": results.llf,
        "aic": 2 * parameter_count - 2 * results.llf,
        "bic": np.log(results.nobs) * parameter_count - 2 * results.llf,
        "hc_stderr": {
            cov: pad_terms(model.fit(cov_type=cov).bse) for cov in ("HC0", "HC1", "HC2", "HC3")
        },
        "hat": scatter_rows(influence.hat_matrix_diag),
        "cooks_distance": scatter_rows(influence.cooks_distance[0]),
        "fitted": design @ results.params,
        "prediction": {
            "rows": [0, 1, 2],
            "weights": new_precision,
            "mean": prediction.predicted_mean,
            "mean_stderr": prediction.se_mean,
            "confidence_lower": prediction.conf_int()[:, 0],
            "confidence_upper": prediction.conf_int()[:, 1],
            "prediction_lower": prediction.conf_int(obs=True)[:, 0],
            "prediction_upper": prediction.conf_int(obs=True)[:, 1],
        },
    }


def _compute_joint_output(design, Y):
    """Return the unweighted multi-response results, with the likelihood from the chain rule."""
    (row_count, column_count), target_count = design.shape, Y.shape[1]
    residuals = np.column_stack([sm.OLS(y, design).fit().resid for y in Y.T])
    log_likelihood = sum(
        sm.OLS(Y[:, index], np.hstack([design, Y[:, :index]])).fit().llf
        for index in range(target_count)
    )
    parameter_count = column_count * target_count + target_count * (target_count + 1) // 2
    return {
        "residual_cov_ml": residuals.T @ residuals / row_count,
        "residual_cov_unbiased": residuals.T @ residuals / (row_count - column_count),
        "loglik": log_likelihood,
        "aic": 2 * parameter_count - 2 * log_likelihood,
        "bic": np.log(row_count) * parameter_count - 2 * log_likelihood,
    }


@functools.cache
def load_statsmodels_case(name):
    """Return the pandas frame and the expected values of `STATSMODELS_CASES[name]`."""
    spec = STATSMODELS_CASES[name]
    table = getattr(sm.datasets, spec.dataset).load_pandas().data.reset_index(drop=True)
    counts, precision = np.ones(len(table), int), np.ones(len(table))
    if spec.weight_kind:
        table["weight"] = table.eval(spec.weight_expression)
    if spec.weight_kind == "frequency":
        counts = table["weight"].to_numpy(int)
    if spec.weight_kind == "precision":
        precision = table["weight"].to_numpy(float)
        counts = (precision > 0).astype(int)
    matrix = formulaic.model_matrix(spec.terms, table)
    dropped_count = 1 if spec.collinear_terms else 0
    design = matrix.to_numpy(float)[:, : matrix.shape[1] - dropped_count]
    Y = table[list(spec.responses)].to_numpy(float)
    return table, {
        "name": name,
        "python_formula": f"{' + '.join(spec.responses)} ~ {spec.terms}",
        "responses": list(spec.responses),
        "weights": "weight" if spec.weight_kind else None,
        "weight_kind": spec.weight_kind,
        "intercept": True,
        "missing_rows": None,
        "nobs": counts.sum(),
        "df_residual": counts.sum() - design.shape[1],
        "coef_names": list(matrix.columns),
        "python_coef_names": list(matrix.columns),
        "collinear_terms": list(spec.collinear_terms),
        "outputs": [
            {"response": response} | _compute_output(design, y, counts, precision, dropped_count)
            for response, y in zip(spec.responses, Y.T, strict=True)
        ],
        "joint": _compute_joint_output(design, Y) if Y.shape[1] > 1 else None,
    }
