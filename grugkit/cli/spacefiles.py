"""Spaces and settings written as text: `name=a,b` on a command line, or JSON, YAML or TOML in a file."""

import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import json5
import yaml

from ..evidence import requirements
from ..examples.files import read_text
from ..examples.files.json_rows import unique_keys
from ..profiles.values import coerce
from ..space import NAMED_AXES, Range
from ..space.names import Named

RANGE = re.compile(r"(-?[\d.]*\d)\s*\.\.\s*(-?[\d.]*\d)")
AXIS = re.compile(r"(?:^|[\s,;]+)([A-Za-z_][\w-]*)\s*=\s*")
REQUIREMENT = re.compile(r"([^\W\d][\w-]*)\s*(?=[<>≤≥=])")
QUOTED = re.compile(r""""(?:\\.|[^"\\])*"|(?<!\w)'(?:\\.|[^'\\])*'""")


def parse_space(text: str) -> list[dict[str, Any]]:
    """The grids in a file, in JSON text, or in text such as "num_beams=1,2,4 temperature=0.2..0.9"."""
    is_json = text.lstrip().startswith(("{", "["))
    is_file = not is_json and os.path.isfile(text)
    if not (is_json or is_file or AXIS.match(text)):
        raise FileNotFoundError(
            f"{text!r} is neither a file nor a grid such as 'num_beams=1,2,4 repetition_penalty=1.0,1.2'"
        )
    try:
        if is_file:
            return _grids(_document(Path(text)), Path(text).parent)
        if is_json:
            return _grids(_json(text))
        return _grids(_axes(text))
    except (ValueError, RecursionError) as error:
        where = Path(text).name if is_file else "the space"
        raise ValueError(f"{where}: {error}") from None


def _grids(data: Any, folder: Path = Path()) -> list[dict[str, Any]]:
    if isinstance(data, dict) and list(data) in (["space"], ["grid"], ["grids"]):
        (data,) = data.values()
    grids = data if isinstance(data, list) else [data]
    if not grids or not all(isinstance(grid, dict) and grid for grid in grids):
        raise ValueError("it must hold parameters with their values, or a list of such grids")
    parsed = []
    for grid in grids:
        axes = unique_keys([(_name(name), _axis(_name(name), values)) for name, values in grid.items()])
        if "json_schema" in axes:
            axes["json_schema"] = _schemas(axes["json_schema"], folder)
        parsed.append(axes)
    return parsed


def _schemas(values: Any, folder: Path) -> Any:
    """Read the schemas that are given as files, relative to `folder`. Each is named after its file."""
    if isinstance(values, str):
        values = [values]
    if isinstance(values, list) and any(isinstance(value, str) for value in values):
        files = [value for value in values if isinstance(value, str)]
        stems = {file: Path(file).stem for file in files}
        named = {}
        for number, value in enumerate(values, 1):
            if not isinstance(value, str):
                named["none" if value is None else f"#{number}"] = value
            elif list(stems.values()).count(stems[value]) == 1:
                named[stems[value]] = _read_schema(folder / value)
            else:
                named[value] = _read_schema(folder / value)
        return Named(named)
    if isinstance(values, dict) and all(value is None or _names_a_file(value) for value in values.values()):
        return {name: value and _read_schema(folder / value) for name, value in values.items()}
    return values


def _names_a_file(value: Any) -> bool:
    """Whether a value is a schema's file name, and not a part of a schema such as "object" or its draft's URL."""
    return isinstance(value, str) and value.endswith((".json", ".yaml", ".yml")) and "://" not in value


def _read_schema(file: Path) -> Any:
    file = file.expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"json_schema takes the name of a schema's file, or none, and there is no file {file}")
    try:
        return coerce("json_schema", _document(file))
    except ValueError as error:
        raise ValueError(f"{file.name}: {error}") from None


def parse_setting(text: str) -> dict[str, Any]:
    """One value for each parameter, in any form that a space may take."""
    grids = parse_space(text)
    if len(grids) > 1:
        raise ValueError(f"a setting is one set of values, and {text!r} holds {len(grids)}")
    setting = grids[0]
    for name, values in setting.items():
        if isinstance(values, list) and len(values) == 1 and not _is_a_list_itself(name, values[0]):
            setting[name] = values[0]
    return setting


def _name(name: Any) -> str:
    return str(name).strip().lower().replace("-", "_")


def _is_a_list_itself(name: str, first: Any) -> bool:
    return (
        (name == "choices" and isinstance(first, str))
        or name == "stop_strings"
        or (name == "shots" and isinstance(first, dict))
    )


def parse_requirements(texts: Iterable[str]) -> dict[str, list[str]]:
    """Texts such as "cut_off<=0.05 new_tokens<30", as `require=` takes them."""
    require: dict[str, list[str]] = {}
    for text in texts:
        before, *parts = REQUIREMENT.split(text)
        if before.strip() or not parts:
            raise ValueError(f"--require takes requirements such as 'cut_off<=0.05', in quotes, got {text!r}")
        for column, requirement in zip(parts[::2], parts[1::2], strict=True):
            require.setdefault(column, []).append(requirement.strip(" ,;"))
    requirements.parse(require)
    return require


def _axis(name: str, values: Any) -> Any:
    if name in NAMED_AXES:
        return values
    match = isinstance(values, str) and RANGE.fullmatch(values.strip())
    if match:
        return Range(float(match[1]), float(match[2]))
    if isinstance(values, dict) and {"low", "high"} <= values.keys() <= {"low", "high", "log"}:
        return Range(**values)
    return values


def _axes(text: str) -> dict[str, Any]:
    """Parse `name=a,b other=c`. A name and an equals sign begin an axis, except inside quotes."""
    text = text.strip()
    heads = list(AXIS.finditer(QUOTED.sub(lambda match: '"' * len(match[0]), text)))
    ends = [*(head.start() for head in heads[1:]), len(text)]
    return unique_keys([(h[1], _values(_name(h[1]), text[h.end() : end])) for h, end in zip(heads, ends, strict=True)])


def _values(name: str, text: str) -> Any:
    if text.startswith("[") or (text.startswith("{") and name in ("chat_options", "json_schema")):
        return _json(text)
    if name in ("template", "system"):
        if text.startswith(("'", '"')) or re.match(r"\{\s*[\"']?\w+[\"']?\s*:", text):
            values = json5.loads(f"[{text}]")
            return values[0] if isinstance(values[0], dict) else values
        if "," in text:
            raise ValueError(
                f'a comma may be part of a {name}, so put each in quotes: {name}="one {{input}}","another"'
            )
        text = text.replace(r"\n", "\n")
    if RANGE.fullmatch(text):
        return text
    words = [word.strip() for word in text.split(",") if word.strip()]
    return [None if word.lower() in ("none", "null") else word for word in words]


class _Yaml(yaml.SafeLoader):
    """Refuses a repeated key, which would silently drop an axis, and aliases, which can expand without bound."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return unique_keys(self.construct_pairs(node, deep=True))

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise ValueError("YAML aliases (*name) are not read; write the values out")
        return super().compose_node(parent, index)


def _document(file: Path) -> Any:
    """Read a TOML, YAML or JSON file. JSON may have comments, single quotes and trailing commas."""
    text = read_text(file)
    if file.suffix.lower() == ".toml":
        return tomllib.loads(text)
    if file.suffix.lower() not in (".yaml", ".yml"):
        return _json(text)
    try:
        return yaml.load(text.expandtabs(2), _Yaml)
    except yaml.YAMLError as error:
        raise ValueError(f"it is not valid YAML: {error}") from None


def _json(text: str) -> Any:
    data, error, _ = json5.parse(text, allow_duplicate_keys=False)
    if error:
        raise ValueError(f"it is not valid JSON, and no .yaml or .toml file: {error.replace('<string>:', 'line ')}")
    return data
