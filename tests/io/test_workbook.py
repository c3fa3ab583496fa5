import datetime
import sys

import pytest
import xlsxwriter

from jaxreg.errors import InputError

ROWS = [["x", "y"], [1.234, 1 / 3], [950, 4e-30], [-2, 7]]
VALUES = {"x": [1.234, 950, -2], "y": [1 / 3, 4e-30, 7]}


@pytest.fixture
def write_workbook(tmp_path):
    """Return a function that writes each keyword's rows to a sheet, from cell B2 on."""

    def write_sheets(**sheets):
        with xlsxwriter.Workbook(
            tmp_path / "a.xlsx", {"default_date_format": "d/m/yy"}
        ) as workbook:
            for name, rows in sheets.items():
                sheet = workbook.add_worksheet(name)
                for row_index, row in enumerate(rows, 1):
                    sheet.write_row(row_index, 1, row)
                if name == "hidden":
                    sheet.hide()
        return tmp_path / "a.xlsx"

    return write_sheets


@pytest.mark.parametrize("layout", [{}, {"decimal": ","}])
def test_the_visible_sheet_with_the_columns_is_read(write_workbook, read_values, layout):
    path = write_workbook(notes=[["About"]], empty=[], hidden=ROWS, data=[["Title"], [], *ROWS])
    assert read_values(path, **layout) == VALUES


def test_two_sheets_with_the_columns_require_an_option(write_workbook, read_values):
    path = write_workbook(old=ROWS[:2], new=ROWS)
    with pytest.raises(InputError, match=r"'old' and 'new' .* --sheet"):
        read_values(path)
    with pytest.raises(InputError, match="one of 'old', 'new'"):
        read_values(path, sheet="other")
    assert read_values(path, sheet="new") == VALUES


def test_labels_have_the_text_of_a_csv_export(write_workbook, read_values):
    cells = [7, "007", 'a, "b"\nc', datetime.date(2024, 1, 31), "NA"]
    path = write_workbook(data=[["g", "y"], *([cell, 1] for cell in cells)])
    assert read_values(path, ["y"], ["g"])["g"] == ["7", "007", 'a, "b" c', "2024-01-31", None]


def test_an_error_cell_is_reported(tmp_path, read_values):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column("A1", ["y", 1])
        sheet.write_formula("A3", "=1/0", None, "#DIV/0!")
    with pytest.raises(InputError, match="'#DIV/0!' at row 1"):
        read_values(tmp_path / "a.xlsx")


def test_a_missing_extra_says_how_to_install_it(write_workbook, read_values, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(ImportError, match=r"\[spreadsheet\]"):
        read_values(write_workbook(data=ROWS))


def test_a_numeric_cell_does_not_show_the_decimal_mark_of_text(write_workbook, read_values):
    path = write_workbook(data=[["x", "y"], [950, 3.5], ["1.200", 4.125]])
    with pytest.raises(InputError, match=r"ambiguous number '1\.200'"):
        read_values(path)
    assert read_values(path, thousands=".") == {"x": [950, 1200], "y": [3.5, 4.125]}


@pytest.mark.parametrize("text", ["3,5", "3.5"])
def test_a_text_cell_can_have_either_decimal_mark(write_workbook, read_values, text):
    path = write_workbook(data=[["x", "y"], [1.234, text], [950, 4.125]])
    assert read_values(path) == {"x": [1.234, 950], "y": [3.5, 4.125]}
