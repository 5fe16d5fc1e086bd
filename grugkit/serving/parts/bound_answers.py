"""A constraint that binds a reply's answer, and leaves its reasoning free."""

import dataclasses
import functools
from typing import Any, Protocol

import torch

from .budget import Thinking
from .constraints import Constraint, resized


class Answer(Constraint, Protocol):
    @property
    def mask(self) -> torch.Tensor: ...

    def takes(self, token: int) -> bool: ...


def after_any(reasoning: Constraint | None, answer: Answer) -> Constraint:
    if isinstance(reasoning, Thinking):
        return AfterReasoning(reasoning, answer)
    return answer


@dataclasses.dataclass(frozen=True)
class AfterReasoning:
    """A constraint under which a reply answers at once, or reasons freely between its tags first."""

    reasoning: Thinking
    answer: Answer

    def allowed(self) -> int | torch.Tensor | None:
        reasoning = self.reasoning
        if reasoning.opened_at is None:
            return self._towards_the_opening_tag()
        forced = reasoning.allowed()
        if forced is not None:
            return forced
        closing = reasoning.tags[1]
        tail = reasoning.tail()
        written = max(size for size in range(len(closing)) if tail.endswith(closing[:size]))
        return not_past_the_tag(reasoning.tokenizer, closing, written)

    def after(self, token: int) -> Constraint | None:
        is_first = self.reasoning.opened_at is None and not self.reasoning.tokens
        if is_first and self.answer.takes(token):
            return self.answer.after(token)
        reasoning = self.reasoning.after(token)
        if reasoning is None:
            return before_answer(self.reasoning.tokenizer, self.reasoning.gap, self.answer)
        return AfterReasoning(reasoning, self.answer)

    def _towards_the_opening_tag(self) -> int | torch.Tensor | None:
        reasoning = self.reasoning
        opening = reasoning.tokenizer.encode(reasoning.tags[0], add_special_tokens=False)
        written = len(reasoning.tokens)
        if written:
            return opening[min(written, len(opening) - 1)]
        mask = resized(self.answer.mask, len(reasoning.tokenizer)).clone()
        mask[opening[0]] = True
        return mask


@dataclasses.dataclass(frozen=True)
class BeforeAnswer:
    """A constraint that allows the answer, or first some of the white space in `gap`."""

    tokenizer: Any = dataclasses.field(repr=False)
    gap: str
    answer: Answer

    def allowed(self) -> torch.Tensor:
        mask = resized(self.answer.mask, len(self.tokenizer)).clone()
        mask[list(self._rests())] = True
        return mask

    def after(self, token: int) -> Constraint | None:
        rests = self._rests()
        if token in rests:
            return before_answer(self.tokenizer, rests[token], self.answer)
        return self.answer.after(token)

    def _rests(self) -> dict[int, str]:
        """For each token that spells a start of the gap, what is then left of it."""
        rests = {}
        for end in range(1, len(self.gap) + 1):
            for token in self.tokenizer.encode(self.gap[:end], add_special_tokens=False):
                if self.tokenizer.decode([token]) == self.gap[:end]:
                    rests[token] = self.gap[end:]
        return rests


def before_answer(tokenizer: Any, gap: str, answer: Answer) -> Constraint:
    return BeforeAnswer(tokenizer, gap, answer) if gap else answer


@functools.lru_cache(maxsize=64)
def not_past_the_tag(tokenizer: Any, closing: str, written: int) -> torch.Tensor | None:
    """Rules out a token such as ">The", which would finish the closing tag and begin the answer, if there are any."""
    overshoots = [bool((closing[:written] + text).partition(closing)[2].strip()) for text in token_texts(tokenizer)]
    if not any(overshoots):
        return None
    return ~torch.tensor(overshoots)


@functools.lru_cache(maxsize=4)
def token_texts(tokenizer: Any) -> list[str]:
    return tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
