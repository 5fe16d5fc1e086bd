"""How many new tokens `tune` gives the baseline, and which other length it tries."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .. import space
from ..backends.backend import Backend
from ..backends.description import HANDLER
from ..serving.handler_features.client_formats import clamp
from ..tasks import TaskType

TOKENS_TO_REASON = 4096


class Lengths(NamedTuple):
    """In new tokens."""

    answer: int  # that the references take
    ample: int  # for an answer, without any reasoning
    own: int | None  # the baseline's, if that is a known number of new tokens
    is_added: bool  # nothing set a length, so `own` is an ample one

    @classmethod
    def of(cls, backend: Backend, baseline: Mapping[str, Any], task: TaskType) -> "Lengths":
        count_tokens = token_counter(backend)
        clamps = backend.profile.clamps.get("max_new_tokens", (None, None))
        answer = task.answer_length(count_tokens)
        ample = int(clamp(task.ample_length(count_tokens), *clamps))
        resolver = space.with_baseline(backend.resolver, baseline)
        own = resolver.defaults.get("max_new_tokens")
        origin = resolver.origins["max_new_tokens"]
        server = backend.describe().server
        if origin == "transformers" and server == HANDLER:  # it keeps a length of its own, which it does not tell
            return cls(answer, ample, None, False)
        is_assumed = origin == "transformers" or (server and origin == "generation config")
        if own is None or not is_assumed:
            return cls(answer, ample, own, False)
        length = max(ample, own)
        if backend.profile.think_tags:
            length = ample + TOKENS_TO_REASON
        if backend.context:
            length = min(length, max(backend.context // 2, ample))
        return cls(answer, ample, int(clamp(length, *clamps)), True)


def token_counter(backend: Backend) -> Callable[[str], int]:
    """A server's tokenizer cannot be asked, and few spend more than a token on three bytes."""
    tokenizer = getattr(backend, "tokenizer", None)
    if tokenizer is None:
        return lambda text: len(text.encode()) // 3 + 1
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False, verbose=False))
