"""The metrics that `--metric` names, with their options."""

import re
import shlex
from collections.abc import Iterable
from typing import Any

import json5

from ..metrics import Metric, as_metrics

FIRST_OPTION = re.compile(r"\s+(?=\w+=)")


def parse_metrics(texts: Iterable[str]) -> list[Metric]:
    """Parse metrics between commas, as in "corpus_bleu tokenize=zh, json_fields key=rating"."""
    return as_metrics([_metric(part.strip()) for text in texts for part in text.split(",")])


def _metric(text: str) -> Metric:
    name, *rest = FIRST_OPTION.split(text, maxsplit=1)
    keywords: dict[str, Any] = {}
    options = {}
    for word in shlex.split(" ".join(rest)):
        option, equals, value = word.partition("=")
        if not equals:
            raise ValueError(f"--metric takes a name and options, such as 'json_fields key=rating', got {text!r}")
        if option in ("name", "key", "version"):
            keywords[option] = value
        elif option in ("pass_at", "lower_is_better"):
            keywords[option] = _value(value)
        else:
            options[option] = _value(value)
    if not isinstance(keywords.get("lower_is_better", False), bool):
        raise ValueError(f"lower_is_better must be true or false, got {keywords['lower_is_better']!r}")
    return Metric(name, options=options, **keywords)


def _value(text: str) -> Any:
    try:
        return json5.loads(text.lower())
    except ValueError:
        return text
