"""Shortening an input whose prompt does not fit. Shots go first, then the oldest turns, and then text."""

import bisect
from collections.abc import Callable
from typing import Any

from ..core import PARTS, EndpointHandler, Job, Prompt, Setting, log, require


class Shortening(EndpointHandler):
    serves = {"shorten"}

    def render(self, input: dict[str, Any], room: int) -> Prompt:
        render = super().render
        if not self.profile.get("shorten"):
            return render(input, room)
        whole = input
        too_many = self.too_many_chars(input, room)
        input = self.trimmed(input, too_many)
        prompt = render(input, room)
        if len(prompt.ids) <= room:
            return prompt

        def fits(input: dict[str, Any]) -> bool:
            return len(render(input, room).ids) <= room

        while input.get("shots") and not fits(input):
            input = input | {"shots": input["shots"][:-1]}
        if not fits(input):
            input = without_old_turns(input, fits)
            longest = max(map(len, texts_in(input)))
            if longest == too_many:
                longest = max(map(len, texts_in(whole)))
            lengths = range(longest + 1)
            chars = bisect.bisect_left(lengths, True, key=lambda chars: not fits(self.trimmed(input, chars))) - 1
            problem = f"the prompt may have {room} tokens, which leaves no room for the input beside the template"
            require(chars > 0, f"{problem}; lower max_new_tokens or shorten the template")
            input = self.trimmed(input, chars)
        return render(input, room)._replace(shortened=True)

    def too_many_chars(self, input: dict[str, Any], room: int) -> int:
        """A length at which any longer text already overflows the room, so that no more of it need be tokenised."""
        chars = 8 * max(room, 1)
        while True:
            long = {str(number): text for number, text in enumerate(texts_in(input)) if len(text) > chars}
            cut = self.trimmed({"fields": long}, chars)["fields"].values()
            if all(len(self.encode(text, add_special_tokens=False).ids) > room for text in cut):
                return chars
            chars *= 4

    def trimmed(self, input: dict[str, Any], chars: int) -> dict[str, Any]:
        """The input with no text longer than `chars`. The template is never touched."""

        def trim(text: str) -> str:
            if len(text) <= chars or self.profile["shorten"] == "end":
                return text[:chars]
            return text[: chars // 2] + text[len(text) - (chars + 1) // 2 :]

        input = input | {"fields": {name: trim(text) for name, text in input["fields"].items()}}
        if "messages" in input:
            input["messages"] = [dict(message) for message in input["messages"]]
            for message in input["messages"]:
                if message.get("content"):
                    message["content"] = trim(message["content"])
        return input

    def answer(self, job: Job, setting: Setting) -> dict[str, Any]:
        if job.prompt.shortened:
            log.warning("The input was shortened to fit a prompt of %d tokens.", len(job.prompt.ids))
        return super().answer(job, setting)


def texts_in(input: dict[str, Any]) -> list[str]:
    return [*input["fields"].values(), *(turn.get("content") or "" for turn in input.get("messages", ()))]


def without_old_turns(input: dict[str, Any], fits: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
    """Keep the system turns, and the rest from the earliest user turn that fits, or else from the last."""
    messages = input.get("messages", [])
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if len(starts) < 2:
        return input
    system = [message for message in messages[: starts[0]] if message["role"] == "system"]

    def from_turn(start: int) -> dict[str, Any]:
        return input | {"messages": system + messages[start:]}

    first_that_fits = bisect.bisect_left(starts, True, key=lambda start: fits(from_turn(start)))
    return from_turn(starts[min(first_that_fits, len(starts) - 1)])


PARTS.append(Shortening)
