import concurrent.futures
import pickle
import re
import threading
import tracemalloc
import warnings

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import InputError, formula_data

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "y": RNG.normal(size=24),
        "x": RNG.uniform(1, 5, 24),
        "z": RNG.uniform(10, 20, 24),
        "k": RNG.permutation([10_000, 20_000, 50_000] * 8),
        "g": RNG.permutation(list("pqr") * 8),
        "a": RNG.random(24) < 0.5,
        "b": RNG.random(24) < 0.5,
    }
)
X = TABLE.x

NUMBERS = st.recursive(
    st.sampled_from(["x", "z", "k", "I(a + b)"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                *("center({0})", "scale({0})", "standardize({0})", "np.tanh({0})", "I({0} * {1})"),
                *("I({0} * {0})", "I({0} - {1}.mean())", "I({0} / np.std(z) + np.max({1}))"),
                *("I({0} > np.median({0}))", "I({0} / len(x))", "I({0} - x.iloc[20])"),
                *("np.clip({0}, *np.quantile({1}, [0.2, 0.8]))", "I({0} + max(z))"),
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=4,
)
FACTORS = NUMBERS | st.sampled_from(
    [
        *("g", "C(k)", "C(g, contr.sum)", "C(x > x.median())", "hashed(g, 4)", "poly(z, 2)"),
        *("bs(center(x), df=4)", "cr(z, df=3)", "np.where(x > x.mean(), 'high', 'low')"),
        *("g.map(x.groupby(g).mean())", "np.digitize(x, np.quantile(x, [0.3, 0.6]))"),
    ]
)
TERMS = st.lists(FACTORS, min_size=1, max_size=2, unique=True).map(":".join)


@settings(max_examples=150)
@given(st.lists(TERMS, min_size=1, max_size=3), st.lists(st.integers(0, 23), max_size=30))
def test_encoding_any_subset_of_rows_gives_that_subset_of_the_training_matrix(terms, indices):
    try:
        data = formula_data(f"y ~ {' + '.join(terms)}", TABLE)
    except InputError as error:
        assume(error.reason != "missing value")  # as when a constant is scaled
        raise
    encoder = pickle.loads(pickle.dumps(data.names.encoder))
    assert_allclose(encoder(TABLE.iloc[indices]), data.X[indices], rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(x - x.mean())", X - X.mean()),
        ("I(center(x) * center(x))", (X - X.mean()) ** 2),
        ("I(x / np.std(x))", X / X.std(ddof=0)),
        ("I(x / x.max())", X / X.max()),
        ("exp10(x)", 10**X),
        ("I(a + b)", TABLE.a * 1 + TABLE.b * 1),
        ("I((x > 3) - a)", (X > 3) * 1 - TABLE.a * 1),
        ("I(~a & b)", ~TABLE.a & TABLE.b),
        ("exp(a)", np.exp(TABLE.a * 1.0)),
        ("2:x", 2 * X),
        ("center(data=x)", X - X.mean()),
    ],
)
def test_a_term_has_its_mathematical_value_in_training_and_on_new_rows(term, expected):
    data = formula_data(f"y ~ {term}", TABLE)
    assert_allclose(data.X[:, 0], expected)
    assert_allclose(data.names.encoder(TABLE[:3])[:, 0], expected[:3])


def test_predictions_for_a_subset_are_that_subset_of_the_predictions():
    fit = jaxreg.fit_formula("y ~ I(x - x.mean())", TABLE)
    assert_allclose(fit.predict(TABLE[:3]), np.polyval(np.polyfit(X, TABLE.y, 1), X[:3]))


@pytest.mark.parametrize(
    "formula",
    [
        *(f"y ~ {term}" for term in ("x.rank()", "x.cumsum()", "x.shift()", "np.sort(x)")),
        *(f"y ~ {term}" for term in ("demean(x)", "C(cut(x, 3))", "qcut(x, 3)", "basis")),
        "y ~ I(x.groupby(g).transform('mean'))",
        "y ~ I([v / max(x) for v in x])",
        "y ~ I(x.values[::-1])",
        "y.diff() ~ x",
    ],
)
def test_a_term_that_combines_rows_in_a_way_that_cannot_be_stored_is_rejected(formula):
    context = {"demean": lambda x: x - x.mean(), "cut": pd.cut, "qcut": pd.qcut}
    with pytest.raises(InputError, match="depends on the other rows"):
        formula_data(formula, TABLE, missing="drop", context=context | {"basis": np.eye(24, 2)})


@pytest.mark.parametrize("arrange", [np.tile, np.repeat])
@pytest.mark.parametrize(
    "term", ["f(k)", "k.rank(method='dense')", "I(k.astype('category').cat.codes)"]
)
def test_dependence_on_other_rows_is_detected_in_a_column_of_few_values(arrange, term):
    with pytest.raises(InputError, match="depends on the other rows"):
        formula_data(
            f"y ~ {term}",
            TABLE.assign(k=arrange([1, 2, 3], 8)),
            context={"f": lambda v: v / v.max()},
        )


def test_new_rows_take_the_declared_order_of_a_categorical():
    table = TABLE.assign(g=pd.Categorical(TABLE.g, ["r", "p", "q"], ordered=True))
    encoder = formula_data("y ~ I(g > 'r') + I(g.cat.codes)", table).names.encoder
    for column in (["p", "q", "r"], pd.Categorical(["p", "q", "r"])):
        assert encoder({"g": column}).tolist() == [[1, 1], [1, 2], [0, 0]]
    with pytest.raises(InputError, match="g has no level 's'"):
        encoder({"g": ["p", "s"]})


def test_lag_on_new_rows_needs_the_name_of_the_groups():
    data = formula_data("y ~ lag(x)", TABLE, groups=TABLE.g.to_numpy(), missing="drop")
    assert_allclose(data.X[:, 0], X.groupby(TABLE.g).shift().dropna())
    with pytest.raises(InputError, match="groups was not a column name"):
        data.names.encoder(TABLE)


@pytest.mark.parametrize(
    "term", ["I(log(x - 2) > 0)", "C(log(x - 2) > 0)", "I(1 * (0 < log(x - 2)))"]
)
def test_a_comparison_with_nan_is_missing(term):
    data = formula_data(f"y ~ {term}", TABLE, missing="drop")
    assert_array_equal(data.kept, X > 2)
    assert_array_equal(data.X[:, 0], X[data.kept] > 3)


def test_a_target_may_depend_on_all_rows():
    assert_array_equal(formula_data("y.rank() ~ x", TABLE).y, TABLE.y.rank())


@pytest.mark.parametrize(
    "terms",
    [
        *("g * C(k) * x", "g:C(k)", "g:C(k) - 1", "x:g + z:C(k)", "g + g:x", "0 + g + C(k)"),
        *(f"C(g, {coding})" for coding in ("contr.sum", "contr.helmert", "contr.poly", "Diff")),
        *("C(g, Treatment('q'))", "C(g, levels=['r', 'q', 'p'])", "C(g, [[1], [2], [4]])"),
        *("C(g, contr.sum) - 1", "C(a)", "a", "hashed(g, 3)", "poly(x, 3):g", "cc(x, df=3)"),
        *("bs(x, df=5, include_intercept=True)", "poly(x, 2, raw=True)", "scale(poly(x, 2))"),
    ],
)
def test_columns_and_names_match_those_of_formulaic(terms):
    expected = formulaic.model_matrix(terms, TABLE).drop(columns="Intercept", errors="ignore")
    data = formula_data(f"y ~ {terms}", TABLE)
    assert list(data.names.features) == list(expected)
    assert_allclose(data.X, expected, atol=1e-15)


@pytest.mark.parametrize("offset", [1, 2, -1])
def test_lag_stays_within_a_group_and_reads_rows_that_are_dropped(offset):
    table = TABLE.assign(y=TABLE.y.mask(TABLE.index == 7), n=np.arange(24) % 10)
    data = formula_data(f"y ~ lag(log(x), {offset})", table, "n", groups="g", missing="drop")
    lagged = np.log(X).groupby(table.g).shift(offset)
    is_kept = lagged.notna() & table.y.notna() & (table.n > 0)
    assert_array_equal(data.kept, is_kept)
    assert_allclose(data.X[:, 0], lagged[is_kept])
    assert_allclose(data.names.encoder(table)[:, 0], lagged)


@pytest.mark.parametrize("term", ["I(lag(x) > 3)", "center(lag(x))", "lag(g)", "C(lag(a))"])
def test_a_term_is_missing_where_its_lag_is(term):
    data = formula_data(f"y ~ {term}", TABLE, missing="drop")
    assert np.flatnonzero(~data.kept).tolist() == [0]
    encoded = data.names.encoder(TABLE[5:])
    assert np.isnan(encoded[0]).all()
    assert_allclose(encoded[1:], data.X[5:])


def test_a_transform_learns_from_the_rows_in_which_its_argument_is_defined():
    data = formula_data("y ~ center(log(x - 2))", TABLE, missing="drop")
    expected = np.log(X[X > 2] - 2)
    assert_allclose(data.X[:, 0], expected - expected.mean())


@pytest.mark.parametrize("term", ["C(band(x))", "band(x)"])
def test_a_value_outside_all_levels_is_missing(term):
    options = {"context": {"band": lambda x: pd.cut(x, [2, 3, 4])}}
    data = formula_data(f"y ~ {term}", TABLE, missing="drop", **options)
    assert_array_equal(data.kept, X.between(2, 4))
    assert_array_equal(data.X[:, 0], X[data.kept] > 3)
    assert np.isnan(data.names.encoder({"x": [9.0]})).all()
    with pytest.raises(InputError, match="missing value"):
        formula_data(f"y ~ {term}", TABLE, **options)


def test_a_level_that_occurs_only_in_dropped_rows_gets_no_column():
    table = TABLE.assign(x=X.mask(TABLE.g == "q", -1))
    data = formula_data("y ~ log(x) + g", table, missing="drop")
    assert data.names.features == ("log(x)", "g[T.r]")


def test_every_distinct_label_gets_a_column():
    table = {"y": [1, 2, 3], "g": ["A", "__other__", "{field}"]}
    assert formula_data("y ~ g", table).X.tolist() == [[0, 0], [1, 0], [0, 1]]


def test_an_unknown_level_raises_while_another_thread_predicts():
    barrier, is_armed = threading.Barrier(2), threading.Event()

    def wait_for_other_thread(column):
        if is_armed.is_set():
            barrier.wait(timeout=60)
        return column

    data = formula_data("y ~ f(x) + g", TABLE, context={"f": wait_for_other_thread})
    is_armed.set()
    with warnings.catch_warnings(action="ignore"), concurrent.futures.ThreadPoolExecutor(2) as pool:
        known, unknown = (pool.submit(data.names.encoder, {"x": [1], "g": [g]}) for g in "qs")
        assert known.result().tolist() == [[1, 1, 0]]
        with pytest.raises(InputError, match="no level 's'"):
            unknown.result()


def test_a_column_that_is_a_factor_in_one_term_does_not_overflow_in_another():
    assert_allclose(formula_data("y ~ I(k**5) + C(k):x", TABLE).X[:, 0], (TABLE.k * 1.0) ** 5)


@pytest.mark.parametrize(
    "make_column", [list, pl.Series, pd.array, lambda v: pa.chunked_array([v])]
)
def test_large_integers_are_exact_as_labels_and_do_not_overflow_as_numbers(make_column):
    ids = [9 * 10**17 + 1, 9 * 10**17 + 2, None, 9 * 10**17 + 1]
    table = {"y": [1, 2, 3, 4], "id": make_column(ids)}
    data = formula_data(
        "y ~ C(id) + I(id * id) + I(id - id.min())", table, clusters="id", missing="drop"
    )
    assert_allclose(data.X.T, [[0, 1, 0], [8.1e35] * 3, [0, 1, 0]])
    assert data.clusters.tolist() == [ids[0], ids[1], ids[0]]


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        pa.Table.from_pandas,
        lambda frame: pa.Table.from_pandas(frame).to_pandas(types_mapper=pd.ArrowDtype),
        lambda frame: pl.from_pandas(frame.astype({"k": str})).cast({"k": pl.Categorical}),
    ],
    ids=["pandas", "arrow", "pandas with arrow", "polars"],
)
def test_a_categorical_column_of_integers_is_a_factor(convert):
    data = formula_data("y ~ k", convert(TABLE[["y", "k"]].astype({"k": "category"})))
    assert data.names.features == ("k[T.20000]", "k[T.50000]")
    assert_array_equal(data.X.T, [TABLE.k == 20_000, TABLE.k == 50_000])


@pytest.mark.parametrize(("term", "level_count"), [("id", 20_000), ("C(id):other", 199)])
def test_too_many_levels_are_rejected_before_the_matrix_is_allocated(term, level_count):
    indices = np.arange(20_000)
    labels = {"id": indices % level_count, "other": indices % 101}
    table = {"y": indices} | {name: values.astype(str) for name, values in labels.items()}
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=re.escape(f"the term {term} needs")):
            formula_data(f"y ~ {term}", table)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_a_masked_value_is_missing():
    masked = np.ma.array(TABLE.k, mask=TABLE.index == 3)
    for table, context in [({"y": TABLE.y, "v": masked}, {}), (TABLE, {"v": masked})]:
        data = formula_data("y ~ v", table, missing="drop", context=context)
        assert_array_equal(data.X[:, 0], TABLE.k.drop(3))


def test_a_series_in_the_context_is_a_column():
    with pytest.raises(InputError, match="row labels"):
        formula_data("y ~ log(v)", TABLE, context={"v": X[::-1]})
    data = formula_data("y ~ log(v)", TABLE, TABLE.a, context={"v": X})
    assert_allclose(data.X[:, 0], np.log(X[TABLE.a]))
    with pytest.raises(InputError, match="no column 'v'"):
        data.names.encoder(TABLE)


def test_noise_features_with_other_row_labels_are_rejected():
    with pytest.raises(InputError, match="row labels"):
        jaxreg.fit_formula("y ~ x", TABLE, noise=jaxreg.LogLinearNoise(TABLE[["z"]][::-1]))
