"""A closed set of answers: the reply is exactly one of the texts in `choices`."""

import functools
from typing import Any

import torch

from ..core import PARTS, Job, Setting, require
from ..texts import as_ids
from .bound_answers import after_any
from .budget import Budget
from .constraints import Constraint


class Choices(Budget):
    serves = {"choices"}

    def setting(self, changes: Setting) -> Setting:
        setting = super().setting(changes)
        if self.profile.get("choices"):
            setting.setdefault("choices", self.profile["choices"])
        return setting

    def constraint(self, job: Job) -> Constraint | None:
        thinking = super().constraint(job)
        choices = job.keywords.get("choices")
        if not choices:
            return thinking
        require(not job.keywords.get("json_schema"), "choices and json_schema both bind the answer; leave one out")
        for stop in (*self.profile.get("stop", ()), *(job.keywords.get("stop_strings") or ())):
            require(not any(stop in text for text in choices), f"the stop string {stop!r} would cut one of the choices")
        answer = choice_tree(self.tokenizer, tuple(choices), tuple(as_ids(job.keywords["eos_token_id"])))
        require(job.keywords["max_new_tokens"] >= answer.depth, f"choices need max_new_tokens={answer.depth} or more")
        return after_any(thinking, answer)

    def decode(self, job: Job, tokens: Any, skip_special_tokens: bool = True) -> str:
        text = super().decode(job, tokens, skip_special_tokens)
        return text.strip() if job.keywords.get("choices") else text


class ChoiceTree:
    """A constraint that allows the tokens which go on towards a choice, and an end token after a whole one."""

    def __init__(self, endings: list[list[int]], size: int) -> None:
        """`endings` holds the tokens that are left of each choice, with its end token."""
        self.size = size
        self.depth = max(map(len, endings))
        rests: dict[int, list[list[int]]] = {}
        for first, *rest in endings:
            rests.setdefault(first, []).append(rest)
        self.children = {token: ChoiceTree(own, size) if all(own) else None for token, own in rests.items()}

    @functools.cached_property
    def mask(self) -> torch.Tensor:
        mask = torch.zeros(self.size, dtype=torch.bool)
        mask[list(self.children)] = True
        return mask

    def allowed(self) -> int | torch.Tensor:
        return self.mask if len(self.children) > 1 else next(iter(self.children))

    def takes(self, token: int) -> bool:
        return token in self.children

    def after(self, token: int) -> "ChoiceTree | None":
        return self.children.get(token)


@functools.lru_cache(maxsize=16)
def choice_tree(tokenizer: Any, choices: tuple[str, ...], eos: tuple[int, ...]) -> ChoiceTree:
    """A choice may follow a space, as it would after "Answer:"."""
    require(eos, "choices need a token that ends a reply; set eos_token_id in the profile")
    endings = []
    for choice in choices:
        spellings = [tokenizer.encode(text, add_special_tokens=False) for text in (choice, f" {choice}")]
        texts = tokenizer.batch_decode(spellings, skip_special_tokens=True)
        exact = [tokens for tokens, text in zip(spellings, texts, strict=True) if text.strip() == choice]
        problem = f"this tokenizer cannot write the choice {choice!r:.80}, which comes back as {texts[0]!r:.80}"
        require(exact, f"{problem}; rename it, or take another model")
        endings += [[*tokens, end] for tokens in exact for end in eos]
    return ChoiceTree(endings, max(len(tokenizer), max(eos) + 1))


PARTS.append(Choices)
