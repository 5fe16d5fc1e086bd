"""Comparing JSON by meaning: key order, spacing and surrounding words do not count."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ..serving.words import composed

OPENING = re.compile(r'\{\s*["}]|\[')
UNREAD = object()  # equal to nothing, not even to itself


class Untyped(str):
    """An argument in a form of call where 5 and "5" are written alike."""


def parse(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return UNREAD


def _embedded(text: str) -> Iterator[Any]:
    """The JSON objects and arrays in a text. Parts of a broken one are not values of their own."""
    position = 0
    while match := OPENING.search(text, position):
        try:
            value, position = json.JSONDecoder().raw_decode(text, match.start())
            yield value
        except json.JSONDecodeError as error:
            position = max(error.pos, match.start() + 1)
        except (ValueError, RecursionError):
            return


def same(a: Any, b: Any) -> bool:
    if isinstance(b, Untyped):
        a, b = b, a
    if isinstance(a, Untyped) and not isinstance(b, str):
        return same({"True": True, "False": False, "None": None}.get(a, parse(a)), b)
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, str) and isinstance(b, str):
        return composed(a) == composed(b)
    return a is not UNREAD and a == b and isinstance(a, bool) == isinstance(b, bool)


def json_match(prediction: str, reference: str) -> float:
    expected = parse(composed(reference))
    predicted = parse(composed(prediction))
    if expected is UNREAD:
        raise ValueError(f"json_match needs JSON as the reference, got {reference!r:.80}")
    if predicted is UNREAD:
        predicted = next((v for v in _embedded(composed(prediction)) if type(v) is type(expected)), UNREAD)
    return float(same(predicted, expected))


def valid_json(prediction: str) -> float:
    """As a client's parser would see it, so a code fence or NaN makes it invalid."""
    try:
        json.loads(prediction, parse_constant=int)  # which raises for each such constant
    except (ValueError, RecursionError):
        return 0.0
    return 1.0
