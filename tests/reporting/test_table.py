import numpy as np
import pandas as pd
import polars as pl
import pytest

from jaxreg.errors import InputError
from jaxreg.reporting.table import Table


def test_text_aligns_left_and_numbers_right_by_display_width():
    table = Table("", {"name": ["年齢", "x"], "n": np.array([7, 1200]), "p": [0.5, None]}, ["note"])
    assert str(table).splitlines() == [
        "name     n    p",
        "年齢     7  0.5",
        "x     1200    -",
        "note",
    ]


def test_control_characters_are_escaped():
    text = "a\x1b[2J\n\u202e"
    output = str(Table(text, {text: [text]}, [text]))
    assert output.splitlines() == [r"a\x1b[2J\n\u202e"] * 4


def test_html_in_a_name_is_escaped():
    text = "<script>&"
    markup = Table(text, {text: [text]}, [text])._repr_html_()
    assert "<script>" not in markup
    assert markup.count("&lt;script&gt;&amp;") == 4


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_a_long_table_is_truncated_in_print_but_not_in_a_data_frame(frame):
    table = Table("", {"i": np.arange(1000), "x": np.arange(1000) / 3}, formats={"x": ".1f"})
    assert len(str(table).splitlines()) == 62
    assert str(table).endswith("999  333.0")
    assert frame(table.columns)["x"].to_list() == [i / 3 for i in range(1000)]


def test_columns_of_different_lengths_are_rejected():
    with pytest.raises(InputError, match="equal lengths"):
        Table("", {"a": [1], "b": [1, 2]})
