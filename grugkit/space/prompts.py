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
    if name == "shots" and (hasattr(values, "columns") or (isinstance(values, list) and _are_dicts(values))):
        return [values]
    if not isinstance(values, Mapping):
        return values
    if name != "chat_options" or _are_dicts({} if value is None else value for value in values.values()):
        return Named(values)
    for option, value in values.items():
        if isinstance(value, list) and option != "documents":
            tries = [{option: item} for item in value]
            raise ValueError(f"to try several chat_options, list a dict for each, as in {tries!r:.200}")
    return [values]


def _are_dicts(values: Iterable[Any]) -> bool:
    """False if there are none."""
    return {isinstance(value, Mapping) for value in values} == {True}


def checked_value(name: str, value: Any) -> Any:
    """As plain data, and in one spelling: no shots are 0, and no chat options are {}."""
    if name == "shots":
        return _checked_shots(value)
    if name == "chat_options":
        return Profile(chat_options={} if value is None else value).to_dict().get(name, {})
    check_text(name, getattr(Profile(**{name: value}), name) or "")
    return value


def _checked_shots(value: Any) -> int | list[dict[str, Any]]:
    if hasattr(value, "columns"):
        value = value.to_dict("records")
    if isinstance(value, str) and value.isdecimal():
        return int(value)
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0:
        return int(value)
    if value is None or (isinstance(value, list | tuple) and not value):
        return 0
    if isinstance(value, list | tuple) and _are_dicts(value):
        return coerce("shots", value)
    raise ValueError(f"shots must be a number of worked examples, or a list of examples, got {value!r:.80}")


def own_value(name: str, profile: Profile) -> Any:
    return checked_value(name, getattr(profile, name))


def names_in(space: Iterable[Mapping[str, Any]], baseline: Setting) -> Names:
    """Where an axis has names and the baseline's value has none, that is called "today's"."""
    names: Names = {}
    named_axes = [(axis, values) for grid in space for axis, values in grid.items() if isinstance(values, Named)]
    for axis, values in named_axes:
        named = names.setdefault(axis, {})
        for name, given in zip(values.names, values, strict=True):
            value = checked_value(axis, given)
            if named.get(name, value) != value:
                raise ValueError(f"the space calls two values of {axis} {name!r}; rename one")
            named[name] = value
    for axis, named in names.items():
        if baseline[axis] not in named.values():
            named.setdefault("today's", baseline[axis])
    return names
