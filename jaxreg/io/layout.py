"""A data file, and the options that override what is detected in it."""

import dataclasses
from pathlib import Path
from typing import Literal

from jaxreg.errors import InputError

type FileFormat = Literal["text", "gzip", "parquet", "workbook"]

_SIGNATURES: dict[bytes, FileFormat] = {
    b"\x1f\x8b": "gzip",
    b"PAR1\x15": "parquet",  # the magic number, and the first field of a page header
    b"PK\x03\x04": "workbook",
    b"\xd0\xcf\x11\xe0": "workbook",
}
_SUFFIXES: dict[str, FileFormat] = {".parquet": "parquet", ".pq": "parquet", ".xlsx": "workbook"}


@dataclasses.dataclass(frozen=True)
class Layout:
    """How to parse a file. Each field after `path` is named after its command-line option."""

    path: Path
    delimiter: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    skip: int = 0
    drop_rows: tuple[int, ...] = ()
    """Row numbers, counted from 1 below the header."""
    keep_totals: bool = False
    keep_na: bool = False

    def __post_init__(self) -> None:
        if not self.path.exists():
            raise InputError(f"the file {str(self.path)!r} does not exist", parameter="path")
        if not self.path.is_file():
            reason = f"{str(self.path)!r} is a directory or a pipe, not a file"
            raise InputError(reason, parameter="path")
        if self.thousands and self.thousands == self.decimal:
            reason = f"--thousands and --decimal are both {self.decimal!r}"
            raise InputError(reason, parameter="thousands")
        if self.sheet is not None and self.read_format() != "workbook":
            reason = f"--sheet requires a workbook, which {self.path.name!r} is not"
            raise InputError(reason, parameter="sheet")

    @property
    def decimal_mark(self) -> str | None:
        """The decimal mark that `decimal` or `thousands` specifies, if either does."""
        return self.decimal or {".": ",", ",": "."}.get(self.thousands or "")

    def read_format(self) -> FileFormat:
        """Return the format that the file's signature indicates, or else its suffix."""
        with self.path.open("rb") as file:
            prefix = file.read(8)
        formats = (name for signature, name in _SIGNATURES.items() if prefix.startswith(signature))
        return next(formats, _SUFFIXES.get(self.path.suffix.lower(), "text"))

    def build_read_error(self, cause: object) -> InputError:
        return InputError(f"cannot read {self.path.name!r}: {cause}", parameter="path")
