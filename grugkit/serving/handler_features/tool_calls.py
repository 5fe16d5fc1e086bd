"""Earlier calls of tools in a conversation."""

import contextlib
import copy
import json
from collections.abc import Callable
from typing import Any


def with_parsed_arguments(render: Callable[[list[dict], Any], str]) -> Callable[[list[dict], Any], str]:
    """As `render`, which takes the messages and the tools."""

    def render_parsed(messages: list[dict], tools: Any) -> str:
        with contextlib.suppress(TypeError):  # a few templates join the arguments as text
            return render(with_arguments_as_objects(messages), tools)
        return render(messages, tools)

    return render_parsed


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
