"""From bytes to text."""

import re

import charset_normalizer

from ...common.messages import warn


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    """The text, with "\\n" for every kind of line end. A guessed code page is reported."""
    guess = None if encoding else charset_normalizer.from_bytes(data, preemptive_behaviour=False).best()
    if not (encoding := guess.encoding if guess is not None else encoding):
        raise ValueError("its encoding cannot be told, or it is no text file; save it as UTF-8, or name its encoding=")
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"there is no encoding {encoding!r}; Windows code pages are named like 'cp1252'") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(f"line {line} is not valid {encoding}; mend it, or name the right encoding=") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"line {line} holds a NUL byte, so it is damaged, or is no text, xlsx or Parquet file")
    sure = guess is None or guess.bom or encoding == "utf_8"
    if not sure and (sample := re.search(r"\w{0,12}[^\0-\x7f]\w{0,12}", text)):
        warn(f"{name} was read as {encoding}, which is a guess. If {sample[0]!r} looks wrong, name its encoding=.")
    return re.sub(r"\r\r?\n|\r", "\n", text.replace("\n\ufeff", "\n").lstrip("\ufeff").rstrip("\x1a"))
