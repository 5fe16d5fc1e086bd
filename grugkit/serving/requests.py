"""Reading a request's body."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from .parameters import PARAMETERS, TOKEN_IDS, Setting, _as_number, coerce, log
from .profile import LIMITS, Profile
from .prompts import measure


class Request(NamedTuple):
    inputs: list[Any]
    is_batch: bool
    changes: Setting
    seed: int | None
    full_text: bool
    new_tokens: int | None  # as asked for, before any clamp


def parse_request(data: Any, profile: Profile) -> Request:
    size, depth = measure(data, stop_at_depth=profile.limits.get("nesting", LIMITS["nesting"]))
    profile.check_limit("nesting", depth)
    profile.check_limit("request_chars", size)
    if not isinstance(data, dict):
        raise ValueError(f"a request must be a JSON object such as {valid_request(profile)}")
    inner = data["inputs"] if isinstance(data.get("inputs"), dict) else {}
    beside = {key: value for source in (data, inner) for key, value in source.items() if value is not None}
    inputs, is_batch = _parse_inputs(data.get("inputs"), beside, profile)
    given = {} if data.get("parameters") is None else data["parameters"]
    if not isinstance(given, dict):
        raise ValueError(f'parameters must be an object such as {{"max_new_tokens": 64}}, got {given!r:.80}')
    raw = {}
    for source in ({name: beside.get(name) for name in profile.top_level if name != "messages"}, given):
        for name in sorted(source, key=lambda name: name in profile.aliases):  # an alias beats its target
            if source[name] is not None:
                raw[profile.aliases.get(name, name)] = source[name]
    changes = _parse_parameters(raw, profile)
    asked = _as_number(raw["max_new_tokens"]) if "max_new_tokens" in changes else None
    seed, full_text = changes.pop("seed", None), changes.pop("return_full_text", False)
    return Request(inputs, is_batch, changes, seed, full_text, None if asked is None else int(asked))


def _parse_inputs(given: Any, beside: dict[str, Any], profile: Profile) -> tuple[list[Any], bool]:
    aliased = profile.input_alias in beside and (given is None or isinstance(given, dict))
    if aliased:
        given = beside[str(profile.input_alias)]
    elif "messages" in profile.top_level and "messages" in beside and not _is_chat(given):
        given = {"messages": beside["messages"], "tools": beside.get("tools")}
    is_list = isinstance(given, list) and not _is_chat(given)
    inputs = given if is_list else [given]
    profile.check_limit("batch", len(inputs))
    for item in inputs or [None]:
        if item is None or ("messages" if _is_chat(item) else "text") not in profile.accepts:
            wanted = " or ".join(profile.accepts)
            raise ValueError(f"the request needs {wanted} as its inputs, as in {valid_request(profile)}")
    return inputs, is_list or aliased


def _is_chat(given: Any) -> bool:
    if isinstance(given, list):
        return any(isinstance(item, dict) and "role" in item for item in given)
    return isinstance(given, dict) and given.get("messages") is not None


def valid_request(profile: Profile) -> str:
    if "text" not in profile.accepts:
        return json.dumps({"inputs": {"messages": [{"role": "user", "content": "Hello"}]}})
    return json.dumps({"inputs": "Hello" if profile.fields == ["input"] else dict.fromkeys(profile.fields, "...")})


def _parse_parameters(raw: Mapping[str, Any], profile: Profile) -> Setting:
    known = PARAMETERS | {"seed"} | ({"return_full_text"} if "full_text" in profile.reply.values() else set())
    changes = {}
    for name, value in raw.items():
        if name not in known or is_locked(name, profile):
            log.warning("Ignored the %s parameter %.80r.", "locked" if name in known else "unknown", name)
            continue
        if name in profile.clamps and (number := _as_number(value)) is not None:
            value = clamp(number, *profile.clamps[name])
        changes[name] = coerce(name, value)
    return changes


def is_locked(name: str, profile: Profile) -> bool:
    return name in profile.locked or (name in TOKEN_IDS and getattr(profile, name, None) is not None)


def clamp(value: float, low: float | None, high: float | None) -> float:
    return low if low is not None and value < low else high if high is not None and value > high else value
