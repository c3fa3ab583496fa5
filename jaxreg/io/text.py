"""Delimited text in the form that DuckDB parses: UTF-8, with one kind of line ending."""

import contextlib
import csv
import gzip
import itertools
import os
import re
import shutil
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
lazy import chardet

from jaxreg.errors import InputError
from jaxreg.io.cells import CHECKED_CHARACTERS, MISSING_LABELS
from jaxreg.io.header import MAX_SEARCHED_LINES, Header, find_header, strip_padding
from jaxreg.io.layout import Layout

_CHUNK_SIZE = 2**18
_MAX_FOOTER_SIZE = 2**13
_WORD = re.compile(r"[^\W\d]{2}")
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_BLANK_LINE = re.compile(r"\n[ \t\xa0\x1a,;|]+(?=\n|\Z)")
_IS_BLANK_BYTE = np.isin(np.arange(256), list(" \t\xa0\x1a,;|".encode()))
_UTF8_AS_CP1252 = re.compile("Ã[\xa1-\xbf]")  # as in a concatenation of two files
_LF, _CR = b"\n\r"


class TextFile(NamedTuple):
    """A file whose first line stands for `header`, and whose other lines are the rows."""

    path: Path
    header: Header
    characters: str = CHECKED_CHARACTERS
    """Those of `CHECKED_CHARACTERS` that may occur in the rows."""


def prepare_text(
    layout: Layout, requested: Collection[str], create_path: Callable[[], Path]
) -> TextFile:
    """Return the file itself if DuckDB can parse it, and otherwise a copy at `create_path()`."""
    path = layout.path
    with _translate_errors(layout):
        if layout.read_format() == "gzip":  # DuckDB does not verify the checksum
            with gzip.open(layout.path) as archive, (path := create_path()).open("wb") as content:
                shutil.copyfileobj(archive, content)
        sample, is_regular, characters = _scan_bytes(path)
        encoding = layout.encoding or _detect_encoding(sample, layout)
        with path.open(encoding=encoding) as file:
            lines = list(itertools.islice(file, layout.skip + MAX_SEARCHED_LINES))
            lines[:1] = [line.removeprefix("\ufeff") for line in lines[:1]]
            header = find_header(lines, layout.skip, requested, layout.delimiter)
            if header is None:
                location = f" below line {layout.skip}" if layout.skip else ""
                raise InputError(f"{layout.path.name!r} is empty{location}", parameter="path")
            is_regular = is_regular and header.lines == range(1) and not header.is_padded
            if encoding.startswith("utf-8") and is_regular and not _measure_footer(path, header):
                return TextFile(path, header, characters)
            is_guessed_cp1252 = not layout.encoding and not encoding.startswith("utf")
            with (path := create_path()).open("w", encoding="utf-8", newline="") as copy:
                copy.write("header\n")
                first_rows = "".join(lines[header.lines.stop :])
                for chunk in itertools.chain([first_rows], _iter_chunks(file)):
                    if is_guessed_cp1252 and _UTF8_AS_CP1252.search(chunk):
                        raise UnicodeError("it mixes UTF-8 and Windows-1252")
                    rows = _BLANK_LINE.sub("\n", "\n" + chunk)[1:]
                    copy.write(strip_padding(rows) if header.is_padded else rows)
            os.truncate(path, path.stat().st_size - _measure_footer(path, header))
            return TextFile(path, header)


def _measure_footer(path: Path, header: Header) -> int:
    """Return the byte count of the final lines that are notes: words, and no delimiter."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _MAX_FOOTER_SIZE, 0))
        lines = file.readlines()[1:] if len(header.names) > 1 else []
    footer_size = size = 0
    for line in reversed(lines):
        size += len(line)
        if text := line.decode(errors="replace").strip("\r\n"):
            is_row = header.delimiter in text and not re.fullmatch(r'"[^"]*"', text)
            if is_row or text.count('"') % 2 or text in MISSING_LABELS or not _WORD.search(text):
                break
            footer_size = size
    return footer_size


def _iter_chunks(file: IO[Any]) -> Iterator[Any]:
    """Yield chunks that end with a line, unless the line is longer than a chunk."""
    while chunk := file.read(_CHUNK_SIZE):
        yield chunk + file.readline(_CHUNK_SIZE)


def _scan_bytes(path: Path) -> tuple[bytes, bool, str]:
    """Return the first non-ASCII chunk, whether the lines are regular, and the `characters`."""
    sample, is_regular, has_crlf, characters = b"", True, False, set[str]()
    with path.open("rb") as file:
        for index, chunk in enumerate(_iter_chunks(file)):
            if not sample and (not chunk.isascii() or (index == 0 and b"\0" in chunk[:4])):
                sample = chunk
            has_crlf |= index == 0 and b"\r" in chunk
            is_regular = is_regular and _has_regular_lines(chunk, has_crlf)
            start = chunk.find(b"\n") + 1 if index == 0 else 0
            characters |= {c for c in CHECKED_CHARACTERS if chunk.find(ord(c), start) >= 0}
    return sample, is_regular, "".join(sorted(characters))


def _has_regular_lines(chunk: bytes, has_crlf: bool) -> bool:
    """Return whether every line has the expected ending, and none has only blank cells."""
    codes = np.frombuffer(chunk, np.uint8)
    line_ends = np.flatnonzero(codes == _LF)
    if has_crlf:
        carriage_returns = np.flatnonzero(codes == _CR)
        if not np.array_equal(carriage_returns + 1, line_ends):
            return False
    elif b"\r" in chunk:
        return False
    first_bytes = codes.take(np.append(0, line_ends + 1), mode="clip")
    if not _IS_BLANK_BYTE[first_bytes].any():
        return True
    return not _BLANK_LINE.search("\n" + chunk.decode(errors="replace").replace("\r", ""))


def _detect_encoding(sample: bytes, layout: Layout) -> str:
    if not sample:
        return "utf-8"
    result = chardet.detect(sample, max_bytes=len(sample), include_encodings=_ENCODINGS)
    if result["encoding"] is None:
        reason = f"{layout.path.name!r} is not UTF-8, UTF-16 or Windows-1252 text"
        raise InputError(reason, parameter="encoding", remedies=["pass --encoding if it is text"])
    return result["encoding"].lower()


@contextlib.contextmanager
def _translate_errors(layout: Layout) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        reason = f"{layout.path.name!r} is not valid text: {error}"
        remedies = ["pass its --encoding", "save it as UTF-8"]
        raise InputError(reason, parameter="encoding", remedies=remedies) from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise layout.build_read_error(f"the gzip data is corrupted ({error})") from None
    except csv.Error as error:
        raise layout.build_read_error(error) from None
