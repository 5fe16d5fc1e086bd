"""The axes of a space that change the prompt. A setting holds one only where the space or the baseline names it."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from ..serving.parameters import Setting, check_text, coerce
from ..serving.profile import Profile

PROMPT_AXES = ("template", "system", "shots", "chat_options")
Names = dict[str, dict[str, Any]]  # for each axis, the user's short names with their values


class Named(list):
    """The values of an axis that was given as a dict of names."""

    def __init__(self, values: Mapping[Any, Any]) -> None:
        super().__init__(values.values())
        self.names = [str(name) for name in values]


def prompt_of(setting: Setting) -> Setting:
    return {name: setting[name] for name in PROMPT_AXES if name in setting}


def decoding_of(setting: Setting) -> Setting:
    return {name: value for name, value in setting.items() if name not in PROMPT_AXES}


def as_axis(name: str, values: Any) -> Any:
    """Tell one value that is itself a dict or a list from several."""
    if name == "shots" and (hasattr(values, "columns") or isinstance(values, list) and _are_dicts(values)):
        return [values]
    if not isinstance(values, Mapping):
        return values
    if name == "chat_options" and not _are_dicts(values.values(), or_none=True):
        if lists := [option for option, value in values.items() if isinstance(value, list) and option != "documents"]:
            tries = [{lists[0]: value} for value in values[lists[0]]]
            raise ValueError(f"to try several chat_options, list a dict for each, as in {tries!r:.200}")
        return [values]
    return Named(values)


def _are_dicts(values: Iterable[Any], or_none: bool = False) -> bool:
    kinds = {isinstance(value, Mapping) or (or_none and value is None) for value in values}
    return kinds == {True}


def checked_value(name: str, value: Any) -> Any:
    """As plain data, and in one spelling: no worked examples are 0, and no chat options are {}."""
    if name == "shots":
        if isinstance(value, str) and value.isdecimal() or isinstance(value, Integral) and not isinstance(value, bool):
            if int(value) >= 0:
                return int(value)
        elif value is None or isinstance(value, list | tuple) or hasattr(value, "columns"):
            rows = value.to_dict("records") if hasattr(value, "columns") else list(value or ())
            if not rows or _are_dicts(rows):
                return coerce(name, rows) or 0
        raise ValueError(f"shots must be a number of worked examples, or a list of examples, got {value!r:.80}")
    if name == "chat_options":
        return Profile(chat_options={} if value is None else value).to_dict().get(name, {})
    check_text(name, getattr(Profile(**{name: value}), name) or "")
    return value


def own_value(name: str, profile: Profile) -> Any:
    return checked_value(name, getattr(profile, name))


def names_in(space: Iterable[Mapping[str, Any]], baseline: Setting) -> Names:
    """Where an axis has names and the baseline's value has none, that is called "today's"."""
    names: Names = {}
    for axis, values in (item for grid in space for item in grid.items() if isinstance(item[1], Named)):
        for name, value in zip(values.names, (checked_value(axis, value) for value in values), strict=True):
            if names.setdefault(axis, {}).setdefault(name, value) != value:
                raise ValueError(f"the space calls two values of {axis} {name!r}; rename one")
    for axis, named in names.items():
        if baseline[axis] not in named.values():
            named.setdefault("today's", baseline[axis])
    return names
