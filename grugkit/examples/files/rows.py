"""What every reader returns."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class SourceRow(NamedTuple):
    place: str  # where a person would look for it: "line 7"
    values: dict[str, Any]
    padded: bool = False  # from a columnar format, which fills the keys that a nested dict lacks with None


class Unreadable(str):
    """A cell whose text is lost, with the reason. It is an error only in a column that gets used."""


class Label(int):
    """A class's number, with its name."""

    text: str
    declared: Sequence[str]  # the names of all the classes


@functools.lru_cache(maxsize=1024, typed=True)
def plain_name(name: Any) -> str:
    """A column's name without case, and without the spaces and marks that people vary."""
    return re.sub(r"[\s_-]+", "_", str(name).strip("\ufeff\u200b\xa0 \t\n:*").casefold())


def steps_of(path: str) -> list[str]:
    """The keys and indices of a path such as "choices.0.text" or "choices[0].text"."""
    return re.findall(r"[^.\[\]]+", str(path)) or [path]


def follow(value: Any, steps: Sequence[str]) -> Any:
    """What lies at the end of a path, or None. A negative index counts from the end."""
    for step in steps:
        if isinstance(value, Mapping):
            value = next((item for key, item in value.items() if plain_name(key) == plain_name(step)), None)
        elif isinstance(value, list) and re.fullmatch(r"-?\d+", step) and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value
