"""Spaces and settings written as text: `name=a,b` on a command line, or JSON, YAML or TOML in a file."""

import contextlib
import re
import tomllib
from pathlib import Path
from typing import Any

import json5
import yaml

from ..examples.files import read_text
from ..examples.files.json_rows import unique_keys
from ..space import Range

RANGE = re.compile(r"(-?[\d.]*\d)\s*\.\.\s*(-?[\d.]*\d)")
AXIS = re.compile(r"(?:^|[\s,;]+)([A-Za-z_][\w-]*)\s*=\s*")


def parse_space(text: str) -> list[dict[str, Any]]:
    """The grids in a file, in JSON text, or in text such as "num_beams=1,2,4 temperature=0.2..0.9"."""
    inline = text.lstrip().startswith(("{", "[")) or (
        bool(AXIS.match(text)) and not (len(text) < 250 and Path(text).is_file())
    )
    if not inline and not Path(text).is_file():
        raise FileNotFoundError(
            f"{text!r} is neither a file nor a grid such as 'num_beams=1,2,4 repetition_penalty=1.0,1.2'"
        )
    where = "the space" if inline else Path(text).name
    try:
        data = _axes(text) if inline and AXIS.match(text) else _document(text if inline else read_text(text))
        if isinstance(data, dict) and list(data) in (["space"], ["grid"], ["grids"]):
            (data,) = data.values()
        grids = data if isinstance(data, list) else [data]
        if not grids or not all(isinstance(grid, dict) and grid for grid in grids):
            raise ValueError("it must hold parameters with their values, or a list of such grids")
        return [unique_keys([(_name(name), _axis(values)) for name, values in grid.items()]) for grid in grids]
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where}: {error}") from None


def parse_setting(text: str) -> dict[str, Any]:
    """One value for each parameter, in any form that a space may take."""
    grids = parse_space(text)
    setting = {
        name: v[0] if isinstance(v, list) and len(v) == 1 and name != "stop_strings" else v
        for name, v in grids[0].items()
    }
    if len(grids) > 1:
        raise ValueError(f"a setting is one set of values, and {text!r} holds {len(grids)}")
    return setting


def _name(name: Any) -> str:
    return str(name).strip().lower().replace("-", "_")


def _axis(values: Any) -> Any:
    if isinstance(values, str) and (match := RANGE.fullmatch(values.strip())):
        return Range(float(match[1]), float(match[2]))
    if isinstance(values, dict) and {"low", "high"} <= values.keys() <= {"low", "high", "log"}:
        return Range(**values)
    return values


def _axes(text: str) -> dict[str, Any]:
    _, *parts = AXIS.split(text.strip())
    return unique_keys([(name, _values(values)) for name, values in zip(parts[::2], parts[1::2], strict=True)])


def _values(text: str) -> Any:
    if text.startswith("["):
        return _document(text)
    words = [word.strip() for word in text.split(",") if word.strip()]
    return text if RANGE.fullmatch(text) else [None if word.lower() in ("none", "null") else word for word in words]


class _Yaml(yaml.SafeLoader):
    """Refuses a repeated key, which would silently drop an axis, and aliases, which can expand without bound."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return unique_keys(self.construct_pairs(node, deep=True))

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise ValueError("YAML aliases (*name) are not read; write the values out")
        return super().compose_node(parent, index)


_Yaml.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("None$"), ["N"])  # as pasted from Python


def _document(text: str) -> Any:
    """The content decides the format. JSON5 covers JSON with comments, single quotes and trailing commas."""
    if re.search(r"^\s*(\[\[?\w+\]\]?\s*$|[\w-]+\s*=)", text, re.M) and not re.fullmatch(r"\[\w+\]", text):
        return tomllib.loads(text)
    with contextlib.suppress(ValueError):
        return json5.loads(text, allow_duplicate_keys=False)
    try:
        return yaml.load(text.expandtabs(2), _Yaml)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise ValueError(
            f"line {mark.line + 1 if mark else 1}: not valid JSON or YAML ({getattr(error, 'problem', error)})"
        ) from None
