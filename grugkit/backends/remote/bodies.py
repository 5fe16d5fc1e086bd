"""The request for a task. A sweep sends it, and an export writes it."""

import copy
import json
from collections.abc import Collection
from typing import Any, NamedTuple

from ...examples.conversations import for_template
from ...profiles.parameters import LIBRARY, OFF
from ...profiles.profile import Profile
from ...serving import handler
from ...serving.handler_features.best_of import without_candidates
from ...serving.handler_features.few_shot import nearest_shots
from ...serving.handler_features.tool_calls import with_arguments_as_objects
from ...space import decoding_of
from .. import request_formats
from ..backend import Task
from ..prompts import given_for, pool_for, prompted
from .servers import SERVERS, token_fields, translated

DECODING_MODE = {"do_sample", "num_beams", "temperature"}  # each of them implies something for the others
NO_EFFECT = {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}


class Post(NamedTuple):
    path: str
    body: dict[str, Any]


def for_handler(profile: Profile, form: Any, task: Task, named: Collection[str]) -> Post:
    """The request for a handler. It holds only parameters that were named or changed, so the handler keeps its own."""
    setting = decoding_of(task.setting)
    changed = {name for name, value in setting.items() if value != LIBRARY.get(name, OFF.get(name))}
    names = {*named, *profile.defaults, *(changed - profile.locked.keys())}
    if names & DECODING_MODE:
        names |= DECODING_MODE
    parameters = without_candidates({name: value for name, value in setting.items() if name in names})
    if "candidates" in names:  # the handler may have several by default
        parameters["candidates"] = 1
    if task.seed is not None:
        parameters["seed"] = task.seed
    if form:
        example = for_template(
            task.example, request_formats.columns_in(form), "messages" in request_formats.placeholders(form)
        )
        columns = {name: value for name, value in example.items() if name != "references"}
        return Post("", request_formats.request_for(form, request_formats.values_of(columns), parameters))
    body = {"inputs": given_for(task.example, profile.to_dict())}
    if parameters:
        body["parameters"] = parameters
    return Post("", body)


def for_server(kind: str, model: str, profile: Profile, task: Task) -> Post:
    profile = prompted(profile, task.setting)
    server = SERVERS[kind]
    values = {server.names[name].field: value for name, value in translated(kind, task.setting, profile).items()}
    values |= server.fixed
    if "response_format" in values:
        schema = {"name": "answer", "strict": True, "schema": values["response_format"]}
        values["response_format"] = {"type": "json_schema", "json_schema": schema}
    if "structured_outputs" in values:
        values["structured_outputs"] = {"choice": values["structured_outputs"]}
    if "grammar" in values:  # GBNF quotes a text as JSON does
        values["grammar"] = "root ::= " + " | ".join(json.dumps(text, ensure_ascii=False) for text in values["grammar"])
    if "reasoning_budget_tokens" in values:
        values["reasoning_budget_message"] = profile.thinking_message
        values["thinking_budget_tokens"] = values["reasoning_budget_tokens"]  # its name in older builds
    if task.seed is not None:
        values["seed"] = task.seed

    traits = {"has_chat_template": True, "takes_tools": True}  # the server renders and tokenises
    config = handler.Config(profile.to_dict(), {}, traits, pool_for(profile, task.is_measured))
    input = handler.read_input(config, given_for(task.example, config.profile))
    nearest = nearest_shots(config, input) if profile.nearest_shots else []
    input = input._replace(shots=[*config.profile.get("shots", ()), *nearest])
    prompt = handler.as_messages(config, input) if handler.is_chat(config, input) else handler.as_text(config, input)
    is_chat = isinstance(prompt, list)
    if isinstance(prompt, list):
        prompt = with_arguments_as_objects(prompt) if kind == "ollama" else _with_openai_calls(prompt)
    body: dict[str, Any] = {"model": model, "messages" if is_chat else "prompt": prompt}
    if input.tools:
        body["tools"] = input.tools
    if is_chat and profile.chat_options:
        body |= server.chat_options(profile.chat_options)
    body |= token_fields(kind, profile, is_chat)

    if kind == "ollama":  # its /v1 routes drop most options
        if "format" in values:
            body["format"] = values.pop("format")
        body |= {"options": values, "stream": False}
        if is_chat:
            return Post("/api/chat", body)
        return Post("/api/generate", body | {"raw": True})
    return Post("/v1/chat/completions" if is_chat else "/v1/completions", body | values)


def _with_openai_calls(turns: list[dict]) -> list[dict]:
    """Write tool calls as OpenAI's API wants: arguments as JSON text, and an id that ties each result to its call."""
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
    """Add the fields with which llama.cpp tells a stop string from the end token. It reports "stop" for both."""
    fields: dict[str, Any] = {"verbose": True, "logprobs": 1}
    if "messages" in post.body:
        fields |= {"logprobs": True, "top_logprobs": 1}
    return post._replace(body=post.body | fields)


def as_sent(post: Post, refused: Collection[str]) -> Post:
    """The same request in a form that the server takes. A value that has an effect is never dropped."""
    body = dict(post.body)
    if "max_tokens" in refused:  # OpenAI's reasoning models; other servers would ignore the new name
        body["max_completion_tokens"] = body.pop("max_tokens")
    for name, value in NO_EFFECT.items():
        if name in refused and body.get(name) == value:
            del body[name]
    if "response_format" in body:
        schema = body["response_format"]["json_schema"]
        schema = schema | {"strict": _may_be_strict(schema["schema"])}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    return post._replace(body=body)


def _may_be_strict(schema: Any) -> bool:
    """Whether OpenAI's strict mode takes a schema. It refuses optional keys, and objects that allow further ones."""
    if isinstance(schema, list):
        return all(map(_may_be_strict, schema))
    if not isinstance(schema, dict):
        return True
    properties = schema.get("properties", {})
    is_object = "properties" in schema or schema.get("type") == "object"
    is_closed = schema.get("additionalProperties") is False and set(schema.get("required", ())) == set(properties)
    if is_object and not is_closed:
        return False
    inner = [*properties.values(), *schema.get("$defs", {}).values(), *schema.get("definitions", {}).values()]
    return _may_be_strict([*inner, *(schema.get(name) for name in ("items", "prefixItems", "anyOf", "oneOf", "allOf"))])
