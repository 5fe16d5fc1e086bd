"""A closed set of answers: the reply is exactly one of the texts in `choices`."""

import functools
import math
from typing import Any

from ..handler import Job, Setting, require
from .constraints import Mask, mask_of


def constraint_for(tokenizer: Any, job: Job, eos: tuple[int, ...]) -> "ChoiceTree":
    choices = job.setting["choices"]
    for stop in (*(job.reasoning.stops if job.reasoning else ()), *(job.setting.get("stop_strings") or ())):
        require(not any(stop in text for text in choices), f"the stop string {stop!r} would cut one of the choices")
    tree = choice_tree(tokenizer, tuple(choices), eos)
    longest = max(map(len, tree.endings))
    require(job.setting["max_new_tokens"] >= longest, f"choices need max_new_tokens={longest} or more")
    return tree


def beam_search(tokenizer: Any, job: Job) -> Setting:
    """The keywords under which the likeliest choice wins, whatever its length. Each spelling takes its own beam."""
    choices = job.setting["choices"]
    count = sum(len(spellings(tokenizer, choice)) for choice in choices)
    beams = min(job.setting["num_beams"] * math.ceil(count / len(choices)), max(count, 2))
    return {"num_beams": beams, "length_penalty": 0.0, "early_stopping": False}


class ChoiceTree:
    """A constraint that allows the tokens which go on towards a choice, and an end token after a whole one."""

    def __init__(self, endings: list[list[int]], size: int) -> None:
        self.endings = endings  # the tokens that are left of each choice, with its end token
        self.size = size

    @functools.cached_property
    def children(self) -> dict[int, "ChoiceTree | None"]:
        rests: dict[int, list[list[int]]] = {}
        for first, *rest in self.endings:
            rests.setdefault(first, []).append(rest)
        return {token: ChoiceTree(own, self.size) if all(own) else None for token, own in rests.items()}

    @functools.cached_property
    def mask(self) -> Mask:
        return mask_of(list(self.children), self.size)

    def allowed(self) -> int | Mask:
        return self.mask if len(self.children) > 1 else next(iter(self.children))

    def takes(self, token: int) -> bool:
        return token in self.children

    def after(self, token: int) -> "ChoiceTree | None":
        return self.children.get(token)


@functools.lru_cache(maxsize=16)
def choice_tree(tokenizer: Any, choices: tuple[str, ...], eos: tuple[int, ...]) -> ChoiceTree:
    require(eos, "choices need a token that ends a reply; set eos_token_id in the profile")
    endings = [[*tokens, end] for choice in choices for tokens in spellings(tokenizer, choice) for end in eos]
    return ChoiceTree(endings, max(len(tokenizer), max(eos) + 1))


@functools.lru_cache(maxsize=4096)
def spellings(tokenizer: Any, choice: str) -> list[tuple[int, ...]]:
    """The ways to tokenise a choice, which may follow a space, as it would after "Answer:"."""
    tried = [tokenizer.encode(text, add_special_tokens=False) for text in (choice, f" {choice}")]
    texts = tokenizer.batch_decode(tried, skip_special_tokens=True)
    exact = [tuple(tokens) for tokens, text in zip(tried, texts, strict=True) if text.strip() == choice]
    problem = f"this tokenizer cannot write the choice {choice!r:.80}, which comes back as {texts[0]!r:.80}"
    require(exact, f"{problem}; rename it, or take another model")
    return list(dict.fromkeys(exact))
