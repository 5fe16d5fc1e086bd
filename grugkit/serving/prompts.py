"""From an input to the token ids of its prompt."""

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .parameters import check_text
from .profile import FIELD, Profile

Shot = tuple[dict[str, str], list[dict], str]  # a worked example's fields, its messages and its answer


class Prompt(NamedTuple):
    text: str
    ids: tuple[int, ...]
    shortened: bool = False


class Prompter:
    """Turns an input into token ids. An input is text, a list of messages, or a dict of messages or template fields."""

    def __init__(self, tokenizer: Any, profile: Profile) -> None:
        self.tokenizer, self.profile = tokenizer, profile
        self.can_chat = bool(tokenizer is None or profile.chat_template or tokenizer.chat_template)
        self.shots = [(*self._parts(_as_input(shot))[:2], shot["reference"]) for shot in profile.shots]

    def __call__(self, given: Any, budget: float) -> Prompt:
        fields, messages, tools = self._parts(given)
        self.profile.check_limit("input_chars", measure([*fields.values(), *(m.get("content") for m in messages)])[0])
        for kept in range(len(self.shots), -1, -1):  # worked examples are the first to go
            prompt = self._render(fields, messages, tools, self.shots[:kept])._replace(shortened=kept < len(self.shots))
            if len(prompt.ids) <= budget:
                break
        if len(prompt.ids) > budget:
            prompt = self._shorten(fields, messages, tools, budget)._replace(shortened=True)
        if not prompt.ids:
            raise ValueError("the input is empty, and the prompt adds nothing to it")
        return prompt

    def unrendered(self, given: Any) -> tuple[str | list[dict], Any]:
        """The text or the turns, and any tools, for a server that holds the tokenizer."""
        fields, messages, tools = self._parts(given)
        return self._compose(fields, messages, self.shots), tools

    def _parts(self, given: Any) -> tuple[dict[str, str], list[dict], Any]:
        given = str(given) if type(given) in (int, float) else given
        if isinstance(given, str | list):
            given = {"input" if isinstance(given, str) else "messages": given}
        if not isinstance(given, Mapping):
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
        names = [name for name in self.profile.fields if not (messages and name == "input")]
        if missing := [name for name in names if given.get(name) is None]:
            raise ValueError(f"the template needs {', '.join(names)}, and the input has no {', '.join(missing)}")
        fields = {name: str(given[name]).strip() if self.profile.strip_input else str(given[name]) for name in names}
        return fields, [_as_text_message(message) for message in messages or ()], tools

    def _fill(self, fields: Mapping[str, str]) -> str:
        return FIELD.sub(lambda match: fields[match[1]] if match[1] else match[0][0], self.profile.template)

    def _render(self, fields: dict[str, str], messages: list[dict], tools: Any, shots: Sequence[Shot] = ()) -> Prompt:
        prompt = self._compose(fields, messages, shots)
        if isinstance(prompt, str):
            return self._encode(prompt, self.profile.add_special_tokens)
        return self._encode(self._chat(prompt, tools), add_special_tokens=False)

    def _compose(self, fields: dict[str, str], messages: list[dict], shots: Sequence[Shot]) -> str | list[dict]:
        profile = self.profile
        talks = messages or any(turns for _, turns, _ in shots)
        if not talks and not (self.can_chat if profile.chat is None else profile.chat):
            worked = [self._answered(own, answer) for own, _, answer in shots]
            return "\n\n".join(filter(None, (profile.system, *worked, self._fill(fields))))
        turns, worked_turns = self._turns(fields, messages), []
        for own, conversation, answer in shots:
            worked_turns += [turn for turn in self._turns(own, conversation) if turn["role"] != "system"]
            worked_turns.append({"role": "assistant", "content": answer})
        if profile.system is not None and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": profile.system})
        first = next((index for index, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
        turns[first:first] = worked_turns
        return turns

    def _answered(self, fields: dict[str, str], answer: str) -> str:
        """An answer follows a cue such as "Summary:" after a space, and a bare input on a new line."""
        text = self._fill(fields)
        return text + ("" if text[-1:].isspace() else " " if self.profile.template.endswith(":") else "\n") + answer

    def _turns(self, fields: dict[str, str], messages: list[dict]) -> list[dict]:
        turns = [dict(message) for message in messages]
        if last := next((turn for turn in reversed(turns) if turn["role"] == "user"), None):
            last["content"] = self._fill({**fields, "input": last.get("content") or ""})
        return turns or [{"role": "user", "content": self._fill(fields)}]

    def _chat(self, turns: list[dict], tools: Any) -> str:
        options = {"chat_template": self.profile.chat_template, "tools": tools, **self.profile.chat_options}
        try:
            return self.tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False, **options)
        except Exception as error:  # a template is a program, and raises what it likes
            others = [turn for turn in turns if turn["role"] != "system"]
            if not 0 < len(others) < len(turns):
                raise ValueError(f"the chat template cannot render these messages or tools: {error!r:.300}") from None
            self._chat(others, tools)
            raise ValueError(
                f"the chat template refuses this system turn ({error!r:.300}). Put its text into the user's turn, as "
                "with profile.replace(system=None, template='Be brief.\\n\\n{input}'), or set `chat_template`."
            ) from None

    def _encode(self, text: str, add_special_tokens: bool) -> Prompt:
        check_text("the input", text)
        ids = self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        doubled = add_special_tokens and ids[:2] == [self.tokenizer.bos_token_id] * 2
        return Prompt(text, tuple(ids[1:] if doubled and text.startswith(self.tokenizer.bos_token) else ids))

    def _shorten(self, fields: dict[str, str], messages: list[dict], tools: Any, budget: float) -> Prompt:
        """Drop the oldest turns, then trim the longest texts. The template is never touched."""
        starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if len(starts) > 1:
            system = [message for message in messages[: starts[0]] if message["role"] == "system"]

            def fits(start: int) -> bool:
                return len(self._render(fields, system + messages[start:], tools).ids) <= budget

            messages = system + messages[starts[min(bisect.bisect_left(starts, True, key=fits), len(starts) - 1)] :]

        def trimmed(chars: int) -> Prompt:
            turns = [{**m, "content": self._trim(m["content"], chars)} if m.get("content") else m for m in messages]
            return self._render({name: self._trim(text, chars) for name, text in fields.items()}, turns, tools)

        longest = max(len(text or "") for text in (*fields.values(), *(m.get("content") for m in messages)))
        chars = bisect.bisect_left(range(longest + 1), True, key=lambda chars: len(trimmed(chars).ids) > budget) - 1
        if chars < 1:
            raise ValueError(
                f"the prompt may have {budget} tokens, which leaves no room for the input beside the template; "
                "lower max_new_tokens or shorten the template"
            )
        return trimmed(chars)

    def _trim(self, text: str, chars: int) -> str:
        if len(text) <= chars or self.profile.shorten == "end":
            return text[:chars]
        return text[: chars // 2] + text[len(text) - (chars + 1) // 2 :]


def _as_input(shot: Mapping[str, Any]) -> dict[str, Any]:
    return {**shot, "messages": shot["input"] if isinstance(shot.get("input"), list) else None}


def _is_message(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and isinstance(message.get("content"), str | list | None)
        and ("content" in message or bool(message.get("tool_calls")))
    )


def _as_text_message(message: dict) -> dict:
    parts = message.get("content")
    if parts is None and not message.get("tool_calls"):
        parts = []
    if not isinstance(parts, list):
        return message
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise ValueError("a message's content must be text; images and other media are not served")
    return {**message, "content": "".join(part["text"] for part in parts)}


def measure(data: Any, stop_at_depth: float = math.inf) -> tuple[int, int]:
    """The size of JSON data in characters, and how deeply it nests."""
    size, depth, level = 0, 0, [data]
    while level and depth <= stop_at_depth:
        size += sum(len(item) if isinstance(item, str) else 1 for item in level)
        nests = [
            [*item, *item.values()] if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        ]
        depth += bool(nests)
        level = [item for nest in nests for item in nest]
    return size, depth
