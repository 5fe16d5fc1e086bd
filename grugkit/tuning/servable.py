"""Which of the changes that `tune` would try can be served."""

from collections.abc import Sequence

from .. import space
from ..backends.backend import Backend, Task
from ..backends.remote.servers import refuse_what_needs_a_handler
from ..examples.sameness import Example
from ..serving.core import Setting
from ..serving.parameters import OFF
from . import planning
from .stages import Stage

NAMES = {  # a change is called after the first of these that it sets
    "nearest_shots": "nearest shots",
    "shots": "fixed shots",
    "choices": "the labels as choices",
    "json_schema": "a schema",
    "stop_strings": "a stop string",
    "candidates": "choosing among samples",
    "num_beams": "beams",
    "repetition_penalty": "a repetition penalty",
    "no_repeat_ngram_size": "a ban on repeats",
}


class Servable:
    """Leaves out the changes that the model, its profile or the target cannot serve, and keeps the reasons."""

    def __init__(self, backend: Backend, baseline: Setting, target: str, tuning: Sequence[Example]) -> None:
        self.backend = backend
        self.baseline = baseline
        self.target = target
        self.longest_first = sorted(tuning, key=lambda example: -len(str(example.columns["input"])))
        self.reasons: dict[str, str] = {}
        planning.plan_sweep(backend, [], baseline, target=target)  # the baseline itself must be servable

    def part_of(self, stage: Stage) -> Stage:
        changes = [change for change in stage.changes if self._can_serve(change)]
        return stage._replace(changes=changes, wider=[change for change in stage.wider if self._can_serve(change)])

    def notes(self) -> list[str]:
        return [f"It does not try {name}: {reason}" for name, reason in self.reasons.items()]

    def _can_serve(self, change: Setting) -> bool:
        if not self.backend.builds_prompts and space.prompt_of(change):
            self.reasons.setdefault("shots", "this handler builds its own prompts.")
            return False
        try:
            plan = planning.plan_sweep(self.backend, as_grid(change), self.baseline, target=self.target)
            server = self.backend.describe().server
            if server:
                refuse_what_needs_a_handler(server, plan.widest.settings, self.backend.profile)
            if change.get("shots"):
                self._check_fit(plan.widest.settings[-1])
        except (ValueError, ImportError) as error:
            self.reasons.setdefault(name_of(change), str(error))
            return False
        return True

    def _check_fit(self, setting: Setting) -> None:
        """Whichever shots are drawn, they must leave room for the longest input."""
        shots = [example.columns for example in self.longest_first[: setting["shots"]]]
        shots = [shot for shot in shots if shot["references"]]
        self.backend.shortens(Task(self.longest_first[0].columns, setting | {"shots": shots}))


def as_grid(change: Setting) -> space.Grid:
    return {name: [value] for name, value in change.items()}


def name_of(change: Setting) -> str:
    for name, words in NAMES.items():
        if change.get(name) not in (None, 0) and change[name] != OFF.get(name):
            return words
    return "greedy decoding"
