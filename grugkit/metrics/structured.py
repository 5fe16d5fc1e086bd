"""Metrics that compare JSON and tool calls by meaning: key order, spacing and surrounding words do not count."""

import json
import re
from collections.abc import Iterator
from typing import Any

from .text import composed

OPENING = re.compile(r'\{\s*["}]|\[')
XML_CALL = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.S)  # the form of Qwen3.5 and Qwen3-Coder
XML_ARGUMENT = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.S)
NOT_JSON = object()


class Untyped(str):
    """An argument from an XML call, where 5 and "5" are written alike."""


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return NOT_JSON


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


def _same(a: Any, b: Any) -> bool:
    if isinstance(b, Untyped):
        a, b = b, a
    if isinstance(a, Untyped) and not isinstance(b, str):
        return _same({"True": True, "False": False, "None": None}.get(a, _parse(a)), b)
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, str) and isinstance(b, str):
        return composed(a) == composed(b)
    return a == b and isinstance(a, bool) == isinstance(b, bool)


def json_match(prediction: str, reference: str) -> float:
    expected, predicted = _parse(composed(reference)), _parse(composed(prediction))
    if expected is NOT_JSON:
        raise ValueError(f"json_match needs JSON as the reference, got {reference!r:.80}")
    if predicted is NOT_JSON:
        predicted = next((v for v in _embedded(composed(prediction)) if type(v) is type(expected)), NOT_JSON)
    return float(_same(predicted, expected))


def _calls_in(value: Any) -> Iterator[list[Any]]:
    if isinstance(value, list):
        for item in value:
            yield from _calls_in(item)
    elif isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = value.get("arguments", value.get("parameters", {}))
        yield [value["name"], _parse(arguments) if isinstance(arguments, str) else arguments]
    elif isinstance(value, dict):
        yield from _calls_in(value.get("function", value.get("tool_calls")))


def tool_calls(text: str) -> list[list[Any]]:
    """Each call in a text as [name, arguments]."""
    text = composed(text)
    calls = [
        [name.strip(), {key.strip(): Untyped(value) for key, value in XML_ARGUMENT.findall(body)}]
        for name, body in XML_CALL.findall(text)
    ]
    return calls or [call for value in _embedded(text) for call in _calls_in(value)]


def tool_call_match(prediction: str, reference: str) -> float:
    """1 for the same calls in any order. A reference in plain words asks for no call at all."""
    predicted, expected = tool_calls(prediction), tool_calls(reference)
    if not expected and reference.lstrip().startswith(("{", "<tool_call>")):
        raise ValueError(
            f'tool_call_match needs a reference like {{"name": ..., "arguments": {{...}}}}, got {reference!r:.80}'
        )
    for call in expected:
        match = next((index for index, other in enumerate(predicted) if _same(other, call)), None)
        if match is None:
            return 0.0
        del predicted[match]
    return float(not predicted)
