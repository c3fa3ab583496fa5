import numpy as np
import pytest

from jaxreg.errors import InputError

VALUES = {"x": [950, 1200, 730], "z": [0, 1, 0], "y": [3.5, 14.25, 2.5]}


def format_rows(template, names="123"):
    """Return one line per row of VALUES. `template` receives the row's name, x, z and y."""
    return "".join(
        template.format(*row) + "\n" for row in zip(names, *VALUES.values(), strict=True)
    )


@pytest.mark.parametrize(
    "content",
    [
        "x z y\n" + format_rows("{1} {2} {3:5.2f}"),
        "    x  z      y\n" + format_rows("{1:5} {2:2} {3:6.2f}"),
        "x     z  y   \n" + format_rows("{1:<5} {2:<2} {3:<6}"),
        "     x z     y\n" + format_rows("{0} {1:4} {2} {3:5.2f}"),
        "# x z y\n" + format_rows("{1} {2} {3}"),
        "# x z y\n" + format_rows("{0} {1} {2} {3}"),
        "x,z,y\n" + format_rows("{0},{1},{2},{3}"),
        "x,z,y\n" + format_rows("{0},{1},{2},{3}", "abc"),
        "x;z;y\n" + format_rows("{0};{1};{2};{3}", "259"),
    ],
)
def test_padding_and_row_names_do_not_shift_columns(write_file, read_values, content):
    assert read_values(write_file(content)) == VALUES


@pytest.mark.parametrize(
    "content",
    [
        "x\tz\ty\n" + format_rows("{1}\t{2}\t\t{3}"),
        "x\tz\ty\n" + format_rows("{0}\t{2}\t\t{3}"),
        "x;y\n" + format_rows("{1};{3};{2}"),
        "x;y\n" + format_rows('"{1}";"{3}";"{2}"'),
        "# x y\n" + format_rows("{1} {3} {2}"),
        "x;y\n730;2.5;0\n950;3.5;1\n",
        "x,y\n1,500,3.5\n2,600,4.25\n",
        "g,x,y\na,950,3,5\nb,730,2,5\n",
    ],
)
def test_an_extra_cell_that_is_not_a_row_name_is_rejected(write_file, read_values, content):
    with pytest.raises(InputError, match=r"line 2 has more cells.*name every column"):
        read_values(write_file(content))


def test_two_spaces_can_enclose_a_missing_value(write_file, read_values):
    actual = read_values(write_file("x z y\n1  3\n4 5 7\n"))
    np.testing.assert_equal(actual, {"x": [1, 4], "z": [np.nan, 5], "y": [3, 7]})


@pytest.mark.parametrize(
    ("notes", "footer"),
    [
        ("Target,y\nRows,3\n\n", ""),
        ("Outcome:,y\nYear:,2020\nComment:,\n", ""),
        ("", "Source: ONS\n"),
        ("Title\n", '\nSource: ONS\n\n"Revised in May, 2020"'),
    ],
)
def test_notes_around_the_table_are_skipped(write_file, read_values, notes, footer):
    content = notes + "x,z,y\n" + format_rows("{1},{2},{3}") + footer
    assert read_values(write_file(content)) == VALUES


def test_a_repeated_header_does_not_make_the_first_table_notes(write_file, read_values):
    with pytest.raises(InputError, match="found 'y'"):
        read_values(write_file("g,y\na,1\n\ng,y\nb,2\n"), ["y"])
