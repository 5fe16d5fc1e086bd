"""A prompt and a setting as a server's request, and its reply as a generation."""

import copy
import json
from typing import Any, NamedTuple

from ...serving.parameters import Setting
from ...serving.profile import Profile
from ...serving.prompts import Prompter, with_arguments_as_objects
from ...serving.replies import before_stop
from .. import forms
from .servers import SERVERS, translated

Record = dict[str, Any]  # "output", "finish_reason" and "new_tokens", and any "reasoning" and "prompt_tokens"

FINISH_REASONS = {"length": "length", "stop": "eos", "eos": "eos", "tool_calls": "eos"}  # theirs, and ours
FINISH_REASONS |= {"model_length": "length", "content_filter": "content_filter"}


class Unusable(Exception):
    """A reply that holds no generation."""


class Post(NamedTuple):
    path: str
    body: dict[str, Any]


def for_server(kind: str, model: str, profile: Profile, given: Any, setting: Setting, seed: int | None) -> Post:
    server = SERVERS[kind]
    values = {server.names[name].field: value for name, value in translated(kind, setting, profile).items()}
    values |= server.fixed
    if "response_format" in values:
        schema = {"name": "answer", "strict": True, "schema": values["response_format"]}
        values["response_format"] = {"type": "json_schema", "json_schema": schema}
    if "reasoning_budget_tokens" in values:
        values["reasoning_budget_message"] = profile.thinking_message
        values["thinking_budget_tokens"] = values["reasoning_budget_tokens"]  # its name in older builds
    if seed is not None:
        values["seed"] = seed

    prompt, tools = Prompter(None, profile).unrendered(given)
    is_chat = isinstance(prompt, list)
    if isinstance(prompt, list):
        prompt = with_arguments_as_objects(prompt) if kind == "ollama" else _with_openai_calls(prompt)
    body: dict[str, Any] = {"model": model, "messages" if is_chat else "prompt": prompt}
    if tools:
        body["tools"] = tools
    if is_chat and profile.chat_options:
        body[str(server.chat_options)] = dict(profile.chat_options)

    if kind == "ollama":  # its /v1 routes drop most options
        if "format" in values:
            body["format"] = values.pop("format")
        body |= {"options": values, "stream": False}
        if is_chat:
            return Post("/api/chat", body)
        return Post("/api/generate", body | {"raw": True})
    return Post("/v1/chat/completions" if is_chat else "/v1/completions", body | values)


def _with_openai_calls(turns: list[dict]) -> list[dict]:
    """The protocol wants a call's arguments as JSON text, and an id that ties each result to its call."""
    turns = copy.deepcopy(turns)
    unanswered: list[str] = []
    calls = 0
    for turn in turns:
        if turn.get("tool_calls"):
            unanswered = []
        for call in turn.get("tool_calls") or ():
            calls += 1
            if "function" not in call:
                call["function"] = {"name": call.pop("name", None), "arguments": call.pop("arguments", {})}
            call.setdefault("type", "function")
            unanswered.append(call.setdefault("id", f"call{calls:05}"))  # Mistral's templates want nine characters
            arguments = call["function"].get("arguments", {})
            if not isinstance(arguments, str):
                call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
        if turn["role"] == "tool" and unanswered:
            turn.setdefault("tool_call_id", unanswered.pop(0))
    return turns


def asking_how_it_ended(post: Post) -> Post:
    """llama.cpp reports "stop" for a stop string and for the end token alike. These fields make it show which."""
    fields: dict[str, Any] = {"verbose": True, "logprobs": 1}
    if "messages" in post.body:
        fields |= {"logprobs": True, "top_logprobs": 1}
    return post._replace(body=post.body | fields)


def from_server(reply: Any, asked_how_it_ended: bool = False) -> Record:
    """A reply that finished without content is an empty answer: a refusal, or reasoning that used up the tokens."""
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
    """Newer builds of llama.cpp say so. All list the tokens, with the end token as "" and a stop string's left out."""
    if "__verbose" in reply:
        return reply["__verbose"].get("stop_type") == "eos"
    tokens = [entry["token"] for entry in (reply["choices"][0].get("logprobs") or {}).get("content") or ()]
    return tokens[-1:] == [""] and (len(tokens) == new_tokens or "".join(tokens) == text)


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


def may_start_in_reasoning(post: Post, profile: Profile, setting: Setting) -> bool:
    """Whether the prompt may end in the opening tag. A server's chat template cannot be seen, and most such do."""
    if not profile.think_tags or not post.path:
        return False
    if setting.get("thinking_budget") == 0:  # the server closes the reasoning at once, and leaves it out
        return False
    opening = profile.think_tags[0].strip()
    if "prompt" in post.body:
        return post.body["prompt"].rstrip().endswith(opening)
    is_switched_off = any("think" in name and value is False for name, value in profile.chat_options.items())
    return not is_switched_off and opening in (profile.chat_template or opening)


def reasoning_in(record: Record, profile: Profile, is_cut_off: bool | None) -> str:
    if record.get("reasoning") or not profile.think_tags:
        return record.get("reasoning", "").strip()
    opening, closing = profile.think_tags
    think, closed, _ = record["output"].partition(closing)
    if not (closed or is_cut_off):
        return ""
    return think.replace(opening, "").strip()


def answer_in(record: Record, profile: Profile, starts_in_reasoning: bool = False) -> tuple[str, bool | None]:
    """What is scored, and whether reasoning was cut off."""
    text = record["output"]
    if profile.strip_output:
        text = text.strip()
    if not profile.think_tags:
        return text, None
    opening, closing = profile.think_tags
    _, closed, answer = text.partition(closing)
    if not closed:
        answer = text
        if record.get("reasoning"):  # the server has split it off
            is_cut_off = not text
        else:
            is_cut_off = starts_in_reasoning and record["finish_reason"] == "length"
        if is_cut_off or opening in text:
            return "", True
    return before_stop(answer.lstrip(), profile.stop).strip(), False
