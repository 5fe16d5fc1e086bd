"""Whether and how a model reasons, as its chat template or its tokenizer's response template shows."""

from collections.abc import Mapping
from typing import Any

from ..profiles.profile import USUAL_THINK_TAGS, Profile

Tags = tuple[str, ...]  # the opening and the closing one, or none

KNOWN_TAGS = {  # by a text that only such a chat template holds
    "<|channel|>analysis": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    "<channel|>": ("<|channel>thought", "<channel|>"),  # Gemma 4
    "[THINK]": ("[THINK]", "[/THINK]"),  # Ministral and Magistral
    "</seed:think>": ("<seed:think>", "</seed:think>"),
    "<|START_THINKING|>": ("<|START_THINKING|>", "<|END_THINKING|>"),
    "<think>": USUAL_THINK_TAGS,
    "</think>": USUAL_THINK_TAGS,
}
LOW_EFFORT = {"reasoning_effort": "low"}
SWITCHES = ({"enable_thinking": False}, {"thinking": False}, LOW_EFFORT)  # chat options


def think_tags_of(tokenizer: Any, profile: Profile) -> Tags:
    template = profile.chat_template or tokenizer.chat_template
    if profile.chat is False or not template:
        return ()
    for sign, tags in KNOWN_TAGS.items():
        if sign in str(template):
            return tags
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    field = fields.get("thinking") or fields.get("reasoning_content") or {}
    pair = (field.get("open"), field.get("close"))
    if all(isinstance(tag, str) and tag.strip() for tag in pair):
        return tuple(str(tag).strip() for tag in pair)
    return ()


def think_tags_in(record: Mapping[str, Any]) -> Tags:
    """The think tags that a server's reply shows. If it splits the reasoning off, the usual ones will do."""
    if record.get("reasoning"):
        return USUAL_THINK_TAGS
    return next((tags for tags in KNOWN_TAGS.values() if record["output"].lstrip().startswith(tags[0])), ())


def is_switched_off(chat_options: Mapping[str, Any]) -> bool:
    return any("think" in name and value is False for name, value in chat_options.items())
