import pickle
from decimal import Decimal

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg.fitting.frames import extract_values

COLUMNS = {
    "x": [0.0, 1, 2, 3, 4, 5, 6, 7],
    "z": [1.0, 0, 0, 1, 0, 1, 1, 0],
    "y": [1.0, 3, 2, 5, 4, 8, 6, 7],
    "a": [1, 2, 1, 2, 4, 1, 3, 1],
    "g": list("qpqpqpqp"),
}


def solve_least_squares(rows=slice(None)):
    """Return the intercept and the slopes of x and z, with each row repeated `a` times."""
    x, z, y = (np.repeat(COLUMNS[name][rows], COLUMNS["a"][rows]) for name in "xzy")
    return np.linalg.lstsq(np.column_stack([np.ones(len(x)), x, z]), y)[0]


@pytest.fixture(params=[pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])
def frame_type(request):
    return request.param


@pytest.fixture
def table(frame_type):
    return frame_type(COLUMNS)


@pytest.fixture
def named_fit(table):
    return jaxreg.fit(table[["x", "z"]], table["y"], table["a"])


def test_fit_preserves_frame_values_and_names(named_fit):
    assert_allclose([named_fit.intercept, *named_fit.coef], solve_least_squares())
    assert (named_fit.names.features, named_fit.names.targets) == (("x", "z"), ("y",))
    assert "'z':" in repr(named_fit)


def test_streamed_frames_keep_names_and_reject_swapped_columns(table):
    def compute_stats(rows, columns):
        return jaxreg.sufficient_stats(rows[columns], rows["y"], rows["a"])

    fit = jaxreg.fit_stats(
        compute_stats(table[:4], ["x", "z"]) + compute_stats(table[4:], ["x", "z"])
    )
    assert_allclose(fit.coef, solve_least_squares()[1:])
    assert fit.names.features == ("x", "z")
    with pytest.raises(ValueError, match=r"'x', 'z'.*'z', 'x'"):
        compute_stats(table[:4], ["x", "z"]) + compute_stats(table[4:], ["z", "x"])


def test_groups_accepts_a_string_series(table):
    fits = jaxreg.fit_groups(table[["x", "z"]], table["y"], table["a"], groups=table["g"])
    assert fits.groups.tolist() == ["p", "q"]
    assert_allclose(fits[1].coef, solve_least_squares(slice(0, None, 2))[1:])
    assert fits[1].names.features == ("x", "z")
    assert fits[1:].groups.tolist() == ["q"]


def test_prediction_matches_columns_by_name_and_ignores_others(named_fit, table):
    b, *slopes = solve_least_squares()
    expected = b + np.column_stack([COLUMNS["x"], COLUMNS["z"]]) @ slopes
    assert_allclose(named_fit.predict(table[["g", "z", "x"]]), expected)


def test_prediction_reports_a_missing_column(named_fit, table):
    with pytest.raises(ValueError, match=r"X.*'z'"):
        named_fit.predict(table[["x", "y"]])
    with pytest.raises(ValueError, match=r"X.*[Ff]rame"):
        named_fit.predict(table["x"])
    with pytest.raises(ValueError, match="column 'z', but the fit has 'x'"):
        jaxreg.fit(table["x"], table["y"]).predict(table["z"])


def test_names_are_preserved_by_pickle_and_jit(named_fit):
    copy = pickle.loads(pickle.dumps(named_fit))
    assert copy.names == named_fit.names
    assert jax.jit(lambda fit: fit)(copy).names.features == ("x", "z")


@pytest.mark.parametrize("shuffled", ["y", "weights", "precision", "groups"])
def test_mismatched_row_labels_are_rejected(shuffled):
    table = pd.DataFrame(COLUMNS)
    arguments = {"y": table.y, "weights": table.a, "precision": table.a, "groups": table.g}
    arguments[shuffled] = arguments[shuffled][::-1]
    with pytest.raises(ValueError, match=f"{shuffled} .*X"):
        jaxreg.fit_groups(table[["x", "z"]], **arguments)


def test_rows_reordered_together_give_the_same_fit():
    table = pd.DataFrame(COLUMNS)[::-1]
    assert_allclose(jaxreg.fit(table[["x", "z"]], table.y, table.a).coef, solve_least_squares()[1:])


@pytest.mark.parametrize("dtype", ["Int64", "int64[pyarrow]", "category", float, object])
def test_equal_row_labels_of_another_dtype_are_accepted(dtype):
    table = pd.DataFrame(COLUMNS)
    y = table.y.set_axis(table.index.astype(dtype))
    assert_allclose(jaxreg.fit(table[["x", "z"]], y, table.a).coef, solve_least_squares()[1:])
    with pytest.raises(ValueError, match="row labels"):
        jaxreg.fit(table[["x", "z"]], y[::-1], table.a)


def test_big_endian_frame_is_fitted_and_matched_by_name():
    values = np.column_stack([COLUMNS[name] for name in "xzya"]).astype(">f8")
    table = pd.DataFrame(values, columns=list("xzya"))
    X = pd.DataFrame(values[:, :2], columns=list("xz"))
    fit = jaxreg.fit(X, table.y, table.a)
    b, *slopes = solve_least_squares()
    assert_allclose(fit.coef, slopes)
    assert_allclose(fit.predict(table), b + values[:, :2] @ slopes)
    reversed_columns = pd.DataFrame(values[:, ::-1], columns=list("ayzx"))
    assert_allclose(fit.predict(reversed_columns), b + values[:, :2] @ slopes)


def test_missing_value_is_reported_by_row_and_column(frame_type):
    table = frame_type(COLUMNS | {"z": [1, 0, None, 1, 0, 1, 1, 0]})
    with pytest.raises(ValueError, match=r"(?=.*row 2)(?=.*'z')"):
        jaxreg.fit(table[["x", "z"]], table["y"], table["a"])


def test_string_column_is_reported_by_name(table):
    with pytest.raises(ValueError, match=r"(?=.*'g')(?=.*X).*String.*fit_formula"):
        jaxreg.fit(table[["x", "g"]], table["y"])


def test_duplicate_column_names_are_rejected():
    with pytest.raises(ValueError, match=r"X.*column.*name"):
        jaxreg.fit(pd.DataFrame(np.eye(2), columns=["x", "x"]), [1, 2])


@pytest.mark.parametrize(
    "mixed_frame",
    [
        pd.DataFrame({"a": pd.array([1, None]), "b": pd.array([None, True])}),
        pd.DataFrame({"a": pd.array([1, None], "float64[pyarrow]"), "b": [np.nan, 1]}),
        pd.DataFrame({"a": [Decimal(1), None], "b": [None, 1]}),
        pl.DataFrame({"a": [1, None], "b": [None, True]}),
        pl.DataFrame({"a": [Decimal(1), None], "b": pl.Series([None, 1], dtype=pl.Int128)}),
    ],
)
def test_nullable_boolean_and_decimal_columns_become_floats(mixed_frame):
    values, _ = extract_values("X", mixed_frame)
    assert_array_equal(values, np.array([[1, np.nan], [np.nan, 1]]), strict=True)


def test_booleans_do_not_widen_float32(frame_type):
    values, _ = extract_values("X", frame_type({"a": np.float32([1, 2]), "b": [True, False]}))
    assert_array_equal(values, np.float32([[1, 1], [2, 0]]), strict=True)


def test_frame_backed_by_one_array_is_not_copied():
    X = np.arange(12.0).reshape(3, 4).T
    for container in (
        pd.DataFrame(X, copy=False),
        pl.from_numpy(X),
        pd.Series(X[:, 0], copy=False),
    ):
        assert np.shares_memory(extract_values("X", container)[0], X)
