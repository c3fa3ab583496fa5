import dataclasses
import io
import pickle
import warnings

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import ClosedForm, GradientDescent, MiniBatch, Status
from jaxreg.comparison.run_axes import compute_quantile
from jaxreg.comparison.tuning import find_best_rates

DATA = jaxreg.make_problem(40, 2, condition=3).data
BATCH = jaxreg.make_problem(40, 2, batch=3, seed=1)
RATES = np.array([0.3, 1e4, 0.01])
NAN, INF = np.nan, np.inf


def compare_batch(rates, y=BATCH.y, steps=400, **solvers):
    solvers = {"descent": GradientDescent(learning_rate=rates)} | solvers
    return jaxreg.compare(BATCH.X, y, BATCH.weights, solvers=solvers, steps=steps, in_axes=0)


@pytest.fixture(scope="module")
def sweep():
    """Each problem has another best rate: the targets' noise sets the curvature."""
    residuals = BATCH.y - np.matvec(BATCH.X, BATCH.truth.coef)
    y = BATCH.y + residuals * np.array([[10], [-0.5], [0]])
    slow = GradientDescent(learning_rate=0.2)
    return compare_batch(np.array([0.7, 0.05, 1e4]), y, slow=slow, exact=ClosedForm())


@pytest.fixture(scope="module")
def tuned(sweep):
    with warnings.catch_warnings(action="ignore"):
        return sweep.select_best_rates()


@pytest.fixture(scope="module")
def seeded_trace():
    keys = jax.random.split(jax.random.key(0), 4)
    solver = MiniBatch(GradientDescent(learning_rate=RATES), 8, keys)
    return jaxreg.trace(*DATA, solver=solver, steps=5, every=2)


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_quantile_matches_numpy_and_orders_nan_last():
    values = np.random.default_rng(0).normal(size=(6, 3))
    for fraction in (0.1, 0.5, 1):
        assert_allclose(compute_quantile(values, fraction), np.quantile(values, fraction, axis=0))
    assert compute_quantile(np.array([NAN, 1, INF, 2, 3]), 0.5) == 3


@pytest.mark.parametrize(
    ("stop_indices", "final_gaps", "expected"),
    [
        ([[1, 1, -1, -1], [2, 2, 2, -1], [3, 3, 3, 3]], [[0], [1], [0]], 1),
        ([[-1], [-1], [3]], [[0], [0], [NAN]], 2),
        ([[-1]], [[NAN], [5], [7]], 1),
        ([[-1]], [[NAN], [INF], [NAN]], 1),
        ([[-1]], [[0, 0, 9, 9], [4, 4, 4, NAN], [0, 0, NAN, NAN]], 1),
        ([[2]], [[3], [1], [2]], 1),
        ([[-1]], [[NAN]], 2),
    ],
)
def test_best_rate_has_the_fewest_median_steps_then_the_least_gap(
    seeded_trace, stop_indices, final_gaps, expected
):
    stop_index = np.broadcast_to(stop_indices, (3, 4))
    trace = dataclasses.replace(
        seeded_trace,
        stop_index=stop_index % 4,
        arrival=np.where(stop_index < 0, -1, seeded_trace.steps[stop_index]),
        gap=np.broadcast_to(np.array(final_gaps, float)[..., None], (3, 4, 4)),
    )
    assert find_best_rates(trace) == expected


def test_a_local_minimum_does_not_count_as_convergence(seeded_trace):
    stop_index = np.broadcast_to([[1], [2], [3]], (3, 4))
    status = np.where(stop_index == 1, Status.LOCAL_MINIMUM.value, 0)
    arrival = seeded_trace.steps[stop_index]
    trace = dataclasses.replace(seeded_trace, stop_index=stop_index, arrival=arrival, status=status)
    assert find_best_rates(trace) == 1


def test_each_problem_keeps_the_whole_run_of_its_best_rate(sweep, tuned):
    runs = pd.DataFrame(sweep.columns).query("solver == 'descent'")
    expected = runs.sort_values(["steps", "final gap"]).query("status != 'diverged'")
    expected = expected.groupby("problem").head(1).sort_values("problem")
    actual = pd.DataFrame(tuned.columns).query("solver == 'descent'")
    assert actual["learning rate"].nunique() > 1
    assert actual[runs.columns].to_dict("list") == expected.to_dict("list")
    whole, best = sweep.traces["descent"], tuned.traces["descent"]
    assert best.axes == ("problem",)
    for problem, rate_index in enumerate(expected.index % 3):
        assert_array_equal(best.params.coef[problem], whole.params.coef[problem, rate_index])
        assert_array_equal(
            tuned.fits["descent"].coef[problem], sweep.fits["descent"].coef[problem, rate_index]
        )
    assert tuned.table.columns["solver"] == ["descent", "slow", "exact"]
    assert tuned.traces["slow"] is sweep.traces["slow"]
    assert str(pickle.loads(pickle.dumps(tuned)).select_best_rates()) == str(tuned)


@pytest.mark.parametrize(
    ("rates", "edge", "best"),
    [([1e-3, 1e-2, 1e-4], "largest", 0.01), ([1e5, 0.3, 1e4], "smallest", 0.3)],
)
def test_a_best_rate_at_the_grid_edge_is_reported_for_valid_problems(rates, edge, best):
    y = BATCH.y * np.array([[1], [NAN], [1]])
    message = f"'descent' on 2 of 3 problems is at the edge of the grid: {best} is the {edge}"
    with pytest.warns(UserWarning, match=message) as caught:
        tuned = compare_batch(rates, y).select_best_rates()
    assert [warning.filename for warning in caught] == [__file__]
    assert message in str(tuned)
    assert tuned.columns["grid edge"] == [edge, None, edge]


@pytest.mark.filterwarnings("error")
def test_an_interior_best_rate_is_not_reported():
    tuned = compare_batch([0.1, 1e4, 0.01]).select_best_rates()
    assert tuned.columns["learning rate"] == [0.1] * 3
    assert "edge" not in str(tuned)


def test_trace_columns_have_one_row_per_run_and_recorded_step(seeded_trace, tuned):
    frame = pd.DataFrame(seeded_trace.columns).set_index(["learning rate", "seed", "steps"])
    assert frame.index.is_unique
    assert len(frame) == 3 * 4 * 4
    assert frame.loc[(0.01, 1, 5), "gap"] == seeded_trace.gap[2, 1, -1]
    assert frame.loc[(0.3, 3, 4), "passes"] == pytest.approx(4 * 8 / 40)
    best = tuned.traces["descent"]
    rates = pd.DataFrame(best.columns).groupby("problem")["learning rate"].unique()
    assert_array_equal(np.concatenate(rates), best.learning_rate)


def test_columns_and_plot_accept_the_axes_of_a_vmapped_trace(seeded_trace, ax):
    stacked = jax.tree.map(lambda leaf: np.stack([leaf, 2 * leaf]), seeded_trace)
    frame = pd.DataFrame(stacked.columns).groupby("vmap axis 0")
    assert frame["steps"].max().tolist() == [5, 10]
    assert frame["learning rate"].min().tolist() == [0.01, 0.02]
    expected = np.median(stacked.gap[:, 0], axis=(0, 1))
    assert_allclose(stacked.plot(ax=ax).lines[0].get_ydata(), expected)


@pytest.mark.filterwarnings("ignore:.*edge of the grid")
@pytest.mark.parametrize("cost", ["steps", "time"])
def test_profile_is_the_fraction_of_problems_within_a_ratio_of_the_best(sweep, tuned, ax, cost):
    frame = pd.DataFrame(tuned.columns).query("solver != 'exact'")
    frame["cost"] = frame[cost.replace("time", "seconds")].where(frame.status == "converged", INF)
    costs = frame.pivot(index="problem", columns="solver", values="cost")
    ratios = costs.div(costs.min(axis=1), axis=0)
    assert not np.isfinite(costs).all(axis=None)
    lines = sweep.plot_profile(cost, ax=ax).lines
    assert [line.get_label() for line in lines] == ["descent", "slow"]
    for line in lines:
        own = ratios[line.get_label()]
        assert set(own[np.isfinite(own)]) | {1} <= set(line.get_xdata())
        assert_allclose(line.get_ydata(), [(own <= tau).mean() for tau in line.get_xdata()])


def test_profile_omits_invalid_problems(ax):
    comparison = compare_batch(RATES, BATCH.y * np.array([[1], [1], [NAN]]))
    assert comparison.plot_profile(ax=ax).lines[0].get_ydata().tolist() == [1, 1]
    assert "(of 2)" in ax.get_ylabel()


def test_panels_show_each_problem_on_a_common_scale(tuned):
    axes = tuned.plot(panels=["a", "b", "c"])
    axes[0].figure.savefig(io.BytesIO())
    assert [ax.get_title() for ax in axes] == ["a", "b", "c"]
    assert len({ax.get_ylim() for ax in axes}) == 1
    for ax, gap in zip(axes, tuned.traces["slow"].gap, strict=True):
        assert_array_equal(ax.lines[1].get_ydata()[:20], gap[:20])
    given = Figure().subplots(3)
    assert list(tuned.traces["slow"].plot(panels=True, ax=given)) == list(given)


def test_a_sweep_has_a_logarithmic_colour_bar_and_no_legend_entries(sweep, seeded_trace, ax):
    seeded_trace.plot(ax=ax)
    (_, color_bar) = ax.figure.axes
    assert ax.get_legend() is None
    assert (color_bar.get_ylabel(), color_bar.get_yscale()) == ("learning rate", "log")
    expected = plt.colormaps["viridis"](np.log(RATES / 0.01) / np.log(1e6))
    assert_allclose([line.get_color() for line in ax.lines], expected)
    mixed = sweep.plot()
    assert [text.get_text() for text in mixed.get_legend().get_texts()] == ["slow"]
    assert mixed.figure.axes[1].get_ylabel() == "descent learning rate"


@pytest.mark.parametrize("method", ["plot", "plot_profile"])
def test_the_legend_of_a_new_figure_is_outside_the_axes(tuned, method):
    ax = getattr(tuned, method)()
    ax.figure.draw_without_rendering()
    legend = ax.get_legend().get_window_extent()
    assert 0 <= legend.y0 < legend.y1 < ax.xaxis.label.get_window_extent().y0


@pytest.mark.parametrize("y", ["steps", "gap"])
def test_a_sweep_in_which_every_run_diverges_is_drawn_with_a_message(ax, y):
    compare_batch([1e9, 1e10, 1e11]).plot_sweep(y, ax=ax).figure.savefig(io.BytesIO())
    assert ax.texts[0].get_text().startswith("most runs")
    assert ax.get_xlim()[0] < 1e9 < 1e11 < ax.get_xlim()[1]


def test_colour_bars_do_not_overlap_the_axes_in_a_tight_layout(seeded_trace):
    ax = seeded_trace.plot(ax=Figure(layout="tight").subplots())
    ax.figure.draw_without_rendering()
    assert ax.bbox.x1 < ax.figure.axes[1].bbox.x0


def test_a_second_trace_on_the_same_axes_has_its_own_colour_and_range(tuned, ax):
    trace = tuned.traces["slow"]
    dataclasses.replace(trace, steps=3 * trace.steps).plot(ax=trace.plot(ax=ax))
    assert ax.lines[0].get_color() != ax.lines[1].get_color()
    assert ax.get_xlim()[1] >= 1200


def test_paths_start_at_each_element_of_a_batched_init(ax):
    starts = np.array([[-3.0, 2], [4, 1], [0, 3]])
    init = jaxreg.Params(starts[:, [0, 0]], np.zeros(3), starts[:, 1])
    solvers = {"descent": GradientDescent(learning_rate=0.2)}
    comparison = jaxreg.compare(*DATA, solvers=solvers, steps=400, init=init, in_axes={"init": 0})
    *paths, start_markers, _ = comparison.plot_paths(ax=ax).lines
    fit = jaxreg.fit(*DATA)
    assert_allclose([path.get_xydata()[0] for path in paths], starts, atol=1e-12)
    assert_allclose(start_markers.get_xydata(), starts, atol=1e-12)
    for path in paths:
        assert_allclose(path.get_xydata()[-1], [fit.coef[0], np.log(fit.noise_var)], atol=1e-6)
    assert all(ax.viewLim.contains(*start) for start in starts)


@pytest.mark.parametrize(
    ("method", "keywords", "message"),
    [
        ("plot", {"panels": ["a"]}, "panels.*3 titles"),
        ("plot", {"panels": "abc"}, "panels.*3 titles"),
        ("plot", {"panels": True, "ax": Figure().subplots()}, "ax must contain 3"),
        ("plot_profile", {"cost": "gap"}, "cost.*'gap'"),
        ("plot_profile", {"cost": "passes"}, "passes.*'descent'"),
    ],
)
def test_invalid_plot_argument_raises_value_error(tuned, method, keywords, message):
    with pytest.raises(ValueError, match=message):
        getattr(tuned, method)(**keywords)
