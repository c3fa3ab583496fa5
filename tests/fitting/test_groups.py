import datetime
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Status
from jaxreg.fitting.grouping import Grouping
from jaxreg.model.names import LabelColumns, Names
from jaxreg.runtime.pytree import replace
from tests.oracles import get_estimates, solve_lstsq

SIZES = [9000, 1, 2, 7, 30, 12, 25]
GROUP_INDICES = np.random.default_rng(0).permutation(np.repeat(np.arange(7), SIZES))
X, y, weights, _ = jaxreg.make_problem(len(GROUP_INDICES), 2)
LABELS = {
    "text": np.array(list("gfedcba")),
    "objects": np.array(list("gfedcba"), object),
    "small integers": np.array([100, -100, 5, 4, 3, 2, 1], np.int8),
    "large integers": 10**15 * np.arange(7)[::-1],
    "floats": np.arange(7) / -3,
    "dates": np.arange(7).astype("datetime64[ns]"),
}


@pytest.mark.filterwarnings("ignore::jaxreg.RankWarning")
@pytest.mark.parametrize("kind", LABELS)
def test_ragged_groups_match_single_fits_in_label_order(kind):
    labels = LABELS[kind][GROUP_INDICES]
    fits = jaxreg.fit_groups(X, y, weights, groups=labels)
    assert list(fits.groups) == sorted(LABELS[kind])
    for label, fit in zip(fits.groups, fits, strict=True):
        expected = jaxreg.fit(*(array[labels == label] for array in (X, y, weights)))
        assert fit.status == expected.status
        assert fits.get_group(label).intercept == fit.intercept
        assert_allclose(
            fits.predict(X, groups=labels)[labels == label], expected.predict(X[labels == label])
        )
        assert_allclose(
            [*get_estimates(fit), fit.noise_var],
            [*get_estimates(expected), expected.noise_var],
            rtol=1e-10,
        )


def test_invalid_row_flags_only_its_group():
    invalid_y = np.where(np.isin(GROUP_INDICES, [0, 4]) & (X[:, 0] > 0), np.nan, y)
    with pytest.warns(jaxreg.RankWarning, match="2 of 7"):
        fits = jaxreg.fit_groups(X, invalid_y, weights, groups=GROUP_INDICES)
    assert np.flatnonzero(fits.status & Status.INVALID_DATA).tolist() == [0, 4]
    assert fits[fits.ok].groups.tolist() == [3, 5, 6]


def test_padding_is_bounded_when_one_group_contains_half_the_rows():
    sizes = np.r_[500_000, np.ones(400_000, int), np.full(1000, 100)]
    grouping, _ = Grouping.from_codes(np.repeat(np.arange(len(sizes)), sizes))
    buckets = list(zip(grouping.buckets, grouping.capacities, strict=True))
    assert sum(len(bucket_groups) for bucket_groups, _ in buckets) == len(sizes)
    assert (
        sum(len(bucket_groups) * capacity for bucket_groups, capacity in buckets) < 2 * sizes.sum()
    )


@pytest.mark.parametrize("labels", [[1, np.nan, 2], ["a", None, "b"], ["a", np.nan, "b"]])
def test_missing_label_is_rejected(labels):
    with pytest.raises(ValueError, match=r"groups.*row 1"):
        jaxreg.fit_groups(X[:3], y[:3], groups=labels)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_groups_are_differentiable():
    features, target, counts, group_indices = (
        array[GROUP_INDICES > 2] for array in (X, y, weights, GROUP_INDICES)
    )
    actual = jax.grad(
        lambda y: jaxreg.fit_groups(features, y, counts, groups=group_indices).coef[1, 0]
    )(target)
    group_mask, expected = group_indices == 4, np.zeros(len(target))
    expected[group_mask] = solve_lstsq(features[group_mask], np.eye(30), counts[group_mask])[1]
    assert_allclose(actual, expected, atol=1e-13)


PANEL = {"firm": list("ba" * 60), "year": np.repeat([2021, 2019, 2020], 40)}
COLUMN_FORMS = {
    "pandas": pd.DataFrame(PANEL),
    "polars": pl.DataFrame(PANEL),
    "series": tuple(pd.Series(values, name=name) for name, values in PANEL.items()),
    "arrays": tuple(PANEL.values()),
}


@pytest.mark.parametrize("form", COLUMN_FORMS)
def test_several_columns_give_one_fit_per_combination(form):
    groups = COLUMN_FORMS[form]
    fits = jaxreg.fit_groups(X[:120], y[:120], groups=groups)
    assert fits.groups.tolist() == [(firm, year) for firm in "ab" for year in (2019, 2020, 2021)]
    rows = slice(41, 80, 2)
    expected = solve_lstsq(X[rows], y[rows], np.ones(20))
    assert_allclose(get_estimates(fits.get_group(("a", 2019))), expected)
    reordered = groups if form == "arrays" else pl.DataFrame(PANEL).select("year", "firm")
    actual = fits.predict(X[:120], groups=reordered)[rows]
    assert_allclose(actual, expected[0] + X[rows] @ expected[1:])
    columns = fits[1:3].names.build_label_columns((2,))
    assert list(columns) == (["group0", "group1"] if form == "arrays" else ["firm", "year"])
    assert [column.tolist() for column in columns.values()] == [["a", "a"], [2020, 2021]]


def test_label_that_was_not_fitted_is_named():
    fits = jaxreg.fit_groups(X[:120], y[:120], groups=COLUMN_FORMS["arrays"])
    with pytest.raises(ValueError, match=r"\('c', 2019\).*not fitted.*row 1"):
        fits.predict(X[:2], groups=(["a", "c"], [2019, 2019]))
    with pytest.raises(ValueError, match="no group has the label 'a'"):
        fits.get_group("a")
    with pytest.raises(ValueError, match="needs the result of fit_groups"):
        fits[0].predict(X[:2], groups=["a", "b"])
    shuffled = tuple(column[::-1] for column in COLUMN_FORMS["series"])
    with pytest.raises(ValueError, match=r"row labels of groups\[0\]"):
        jaxreg.fit_groups(pd.DataFrame(X[:120]), y[:120], groups=shuffled)


def test_dates_are_found_in_any_representation():
    dates = np.datetime64("2020-01-01", "ns") + np.arange(120) % 6 * np.timedelta64(1, "D")
    fits = jaxreg.fit_groups(X[:120], y[:120], groups=pd.Series(dates))
    for label in (
        pd.Timestamp(2020, 1, 2),
        datetime.datetime(2020, 1, 2),
        dates[1].astype("M8[D]"),
    ):
        assert fits.get_group(label).intercept == fits.intercept[1]
        assert_allclose(fits.predict(X[:1], groups=[label]), fits[1].predict(X[:1]))


def test_group_predictions_can_be_jitted():
    groups = COLUMN_FORMS["arrays"]
    fits = jaxreg.fit_groups(X[:120], y[:120], groups=groups)
    actual = jax.jit(lambda fits, X: fits.predict(X, groups=groups))(fits, X[:120])
    assert_allclose(actual, fits.predict(X[:120], groups=groups), atol=1e-5)


def test_label_columns_are_sliced_compared_and_pickled():
    columns = LabelColumns({"group": np.array(list("ababab")), "row": np.arange(6)})
    fits = jaxreg.fit_groups(X[:120], y[:120], groups=COLUMN_FORMS["arrays"])
    fits = replace(fits, names=Names(label_columns=columns))
    restored = pickle.loads(pickle.dumps(fits))
    assert restored.names == fits.names != fits[::-1].names
    assert hash(restored.names) == hash(fits.names)
    assert fits.get_group("b").names.build_label_columns((3,))["row"].tolist() == [1, 3, 5]
    assert fits[2].names.label_columns is None


def test_labels_follow_the_last_batch_axis():
    names = Names(labels=("a", "b", "c"))
    assert names.select_labels(1, (2, 3)).labels == ("a", "b", "c")
    assert names.select_labels((slice(None), slice(1, None)), (2, 3)).labels == ("b", "c")
    assert names.select_labels((0, 1), (2, 3)).labels is None


def test_weights_per_target_name_fit_batch():
    with pytest.raises(ValueError, match=r"fit_batch\(X, Y, weights, in_axes=\(None, 1, 1\)\)"):
        jaxreg.fit(X, X, np.ones_like(X))
