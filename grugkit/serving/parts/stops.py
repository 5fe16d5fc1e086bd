"""The profile's stop strings, which are cut from the reply, and the parameter `stop_strings`, which are not."""

import functools
from typing import Any

import transformers

from ..core import PARTS, EndpointHandler, Job, Prompt, Setting, log
from ..texts import before_stop, special_tokens_for, without


class Stops(EndpointHandler):
    serves = {"stop", "stop_strings"}

    def own_stops(self) -> list[str]:
        """A reply that reasons stops only in its answer, which the part for reasoning sees to."""
        if self.profile.get("think_tags"):
            return []
        return self.profile.get("stop", [])

    def job(self, prompt: Prompt, setting: Setting, seed: int | None = None) -> Job:
        if self.own_stops():
            setting = setting | {"stop_strings": [*self.own_stops(), *(setting.get("stop_strings") or ())]}
        return super().job(prompt, setting, seed)

    def arguments(self, job: Job) -> Setting:
        arguments = super().arguments(job)
        arguments["stop_strings"] = None
        criteria = stop_criteria(job, self.tokenizer)
        if criteria:
            arguments["stopping_criteria"].append(criteria)
        return arguments

    @functools.cached_property
    def special_tokens_in_stops(self) -> list[str]:
        return special_tokens_for(self.own_stops(), self.tokenizer)

    def decode(self, job: Job, tokens: Any, skip_special_tokens: bool = True) -> str:
        text = before_stop(super().decode(job, tokens, skip_special_tokens), self.own_stops())
        if not (skip_special_tokens and self.special_tokens_in_stops):
            return text
        with_special_tokens = before_stop(super().decode(job, tokens, False), self.own_stops())
        return min(text, without(self.special_tokens_in_stops, with_special_tokens), key=len)


def stop_criteria(job: Job, tokenizer: Any) -> Any:
    return stop_criteria_for(tokenizer, tuple(job.keywords.get("stop_strings") or ()))


@functools.lru_cache(maxsize=8)
def stop_criteria_for(tokenizer: Any, strings: tuple[str, ...]) -> Any:
    """None if the tokenizer cannot write any of them. Cached, because building it reads the whole vocabulary."""
    if not strings:
        return None
    try:
        return transformers.StopStringCriteria(tokenizer, list(strings))
    except ValueError:
        log.warning("This tokenizer cannot write the stop strings %s, so they never stop it.", list(strings))
        return None


PARTS.append(Stops)
