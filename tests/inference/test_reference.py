"""Inference against statsmodels and R, to a relative tolerance of 1e-8 (1e-6 on Longley)."""

import warnings

import numpy as np
import pytest
from formulaic import model_matrix
from numpy.testing import assert_allclose

import jaxreg
from tests.datasets import STATSMODELS_CASES
from tests.oracles import R_CASES


def build_design(table, case):
    formula = case["python_formula"].split("~")[1]
    matrix = model_matrix(formula, table, na_action="ignore")
    return matrix[case["python_coef_names"][case["intercept"] :]].to_numpy(float)


@pytest.mark.parametrize("regression_case", [*STATSMODELS_CASES, *R_CASES], indirect=True)
def test_inference_matches_the_reference(regression_case):
    table, case = regression_case
    X, rtol = build_design(table, case), 1e-6 if "longley" in case["name"] else 1e-8
    kind = {"precision": "precision", "frequency": "weights"}.get(case["weight_kind"])
    weights = {kind: table[case["weights"]].to_numpy(float)} if kind else {}
    identified_mask = ~np.isin(case["coef_names"], case["collinear_terms"])

    def assert_matches(actual, expected, index=...):
        assert_allclose(np.asarray(actual)[index], np.array(expected, float)[index], rtol=rtol)

    for output in case["outputs"]:
        y = table[output["response"]].to_numpy(float)
        with warnings.catch_warnings(action="ignore", category=jaxreg.RankWarning):
            fit = jaxreg.fit(X, y, intercept=case["intercept"], **weights)
        report = jaxreg.infer(fit)
        terms = {"coef": report.estimate, "stderr": report.stderr, "t": report.t, "p": report.p}
        terms |= {"confint_lower": report.lower, "confint_upper": report.upper}
        for key, actual in terms.items():
            assert_matches(actual, output[key], identified_mask)
        assert np.isnan(report.stderr[~identified_mask]).all()
        assert_matches(report.covariance, output["vcov"], np.ix_(identified_mask, identified_mask))
        for key in ("sigma", "r_squared", "adj_r_squared", "aic", "bic"):
            assert_matches(getattr(report, key), output[key])
        assert_matches(report.log_likelihood, output["loglik"])
        assert_matches(report.noise_var * report.df_residual, output["rss"])
        assert_matches([report.nobs, report.df_residual], [case["nobs"], case["df_residual"]])
        f_test = [report.f, report.f_p, report.effective_df - case["intercept"], report.df]
        assert_matches(f_test, [output["f"][key] for key in ("value", "p", "df_num", "df_den")])

        for cov, expected in output["hc_stderr"].items():
            assert_matches(
                jaxreg.infer(fit, X, y, cov=cov, **weights).stderr, expected, identified_mask
            )
        row_report = jaxreg.infer(fit, X, y, **weights)
        assert_matches(row_report.leverage, output["hat"])
        assert_matches(row_report.cooks_distance, output["cooks_distance"])
        assert_matches(row_report.fitted, output["fitted"])

        new_rows = output["prediction"]
        confidence = report.confidence_interval(X[new_rows["rows"]])
        prediction = report.prediction_interval(X[new_rows["rows"]], precision=new_rows["weights"])
        assert_matches(
            confidence,
            [new_rows[k] for k in ("mean", "mean_stderr", "confidence_lower", "confidence_upper")],
        )
        assert_matches(prediction[2:], [new_rows["prediction_lower"], new_rows["prediction_upper"]])


@pytest.mark.parametrize(
    "regression_case", ["statecrime_multi_output", "iris_multi_output"], indirect=True
)
def test_multi_target_inference_matches_the_reference(regression_case):
    table, case = regression_case
    report = jaxreg.infer(
        jaxreg.fit(build_design(table, case), table[case["responses"]].to_numpy())
    )
    actual = [report.noise_var_ml, report.noise_var, report.log_likelihood, report.aic, report.bic]
    keys = ["residual_cov_ml", "residual_cov_unbiased", "loglik", "aic", "bic"]
    for value, key in zip(actual, keys, strict=True):
        assert_allclose(value, case["joint"][key], rtol=1e-8)
    assert_allclose(report.p.T, [output["p"] for output in case["outputs"]], rtol=1e-8)


@pytest.mark.filterwarnings("ignore::jaxreg.RankWarning")
@pytest.mark.parametrize("regression_case", STATSMODELS_CASES, indirect=True)
def test_formula_fit_matches_statsmodels(regression_case):
    table, case = regression_case
    keyword = "precision" if case["weight_kind"] == "precision" else "weights"
    fit = jaxreg.fit_formula(case["python_formula"], table, **{keyword: case["weights"]})
    expected = np.transpose([output["fitted"] for output in case["outputs"]])
    assert list(fit.names.features) == case["python_coef_names"][1:]
    assert_allclose(fit.predict(table), expected.squeeze(), rtol=1e-8)
    assert_allclose(fit.log_likelihood, (case["joint"] or case["outputs"][0])["loglik"], rtol=1e-8)
