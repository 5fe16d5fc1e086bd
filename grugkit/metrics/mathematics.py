"""Comparing answers as mathematics. math-verify reads and compares them."""

import functools
import re
from typing import Any

from ..common.messages import import_extra

DELIMITER = re.compile(r"(?<!\\)\$|\\[(\[]|\\boxed|\\fbox")
COMMAND = re.compile(r"\\(?:text\w*|begin|end)\{[^}]*\}|\\[a-zA-Z]+")
PROSE = re.compile(r"[^\W\d_]{3}|[^\W\d_]{2}:? \w|####")


def library() -> Any:
    return import_extra("math_verify", "math_match", extra="math")


@functools.lru_cache(maxsize=1024)
def _read(text: str) -> list[Any]:
    """The expression, and then the text that it was read from. math-verify finds LaTeX only between delimiters."""
    is_bare = not DELIMITER.search(text) and not PROSE.search(COMMAND.sub("", text))
    if is_bare:
        text = f"${text.strip().removesuffix('.')}$"
    return library().parse(text)


def answer_as_text(text: str) -> str | None:
    found = _read(text)
    if not found or isinstance(found[0], str):
        return None
    return str(found[-1])


def math_match(prediction: str, reference: str) -> float:
    if answer_as_text(reference) is None:
        raise ValueError(
            f"math_match needs mathematics in the reference, such as \\frac{{1}}{{2}} or [0, 1), got "
            f"{reference!r:.80}; write it so, or use exact_match"
        )
    return float(library().verify(_read(reference), _read(prediction)))
