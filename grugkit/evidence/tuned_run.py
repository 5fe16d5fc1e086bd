"""A run of `tune`: all that a sweep keeps, and the task, the stages and the no-model baselines."""

import functools
from dataclasses import dataclass, field, fields
from typing import Any

from ..space import ChangeLabels, Labels
from .rows import Row
from .run import Run


@dataclass
class TunedRun(Run):
    task: str | None = None  # its name, if that was recorded
    allowed_labels: list[str] = field(default_factory=list)  # by the output constraint
    public_names: list[str] = field(default_factory=list)  # the labels or fields that recur, which an export may name
    set_the_length: bool = False  # nothing else set the baseline's max_new_tokens
    stages: list[dict[str, Any]] = field(default_factory=list)  # each one's name, leader and gain
    unfinished: list[str] = field(default_factory=list)  # the stages for which the time did not suffice
    proposed: dict[str, int] = field(default_factory=dict)  # templates that the model wrote, from so many examples
    no_model: dict[str, list[Row]] = field(default_factory=dict)  # each such baseline's rows for the verdict

    @classmethod
    def of(cls, run: Run, **own: Any) -> "TunedRun":
        return cls(**{each.name: getattr(run, each.name) for each in fields(run)}, **own)

    def examples_quoted_by(self, template: Any) -> int:
        return self.proposed.get(template, 0)

    @functools.cached_property
    def labels(self) -> Labels:
        noun = "allowed label" if self.task in (None, "classification") else "allowed answer"
        return ChangeLabels(self.settings, self.names, noun)
