import gzip
import os
import re
import sys
import tempfile
import unicodedata

import numpy as np
import pandas as pd
import pytest

from jaxreg.errors import InputError
from jaxreg.io.layout import Layout
from jaxreg.io.reader import ColumnRequest, open_reader

CLEAN = "größe,y\n1.5,1200.25\n-2,4\n3.25,0.5\n"
VALUES = {"größe": [1.5, -2, 3.25], "y": [1200.25, 4, 0.5]}
FRAME = pd.DataFrame(VALUES)
DECIMAL_COMMAS = CLEAN.replace(",", ";").replace(".", ",")
R_TABLE = '"größe" "y"\n"1" 1.5 1200.25\n"2" -2 4\n"2.1" 3.25 0.5\n'
ROW_COUNT = 300_000


def raises_input_error(text):
    return pytest.raises(InputError, match=re.escape(text))


EQUIVALENT_FORMATS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " "),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "crlf, then lf": CLEAN.replace("\n", "\r\n", 2),
    "lf, then crlf": CLEAN[:-1] + "\r\n",
    "cr before crlf": CLEAN.replace("\n", "\r\r\n"),
    "quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "quoted after a byte-order mark": "\ufeff" + re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "quoted after a space": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN).replace(",", ", "),
    "padded": CLEAN.replace(",", " , "),
    "padded with no-break spaces": CLEAN.replace(",", "\xa0,\xa0"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "blank lines": "\n\n" + CLEAN.replace("\n", "\n\n"),
    "blank crlf lines": ("\n\n" + CLEAN.replace("\n", "\n\n")).replace("\n", "\r\n"),
    "lines of whitespace": CLEAN.replace("4\n", "4\n   \n\t\n , \n") + "  ",
    "rows of separators": ",\n" + CLEAN + ",\n,,,\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators in the header": CLEAN.replace("y\n", "y,\n"),
    "trailing separators in the rows": CLEAN.replace("\n", ";\n")
    .replace(",", ";")
    .replace("y;", "y"),
    "no last newline": CLEAN[:-1],
    "title": "Survey\nof 2020, final\n\n" + CLEAN,
    "title that is a year": "2020\n" + CLEAN,
    "title that is the target": "y\n" + CLEAN,
    "title that mentions the target": "Model of y by size\nMade on 5 May 2020\n" + CLEAN,
    "title of two lines": '"Survey\nof 2020",\n' + CLEAN,
    "title with one quote": 'Sales of 5" disks\n' + CLEAN,
    "title with one leading quote": '"Sales\n' + CLEAN,
    "padded title": "Survey,\n,\n" + CLEAN,
    "notes": "Year,2020\nTarget,y\nUnits,kg\n\n" + CLEAN,
    "notes with another delimiter": "Survey, 2020, final\n" + DECIMAL_COMMAS,
    "long comments": "# a comment, 1\n" * 300 + CLEAN,
    "sep line": "sep=^\n" + CLEAN.replace(",", "^"),
    "decimal commas": DECIMAL_COMMAS,
    "quoted decimal commas": re.sub(r"[^;\n]+", r'"\g<0>"', DECIMAL_COMMAS).replace(";", ","),
    "thousands commas": CLEAN.replace("1200.25", '"1,200.25"'),
    "thousands periods": DECIMAL_COMMAS.replace("1200", "1.200"),
    "thousands spaces": DECIMAL_COMMAS.replace("1200", "1\u202f200"),
    "thousands apostrophes": CLEAN.replace("1200", "1'200"),
    "minus sign": CLEAN.replace("-", "−"),
    "upper-case target": CLEAN.replace("y", "Y"),
    "pandas index": FRAME.to_csv(),
    "pandas index, saved twice": FRAME.reset_index(names="Unnamed: 0").to_csv(),
    "pandas index of two levels": FRAME.set_axis([list("aab"), [1, 2, 1]]).to_csv(),
    "write.csv": '"",' + R_TABLE.replace(" ", ","),
    "write.table": R_TABLE,
    "write.table with commas": R_TABLE.replace(" ", ","),
    "write.table without quotes": R_TABLE.replace('"', "").replace("2.1", "3").replace(" ", "\t"),
    "windows-1252": CLEAN.encode("cp1252"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a byte-order mark": CLEAN.encode("utf-16-be"),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip of two members": b"".join(gzip.compress(s.encode()) for s in (CLEAN[:12], CLEAN[12:])),
    "gzip of utf-16": gzip.compress(("Title\r\n" + DECIMAL_COMMAS).encode("utf-16")),
}


@pytest.mark.parametrize("file_format", EQUIVALENT_FORMATS)
def test_a_common_format_gives_the_clean_values(write_file, read_values, file_format):
    assert read_values(write_file(EQUIVALENT_FORMATS[file_format])) == VALUES


@pytest.mark.parametrize(
    ("content", "layout"),
    [
        (CLEAN.replace(",", ":"), {"delimiter": ":"}),
        (CLEAN.encode("cp850"), {"encoding": "cp850"}),
        ("a,y\n1,2\n\n" + CLEAN, {"skip": 2}),
        ('"Survey\nof 2020",\n' + CLEAN, {"skip": 2}),
        (CLEAN.replace("y\n", "y\ncm,kg\n"), {"drop_rows": (1,)}),
        (DECIMAL_COMMAS.replace("1200", "1.200"), {"decimal": ",", "thousands": "."}),
        (CLEAN.replace("1200", "1_200"), {"thousands": "_"}),
    ],
)
def test_an_option_overrides_detection(write_file, read_values, content, layout):
    assert read_values(write_file(content), **layout) == VALUES


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ('"a\nb",y\n1,2\n', "a b"),
        ("mass, kg;y\n1,0;2\n", "mass, kg"),
        ("a;b,y\n1,2\n", "a;b"),
        ('size 5",y\n1,2\n', 'size 5"'),
        ("the 'big' one;y\n1;2\n", "the 'big' one"),
        ('"a""; SELECT 1 --",y\n1,2\n', 'a"; SELECT 1 --'),
        ("$path,y\n1,2\n", "$path"),
        ("Y,y\n1,2\n", "Y"),
        ("PAR1,y\n1,2\n", "PAR1"),
        ("año,y\n1,2\n".encode("cp1252"), "año"),
        ("price €,y\n1,2\n".encode("cp1252"), "price €"),
    ],
)
def test_a_column_name_is_text(write_file, read_values, content, name):
    assert read_values(write_file(content)) == {name: [1], "y": [2]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("größe,y\n\n", "a header but no rows"),
        ("größe,y,y\n1,2,3\n", "columns 2 and 3 are both named 'y'"),
        ("Title\nsize,yy\n1,2\n", "did you mean 'yy'?"),
        ("1,2\n3,4\n", "the header contains '1', '2'"),
        ("x:y\n1:2\n", "pass --delimiter"),
        ("x,,y\n1,2,3\n", "column 2 has no name"),
        ("x,z\n,y\n0.5,2\n", "column 1 has no name"),
        ("x,y\n1,2,5\n2,3,7\n", "line 2 has more cells"),
        (CLEAN + "1,2,3\n", "line 5 has more cells"),
        ("Title\n\n" + CLEAN + "1\n", "line 7 has fewer cells"),
        (CLEAN + '1,"2\n3,4\n', "line 5 has a quote"),
        (CLEAN + CLEAN, "found 'y' at row 3"),
        (CLEAN.replace("y\n", "y\ncm,kg\n"), "pass --drop-rows 1 if that row contains units"),
        (CLEAN + "1,inf\n", "'inf' at row 3, column 'y'"),
        (CLEAN + "1,18_24\n", "'18_24' at row 3, column 'y'"),
        (CLEAN + '1,"1,25"\n', "'1,25' at row 3, column 'y'"),
        (DECIMAL_COMMAS + "1;1.25\n", "'1.25' at row 3, column 'y'"),
        (CLEAN + "#1,2\n", "'#1' at row 3, column 'größe'"),
        ("x,y\né,1\n".encode() + b"\xe9,2\n", "mixes UTF-8 and Windows-1252"),
        (bytes(range(256)) * 4, "is not UTF-8, UTF-16 or Windows-1252 text"),
        (gzip.compress(CLEAN.encode())[:-9], "gzip data is corrupted"),
    ],
)
def test_an_invalid_file_raises_an_error_with_its_cause(write_file, read_values, content, message):
    with raises_input_error(message):
        read_values(write_file(content))


@pytest.mark.parametrize(
    "content", [*(f"x{c}y\n1.200{c}3\n950{c}2\n" for c in ";\t| "), 'x,y\n"1,200",3\n950,2\n']
)
def test_an_ambiguous_number_requires_an_option(write_file, read_values, content):
    path, mark = write_file(content), content[content.index("200") - 1]
    with raises_input_error(
        f"--decimal {mark} if it is 1.2, or pass --thousands {mark} if it is 1200"
    ):
        read_values(path)
    assert read_values(path, decimal=mark)["x"] == [1.2, 950]
    assert read_values(path, thousands=mark)["x"] == [1200, 950]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x,y\n1.200,3\n950,2\n", [1.2, 950]),
        ("x;y\n1.200;3,5\n950;2\n", [1200, 950]),
        ("x;y\n1.200;3\n0.950;2\n", [1.2, 0.95]),
        ("x;y\n1.200;3\n2.000.950;2\n", [1200, 2_000_950]),
        ('x,y\n"1,200",3.5\n"1,20,000",2\n', [1200, 120_000]),
        ("x,y\nTRUE,3\nfalse,2\n", [1, 0]),
    ],
)
def test_other_cells_determine_the_number_format(write_file, read_values, content, expected):
    assert read_values(write_file(content))["x"] == expected


@pytest.mark.parametrize(
    ("last_rows", "message"),
    [
        ("1,n.d.\n2,3\n", f"'n.d.' at row {ROW_COUNT}, column 'y'"),
        ("1,2,3\n2,3\n", f"line {ROW_COUNT + 2} has more cells"),
        (f"{ROW_COUNT},{2 * ROW_COUNT}\n", f"pass --drop-rows {ROW_COUNT + 1} if"),
    ],
)
def test_an_error_is_located_after_the_first_block(write_file, read_values, last_rows, message):
    with raises_input_error(message):
        read_values(write_file("größe,y\n" + "1,2\n" * ROW_COUNT + last_rows))


@pytest.mark.parametrize("last_rows", ["1;0.5\n1;1.200\n", "1;1,200\r\n  \n1;0,5"])
def test_a_long_file_is_read_in_ordered_blocks_with_its_late_fractions(write_file, last_rows):
    path = write_file("x;y\n" + "".join(f"1;{i}\n" for i in range(ROW_COUNT)) + last_rows)
    with open_reader(Layout(path), ["y"]) as reader:
        blocks = [block.numbers["y"] for block in reader.iter_blocks(ColumnRequest(["y"]))]
    values = np.concatenate(blocks).tolist()
    assert len(blocks) > 1
    assert (values[:-2], sorted(values[-2:])) == ([*range(ROW_COUNT)], [0.5, 1.2])


def test_the_encoding_is_detected_after_many_ascii_rows(write_file, read_values):
    path = write_file(("g,y\n" + "a,1\n" * ROW_COUNT + "año,1\n").encode("cp1252"))
    assert read_values(path, ["y"], ["g"])["g"][-1] == "año"


def test_a_gzip_checksum_is_verified(write_file, read_values):
    content = gzip.compress(("x,y\n" + "1,2\n" * ROW_COUNT + "3,4\n").encode(), compresslevel=0)
    with raises_input_error("CRC check failed"):
        read_values(write_file(content.replace(b"\n3,4\n", b"\n3,5\n"), "data.csv.gz"))


def test_an_error_has_the_column_and_the_row_index_in_the_file(write_file, read_values):
    with pytest.raises(InputError) as exc_info:
        read_values(write_file(CLEAN + "1,?\n"), drop_rows=(1,))
    assert (exc_info.value.column, exc_info.value.row_index) == ("y", 3)


def test_numbers_are_parsed_exactly(write_file, read_values):
    values = (np.random.default_rng(0).normal(size=200) * 10.0 ** np.arange(100, -100, -1)).tolist()
    text = "x;y\n" + "\n".join(f"1;{value!r}" for value in values)
    assert read_values(write_file(text))["y"] == values
    assert read_values(write_file(text.replace(".", ",")))["y"] == values


def test_rows_with_missing_numbers_are_kept(write_file, read_values):
    actual = read_values(write_file("x,y\n1,\n2, NA\n3,#N/A\n4,nan\n5,7\n"))
    np.testing.assert_equal(actual, {"x": [1, 2, 3, 4, 5], "y": [np.nan] * 4 + [7]})


@pytest.mark.parametrize(
    "name",
    [
        *("*.csv", "d?ta.csv", "[d]ata.csv", "it's; --.csv", "y=7/a.csv", "a\\b[1].csv", "~"),
        *("plain.csv.gz", "data.csv.zst", "data.xls", "{a,b}.csv", "a\nb.csv", "a%20b#.csv "),
        pytest.param(
            os.fsdecode(b"caf\xe9.csv"),
            marks=pytest.mark.skipif(sys.platform != "linux", reason="names must be Unicode"),
        ),
    ],
)
@pytest.mark.parametrize("content", [CLEAN, FRAME.to_parquet()], ids=["text", "parquet"])
def test_any_file_name_opens_that_file(write_file, read_values, tmp_path, name, content):
    (tmp_path / "y=7").mkdir()
    write_file("größe,y\n9,9\n", "data.csv")
    assert read_values(write_file(content, name)) == VALUES


def test_a_pattern_or_a_directory_is_rejected(write_file, read_values, tmp_path):
    write_file(CLEAN)
    with raises_input_error("does not exist"):
        read_values(tmp_path / "*.csv")
    with raises_input_error("not a file"):
        read_values(tmp_path)


@pytest.mark.parametrize("name", ["data.parquet", "data.xlsx"])
def test_a_file_of_the_wrong_format_is_named_in_the_error(write_file, read_values, name):
    with raises_input_error(name):
        read_values(write_file(CLEAN, name))


def test_a_temporary_copy_is_deleted_after_an_error(write_file, read_values, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    path = write_file("Title\n" + CLEAN + "1,?\n")
    with raises_input_error("'?'"):
        read_values(path)
    assert list(tmp_path.iterdir()) == [path]


def test_labels_are_normalized_but_not_parsed(write_file, read_values):
    cells = [
        "007",
        "7.0",
        "Na",
        "None",
        "y",
        " a\xa0 b\u200b",
        "e\u0301",
        '5" disk',
        "",
        "NA",
        "nan",
    ]
    path = write_file("g,y\n" + "".join(f"{cell},1\n" for cell in cells))
    expected = ["007", "7.0", "Na", "None", "y", "a b", "é", '5" disk', None]
    assert read_values(path, ["y"], ["g"])["g"] == [*expected, None, None]
    assert read_values(path, ["y"], ["g"], keep_na=True)["g"] == [*expected, "NA", "nan"]


def test_write_table_escapes_a_quote_with_a_backslash(write_file, read_values):
    path = write_file('"g" "y"\n"1" "a \\"b\\" c" 2\n')
    assert read_values(path, ["y"], ["g"]) == {"y": [2], "g": ['a "b" c']}


@pytest.mark.parametrize("first_value", ["1", "NA", "", "null"])
def test_a_label_that_equals_the_target_is_not_the_header(write_file, read_values, first_value):
    path = write_file(f"answer,y\ny,{first_value}\nn,2\ny,5\n")
    assert read_values(path, ["y"])["y"][1:] == [2, 5]


@pytest.mark.parametrize(
    ("cells", "encoded", "is_numeric"),
    [
        (["1", "NA", "2.5"], ["g"], True),
        (["1", "2", "3-4"], [], True),
        (["12 kg", "13 kg"], [], True),
        (["1", "2b"], ["g"], False),
        (["18_24", "25_34"], [], False),
        (["0", "1-2", "3 to 5", "6+"], [], False),
        (["a1", "a2"], [], False),
    ],
)
def test_a_column_is_numeric_unless_it_has_only_labels(write_file, cells, encoded, is_numeric):
    path = write_file("g,y\n" + "".join(f"{cell},1\n" for cell in cells))
    with open_reader(Layout(path), ["y"]) as reader:
        assert reader.find_numeric_columns(["g"], encoded) == ["g"] * is_numeric
