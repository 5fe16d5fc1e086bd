"""An input as a text or as turns, however a data set spells them, and the columns that add turns before it."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from .cells import as_text, is_blank, literal
from .columns import CHAT_NAMES, ORIGINAL_INPUT
from .files.rows import plain_name

Turn = dict[str, Any]

ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response"), "tool"),
    "system": "system",
}
CALLING_ROLES = ("function_call", "tool_call")
SYSTEM_COLUMNS = ("system_prompt", "system_message", "system")
HISTORY_COLUMN = "history"


def as_input(value: Any, column: str) -> str | list[Turn]:
    """A text, or a list of messages."""
    if is_blank(value):
        raise ValueError(f"{column} is empty; fill it in or drop the row")
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = _written_messages(value, column)
    if isinstance(value, dict):
        paths = ", ".join(f"{column}.{key}" for key in value)
        raise ValueError(f"{column} holds a dict; pass input= with the path of its text or its messages: {paths}")
    if not isinstance(value, list):
        return as_text(value)
    turns = [as_turn(turn) for turn in value]
    if not turns or not all(map(_is_turn, turns)):
        raise ValueError(
            f'{column} must be text, or messages like [{{"role": "user", "content": "Hi"}}], got {value!r:.60}'
        )
    return turns


def _written_messages(text: str, column: str) -> Any:
    """The messages that a text spells out, or else the text."""
    is_chat_column = plain_name(column) in CHAT_NAMES
    if not is_chat_column and "role" not in text:
        return text
    parsed = literal(text)
    if is_chat_column and not isinstance(parsed, list):
        raise ValueError(f"{column} is not a valid JSON list of messages: {text!r:.60}")
    if isinstance(parsed, list) and all(isinstance(turn, dict) for turn in parsed):
        return parsed
    return text


def _is_turn(turn: Any) -> bool:
    return (
        isinstance(turn, dict) and "role" in turn and (turn.get("content") is not None or bool(turn.get("tool_calls")))
    )


def as_turn(turn: Any) -> Any:
    """A turn with the role and the keys that a chat template knows. Anything that is no turn stays as it is."""
    if isinstance(turn, dict) and "from" in turn:  # ShareGPT
        turn = {"role": turn["from"], "content": turn.get("value")}
    if not isinstance(turn, dict) or "role" not in turn:
        return turn
    role = plain_name(turn["role"])
    calls = turn.get("function_call")  # OpenAI's older form
    if role in CALLING_ROLES:
        return {"role": "assistant", "content": "", "tool_calls": _tool_calls(turn.get("content"))}
    if calls:
        return {"role": "assistant", "content": turn.get("content") or "", "tool_calls": _tool_calls(calls)}
    return {**turn, "role": ROLES.get(role, turn["role"])}


def _tool_calls(given: Any) -> list[dict[str, Any]]:
    calls = literal(given) if isinstance(given, str) else given
    if not isinstance(calls, list):
        calls = [calls]
    if not calls or not all(isinstance(call, dict) and "name" in call for call in calls):
        example = json.dumps({"name": "add", "arguments": {"n": 1}})
        raise ValueError(f"a function call must be JSON such as {example}, got {given!r:.60}")
    return [
        {"type": "function", "function": {"name": call["name"], "arguments": call.get("arguments", {})}}
        for call in calls
    ]


def added_turns(row: Mapping[str, Any], own: str | list[Turn]) -> dict[str, list[Turn]]:
    """The turns that go before the row's `own` input, by the column that holds them.

    A column called just `system` counts only in ShareGPT's and Alpaca's rows. Elsewhere it can mean other things.
    """
    names = {plain_name(name): name for name, value in row.items() if not is_blank(value)}
    is_chat = isinstance(own, list)
    added = {}
    system = next((names[name] for name in SYSTEM_COLUMNS if name in names), None)
    if system and isinstance(row[system], str):
        is_a_prompt = plain_name(system) != "system" or is_chat or "instruction" in names
        has_its_own = isinstance(own, list) and own[0]["role"] == "system"
        if is_a_prompt and not has_its_own:
            added[system] = [{"role": "system", "content": row[system]}]
    if HISTORY_COLUMN in names and not is_chat:
        history = _history(row[names[HISTORY_COLUMN]])
        if history:
            added[names[HISTORY_COLUMN]] = history
    return added


def _history(value: Any) -> list[Turn]:
    """The turns in a history column, which holds turns or Alpaca's pairs. Empty for anything else."""
    entries = literal(value) if isinstance(value, str) else value
    if not isinstance(entries, list):
        return []
    turns = []
    for entry in map(as_turn, entries):
        if isinstance(entry, dict) and "role" in entry:
            turns.append(entry)
        elif isinstance(entry, list | tuple) and [type(text) for text in entry] == [str, str]:
            turns += [{"role": "user", "content": entry[0]}, {"role": "assistant", "content": entry[1]}]
        else:
            return []
    return turns


def with_added_turns(row: Mapping[str, Any], own: str | list[Turn]) -> str | list[Turn]:
    return _after([turn for column in added_turns(row, own).values() for turn in column], own)


def _after(turns: list[Turn], own: str | list[Turn]) -> str | list[Turn]:
    if not turns:
        return own
    if isinstance(own, str):
        return [*turns, {"role": "user", "content": own}]
    return turns + own


def taken_apart(example: Mapping[str, Any]) -> tuple[dict[str, list[Turn]], Any]:
    """The reverse of `with_added_turns`: the turns that each column added, and the example's own input."""
    given = example.get("input")
    if isinstance(given, list) and given:
        for own in (given[-1].get("content"), given[1:]):
            if own and with_added_turns(example, own) == given:
                return added_turns(example, own), own
    return {}, given


def for_template(example: Mapping[str, Any], names: Collection[str], takes_turns: bool = True) -> Mapping[str, Any]:
    """The example, with an `input` that leaves out whatever a template with these `names` places itself.

    For a model that takes no turns, the added ones go before the input as text.
    """
    added, own = taken_apart(example)
    if ORIGINAL_INPUT in example and any(plain_name(name) == "instruction" for name in names):
        own = example[ORIGINAL_INPUT] or ""
    elif not added:
        return example
    kept = {name: turns for name, turns in added.items() if name not in names}
    turns = [turn for column in kept.values() for turn in column]
    if turns and not takes_turns and isinstance(own, str):
        return {**example, "input": "\n\n".join([*(turn["content"] for turn in turns), own])}
    return {**example, "input": _after(turns, own)}
