"""One sheet of a workbook as CSV, so that its cells follow the rules of a text file."""

import csv
import io
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from jaxreg.errors import InputError
from jaxreg.io.cells import TYPED_PREFIX, normalize_text
from jaxreg.io.header import MAX_SEARCHED_LINES, Header, find_header
from jaxreg.io.layout import Layout
from jaxreg.runtime.extras import import_extra


def export_sheet(layout: Layout, requested: Collection[str], path: Path) -> Header:
    """Write to `path` the sheet that has the most `requested` columns, from its header on."""
    sheets, headers = _read_sheets(layout), {}
    for name, lines in sheets.items():
        if header := find_header(
            lines[: layout.skip + MAX_SEARCHED_LINES], layout.skip, requested, ","
        ):
            headers[name] = header
    if not headers:
        raise InputError(f"{layout.path.name!r} is empty", parameter="path")
    counts = {name: header.count_matches(requested) for name, header in headers.items()}
    name, *others = (name for name, count in counts.items() if count == max(counts.values()))
    if others and counts[name]:
        reason = f"the sheets {name!r} and {others[0]!r} both have the model's columns"
        raise InputError(reason, parameter="sheet", remedies=["select one with --sheet"])
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(["header\n", *sheets[name][headers[name].lines.stop :]])
    return headers[name]


def _read_sheets(layout: Layout) -> dict[str, list[str]]:
    """Return the CSV lines of `layout.sheet`, or of every visible worksheet."""
    calamine = import_extra("python_calamine", "spreadsheet")
    try:
        with layout.path.open("rb") as file, calamine.load_workbook(file) as workbook:
            if layout.sheet not in (None, *workbook.sheet_names):
                reason = f"the workbook has no sheet {layout.sheet!r}"
                remedies = [f"pass --sheet with one of {str(workbook.sheet_names)[1:-1]}"]
                raise InputError(reason, parameter="sheet", remedies=remedies)
            visible = calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible
            names = [s.name for s in workbook.sheets_metadata if (s.typ, s.visible) == visible]
            sheets = {}
            for name in names if layout.sheet is None else [layout.sheet]:
                sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
                rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
                sheets[name] = [_format_row(row) for row in rows]
            return sheets
    except calamine.CalamineError as error:
        raise layout.build_read_error(f"it is not a valid workbook ({error})") from None


def _format_row(row: Sequence[Any]) -> str:
    cells = (
        TYPED_PREFIX + repr(cell).removesuffix(".0")
        if isinstance(cell, float)
        else normalize_text(str(getattr(cell, "value", cell)))  # an error's value is "#DIV/0!"
        for cell in row
    )
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(cells)
    return line.getvalue()
