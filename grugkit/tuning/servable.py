"""Which of the settings that `tune` would try can be served."""

from collections.abc import Mapping, Sequence
from typing import Any

from .. import space
from ..backends.backend import Backend, Task
from ..evidence.run import Run
from ..examples.sameness import Example
from ..profiles.parameters import OFF
from ..serving.handler import Setting
from . import planning

# What a baseline may set, and what is also tried without.
REMOVABLE = ["no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "repetition_penalty", "min_new_tokens"]
REMOVABLE += ["presence_penalty", "frequency_penalty", "length_penalty"]
NAMES = {  # a change is called after the first of these that it sets
    "calibrate": "calibration",
    "nearest_shots": "nearest examples",
    "shots": "fixed examples",
    "template": "instructions",
    "choices": "allowed answers",
    "json_schema": "a JSON schema",
    "chat_options": "thinking off",
    "thinking_budget": "a thinking budget",
    "stop_strings": "stop strings",
    "candidates": "choosing among samples",
    "num_beams": "beams",
    "repetition_penalty": "a repetition penalty",
    "no_repeat_ngram_size": "a ban on repeats",
    "max_new_tokens": "another length",
}


class Servable:
    """Tells why the model, its profile or the target cannot serve a setting."""

    def __init__(self, backend: Backend, baseline: Mapping[str, Any], target: str) -> None:
        self.backend = backend
        self.baseline = baseline
        self.target = target
        self._reasons: dict[str, str | None] = {}  # by setting
        planning.plan_sweep(backend, [], baseline, target=target)  # the baseline itself must be servable

    def why_not(self, setting: Setting) -> str | None:
        """Why this change of the baseline cannot be served, or None if it can."""
        key = space.key(setting)
        if key not in self._reasons:
            self._reasons[key] = self._reason(setting)
        return self._reasons[key]

    def _reason(self, setting: Setting) -> str | None:
        if not self.backend.builds_prompts and space.prompt_of(setting):
            return "this handler builds its own prompts."
        try:
            plan = planning.plan_sweep(self.backend, as_grid(setting), self.baseline, target=self.target)
            self.backend.check_exportable(plan.widest.settings)
        except (ValueError, ImportError) as error:
            return str(error)
        return None


def why_too_long(backend: Backend, run: Run, setting: Setting, longest: Sequence[Example]) -> str | None:
    """Why the longest inputs do not fit beside the setting's shots and new tokens, or None if they do."""
    try:
        for example in longest:
            task = Task(example.columns, run.with_shots(setting))
            backend.shortens(task)
            if setting.get("calibrate"):
                backend.fallback(task)  # which refuses it under reasoning
    except ValueError as error:
        return str(error)
    return None


def as_grid(change: Setting) -> space.Grid:
    return {name: [value] for name, value in change.items()}


def name_of(change: Setting) -> str:
    for name, words in NAMES.items():
        is_off = change.get(name) in (None, OFF.get(name)) or (name.endswith("shots") and not change[name])
        if not is_off:
            return words
    if change.keys() <= set(REMOVABLE):
        return f"no {', '.join(change)}"
    return "greedy decoding"
