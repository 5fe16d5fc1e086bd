"""A prompt and a setting as a server's request, and its reply as a generation."""

import json
from typing import Any, NamedTuple

from ...serving.parameters import Setting
from ...serving.profile import Profile
from ...serving.prompts import Prompter
from .. import forms
from .servers import SERVERS, translated

Record = dict[str, Any]  # "output", "finish_reason" and "new_tokens", and "reasoning" if the server split that off


class Unusable(Exception):
    """A reply that holds no generation."""


class Post(NamedTuple):
    path: str
    body: dict[str, Any]


def for_server(kind: str, model: str, profile: Profile, given: Any, setting: Setting, seed: int | None) -> Post:
    server, (prompt, tools) = SERVERS[kind], Prompter(None, profile).unrendered(given)
    values = {server.names[name].field: value for name, value in translated(kind, setting, profile.stop).items()}
    values |= {**server.fixed, **({} if seed is None else {"seed": seed})}
    chats = isinstance(prompt, list)
    body: dict[str, Any] = {"model": model, "messages" if chats else "prompt": prompt}
    body |= {"tools": tools} if tools else {}
    body |= {str(server.chat_options): dict(profile.chat_options)} if chats and profile.chat_options else {}
    if kind == "ollama":  # its /v1 routes drop most options
        body |= {"options": values, "stream": False, **({} if chats else {"raw": True})}
        return Post("/api/chat" if chats else "/api/generate", body)
    return Post("/v1/chat/completions" if chats else "/v1/completions", body | values)


def from_server(reply: Any) -> Record:
    try:
        choice = reply["choices"][0]
        message, reason = choice.get("message") or {"content": choice["text"]}, choice.get("finish_reason")
        calls = [json.dumps(_call(call["function"]), ensure_ascii=False) for call in message.get("tool_calls") or ()]
        reasoning, text = (
            str(message.get("reasoning_content") or message.get("reasoning") or ""),
            message.get("content"),
        )
        text = "\n".join(filter(None, [text, *calls])) if calls or reasoning else text
        count = (reply.get("usage") or {}).get("completion_tokens")
    except (LookupError, TypeError, AttributeError):
        raise Unusable from None
    if not isinstance(text, str) or reply.get("error") or reason in ("error", "abort"):
        raise Unusable
    reason = {"length": "length", "stop": "eos", "eos": "eos", "tool_calls": "eos"}.get(reason, "unknown")
    reason = "stop" if isinstance(choice.get("stop_reason"), str) else reason
    count = count if isinstance(count, int) else len(text.split())
    return {"output": text, "finish_reason": reason, "new_tokens": count, "reasoning": reasoning}


def _call(function: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"name": function["name"], "arguments": json.loads(function["arguments"])}
    except (ValueError, TypeError):
        return function


def from_handler(reply: Any, profile: Profile, field: str | None) -> Record:
    """The text is in `field`, or where the profile says, or under a usual name."""
    texts, fields = dict(forms.leaves(reply)), {value: key for key, value in profile.reply.items()}
    item = reply[0] if isinstance(reply, list) and reply else reply
    if isinstance(item, dict) and item.get("error"):
        raise Unusable
    names = [field] if field else [fields.get("answer"), fields.get("text"), *forms.USUAL_FIELDS]
    routes = [route for name in names for route in forms.routes_called(reply, name)]
    routes += [route for route in [(), (0,)] if route in texts and not field]
    if not routes:
        raise Unusable
    count = item.get(fields.get("new_tokens")) if isinstance(item, dict) else None
    count = count if isinstance(count, int) else len(texts[routes[0]].split())
    return {"output": texts[routes[0]], "finish_reason": "unknown", "new_tokens": count}


def answer_in(record: Record, profile: Profile) -> tuple[str, bool | None]:
    """What is scored, and whether reasoning was cut off."""
    text = record["output"].strip() if profile.strip_output else record["output"]
    if not profile.think_tags:
        return text, None
    opening, closing = profile.think_tags
    _, closed, answer = text.partition(closing)
    if not closed and (opening in text or (record.get("reasoning") and not text)):
        return "", True
    return (answer if closed else text).strip(), False
