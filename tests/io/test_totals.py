import re

import numpy as np
import pytest

from jaxreg.errors import InputError

NORTH, SOUTH = "a,1,2\nb,2,5\nc,4,6\n", "d,3,3\ne,5,9\nf,8,11\n"
VALUES = {"y": [2, 5, 6, 3, 9, 11], "x": [1, 2, 4, 3, 5, 8]}


@pytest.fixture
def read_rows(write_file, read_values):
    """Return a function that reads the numbers in rows of shop, x and y."""
    return lambda rows, **layout: read_values(write_file("shop,x,y\n" + rows), ["y", "x"], **layout)


@pytest.mark.parametrize(
    ("rows", "row_numbers"),
    [
        (f"{NORTH}{SOUTH}TOTAL,23,36\n", "7"),
        (f"Total,23,36\n{NORTH}{SOUTH}", "1"),
        (f"{NORTH}North total,7,13\n{SOUTH}South total,16,23\n", "4, 8"),
        (f"{NORTH}Subtotal,7,13\n{SOUTH}Subtotal,16,23\nGrand Total,23,36\n", "4, 8, 9"),
        (f"Total North,7,13\n{NORTH}Total South,16,23\n{SOUTH}", "1, 5"),
        (f"{NORTH}Summe,,13\n{SOUTH}Summe,,23\n", "4, 8"),
        (f"{NORTH}{SOUTH}Total,3.83,36\n", "7"),
        (f"{NORTH}{SOUTH}Sum,23,36\nAverage,3.8,6\n", "7, 8"),
        (f"Insgesamt,23,36\n{NORTH}{SOUTH}", "1"),
        (f"{NORTH}{SOUTH}Mean,3.83,6\nSD,2.48,3.46\nN,6,6\n", "7, 8, 9"),
        (f"{NORTH}{SOUTH}N,6,6\nMin,1,2\nMean,3.83,6\n", "7, 8, 9"),
        (f"{NORTH}{SOUTH}Total,23,36\nCount,6,6\nMax,8,11\n", "7, 8, 9"),
        (re.sub("[be]", "Average", f"{NORTH}Sum,7,4.33\n{SOUTH}Sum,16,7.67\n"), "4, 8"),
        (re.sub("[ad],", "Total N,", f"{NORTH}A total,7,13\n{SOUTH}B total,16,23\n"), "4, 8"),
        (f"Total SA,1,2\nTotal Gabon,2,5\nc,4,6\n{SOUTH}Total,23,36\n", "7"),
    ],
)
def test_labelled_summaries_are_omitted_with_a_warning(read_rows, rows, row_numbers):
    with pytest.warns(UserWarning, match=f"rows: {row_numbers};"):
        assert read_rows(rows) == VALUES
    assert len(read_rows(rows, keep_totals=True)["y"]) == rows.count("\n")


@pytest.mark.parametrize("label", ["All", "Median", "Overall"])
def test_a_label_such_as_all_is_data_unless_its_numbers_summarize_a_group(read_rows, label):
    assert read_rows(re.sub("[cf],", f"{label},", NORTH + SOUTH)) == VALUES


def test_the_label_of_a_total_can_be_in_a_numeric_column(write_file, read_values):
    with pytest.warns(UserWarning, match="rows: 3;"):
        assert read_values(write_file("x,y\n1,2\n3,5\nTotal,7\n")) == {"x": [1, 3], "y": [2, 5]}


def test_subtotals_are_omitted_after_the_first_block(read_rows):
    with pytest.warns(UserWarning, match="and 138 more"):
        actual = read_rows(("a,1,2\n" * 1000 + "Total,1000,2000\n") * 150)
    assert actual["y"] == [2] * 150_000


@pytest.mark.parametrize(
    ("rows", "row_numbers"),
    [
        (f"{NORTH}{SOUTH},23,36\n", (7,)),
        (f"{NORTH}{SOUTH}Total,20,30\n", (7,)),
        (f"{NORTH}North,7,13\n{SOUTH}South,16,23\n", (4, 8)),
        (f"{NORTH}Overall,2.33,4.33\n{SOUTH}Overall,5.33,7.67\n", (4, 8)),
        (f"{NORTH}Median,2,5\n{SOUTH}Median,5,9\nMedian,3.5,5.5\n", (4, 8, 9)),
        (f"North all,7,4.3\n{NORTH}South all,16,7.7\n{SOUTH}", (1, 5)),
        (f"{NORTH}{SOUTH}Median,3.5,5.5\n", (7,)),
        (f"{NORTH},7,13\n{SOUTH},16,23\n,23,36\n", (4, 8, 9)),
        (f"{NORTH}Total,7,13\n{SOUTH}Total,10,20\n", (4, 8)),
        (f"World,23,36\n{NORTH}{SOUTH}", (1,)),
        (f"North,7,13\n{NORTH}South,16,23\n{SOUTH}", (1, 5)),
        (f"World,23,36\nNorth,7,13\n{NORTH}South,16,23\n{SOUTH}", (1, 2, 6)),
        (f"{NORTH}{SOUTH}Total,23,36\nMax,9,12\n", (7, 8)),
        (f"{NORTH}{SOUTH}Average,4,6\n", (7,)),
        (f"{NORTH}{SOUTH}Average,4.1,6.2\n", (7,)),
    ],
)
def test_a_probable_summary_requires_an_option(read_rows, rows, row_numbers):
    with pytest.raises(InputError, match=f"--drop-rows {','.join(map(str, row_numbers))} if"):
        read_rows(rows)
    assert read_rows(rows, drop_rows=row_numbers) == VALUES
    assert len(read_rows(rows, keep_totals=True)["y"]) == rows.count("\n")


@pytest.mark.parametrize(
    "rows",
    [
        "".join(f"a,{i},33.33\n" for i in range(9)) + "a,4,300\n",
        f"{NORTH}{SOUTH}g,1,1\n,3.4286,5.2857\n",
    ],
)
def test_a_rounded_last_row_of_sums_or_means_is_detected(read_rows, rows):
    with pytest.raises(InputError, match="--keep-totals"):
        read_rows(rows)


@pytest.mark.parametrize(
    "rows",
    [
        "a,0,1\na,1,3\na,2,2\na,4,6\n",
        "a,0,0\na,1,1\na,0,0\na,1,1\n",
        "a,-1,1\na,1,-1\na,0,0\n",
        "a,1,2\na,1,2\n",
        "".join(f"a,{i},{2 * i}\n" for i in range(1, 9)),
        f"{NORTH}Total,9,4\n{SOUTH}",
        f"{NORTH}{SOUTH}Total War,2,7\n",
        "Poor,1,2\nAverage,2,4\nGood,3,6\nGreat,2,4\n",
        f"{NORTH}{SOUTH}Average,7,10\n",
    ],
)
def test_a_coincidence_is_data(read_rows, rows):
    assert len(read_rows(rows)["y"]) == rows.count("\n")


@pytest.mark.parametrize("other_label", ["Shell", "Total"])
def test_a_level_named_total_is_data_among_small_integers(read_rows, other_label):
    rng = np.random.default_rng(0)
    labels = rng.choice(["Total", "BP", other_label], 300)
    rows = "".join(f"{label},{rng.integers(2)},{rng.integers(1, 4)}\n" for label in labels)
    assert len(read_rows(rows)["y"]) == 300


def test_a_footnote_does_not_hide_a_total(read_rows):
    with pytest.raises(InputError, match="--drop-rows 7 if"):
        read_rows(f"{NORTH}{SOUTH}All,23,36\nSource: ONS,,\n")
    with pytest.warns(UserWarning, match="rows: 7;"):
        actual = read_rows(f"Total SA,1,2\nTotal UK,2,5\nc,4,6\n{SOUTH}Total,23,36\nSource,,\n")
    np.testing.assert_equal(actual["y"], [*VALUES["y"], np.nan])


def test_a_first_row_is_compared_with_every_block(read_rows):
    with pytest.raises(InputError, match="--drop-rows 1 if"):
        read_rows("World,300000,600000\n" + "a,1,2\n" * 300_000)
