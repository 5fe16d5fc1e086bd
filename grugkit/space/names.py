"""The axes whose values are long, and so may be given under short names."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ..profiles.values import coerce
from ..serving.handler import Setting
from .prompts import PROMPT_AXES, are_dicts, checked_value

OUTPUT_CONSTRAINTS = ("json_schema", "choices")  # of the answer. A setting without one need not say so.
NAMED_AXES = (*PROMPT_AXES, *OUTPUT_CONSTRAINTS)
Names = dict[str, dict[str, Any]]  # for each axis, the user's short names with their values
# A schema can consist of these alone, and then looks like a dict of names and schemas.
KEYWORDS_OF_OBJECTS = {"properties", "patternProperties", "additionalProperties", "items", "$defs", "definitions"}
KEYWORDS_OF_OBJECTS |= {"const", "not", "if", "then", "else", "contains", "propertyNames", "x-guidance"}


class Named(list):
    """The values of an axis that was given as a dict of names."""

    def __init__(self, values: Mapping[Any, Any]) -> None:
        super().__init__(values.values())
        self.names = [str(name) for name in values]


def as_axis(name: str, values: Any) -> Any:
    """The values of an axis as a list, also where a single value is itself a dict or a list."""
    if name == "json_schema":
        return _schema_axis(values)
    if name == "shots" and (hasattr(values, "columns") or (isinstance(values, list) and are_dicts(values))):
        return [values]
    if name == "choices" and not isinstance(values, Mapping | str | None):
        values = list(values)
        return [values] if all(isinstance(value, str) for value in values) else values
    if not isinstance(values, Mapping):
        return values
    if name != "chat_options" or are_dicts({} if value is None else value for value in values.values()):
        return Named(values)
    for option, value in values.items():
        if isinstance(value, list) and option != "documents":
            tries = [{option: item} for item in value]
            raise ValueError(f"to try several chat_options, list a dict for each, as in {tries!r:.200}")
    return [values]


def _schema_axis(values: Any) -> Any:
    if not isinstance(values, Mapping):
        return values
    are_schemas = all(
        isinstance(value, Mapping | type | None) or hasattr(value, "json_schema") for value in values.values()
    )
    if are_schemas and not values.keys() <= KEYWORDS_OF_OBJECTS:
        return Named(values)
    return [values]


def comparable(axis: str, value: Any) -> Any:
    """The value in a form to compare. A schema becomes text, since the order of its properties matters."""
    if axis == "json_schema" and value is not None:
        return json.dumps(value)
    return value


def name_of(axis: str, value: Any, names: Names) -> str | None:
    for name, named in names.get(axis, {}).items():
        if comparable(axis, named) == comparable(axis, value):
            return name
    return None


def names_in(space: Iterable[Mapping[str, Any]], baseline: Setting) -> Names:
    """The user's names for the values of each axis. An unnamed baseline value is called "today's"."""
    names: Names = {}
    named_axes = [(axis, values) for grid in space for axis, values in grid.items() if isinstance(values, Named)]
    for axis, values in named_axes:
        named = names.setdefault(axis, {})
        for name, given in zip(values.names, values, strict=True):
            value = checked_value(axis, given) if axis in PROMPT_AXES else coerce(axis, given)
            if comparable(axis, named.get(name, value)) != comparable(axis, value):
                raise ValueError(f"the space calls two values of {axis} {name!r}; rename one")
            named[name] = value
    for axis, named in names.items():
        is_unconstrained = axis in OUTPUT_CONSTRAINTS and baseline.get(axis) is None
        if name_of(axis, baseline.get(axis), names) is None and not is_unconstrained:
            named.setdefault("today's", baseline[axis])
    return names
