"""The tokens that prompts begin with, such as a system prompt, tools and fixed shots, are read once."""

import copy
import functools
import inspect
import itertools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..core import PARTS, Job, Prompt, Setting, main_device
from .shortcuts import TRIAL, Shortcuts

SHORTEST_OPENING = 64  # tokens; a shorter one saves too little
LONGEST_OPENING = 8192  # a request may bring its own, so this bounds the memory that is held
OPENINGS_KEPT = 2


class Opening(Shortcuts):
    serves = {"a long opening"}
    caches: dict[tuple[int, ...], Any] = {}  # by opening, the latest last; replaced and never changed, for threads

    def load(self, folder: Path) -> None:
        super().load(folder)
        opening = self.opening(self.read_input(json.loads(self.facts["request"])["inputs"]))
        if opening and self.can_copy_cache:
            self.cache_after(opening)

    def opening(self, input: dict[str, Any]) -> tuple[int, ...]:
        """What the prompt would begin with whatever the user wrote, if that is long enough to pay."""
        if not self.facts.get("shortcuts_up_to") or not self.facts["is_decoder"]:
            return ()
        try:
            first = super().render(with_other_text(input, "a"), sys.maxsize)
            second = super().render(with_other_text(input, "1"), sys.maxsize)
        except ValueError:  # the chat template wants more than one turn
            return ()
        shared: Any = os.path.commonprefix([first.ids, second.ids])  # type: ignore[type-var]
        opening = shared[:-1][:LONGEST_OPENING]  # its last token may merge with the user's text
        return opening if len(opening) >= SHORTEST_OPENING else ()

    def render(self, input: dict[str, Any], room: int) -> Prompt:
        prompt = super().render(input, room)
        opening = self.opening(input)
        if prompt.ids[:-1][: len(opening)] != opening:
            return prompt
        return prompt._replace(opening=len(opening))

    def job(self, prompt: Prompt, setting: Setting, seed: int | None = None) -> Job:
        job = super().job(prompt, setting, seed)
        if prompt.opening and not self.takes_shortcuts(job):
            return job._replace(prompt=prompt._replace(opening=0))
        return job

    def call_model(self, job: Job, ids: torch.Tensor, mask: torch.Tensor, arguments: Setting) -> Any:
        """Under prompt lookup, transformers would read the whole prompt again on top of the cache."""
        if job.prompt.opening and not arguments.get("prompt_lookup_num_tokens") and self.can_copy_cache:
            cache = self.cache_after(job.prompt.ids[: job.prompt.opening])
            arguments = arguments | self.resuming(cache, mask, arguments["num_beams"])
        return super().call_model(job, ids, mask, arguments)

    def resuming(self, cache: Any, mask: torch.Tensor, beams: int = 1) -> Setting:
        """The arguments with which `generate` goes on from a copy of the cache."""
        cache = copy.deepcopy(cache)
        if len(mask) * beams > 1:
            cache.reorder_cache(torch.zeros(len(mask) * beams, dtype=torch.long))
        arguments = {cache_keyword(self.model): cache}
        if hasattr(self.model.base_model, "rope_deltas"):  # Qwen3.5 would take its positions from the last request's
            arguments["position_ids"] = mask.cumsum(-1) - 1
        return arguments

    def cache_after(self, opening: tuple[int, ...]) -> Any:
        others = dict(self.caches)
        cache = others.pop(opening, None)
        if cache is None:
            cache = self.bare_call([opening], steps=1)[cache_keyword(self.model)]
        self.caches = dict([*others.items(), (opening, cache)][-OPENINGS_KEPT:])
        return cache

    @functools.cached_property
    def can_copy_cache(self) -> bool:
        def trial() -> bool:
            """The caches are compared too, since in 16 bits the logits could hide a state that was forgotten."""
            keyword = cache_keyword(self.model)
            cache = self.bare_call([TRIAL[:-4]], steps=1)[keyword]
            whole = self.bare_call([TRIAL] * 2, steps=2)
            self.bare_call([TRIAL[::-1]] * 3, steps=1)  # another request, which must leave no trace in the model
            mask = torch.ones(2, len(TRIAL), dtype=torch.long, device=main_device(self.model))
            resumed = self.bare_call([TRIAL] * 2, steps=2, **self.resuming(cache, mask))
            found, expected = (tensors_in([output.logits, output[keyword]]) for output in (resumed, whole))
            return all(itertools.starmap(self.agree, zip(found, expected, strict=True)))

        return self.passes("a cache of the prompt's opening", trial)


def with_other_text(input: dict[str, Any], text: str) -> dict[str, Any]:
    """The input with only its system turns, its tools and the fixed shots left as they are."""
    other = input | {"fields": dict.fromkeys(input["fields"], text), "nearest": []}
    if "messages" in input:
        system = itertools.takewhile(lambda turn: turn["role"] == "system", input["messages"])
        other["messages"] = [*system, {"role": "user", "content": text}]
    return other


def cache_keyword(model: Any) -> str:
    """`past_key_values` was renamed in transformers 5.27. It is "" for a model that takes neither."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in parameters), "")


def tensors_in(held: Any) -> Iterator[torch.Tensor]:
    if isinstance(held, torch.Tensor):
        if held.is_floating_point() and held.numel() > 1:
            yield held
    elif isinstance(held, list | tuple):
        for item in held:
            yield from tensors_in(item)
    elif isinstance(held, dict):
        yield from tensors_in(list(held.values()))
    elif type(held).__name__.endswith(("Cache", "Layer")):
        yield from tensors_in(vars(held))


PARTS.append(Opening)
