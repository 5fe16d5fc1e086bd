"""`max_length` and `min_length`, which count the prompt too."""

from collections.abc import Mapping
from typing import Any

from ..handler import Config, Setting, require

SAME_LENGTH = {"max_new_tokens": "max_length", "min_new_tokens": "min_length"}  # in new tokens, and with the prompt


def overlay(base: Mapping[str, Any], *layers: Mapping[str, Any]) -> Setting:
    """Each layer over those before it. A length in new tokens and a total length replace each other."""
    merged = dict(base)
    for layer in layers:
        merged |= layer
        for new, total in SAME_LENGTH.items():
            if new in layer:
                merged.pop(total, None)
            elif total in layer:
                merged.pop(new, None)
    return merged


def in_new_tokens(config: Config, setting: Setting, start: int) -> Setting:
    """The setting for new tokens that begin at `start`. A clamp on either name of the length holds for both."""
    setting = dict(setting)
    clamps = config.profile.get("clamps", {})
    caps = []
    if setting.get("max_length") is not None and clamps.get("max_new_tokens", (None, None))[1] is not None:
        caps.append(int(clamps["max_new_tokens"][1]))
    if clamps.get("max_length", (None, None))[1] is not None:
        caps.append(max(int(clamps["max_length"][1]) - start, 1))
    for new, total in SAME_LENGTH.items():
        if setting.get(total) is not None:
            setting[new] = max(setting[total] - start, 0)
            setting[total] = None
    require(setting["max_new_tokens"], f"the prompt's {start} tokens fill max_length; set max_new_tokens")
    return setting | {"max_new_tokens": min([setting["max_new_tokens"], *caps])}
