import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxreg

X, y, _ = jaxreg.make_problem(40, 2).data
DATES = [datetime.date(2020, 1, 1 + i // 20) for i in range(40)]
TABLE = {"a": X[:, 0], "b": X[:, 1], "firm": list("vu" * 20), "t": DATES}
VALUE_COLUMNS = ["estimate", "stderr", "t", "p", "lower", "upper", "status"]


@pytest.mark.parametrize("library", [pd, pl])
def test_groups_become_one_row_per_term(library):
    table, target = library.DataFrame(TABLE), np.where(np.arange(40) == 1, np.nan, y)
    fits = jaxreg.fit_groups(table[["a", "b"]], target, groups=table[["firm", "t"]])
    frame = jaxreg.infer(fits).to_frame(library.__name__)
    assert isinstance(frame, library.DataFrame)
    assert list(frame.columns) == ["firm", "t_", "term", *VALUE_COLUMNS]
    assert list(frame["firm"]) == ["u"] * 6 + ["v"] * 6
    assert list(frame["t_"]) == ([DATES[0]] * 3 + [DATES[-1]] * 3) * 2
    assert list(frame["term"]) == ["intercept", "a", "b"] * 4
    assert list(frame["status"]) == [jaxreg.Status.INVALID_DATA] * 3 + [0] * 9
    results = sm.OLS(y[20::2], sm.add_constant(X[20::2])).fit()
    expected = results.params, results.bse, results.tvalues, results.pvalues, *results.conf_int().T
    assert_allclose(frame[VALUE_COLUMNS[:-1]].to_numpy()[9:].T, expected, rtol=1e-9)


def test_several_targets_have_a_label_column():
    Y = np.column_stack([y, y**2])
    frame = jaxreg.infer(jaxreg.fit(X, Y)).to_frame()
    assert list(frame.columns) == ["target", "term", *VALUE_COLUMNS]
    assert frame.index.tolist() == list(range(6))
    expected = sm.OLS(y**2, sm.add_constant(X)).fit().bse
    assert_allclose(frame.stderr[frame.target == "y1"], expected)


def test_long_batch_prints_as_its_full_table_does():
    report = jaxreg.infer(jaxreg.fit_batch(X, y, 1 - np.eye(40), in_axes=(None, None, 0)))
    assert len(report.columns["fit"]) == len(report.to_frame()) == 120
    assert repr(report) == repr(report.table())


def test_formula_takes_several_label_columns():
    table = pd.DataFrame(TABLE | {"y": y, "year": np.arange(40) // 5})
    fits = jaxreg.fit_formula("y ~ a + b", table, groups=("firm", "t"))
    assert list(jaxreg.infer(fits).to_frame().columns[:2]) == ["firm", "t_"]
    expected = sm.OLS(y[20::2], sm.add_constant(X[20::2])).fit().fittedvalues
    assert_allclose(fits.predict(table, groups=table[["t", "firm"]])[20::2], expected)
    with pytest.raises(ValueError, match="lag needs groups to be one column"):
        jaxreg.fit_formula("y ~ lag(a)", table, groups=("firm", "t"))
    table.loc[0, "year"] = np.nan
    data = jaxreg.formula_data("y ~ a", table, clusters=("firm", "year"), missing="drop")
    assert [part.tolist() for part in data.clusters] == table[["firm", "year"]][
        1:
    ].T.values.tolist()


def test_labels_keep_their_time_zone():
    times = pd.to_datetime(DATES).tz_localize("Asia/Tokyo")
    groups = pd.DataFrame({"time": times, "firm": TABLE["firm"]})
    frame = jaxreg.infer(jaxreg.fit_groups(X, y, groups=groups)).to_frame()
    assert frame.time.tolist() == [times[0]] * 6 + [times[-1]] * 6
