"""From an input to the token ids of its prompt."""

import bisect
import contextlib
import copy
import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .parameters import check_text
from .profile import FIELD, Profile


class Prompt(NamedTuple):
    text: str
    ids: tuple[int, ...]
    shortened: bool = False


class Input(NamedTuple):
    """An input of any form, checked and taken apart."""

    fields: dict[str, str]  # for the template
    messages: list[dict]  # empty unless it is a conversation
    tools: list[dict] | None

    def texts(self) -> list[str | None]:
        return [*self.fields.values(), *(message.get("content") for message in self.messages)]


class Shot(NamedTuple):
    """A few-shot example."""

    input: Input
    answer: str


class Prompter:
    """Turns an input into token ids. An input is text, a list of messages, or a dict of messages or template fields."""

    def __init__(self, tokenizer: Any, profile: Profile) -> None:
        self.tokenizer = tokenizer
        self.profile = profile
        self.can_chat = bool(tokenizer is None or profile.chat_template or tokenizer.chat_template)
        self.shots = []
        for shot in profile.shots:
            messages = None
            if isinstance(shot.get("input"), list):
                messages = shot["input"]
            self.shots.append(Shot(self._parse({**shot, "messages": messages}), shot["reference"]))

    def __call__(self, given: Any, budget: float) -> Prompt:
        """The prompt, in at most `budget` tokens. To fit, it drops shots first, and then shortens the input."""
        input = self._parse(given)
        characters, _ = measure(input.texts())
        self.profile.check_limit("input_chars", characters)
        shots = self.shots
        prompt = self._render(input, shots)
        while len(prompt.ids) > budget and shots:
            shots = shots[:-1]
            prompt = self._render(input, shots)._replace(shortened=True)
        if len(prompt.ids) > budget:
            prompt = self._shorten(input, budget)._replace(shortened=True)
        if not prompt.ids:
            raise ValueError("the input is empty, and the prompt adds nothing to it")
        return prompt

    def unrendered(self, given: Any) -> tuple[str | list[dict], Any]:
        """The text or the turns, and any tools, for a server that holds the tokenizer."""
        input = self._parse(given)
        return self._compose(input, self.shots), input.tools

    def _parse(self, given: Any) -> Input:
        if isinstance(given, str) or type(given) in (int, float):
            given = {"input": str(given)}
        elif isinstance(given, list):
            given = {"messages": given}
        elif not isinstance(given, Mapping):
            raise ValueError(f"an input must be text, a list of messages or a dict, got {given!r:.80}")
        messages = given.get("messages")
        if messages not in (None, []):
            if not (isinstance(messages, list) and all(map(_is_message, messages))):
                raise ValueError(f'messages must look like [{{"role": "user", "content": "Hi"}}], got {messages!r:.80}')
            if not self.can_chat:
                raise ValueError("messages need a chat template, and the tokenizer has none; set `chat_template`")
        tools = given.get("tools") or None
        if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise ValueError(f"tools must be a list of JSON schemas, got {tools!r:.80}")
        given = {"input": given.get("text"), **given}
        names = self.profile.fields
        if messages and "input" in names:  # the last user turn is the input
            names.remove("input")
        missing = [name for name in names if given.get(name) is None]
        if missing:
            raise ValueError(f"the template needs {', '.join(names)}, and the input has no {', '.join(missing)}")
        fields = {name: str(given[name]) for name in names}
        if self.profile.strip_input:
            fields = {name: text.strip() for name, text in fields.items()}
        return Input(fields, [_as_text_message(message) for message in messages or ()], tools)

    def _fill(self, fields: Mapping[str, str]) -> str:
        values = {"{{": "{", "}}": "}"}
        values |= {"{" + name + "}": text for name, text in fields.items()}
        return FIELD.sub(lambda match: values[match[0]], self.profile.template)

    def _render(self, input: Input, shots: Sequence[Shot] = ()) -> Prompt:
        prompt = self._compose(input, shots)
        if isinstance(prompt, str):
            return self._encode(prompt, self.profile.add_special_tokens)
        return self._encode(self._apply_chat_template(prompt, input.tools), add_special_tokens=False)

    def _compose(self, input: Input, shots: Sequence[Shot]) -> str | list[dict]:
        """The system prompt, the shots and the input, as one text or as a list of turns."""
        chat = self.profile.chat
        if chat is None:
            chat = self.can_chat
        if chat or input.messages or any(shot.input.messages for shot in shots):
            return self._conversation(input, shots)
        parts = [self.profile.system, *map(self._shot_as_text, shots), self._fill(input.fields)]
        return "\n\n".join(part for part in parts if part)

    def _shot_as_text(self, shot: Shot) -> str:
        """An answer follows a cue such as "Summary:" after a space, and a bare input on a new line."""
        text = self._fill(shot.input.fields)
        if text[-1:].isspace():
            return text + shot.answer
        if self.profile.template.endswith(":"):
            return f"{text} {shot.answer}"
        return f"{text}\n{shot.answer}"

    def _conversation(self, input: Input, shots: Sequence[Shot]) -> list[dict]:
        turns = self._turns(input)
        opening = []
        while turns and turns[0]["role"] == "system":
            opening.append(turns.pop(0))
        if not opening and self.profile.system is not None:
            opening.append({"role": "system", "content": self.profile.system})
        for shot in shots:
            opening += [turn for turn in self._turns(shot.input) if turn["role"] != "system"]
            opening.append({"role": "assistant", "content": shot.answer})
        return opening + turns

    def _turns(self, input: Input) -> list[dict]:
        """The input as turns. In a conversation, the template applies to the last turn of the user."""
        if not input.messages:
            return [{"role": "user", "content": self._fill(input.fields)}]
        turns = [dict(message) for message in input.messages]
        for turn in reversed(turns):
            if turn["role"] == "user":
                turn["content"] = self._fill({**input.fields, "input": turn.get("content") or ""})
                break
        return turns

    def _apply_chat_template(self, turns: list[dict], tools: Any) -> str:
        options = {"chat_template": self.profile.chat_template, "tools": tools, **self.profile.chat_options}
        render = functools.partial(self.tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False)
        try:
            with contextlib.suppress(TypeError):  # a few templates join the arguments as text
                return render(with_arguments_as_objects(turns), **options)
            return render(turns, **options)
        except Exception as error:  # a template can raise any kind
            without_system = [turn for turn in turns if turn["role"] != "system"]
            if len(without_system) in (0, len(turns)):
                raise ValueError(f"the chat template cannot render these messages or tools: {error!r:.300}") from None
            self._apply_chat_template(without_system, tools)  # raises if the system turn is not the cause
            raise ValueError(
                f"the chat template refuses this system turn ({error!r:.300}). Put its text into the user's turn, as "
                "with profile.replace(system=None, template='Be brief.\\n\\n{input}'), or set `chat_template`."
            ) from None

    def _encode(self, text: str, add_special_tokens: bool) -> Prompt:
        check_text("the input", text)
        ids = self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        bos = self.tokenizer.bos_token_id
        if add_special_tokens and ids[:2] == [bos, bos] and text.startswith(self.tokenizer.bos_token):
            ids = ids[1:]
        return Prompt(text, tuple(ids))

    def _shorten(self, input: Input, budget: float) -> Prompt:
        """Drop the oldest turns, then trim the longest texts. The template is never touched."""
        input = self._drop_old_turns(input, budget)

        def is_too_long(chars: int) -> bool:
            return len(self._render(self._trimmed(input, chars)).ids) > budget

        longest = max(len(text or "") for text in input.texts())
        chars = bisect.bisect_left(range(longest + 1), True, key=is_too_long) - 1
        if chars < 1:
            raise ValueError(
                f"the prompt may have {budget} tokens, which leaves no room for the input beside the template; "
                "lower max_new_tokens or shorten the template"
            )
        return self._render(self._trimmed(input, chars))

    def _drop_old_turns(self, input: Input, budget: float) -> Input:
        """Keep the system turns, and the rest from the earliest user turn that fits, or else from the last."""
        starts = [index for index, message in enumerate(input.messages) if message["role"] == "user"]
        if len(starts) < 2:
            return input
        system = [message for message in input.messages[: starts[0]] if message["role"] == "system"]

        def from_turn(start: int) -> Input:
            return input._replace(messages=system + input.messages[start:])

        def fits(start: int) -> bool:
            return len(self._render(from_turn(start)).ids) <= budget

        first_that_fits = bisect.bisect_left(starts, True, key=fits)
        return from_turn(starts[min(first_that_fits, len(starts) - 1)])

    def _trimmed(self, input: Input, chars: int) -> Input:
        """The input with no text longer than `chars`."""

        def trim(text: str) -> str:
            if len(text) <= chars or self.profile.shorten == "end":
                return text[:chars]
            return text[: chars // 2] + text[len(text) - (chars + 1) // 2 :]

        messages = [dict(message) for message in input.messages]
        for message in messages:
            if message.get("content"):
                message["content"] = trim(message["content"])
        return Input({name: trim(text) for name, text in input.fields.items()}, messages, input.tools)


def with_arguments_as_objects(turns: list[dict]) -> list[dict]:
    """OpenAI's clients write a tool call's arguments as JSON text, and chat templates expect an object."""
    turns = copy.deepcopy(turns)
    for turn in turns:
        for call in turn.get("tool_calls") or ():
            function = call.get("function", call)
            if isinstance(function.get("arguments"), str):
                with contextlib.suppress(ValueError):
                    function["arguments"] = json.loads(function["arguments"] or "{}")
    return turns


def _is_message(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and isinstance(message.get("content"), str | list | None)
        and ("content" in message or bool(message.get("tool_calls")))
    )


def _as_text_message(message: dict) -> dict:
    """OpenAI's clients may send a message's content as a list of parts."""
    parts = message.get("content")
    if parts is None and not message.get("tool_calls"):
        parts = []
    if not isinstance(parts, list):
        return message
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise ValueError("a message's content must be text; images and other media are not served")
    return {**message, "content": "".join(part["text"] for part in parts)}


def measure(data: Any, stop_at_depth: float = math.inf) -> tuple[int, int]:
    """The size of JSON data in characters, and how deeply it nests. Anything but a text counts as one character."""
    size = 0
    depth = 0
    level = [data]
    while level and depth <= stop_at_depth:
        if any(isinstance(item, dict | list) for item in level):
            depth += 1
        below: list[Any] = []
        for item in level:
            size += len(item) if isinstance(item, str) else 1
            if isinstance(item, dict):
                below += [*item, *item.values()]
            elif isinstance(item, list):
                below += item
        level = below
    return size, depth
