"""Where texts agree and where they part, word by word."""

import difflib

import regex

from ..common.markup import Html, escape, styled
from ..metrics.text import UNSPACED

# With the space before it. A word is never split, since the letters of some scripts join.
WORD = regex.compile(rf"\s*(?:[{UNSPACED}]\p{{M}}*|[^\s{UNSPACED}]+)|\s+")
# Translucent, so that they read in a light and in a dark theme; and not by colour alone.
ONLY_FIRST = "background:#D55E0040;text-decoration:underline dotted"
ONLY_SECOND = "background:#0072B255;text-decoration:underline"


def words(text: str) -> list[str]:
    return WORD.findall(text)


def marked(first: str, second: str) -> tuple[Html, Html]:
    """Each text, with the words that the other lacks marked."""
    a, b = words(first), words(second)
    sides: tuple[list[str], list[str]] = ([], [])
    matcher = difflib.SequenceMatcher(None, [w.strip() for w in a], [w.strip() for w in b], autojunk=False)
    for kind, a_from, a_to, b_from, b_to in matcher.get_opcodes():
        for side, part, style in zip(sides, (a[a_from:a_to], b[b_from:b_to]), (ONLY_FIRST, ONLY_SECOND), strict=True):
            text = "".join(part)
            body = text.lstrip()
            side.append(escape(text) if kind == "equal" else text[: len(text) - len(body)] + styled(body, style))
    return Html("".join(sides[0])), Html("".join(sides[1]))
