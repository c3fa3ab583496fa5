import numpy as np
import pytest

X, Y = np.array([9, 12, 18, 24, 7, 31]), np.array([3.5, 4.25, 6.5, 7.75, 2.5, 9.5])
G, H = np.array([1, 0, 1, 0, 1, 0]), np.array([1, 1, 0, 0, 1, 1])


@pytest.fixture
def boolean_csv(write_csv):
    texts = ["True", "False", "TRUE", "false", "true", "FALSE"]
    rows = (f"{x},{y},{g},{h == 1}\n" for x, y, g, h in zip(X, Y, texts, H, strict=True))
    return write_csv("x,y,g,h\n" + "".join(rows) + "1,1,,\n")


@pytest.mark.parametrize(
    ("term", "feature"),
    [("np.where(g, x, 0)", G * X), ("I(g + h)", G + H), ("I(g == True)", G), ("g", G)],
)
def test_true_and_false_are_booleans_in_a_formula(run_command, boolean_csv, term, feature):
    arguments = "--formula", f"y ~ {term}", "--missing", "drop", "--json"
    coef = run_command("fit", boolean_csv, *arguments).json["coef"]
    assert list(coef.values()) == pytest.approx(np.polyfit(feature, Y, 1)[:1])


@pytest.mark.parametrize(("options", "name"), [([], "g"), (["--factors", "g"], "g[T.TRUE]")])
def test_a_boolean_column_in_factors_keeps_its_text(run_command, write_csv, options, name):
    path = write_csv("g,y\nTRUE,6\nFALSE,1\nFALSE,3\n")
    actual = run_command("fit", path, "--formula", "y ~ g", *options, "--json").json
    assert actual["coef"] == pytest.approx({name: 4})
