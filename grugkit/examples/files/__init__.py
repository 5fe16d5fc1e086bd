"""Reading files as people save them. A file's extension says which kind it is."""

import gzip
import io
import re
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path

import chardet

from ...common.messages import warn
from . import arrow, json_rows, sheets
from .rows import SourceRow

JSON = (".json", ".jsonl", ".ndjson")
DELIMITED = (".csv", ".tsv", ".txt")
WORKBOOKS = (".xlsx", ".xlsm")
# Byte order marks, also of files that were joined, and the code fence around text that was copied from a chat.
NOT_TEXT = re.compile(r"^\ufeff|\A```\w*$|^```\s*\Z", re.M)


def read_text(path: Path, encoding: str | None = None) -> str:
    """Decode a text file, with "\\n" for every kind of line end."""
    data = _read_bytes(path)
    found = encoding
    if not encoding:  # plain text can hold the escapes of UTF-7 and HZ by chance
        guess = chardet.detect(data, max_bytes=len(data) + 1, prefer_superset=True, exclude_encodings=["utf-7", "hz"])
        found = guess["encoding"]
    try:
        text = io.TextIOWrapper(io.BytesIO(data), found or "utf-8").read()
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"it is no text in this encoding ({error}); name its encoding=, such as 'cp1252'") from None
    if not encoding and not text.isascii() and not str(found).lower().startswith("utf"):
        warn(f"{path.name} was read as {found}, which is a guess. If its letters look wrong, name its encoding=.")
    return NOT_TEXT.sub("", text)


def read_rows(
    path: Path, names: Collection[str], encoding: str | None = None, sheet: str | None = None
) -> list[SourceRow]:
    """The rows of a file or a saved data set. `names` are columns by which to know the header."""
    if path.is_dir():
        return arrow.read_folder(path)
    extension = Path(path.name.lower().removesuffix(".gz")).suffix
    if extension in JSON:
        return json_rows.read(read_text(path, encoding), names)
    if extension in DELIMITED:
        return sheets.read_delimited(read_text(path, encoding), names)
    if extension in WORKBOOKS:
        return sheets.read_xlsx(_read_bytes(path), names, sheet)
    if extension in arrow.MODULES:
        return arrow.read(_read_bytes(path), arrow.MODULES[extension])
    known = ", ".join([*DELIMITED, *JSON, *WORKBOOKS, *arrow.MODULES])
    raise ValueError(f"its name must end in one of {known}; rename it, or open it with pandas and pass the DataFrame")


def read_aligned(files: Mapping[str, Path], encoding: str | None = None) -> list[SourceRow]:
    """A row for each line of these text files, which are given by their column."""
    texts = {column: read_text(path, encoding) for column, path in files.items()}
    lines = {column: text.rstrip("\n").split("\n") for column, text in texts.items()}  # no other character ends a line
    if len(set(map(len, lines.values()))) > 1:
        counts = ", ".join(f"{path.name} has {len(lines[column]):,}" for column, path in files.items())
        raise ValueError(f"aligned files need the same number of lines, and {counts}")
    rows = enumerate(zip(*lines.values(), strict=True), 1)
    return [SourceRow(f"line {number}", dict(zip(files, cells, strict=True))) for number, cells in rows]


def _read_bytes(path: Path) -> bytes:
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    try:
        return gzip.decompress(path.read_bytes())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"it is a damaged gzip file ({error})") from None
