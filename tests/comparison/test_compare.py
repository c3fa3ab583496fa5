import dataclasses
import io

import jax
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import ClosedForm, GradientDescent, Newton, Optax, Status

X, y, weights = DATA = jaxreg.make_problem(40, 2, condition=3).data
ADAM = Optax(optax.adam, learning_rate=0.05)
LEARNING_RATES = [0.01, 0.3, 1e4]


def solve_least_squares(X, y, weights):
    """Return the slopes followed by the intercept."""
    sqrt_weights = np.sqrt(weights)
    return np.linalg.lstsq(
        np.column_stack([X, np.ones(len(y))]) * sqrt_weights[:, None], y * sqrt_weights
    )[0]


def to_frame(comparison):
    return pd.DataFrame(comparison.columns).set_index("solver")


@pytest.fixture(scope="module")
def default_comparison():
    return jaxreg.compare(*DATA)


@pytest.fixture(scope="module")
def batch():
    return jaxreg.make_problem(40, 2, batch=3, seed=1)


@pytest.fixture(scope="module")
def sweep_comparison(batch):
    invalid_y = batch.y.copy()
    invalid_y[2, 5] = np.nan
    solvers = {"descent": GradientDescent(learning_rate=LEARNING_RATES)}
    return jaxreg.compare(batch.X, invalid_y, batch.weights, solvers=solvers, steps=400, in_axes=0)


@pytest.fixture
def ax():
    return Figure().subplots()


def test_default_solvers_converge_to_least_squares_and_pass_cross_check(default_comparison):
    assert list(default_comparison.fits) == [
        "closed form",
        "gradient descent",
        "Newton",
        "Adam",
        "L-BFGS",
    ]
    assert default_comparison.columns["status"] == ["converged"] * 5
    for fit in default_comparison.fits.values():
        assert_allclose([*fit.coef, fit.intercept], solve_least_squares(*DATA), atol=1e-10)
        assert jaxreg.cross_check(fit, *DATA).ok


def test_step_counts_match_fit_and_evaluations_include_the_line_search(default_comparison):
    fit = jaxreg.fit(*DATA, solver=Newton(coordinates="standardized"))
    table = to_frame(default_comparison)
    assert table.steps["Newton"] == default_comparison.fits["Newton"].steps == fit.steps
    assert default_comparison.traces["Newton"].steps[-1] == 2 * fit.steps
    assert table.evaluations["Adam"] == table.steps["Adam"]
    assert table.evaluations["L-BFGS"] >= 2 * table.steps["L-BFGS"]


def test_instability_after_convergence_appears_in_the_final_error():
    unstable_later = optax.sgd(optax.piecewise_constant_schedule(0.3, {100: 20}))
    comparison = jaxreg.compare(*DATA, solvers={"a": unstable_later}, steps=115, tol=1e-3)
    row = to_frame(comparison).loc["a"]
    assert (row.status, comparison.fits["a"].steps) == ("converged", row.steps)
    assert row.error < 1e-3 < 0.1 < row["final error"]


def test_table_lists_coordinates_and_cost_and_escapes_names():
    solvers = {"<b>\x1b": ADAM, "own": dataclasses.replace(ADAM, coordinates="standardized")}
    comparison = jaxreg.compare(*DATA, solvers=solvers, coordinates="raw", steps=5)
    first, second = (line.split() for line in str(comparison).splitlines()[2:4])
    assert [first[0], *first[-2:], second[-2]] == [r"<b>\x1b", "raw", "factor", "standardized"]
    assert "&lt;b&gt;" in comparison._repr_html_()
    assert pl.DataFrame(comparison.columns)["solver"].to_list() == list(solvers)


def test_unconverged_solver_returns_nan_estimates():
    step_limited = dataclasses.replace(ADAM, max_steps=4)
    comparison = jaxreg.compare(*DATA, solvers={"short": step_limited}, steps=100)
    fit = comparison.fits["short"]
    assert (fit.status, fit.steps) == (Status.MAX_STEPS, 4)
    assert np.isnan(fit.coef).all()
    assert_allclose(fit.last_iterate.coef, comparison.traces["short"].params.coef[4])


def test_exact_fit_takes_no_steps():
    comparison = jaxreg.compare(X, 1 + X @ [2, 3], weights, solvers={"Adam": ADAM})
    assert to_frame(comparison).loc["Adam", ["status", "steps", "error"]].tolist() == [
        "exact fit",
        0,
        0,
    ]
    assert_allclose(comparison.fits["Adam"].coef, [2, 3])


@pytest.mark.slow
def test_batch_with_shared_rows_matches_single_traces():
    options = {"solver": GradientDescent(learning_rate=LEARNING_RATES), "steps": 9}
    batch_trace = jaxreg.trace(X, np.column_stack([y, y**2]), weights, in_axes={"y": 1}, **options)
    single_trace = jaxreg.trace(
        X, y**2, weights, solver=GradientDescent(learning_rate=0.3), steps=9
    )
    assert batch_trace.axes == ("problem", "learning rate")
    assert_allclose(batch_trace.params.coef[1, 1], single_trace.params.coef)


def test_batched_sweep_reports_one_status_per_run(sweep_comparison, batch):
    table = pd.DataFrame(sweep_comparison.columns)
    assert table["problem"].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert table["learning rate"].tolist() == LEARNING_RATES * 3
    assert (
        table.status.tolist() == ["max steps", "converged", "diverged"] * 2 + ["invalid data"] * 3
    )
    assert "diverged (2/3); invalid data (1/3)" in str(sweep_comparison)
    for i in range(2):
        expected = solve_least_squares(*(array[i] for array in batch.data))
        assert_allclose(sweep_comparison.fits["descent"].coef[i, 1], expected[:2], atol=1e-10)


@pytest.mark.slow
def test_zero_initialization_converges_to_a_local_minimum():
    model = {"intercept": False, "prior": jaxreg.GaussianPrior(4.0)}
    solvers = {"exact": ClosedForm(), "Adam": ADAM}
    comparison = jaxreg.compare(np.ones(4), [9.9, 10.1, 9.9, 10.1], solvers=solvers, **model)
    assert comparison.columns["status"] == ["converged", "local minimum"]
    assert comparison.fits["Adam"].status == Status.LOCAL_MINIMUM
    assert_allclose([fit.coef[0] for fit in comparison.fits.values()], [9.9937, 2], atol=1e-3)


@pytest.mark.slow
def test_log_linear_noise_counts_row_passes_and_converges():
    z = X[:, 0]
    solvers = {"descent": GradientDescent(learning_rate=0.3)}
    comparison = jaxreg.compare(*DATA, solvers=solvers, noise=jaxreg.LogLinearNoise(z))
    run, row = comparison.traces["descent"], to_frame(comparison).loc["descent"]
    params = jax.tree.map(lambda array: array[run.arrival], run.params)
    precision = np.exp(-params.log_var - params.gamma * z)
    excess = weights * (precision * (y - X @ params.coef - params.intercept) ** 2 - 1)
    assert_allclose([excess.sum(), excess @ z], 0, atol=1e-7)
    assert_allclose(params.coef, solve_least_squares(X, y, weights * precision)[:2])
    assert run.gap[run.arrival] < 1e-20
    assert (row.cost, row.passes) == ("rows", row.steps)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"solvers": [ADAM]}, "solvers.*dict"),
        ({"solvers": {"a": "adam"}}, "solver.*adam"),
        ({"coordinates": "polar"}, "coordinates.*polar"),
        ({"tol": -1}, "tol.*-1"),
        (
            {"solvers": {"a": ClosedForm()}, "noise": jaxreg.LogLinearNoise(y)},
            "LogLinearNoise.*[Cc]losed",
        ),
    ],
)
def test_invalid_argument_raises_value_error(keywords, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.compare(*DATA, **keywords)


@pytest.mark.parametrize("cost", ["steps", "evaluations", "time"])
def test_plot_shows_the_gap_against_the_tabulated_cost(default_comparison, ax, cost):
    assert default_comparison.plot(cost, ax=ax) is ax
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list(
        default_comparison.traces
    )
    expected_costs = to_frame(default_comparison)[cost.replace("time", "seconds")]
    for line, (name, run) in zip(ax.lines, default_comparison.traces.items(), strict=True):
        assert_allclose(line.get_xdata()[run.arrival], expected_costs[name])
        assert_array_equal(line.get_ydata()[: run.arrival], run.gap[: run.arrival])


def test_batch_plot_shows_median_band_and_divergence_markers(sweep_comparison, ax):
    gap = sweep_comparison.traces["descent"].gap
    curve, divergence_markers = sweep_comparison.plot_sweep(ax=ax).lines
    assert curve.get_ydata()[0] == gap[:2, 0, -1].max()  # the invalid problem ranks last
    assert divergence_markers.get_xdata().tolist() == [1e4]
    assert len(sweep_comparison.plot(ax=Figure().subplots()).collections) == len(LEARNING_RATES)


def test_path_plot_shows_objective_contours_and_escapes_names(ax):
    name = r"_$\unknown$"
    frame = pd.DataFrame(X, columns=["a", name])
    comparison = jaxreg.compare(frame, y, weights, solvers={name: ADAM})
    comparison.plot_paths(name, ax=ax).figure.savefig(io.BytesIO())
    assert ax.get_legend().get_texts()[0].get_text() == name
    assert_array_equal(ax.lines[0].get_xdata(), comparison.traces[name].params.coef[:, 1])

    def compute_objective(coef, log_var):
        residuals = y - X @ [optimum[0], coef]
        variance = np.cov(residuals, aweights=weights, bias=True)
        return (log_var + variance / np.exp(log_var)) / 2

    optimum, contours = solve_least_squares(*DATA), ax.collections[0]
    minimum = compute_objective(optimum[1], comparison.traces[name].optimum.log_var)
    gaps = [compute_objective(*vertex) - minimum for vertex in contours.get_paths()[8].vertices]
    assert_allclose(gaps, contours.levels[8], rtol=1e-2)


def test_inapplicable_plot_raises_value_error(default_comparison, sweep_comparison):
    with pytest.raises(ValueError, match="learning_rate"):
        default_comparison.plot_sweep()
    with pytest.raises(ValueError, match=r"(one|single) problem"):
        sweep_comparison.plot_paths()
    with pytest.raises(ValueError, match=r"x .*time"):
        default_comparison.traces["Adam"].plot("time")
