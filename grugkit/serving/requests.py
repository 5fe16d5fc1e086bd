"""Reading a request's body."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from .parameters import (
    BEAMS_ONLY,
    IN_REQUESTS,
    OTHER_NUMBERS,
    PARAMETERS,
    SAMPLING_ONLY,
    TOKEN_IDS,
    TOKEN_RULES,
    Setting,
    as_number,
    coerce,
    log,
)
from .profile import LIMITS, Profile
from .prompts import measure

STOP_NAMES = {"stop": "stop_strings", "stop_sequences": "stop_strings"}  # as Hugging Face's client sends them


class Request(NamedTuple):
    """A request's body, checked."""

    inputs: list[Any]
    is_batch: bool
    changes: Setting  # the parameters that it sets
    seed: int | None
    full_text: bool
    new_tokens: int | None  # as asked for, before any clamp


def parse_request(data: Any, profile: Profile) -> Request:
    size, depth = measure(data, stop_at_depth=profile.limits.get("nesting", LIMITS["nesting"]))
    profile.check_limit("nesting", depth)
    profile.check_limit("request_chars", size)
    if not isinstance(data, dict):
        raise ValueError(f"a request must be a JSON object such as {valid_request(profile)}")
    items = list(data.items())
    if isinstance(data.get("inputs"), dict):
        items += data["inputs"].items()
    beside = {key: value for key, value in items if value not in (None, [])}  # beside `inputs`, or inside it
    inputs, is_batch = _parse_inputs(data.get("inputs"), beside, profile)

    parameters = data.get("parameters")
    if not isinstance(parameters, dict | None):
        raise ValueError(f'parameters must be an object such as {{"max_new_tokens": 64}}, got {parameters!r:.80}')
    top_level = {name: beside.get(name) for name in profile.top_level if name != "messages"}
    raw = _resolve_aliases(top_level, profile, alias_wins=True)
    raw |= _resolve_aliases(parameters or {}, profile, alias_wins=False)
    changes = _parse_parameters(raw, profile)
    _check_sizes(changes, profile)
    new_tokens = None
    if "max_new_tokens" in changes:
        new_tokens = int(as_number(raw["max_new_tokens"]) or 0)
    seed = changes.pop("seed", None)
    full_text = changes.pop("return_full_text", False)
    return Request(inputs, is_batch, changes, seed, full_text, new_tokens)


def _resolve_aliases(given: Mapping[str, Any], profile: Profile, alias_wins: bool) -> dict[str, Any]:
    """The values that are set, under the names that `generate` knows. `alias_wins` decides if both names are given."""
    aliases = {**STOP_NAMES, **profile.aliases}
    values = {}
    winners_last = sorted(given, key=lambda name: (name in aliases) == alias_wins)
    for name in winners_last:
        value = given[name]
        target = aliases.get(name, name)
        if name in STOP_NAMES and target == "stop_strings":
            if isinstance(value, list):
                value = [text for text in value if text != ""]
            value = value or None
        # Clients that know the length by another name also send 0 for "no preference".
        is_unset = target == "max_new_tokens" and target in profile.aliases.values() and as_number(value) == 0
        if value is not None and not is_unset:
            values[target] = value
    return values


def _parse_inputs(given: Any, beside: dict[str, Any], profile: Profile) -> tuple[list[Any], bool]:
    """The inputs as a list, and whether the reply is that of a batch."""
    aliased = profile.input_alias in beside and (given is None or isinstance(given, dict))
    is_text = isinstance(given, str) and given != "" and "text" in profile.accepts
    if aliased:
        given = beside[str(profile.input_alias)]
    elif "messages" in profile.top_level and "messages" in beside and not (_is_chat(given) or is_text):
        given = {"messages": beside["messages"], "tools": beside.get("tools")}
    is_list = isinstance(given, list) and not _is_chat(given)
    inputs = given if is_list else [given]
    profile.check_limit("batch", len(inputs))
    kinds = {"messages" if _is_chat(item) else "text" for item in inputs}
    if not inputs or None in inputs or not kinds.issubset(profile.accepts):
        wanted = " or ".join(profile.accepts)
        raise ValueError(f"the request needs {wanted} as its inputs, as in {valid_request(profile)}")
    return inputs, is_list or aliased


def _is_chat(given: Any) -> bool:
    if isinstance(given, list):
        return any(isinstance(item, dict) and "role" in item for item in given)
    return isinstance(given, dict) and given.get("messages") not in (None, [])


def valid_request(profile: Profile) -> str:
    """A request that the profile's handler answers, as JSON."""
    if "text" not in profile.accepts:
        return json.dumps({"inputs": {"messages": [{"role": "user", "content": "Hello"}]}})
    if profile.fields == ["input"]:
        return json.dumps({"inputs": "Hello"})
    return json.dumps({"inputs": dict.fromkeys(profile.fields, "...")})


def _parse_parameters(raw: Mapping[str, Any], profile: Profile) -> Setting:
    allowed = IN_REQUESTS | {"seed"}
    if "full_text" in profile.reply.values():
        allowed.add("return_full_text")
    changes = {}
    for name, value in raw.items():
        if name not in allowed:
            log.warning("Ignored the %s parameter %.80r.", "unlisted" if name in PARAMETERS else "unknown", name)
            continue
        if is_locked(name, profile):
            log.warning("Ignored the locked parameter %.80r.", name)
            continue
        if name == "thinking_budget" and not profile.think_tags:
            log.warning("Ignored thinking_budget, since the profile has no think_tags.")
            continue
        number = as_number(value)
        if name == "seed" and number is not None and number < 0:  # many clients ask for a random seed with -1
            continue
        if name in OTHER_NUMBERS and number is None:
            raise ValueError(f"{name} must be a number, got {value!r:.80}")
        if name in profile.clamps and number is not None:
            value = clamp(number, *profile.clamps[name])
        try:
            changes[name] = coerce(name, value)
        except ValueError as error:
            if not _cannot_matter(name, raw, profile):
                raise
            log.warning("Ignored a parameter that this handler does not use: %s.", error)
    return changes


def _cannot_matter(name: str, raw: Mapping[str, Any], profile: Profile) -> bool:
    """Whether the parameter's kind of decoding is locked out, or has to be asked for and was not."""
    if name not in SAMPLING_ONLY:
        return name in BEAMS_ONLY and profile.locked.get("num_beams") == 1
    if "do_sample" in profile.locked:
        return not profile.locked["do_sample"]
    samples = coerce("do_sample", raw.get("do_sample", profile.defaults.get("do_sample", True)))
    return not (profile.temperature_samples or samples) and as_number(raw[name]) is not None


def _check_sizes(changes: Setting, profile: Profile) -> None:
    """These cost time and memory whatever the length of the text."""
    stops = changes.get("stop_strings") or [""]
    profile.check_limit("stop_chars", len(stops) * max(map(len, stops)), "the number of stop_strings × the longest")
    for name, value in changes.items():
        if name in TOKEN_RULES:
            profile.check_limit("token_rules", measure(value)[0], f"the items in {name}")
        elif name.endswith("ngram_size"):
            profile.check_limit("ngram", value, name)


def is_locked(name: str, profile: Profile) -> bool:
    return name in profile.locked or (name in TOKEN_IDS and getattr(profile, name, None) is not None)


def clamp(value: float, low: float | None, high: float | None) -> float:
    if low is not None and value < low:
        return low
    if high is not None and value > high:
        return high
    return value
