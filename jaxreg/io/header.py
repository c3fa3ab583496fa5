"""The header of a table, which in a text file is the line that names the requested columns."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jaxreg.io.cells import MISSING_LABELS, NUMBER, normalize_text

MAX_SEARCHED_LINES = 500

_DELIMITERS = "\t;,| "  # in order of preference: an earlier one is rarer inside a column name
_QUOTED_FIELD = re.compile(rf"(?<![^{_DELIMITERS}])\"(?:[^\"]|\"\")*\"|[\"']")
_SAMPLE_LINES = 20
_INDEX_NAME = re.compile(r"|Unnamed: 0(\.\d+)*|\.\.\.1|__index_level_\d+__")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+")
_PADDING = re.compile(r"^ +| +$|(?<= ) +", re.MULTILINE)
_MAX_ROW_NUMBER_STEP = 10  # on average, in a subset of an R data frame


class Header(NamedTuple):
    names: tuple[str, ...]
    index_columns: frozenset[int] = frozenset()
    """The positions of the row labels that pandas and R save with a table."""
    factor_columns: frozenset[int] = frozenset()
    """The positions of the columns that the file declares categorical."""
    delimiter: str = ","
    escape: str = '"'
    """The character that precedes a quote inside a quoted cell."""
    lines: range = range(0)
    """The indices of the lines that the header occupies."""
    is_padded: bool = False
    """Whether the delimiter is a run of spaces, which aligns the columns."""

    def count_matches(self, requested: Collection[str]) -> int:
        return len({name.casefold() for name in self.names} & {*map(str.casefold, requested)})


def find_header(
    lines: Sequence[str], start: int, requested: Collection[str], delimiter: str | None
) -> Header | None:
    """Return the record from `lines[start]` on that has the most `requested` names, if any.

    A title can contain those names too, so a tie goes to the later record, unless there is a row
    of data between the two. Notes such as `Target,y` and `Rows,8` are not a table with data.
    """
    if lines and (declaration := re.fullmatch(r'"?sep=(.)"?[\s,;]*', lines[0], re.IGNORECASE)):
        delimiter, start = delimiter or declaration[1], max(start, 1)
    header, best_count, has_data, has_notes = None, 0, False, False
    for record in _iter_records(lines, start, delimiter):
        count = record.count_matches(requested)
        if header is None or count > best_count:
            header, best_count, has_data = record, count, False
        elif _is_data_row(record, header):
            if best_count == 1 and _is_note(header) and _is_note(record):
                has_notes = True
                continue
            has_data = True
            is_numeric = all(map(NUMBER.fullmatch, record.names))
            if is_numeric or best_count == len(requested):
                break
        elif has_notes and record.names == header.names:  # a second table
            break
        elif count == best_count and not has_data and (count or len(record.names) > 1):
            header = record
    return header and _align_with_rows(header, lines)


def find_index_columns(names: Sequence[str]) -> frozenset[int]:
    """Return the positions of the names that pandas and R give to a saved index."""
    first_named = next((i for i, name in enumerate(names) if name), 0)
    positions = (i for i, name in enumerate(names) if name or i < first_named)
    return frozenset(i for i in positions if _INDEX_NAME.fullmatch(names[i]))


def strip_padding(text: str) -> str:
    """Return the lines of `text` with single spaces, and with none at either end."""
    return _PADDING.sub("", text)


def _iter_records(lines: Sequence[str], start: int, delimiter: str | None) -> Iterator[Header]:
    """Yield the non-blank records. Each has its own delimiter, since a title has no dialect."""
    while start < len(lines):
        following = list(lines[start : start + _SAMPLE_LINES])
        if following[0].count('"') == 1 and '"' not in "".join(following[1:]):
            following[0] = following[0].lstrip('"')  # a quote that is never closed
        record_delimiter = delimiter or _sniff_delimiter(following)
        reader = csv.reader(following, delimiter=record_delimiter, skipinitialspace=True)
        names = tuple(map(normalize_text, next(reader)))
        if record_delimiter == " " and names[:1] == ("#",):  # as in the header of numpy.savetxt
            names = names[1:]
        line_range = range(start, start := start + reader.line_num)
        if any(names):
            yield Header(names, delimiter=record_delimiter, lines=line_range)


def _sniff_delimiter(lines: Sequence[str]) -> str:
    """Return the delimiter of the record that starts at `lines[0]`.

    The sniffer gets only that record: it fails on a ragged row, and counts decimal commas.
    """
    record, _, rows = _QUOTED_FIELD.sub("_", "".join(lines)).partition("\n")
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    candidates = "".join(c for c in _DELIMITERS if c in record and (c in rows or not rows.strip()))
    return sniffer.sniff(record, candidates).delimiter if candidates else ","


def _is_data_row(record: Header, header: Header) -> bool:
    """Return whether `record` fits below `header`, and has a number or a missing value."""
    width = max(i for i, name in enumerate(header.names, 1) if name)
    cells = record.names[:width] if header.names[0] else record.names[1:width]
    is_aligned = record.delimiter == header.delimiter and len(record.names) >= width > 1
    return is_aligned and any(
        not cell or cell in MISSING_LABELS or NUMBER.fullmatch(cell) for cell in cells
    )


def _is_note(record: Header) -> bool:
    """Return whether `record` may be a key and its value."""
    cells = [cell for cell in record.names if cell]
    return len(cells) <= 2 and not (NUMBER.fullmatch(cells[0]) or cells[0] in MISSING_LABELS)


def _align_with_rows(header: Header, lines: Sequence[str]) -> Header:
    """Return `header` with one name per cell of its first rows, and with its index columns."""
    lines = [line for line in lines[header.lines.stop :] if line.strip()]
    # R's write.table escapes a quote with a backslash.
    escape = "\\" if header.delimiter == " " and any('\\"' in line for line in lines) else None
    if header.delimiter == " " and any(map(_PADDING.search, lines)):
        # Two spaces enclose an empty cell only if every row then has the width of the header.
        widths = {len(row) for row in csv.reader(lines, delimiter=" ", escapechar=escape)}
        if widths != {len(header.names)}:
            header, lines = header._replace(is_padded=True), [*map(strip_padding, lines)]
    records = csv.reader(lines[:_SAMPLE_LINES], delimiter=header.delimiter, escapechar=escape)
    rows = [[*map(normalize_text, row)] for row in records if "".join(row).strip()]
    names, width = header.names, len(rows[0]) if rows else len(header.names)
    has_fractions = any(_FRACTION.fullmatch(row[0]) for row in rows)
    if width > len(names) and not any("".join(row[len(names) :]).strip() for row in rows):
        names += ("",) * (width - len(names))
    elif width == len(names) + 1 and _has_row_names(rows, lines[0], header.delimiter):
        names = ("", *names)
    elif not any(names[width:]):
        names = names[:width]
    # Below a title, an unnamed column of fractions probably has its name in the line above.
    is_data = has_fractions and header.lines.start > 0 and not names[0]
    index_columns = frozenset() if is_data else find_index_columns(names)
    return header._replace(names=names, index_columns=index_columns, escape=escape or '"')


def _has_row_names(rows: Sequence[Sequence[str]], first_line: str, delimiter: str) -> bool:
    """Return whether the first cells are row names, above which R's write.table omits a name."""
    columns = list(zip(*(row for row in rows if len(row) == len(rows[0])), strict=True))
    names = columns[0]
    if len(set(names)) < len(names):
        return False
    is_quoted = first_line.startswith('"')
    if is_quoted and first_line.count('"') < 2 * len(columns):  # R does not quote numbers
        return True
    if not all(map(any, columns)):  # a doubled delimiter
        return False
    if delimiter == "," and not is_quoted and _may_have_split_numbers(columns):
        return False
    if all(map(str.isdecimal, names)):
        numbers = [*map(int, names)]
        return numbers == sorted(numbers) and numbers[-1] <= _MAX_ROW_NUMBER_STEP * len(numbers)
    return not any(NUMBER.fullmatch(name) for name in names)


def _may_have_split_numbers(columns: Sequence[Sequence[str]]) -> bool:
    """Return whether two adjacent columns may be one, with a decimal or a thousands comma."""
    has_period = any(map(_FRACTION.fullmatch, itertools.chain(*columns)))
    pattern = re.compile(r"-?\d{1,3},\d{3}(\.\d+)?" if has_period else r"-?\d+,\d+")
    return any(
        all(pattern.fullmatch(",".join(cells)) for cells in zip(*pair, strict=True))
        for pair in itertools.pairwise(columns)
    )
