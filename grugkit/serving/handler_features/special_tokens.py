"""Stop strings and tags that hold special tokens, which decoding would otherwise drop before they are found."""

import functools
from collections.abc import Sequence
from typing import Any

from ..handler import Job, decode


@functools.lru_cache(maxsize=8)
def special_tokens_for(tokenizer: Any, *texts: str) -> list[str]:
    """All special tokens, longest first, if one of these texts holds one."""
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    if not any(token in text for token in special for text in texts):
        return []
    return sorted(special, key=len, reverse=True)


def without(tokens: Sequence[str], text: str) -> str:
    for token in tokens:
        text = text.replace(token, "")
    return text


def before_special_stops(text: str, tokenizer: Any, job: Job, tokens: Any, stops: Sequence[str]) -> str:
    """`text` is cut already at the stops that show without special tokens."""
    special = special_tokens_for(tokenizer, *stops)
    if not special:
        return text
    return min(text, without(special, decode(tokenizer, job, tokens, stops, skip_special_tokens=False)), key=len)
