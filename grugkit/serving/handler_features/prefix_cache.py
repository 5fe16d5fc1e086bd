"""A prefix cache: the tokens that prompts begin with, such as a system prompt, tools and fixed shots, are read once."""

import copy
import functools
import inspect
import itertools
import os
from collections.abc import Iterator
from typing import Any

import torch

from ..handler import Config, Input, Job, Prompt, Setting, main_device, render_prompt, template_fields
from .speedups import TRIAL, agree, bare_call, passes

SHORTEST_PREFIX = 64  # tokens; a shorter one saves too little
LONGEST_PREFIX = 8192  # a request may bring its own, so this bounds the memory that is held
PREFIXES_KEPT = 2


def prefix_of(tokenizer: Any, config: Config, input: Input) -> tuple[int, ...]:
    """What the prompt would begin with whatever the user wrote, if that is long enough to pay."""
    if config.model.get("speedups_up_to") == 0 or config.model.get("is_encoder_decoder"):
        return ()
    try:
        prompts = [render_prompt(tokenizer, config, with_other_text(config, input, text)) for text in ("a", "1")]
    except ValueError:  # the chat template wants more than one turn
        return ()
    shared: Any = os.path.commonprefix([prompt.ids for prompt in prompts])
    prefix = shared[:-1][:LONGEST_PREFIX]  # its last token may merge with the user's text
    return prefix if len(prefix) >= SHORTEST_PREFIX else ()


def prefix_length(tokenizer: Any, config: Config, prompt: Prompt) -> int:
    prefix = prefix_of(tokenizer, config, prompt.input)
    return len(prefix) if prompt.ids[:-1][: len(prefix)] == prefix else 0


def with_other_text(config: Config, input: Input, text: str) -> Input:
    """The input with only its system turns, its tools and the fixed shots left as they are."""
    messages = None
    if input.messages:
        system = itertools.takewhile(lambda turn: turn["role"] == "system", input.messages)
        messages = [*system, {"role": "user", "content": text}]
    fields = dict.fromkeys(template_fields(config.profile), text)
    return Input(fields, messages, input.tools, config.profile.get("shots", ()))


class PrefixCache:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.caches: dict[tuple[int, ...], Any] = {}  # the latest last; replaced and never changed, for threads

    def warm_up(self, tokenizer: Any, config: Config) -> None:
        """Read the profile's own prefix."""
        takes_text = "text" in config.profile.get("accepts", ["text"])
        prefix = prefix_of(tokenizer, config, Input({}, None if takes_text else [{"role": "user"}]))
        if prefix and self.can_copy_cache:
            self.cache_after(prefix)

    def kwargs_for(self, job: Job, masks: Any, beams: int) -> Setting:
        """The keywords with which `generate` skips the job's prefix, for rows with these attention masks."""
        if not job.prefix_length or not self.can_copy_cache:
            return {}
        return self.resuming(self.cache_after(job.prompt.ids[: job.prefix_length]), masks, beams)

    def resuming(self, cache: Any, masks: Any, beams: int = 1) -> Setting:
        cache = copy.deepcopy(cache)
        if len(masks) * beams > 1:
            cache.reorder_cache(torch.zeros(len(masks) * beams, dtype=torch.long))
        kwargs = {cache_keyword(self.model): cache}
        if hasattr(self.model.base_model, "rope_deltas"):  # Qwen3.5 would take its positions from the last request's
            kwargs["position_ids"] = torch.tensor(masks, device=main_device(self.model)).cumsum(-1) - 1
        return kwargs

    def cache_after(self, prefix: tuple[int, ...]) -> Any:
        others = dict(self.caches)
        cache = others.pop(prefix, None)
        if cache is None:
            cache = bare_call(self.model, [prefix], steps=1)[cache_keyword(self.model)]
        self.caches = dict([*others.items(), (prefix, cache)][-PREFIXES_KEPT:])
        return cache

    @functools.cached_property
    def can_copy_cache(self) -> bool:
        return passes("a prefix cache", self.resumes_exactly)

    def resumes_exactly(self) -> bool:
        """Whether going on from the cache is exact. In 16 bits, the logits alone could hide a lost state."""
        model = self.model
        keyword = cache_keyword(model)
        cache = bare_call(model, [TRIAL[:-4]], steps=1)[keyword]
        whole = bare_call(model, [TRIAL] * 2, steps=2)
        bare_call(model, [TRIAL[::-1]] * 3, steps=1)  # another request, which must leave no trace in the model
        resumed = bare_call(model, [TRIAL] * 2, steps=2, **self.resuming(cache, [[1] * len(TRIAL)] * 2))
        found, expected = (tensors_in([output.logits, output[keyword]]) for output in (resumed, whole))
        return all(agree(model, *pair) for pair in zip(found, expected, strict=True))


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
