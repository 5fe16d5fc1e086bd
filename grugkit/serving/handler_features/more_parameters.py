"""The parameters of a request that other features serve."""

from typing import Any

from ..handler import MOST, Config, check_limit, feature, parse, require

RANGES = {
    "presence_penalty": (float, -MOST, MOST),
    "frequency_penalty": (float, -MOST, MOST),
    "candidates": (int, 1, MOST),
    "thinking_budget": (int, 0, MOST),
    "min_length": (int, 0, MOST),
    "max_length": (int, 2, MOST),
}
SELECTION_RULES = ("consensus", "vote", "vote_number")


def takes(name: str, config: Config) -> bool:
    if name in ("presence_penalty", "frequency_penalty"):
        return bool(feature("penalties"))
    if name in ("candidates", "select"):
        return bool(feature("best_of"))
    if name in ("min_length", "max_length"):
        return bool(feature("lengths"))
    if name == "thinking_budget":
        return bool(feature("thinking_budget") and config.profile.get("think_tags"))
    return bool(feature("rare_parameters")) and feature("rare_parameters").takes(name)


def read(name: str, value: Any, config: Config) -> Any:
    if name == "select":
        is_served = selection_rule(value) != "vote_number" or feature("numbers")
        require(is_served, "this endpoint cannot serve select='vote_number': send 'vote'")
        return value
    if name not in RANGES:
        return feature("rare_parameters").read(name, value, config)
    number = parse(name, value, *RANGES[name])
    if name == "candidates":
        check_limit(config, name, number)
    return number


def selection_rule(value: Any) -> str:
    require(value in SELECTION_RULES, f"select must be one of {', '.join(SELECTION_RULES)}, got {value!r:.80}")
    return value
