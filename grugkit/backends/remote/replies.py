"""A server's reply as a record for the store, and a record as a generation."""

import json
from typing import Any

from ...profiles.profile import PLAIN_REPLY, Profile
from ...serving.handler_features.reasoning import around_closing_tag
from .. import request_formats
from ..backend import Generation

Record = dict[str, Any]  # "output", "finish_reason" and "new_tokens", and any "reasoning" and "prompt_tokens"

FINISH_REASONS = {"length": "length", "stop": "eos", "eos": "eos", "tool_calls": "eos"}  # theirs, and ours
FINISH_REASONS |= {"model_length": "length", "content_filter": "content_filter"}


class Unusable(Exception):
    """A reply that holds no generation."""


def from_server(reply: Any, asked_how_it_ended: bool = False) -> Record:
    """Read a reply of OpenAI's format. One without content is an empty answer: a refusal, or all reasoning."""
    try:
        choice = reply["choices"][0]
        message = choice.get("message") or {"content": choice["text"]}
        text, reasoning = _content(message)
        calls = [json.dumps(_call(call["function"]), ensure_ascii=False) for call in message.get("tool_calls") or ()]
        if calls or reasoning or choice.get("finish_reason"):
            text = "\n".join(part for part in [text, *calls] if part)
        usage = reply.get("usage") or {}
        new_tokens = usage.get("completion_tokens")
    except (LookupError, TypeError, AttributeError):
        raise Unusable from None
    if not isinstance(text, str) or reply.get("error") or choice.get("finish_reason") in ("error", "abort"):
        raise Unusable
    reason = FINISH_REASONS.get(choice.get("finish_reason"), "unknown")
    if isinstance(choice.get("stop_reason"), str):  # vLLM names the stop string
        reason = "stop"
    if asked_how_it_ended and choice.get("finish_reason") == "stop" and not _wrote_end_token(reply, text, new_tokens):
        reason = "stop"
    record = _record(text, reason, new_tokens) | {"reasoning": reasoning}
    if isinstance(usage.get("prompt_tokens"), int):
        record["prompt_tokens"] = usage["prompt_tokens"]
    return record


def _content(message: dict[str, Any]) -> tuple[Any, str]:
    """A message's text and its reasoning. Mistral sends both as a list of parts."""
    text = message.get("content")
    reasoning = str(message.get("reasoning_content") or message.get("reasoning") or "")
    if isinstance(text, list):
        for part in text:
            if part.get("type") == "thinking":
                reasoning += _content({"content": part["thinking"]})[0]
        text = "".join(part["text"] for part in text if part.get("type", "text") == "text")
    return text, reasoning


def _wrote_end_token(reply: Any, text: str, new_tokens: Any) -> bool:
    """Whether llama.cpp ended on the end token. Newer builds say so, and all list that token as ""."""
    if "__verbose" in reply:
        return reply["__verbose"].get("stop_type") == "eos"
    tokens = [entry["token"] for entry in (reply["choices"][0].get("logprobs") or {}).get("content") or ()]
    return tokens[-1:] == [""] and (len(tokens) == new_tokens or "".join(tokens) == text)


def _record(text: str, finish_reason: str, new_tokens: Any) -> Record:
    """A record of a generation. Where the server gives no count of tokens, the words are counted."""
    if not isinstance(new_tokens, int):
        new_tokens = len(text.split())
    return {"output": text, "finish_reason": finish_reason, "new_tokens": new_tokens}


def without_text(finish_reason: str, new_tokens: int = 0) -> Record:
    return _record("", finish_reason, new_tokens)


def _call(function: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"name": function["name"], "arguments": json.loads(function["arguments"])}
    except (ValueError, TypeError):
        return function


def from_handler(reply: Any, profile: Profile, field: str | None) -> Record:
    """Read a handler's reply. The text is in `field`, where the profile says, under a usual name, or all of it."""
    item = reply[0] if isinstance(reply, list) and reply else reply
    if not isinstance(item, dict):
        item = {}
    if item.get("error"):
        raise Unusable
    keys = {value: key for key, value in (profile.reply or PLAIN_REPLY).items()}
    if field:
        routes = request_formats.routes_called(reply, field)
    else:
        names = [keys.get("answer"), keys.get("text"), *request_formats.USUAL_FIELDS]
        routes = [route for name in names for route in request_formats.routes_called(reply, name)] + [(), (0,)]
    text = request_formats.text_at(reply, routes)
    if text is None:
        raise Unusable
    return _record(text, "unknown", item.get(keys.get("new_tokens")))


def generation(record: Record, profile: Profile, starts_in_reasoning: bool) -> Generation:
    text = record["output"].strip() if profile.strip_output else record["output"]
    think = record.get("reasoning", "")
    is_cut_off = None
    if profile.think_tags:
        opening, closing = profile.think_tags
        before, closed, answer = around_closing_tag(text, closing)
        if closed:
            is_cut_off = False
        elif think:  # the server has split it off
            is_cut_off = opening in text or not text
        else:
            is_cut_off = opening in text or (starts_in_reasoning and record["finish_reason"] == "length")
        if closed or is_cut_off:
            think = think or before.replace(opening, "")
            text = answer
        text = text.lstrip()
        for stop in profile.stop:
            text = text.partition(stop)[0]
        text = text.strip()
    ending = (record["finish_reason"], record["new_tokens"])
    return Generation(text, *ending, is_cut_off, think.strip(), record.get("prompt_tokens"))
