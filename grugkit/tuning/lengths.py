"""How many new tokens `tune` gives the baseline, and which other length it tries."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import space
from ..backends.backend import Backend
from ..serving.handler_features.client_formats import clamp
from ..tasks import TaskType

TOKENS_TO_REASON = 4096


class Lengths(NamedTuple):
    """The lengths that `tune` goes by, in new tokens."""

    answer: int  # that the references take
    sufficient: int  # for an answer, without any reasoning
    own: int | None  # the baseline's, if that is a known number of new tokens
    is_added: bool  # nothing set a length, so `own` is a sufficient one

    @classmethod
    def of(cls, backend: Backend, baseline: Mapping[str, Any], task: TaskType) -> "Lengths":
        count_tokens = backend.count_tokens
        clamps = backend.profile.clamps.get("max_new_tokens", (None, None))
        answer = task.answer_length(count_tokens)
        sufficient = int(clamp(task.sufficient_length(count_tokens), *clamps))
        resolver = space.with_baseline(backend.resolver, baseline)
        own = resolver.defaults.get("max_new_tokens")
        origin = resolver.origins["max_new_tokens"]
        if backend.hides_length(origin):
            return cls(answer, sufficient, None, False)
        if own is None or not backend.guesses_length(origin):
            return cls(answer, sufficient, own, False)
        length = max(sufficient, own)
        if backend.profile.think_tags:
            length = sufficient + TOKENS_TO_REASON
        if backend.context:
            length = min(length, max(backend.context // 2, sufficient))
        return cls(answer, sufficient, int(clamp(length, *clamps)), True)
