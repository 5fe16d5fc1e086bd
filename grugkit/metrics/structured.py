"""Comparing JSON by meaning: key order, spacing and surrounding words do not count."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ..examples.cells import literal
from ..serving.handler_features.words import composed

OPENING = re.compile(r'\{\s*["}]|\[')
CODE_FENCE = re.compile(r"\A```\w*|```\Z")
UNREAD = object()  # equal to nothing, not even to itself


class Untyped(str):
    """An argument in a form of call where 5 and "5" are written alike."""


def parse(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return UNREAD


def container_in(text: str) -> dict[str, Any] | list[Any] | None:
    """The object or list that the whole text spells: as JSON, in a code fence, or as Python prints it."""
    text = CODE_FENCE.sub("", text.strip()).strip()
    if not text.startswith(("{", "[")):
        return None
    value = literal(text)
    if not isinstance(value, dict | list):
        return None
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError):  # it holds a set, say
        return None


def _read_reference(reference: str) -> Any:
    value = parse(composed(reference))
    if value is not UNREAD:
        return value
    value = container_in(composed(reference))
    return UNREAD if value is None else value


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


def _value_in(prediction: str, kind: type) -> Any:
    """The prediction as JSON, or else the first value of this kind among its words."""
    value = parse(composed(prediction))
    if value is not UNREAD:
        return value
    return next((each for each in _embedded(composed(prediction)) if type(each) is kind), UNREAD)


def json_match(prediction: str, reference: str) -> float:
    expected = _read_reference(reference)
    if expected is UNREAD:
        raise ValueError(f"json_match needs JSON as the reference, got {reference!r:.80}")
    return float(same(_value_in(prediction, type(expected)), expected))


def json_fields(prediction: str, reference: str, key: str | None = None) -> float:
    """The share of the fields that are right, or with `key` whether that one is."""
    expected = fields_of(reference)
    predicted = _value_in(prediction, dict)
    if not isinstance(predicted, dict):
        return 0.0
    if key is not None:
        path = composed(key)
        return float(same(_by_path(predicted).get(path), expected.get(path)))
    matches = field_matches(prediction, reference)
    if not matches:
        return 1.0
    return sum(matches.values()) / len(matches)


def field_matches(prediction: str, reference: str) -> dict[str, bool]:
    """Whether each field is right, by its path. One that the reference lacks is wrong.

    A field that is null on one side and absent on the other does not count, since tables pad records with nulls.
    """
    expected = fields_of(reference)
    predicted = _value_in(prediction, dict)
    if not isinstance(predicted, dict):
        return dict.fromkeys(_leaves(expected), False)
    found = _by_path(predicted)
    matches = {}
    for path in _leaves(expected):
        if path in found or expected[path] is not None:
            matches[path] = same(found.get(path, UNREAD), expected[path])
    for path in _leaves(found):
        is_judged = path in expected or any(path.startswith(f"{parent}.") for parent in matches)
        if not is_judged and found[path] is not None:
            matches[path] = False
    return matches


def fields_of(reference: str) -> dict[str, Any]:
    expected = _read_reference(reference)
    if not isinstance(expected, dict):
        raise ValueError(f"json_fields needs a JSON object as the reference, got {reference!r:.80}; or use json_match")
    return _by_path(expected)


def paths_in(values: Iterable[Any]) -> list[str]:
    """The fields of those of these values that are objects."""
    return [composed(path) for value in values if isinstance(value, dict) for path in _leaves(_by_path(value))]


def _leaves(by_path: dict[str, Any]) -> list[str]:
    return [path for path, value in by_path.items() if not (value and isinstance(value, dict))]


def _by_path(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every value by its dotted path, objects as well as what they hold. A list is one value."""
    values = {}
    for name, value in record.items():
        values[prefix + name] = value
        if isinstance(value, dict):
            values |= _by_path(value, f"{prefix}{name}.")
    return values


def valid_json(prediction: str) -> float:
    """1 if a client's parser would take the whole text, so a code fence or NaN scores 0."""
    try:
        json.loads(prediction, parse_constant=int)  # which raises for each such constant
    except (ValueError, RecursionError):
        return 0.0
    return 1.0
