import pickle

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.regression.rolling import RollingWLS

import jaxreg
from jaxreg import Status

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.RankWarning")

ROW_COUNT = 700
SHORT_WINDOW, BLOCK_WINDOW, LONG_WINDOW = 12, 50, 530  # the last contains whole blocks of rows
X, y, weights, _ = jaxreg.make_problem(ROW_COUNT, 2)


def list_window_rows(row, window, half_life=None, groups=None):
    """Return the indices of the rows in one window, and the factors of their weights."""
    rows = (
        np.arange(row + 1) if groups is None else np.flatnonzero(groups[: row + 1] == groups[row])
    )
    rows = rows[-window:] if window else rows
    return rows, 0.5 ** (np.arange(len(rows))[::-1] / (half_life or np.inf))


def check_windows(
    X, y, weights, window=None, half_life=None, groups=None, rtol=1e-10, stride=1, **options
):
    """Compare every `stride`-th window with `fit` on its rows."""
    series = {"window": window, "half_life": half_life, "groups": groups}
    fits = jaxreg.fit_rolling(X, y, weights, **series, **options)
    precision = options.pop("precision", None)
    min_rows = options.pop("min_rows", X.shape[1] + options.get("intercept", True))
    is_active = (weights != 0) & (precision is None or precision != 0)
    is_valid = np.isfinite(np.column_stack([X, y, weights])).all(1) & (weights >= 0)
    for row in range(0, len(y), stride):
        rows, factors = list_window_rows(row, **series)
        flags = Status.NO_DATA * (is_active[rows].sum() < min_rows)
        flags |= Status.INVALID_DATA * (is_active & ~is_valid)[rows].any()
        if flags:
            assert fits.status[row] == flags
            assert np.isnan(fits.coef[row]).all()
            continue
        own_precision = None if precision is None else precision[rows]
        data = X[rows], y[rows], weights[rows] * factors
        expected = jaxreg.fit(*data, precision=own_precision, **options)
        assert (fits.status[row], fits.rank[row]) == (expected.status, expected.rank)
        for name in ("coef", "intercept", "noise_var", "log_likelihood"):
            values = getattr(expected, name)
            scale = np.abs(values).max(where=np.isfinite(values), initial=0)
            scale += np.abs(data[1][is_active[rows]]).max() * (name == "intercept")
            scale += len(rows) * (name == "log_likelihood")
            assert_allclose(getattr(fits, name)[row], values, 0, rtol * scale, err_msg=name)
    return fits


@hypothesis.settings(max_examples=12)
@hypothesis.given(
    st.integers(0, 2**32 - 1),
    st.sampled_from([SHORT_WINDOW, LONG_WINDOW, None]),
    st.sampled_from([1, 2, 40]),
)
def test_every_window_equals_fit_on_its_rows(seed, window, group_count):
    rng = np.random.default_rng(seed)
    X, y, weights, _ = jaxreg.make_problem(ROW_COUNT, 2, seed=seed)
    weights[rng.random(ROW_COUNT) < rng.choice([0, 0.1, 0.6])] = 0
    X[(weights == 0) & (rng.random(ROW_COUNT) < 0.5)] = np.nan
    for array, value in [(X, np.nan), (y, np.inf), (weights, -1), (weights, np.nan)]:
        array[rng.integers(4 * ROW_COUNT, size=1) == np.arange(ROW_COUNT)] = value
    check_windows(X, y, weights, window, groups=rng.integers(group_count, size=ROW_COUNT))


@pytest.mark.parametrize("window", [None, SHORT_WINDOW])
def test_half_life_halves_the_weights_within_each_group(window):
    groups = (np.arange(ROW_COUNT) % 5 == 0).astype(int)
    fits = check_windows(X, y, np.ones(ROW_COUNT), window, 20.0, groups, stride=3)
    with pytest.raises(jaxreg.InputError, match="weights_are"):
        jaxreg.infer(fits)
    row = ROW_COUNT - 1
    expected_count = list_window_rows(row, window, 20.0, groups)[1].sum()
    assert_allclose(jaxreg.infer(fits[row], weights_are="counts").nobs, expected_count)


@pytest.mark.parametrize("value", [np.nan, 1e15, 1e300])
@pytest.mark.parametrize("row", [300, 317])  # the first row of a block, and another
def test_an_extreme_value_changes_only_the_windows_that_contain_it(value, row):
    changed_X = X.copy()
    changed_X[row, 0] = value
    fits = check_windows(changed_X, y, weights, BLOCK_WINDOW, stride=7)
    expected = jaxreg.fit_rolling(X, y, weights, window=BLOCK_WINDOW)
    is_outside = (np.arange(ROW_COUNT) < row) | (np.arange(ROW_COUNT) >= row + BLOCK_WINDOW)
    assert_array_equal(fits.coef[is_outside], expected.coef[is_outside])


@pytest.mark.parametrize("window", [BLOCK_WINDOW, LONG_WINDOW])
def test_a_drifting_mean_costs_no_digits(window):
    drifting = X + [1e8, 0] * np.linspace(0, 1, ROW_COUNT)[:, None] + [0, 1e8]
    check_windows(drifting, drifting @ [1, 2] + y, weights, window, rtol=1e-12, stride=7)


def test_an_ill_conditioned_window_is_refined():
    nearly_collinear = np.column_stack([X[:, 0], X[:, 0] + 1e-11 * X[:, 1]])
    check_windows(nearly_collinear, y, weights, BLOCK_WINDOW, rtol=1e-13, stride=7)


def test_only_windows_with_a_constant_dummy_are_flagged():
    dummy = np.isin(np.arange(ROW_COUNT), [1, 200, 420])
    design = np.column_stack([X[:, 0], dummy])
    with pytest.warns(jaxreg.RankWarning, match="549 of 700") as warnings:
        jaxreg.fit_rolling(design, y, weights, window=BLOCK_WINDOW)
    assert len(warnings) == 1
    fits = check_windows(design, y, weights, BLOCK_WINDOW, stride=3)
    has_dummy = np.convolve(dummy, np.ones(BLOCK_WINDOW))[:ROW_COUNT] > 0
    assert_array_equal(fits.ok[2:], has_dummy[2:])


def test_windows_and_their_tables_match_statsmodels():
    index = pd.date_range("2020-01-01", periods=ROW_COUNT, name="date")
    frame = pd.DataFrame(X, index, ["a", "b"])
    arguments = frame, pd.Series(y, index), np.ones(ROW_COUNT)
    options = {"window": SHORT_WINDOW, "min_rows": SHORT_WINDOW}
    fits = jaxreg.fit_rolling(*arguments, precision=weights, **options)
    expected = RollingWLS(y, sm.add_constant(X), SHORT_WINDOW, weights=weights).fit(reset=1)
    table = jaxreg.infer(pickle.loads(pickle.dumps(fits))).to_frame()
    assert_allclose(table["estimate"], expected.params.ravel(), 1e-8)
    assert_allclose(table["stderr"], expected.bse.ravel(), 1e-8)
    assert_array_equal(table["date"], index.repeat(3))
    assert list(table["term"][:3]) == ["intercept", "a", "b"]
    with pytest.raises(jaxreg.InputError, match="came from fit_rolling"):
        jaxreg.infer(fits, *arguments, precision=weights, cov="HC1")


def test_a_group_of_several_columns_is_found_by_its_label():
    groups = pd.DataFrame({"firm": np.arange(ROW_COUNT) % 3, "side": list("ab") * (ROW_COUNT // 2)})
    fits = jaxreg.fit_rolling(X, y, weights, window=SHORT_WINDOW, groups=groups)
    expected = jaxreg.fit_rolling(X[1::6], y[1::6], weights[1::6], window=SHORT_WINDOW)
    assert_allclose(fits.get_group((1, "b")).coef, expected.coef, 1e-10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"window": 0}, "window must be an integer number of rows, at least 1, not 0"),
        ({"window": 2.5}, "window must be an integer"),
        ({"window": "30D"}, "window must be an integer"),
        ({"window": 5, "min_rows": 6}, "from 0 to window=5"),
        ({"half_life": 0}, "half_life must be a positive number"),
        ({"half_life": np.nan}, "half_life must be a positive number"),
        ({"half_life": [1, 2]}, "half_life must have shape"),
        ({"groups": [1, 2]}, "one label per row"),
        ({"noise": jaxreg.LogLinearNoise(X)}, "LogLinearNoise needs the rows"),
        ({"X": X[:0], "y": y[:0]}, "X has no rows"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(jaxreg.InputError, match=message):
        jaxreg.fit_rolling(**{"X": X, "y": y} | arguments)


Y = np.column_stack([y, X[:, 0] ** 2])
MODELS = {
    "precision": (y, {"precision": np.where(np.arange(ROW_COUNT) % 4, weights[::-1], 0)}),
    "no intercept": (y, {"intercept": False}),
    "ridge": (y, {"prior": jaxreg.Ridge(0.3), "min_rows": 1}),
    "Newton": (y, {"solver": jaxreg.Newton(), "min_rows": 6, "rtol": 1e-6}),
    "full noise": (Y, {"min_rows": 6}),
    "diagonal noise": (Y, {"noise": "diagonal"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_keywords_of_fit_apply_to_each_window(name):
    targets, options = MODELS[name]
    check_windows(X, targets, weights, SHORT_WINDOW, stride=5, **options)


@pytest.mark.slow
def test_large_integers_and_float32_keep_their_digits():
    times = np.column_stack([2**60 + 3 * np.arange(ROW_COUNT), np.arange(ROW_COUNT) % 7])
    check_windows(times, y, weights, SHORT_WINDOW, stride=9)
    single = (array.astype(np.float32) for array in (X + 1000, y, weights))
    assert check_windows(*single, SHORT_WINDOW, rtol=1e-6, stride=9).coef.dtype == np.float32


@pytest.mark.slow
def test_jit_and_vmap_give_the_results_of_numpy_at_every_level():
    designs = np.stack([X, X + 1e5 * np.linspace(0, 1, ROW_COUNT)[:, None]]).astype(np.float32)
    designs[0, 100] = np.nan
    targets, groups = y.astype(np.float32), np.arange(ROW_COUNT) % 9 == 0

    def fit_series(X):
        return jaxreg.fit_rolling(X, targets, window=LONG_WINDOW, half_life=300, groups=groups)

    for design, fits in zip(designs, jax.jit(jax.vmap(fit_series))(designs), strict=True):
        expected = fit_series(design)
        assert_array_equal(fits.status, expected.status)
        assert_allclose(fits.coef, expected.coef, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("window", [SHORT_WINDOW, None])
def test_gradients_match_those_of_the_normal_equations(x64, window):
    groups, rows = np.arange(ROW_COUNT) % 4 == 0, [80, 333, 699]
    masked_weights = np.where(np.arange(ROW_COUNT) % 10 == 3, 0, weights)
    invalid_X = np.where(np.arange(ROW_COUNT)[:, None] == 400, np.nan, X)  # in no selected window

    def compute_loss(X, y, weights, half_life):
        fits = jaxreg.fit_rolling(X, y, weights, window=window, half_life=half_life, groups=groups)
        return sum(fits.coef[i].prod() + fits.intercept[i] + fits.noise_var[i] for i in rows)

    def compute_expected_loss(X, y, weights, half_life):
        total = 0
        for row in rows:
            indices, _ = list_window_rows(row, window, groups=groups)
            counts = weights[indices] * 0.5 ** (np.arange(len(indices))[::-1] / half_life)
            design = jnp.column_stack([np.ones(len(indices)), X[indices]])
            terms = jnp.linalg.solve(design.T * counts @ design, design.T * counts @ y[indices])
            squares = counts @ (y[indices] - design @ terms) ** 2
            total += terms[1:].prod() + terms[0] + squares / counts.sum()
        return total

    actual, expected = (
        jax.jit(jax.grad(loss, range(4)))(invalid_X, y, masked_weights, 150.0)
        for loss in (compute_loss, compute_expected_loss)
    )
    for actual_gradient, expected_gradient in zip(actual, expected, strict=True):
        assert_allclose(actual_gradient, expected_gradient, 1e-8, 1e-11, equal_nan=False)
