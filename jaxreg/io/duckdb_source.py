"""DuckDB queries over one file.

The path is a query parameter, and columns are aliased by position as c0, c1, ..., so no user input
becomes SQL. DuckDB can open only that file, and loads no extension.
"""

import contextlib
import functools
import glob
import itertools
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb
import nanoarrow
import numpy as np

from jaxreg.errors import InputError
from jaxreg.io.cells import (
    CHECKED_CHARACTERS,
    MISSING_LABELS,
    NUMBER,
    TYPED_PREFIX,
    build_number_sql,
    build_plain_number_sql,
    normalize_text,
)
from jaxreg.io.layout import Layout
from jaxreg.io.parquet import build_parquet_header
from jaxreg.io.text import prepare_text
from jaxreg.io.workbook import export_sheet

_NUMBER_TYPES = re.compile(
    r"BOOLEAN|FLOAT|DOUBLE|DECIMAL\(.*\)|U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER"
)
_READ_CSV = """read_csv($path, columns = $columns, delim = $delimiter, skip = 1, header = false,
    compression = 'none', quote = '"', escape = $escape, comment = '',
    auto_detect = false, strict_mode = true, hive_partitioning = false)"""
_READ_PARQUET = "read_parquet($path, hive_partitioning = false)"
_UNSUPPORTED_IN_PATH = re.compile(r"[\\\ud800-\udfff]")  # a separator to DuckDB, and not UTF-8
_SAMPLE_ROWS, _SAMPLE_CELLS = 1000, 10_000


class DuckDBSource:
    """The non-blank rows of a file. `resources` closes it, and deletes any temporary copy."""

    def __init__(
        self, layout: Layout, requested: Collection[str], resources: contextlib.ExitStack
    ) -> None:
        def create_path() -> Path:
            return Path(resources.enter_context(tempfile.TemporaryDirectory("-jaxreg")), "table")

        self.layout, path, file_format = layout, layout.path, layout.read_format()
        self.decimal, self._characters = layout.decimal_mark, CHECKED_CHARACTERS
        self._file_format = file_format
        if file_format == "workbook":
            self.header = export_sheet(layout, requested, path := create_path())
        elif file_format != "parquet":
            path, self.header, self._characters = prepare_text(layout, requested, create_path)
        if _UNSUPPORTED_IN_PATH.search(path.absolute().as_posix()):
            path = Path(shutil.copyfile(path, create_path()))
        self._parameters: dict[str, Any] = {"path": glob.escape(str(path.absolute()))}
        self._connection = resources.enter_context(_connect(str(path.absolute())))
        self.numeric_columns: set[int] = set()
        """The positions of the columns that have a numeric type in the file."""
        self._from_clause = self._open_parquet() if file_format == "parquet" else self._open_text()

    def _open_parquet(self) -> str:
        types = [column[1] for column in self._fetch_rows(f"DESCRIBE FROM {_READ_PARQUET}")]
        self.numeric_columns = {i for i, name in enumerate(types) if _NUMBER_TYPES.fullmatch(name)}
        self.header = build_parquet_header(
            self._fetch_rows("SELECT name, num_children FROM parquet_schema($path)"),
            dict(self._fetch_rows("SELECT key, value FROM parquet_kv_metadata($path)")),
        )
        return f"{_READ_PARQUET} AS file({', '.join(f'c{i}' for i in range(len(types)))})"

    def _open_text(self) -> str:
        columns = {f"c{i}": "VARCHAR" for i in range(len(self.header.names))}
        self._parameters |= {"columns": columns, "delimiter": self.header.delimiter}
        self._parameters["escape"] = self.header.escape
        return f"{_READ_CSV} WHERE coalesce({', '.join(columns)}) IS NOT NULL"

    def iter_batches(self, numbers: Sequence[int], labels: Sequence[int]) -> Iterator[list[Any]]:
        """Yield the columns at the indices `numbers` and `labels`, in batches, in file order.

        A missing number is NaN, and an unparsable number is infinity. A missing label is "".
        """
        text_columns = [i for i in numbers if i not in self.numeric_columns]
        if self.decimal is None and text_columns:
            self.decimal = self._infer_decimal(text_columns, _SAMPLE_CELLS)
        # Most files have only plain numbers, whose query is much faster to plan. In a file of
        # integers, the first rows do not determine the decimal mark, and no row requires it.
        row_count = 0
        build_sql = functools.partial(build_plain_number_sql, characters=self._characters)
        for batch in self._query_batches(numbers, labels, build_sql, 0):
            if text_columns and any(np.isinf(column).any() for column in batch[: len(numbers)]):
                break
            row_count += len(batch[0])
            yield batch
        else:
            return
        self.decimal = (
            self.decimal
            or self._infer_decimal(text_columns, None)
            or self._infer_decimal(self._find_other_numbers(numbers), None)
        )
        build_sql = functools.partial(build_number_sql, thousands=self.layout.thousands)
        yield from self._query_batches(numbers, labels, build_sql, row_count)

    def find_columns(self, columns: Sequence[int], pattern: str) -> list[int]:
        """Return the columns in which any cell contains `pattern`."""
        if not columns:
            return []
        flags = ", ".join(f"bool_or(regexp_matches(c{i}::VARCHAR, '{pattern}'))" for i in columns)
        (row,) = self._fetch_rows(f"SELECT {flags} FROM {self._from_clause}")
        return list(itertools.compress(columns, row))

    def read_first_rows(self, columns: Sequence[int]) -> dict[int, Sequence[str]]:
        """Return the first cells of each of `columns` as text."""
        if not columns:
            return {}
        texts = ", ".join(f"coalesce(c{i}::VARCHAR, '')" for i in columns)
        rows = self._fetch_rows(f"SELECT {texts} FROM {self._from_clause} LIMIT {_SAMPLE_ROWS}")
        return dict(zip(columns, zip(*rows, strict=True), strict=False))

    def find_cells(self, columns: Sequence[int], pattern: str, row_count: int) -> dict[int, str]:
        """Return, by row index, a cell that matches `pattern` in the first `row_count` rows."""
        if not columns:
            return {}
        texts = [f"c{i}::VARCHAR" for i in columns]
        cases = " ".join(f"WHEN regexp_matches({text}, '{pattern}') THEN {text}" for text in texts)
        cells = f"SELECT CASE {cases} END AS cell FROM {self._from_clause} LIMIT {row_count:d}"
        numbered = f"SELECT row_number() OVER () - 1, cell FROM ({cells})"
        return dict(self._fetch_rows(f"FROM ({numbered}) WHERE cell IS NOT NULL"))

    def read_cell(self, row_index: int, column_index: int) -> str:
        query = f"SELECT coalesce(c{column_index}::VARCHAR, '') FROM {self._from_clause}"
        return self._fetch_rows(f"{query} LIMIT 1 OFFSET {row_index:d}")[0][0]

    def _find_other_numbers(self, used: Collection[int]) -> list[int]:
        """Return the text columns, other than `used`, whose first cells are numbers or missing."""
        excluded = {*used, *self.numeric_columns, *self.header.index_columns}
        columns = [i for i in range(len(self.header.names)) if i not in excluded]
        return [
            i
            for i, cells in self.read_first_rows(columns).items()
            if all(map(NUMBER.fullmatch, {*map(normalize_text, cells)} - {"", *MISSING_LABELS}))
        ]

    def _infer_decimal(self, columns: Sequence[int], cell_count: int | None) -> str | None:
        """Return the mark that parses more of the first `cell_count` cells, or None for a tie."""
        if not columns:
            return None
        cells = ", ".join(f"c{i}::VARCHAR" for i in columns)
        limit = f"LIMIT {cell_count // len(columns) + 1:d}" if cell_count else ""
        rows = f"SELECT [{cells}] AS cells FROM {self._from_clause} {limit}"
        counts = [f"count_if(isfinite({build_number_sql('cell', mark)}))" for mark in ".,"]
        query = f"SELECT {', '.join(counts)}, bool_or(contains(cell, '.'))"
        query += f" FROM (SELECT unnest(cells) AS cell FROM ({rows}))"
        ((period_count, comma_count, has_period),) = self._fetch_rows(query)
        if period_count != comma_count:
            return "." if period_count > comma_count else ","
        # Where a period separates thousands, a comma is the decimal mark, and not the delimiter.
        is_csv = self._file_format in ("text", "gzip") and self.header.delimiter == ","
        return "." if has_period and is_csv else None

    def _query_batches(
        self,
        numbers: Sequence[int],
        labels: Sequence[int],
        build_sql: Callable[[str, str | None], str],
        offset: int,
    ) -> Iterator[list[Any]]:
        expressions = [
            f"coalesce(c{i}::DOUBLE, 'nan')"
            if i in self.numeric_columns
            else build_sql(f"c{i}::VARCHAR", self.decimal)
            for i in numbers
        ]
        if self._file_format == "workbook":
            expressions = [
                f"if(starts_with(c{i}, '{TYPED_PREFIX}'), try_cast(c{i}[2:] AS DOUBLE), {sql})"
                for i, sql in zip(numbers, expressions, strict=True)
            ]
        expressions += [
            f"if(isfinite(c{i}::DOUBLE), c{i}::VARCHAR, '')"
            if i in self.numeric_columns
            else f"coalesce(c{i}::VARCHAR, '')"
            for i in labels
        ]
        sql = f"SELECT {', '.join(expressions)} FROM {self._from_clause}"
        with self._translate_errors():
            query = self._run_query(f"{sql} OFFSET {offset:d}" if offset else sql)
            for batch in nanoarrow.c_array_stream(query):
                columns = list(batch.children)
                yield [
                    *map(_view_as_floats, columns[: len(numbers)]),
                    *(nanoarrow.Array(column).to_pylist() for column in columns[len(numbers) :]),
                ]

    def _run_query(self, sql: str) -> duckdb.DuckDBPyRelation:
        # Each query has its own cursor, since `iter_batches` may still be reading from another.
        return self._connection.cursor().sql(sql, params=self._parameters)

    def _fetch_rows(self, sql: str) -> list[Any]:
        with self._translate_errors():
            return self._run_query(sql).fetchall()

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Re-raise DuckDB's errors as InputError. Arrow reports them as RuntimeError."""
        try:
            yield
        except (duckdb.Error, RuntimeError) as error:
            raise self._translate_error(str(error)) from None

    def _translate_error(self, message: str) -> InputError:
        """Convert a DuckDB error, which has no structured fields, by parsing its message."""
        if line_match := re.search(r"CSV Error on Line: (\d+)", message):
            line = f"line {int(line_match[1]) + self.header.lines.stop - 1}"
            if counts := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message):
                expected, actual = map(int, counts.groups())
                comparison = "more" if actual > expected else "fewer"
                remedies = [
                    "correct it",
                    "name every column" if actual > expected else "delete it if it is a note",
                    f"pass --skip if line {self.header.lines.start + 1} is not the header",
                ]
                reason = f"{line} has {comparison} cells than the header's {expected}"
                return InputError(reason, remedies=remedies)
            if "unterminated quote" in message:
                return InputError(f"{line} has a quote that is not closed where its cell ends")
            if "encoded" in message:
                reason = f"{line} is not UTF-8, unlike the lines above it"
                return InputError(reason, remedies=["save the file in one encoding"])
        return self.layout.build_read_error(message.partition("\n")[0])


def _connect(path: str) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            # It would evaluate the branches for unusual cells on every cell.
            "disabled_optimizers": "common_subexpressions",
            "enable_external_file_cache": False,
            "temp_directory": "",
        }
    )
    connection.execute("SET allowed_paths = ?", [[path, glob.escape(path)]])
    connection.execute("SET enable_external_access = false")
    connection.execute("SET enable_progress_bar = false")
    return connection


def _view_as_floats(column: Any) -> np.ndarray:
    values = np.frombuffer(column.view().buffer(1), np.float64)
    return values[column.offset : column.offset + len(column)]
