import os

import numpy as np
import pytest
import statsmodels.api as sm
from pytest import approx  # noqa: PT013

SOLVER_NAMES = ["gradient descent", "Newton", "Adam", "L-BFGS", "closed form"]


def test_every_solver_matches_ols_on_the_unaggregated_example_data(run_command):
    observations = sm.datasets.randhie.load_pandas().data
    observations["coinsurance"] = np.expm1(observations.lncoins).round()
    X = sm.add_constant(observations[["coinsurance", "idp", "hlthg", "hlthf", "hlthp"]])
    expected = sm.OLS(observations.mdvis, X).fit().params.tolist()
    solvers = run_command("compare", "--json").json["solvers"]
    assert list(solvers) == SOLVER_NAMES
    for name, actual in solvers.items():
        assert actual["status"] == "converged"
        assert actual["cross_check"]["ok"] is True
        assert (actual["steps"] > 0) == (name != "closed form")
        assert [actual["intercept"], *actual["coef"].values()] == approx(expected, rel=1e-7)


def test_the_example_prints_its_credit_its_weights_and_a_row_for_each_solver(run_command, tmp_path):
    result = run_command("compare", "--plot", tmp_path / "gap.svg")
    assert (result.status, result.stderr) == (0, "")
    for phrase in ("RAND Corporation", "'observations' contains precisions", "without weights"):
        assert phrase in result.stdout
    passed = [line.split("  ")[0] for line in result.stdout.splitlines() if line.endswith("passed")]
    assert passed == SOLVER_NAMES
    assert "L-BFGS" in (tmp_path / "gap.svg").read_text()


def test_a_solver_that_reaches_max_steps_is_a_result_with_no_estimates(run_command):
    solvers = run_command("compare", "--solvers", "Newton", "--max-steps", 2, "--json").json[
        "solvers"
    ]
    (actual,) = solvers.values()
    assert (actual["status"], actual["steps"], actual["cross_check"]) == ("max steps", 2, None)
    assert set(actual["coef"].values()) == {None}


@pytest.mark.parametrize(
    ("name", "message"), [("gap.txt", ".png"), ("no/gap.png", "does not exist")]
)
def test_a_plot_that_cannot_be_saved_is_rejected(run_command, tmp_path, name, message):
    assert message in run_command("compare", "--plot", tmp_path / name).error


@pytest.mark.slow
def test_a_weighted_file_matches_r(run_command, reference, r_case):
    _, r = r_case("states_weighted")
    roles = "--target", *r["responses"], "--features", ",".join(r["features"])
    path, (expected,) = reference / "r" / "states_weighted.csv", r["outputs"]
    arguments = *roles, "--precision", "Population", "--solvers", "newton", "--json"
    document = run_command("compare", path, *arguments).json
    for actual in (document, document["solvers"]["Newton"]):
        assert [actual["intercept"], *actual["coef"].values()] == approx(expected["coef"], rel=1e-8)
        assert actual["log_likelihood"] == approx(expected["loglik"], rel=1e-8)


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_a_plot_never_replaces_the_input(run_command, line_csv, tmp_path, create_link):
    create_link(line_csv, tmp_path / "gap.svg")
    result = run_command("compare", line_csv, "--target", "y", "--plot", tmp_path / "gap.svg")
    assert "would overwrite the input" in result.error


def test_a_failed_write_keeps_the_previous_plot(run_command, tmp_path, monkeypatch):
    def fail_to_replace(*_):
        raise OSError("no space left")

    path = tmp_path / "gap.svg"
    path.write_text("previous")
    monkeypatch.setattr(os, "replace", fail_to_replace)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, file, **__: file.write(b"<"))
    assert "no space left" in run_command("compare", "--solvers", "newton", "--plot", path).error
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "previous"


def test_sweep_compares_at_a_rate_that_beats_its_neighbours(run_command):
    def run_descent(*options):
        document = run_command("compare", "--solvers", "gd", "--json", *options).json
        return document["solvers"]["gradient descent"]

    tuned = run_descent("--sweep")
    assert tuned["cross_check"]["ok"] is True
    assert run_descent("--learning-rate", tuned["learning_rate"])["steps"] == tuned["steps"]
    for factor in (10**-0.25, 10**0.25):
        neighbour = run_descent("--learning-rate", factor * tuned["learning_rate"])
        assert neighbour["status"] != "converged" or neighbour["steps"] > tuned["steps"]
    assert "learning rate" in run_command("compare", "--solvers", "gd", "--sweep").stdout


@pytest.mark.parametrize("options", [("--learning-rate", 0.1), ("--solvers", "newton")])
def test_sweep_requires_a_rate_to_tune(run_command, options):
    result = run_command("compare", "--sweep", *options)
    assert (result.status, "--sweep" in result.error) == (2, True)
