"""`max_length` and `min_length`, which count the prompt too."""

from collections.abc import Mapping
from typing import Any

from ..core import PARTS, EndpointHandler, Job, Prompt, Setting, require

SAME_LENGTH = {"max_new_tokens": "max_length", "min_new_tokens": "min_length"}  # in new tokens, and with the prompt


class Lengths(EndpointHandler):
    serves = {"max_length", "min_length"}

    def setting(self, changes: Setting) -> Setting:
        kept = overlay(overlay(self.profile["defaults"], changes), self.profile.get("locked", {}))
        setting = super().setting(changes)
        for name in {*SAME_LENGTH, *SAME_LENGTH.values()} - kept.keys():
            setting.pop(name, None)
        if changes.keys() & {"max_new_tokens", "max_length"}:  # a clamp on either holds for both
            setting["clamps"] = self.profile.get("clamps", {})
        return setting

    def job(self, prompt: Prompt, setting: Setting, seed: int | None = None) -> Job:
        setting = dict(setting)
        clamps = setting.pop("clamps", {})
        start = self.start(prompt)
        for new, total in SAME_LENGTH.items():
            if total in setting:
                setting[new] = max(setting[total] - start, 0)
                setting[total] = None
        require(setting["max_new_tokens"], f"the prompt's {start} tokens fill max_length; set max_new_tokens")
        for name, offset in (("max_new_tokens", 0), ("max_length", start)):
            _, high = clamps.get(name, (None, None))
            if high is not None:
                setting["max_new_tokens"] = min(setting["max_new_tokens"], max(int(high) - offset, 1))
        return super().job(prompt, setting, seed)


def overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Setting:
    """`changes` over `base`. A length in new tokens and a total length replace each other."""
    merged = {**base, **changes}
    for new, total in SAME_LENGTH.items():
        if new in changes:
            merged.pop(total, None)
        elif total in changes:
            merged.pop(new, None)
    return merged


PARTS.append(Lengths)
