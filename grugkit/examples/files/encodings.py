"""From bytes to text."""

import re

import chardet

from ...common.messages import warn

LIKE_ASCII = ("utf-7", "hz")  # plain text can hold their escapes by chance


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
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
    sure = not guessed or encoding.lower().startswith("utf") or text.isascii()
    if not sure and (sample := re.search(r"\w{0,12}[^\0-\x7f]\w{0,12}", text)):
        warn(f"{name} was read as {encoding}, which is a guess. If {sample[0]!r} looks wrong, name its encoding=.")
    return re.sub(r"\r\r?\n|\r", "\n", text.replace("\n\ufeff", "\n").lstrip("\ufeff").rstrip("\x1a"))
