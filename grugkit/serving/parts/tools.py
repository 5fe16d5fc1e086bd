"""Tools in a request, and calls of them in a conversation."""

import contextlib
import copy
import json
from typing import Any

from ..core import PARTS, require
from .chat import Chat


class Tools(Chat):
    serves = {"tools in its template"}

    def read_input(self, given: Any) -> dict[str, Any]:
        if not (isinstance(given, dict) and given.get("tools")):
            return super().read_input(given)
        tools = given["tools"]
        are_schemas = isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)
        require(are_schemas, f"tools must be a list of JSON schemas, got {tools!r:.80}")
        is_field = "{tools}" in self.profile.get("template", "")
        input = super().read_input(given if is_field else {**given, "tools": None})
        require(is_field or self.is_chat(input), "tools need a chat template, and this input goes through none")
        return input | {"tools": tools}

    def chat_text(self, turns: list[dict[str, Any]], tools: Any) -> str:
        with contextlib.suppress(TypeError):  # a few templates join the arguments as text
            return super().chat_text(with_arguments_as_objects(turns), tools)
        return super().chat_text(turns, tools)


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


PARTS.append(Tools)
