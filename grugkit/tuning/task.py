"""What kind of task some references show, and what follows from that: the metric, the length and the form."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import regex

from ..examples.sameness import Example
from ..metrics.choices import options_of
from ..metrics.structured import parse
from ..serving.numbers import NUMBER, plainly
from ..serving.words import UNSPACED

MOST_LABELS = 300
MOST_UNSEEN = 0.2  # the share of labels that occur once, which estimates how often a new one will come
MOST_LONGER = 0.2  # the share of references with a second sentence, where a model may be stopped after its first
LABEL_WORDS = 12
SHORT_WORDS = 6
FEWEST_TOKENS = 32  # so that a model which answers in a sentence is not cut off
TOKENS_TO_WORK_IT_OUT = 128
TOKENS_TO_REASON = 1024
UNSPACED_LETTER = regex.compile(rf"[{UNSPACED}]")
SECOND_SENTENCE = regex.compile(r"(?:[.!?] |[。\n])\s*\w")
FINAL_NUMBER = regex.compile(r"(?:####|\\boxed\{)\s*-?\d[\d,.]*\}?\W*\Z")
METRICS = {
    "options": "choice_match",
    "labels": "exact_match",
    "numbers": "number_match",
    "tool calls": "tool_call_match",
    "JSON": "json_fields",
    "JSON lists": "json_match",
    "short answers": "f1",
    "prose": "rougeL",
}
JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


class TaskType(NamedTuple):
    kind: str  # a key of METRICS
    references: list[str]  # one for each distinct tuning example
    form: dict[str, Any]  # the parameter that binds an answer to their form, if they have one

    def max_new_tokens(self, count_tokens: Callable[[str], int], reasons: bool) -> int:
        """Ample, so that no setting gains by cutting off another."""
        lengths = [count_tokens(text) for text in self.references]
        longest = max(lengths, default=0) if self.form else np.quantile(lengths or [TOKENS_TO_WORK_IT_OUT], 0.95)
        tokens = max(16 * math.ceil(1.5 * longest / 16), FEWEST_TOKENS)
        if self.kind == "numbers":
            tokens = max(tokens, TOKENS_TO_WORK_IT_OUT)
        return tokens + reasons * TOKENS_TO_REASON

    @property
    def end_of_an_answer(self) -> str | None:
        """What a base model writes when it goes on to make up another example, and no reference holds."""
        stops = ["\n\n"] if self.kind == "numbers" else ["\n", "\n\n"]
        return next((stop for stop in stops if not any(stop in text.strip() for text in self.references)), None)

    @property
    def is_one_sentence(self) -> bool:
        """Whether the answers are free text that nearly always ends with its first sentence."""
        longer = sum(bool(SECOND_SENTENCE.search(text)) for text in self.references)
        return self.kind in ("short answers", "prose") and longer < MOST_LONGER * len(self.references)


def read_task(tuning: Sequence[Example]) -> TaskType:
    rows = [example.columns for example in {example.key: example for example in tuning}.values()]
    references = sorted(row["references"][0].strip() for row in rows if row["references"])
    if not references:
        return TaskType("prose", [], {})
    if all(options_of(row)[1] for row in rows):
        return TaskType("options", references, {})
    if any(row.get("tools") for row in rows):
        return TaskType("tool calls", references, {})
    values = [parse(text) for text in references]
    if all(isinstance(value, dict) for value in values):
        return TaskType("JSON", references, {"json_schema": schema_of(values)})
    if all(isinstance(value, list) for value in values):
        return TaskType("JSON lists", references, {"json_schema": schema_of(values)})

    counts = Counter(references)
    words = [_words(text) for text in references]
    once = sum(times == 1 for times in counts.values()) / len(references)
    are_numbers = all(NUMBER.fullmatch(plainly(text)) or FINAL_NUMBER.search(text) for text in references)
    are_labels = 1 < len(counts) <= MOST_LABELS and once <= MOST_UNSEEN and max(words) <= LABEL_WORDS
    if are_numbers and not (are_labels and not once and len(counts) <= 11):  # a rating is a label
        return TaskType("numbers", references, {})
    if are_labels:
        labels = {text.strip() for row in rows for text in row["references"]}
        return TaskType("labels", references, {"choices": sorted(labels - {""})})
    return TaskType("short answers" if np.median(words) <= SHORT_WORDS else "prose", references, {})


def _words(text: str) -> float:
    """In a script without spaces, a word has about two letters, and in Thai and its neighbours about four."""
    letters = UNSPACED_LETTER.findall(text)
    spaced = len(UNSPACED_LETTER.sub(" ", text).split())
    return spaced + sum(0.25 if letter < "\u2e80" else 0.5 for letter in letters)


def schema_of(values: Sequence[Any]) -> dict[str, Any]:
    """The narrowest usual schema that all these values pass. It holds their keys, and none of their texts."""
    objects = [value for value in values if isinstance(value, dict)]
    lists = [value for value in values if isinstance(value, list)]
    types = {JSON_TYPES[type(value)] for value in values if type(value) in JSON_TYPES}
    if "number" in types:
        types.discard("integer")
    options: list[dict[str, Any]] = [{"type": name} for name in sorted(types)]
    if lists:
        items = [item for value in lists for item in value]
        options.append({"type": "array", "items": schema_of(items)} if items else {"type": "array"})
    if objects:
        options.append(_schema_of_objects(objects))
    return options[0] if len(options) == 1 else {"anyOf": options}


def _schema_of_objects(objects: list[dict[str, Any]]) -> dict[str, Any]:
    fullest_first = sorted(objects, key=len, reverse=True)
    counts = Counter(key for value in fullest_first for key in value)
    if sum(times == 1 for times in counts.values()) > MOST_UNSEEN * len(objects):  # its keys are data, such as names
        return {"type": "object"}
    properties = {key: schema_of([value[key] for value in objects if key in value]) for key in counts}
    required = [key for key, times in counts.items() if times == len(objects)]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
