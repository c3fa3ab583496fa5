import pytest

from jaxreg.io.layout import Layout
from jaxreg.io.reader import ColumnRequest, open_reader


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text or bytes to a file, and returns its path."""

    def write_content(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content


@pytest.fixture
def read_values():
    """Return a function that reads columns as lists. By default: y and every unused column."""

    def read_lists(path, numbers=None, labels=(), **layout):
        with open_reader(Layout(path, **layout), [*(numbers or ["y"]), *labels]) as reader:
            numbers = numbers or ["y", *reader.list_unused_columns(["y", *labels])]
            block = reader.read_columns(ColumnRequest(numbers, labels))
        return {name: values.tolist() for name, values in (block.numbers | block.labels).items()}

    return read_lists
