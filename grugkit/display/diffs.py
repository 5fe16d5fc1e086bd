"""Where texts agree and where they part, word by word."""

import difflib

import regex

from ..common.markup import Html, escape, styled
from ..serving.handler_features.words import UNSPACED

# With the space before it. A word is never split, since the letters of some scripts join.
WORD = regex.compile(rf"\s*(?:[{UNSPACED}]\p{{M}}*|[^\s{UNSPACED}]+)|\s+")
# Translucent, so that they read in a light and in a dark theme; and not by colour alone.
ONLY_FIRST = "background:#D55E0040;text-decoration:underline dotted"
ONLY_SECOND = "background:#0072B255;text-decoration:underline"


def words(text: str) -> list[str]:
    return WORD.findall(text)


def marked(first: str, second: str) -> tuple[Html, Html]:
    """Each text, with the words that the other lacks marked."""
    a = words(first)
    b = words(second)
    matcher = difflib.SequenceMatcher(None, [word.strip() for word in a], [word.strip() for word in b], autojunk=False)
    html_a = ""
    html_b = ""
    for kind, a_start, a_end, b_start, b_end in matcher.get_opcodes():
        html_a += _part(a[a_start:a_end], kind, ONLY_FIRST)
        html_b += _part(b[b_start:b_end], kind, ONLY_SECOND)
    return Html(html_a), Html(html_b)


def _part(parts: list[str], kind: str, style: str) -> str:
    text = "".join(parts)
    if kind == "equal":
        return escape(text)
    body = text.lstrip()
    return text.removesuffix(body) + styled(body, style)
