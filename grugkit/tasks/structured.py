"""Tasks whose answers have a structure: JSON, and tool calls."""

import contextlib
import graphlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from ..common.messages import count
from ..metrics.structured import UNREAD, container_in, parse, paths_in
from .base import FEW_ONE_OFFS, References, TaskType, the_input

RECORD = re.compile(r"""\[?\s*\{\s*['"]""")
JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


class Json(TaskType):
    name = "json"
    meaning = "the answer is JSON, and a list's order counts"
    metric = "json_match"

    def __init__(self, references: References) -> None:
        super().__init__(references)
        rows = [example.columns["references"] for example in references.tuning]
        self.are_real_lists = any(len(texts) > 1 and container_in(texts[0]) is None for texts in rows)
        self.values = [value for texts in rows for value in self._values(texts)]
        if all(isinstance(value, dict) for value in self.values):
            self.metric = "json_fields"
        keys = references.recurring(lambda texts: _keys_in(self._values(texts)))
        self.constraint = {"json_schema": schema_of(self.values, keys)}
        self.public_names = references.recurring(lambda texts: paths_in(self._values(texts)))
        one_offs = set(_keys_in(self.values)) - keys
        if one_offs:
            self.notes.append(
                f"A key that occurs once may be private, so the schema leaves out {count(len(one_offs), 'key')}."
            )

    @classmethod
    def fits(cls, references: References) -> bool:
        """Whether most references are JSON. Broken records count too, to be reported and not scored as text."""
        return references.share(lambda text: container_in(text) is not None or RECORD.match(text)) > 0.5

    def _values(self, references: list[str]) -> list[Any]:
        """The references that parse. A real list of texts or numbers was read as several references."""
        if self.are_real_lists and references != ["[]"]:
            numbers = [parse(text) for text in references]
            return [numbers if all(type(number) in (int, float) for number in numbers) else references]
        return [value for value in map(container_in, references) if value is not None]

    def read(self, references: list[str]) -> list[str]:
        if self.are_real_lists:
            return [json.dumps(value, ensure_ascii=False) for value in self._values(references)]
        texts = []
        for text in references:
            value = container_in(text)
            if value is None or (self.metric == "json_fields" and not isinstance(value, dict)):
                wanted = "object" if self.metric == "json_fields" else "object or list"
                raise ValueError(f"the reference {text!r:.80} is no valid JSON {wanted}")
            if parse(text) is UNREAD:  # Python wrote it, or it has a code fence
                text = json.dumps(value, ensure_ascii=False)
            texts.append(text)
        return texts

    def instructions(self, fields: Sequence[str]) -> list[str]:
        subject = self.references.subject or "details"
        return [f"Extract the {subject} from {the_input(fields)}. {self.answer_format()}", self.answer_format()]

    def answer_format(self) -> str:
        keys = list(self.constraint["json_schema"].get("properties", ()))
        if not keys:
            return "Answer in JSON."
        has_nulls = any(None in value.values() for value in self.values)
        return f"Answer in JSON with the keys {', '.join(keys)}.{' Use null for what is not stated.' * has_nulls}"

    def answer_length(self, count_tokens: Callable[[str], int]) -> int:
        """The tokens of the longest reference, since JSON that is cut off is worth nothing."""
        texts = sorted((json.dumps(value, ensure_ascii=False) for value in self.values), key=len)
        return max(map(count_tokens, texts[-20:]), default=0)


class ToolCall(TaskType):
    name = "tool_call"
    meaning = "the answer calls one of the example's tools"
    metric = "tool_call_match"

    @classmethod
    def fits(cls, references: References) -> bool:
        return any(example.columns.get("tools") for example in references.tuning)


def _keys_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _keys_in(item)


def schema_of(values: Sequence[Any], keys: Collection[str]) -> dict[str, Any]:
    """The narrowest usual schema for these values. It names only these keys, and none of the values' texts."""
    objects = [value for value in values if isinstance(value, dict)]
    lists = [value for value in values if isinstance(value, list)]
    types = {JSON_TYPES[type(value)] for value in values if type(value) in JSON_TYPES}
    if "number" in types:
        types.discard("integer")
    options: list[dict[str, Any]] = [{"type": name} for name in sorted(types)]
    if lists:
        items = [item for value in lists for item in value]
        options.append({"type": "array", "items": schema_of(items, keys)} if items else {"type": "array"})
    if objects:
        options.append(_schema_of_objects(objects, keys))
    return options[0] if len(options) == 1 else {"anyOf": options}


def _schema_of_objects(objects: list[dict[str, Any]], keys: Collection[str]) -> dict[str, Any]:
    with_one_offs = sum(any(key not in keys for key in value) for value in objects)
    if with_one_offs > FEW_ONE_OFFS * len(objects):  # its keys are data, such as names
        return {"type": "object"}
    order = _merged_order([tuple(key for key in value if key in keys) for value in objects])
    properties = {key: schema_of([value[key] for value in objects if key in value], keys) for key in order}
    required = [key for key in order if all(key in value for value in objects)]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _merged_order(orders: list[tuple[str, ...]]) -> list[str]:
    """One order that keeps each of these, since a schema fixes it. Where two conflict, the commoner one wins."""
    before: dict[str, list[str]] = {key: [] for order in orders for key in order}
    merged = list(before)
    for order, _ in Counter(orders).most_common():
        extended = {key: list(earlier) for key, earlier in before.items()}
        for earlier, later in itertools.pairwise(order):
            if earlier not in extended[later]:
                extended[later].append(earlier)
        with contextlib.suppress(graphlib.CycleError):
            merged = list(graphlib.TopologicalSorter(extended).static_order())
            before = extended
    return merged
