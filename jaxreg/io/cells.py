"""The text of a cell as a name, a label or a number. Numbers are parsed in SQL, for speed."""

import re
import unicodedata

MISSING_LABELS = frozenset(
    ["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "-nan", "NaT", "NULL", "null"]
)
"""Among labels these are case-sensitive, since `Na` is sodium."""

NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,'’ ]*([eE][-+]?\d+)?")
"""Matches a number with either decimal mark. It classifies cells, and does not validate them."""

AMBIGUOUS_NUMBER = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")

CHECKED_CHARACTERS = "._"
"""DuckDB's cast accepts an underscore between digits, and a period whatever the decimal mark."""

TYPED_PREFIX = "\u2060"
"""Precedes a workbook's numeric cell, which has no decimal mark. `normalize_text` removes it."""

_INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\0\xad\u200b\u200e\u200f\u2060\ufeff"))
_SPACES = " \t\xa0\u2009\u202f"
_MISSING_NUMBER = f"(?i)[{_SPACES}]*({'|'.join(sorted(MISSING_LABELS))})?[{_SPACES}]*"


def normalize_text(text: str) -> str:
    """Return `text` in Unicode normal form C, with single spaces and no zero-width characters."""
    return unicodedata.normalize("NFC", " ".join(text.translate(_INVISIBLE_CHARACTERS).split()))


def build_plain_number_sql(
    cell: str, decimal: str | None, characters: str = CHECKED_CHARACTERS, otherwise: str = "NULL"
) -> str:
    """Return SQL that parses the text expression `cell`: NaN if missing, infinity if invalid.

    If `decimal` is None, a cell that contains a period or a comma is invalid. `characters` are
    those of `CHECKED_CHARACTERS` that it may contain.
    """
    is_invalid = " OR ".join(f"contains({cell}, '{c}')" for c in characters if c != decimal)
    text = f"replace({cell}, ',', '.')" if decimal == "," else cell
    is_missing = f"{cell} IS NULL OR regexp_full_match({cell}, '{_MISSING_NUMBER}')"
    return f"""coalesce(
        CASE WHEN {is_invalid or "false"} THEN NULL ELSE try_cast({text} AS DOUBLE) END,
        CASE WHEN {is_missing} THEN 'nan'::DOUBLE ELSE {otherwise} END,
        'inf'::DOUBLE)"""


def build_number_sql(cell: str, decimal: str | None, thousands: str | None = None) -> str:
    """Extend `build_plain_number_sql` to thousands separators, the minus sign, true and false."""
    separators = "'’" + _SPACES + {".": ",", ",": ".", None: ""}[decimal] + (thousands or "")
    separator = "[" + "".join(rf"\x{{{ord(character):x}}}" for character in separators) + "]"
    integer = rf"\d+|[1-9]\d?\d?({separator}\d\d\d?)*{separator}\d\d\d"  # India groups by two
    fraction = rf"([{decimal}]\d*)?" if decimal else ""
    pattern = rf"[{_SPACES}]*[-+−]?({integer}){fraction}([eE][-+]?\d+)?[{_SPACES}]*"
    ungrouped = f"translate(regexp_replace({cell}, '{separator}', '', 'g'), ',−', '.-')"
    formatted = f"""CASE
        WHEN regexp_full_match({cell}, '{pattern}') THEN try_cast({ungrouped} AS DOUBLE)
        WHEN lower(trim({cell})) IN ('true', 'false') THEN trim({cell})::BOOLEAN::DOUBLE END"""
    return build_plain_number_sql(cell, decimal, otherwise=formatted)
