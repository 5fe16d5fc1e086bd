"""What a setting is called in a table, a figure or a sentence."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import pandas as pd

from ..common.messages import count
from ..profiles.parameters import LIBRARY, OFF, WHOLE_NUMBERS, is_active
from ..serving.handler import Setting
from .names import NAMED_AXES, OUTPUT_CONSTRAINTS, Names, name_of
from .prompts import PROMPT_AXES

RUN = "run"  # the axis that tells several runs apart, when they are compared as one
LONGEST = 40  # characters of a text that has no name


def varying(settings: Sequence[Setting]) -> list[str]:
    """The parameters that take more than one value where they are active."""
    names = dict.fromkeys(name for setting in settings for name in setting)

    def values(name: str) -> set[str]:
        return {repr(s.get(name, OFF.get(name))) for s in settings if is_active(name, s)}

    return [name for name in names if len(values(name)) > 1]


def describe(setting: Setting, shown: Collection[str]) -> str:
    """A short label: the decoding mode, and the values of the parameters in `shown`."""
    parts = []
    if setting["num_beams"] > 1:
        parts.append(f"{setting['num_beams']} beams")
    if setting["do_sample"]:
        parts.append(f"temperature {setting['temperature']:g}")
    if not parts:
        parts.append("greedy")
    if "select" in setting:
        parts.append(f"{setting['select']} of {setting['candidates']}")
    if setting.get("calibrate"):
        parts = ["calibrated"]
    said = ("calibrate", "do_sample", "num_beams", "temperature", "candidates", "select", RUN, *NAMED_AXES)
    for name, value in setting.items():
        if name == "thinking_budget" and value is None:
            continue
        if name in shown and name not in said:
            parts.append(f"{name} {value}")
    return ", ".join(parts)


class Labels:
    """Labels that tell these settings apart."""

    def __init__(self, settings: Sequence[Setting], names: Names) -> None:
        self.varied = varying(settings)
        self.names = names
        self._values = {}  # the distinct ones of each axis that can have names, as text
        for axis in NAMED_AXES:
            values = [setting[axis] for setting in settings if axis in setting]
            if axis in OUTPUT_CONSTRAINTS:
                values = [value for value in values if value is not None]
            self._values[axis] = list(dict.fromkeys(map(repr, values)))

    def __call__(self, setting: Setting) -> str:
        parts = [self._phrase(axis, setting[axis]) for axis in PROMPT_AXES if axis in setting and axis in self.varied]
        parts += [self._phrase(axis, setting.get(axis)) for axis in OUTPUT_CONSTRAINTS if axis in self.varied]
        if setting.get("nearest_shots") and "0 shots" in parts:
            parts.remove("0 shots")
        label = ", ".join([*filter(None, parts), describe(setting, self.varied)])
        if RUN in setting:
            return f"{setting[RUN]}: {label}"
        return label

    def _name(self, axis: str, value: Any) -> str | None:
        return name_of(axis, value, self.names)

    def _number(self, axis: str, value: Any) -> str:
        return f"#{[*self._values[axis], repr(value)].index(repr(value)) + 1}"

    def cell(self, axis: str, value: Any) -> Any:
        """A value for a table: the user's name for it, or else the value as one number or text."""
        if axis == "calibrate":
            return bool(value)
        if axis not in NAMED_AXES:
            return value
        name = self._name(axis, value)
        if name is not None:
            return name
        if isinstance(value, list):
            return f"{self._number(axis, value)} ({count(len(value), 'text' if axis == 'choices' else 'example')})"
        if isinstance(value, dict):
            return json.dumps(value, ensure_ascii=False)
        return value

    def table(self, settings: Sequence[Setting]) -> pd.DataFrame:
        """A column per parameter, empty where it is inactive."""
        # Having no constraint may have a name too.
        named_constraints = [axis for axis in OUTPUT_CONSTRAINTS if axis in self.names]
        settings = [each | {axis: each.get(axis) for axis in named_constraints} for each in settings]
        frame = pd.DataFrame([{name: self.cell(name, value) for name, value in each.items()} for each in settings])
        whole = [name for name in frame if name in WHOLE_NUMBERS and frame[name].hasnans]
        return frame.astype(dict.fromkeys(whole, "Int64"))

    def short(self, axis: str, value: Any) -> str:
        """A value for a label. Long texts often begin alike, so a truncated one gets a number."""
        text = str(self.cell(axis, value))
        if axis not in NAMED_AXES or self._name(axis, value) is not None:
            return text
        if axis == "json_schema" and value is not None:  # its first words would not tell it from others
            return self._number(axis, value)
        if isinstance(value, str):
            text = repr(text)
        if len(text) <= LONGEST:
            return text
        return f"{self._number(axis, value)} {text[: LONGEST - 5]}…"

    def _phrase(self, axis: str, value: Any) -> str:
        if axis == "shots" and isinstance(value, int) and self._name(axis, value) is None:
            return count(value, "shot")
        if axis == "nearest_shots":
            return count(value, "nearest shot") if value else ""
        if axis == "choices" and value is None:
            return ""
        if axis == "choices" and len(self._values[axis]) == 1:
            return count(len(value), "choice")
        if axis == "json_schema" and value is None:
            return "no schema"
        if axis == "json_schema":
            return f"schema {self.short(axis, value)}"
        return f"{axis} {self.short(axis, value)}"


class ChangeLabels(Labels):
    """Labels in plain words for what `tune` tries. Each says how a setting differs from the first, the baseline."""

    def __init__(self, settings: Sequence[Setting], names: Names, choice_noun: str) -> None:
        super().__init__(settings, names)
        self.baseline = settings[0]
        self.choice_noun = choice_noun

    def __call__(self, setting: Setting) -> str:
        changed = [name for name in setting | self.baseline if setting.get(name) != self.baseline.get(name)]
        if not changed:
            return f"as served, {describe(setting, ())}"
        named = [
            name for name in (*PROMPT_AXES, *OUTPUT_CONSTRAINTS, "thinking_budget", "stop_strings") if name in changed
        ]
        parts = [self._change(name, setting) for name in named]
        others = [name for name in changed if name not in named and name in setting]
        shown = [name for name in others if name in self.baseline or setting[name] != LIBRARY.get(name)]
        as_before = describe(self.baseline, ()).split(", ")
        parts += [part for part in describe(setting, shown).split(", ") if part not in as_before]
        if "calibrate" in changed and setting.get("calibrate"):
            parts.append("calibrated")
        return ", ".join(dict.fromkeys(filter(None, parts)))

    def _change(self, name: str, setting: Setting) -> str:
        value: Any = setting.get(name)
        before = self.baseline.get(name)
        if name in ("shots", "nearest_shots") and not (setting.get("shots") or setting.get("nearest_shots")):
            return "no examples"
        if name == "shots":
            number = len(value) if isinstance(value, list) else value
            return count(number, "fixed example") if number else ""
        if name == "nearest_shots":
            return count(value, "nearest example") if value else ""
        if not value and value != 0:
            return f"no {name}"
        if name == "pool_rows":
            return f"a pool of {value:,}"
        if name == "template" and "instruction" in (self._name(name, value) or ""):
            return str(self._name(name, value))
        if name == "template" and before and str(value).startswith(before):
            return f"prompt ends in {str(value).removeprefix(before).strip()!r}"
        if name == "chat_options":
            new = {option: each for option, each in dict(value).items() if (before or {}).get(option) != each}
            return ", ".join(_chat_option(option, each) for option, each in new.items())
        if name == "choices":
            return count(len(value), self.choice_noun)
        if name == "json_schema" and len(self._values[name]) == 1:
            return "JSON schema"
        if name == "stop_strings":
            return f"stops at {' or '.join(map(repr, value))}"
        return f"{name} {self.short(name, value)}"


def _chat_option(name: str, value: Any) -> str:
    if "think" in name and value is False:
        return "thinking off"
    return f"{name} {value}"
