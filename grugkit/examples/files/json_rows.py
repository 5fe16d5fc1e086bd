"""Rows from JSON: one object after another (JSONL), an array of objects, or either inside a wrapper."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from .rows import SourceRow, follow, plain_name, steps_of

BETWEEN = re.compile(r"(?:[\s,]+|(?://|#)[^\n]*)*")


class Written(float):
    """A number that remembers its spelling, so that the reference 1.50 does not become 1.5."""

    text: str

    def __new__(cls, text: Any) -> "Written":
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in keys if keys.count(key) > 1)!r} appears twice")
    return values


def read(text: str, names: Collection[str]) -> list[SourceRow]:
    values = list(_values(text))
    for line, value in values:
        if not isinstance(value, dict):
            raise ValueError(
                f'line {line}: a row must be an object such as {{"input": ..., "reference": ...}}, got {value!r:.60}'
            )
    if len(values) == 1 and not _has_a_path(values[0][1], names):
        items = _unwrap(values[0][1], names)
        if items is not None:
            records = [record for item in items for record in _questions(item) or [item]]
            return [SourceRow(f"item {number}", record) for number, record in enumerate(records, 1)]
    return [SourceRow(f"line {line}", record) for line, value in values for record in _questions(value) or [value]]


def _has_a_path(value: dict[str, Any], names: Collection[str]) -> bool:
    """Whether a path that the user named leads into it, which makes it a row and no wrapper."""
    return any(len(steps) > 1 and follow(value, steps) is not None for steps in map(steps_of, names))


def _questions(article: dict[str, Any]) -> list[dict[str, Any]]:
    """A row for each question, if this is an article of SQuAD's nested layout."""
    paragraphs = article.get("paragraphs")
    if not isinstance(paragraphs, list) or not all(isinstance(p, dict) and "qas" in p for p in paragraphs):
        return []
    return [
        {name: value for name, value in (article | paragraph | question).items() if name not in ("paragraphs", "qas")}
        for paragraph in paragraphs
        for question in paragraph["qas"]
    ]


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value, or item of a top-level array, with its line."""
    decoder = json.JSONDecoder(parse_float=Written, object_pairs_hook=unique_keys)
    position = 0
    line = 1
    counted_up_to = 0
    in_array = False
    while True:
        gap = BETWEEN.match(text, position)
        if gap:
            position = gap.end()
        line += text.count("\n", counted_up_to, position)
        counted_up_to = position
        if position == len(text):
            break
        if text[position] == ("]" if in_array else "["):
            position += 1
            in_array = not in_array
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            seen = "" if error.lineno == line else f" on line {error.lineno}"
            raise ValueError(f"line {line}: not valid JSON ({error.msg}{seen}, column {error.colno})") from None
        except RecursionError:
            raise ValueError(f"line {line}: the JSON nests too deeply") from None
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from None
        yield line, value
    if in_array:
        raise ValueError(f"line {line}: the JSON array is never closed, so the file may be cut short")


def _unwrap(value: dict[str, Any], names: Collection[str]) -> list[dict[str, Any]] | None:
    """The records in a wrapper such as {"data": [...]} or in one of pandas' layouts; None if `value` is one row."""
    parts = list(value.values())
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return [dict(zip(value["columns"], row, strict=True)) for row in value["data"]]
    if any(plain_name(key) in names for key in value):
        if all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
            return [{name: column[key] for name, column in value.items()} for key in parts[0]]
        is_chat = any(isinstance(part, list) and _are_records(part) for part in parts)
        if not is_chat and all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
            return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
        return None
    lists = [key for key, part in value.items() if isinstance(part, list) and _are_records(part)]
    if len(lists) > 1:
        raise ValueError(f"it holds several lists of rows ({', '.join(lists)}); load the one you mean and pass it in")
    if lists:
        return value[lists[0]]
    if _are_records(parts):
        return parts
    return None


def _are_records(values: list[Any]) -> bool:
    return bool(values) and all(isinstance(item, dict) for item in values)
