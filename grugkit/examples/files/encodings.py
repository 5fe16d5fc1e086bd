"""From bytes to text."""

import codecs
import re

from ...common.messages import warn

MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
LATIN = ("cp1252", "cp1250", "mac_roman")
OTHER_SCRIPTS = ["cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "gb18030", "cp949", "cp950"]
WORD_PUNCTUATION = "’‘“”–—…·\xa0\xad´°®™«»"


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    """The text, with "\\n" for every kind of line end. A guessed code page is reported."""
    encoding = encoding or _unicode_form(data)
    guessed = encoding is None
    encoding = encoding or _code_page(data)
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
    if guessed and (sample := re.search(r"\w{0,12}[^\0-\x7f]\w{0,12}", text)):
        warn(f"{name} is not UTF-8 and was read as {encoding}. If {sample[0]!r} looks wrong, name its encoding=.")
    return re.sub(r"\r\r?\n|\r", "\n", text.replace("\n\ufeff", "\n").lstrip("\ufeff").rstrip("\x1a"))


def _unicode_form(data: bytes) -> str | None:
    for mark, encoding in MARKS.items():
        if data.startswith(mark):
            return encoding
    even, odd = data[:4096:2].count(0), data[1:4096:2].count(0)
    if max(even, odd) > 10 * min(even, odd) + len(data[:4096]) // 50:  # more than a stray NUL
        return "utf-16-le" if odd > even else "utf-16-be"
    text = data.decode("utf-8", "replace")
    broken = text.count("\ufffd") - data.count("\ufffd".encode())
    # Mostly sound UTF-8 is damaged UTF-8: another encoding would garble the sound part.
    return "utf-8" if not broken or len(re.findall(r"[^\0-\x7f\ufffd]", text)) >= broken else None


def _code_page(data: bytes) -> str:
    runs = re.findall(rb"[\x80-\xff]+", data)
    if sum(len(run) for run in runs if len(run) > 2) * 2 < sum(map(len, runs)):  # accents among ASCII letters
        return min(LATIN, key=lambda encoding: _oddities(data.decode(encoding, "replace")))
    from charset_normalizer import from_bytes

    sample = b" ".join(re.findall(rb"[\x80-\xff][^\r\n]*", data))
    best = from_bytes(sample, cp_isolation=OTHER_SCRIPTS).best()
    if best is None:
        raise ValueError("it is not UTF-8, and its code page cannot be told; save it as UTF-8, or name its encoding=")
    return best.encoding


def _oddities(text: str) -> int:
    """Signs of a wrong Latin code page: holes, and symbols or capitals inside words."""
    inside = re.findall(r"(?<=[a-z])[^\0-\x7f](?=[a-z])", text)
    return text.count("\ufffd") + sum(not char.islower() and char not in WORD_PUNCTUATION for char in inside)
