"""Which option of a multiple-choice question a text picks."""

import re
import string
from collections.abc import Mapping
from typing import Any

from .text import exact_match

OPEN = r"[\s*_(\[]*"
CLOSE = r"(?![\w'’-])"
NOT_A_WORD = r"(?!(?:A|I) (?!(?:is|or|and|because)\b)[a-z])"  # as in "A cat" and "I think"
# The last match of the first of these that has one.
STATED = [
    re.compile(r"\\boxed\{(?:\\text\w*\{)?\(?([A-Za-z])\)?\}"),
    re.compile(rf"(?i:answer|choice|option)\W*(?i:is|would be|:)[\s*:]*(?i:option)?{OPEN}{NOT_A_WORD}([A-Z]){CLOSE}"),
    re.compile(rf"\A{OPEN}([A-Za-z])[*_]*(?:[.:)\]](?!\w)|[ \t]*(?:\n|\Z))"),
]
ALONE = re.compile(rf"(?<![\w'’-]){NOT_A_WORD}([A-J]){CLOSE}")


def picked(text: str, options: list[str]) -> str | None:
    """A letter, or None if the text picks none or several."""
    for form in STATED:
        found = form.findall(text)
        if found:
            return found[-1].upper()
    spelt = {
        letter for letter, option in zip(string.ascii_uppercase, options, strict=False) if exact_match(text, option)
    }
    letters = spelt or set(ALONE.findall(text))
    return letters.pop() if len(letters) == 1 else None


def choice_match(prediction: str, example: Mapping[str, Any]) -> list[float]:
    given = example.get("choices") or example.get("options") or []
    if isinstance(given, Mapping):
        given = given.get("text", [])
    options = [str(option) for option in given] if isinstance(given, list) else []
    wanted = [picked(reference, options) for reference in example["references"]]
    if None in wanted:
        raise ValueError(
            "choice_match needs a letter as the reference, or the text of an option in a `choices` column, got "
            f"{example['references'][wanted.index(None)]!r:.80}"
        )
    return [float(picked(prediction, options) == letter) for letter in wanted]
