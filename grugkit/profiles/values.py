"""Converting and checking the value of a parameter, as a profile or a space gives it."""

import math
from collections.abc import Mapping
from typing import Any

from ..serving.handler import Setting, infer_decoding_mode, parse
from ..serving.handler_features.more_parameters import selection_rule
from ..serving.handler_features.rare_parameters import as_data
from .parameters import OFF, RANGES
from .schemas import as_schema


def coerce(name: str, value: Any) -> Any:
    """Convert a value to its parameter's type, as the handler does for a request. None switches it off."""
    if hasattr(value, "tolist"):  # numpy
        value = value.tolist()
    if value is None and name not in ("max_new_tokens", "max_length"):
        return OFF.get(name)
    if name == "seed":
        return parse(name, value, int, 0, 2**64 - 1)
    if name == "calibrate" and not (isinstance(value, Mapping) and value.keys() == {"choices", "weights", "bias"}):
        return parse(name, value, bool, 0, 1)  # and not the map of an export
    if name == "select":
        return selection_rule(value)
    if name == "json_schema":
        value = as_schema(value)
    elif name == "choices":
        value = _checked_choices(value)
    elif name == "stop_strings":
        if isinstance(value, str):
            value = [value]
        if not isinstance(value, list | tuple) or not all(isinstance(text, str) and text for text in value):
            raise ValueError(f"stop_strings must be a list of non-empty strings, got {value!r:.80}")
    if name in RANGES:
        return parse(name, value, *RANGES[name])
    return as_data(name, value)


def coerce_change(name: str, value: Any) -> Any:
    """As `coerce`, but a None stays, since `with_implied_values` must see that it asks for no decoding mode."""
    if value is None and name in ("temperature", "num_beams"):
        return None
    return coerce(name, value)


def _checked_choices(value: Any) -> list[str] | None:
    are_texts = isinstance(value, list | tuple | set) and all(isinstance(text, str) for text in value)
    if not are_texts or not all(text and text == text.strip() for text in value):
        raise ValueError(f"choices must be a list of texts, with no white space around them, got {value!r:.80}")
    return sorted(set(value)) or None


def as_number(value: Any) -> float | None:
    """The finite number that a value is or spells, or else None. An int keeps all its digits."""
    if isinstance(value, bool):
        return None
    try:
        if isinstance(value, str) and value.isdecimal():
            value = int(value)
        elif not isinstance(value, int):
            value = float(value)
        if math.isfinite(value):
            return value
    except (TypeError, ValueError, OverflowError):
        pass
    return None


def with_implied_values(changes: Mapping[str, Any], temperature_samples: bool = True) -> Setting:
    """Add the decoding mode that the values imply. A temperature or `num_beams` of None implies nothing."""
    switched_off = {name: OFF[name] for name in ("temperature", "num_beams") if changes.get(name, 0) is None}
    stated = {name: value for name, value in changes.items() if name not in switched_off}
    return infer_decoding_mode(stated, temperature_samples) | switched_off
