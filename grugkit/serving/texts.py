"""Small readings of a reply and its tokens, which several parts share."""

from collections.abc import Sequence
from typing import Any


def before_stop(text: str, stops: Sequence[str]) -> str:
    for stop in stops:
        text = text.partition(stop)[0]
    return text


def special_tokens_for(texts: Sequence[str], tokenizer: Any) -> list[str]:
    """All of them, longest first, if one of these texts holds one. Then decoding must keep them, to find that text."""
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    if not any(token in text for token in special for text in texts):
        return []
    return sorted(special, key=len, reverse=True)


def without(tokens: Sequence[str], text: str) -> str:
    for token in tokens:
        text = text.replace(token, "")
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
