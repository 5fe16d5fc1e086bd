"""A reply that reasons between two tags before it answers. The profile's stop strings count only in the answer."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from ..core import PARTS, EndpointHandler, Job, Prompt, Setting
from ..texts import before_stop, opens_reasoning, special_tokens_for, without

# How gpt-oss starts an answer or a tool call, with or without reasoning before it.
HARMONY_ANSWER = re.compile(
    r"(<\|end\|><\|start\|>assistant)?(<\|channel\|>final.*?<\|message\|>|(?=<\|channel\|>commentary to=))"
)


class Reasoning(EndpointHandler):
    serves = {"think_tags"}

    def job(self, prompt: Prompt, setting: Setting, seed: int | None = None) -> Job:
        tags = self.profile.get("think_tags")
        if tags and self.profile.get("stop"):
            stop = {"stops": self.profile["stop"], "tags": tags, "opened": opens_reasoning(prompt.text, tags)}
            setting = setting | {"answer_stop": stop}
        return super().job(prompt, setting, seed)

    def arguments(self, job: Job) -> Setting:
        arguments = super().arguments(job)
        if arguments.pop("answer_stop", None):
            arguments["stopping_criteria"].append(answer_stop(job, self.tokenizer, self.start(job.prompt)))
        return arguments

    @functools.cached_property
    def special_tokens(self) -> list[str]:
        return special_tokens_for([*self.profile["think_tags"], *self.profile.get("stop", [])], self.tokenizer)

    def tagged(self, job: Job, tokens: Any) -> tuple[str, str]:
        """The text with its tags up to a stop string in its answer, and what follows that."""
        tags = self.profile["think_tags"]
        whole = super().decode(job, tokens, skip_special_tokens=not self.special_tokens)
        kept = before_stop_in_answer(whole, self.profile.get("stop", []), tags, opens_reasoning(job.prompt.text, tags))
        return kept, whole[len(kept) :]

    def decode(self, job: Job, tokens: Any, skip_special_tokens: bool = True) -> str:
        text = super().decode(job, tokens, skip_special_tokens)
        if not self.profile.get("think_tags"):
            return text
        _, after_stop = self.tagged(job, tokens)
        return text.removesuffix(without(self.special_tokens, after_stop))

    def read(self, job: Job, tokens: Any) -> dict[str, Any]:
        values = super().read(job, tokens)
        tags = self.profile.get("think_tags")
        if not tags:
            return values
        text, _ = self.tagged(job, tokens)
        think, closed, answer = around_closing_tag(text, tags[1])
        values["think_cut_off"] = not closed and (tags[0] in text or opens_reasoning(job.prompt.text, tags))
        if not closed and not values["think_cut_off"]:
            think = ""
            answer = text
        markup = re.compile("|".join(map(re.escape, [tags[0], *self.special_tokens])))
        return values | {"think": markup.sub("", think).strip(), "answer": markup.sub("", answer).strip()}


def around_closing_tag(text: str, closing: str) -> tuple[str, str, str]:
    """As `str.partition`. gpt-oss spells its tag in several ways."""
    found = HARMONY_ANSWER.search(text) if HARMONY_ANSWER.fullmatch(closing) else None
    if found:
        return text[: found.start()], closing, text[found.end() :]
    return text.partition(closing)


def before_stop_in_answer(text: str, stops: Sequence[str], tags: Sequence[str], opened: bool) -> str:
    """The answer begins after the reasoning and any blank lines. `opened`: the prompt has the opening tag."""
    opening, closing = tags
    _, closed, answer = around_closing_tag(text, closing)
    if not closed:
        is_reasoning = opened or opening in text or opening.startswith(text.lstrip())
        answer = "" if is_reasoning else text
    start = len(text) - len(answer.lstrip())
    return text[:start] + before_stop(text[start:], stops)


class AnswerStop(transformers.StoppingCriteria):
    """Ends a sequence at a stop string in its answer. One in the reasoning, or in blank lines after it, is text."""

    def __init__(self, tokenizer: Any, stops: Sequence[str], tags: Sequence[str], opened: bool, start: int) -> None:
        self.tokenizer = tokenizer
        self.stops = stops
        self.tags = tags
        self.opened = opened
        self.start = start

    def __call__(self, input_ids: torch.Tensor, scores: Any, **options: Any) -> torch.Tensor:
        ended = [self.has_ended(tokens) for tokens in input_ids[:, self.start :].tolist()]
        return torch.tensor(ended, device=input_ids.device)

    def has_ended(self, tokens: Sequence[int]) -> bool:
        # Decoding a long reply at every step would be slow. A character takes at most four tokens.
        tail = self.tokenizer.decode(tokens[-4 * max(map(len, self.stops)) - 1 :])
        if not any(stop in tail for stop in self.stops):
            return False
        text = self.tokenizer.decode(tokens)
        return before_stop_in_answer(text, self.stops, self.tags, self.opened) != text


def answer_stop(job: Job, tokenizer: Any, start: int = 0) -> Any:
    """The criterion that ends a job at a stop string in its answer, or None. Its new tokens begin at `start`."""
    if not job.keywords.get("answer_stop"):
        return None
    return AnswerStop(tokenizer, start=start, **job.keywords["answer_stop"])


PARTS.append(Reasoning)
