"""The axes of a space that change the prompt. A setting holds one only where the space or the baseline names it."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from ..profiles.profile import Profile
from ..profiles.values import coerce
from ..serving.handler import Setting

PROMPT_AXES = ("template", "system", "shots", "nearest_shots", "pool_rows", "chat_options")


def prompt_of(setting: Setting) -> Setting:
    return {name: setting[name] for name in PROMPT_AXES if name in setting}


def decoding_of(setting: Setting) -> Setting:
    return {name: value for name, value in setting.items() if name not in PROMPT_AXES}


def are_dicts(values: Iterable[Any]) -> bool:
    """Whether there are any values, and all of them are dicts."""
    return {isinstance(value, Mapping) for value in values} == {True}


def checked_value(name: str, value: Any) -> Any:
    """Check a value of a prompt axis, and give it as plain data. No shots are 0, and no chat options are {}."""
    if name == "shots":
        return _checked_shots(value)
    if name == "nearest_shots" and (value is None or str(value).isdecimal()):
        value = int(value or 0)
    if name == "pool_rows":
        return _checked_pool_rows(value)
    if name == "chat_options":
        return Profile(chat_options={} if value is None else value).to_dict().get(name, {})
    return getattr(Profile(**{name: value}), name)


def _checked_shots(value: Any) -> int | list[dict[str, Any]]:
    if hasattr(value, "columns"):
        value = value.to_dict("records")
    if isinstance(value, str) and value.isdecimal():
        return int(value)
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0:
        return int(value)
    if value is None or (isinstance(value, list | tuple) and not value):
        return 0
    if isinstance(value, list | tuple) and are_dicts(value):
        return coerce("shots", value)
    raise ValueError(f"shots must be a number of few-shot examples, or a list of examples, got {value!r:.80}")


def _checked_pool_rows(value: Any) -> int:
    if isinstance(value, bool) or not str(value).isdecimal():
        raise ValueError(f"pool_rows is how many of the pool's first rows to look shots up in, got {value!r:.80}")
    return int(value)


def own_value(name: str, profile: Profile) -> Any:
    if name == "pool_rows":
        return len(profile.pool)
    return checked_value(name, getattr(profile, name))
