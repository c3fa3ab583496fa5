import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from pytest import approx  # noqa: PT013

COLUMN_OPTIONS = "--target", "y", "--features", "x"


def get_term_values(document, name):
    return [term[name] for term in document["terms"]]


@pytest.mark.parametrize(
    ("kind", "noise", "log_likelihood", "stderr", "phrase"),
    [
        ("--weights", 0.621569, -11.811841, [0.578930, 0.195157], "'a' contains counts"),
        ("--precision", 1.243137, -6.252494, [0.945388, 0.318690], "'a' contains precisions"),
    ],
)
def test_each_kind_of_weight_has_its_own_errors_and_is_named(
    run_command, line_csv, kind, noise, log_likelihood, stderr, phrase
):
    actual = run_command("fit", line_csv, "--target", "y", kind, "a", "--json").json
    assert actual["coef"] == approx({"x": 0.637255}, abs=1e-6)
    assert actual["intercept"] == approx(1.843137)
    assert [actual["noise_var"], actual["log_likelihood"]] == approx([noise, log_likelihood])
    assert get_term_values(actual, "stderr") == approx(stderr, abs=1e-6)
    table = run_command("fit", line_csv, "--target", "y", kind, "a").stdout
    assert f"{stderr[1]:g}" in table
    assert phrase in table
    assert table.count("Weights:") == 1


def test_fractional_weights_give_estimates_and_one_line_on_errors(run_command, write_csv):
    path = write_csv("x,y,a\n0,1,.1\n1,3,.2\n2,2,.1\n3,5,.2\n4,4,.4\n")
    result = run_command("fit", path, *COLUMN_OPTIONS, "--weights", "a")
    assert result.status == 0
    assert "0.637254902" in result.stdout
    assert sum("--precision" in line for line in result.stdout.splitlines()) == 1
    assert run_command("fit", path, *COLUMN_OPTIONS, "--weights", "a", "--json").json["terms"] == []
    sampled = run_command(
        "fit", path, *COLUMN_OPTIONS, "--weights", "a", "--weights-are", "sampling", "--json"
    )
    frame = pd.read_csv(path)
    expected = smf.wls("y ~ x", frame, weights=frame.a).fit(cov_type="HC1")
    assert get_term_values(sampled.json, "stderr") == approx(expected.bse.tolist())


def test_ridge_and_the_gaussian_prior_reach_the_fit(run_command, line_csv):
    ridge = run_command("fit", line_csv, *COLUMN_OPTIONS, "--ridge", "2", "--json").json
    assert [ridge["coef"]["x"], ridge["noise_var"]] == approx([0.4, 1.36])
    prior = run_command("fit", line_csv, *COLUMN_OPTIONS, "--tau2", "0.5", "--json").json
    assert prior["coef"]["x"] == approx(8 / (10 + prior["noise_var"] / 0.5))


def test_an_iterative_solver_takes_steps_and_its_failure_names_the_options(run_command, line_csv):
    actual = run_command(
        "fit", line_csv, *COLUMN_OPTIONS, "--solver", "newton", "--max-steps", 50, "--json"
    ).json
    assert actual["steps"] > 1
    assert actual["coef"] == approx({"x": 0.8})
    failed = run_command("fit", line_csv, *COLUMN_OPTIONS, "--solver", "newton", "--max-steps", 1)
    assert "--max-steps" in failed.error


@pytest.fixture
def long_file(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(2000, 1, 300_000), "q": rng.integers(0, 9, 300_000)})
    frame["y"] = 2 * frame.x + rng.normal(size=len(frame))
    frame.loc[5, "y"] = frame.loc[100_000:280_000, "y"] = np.nan  # drops an entire block
    frame.to_parquet(tmp_path / "long.parquet")
    return tmp_path / "long.parquet", frame.dropna().query("q > 0")


def test_a_streamed_file_gives_the_fit_of_all_its_rows(run_command, long_file, monkeypatch):
    monkeypatch.setattr("jaxreg.cli.fit.STREAMING_THRESHOLD", 1000)
    monkeypatch.delattr("jaxreg.cli.model.fit_data")
    path, frame = long_file
    dropped_count = pd.read_parquet(path).query("q > 0").y.isna().sum()
    actual = run_command(
        "fit", path, *COLUMN_OPTIONS, "--precision", "q", "--missing", "drop", "--json"
    ).json
    expected = smf.wls("y ~ x", frame, weights=frame.q).fit()
    assert get_term_values(actual, "estimate") == approx(expected.params.tolist())
    assert get_term_values(actual, "stderr") == approx(expected.bse.tolist())
    assert (actual["nobs"], actual["dropped"]) == (len(frame), dropped_count)


@pytest.fixture
def grouped_file(tmp_path):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"g": np.arange(200) % 40, "x": rng.normal(size=200)})
    frame["y"] = frame.g * frame.x + rng.normal(size=200)
    frame.to_csv(tmp_path / "groups.csv", index=False)
    return tmp_path / "groups.csv", frame


@pytest.mark.slow
def test_by_fits_and_prints_every_group_in_numeric_order(run_command, grouped_file):
    path, frame = grouped_file
    actual = run_command("fit", path, "--target", "y", "--by", "g", "--json").json["groups"]
    assert list(actual) == [str(g) for g in range(40)]
    expected = smf.ols("y ~ x", frame[frame.g == 17]).fit()
    assert actual["17"]["coef"] == approx({"x": expected.params.x})
    assert get_term_values(actual["17"], "stderr") == approx(expected.bse.tolist())
    assert run_command("fit", path, "--target", "y", "--by", "g").stdout.count("intercept") == 40


@pytest.mark.parametrize("option", ["--cov=HC3", "--cluster=g"])
def test_robust_errors_match_statsmodels(run_command, grouped_file, option):
    path, frame = grouped_file
    kind = ("HC3", None) if "HC3" in option else ("cluster", {"groups": frame.g})
    expected = smf.ols("y ~ x", frame).fit(cov_type=kind[0], cov_kwds=kind[1])
    actual = run_command("fit", path, *COLUMN_OPTIONS, option, "--json").json
    assert get_term_values(actual, "stderr") == approx(expected.bse.tolist())


def test_collinear_columns_are_named_in_a_warning_and_their_errors_are_null(run_command, write_csv):
    path = write_csv("x,copy,y\n0,0,1\n1,1,3\n2,2,2\n3,3,5\n4,4,4\n")
    result = run_command("fit", path, "--target", "y", "--json")
    actual, (warning,) = result.json, result.stderr.splitlines()
    assert "'x', 'copy'" in warning
    assert actual["coef"] == approx({"x": 0.4, "copy": 0.4})
    assert get_term_values(actual, "stderr")[1:] == [None, None]


def test_a_formula_treats_digits_as_a_factor_only_on_request(run_command, write_csv):
    path = write_csv("g,y\n01,1\n01,3\n2b,2\n2b,7\n")
    assert "--factors" in run_command("fit", path, "--formula", "y ~ g").error
    actual = run_command("fit", path, "--formula", "y ~ g", "--factors", "g", "--json").json
    assert actual["coef"] == approx({"g[T.2b]": 2.5})


def test_a_formulas_dot_excludes_the_weights_and_an_empty_column(run_command, write_csv, line_csv):
    path = write_csv(line_csv.read_text().replace("\n", ",\n"))
    actual = run_command("fit", path, "--formula", "y ~ .", "--precision", "a", "--json").json
    assert actual["coef"] == approx({"x": 0.637255}, abs=1e-6)


@pytest.mark.parametrize("model", ["--target y", "--formula y~.", "--formula y~I(x.abs())"])
def test_a_title_an_index_and_letter_case_need_no_option(run_command, write_csv, model):
    rows = "".join(f"{i};{i};{i},0;{y}\n" for i, y in enumerate([1, 3, 2, 5, 4]))
    path = write_csv("Survey of y\n\n;Unnamed: 0;X;Y\n" + rows)
    actual = run_command("fit", path, *model.split(), "--json").json
    assert list(actual["coef"].values()) == approx([0.8])


@pytest.mark.parametrize(
    ("labels", "term", "options"),
    [
        (["18_24", "25_34", "18_24"], "g", []),
        (["New Town", "Old Town", "New\xa0Town"], "g", []),
        ([10**17 + 1, 10**17 + 2, 10**17 + 1], "C(g)", []),
        ([10**25 + 1, 10**25 + 2, 10**25 + 1], "C(g)", []),
        ([9, 10, "9.0"], "C(g)", []),
        (["1", "2b", "1"], "C(g)", []),
        (["NA", "ZA", "NA"], "g", ["--keep-na"]),
    ],
)
def test_a_factor_has_one_level_per_label(run_command, write_csv, labels, term, options):
    rows = "".join(f"{label},{y}\n" for label, y in zip(labels, [1, 7, 3], strict=True))
    path = write_csv("g,y\n" + rows + ",9\n")
    arguments = "--formula", f"y ~ {term}", "--missing", "drop", *options, "--json"
    assert run_command("fit", path, *arguments).json["coef"] == approx(
        {f"{term}[T.{labels[1]}]": 5}
    )


def test_a_lag_reads_a_row_whose_target_is_missing(run_command, write_csv):
    path = write_csv("x,y\n1,0\n2,2\n5,\n3,10\n4,6\n")
    actual = run_command("fit", path, "--formula", "y ~ lag(x)", "--missing", "drop", "--json").json
    assert (list(actual["coef"].values()), actual["dropped"]) == (approx([2]), 2)


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("id,x,y\na,0,1\nb,1,3\n", "--target y", "--features"),
        ("x,y\n0,1\n1,3\n", "--target y --features x,y", "both a target and a feature"),
        ("y\n1\n3\n", "--target y", "at least one feature"),
        ("x,y,w\n0,1,1\n1,3,-1\n", "--target y --weights w", "found -1 at row 2, column 'w'"),
        ("x,y\n0,1\n1,3\n", "--target y --cov HC0 --ridge 1", "without --ridge"),
        ("x;y\n1.200;1\n950;3\n", "--formula y~x", "--thousands ."),
        ("x,y,g\n0,1,a\n1,3,NA\n", "--target y --cluster g", "--keep-na"),
        ("x,y\n0,\n1,\n", "--target y --missing drop", "no rows remain"),
        ("g,y\n1.1,1\n1.10,3\n", "--formula y~C(g)", "'1.1' and '1.10' are the same number"),
        ("x,y,w\n0,1,0\n1,3,0\n", "--target y --weights w", "a weight of 0"),
        ("dose,y\n0,1\n1,3\n", "--formula y~does", "did you mean 'dose'?"),
        ("x,y\n0,1\n1,3\n", "--formula y~(x", "cannot parse the formula"),
        ("x,y\n1,\n2,3\n0,4\n", "--formula y~log(x) --missing drop", "-inf at row 3"),
        ("x,y\n7,1\n2,3\n0,4\n", "--formula y~log(x) --drop-rows 1", "-inf at row 3"),
        ("x,y\n0,1\n1,\n", "--target y", "at row 2, column 'y'; pass --missing drop"),
        ("x,,y\n0,0,1\n1,1,3\n", "--formula y~.", "column 2 has no name"),
    ],
)
def test_a_model_that_does_not_match_the_file_prints_one_error_line(
    run_command, write_csv, content, arguments, message
):
    assert message in run_command("fit", write_csv(content), *arguments.split()).error


@pytest.mark.parametrize(
    "case",
    [
        "crimtab_frequency",
        "iris_multi_output",
        "longley_ill_conditioned",
        "savings_unweighted",
        "stackloss_zero_weights",
        "states_weighted",
        "swiss_collinear",
        "warpbreaks_factors",
    ],
)
def test_a_formula_matches_r(run_command, reference, r_case, case):
    _, r = r_case(case)
    kind = {"precision": "--precision", "frequency": "--weights"}.get(r["weight_kind"])
    arguments = ["--formula", r["python_formula"], *([kind, r["weights"]] if kind else [])]
    actual = run_command("fit", reference / "r" / f"{case}.csv", *arguments, "--json").json
    assert list(actual["coef"]) == r["python_coef_names"][1:]
    assert actual["log_likelihood"] == approx((r["joint"] or r["outputs"][0])["loglik"], rel=1e-8)
    for key, r_key in (("estimate", "coef"), ("stderr", "stderr")):
        values = np.array(get_term_values(actual, key), float).reshape(len(actual["terms"]), -1)
        expected = np.array([output[r_key] for output in r["outputs"]], float).T
        identified = [stderr is not None for stderr in get_term_values(actual, "stderr")]
        assert sum(identified) == len(values) - 3 * (case == "swiss_collinear")
        assert values[identified] == approx(expected[identified], rel=1e-7)


def test_a_table_without_errors_omits_the_estimate_that_a_group_cannot_identify(
    run_command, write_csv
):
    path = write_csv("g,x,y,a\nu,0,1,0.5\nu,1,3,1\nu,2,5,1\nv,7,2,1\nv,7,4,1\nv,7,5,1\n")
    result = run_command("fit", path, "--target", "y", "--by", "g", "--weights", "a")
    slopes = [line.split()[-1] for line in result.stdout.splitlines() if " x " in line]
    assert (slopes, result.stderr) == (["2", "nan"], "")


def test_singular_noise_names_the_option_for_diagonal_noise(run_command, write_csv):
    path = write_csv("x,a,b\n0,1,0\n1,0,1\n2,1,0\n3,0,1\n4,0,1\n")
    result = run_command("fit", path, "--target", "a,b")
    assert "pass --noise diagonal" in result.stdout
    assert result.stderr.count("pass --noise diagonal") == 1


@pytest.mark.slow
def test_a_wide_file_has_standard_errors_only_with_a_prior(run_command, tmp_path):
    values = np.random.default_rng(0).normal(size=(6, 131))
    path, header = tmp_path / "wide.csv", ",".join(["y", *(f"x{i}" for i in range(130))])
    np.savetxt(path, values, delimiter=",", header=header, comments="")
    assert "no --ridge" in run_command("fit", path, "--target", "y").stdout
    document = run_command("fit", path, "--target", "y", "--ridge", 0.5, "--json").json
    centered = values[:, 1:] - values[:, 1:].mean(axis=0)
    covariance = document["noise_var"] * np.linalg.inv(centered.T @ centered + 3 * np.eye(130))
    actual = [term["stderr"] for term in document["terms"][1:]]
    assert actual == approx(np.sqrt(np.diag(covariance)))
