"""Labels: which spellings are one label, and sets of them."""

import functools
import unicodedata

import regex

from ..serving.handler_features.words import normalised
from .structured import container_in

WHOLE_FLOAT = regex.compile(r"\A(-?\d+)\.0\Z")
SEPARATOR = regex.compile(r" *(?:[;|\n，、；]|(?<!\d),|,(?!\d{3}(?!\d))) *")  # the comma of 1,250 is none


@functools.lru_cache(maxsize=65536)
def label_key(text: str) -> tuple[str, ...]:
    """Equal for spellings of one label: in another case or width, with a full stop, or as 1.0 for 1."""
    return normalised(WHOLE_FLOAT.sub(r"\1", unicodedata.normalize("NFKC", text).strip()))


def labels_in(text: str) -> list[str]:
    """The labels of a JSON list, or of a text such as "anger, joy"."""
    value = container_in(text)
    if isinstance(value, list) and not any(isinstance(item, dict | list) for item in value):
        labels = [str(item) for item in value]
    elif value is None:
        labels = SEPARATOR.split(text)
    else:
        labels = [text]
    return [label.strip() for label in labels if label.strip()]


def separator_in(text: str) -> str | None:
    found = SEPARATOR.search(text)
    return found[0] if found else None


def set_f1(prediction: str, reference: str) -> float:
    predicted = set(map(label_key, labels_in(prediction)))
    expected = set(map(label_key, labels_in(reference)))
    if not predicted and not expected:
        return 1.0
    return 2 * len(predicted & expected) / (len(predicted) + len(expected))
