"""Truncating an input whose prompt does not fit. Few-shot examples go first, then the oldest turns, and then text."""

import bisect
from collections.abc import Callable
from typing import Any

from ..handler import Config, Input, Prompt, encode, require

Render = Callable[[Input], Prompt]


def truncating(render: Render, tokenizer: Any, config: Config, most: int) -> Render:
    """As `render`, in at most so many tokens."""
    where = config.profile["shorten"]

    def fits(input: Input) -> bool:
        return len(render(input).ids) <= most

    def render_truncated(whole: Input) -> Prompt:
        too_many = too_many_chars(tokenizer, whole, most, where)
        input = trimmed(whole, too_many, where)
        prompt = render(input)
        if len(prompt.ids) <= most:
            return prompt
        while input.shots and not fits(input):
            input = input._replace(shots=input.shots[:-1])
        if not fits(input):
            input = without_old_turns(input, fits)
            longest = max(map(len, texts_in(input)))
            if longest == too_many:
                longest = max(map(len, texts_in(whole)))
            chars = bisect.bisect_left(range(longest + 1), True, key=lambda n: not fits(trimmed(input, n, where))) - 1
            problem = f"the prompt may have {most} tokens, which leaves no room for the input beside the template"
            require(chars > 0, f"{problem}; lower max_new_tokens")
            input = trimmed(input, chars, where)
        return render(input)._replace(shortened=True)

    return render_truncated


def too_many_chars(tokenizer: Any, input: Input, most: int, where: str) -> int:
    """A length at which any longer text already has too many tokens, so that no more of it need be tokenised."""
    chars = 8 * max(most, 1)
    while True:
        long = [trim(text, chars, where) for text in texts_in(input) if len(text) > chars]
        if all(len(encode(tokenizer, text, add_special_tokens=False).ids) > most for text in long):
            return chars
        chars *= 4


def trim(text: str, chars: int, where: str) -> str:
    if len(text) <= chars or where == "end":
        return text[:chars]
    return text[: chars // 2] + text[len(text) - (chars + 1) // 2 :]


def trimmed(input: Input, chars: int, where: str) -> Input:
    """The input with no text longer than `chars`. The template is never touched."""
    fields = {name: trim(text, chars, where) for name, text in input.fields.items()}
    messages = [dict(message) for message in input.messages or ()]
    for message in messages:
        if message.get("content"):
            message["content"] = trim(message["content"], chars, where)
    return input._replace(fields=fields, messages=messages or None)


def texts_in(input: Input) -> list[str]:
    return [*input.fields.values(), *(turn.get("content") or "" for turn in input.messages or ())]


def without_old_turns(input: Input, fits: Callable[[Input], bool]) -> Input:
    """Keep the system turns, and the rest from the earliest user turn that fits, or else from the last."""
    messages = input.messages or []
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if len(starts) < 2:
        return input
    system = [message for message in messages[: starts[0]] if message["role"] == "system"]

    def from_turn(start: int) -> Input:
        return input._replace(messages=system + messages[start:])

    first_that_fits = bisect.bisect_left(starts, True, key=lambda start: fits(from_turn(start)))
    return from_turn(starts[min(first_that_fits, len(starts) - 1)])
