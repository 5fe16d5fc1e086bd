"""The parts of a reply: its reasoning, and its answer up to a stop string."""

import re
from collections.abc import Sequence
from typing import Any

import torch
import transformers


def before_stop(text: str, stops: Sequence[str]) -> str:
    for stop in stops:
        text = text.partition(stop)[0]
    return text


def opens_reasoning(prompt: str, tags: Sequence[str]) -> bool:
    return prompt.rstrip().endswith(tags[0].rstrip())


def answer_start(text: str, tags: Sequence[str], opened: bool) -> int:
    """Where the answer begins: after the reasoning and any blank lines. `opened`: the prompt has the opening tag."""
    opening, closing = tags
    _, closed, answer = text.partition(closing)
    if not closed:
        is_reasoning = opened or opening in text or opening.startswith(text.lstrip())
        answer = "" if is_reasoning else text
    return len(text) - len(answer.lstrip())


def before_stop_in_answer(text: str, stops: Sequence[str], tags: Sequence[str], opened: bool) -> str:
    start = answer_start(text, tags, opened)
    return text[:start] + before_stop(text[start:], stops)


def text_of_reasoner(
    tokens: Sequence[int], tokenizer: Any, stops: Sequence[str], tags: Sequence[str], opened: bool
) -> tuple[str, str]:
    """The reply up to a stop string in its answer: as a client sees it, and with tags that are special tokens."""
    special = special_tokens_in(tags, tokenizer)
    whole = tokenizer.decode(tokens, skip_special_tokens=not special)
    tagged = before_stop_in_answer(whole, stops, tags, opened)
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    after_stop = whole[len(tagged) :]
    for token in special:
        after_stop = after_stop.replace(token, "")
    return text.removesuffix(after_stop), tagged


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


def special_tokens_in(tags: Sequence[str], tokenizer: Any) -> list[str]:
    """All special tokens, longest first, if a tag holds one of them. Then decoding must keep them, to keep the tag."""
    if not tags:
        return []
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    if not any(token in tag for token in special for tag in tags):
        return []
    return sorted(special, key=len, reverse=True)


def split_reasoning(text: str, prompt: str, tags: Sequence[str], special: Sequence[str]) -> dict[str, Any]:
    """Part the reasoning from the answer, and remove the tags and the `special` tokens from both."""
    opening, closing = tags
    think, closed, answer = text.partition(closing)
    cut_off = not closed and (opening in text or opens_reasoning(prompt, tags))
    if not closed and not cut_off:
        think = ""
        answer = text
    markup = re.compile("|".join(map(re.escape, [opening, *special])))
    return {"think": markup.sub("", think).strip(), "answer": markup.sub("", answer).strip(), "think_cut_off": cut_off}
