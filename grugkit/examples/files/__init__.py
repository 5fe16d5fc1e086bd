"""Reading files as people save them. The content decides how a file is read, never its extension."""

import gzip
import os
import re
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path

import chardet

from ...common.messages import warn
from . import arrow, json_rows, sheets
from .rows import SourceRow

__all__ = ["SourceRow", "read_aligned", "read_rows", "read_text"]

# How files of each kind begin.
GZIP = b"\x1f\x8b"
ZIP = b"PK\x03\x04"
OLD_EXCEL = b"\xd0\xcf\x11\xe0"
FOR_PANDAS = (b"\x80\x04\x95", b"\x80\x05\x95", b"SQLite format", b"\x89HDF", b"<stata_dta>")
JSON = re.compile(r'(?:\s*(?://|#).*\n)*\s*(\{|\[\s*[\[\]{"]|\[\s*$)')  # after any comments

LIKE_ASCII = ("utf-7", "hz")  # plain text can hold their escapes by chance


def read_text(path: str | os.PathLike, encoding: str | None = None) -> str:
    return _decode(Path(path).read_bytes(), Path(path).name, encoding)


def read_rows(
    path: Path, names: Collection[str], encoding: str | None = None, sheet: str | None = None
) -> list[SourceRow]:
    """The rows of a file or a saved data set. `names` are columns by which to know the header."""
    if path.is_dir():
        return arrow.read_folder(path)
    data = _read_bytes(path)
    if data.startswith(ZIP):
        return sheets.read_xlsx(data, names, sheet)
    for start, kind in arrow.MODULES.items():
        if data.startswith(start):
            return arrow.read(data, kind)
    if data.startswith(FOR_PANDAS):
        raise ValueError("it is a pickle or a database; open it with pandas, and pass the DataFrame")
    if data.startswith(OLD_EXCEL):
        raise ValueError("it is an old .xls or a password-protected workbook; save it as plain .xlsx or CSV")
    text = _decode(data, path.name, encoding)
    if JSON.match(text):
        return json_rows.read(text, names)
    return sheets.read_delimited(text, names)


def read_aligned(files: Mapping[str, Path], encoding: str | None = None) -> list[SourceRow]:
    """A row for each line of these text files, which are given by their column."""
    texts = {column: _decode(_read_bytes(path), path.name, encoding) for column, path in files.items()}
    lines = {column: text.rstrip("\n").split("\n") for column, text in texts.items()}  # no other character ends a line
    if len(set(map(len, lines.values()))) > 1:
        counts = ", ".join(f"{path.name} has {len(lines[column]):,}" for column, path in files.items())
        raise ValueError(f"aligned files need the same number of lines, and {counts}")
    rows = enumerate(zip(*lines.values(), strict=True), 1)
    return [SourceRow(f"line {number}", dict(zip(files, cells, strict=True))) for number, cells in rows]


def _read_bytes(path: Path) -> bytes:
    data = path.read_bytes()
    if not data.startswith(GZIP):
        return data
    try:
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"it is a damaged gzip file ({error})") from None


def _decode(data: bytes, name: str, encoding: str | None) -> str:
    """The text, with "\\n" for every kind of line end. A guessed code page is reported."""
    guessed = not encoding
    if not encoding:
        found = chardet.detect(data, max_bytes=len(data) + 1, prefer_superset=True, exclude_encodings=LIKE_ASCII)
        encoding = found["encoding"] or "utf-8"  # it has no answer for ASCII with colour codes
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"there is no encoding {encoding!r}; Windows code pages are named like 'cp1252'") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"line {line} is not valid {encoding}, or this is no text file; mend it, or name the right encoding="
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"line {line} holds a NUL byte, so it is damaged, or is no text, xlsx or Parquet file")
    if guessed and not encoding.lower().startswith("utf") and not text.isascii():
        sample = re.findall(r"\w{0,12}[^\0-\x7f]\w{0,12}", text)[0]
        warn(f"{name} was read as {encoding}, which is a guess. If {sample!r} looks wrong, name its encoding=.")
    text = text.replace("\n\ufeff", "\n").lstrip("\ufeff")  # byte order marks, also of files that were joined
    text = text.rstrip("\x1a")  # DOS ends a file with it
    return _unfenced(re.sub(r"\r\r?\n|\r", "\n", text))


def _unfenced(text: str) -> str:
    """Without the code fence of text that was copied from a chat. Its lines keep their numbers."""
    fenced = re.fullmatch(r"(\s*)```\w*(\n.*\n)```\s*", text, re.S)
    if not fenced:
        return text
    return fenced[1] + fenced[2]
