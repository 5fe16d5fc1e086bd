"""Constraints on a reply that reasons: a budget of tokens for that, and a constraint that binds only its answer."""

import dataclasses
import functools
from typing import Any, Protocol

import numpy as np

from ..handler import Job
from .constraints import Constraint, Mask, mask_of, stacked
from .reasoning import may_complete

MOST_BYTES_MISSING = 3  # of an unfinished character. Waiting any longer would be for bytes that make none.


class Answer(Constraint, Protocol):
    @property
    def mask(self) -> Mask: ...

    def takes(self, token: int) -> bool: ...


def constraint_for(tokenizer: Any, job: Job, answer: Answer | None) -> Constraint:
    opening, closing = job.reasoning.tags
    budget = job.setting.get("thinking_budget")
    message = "" if budget is None else job.reasoning.message
    ending = tuple(tokenizer.encode(message + closing, add_special_tokens=False))
    if closing not in tokenizer.decode(ending):
        raise ValueError(f"this tokenizer cannot write the closing tag {closing!r}; correct think_tags")
    thinking = Thinking(tokenizer, (opening, closing), budget, ending, 0 if job.reasoning.opened else None)
    return AfterReasoning(thinking, job.reasoning.gap, answer) if answer else thinking


@dataclasses.dataclass(frozen=True)
class Thinking:
    """A constraint that follows a reply to its closing tag, and writes that tag once the budget is spent."""

    tokenizer: Any = dataclasses.field(repr=False)
    tags: tuple[str, str]
    budget: int | None
    ending: tuple[int, ...]  # the message and the closing tag
    opened_at: int | None  # the number of new tokens up to the end of the opening tag
    tokens: tuple[int, ...] = ()
    ending_written: int = 0

    def allowed(self) -> int | None:
        if self.ending_written or self._is_spent():
            return self.ending[self.ending_written]
        return None

    def after(self, token: int) -> "Thinking | None":
        if self.allowed() is not None:
            if self.ending_written + 1 == len(self.ending):
                return None
            return dataclasses.replace(self, ending_written=self.ending_written + 1)
        longer = dataclasses.replace(self, tokens=(*self.tokens, token))
        if not may_complete(self.tokenizer, token, self.tags):
            return longer
        opening, closing = self.tags
        tail = longer.tail()
        if closing in tail:
            return None
        if self.opened_at is None and opening in tail:
            return dataclasses.replace(longer, opened_at=len(longer.tokens))
        return longer

    def tail(self) -> str:
        """Enough of the text to hold a tag that the last token completes. A token has at least one byte."""
        longest = max(len(tag.encode()) for tag in self.tags)
        return self.tokenizer.decode(self.tokens[-longest - 1 :])

    def _is_spent(self) -> bool:
        if self.budget is None or self.opened_at is None:
            return False
        over = len(self.tokens) - self.opened_at - self.budget
        if 0 <= over < MOST_BYTES_MISSING:
            return not self.tokenizer.decode(self.tokens).endswith("\N{REPLACEMENT CHARACTER}")
        return over >= 0


@dataclasses.dataclass(frozen=True)
class AfterReasoning:
    """A constraint under which a reply answers at once, or reasons freely between its tags first."""

    reasoning: Thinking
    gap: str
    answer: Answer

    def allowed(self) -> int | Mask | None:
        reasoning = self.reasoning
        if reasoning.opened_at is None:
            return self._towards_the_opening_tag()
        forced = reasoning.allowed()
        if forced is not None:
            return forced
        closing = reasoning.tags[1]
        starts = tuple(closing[:size] for size in range(1, len(closing)))
        written = 0
        if reasoning.tokens and may_complete(reasoning.tokenizer, reasoning.tokens[-1], starts, at_its_end=True):
            tail = reasoning.tail()
            written = max(size for size in range(len(closing)) if tail.endswith(closing[:size]))
        return not_past_the_tag(reasoning.tokenizer, closing, written)

    def after(self, token: int) -> Constraint | None:
        is_first = self.reasoning.opened_at is None and not self.reasoning.tokens
        if is_first and self.answer.takes(token):
            return self.answer.after(token)
        reasoning = self.reasoning.after(token)
        if reasoning is None:
            return before_answer(self.reasoning.tokenizer, self.gap, self.answer)
        return AfterReasoning(reasoning, self.gap, self.answer)

    def _towards_the_opening_tag(self) -> int | Mask | None:
        reasoning = self.reasoning
        opening = reasoning.tokenizer.encode(reasoning.tags[0], add_special_tokens=False)
        written = len(reasoning.tokens)
        if written:
            return opening[min(written, len(opening) - 1)]
        return with_tokens(self.answer.mask, opening[:1], len(reasoning.tokenizer))


@dataclasses.dataclass(frozen=True)
class BeforeAnswer:
    """A constraint that allows the answer, or first some of the white space in `gap`."""

    tokenizer: Any = dataclasses.field(repr=False)
    gap: str
    answer: Answer

    def allowed(self) -> Mask:
        return with_tokens(self.answer.mask, list(self._rests()), len(self.tokenizer))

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


def with_tokens(mask: Mask, tokens: list[int], size: int) -> Mask:
    return np.bitwise_or(*stacked([mask, mask_of(tokens, size)], size))


def before_answer(tokenizer: Any, gap: str, answer: Answer) -> Constraint:
    return BeforeAnswer(tokenizer, gap, answer) if gap else answer


@functools.lru_cache(maxsize=64)
def not_past_the_tag(tokenizer: Any, closing: str, written: int) -> Mask | None:
    """Rules out a token such as ">The", which would finish the closing tag and begin the answer, if there are any."""
    overshoots = [bool((closing[:written] + text).partition(closing)[2].strip()) for text in token_texts(tokenizer)]
    if not any(overshoots):
        return None
    return mask_of(~np.array(overshoots), len(overshoots))


@functools.lru_cache(maxsize=4)
def token_texts(tokenizer: Any) -> list[str]:
    return tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
