"""A table that renders as text in a terminal and as HTML in a notebook."""

import dataclasses
import html
import numbers
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from jaxreg.errors import InputError

MAX_ROWS = 60
"""The number of rows that a truncated table shows, half from each end."""


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Table:
    """Named columns of equal length. Numbers are right-aligned, and None renders as a dash.

    Attributes:
        title: a line above the table, or "".
        data: each column's values, by name, in order.
        notes: lines below the table.
        formats: format specs for numbers, by column name. The default is ".6g".

    >>> Table("Estimates", {"term": ["x", "slope"], "value": [0.5, -12.25]})
    Estimates
    term    value
    x         0.5
    slope  -12.25
    """

    title: str
    data: Mapping[str, Any]
    notes: Sequence[str] = ()
    formats: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        data = {name: tuple(map(_unwrap_scalar, values)) for name, values in self.data.items()}
        lengths = {name: len(values) for name, values in data.items()}
        if len(set(lengths.values())) > 1:
            raise InputError(f"columns must have equal lengths, not {lengths}", parameter="data")
        object.__setattr__(self, "data", data)
        object.__setattr__(self, "notes", tuple(self.notes))

    @property
    def columns(self) -> dict[str, list[Any]]:
        """Lists of Python values, in the form that pandas and polars accept."""
        return {name: list(values) for name, values in self.data.items()}

    def __repr__(self) -> str:
        columns = (_pad_cells(*self._format_column(name)) for name in self.data)
        rows = ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
        title = [escape_control_characters(self.title)] if self.title else []
        return "\n".join([*title, *rows, *map(escape_control_characters, self.notes)])

    def _repr_html_(self) -> str:
        columns = (_tag_cells(*self._format_column(name)) for name in self.data)
        rows = [f"<tr>{''.join(row)}</tr>" for row in zip(*columns, strict=True)]
        title = f"<p><b>{_escape_html(self.title)}</b></p>" if self.title else ""
        notes = f"<p>{'<br>'.join(map(_escape_html, self.notes))}</p>" if self.notes else ""
        table = f"<thead>{''.join(rows[:1])}</thead><tbody>{''.join(rows[1:])}</tbody>"
        # The classes stop MathJax from parsing dollar signs as delimiters.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{title}<table>{table}</table>{notes}</div>'
        )

    def _format_column(self, name: str) -> tuple[list[str], bool]:
        """Return the column's heading and cells as text, and whether it contains numbers."""
        values, spec = self.data[name], self.formats.get(name)
        is_numeric = any(map(_is_number, values))
        if len(values) > MAX_ROWS + 1:
            values = (*values[: MAX_ROWS // 2], "...", *values[-MAX_ROWS // 2 :])
        cells = [_format_cell(value, spec) for value in values]
        return [escape_control_characters(name), *cells], is_numeric


def escape_control_characters(text: Any) -> str:
    """Replace unprintable characters with escape sequences, so no terminal interprets them."""
    if (text := str(text)).isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _escape_html(text: str) -> str:
    return html.escape(escape_control_characters(text))


def _unwrap_scalar(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _format_cell(value: Any, spec: str | None) -> str:
    if not _is_number(value):
        return "-" if value is None else escape_control_characters(value)
    return format(value, spec or ("d" if isinstance(value, int) else ".6g"))


def _pad_cells(cells: list[str], align_right: bool) -> list[str]:
    width = max(map(_get_display_width, cells))
    paddings = [(" " * (width - _get_display_width(cell)), cell) for cell in cells]
    return [padding + cell if align_right else cell + padding for padding, cell in paddings]


def _tag_cells(cells: list[str], align_right: bool) -> list[str]:
    style = f'style="text-align:{"right" if align_right else "left"}"'
    heading, *body = map(html.escape, cells)
    return [f"<th {style}>{heading}</th>", *(f"<td {style}>{cell}</td>" for cell in body)]


def _get_display_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    if text.isascii():
        return len(text)
    base_characters = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in base_characters)
