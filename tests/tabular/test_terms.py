import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxreg import InputError, formula_data
from jaxreg.tabular.terms import list_formula_columns

X = np.array([1.0, 2, 4, 8, 3, 6])
TABLE = {"y": [2.0, 1, 5, 3, 9, 4], "x": X, "z": X[::-1] + 1, "g": list("abcabc")}
NAMES = [
    *("yield", "lambda", "None", "\N{MICRO SIGN}g", "\N{LATIN SMALL LIGATURE FI}t", "größe"),
    *("a b", "a.b", "a:b", "a~b", "it's", 'say "b"', "log(x)", "{1/0}", "1", "2020", "%"),
    *("C", "I", "Q", "np", "center", "lag", "max", "Intercept", "_column_0_"),
]


@pytest.mark.parametrize("name", NAMES)
def test_any_column_name_works_alone_in_a_transform_and_in_the_dot(name):
    table = {"y": TABLE["y"], name: X}
    for term, expected in [
        (f"`{name}`", X),
        (".", X),
        (f"center(`{name}`)", X - 4),
        (f"center(Q({name!r}))", X - 4),
        (f"I(np.sqrt(`{name}`) + `{name}`.max())", np.sqrt(X) + 8),
    ]:
        assert_allclose(formula_data(f"y ~ {term}", table).X[:, 0], expected)


@pytest.mark.parametrize("name", ["yield", "\N{MICRO SIGN}g", "Sepal.Length", "C", "log", "np"])
def test_a_name_without_spaces_or_operators_needs_no_quotes(name):
    data = formula_data(f"y ~ {name} + np.log({name}) + C(g)", TABLE | {name: X})
    assert_allclose(data.X[:, :2].T, [X, np.log(X)])
    assert data.names.features[0] == name


def test_a_column_does_not_replace_a_keyword_argument_or_a_string():
    table = TABLE | {"degree": X, "b": X}
    data = formula_data("y ~ poly(degree, degree=1, raw=True) + I(g == 'b')", table)
    assert_allclose(data.X.T, [X, [0, 1, 0] * 2])


def test_a_column_does_not_replace_a_contrast():
    data = formula_data("y ~ Sum + C(g, Sum)", TABLE | {"Sum": X})
    assert_allclose(data.X.T, [X, [1, 0, -1] * 2, [0, 1, -1] * 2])


def test_names_that_differ_only_in_punctuation_have_separate_means():
    table = {"y": TABLE["y"], "dose mg": X, "dose-mg": 100 + X**2}
    data = formula_data("y ~ center(`dose mg`) + center(`dose-mg`)", table)
    assert_allclose(data.X.T, [X - X.mean(), X**2 - np.mean(X**2)])
    assert data.names.features == ("center(`dose mg`)", "center(`dose-mg`)")


@pytest.mark.parametrize(("term", "expected"), [("log(x)", np.log(X)), ("x:z", X * TABLE["z"])])
def test_a_column_named_like_a_term_is_distinct_from_it(term, expected):
    data = formula_data(f"y ~ `{term}` + {term}", TABLE | {term: X**2})
    assert_allclose(data.X.T, [X**2, expected])
    assert data.names.features == (f"`{term}`", term)


@pytest.mark.parametrize("target", ["y", "center(y)", "Q('y')", "I(y - lag(y))"])
def test_the_dot_excludes_the_columns_of_the_target(target):
    assert formula_data(f"{target} ~ .", {"y": X**2, "x": X}, missing="drop").names.features == (
        "x",
    )


@pytest.mark.parametrize(
    "formula",
    [
        *(
            f"{target} ~ x"
            for target in ("y - z", "y / z", "y * z", "y:z", "x + -y", "y**2", "2:y")
        ),
        *(f"y ~ {terms}" for terms in ("x + x**2", "x^2", "x*x", "log(x):log(x)", "x - z")),
        *(f"y ~ {terms}" for terms in ("x + (x - 2)**2", "(x - 1)**2", "(x - z)**2", "(x)**2")),
        *(f"y ~ {terms}" for terms in ("-x", "z + -x", "z + (-x)", "(x - 2)", ". - absent")),
    ],
)
def test_an_operator_that_would_not_do_arithmetic_is_rejected(formula):
    with pytest.raises(InputError, match=r"the operator .* in I\(\)"):
        formula_data(formula, TABLE)


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("(x + z)**2", ("x", "z", "x:z")),
        ("x * z - x", ("z", "x:z")),
        ("x * z - x:z", ("x", "z")),
        (". - g - y", ("x", "z")),
        ("x / z", ("x", "x:z")),
        ("z %in% x", ("x", "x:z")),
        ("-1 + x", ("x",)),
    ],
)
def test_operators_on_terms_expand_as_in_r(terms, expected):
    assert formula_data(f"y ~ {terms}", TABLE).names.features == expected


def test_required_columns_include_absent_ones_and_omit_local_variables():
    formula = "log(Y) ~ I(lag(x).map(lambda g: g * 1e3)) + C(z, contr.sum) + I([v for v in w])"
    assert list_formula_columns(formula, TABLE, []) == ["Y", "x", "z", "w"]
