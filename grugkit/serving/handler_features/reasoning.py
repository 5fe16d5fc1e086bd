"""A reply that reasons between two tags before it answers. The profile's stop strings count only in the answer."""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..handler import Config, Job, Output, Prompt, Setting, decode
from .special_tokens import special_tokens_for, without

THINKING_MESSAGE = "\n\nI am out of time, so I will answer now.\n"
# How gpt-oss starts an answer or a tool call, with or without reasoning before it.
HARMONY_ANSWER = re.compile(
    r"(<\|end\|><\|start\|>assistant)?(<\|channel\|>final.*?<\|message\|>|(?=<\|channel\|>commentary to=))"
)


class Reasoning(NamedTuple):
    tags: Sequence[str]  # the opening and the closing one
    opened: bool  # whether the prompt ends in the opening tag
    stops: Sequence[str] = ()
    message: str = THINKING_MESSAGE  # written before the closing tag, once a thinking budget is spent
    gap: str = ""  # the white space that a chat model may put between the closing tag and a constrained answer

    @classmethod
    def of(cls, config: Config, prompt: Prompt) -> "Reasoning":
        profile = config.profile
        tags = profile["think_tags"]
        opened = prompt.text.rstrip().endswith(tags[0].rstrip())
        gap = "\n\n" if config.tokenizer.get("has_chat_template") and profile.get("chat") is not False else ""
        return cls(tags, opened, profile.get("stop", ()), profile.get("thinking_message", THINKING_MESSAGE), gap)

    def read(self, tokenizer: Any, job: Job, tokens: Any) -> Output:
        opening, closing = self.tags
        special = special_tokens_for(tokenizer, *self.tags, *self.stops)
        whole = decode(tokenizer, job, tokens, skip_special_tokens=not special)
        tagged = self.before_stop(whole)
        text = decode(tokenizer, job, tokens).removesuffix(without(special, whole[len(tagged) :]))
        think, closed, answer = around_closing_tag(tagged, closing)
        is_cut_off = not closed and (opening in tagged or self.opened)
        if not closed and not is_cut_off:
            think = ""
            answer = tagged
        markup = re.compile("|".join(map(re.escape, [opening, *special])))
        return Output(text, markup.sub("", answer).strip(), markup.sub("", think).strip(), is_cut_off, tokens)

    def before_stop(self, text: str) -> str:
        """Up to a stop string in the answer, which begins after the reasoning and any blank lines."""
        opening, closing = self.tags
        _, closed, answer = around_closing_tag(text, closing)
        if not closed:
            is_reasoning = self.opened or opening in text or opening.startswith(text.lstrip())
            answer = "" if is_reasoning else text
        answer = answer.lstrip()
        before = text[: len(text) - len(answer)]
        for stop in self.stops:
            answer = answer.partition(stop)[0]
        return before + answer


def around_closing_tag(text: str, closing: str) -> tuple[str, str, str]:
    """As `str.partition`. gpt-oss spells its tag in several ways."""
    found = HARMONY_ANSWER.search(text) if HARMONY_ANSWER.fullmatch(closing) else None
    if found:
        return text[: found.start()], closing, text[found.end() :]
    return text.partition(closing)


class AnswerStop:
    """A stopping criterion that ends a sequence at a stop string in its answer."""

    def __init__(self, tokenizer: Any, job: Job) -> None:
        self.tokenizer = tokenizer
        self.reasoning = job.reasoning
        self.stops = tuple(job.reasoning.stops)
        self.start = job.start

    def __call__(self, input_ids: torch.Tensor, scores: Any, **options: Any) -> torch.Tensor:
        ended = [self.has_ended(tokens) for tokens in input_ids[:, self.start :].tolist()]
        return torch.tensor(ended, device=input_ids.device)

    def may_end_at(self, token: int) -> bool:
        return may_complete(self.tokenizer, token, self.stops)

    def has_ended(self, tokens: Sequence[int]) -> bool:
        if not self.may_end_at(tokens[-1]):
            return False
        # Decoding a long reply at every step would be slow. A character takes at most four tokens.
        tail = self.tokenizer.decode(tokens[-4 * max(map(len, self.stops)) - 1 :])
        if not any(stop in tail for stop in self.stops):
            return False
        text = self.tokenizer.decode(tokens)
        return self.reasoning.before_stop(text) != text


@functools.lru_cache(maxsize=1 << 16)
def may_complete(tokenizer: Any, token: int, texts: tuple[str, ...], at_its_end: bool = False) -> bool:
    """Whether the token writes the last character of one of the texts, or a part of a character. It saves decoding."""
    written = tokenizer.decode([token, token])  # some tokenizers drop the space before the first token
    if at_its_end:
        written = written[-1:]
    return not written or "\N{REPLACEMENT CHARACTER}" in written or any(text[-1] in written for text in texts)


def answer_stop(tokenizer: Any, job: Job) -> AnswerStop | None:
    return AnswerStop(tokenizer, job) if job.reasoning and job.reasoning.stops else None


def add_to_kwargs(kwargs: Setting, tokenizer: Any, job: Job) -> None:
    criterion = answer_stop(tokenizer, job)
    if criterion:
        kwargs["stopping_criteria"].append(criterion)
