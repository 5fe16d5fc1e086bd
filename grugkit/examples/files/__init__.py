"""Reading files as people save them. The content decides how a file is read, never its extension."""

import gzip
import os
import re
import zlib
from collections.abc import Collection
from pathlib import Path

from . import arrow, json_rows, sheets
from .encodings import decode
from .rows import Row

__all__ = ["Row", "read_rows", "read_text"]


def read_text(path: str | os.PathLike, encoding: str | None = None) -> str:
    return _unfenced(decode(Path(path).read_bytes(), Path(path).name, encoding))


def _unfenced(text: str) -> str:
    """Without the code fence of text that was copied from a chat. Its lines keep their numbers."""
    fenced = re.fullmatch(r"(\s*)```\w*(\n.*\n)```\s*", text, re.S)
    return fenced[1] + fenced[2] if fenced else text


def read_rows(path: Path, names: Collection[str], encoding: str | None = None, sheet: str | None = None) -> list[Row]:
    """The rows of a file or a saved data set. `names` are columns by which to know the header."""
    if path.is_dir():
        return arrow.read_folder(path)
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"it is a damaged gzip file ({error})") from None
    if data.startswith(b"PK\x03\x04"):
        return sheets.read_xlsx(data, names, sheet)
    if kind := next((kind for start, kind in arrow.MODULES.items() if data.startswith(start)), None):
        return arrow.read(data, kind)
    if data.startswith((b"\x80\x04\x95", b"\x80\x05\x95", b"SQLite format", b"\x89HDF", b"<stata_dta>")):
        raise ValueError("it is a pickle or a database; open it with pandas, and pass the DataFrame")
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError("it is an old .xls or a password-protected workbook; save it as plain .xlsx or CSV")
    text = _unfenced(decode(data, path.name, encoding))
    if re.match(r'(?:\s*(?://|#).*\n)*\s*(\{|\[\s*[\[\]{"]|\[\s*$)', text):
        return json_rows.read(text, names)
    return sheets.read_delimited(text, names)
