import pickle
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg.errors import InputError, Remedy
from jaxreg.inference.infer import infer
from jaxreg.tabular.formula import fit_formula, formula_data
from tests.oracles import R_CASES

COLUMNS = {
    "y": [1.0, 3, 2, 5, 4, 8, 6, 7, 11, 9],
    "x": [1, 2, 3, 4, 5, 6, 7, 8, 9, 10],
    "g": list("baabbabaab"),
    "n": [1, 2, 1, 2, 4, 1, 3, 1, 2, 2],
    "firm": list("uuvvwwuvwz"),
}


def build_array_dict(columns):
    return {name: np.array(values) for name, values in columns.items()}


def replace_cell(name, row, value, columns=COLUMNS):
    return columns | {name: [*columns[name][:row], value, *columns[name][row + 1 :]]}


def repeat_rows(*dropped_rows):
    table = pd.DataFrame(COLUMNS).drop(index=list(dropped_rows))
    return table.loc[table.index.repeat(table.n)].reset_index(drop=True)


def stack_estimates(fit):
    return np.concatenate([np.asarray(fit.intercept)[None], fit.coef])


@pytest.fixture(
    params=[pd.DataFrame, pl.DataFrame, build_array_dict], ids=["pandas", "polars", "dict"]
)
def make_table(request):
    return request.param


@pytest.mark.parametrize("name", [name for name in R_CASES if "collinear" not in name])
def test_formulas_match_r(r_case, name):
    data, r = r_case(name)
    kind = "weights" if r["weight_kind"] == "frequency" else "precision"
    fit = fit_formula(r["python_formula"], data, **{kind: r["weights"]})
    assert ["Intercept", *fit.names.features] == r["python_coef_names"]
    assert list(fit.names.targets) == r["responses"]
    for actual, key in ((stack_estimates(fit), "coef"), (fit.predict(data), "fitted")):
        expected = np.transpose([output[key] for output in r["outputs"]])
        assert_allclose(
            actual.reshape(expected.shape), expected, rtol=1e-6 if "ill" in name else 1e-8
        )
    assert_allclose(fit.log_likelihood, (r["joint"] or r["outputs"][0])["loglik"], rtol=1e-8)


def test_collinear_terms_are_named_and_predict_as_in_r(r_case):
    data, r = r_case("swiss_collinear")
    with pytest.warns(jaxreg.RankWarning, match="'Examination', 'Education', 'Exam_plus_Edu'"):
        fit = fit_formula(r["python_formula"], data)
    assert_allclose(fit.predict(data), r["outputs"][0]["fitted"], rtol=1e-8)


def test_factors_transforms_and_weights_match_statsmodels(make_table):
    fit = fit_formula("np.log(y) ~ g + I(x**2)", make_table(COLUMNS), weights="n")
    expected = smf.ols("np.log(y) ~ g + I(x**2)", repeat_rows()).fit()
    assert_allclose(stack_estimates(fit), expected.params)
    assert_allclose(fit.log_likelihood, expected.llf)
    assert fit.names.features == ("g[T.b]", "I(x ** 2)")


def test_prediction_uses_the_fitted_levels_and_means(make_table):
    fit = fit_formula("y ~ center(x) + g", make_table(COLUMNS), weights="n")
    new_rows = {"g": ["b", "b"], "x": [20, 30]}
    expected = smf.ols("y ~ x + g", repeat_rows()).fit().predict(pd.DataFrame(new_rows))
    assert_allclose(fit.predict(make_table(new_rows)), expected)
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(make_table(new_rows)), expected)
    assert_allclose(
        jax.jit(lambda fit: fit)(fit).predict(make_table(new_rows)), expected, rtol=1e-5
    )


@pytest.mark.parametrize(
    ("formula", "new_rows", "message"),
    [
        ("y ~ x + g", {"x": [1], "g": ["c"]}, "g has no level 'c'"),
        ("y ~ x:C(n)", {"x": [1], "n": [7]}, r"C\(n\) has no level 7$"),
        ("y ~ firm", {"firm": [1]}, "firm has no level 1"),
        ("y ~ x", {"x": ["1"]}, "expected numbers.* found string values at column 'x'"),
        ("y ~ x + g", {"x": [1]}, "no column 'g'"),
        ("y ~ x + g", {"x": [1, 2], "g": ["a", None]}, "missing value at row 1, column 'g'"),
    ],
)
def test_new_rows_that_cannot_be_encoded_are_rejected(make_table, formula, new_rows, message):
    encoder = formula_data(formula, make_table(COLUMNS)).names.encoder
    with pytest.raises(InputError, match=message):
        encoder(make_table(new_rows))


@pytest.mark.parametrize("column", ["y", "x", "g", "n", "firm"])
def test_a_missing_value_names_its_column_and_row(make_table, column):
    columns = make_table(replace_cell(column, 3, None))
    with pytest.raises(InputError, match="missing value") as exc_info:
        formula_data("y ~ scale(x) + g", columns, "n", clusters="firm")
    error = exc_info.value
    assert (error.column, error.row_index) == (column, 3)
    assert error.remedies == (Remedy.DROP_MISSING_ROWS,)


def test_dropped_rows_are_removed_from_weights_groups_and_clusters(make_table):
    incomplete = replace_cell(
        "x", 0, None, replace_cell("n", 4, None, replace_cell("firm", 9, None))
    )
    data = formula_data(
        "y ~ center(x)", make_table(incomplete), "n", groups="g", clusters="firm", missing="drop"
    )
    remaining = pd.DataFrame(COLUMNS).drop(index=[0, 4, 9])
    assert data.names.dropped == 3
    assert_array_equal(np.flatnonzero(data.kept), remaining.index)
    assert_allclose(data.X[:, 0], remaining.x - remaining.x.mean())
    for actual, column in (
        (data.y, "y"),
        (data.weights, "n"),
        (data.groups, "g"),
        (data.clusters, "firm"),
    ):
        assert actual.tolist() == remaining[column].tolist()


def test_a_fit_counts_its_dropped_rows_and_predicts_nan_for_them():
    incomplete = replace_cell("g", 2, None)
    fit = fit_formula("y ~ g + x", incomplete, weights=np.array(COLUMNS["n"]), missing="drop")
    assert fit.names.dropped == 1
    assert_allclose(stack_estimates(fit), smf.ols("y ~ g + x", repeat_rows(2)).fit().params)
    assert np.flatnonzero(np.isnan(fit.predict(incomplete))).tolist() == [2]


def test_robust_errors_use_the_rows_that_were_kept():
    incomplete = replace_cell("x", 2, None, replace_cell("firm", 5, None))
    data = formula_data("y ~ g + x", incomplete, "n", clusters="firm", missing="drop")
    fit, rows = data.fit(), repeat_rows(2, 5)
    ols = smf.ols("y ~ g + x", rows)
    clustered = ols.fit(cov_type="cluster", cov_kwds={"groups": rows.firm.factorize()[0]})
    assert_allclose(data.infer(fit).stderr, clustered.bse)
    assert_allclose(data.infer(fit, cov="HC3").stderr, ols.fit(cov_type="HC3").bse)
    with pytest.raises(ValueError, match="not the rows of this fit"):
        data.infer(fit_formula("y ~ g + x", incomplete, "n", missing="drop"))


def test_intervals_take_a_new_table():
    new_rows = pd.DataFrame({"x": [2.5], "g": ["b"]})
    interval = infer(fit_formula("y ~ g + x", COLUMNS, "n")).prediction_interval(new_rows)
    expected = smf.ols("y ~ g + x", repeat_rows()).fit().get_prediction(new_rows).conf_int(obs=True)
    assert_allclose([interval.lower, interval.upper], expected.T)


def test_a_row_of_weight_zero_may_contain_any_value():
    columns = replace_cell("n", 2, 0, replace_cell("x", 2, None, replace_cell("g", 2, "c")))
    fit = fit_formula("y ~ g + x", columns, weights="n")
    assert_allclose(stack_estimates(fit), smf.ols("y ~ g + x", repeat_rows(2)).fit().params)
    assert fit.names.dropped == 0


def test_nan_from_a_term_is_a_missing_value():
    data = formula_data("y ~ lag(x)", COLUMNS, missing="drop")
    assert (data.X.ravel().tolist(), data.y.tolist()) == (COLUMNS["x"][:-1], COLUMNS["y"][1:])
    assert data.names.dropped == 1


@pytest.mark.slow
def test_each_group_gets_its_own_fit():
    fits = fit_formula("y ~ x + I(x**2)", COLUMNS, weights="n", groups="g")
    assert fits.groups.tolist() == ["a", "b"]
    for fit, (_, rows) in zip(fits, repeat_rows().groupby("g"), strict=True):
        expected = smf.ols("y ~ x + I(x**2)", rows).fit()
        assert_allclose(fit.predict(rows), expected.fittedvalues)


@pytest.mark.parametrize(
    ("formula", "options"), [("y ~ g - 1", {}), ("y ~ g", {"intercept": False})]
)
def test_without_an_intercept_every_level_has_a_column(formula, options):
    fit = fit_formula(formula, COLUMNS, weights="n", **options)
    assert fit.names.features == ("g[a]", "g[b]")
    assert_allclose(fit.coef, repeat_rows().groupby("g").y.mean())
    assert fit.intercept == 0


def test_dropped_rows_are_removed_from_the_noise_covariates(monkeypatch):
    captured = {}

    def capture_noise(*_, noise, **__):
        captured["Z"] = noise.Z
        raise InterruptedError

    monkeypatch.setattr("jaxreg.tabular.table_data.fit", capture_noise)
    noise = jaxreg.LogLinearNoise(np.arange(10))
    with pytest.raises(InterruptedError):
        fit_formula("y ~ x", replace_cell("x", 0, None), missing="drop", noise=noise)
    assert captured["Z"].values.tolist() == list(range(1, 10))


def test_one_column_can_have_several_roles():
    data = formula_data("y ~ n", COLUMNS, "n", groups="n")
    assert data.X[:, 0].tolist() == data.weights.tolist() == data.groups.tolist() == COLUMNS["n"]


def test_the_dot_excludes_columns_with_another_role():
    data = formula_data("y ~ .", COLUMNS, weights="n", clusters="firm")
    assert data.names.features == ("x", "g[T.b]")


@pytest.mark.parametrize(
    "column",
    [
        pd.Categorical(COLUMNS["g"], ["unused", "b", "a"]),
        pl.Series(COLUMNS["g"], dtype=pl.Enum(["unused", "b", "a"])),
    ],
)
def test_declared_levels_keep_their_order_and_unused_levels_are_removed(column):
    assert formula_data("y ~ g", COLUMNS | {"g": column}).names.features == ("g[T.a]",)


def test_powers_of_integers_do_not_overflow():
    data = formula_data("y ~ I(year**6)", {"y": [1], "year": np.int16([2020])})
    assert_allclose(data.X, float(2020**6))


def test_float32_columns_stay_float32():
    float32_columns = {name: np.float32(COLUMNS[name]) for name in "xy"}
    data = formula_data("y ~ x * g", COLUMNS | float32_columns)
    assert data.X.dtype == data.y.dtype == np.float32


def test_context_supplies_functions_and_constants():
    data = formula_data("y ~ times(x, k)", COLUMNS, context={"times": np.multiply, "k": 3})
    assert data.X.ravel().tolist() == [3 * x for x in COLUMNS["x"]]


def test_the_table_is_not_changed():
    frame = pd.DataFrame(replace_cell("x", 1, None)).astype({"g": "category"})[::-1]
    original = frame.copy()
    formula_data("y ~ center(x) + g", frame, "n", missing="drop")
    pd.testing.assert_frame_equal(frame, original)


@pytest.mark.parametrize(
    ("formula", "columns", "options", "message"),
    [
        ("y ~ log(Firms)", COLUMNS, {}, "no column 'Firms'; did you mean 'firm'"),
        ("y ~ x", COLUMNS, {"weights": "count"}, "no column 'count'"),
        ("y ~ x", COLUMNS, {"weights": "g"}, "weights must be numeric.* str at column 'g'"),
        ("y ~ x", COLUMNS, {"weights": [1, 2]}, r"expected shape \(10,\)"),
        ("y ~ x", COLUMNS, {"precision": [0] * 10}, "weight or precision of 0"),
        ("y ~ x", replace_cell("n", 6, -1), {"weights": "n"}, "-1 at row 6, column 'n'"),
        ("y ~ x", COLUMNS, {"missing": "skip"}, "missing must be"),
        ("y ~ x", {"y": [], "x": []}, {}, "the table has no rows"),
        ("y ~ x", {"y": [1], "x": [None]}, {"missing": "drop"}, "no rows remain"),
        ("y ~ x", np.eye(2), {}, "table must be a data frame"),
        ("y ~ .", {"y": [1, 2], 1: [3, 5], "1": [0, 2]}, {}, "equal as text"),
        ("y ~ x", replace_cell("x", 2, "n/a"), {}, "x: it mixes types"),
        ("y ~ I(x^2)", COLUMNS, {}, r"write a power with \*\*"),
        ("g ~ x", COLUMNS, {}, "target 'g' contains text"),
        ("x + g", COLUMNS, {}, "targets ~ features"),
        ("y ~ x | g", COLUMNS, {}, "targets ~ features"),
        ("y ~ (x", COLUMNS, {}, "cannot parse the formula"),
        ("y ~ x + log(g)", COLUMNS, {}, r"cannot evaluate log\(g\)"),
        ("y ~ day", {"y": [1], "day": np.array([1], "M8[D]")}, {}, "day"),
        ("y ~ C(g, levels=['a'])", COLUMNS, {}, "has no level 'b'"),
        ("y ~ log(x - 3)", COLUMNS, {}, r"missing value at row 0, column 'log\(x - 3\)'"),
        ("y ~ log(x - 3)", COLUMNS, {"missing": "drop"}, "found -inf at row 2"),
    ],
)
def test_invalid_input_raises_an_error_with_its_cause(formula, columns, options, message):
    with pytest.raises(InputError, match=message):
        fit_formula(formula, columns, **options)


def test_weights_with_different_row_labels_are_rejected():
    with pytest.raises(ValueError, match="row labels"):
        fit_formula("y ~ x", pd.DataFrame(COLUMNS)[::-1], weights=pd.Series(COLUMNS["n"]))


def test_missing_extras_say_how_to_install_them():
    script = """
import sys
sys.modules.update(dict.fromkeys(["formulaic", "pandas", "sklearn"]))
import jaxreg.tabular.formula
for access in (lambda: jaxreg.tabular.formula.fit_formula("y ~ x", {}), lambda: jaxreg.sklearn):
    try:
        access()
    except ImportError as error:
        print(error)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    formula, sklearn = run.stdout.splitlines()
    assert "pip install" in formula
    assert "[formula]" in formula
    assert "[sklearn]" in sklearn
