import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxreg.errors import InputError
from jaxreg.io.layout import Layout
from jaxreg.io.reader import open_reader

VALUES = {"x": [1.5, -2, 3.25], "y": [7, 4, 0.5]}


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(3),
        pd.Index([5, 3, 9]),
        pd.Index([5, 3, 9], name="id"),
        pd.MultiIndex.from_arrays([list("aab"), [1, 2, 1]], names=["site", None]),
    ],
)
def test_the_index_of_pandas_is_not_a_feature(write_file, read_values, index):
    assert read_values(write_file(pd.DataFrame(VALUES, index).to_parquet())) == VALUES


def test_a_named_index_can_be_requested(write_file, read_values):
    path = write_file(pd.DataFrame(VALUES).set_index("x").to_parquet())
    assert read_values(path, ["y", "x"]) == VALUES


def test_names_that_differ_in_case_are_distinct_after_a_nested_column(tmp_path, read_values):
    columns = {"x": [1, 2], "X": [3, 5], "X_1": [8, 9], "y": [0, 7]}
    pq.write_table(pa.table({"nested": [{"X": [1]}, {"X": [2]}]} | columns), tmp_path / "a.pq")
    assert read_values(tmp_path / "a.pq", list(columns)) == columns


def test_typed_columns_give_numbers_and_labels(tmp_path, read_values):
    path = tmp_path / "data.parquet"
    columns = {"flag": [True, False], "y": [1, None], "text": ["1", "b"], "firm": [1.5, np.nan]}
    pq.write_table(pa.table(columns | {"id": [2**60, 2**60 + 1]}), path)
    np.testing.assert_equal(
        read_values(path, ["y", "flag"], ["firm", "id"], keep_na=True),
        {
            "y": [1, np.nan],
            "flag": [1, 0],
            "firm": ["1.5", None],
            "id": [f"{2**60}", f"{2**60 + 1}"],
        },
    )
    with pytest.raises(InputError, match="'b' at row 1, column 'text'"):
        read_values(path, ["text"])


def test_a_categorical_column_of_integers_is_not_numeric(write_file):
    frame = pd.DataFrame(VALUES | {"g": pd.Categorical([1, 2, 1])})
    with open_reader(Layout(write_file(frame.to_parquet())), ["y"]) as reader:
        assert reader.find_numeric_columns(["x", "g"], []) == ["x"]
