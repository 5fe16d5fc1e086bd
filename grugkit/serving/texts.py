"""Small readings of a reply and its tokens, which several parts share."""

from collections.abc import Sequence
from typing import Any


def before_stop(text: str, stops: Sequence[str]) -> str:
    for stop in stops:
        text = text.partition(stop)[0]
    return text


def opens_reasoning(prompt: str, tags: Sequence[str]) -> bool:
    return prompt.rstrip().endswith(tags[0].rstrip())


def as_ids(value: Any) -> list[int]:
    """One token id or several, as a list."""
    if value is None or isinstance(value, str):
        return []
    if isinstance(value, int):
        return [value]
    return list(value)
