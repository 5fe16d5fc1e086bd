"""The templates in which `tune` tells the model what the task is."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..profiles.profile import Profile
from ..serving.handler import FIELD

ANSWER_PREFIX = "\nAnswer:"
MOST_LAYOUT_WORDS = 4  # beside its fields. A template with more has an instruction of its own.


def checked_instructions(given: Any) -> list[str]:
    texts = [] if given is None else [given] if isinstance(given, str) else given
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) and text.strip() for text in texts):
        raise ValueError(f"instruction must be a sentence, or a list of sentences, got {given!r:.80}")
    for text in texts:
        if "{input}" in text:
            raise ValueError(
                f"an instruction goes before or after the input, and {text!r:.60} names {{input}} itself; leave that "
                "out, or give the whole prompt as the profile's template"
            )
    return [text.strip() for text in texts]


class Layout(NamedTuple):
    """How an instruction and the input make a template."""

    body: str  # the input's fields, without any instruction
    answer_prefix: str  # shows a base model that the input has ended

    @classmethod
    def of(cls, profile: Profile, is_base_model: bool) -> "Layout":
        body = profile.template
        if len(FIELD.sub("", body).split()) > MOST_LAYOUT_WORDS or not body.endswith("}"):
            body = "\n".join("{input}" if name == "input" else f"{name}: {{{name}}}" for name in profile.fields)
        return cls(body, ANSWER_PREFIX if is_base_model else "")

    def templates(self, name: str, instruction: str) -> dict[str, str]:
        """Two templates by name, with the instruction before the input and after it."""
        text = instruction.replace("{", "{{").replace("}", "}}")
        return {
            f"{name} before the input": f"{text}\n\n{self.body}{self.answer_prefix}",
            f"{name} after the input": f"{self.body}\n\n{text}{self.answer_prefix}",
        }


def instruction_templates(layout: Layout, own: Sequence[str], written: Sequence[str], ending: str) -> dict[str, str]:
    """All templates by name. The user's `own` instructions also get the task's `ending`, which says the format."""
    templates: dict[str, str] = {}
    for number, text in enumerate(own, 1):
        name = "your instruction" if len(own) == 1 else f"your instruction {number}"
        templates |= layout.templates(name, text)
        if ending:
            templates |= layout.templates(f"{name} and the format", f"{text} {ending}")
    for number, text in enumerate(written, 1):
        templates |= layout.templates(f"instruction {number}", text)
    return templates
