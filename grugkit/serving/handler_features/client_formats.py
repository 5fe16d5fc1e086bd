"""Requests and replies in other formats, for the clients of the handler that this one replaces."""

import contextlib
import json
from collections.abc import Iterable
from typing import Any

from ..handler import (
    FOR_BEAMS,
    FOR_SAMPLING,
    RANGES,
    TRUTH,
    Config,
    Job,
    Output,
    Setting,
    is_batch,
    log,
    parse,
    read_output,
    require,
    sent_parameters,
    template_fields,
)


def in_usual_format(data: dict[str, Any], config: Config) -> dict[str, Any]:
    """The request with its inputs under "inputs", and its parameters under their usual names in "parameters"."""
    inputs = find_inputs(data, config.profile)
    parameters = find_parameters(data, config.profile)
    for name, (low, high) in config.profile.get("clamps", {}).items():
        if parameters.get(name) is not None:
            with contextlib.suppress(ValueError):  # it is no number, which the handler says next
                parameters[name] = clamp(float(str(parameters[name])), low, high)
    if "full_text" in config.profile.get("reply", {}).values():
        wants_full_text(parameters)
        parameters.pop("return_full_text", None)
    return {"inputs": inputs, "parameters": without_unused_bad_values(parameters, config.profile)}


def find_inputs(data: dict[str, Any], profile: dict[str, Any]) -> Any:
    accepts = profile.get("accepts", ["text", "messages"])
    inputs: Any = data.get("inputs")
    beside = beside_inputs(data)
    is_usable = is_conversation(inputs) or (isinstance(inputs, str) and inputs and "text" in accepts)
    if profile.get("input_alias") in beside and isinstance(inputs, dict | None):
        inputs = beside[profile["input_alias"]]
        inputs = inputs if is_batch(inputs) else [inputs]
    elif "messages" in profile.get("top_level", []) and "messages" in beside and not is_usable:
        inputs = {"messages": beside["messages"], "tools": beside.get("tools")}
    kinds = {"messages" if is_conversation(each) else "text" for each in (inputs if is_batch(inputs) else [inputs])}
    problem = f"the request needs {' or '.join(accepts)} as its inputs, as in {example_request(profile)}"
    require(inputs not in (None, []) and kinds.issubset(accepts), problem)
    return inputs


def example_request(profile: Any) -> str:
    """A request that a handler with this profile answers, as JSON."""
    if "text" not in profile.get("accepts", ["text"]):
        return json.dumps({"inputs": {"messages": [{"role": "user", "content": "Hello"}]}})
    if template_fields(profile) == ["input"]:
        return json.dumps({"inputs": "Hello"})
    return json.dumps({"inputs": dict.fromkeys(template_fields(profile), "...")})


def beside_inputs(data: dict[str, Any]) -> dict[str, Any]:
    """The request's top-level values. What may stand beside `inputs` may also stand inside it."""
    items = list(data.items())
    if isinstance(data.get("inputs"), dict):
        items += data["inputs"].items()
    return {key: value for key, value in items if value not in (None, [])}


def is_conversation(given: Any) -> bool:
    if isinstance(given, list):
        return not is_batch(given)
    return isinstance(given, dict) and bool(given.get("messages"))


def find_parameters(data: dict[str, Any], profile: dict[str, Any]) -> Setting:
    """Of two names for one parameter, the alias wins beside `inputs`, and the usual name in `parameters`."""
    beside = beside_inputs(data)
    top_level = {name: beside.get(name) for name in profile.get("top_level", []) if name != "messages"}
    aliases = profile.get("aliases", {})
    return renamed(top_level, aliases, alias_wins=True) | renamed(sent_parameters(data), aliases, alias_wins=False)


def renamed(given: Setting, aliases: dict[str, str], alias_wins: bool) -> Setting:
    values = {}
    for name in sorted(given, key=lambda name: (name in aliases) == alias_wins):
        target = aliases.get(name, name)
        # Clients that know the length by another name also send 0 for "no preference".
        is_unset = target == "max_new_tokens" and target in aliases.values() and given[name] in (0, "0")
        if given[name] is not None and not is_unset:
            values[target] = given[name]
    return values


def clamp(value: float, low: float | None, high: float | None) -> float:
    if low is not None and value < low:
        return low
    if high is not None and value > high:
        return high
    return value


def without_unused_bad_values(parameters: Setting, profile: dict[str, Any]) -> Setting:
    """Ignore invalid sampling or beam parameters when that mode is off."""
    locked = profile.get("locked", {})
    do_sample = locked.get("do_sample", parameters.get("do_sample", profile["defaults"]["do_sample"]))
    unused = FOR_BEAMS if locked.get("num_beams") == 1 else set()
    stays_off = "do_sample" in locked or not profile.get("temperature_samples", True)
    if TRUTH.get(str(do_sample).lower()) is False and stays_off:
        unused = unused | FOR_SAMPLING
    kept = dict(parameters)
    for name in unused & RANGES.keys() & parameters.keys():
        try:
            parse(name, parameters[name], *RANGES[name])
        except ValueError as error:
            log.warning("Ignored a parameter that this request does not use: %s.", error)
            del kept[name]
    return kept


def wants_full_text(parameters: Setting) -> bool:
    return parse("return_full_text", parameters.get("return_full_text") or False, bool, 0, 1)


def reply(tokenizer: Any, config: Config, data: Any, answered: Iterable[tuple[Job, Output]], keys: Setting) -> Any:
    """Build a reply. `keys` says which value each of its keys holds."""
    profile = config.profile
    parameters = find_parameters(data, profile)
    replies = []
    for job, output in answered:
        values = output._asdict() | {"new_tokens": len(output.tokens)}
        values["requested_new_tokens"] = requested_new_tokens(parameters, profile)
        if "full_text" in keys.values() and wants_full_text(parameters):
            values["full_text"] = full_text(tokenizer, config, job, output.tokens)
        replies.append({key: values[name] for key, name in keys.items() if name in values})
    if is_batch(find_inputs(data, profile)):
        return {profile["batch_key"]: replies} if profile.get("batch_key") else replies
    return replies if profile.get("reply_in_list", True) else replies[0]


def requested_new_tokens(parameters: Setting, profile: dict[str, Any]) -> int | None:
    """The length that the request asked for, before any clamp."""
    if "max_new_tokens" not in profile.get("locked", {}):
        with contextlib.suppress(ValueError, OverflowError):  # it was not sent
            return int(float(str(parameters.get("max_new_tokens"))))
    return profile["defaults"].get("max_new_tokens")


def full_text(tokenizer: Any, config: Config, job: Job, tokens: list[int]) -> str:
    unstripped = config._replace(profile=config.profile | {"strip_output": False})
    text = job.prompt.text + read_output(tokenizer, unstripped, job, tokens).text
    return text.strip() if config.profile.get("strip_output") else text
