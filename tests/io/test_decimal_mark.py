import pandas as pd
import pytest

from jaxreg.errors import InputError


@pytest.mark.parametrize(("cell", "expected"), [("0.5", 3.5), ("0,5", 3500)])
def test_an_unused_column_shows_the_decimal_mark(write_file, read_values, cell, expected):
    path = write_file(f"x\ty\tz\n950\t3.500\t{cell}\n")
    assert read_values(path, ["y", "x"]) == {"y": [expected], "x": [950]}


def test_an_unused_column_of_labels_does_not_show_the_decimal_mark(write_file, read_values):
    with pytest.raises(InputError, match="ambiguous number"):
        read_values(write_file("y;section\n1.200;1.1\n950;A\n"), ["y"])


def test_ambiguous_text_in_parquet_requires_an_option(write_file, read_values):
    path = write_file(pd.DataFrame({"x": ["950", "1.200"], "y": [3.5, 4.25]}).to_parquet())
    with pytest.raises(InputError, match=r"ambiguous number '1\.200'"):
        read_values(path)
    assert read_values(path, thousands=".")["x"] == [950, 1200]
