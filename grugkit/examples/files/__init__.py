"""Reading files as people save them. The content decides how a file is read, never its extension."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Collection
from pathlib import Path

from . import json_rows, sheets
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
    """The rows of a JSONL, JSON, CSV, TSV, xlsx or Parquet file. `names` are columns by which to know the header."""
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"it is a damaged gzip file ({error})") from None
    if data.startswith(b"PK\x03\x04"):
        return sheets.read_xlsx(data, names, sheet)
    if data.startswith(b"PAR1"):
        return _read_parquet(data)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError("it is an old .xls or a password-protected workbook; save it as plain .xlsx or CSV")
    text = _unfenced(decode(data, path.name, encoding))
    if re.match(r'(?:\s*(?://|#).*\n)*\s*(\{|\[\s*[\[\]{"]|\[\s*$)', text):
        return json_rows.read(text, names)
    return sheets.read_delimited(text, names)


def _read_parquet(data: bytes) -> list[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        records = pyarrow.parquet.ParquetFile(io.BytesIO(data)).read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"it is a damaged Parquet file ({error})") from None
    return [Row(f"row {number}", record, padded=True) for number, record in enumerate(records, 1)]
