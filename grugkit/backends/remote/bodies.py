"""A prompt and a setting as a server's request, and its reply as a generation."""

import json
from typing import Any, NamedTuple

from ...serving.parameters import Setting
from ...serving.profile import Profile
from ...serving.prompts import Prompter
from .. import forms
from .servers import SERVERS, translated

Record = dict[str, Any]  # "output", "finish_reason" and "new_tokens", and "reasoning" if the server split that off

FINISH_REASONS = {"length": "length", "stop": "eos", "eos": "eos", "tool_calls": "eos"}  # theirs, and ours


class Unusable(Exception):
    """A reply that holds no generation."""


class Post(NamedTuple):
    path: str
    body: dict[str, Any]


def for_server(kind: str, model: str, profile: Profile, given: Any, setting: Setting, seed: int | None) -> Post:
    server = SERVERS[kind]
    values = {server.names[name].field: value for name, value in translated(kind, setting, profile.stop).items()}
    values |= server.fixed
    if seed is not None:
        values["seed"] = seed

    prompt, tools = Prompter(None, profile).unrendered(given)
    is_chat = isinstance(prompt, list)
    body: dict[str, Any] = {"model": model, "messages" if is_chat else "prompt": prompt}
    if tools:
        body["tools"] = tools
    if is_chat and profile.chat_options:
        body[str(server.chat_options)] = dict(profile.chat_options)

    if kind == "ollama":  # its /v1 routes drop most options
        body |= {"options": values, "stream": False}
        if is_chat:
            return Post("/api/chat", body)
        return Post("/api/generate", body | {"raw": True})
    return Post("/v1/chat/completions" if is_chat else "/v1/completions", body | values)


def from_server(reply: Any) -> Record:
    try:
        choice = reply["choices"][0]
        message = choice.get("message") or {"content": choice["text"]}
        text = message.get("content")
        reasoning = str(message.get("reasoning_content") or message.get("reasoning") or "")
        calls = [json.dumps(_call(call["function"]), ensure_ascii=False) for call in message.get("tool_calls") or ()]
        if calls or reasoning:
            text = "\n".join(part for part in [text, *calls] if part)
        new_tokens = (reply.get("usage") or {}).get("completion_tokens")
    except (LookupError, TypeError, AttributeError):
        raise Unusable from None
    if not isinstance(text, str) or reply.get("error") or choice.get("finish_reason") in ("error", "abort"):
        raise Unusable
    reason = FINISH_REASONS.get(choice.get("finish_reason"), "unknown")
    if isinstance(choice.get("stop_reason"), str):  # vLLM names the stop string
        reason = "stop"
    return _record(text, reason, new_tokens) | {"reasoning": reasoning}


def _record(text: str, finish_reason: str, new_tokens: Any) -> Record:
    """Where the server gives no count of tokens, the words are counted."""
    if not isinstance(new_tokens, int):
        new_tokens = len(text.split())
    return {"output": text, "finish_reason": finish_reason, "new_tokens": new_tokens}


def _call(function: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"name": function["name"], "arguments": json.loads(function["arguments"])}
    except (ValueError, TypeError):
        return function


def from_handler(reply: Any, profile: Profile, field: str | None) -> Record:
    """The text is in `field`, or where the profile says, or under a usual name, or it is the whole reply."""
    item = reply[0] if isinstance(reply, list) and reply else reply
    if not isinstance(item, dict):
        item = {}
    if item.get("error"):
        raise Unusable
    keys = {value: key for key, value in profile.reply.items()}
    if field:
        routes = forms.routes_called(reply, field)
    else:
        names = [keys.get("answer"), keys.get("text"), *forms.USUAL_FIELDS]
        routes = [route for name in names for route in forms.routes_called(reply, name)] + [(), (0,)]
    text = forms.text_at(reply, routes)
    if text is None:
        raise Unusable
    return _record(text, "unknown", item.get(keys.get("new_tokens")))


def answer_in(record: Record, profile: Profile) -> tuple[str, bool | None]:
    """What is scored, and whether reasoning was cut off."""
    text = record["output"]
    if profile.strip_output:
        text = text.strip()
    if not profile.think_tags:
        return text, None
    opening, closing = profile.think_tags
    _, closed, answer = text.partition(closing)
    if closed:
        return answer.strip(), False
    if opening in text or (record.get("reasoning") and not text):
        return "", True
    return text.strip(), False
