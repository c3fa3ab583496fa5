"""The parsed columns of a file. Rows with missing values are kept, for the model to judge."""

import collections
import contextlib
import difflib
import itertools
import re
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from tqdm import tqdm

from jaxreg.errors import InputError
from jaxreg.io import totals
from jaxreg.io.cells import AMBIGUOUS_NUMBER, MISSING_LABELS, NUMBER, normalize_text
from jaxreg.io.duckdb_source import DuckDBSource
from jaxreg.io.layout import Layout
from jaxreg.io.unlabelled_totals import RunningTotals

_MAX_LISTED_ITEMS = 12
_RANGE = re.compile(r"\D?\d+(\.\d+)? ?(-|–|_|to) ?\D?\d+(\.\d+)?\D*")


class ColumnRequest(NamedTuple):
    """The names of the columns to read. The first of `numbers` is a target."""

    numbers: Sequence[str]
    labels: Sequence[str] = ()
    text_remedies: Sequence[str] = ()
    """The remedies for a column in `numbers` that contains text."""


class Block(NamedTuple):
    """Rows with their indices in the file. A missing number is NaN, and a missing label None."""

    numbers: dict[str, np.ndarray]
    labels: dict[str, np.ndarray]
    row_indices: np.ndarray

    def omit_rows(self, row_indices: Sequence[int]) -> Block:
        if not (is_omitted := np.isin(self.row_indices, row_indices)).any():
            return self
        mask = ~is_omitted
        numbers, labels = ({k: v[mask] for k, v in columns.items()} for columns in self[:2])
        return Block(numbers, labels, self.row_indices[mask])

    @classmethod
    def concatenate(cls, blocks: Sequence[Self]) -> Self:
        return cls(
            {k: np.concatenate([block.numbers[k] for block in blocks]) for k in blocks[0].numbers},
            {k: np.concatenate([block.labels[k] for block in blocks]) for k in blocks[0].labels},
            np.concatenate([block.row_indices for block in blocks]),
        )


@contextlib.contextmanager
def open_reader(layout: Layout, requested: Collection[str]) -> Iterator[Reader]:
    """Open the table whose header has the most `requested` names, in any letter case."""
    requested = {*map(normalize_text, requested)} - {""}
    with contextlib.ExitStack() as resources:
        yield Reader(DuckDBSource(layout, requested, resources), requested)


class Reader:
    """A file's non-blank rows. Row indices count from 0; row numbers, in options, from 1."""

    def __init__(self, source: DuckDBSource, requested: set[str]) -> None:
        self.layout, self._source = source.layout, source
        names = source.header.names
        counts = collections.Counter(map(str.casefold, names))
        spellings = {name.casefold(): name for name in sorted(requested)}
        self.names = tuple(
            name
            if name in requested or counts[name.casefold()] > 1
            else spellings.get(name.casefold(), name)
            for name in names
        )
        """The header's names, each in the requested letter case if that is unambiguous."""

    def get_column_index(self, name: str) -> int:
        """Return the index of the only column called `name`."""
        if name not in self.names:
            remedies = [self._suggest_column(name)]
            raise InputError(f"the file has no column {name!r}", remedies=remedies)
        index = self.names.index(name)
        if self.names.count(name) > 1:
            other_index = self.names.index(name, index + 1)
            reason = f"columns {index + 1} and {other_index + 1} are both named {name!r}"
            raise InputError(reason, remedies=["rename one"])
        return index

    def is_na(self, name: str, row_index: int) -> bool:
        """Return whether a cell is a missing label only because `layout.keep_na` is false."""
        text = normalize_text(self._source.read_cell(row_index, self.get_column_index(name)))
        return text in MISSING_LABELS and not self.layout.keep_na

    def list_index_columns(self) -> list[str]:
        """Return the named columns that pandas or R saved as the table's index."""
        return [self.names[i] for i in self._source.header.index_columns if self.names[i]]

    def list_unused_columns(self, used: Sequence[str]) -> list[str]:
        """Return the columns other than `used` and an index. Unnamed columns must be empty."""
        excluded = {*map(self.get_column_index, used), *self._source.header.index_columns}
        unused = [i for i in range(len(self.names)) if i not in excluded]
        unnamed = [i for i in unused if not self.names[i]]
        for i in self._source.find_columns(unnamed, r"\S"):
            raise InputError(
                f"column {i + 1} has no name", remedies=["name it", "list the features"]
            )
        return [self.names[i] for i in unused if self.names[i]]

    def find_numeric_columns(self, names: Sequence[str], encoded: Collection[str]) -> list[str]:
        """Return the columns that contain any number, and so must contain only numbers.

        The exceptions are categorical columns, columns of ranges such as 18-24, and the columns
        in `encoded` that also contain text.
        """
        source = self._source
        indices = [
            i for i in map(self.get_column_index, names) if i not in source.header.factor_columns
        ]
        untyped = source.find_columns(
            [i for i in indices if i not in source.numeric_columns], r"^\PL*\d"
        )
        numeric = source.numeric_columns.copy()
        for i, first_cells in source.read_first_rows(untyped).items():
            cells = [cell for cell in self._clean_labels(first_cells) if cell is not None]
            number_count = sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
            has_ranges = sum(bool(_RANGE.fullmatch(cell)) for cell in cells) > number_count
            if not has_ranges and (number_count == len(cells) or self.names[i] not in encoded):
                numeric.add(i)
        return [self.names[i] for i in indices if i in numeric]

    def read_columns(self, request: ColumnRequest) -> Block:
        return Block.concatenate(list(self.iter_blocks(request)))

    def iter_blocks(self, request: ColumnRequest) -> Iterator[Block]:
        """Yield blocks of bounded size. Errors that concern the entire file are raised last."""
        blocks = self._iter_unchecked_blocks(request)
        if (first_block := next(blocks, None)) is None:
            raise InputError("no rows remain after --drop-rows", parameter="drop_rows")
        checks_totals = bool(request.numbers) and not self.layout.keep_totals
        if checks_totals:
            first_block = self._omit_totals(first_block, blocks)
        running_totals = RunningTotals.empty(len(first_block.numbers))
        for block in itertools.chain([first_block], blocks):
            for name, values in block.numbers.items():
                if np.isinf(values).any():
                    raise self._build_number_error(block, name, request.text_remedies)
            if checks_totals:
                running_totals = running_totals.add_rows(
                    [*block.numbers.values()], block.row_indices
                )
            yield block
        if checks_totals and (row_index := running_totals.find_summary()) is not None:
            raise _build_totals_error(np.array([row_index]))

    def _iter_unchecked_blocks(self, request: ColumnRequest) -> Iterator[Block]:
        """Yield the non-empty blocks, in which an invalid number is infinity."""
        numbers, labels = (list(dict.fromkeys(names)) for names in request[:2])
        indices = ([*map(self.get_column_index, names)] for names in (numbers, labels))
        dropped_indices = [row_number - 1 for row_number in self.layout.drop_rows]
        row_count = 0
        is_hidden = not (sys.stderr and sys.stderr.isatty())
        with tqdm(
            unit=" rows", unit_scale=True, leave=False, delay=0.5, disable=is_hidden
        ) as progress:
            for batch in self._source.iter_batches(*indices):
                block = Block(
                    dict(zip(numbers, batch, strict=False)),
                    dict(zip(labels, map(self._clean_labels, batch[len(numbers) :]), strict=True)),
                    np.arange(row_count, row_count := row_count + len(batch[0])),
                ).omit_rows(dropped_indices)
                if len(block.row_indices):
                    yield block
                progress.update(len(batch[0]))
        if row_count == 0:
            raise InputError(f"{self.layout.path.name!r} has a header but no rows")
        if (row_number := max(self.layout.drop_rows, default=0)) > row_count:
            reason = f"--drop-rows names row {row_number}, but the last is row {row_count}"
            raise InputError(reason, parameter="drop_rows")

    def _clean_labels(self, cells: Sequence[str]) -> np.ndarray:
        missing = {""} if self.layout.keep_na else {"", *MISSING_LABELS}
        texts = {cell: normalize_text(cell) for cell in set(cells)}
        labels = {cell: None if text in missing else text for cell, text in texts.items()}
        return np.array([labels[cell] for cell in cells], object)

    def _omit_totals(self, block: Block, later_blocks: Iterator[Block]) -> Block:
        """Return the first block without its summary rows. If it has any, append the others."""
        confirmed, suspected = self._find_totals(block)
        if (confirmed or suspected) and (remaining := list(later_blocks)):
            block = Block.concatenate([block, *remaining])
            confirmed, suspected = self._find_totals(block)
        if suspected or len(confirmed) == len(block.row_indices):
            raise _build_totals_error(block.row_indices[suspected or confirmed])
        if confirmed:
            numbers = _format_list([str(block.row_indices[i] + 1) for i in confirmed])
            message = f"omitted the totals or means in these rows: {numbers}"
            warnings.warn(f"{message}; pass --keep-totals if they are data", stacklevel=1)
        return block.omit_rows(block.row_indices[list(confirmed)].tolist())

    def _find_totals(self, block: Block) -> totals.Summaries:
        source, row_indices = self._source, block.row_indices
        numeric = {name for name, values in block.numbers.items() if not np.isinf(values).any()}
        text_columns = [
            i
            for i, name in enumerate(self.names)
            if name not in numeric and i not in source.numeric_columns
        ]

        def find_labels(pattern: str) -> dict[int, str]:
            cells = source.find_cells(text_columns, pattern, int(row_indices[-1]) + 1)
            positions = np.flatnonzero(np.isin(row_indices, list(cells))).tolist()
            return {position: cells[row_indices[position]] for position in positions}

        labels = find_labels(totals.LABEL_PATTERN)
        statistic_labels = find_labels(totals.STATISTIC_PATTERN) if labels else {}
        values = np.array(list(block.numbers.values())).T
        summaries = totals.find_summaries(values, labels, statistic_labels)
        if any(summaries):
            return summaries
        group_labels = find_labels(totals.GROUP_PATTERN)
        return totals.Summaries(suspected=totals.find_group_summaries(values, group_labels))

    def _build_number_error(self, block: Block, name: str, remedies: Sequence[str]) -> InputError:
        invalid_indices = block.row_indices[np.isinf(block.numbers[name])]
        row_index = int(invalid_indices[0])
        text = normalize_text(self._source.read_cell(row_index, self.get_column_index(name)))
        reason = f"expected a finite number, but found {text[:40]!r}"
        if self._source.decimal is None and AMBIGUOUS_NUMBER.fullmatch(text):
            mark, fraction = text[-4], text.replace(",", ".").rstrip("0").rstrip(".")
            reason = f"found the ambiguous number {text!r}"
            remedies = [
                f"pass --decimal {mark} if it is {fraction}",
                f"pass --thousands {mark} if it is {text.replace(mark, '')}",
            ]
        elif NUMBER.fullmatch(text) and (marks := set(text) & set(".,") - {self._source.decimal}):
            remedies = [f"pass --decimal {min(marks)} if every number has that mark", *remedies]
        elif len(invalid_indices) == 1 and len(block.row_indices) > 1:
            condition = "contains units" if row_index == 0 else "is not data"
            remedies = ["correct it", f"pass --drop-rows {row_index + 1} if that row {condition}"]
        return InputError(reason, column=name, row_index=row_index, remedies=remedies)

    def _suggest_column(self, name: str) -> str:
        """Return a remedy for a `name` that is not in the header."""
        if len(self.names) == 1 and name in self.names[0]:
            return f"the header is one column, {self.names[0][:80]!r}; pass --delimiter"
        casefolded = {other.casefold(): other for other in self.names}
        if matches := difflib.get_close_matches(name.casefold(), casefolded):
            return f"did you mean {' or '.join(repr(casefolded[match]) for match in matches)}?"
        return f"the header contains {_format_list([repr(other[:40]) for other in self.names])}"


def _build_totals_error(row_indices: np.ndarray) -> InputError:
    row_numbers = ",".join(map(str, row_indices[:100] + 1))
    return InputError(
        "found what may be a total or a mean of other rows",
        row_index=int(row_indices[0]),
        remedies=[f"pass --drop-rows {row_numbers} if it is", "pass --keep-totals if it is data"],
    )


def _format_list(items: Sequence[str]) -> str:
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(items[:_MAX_LISTED_ITEMS]) + suffix
