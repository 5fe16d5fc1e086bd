"""What a run of `tune` keeps beside what any sweep does."""

from dataclasses import dataclass, field
from typing import Any

from .rows import Row


@dataclass
class TuneRecord:
    task: str | None = None  # its name, if that was recorded
    labels: list[str] = field(default_factory=list)  # that the output constraint allows
    public_names: list[str] = field(default_factory=list)  # the labels or fields that recur, which an export may name
    set_the_length: bool = False  # nothing else did, so the baseline got an ample one
    stages: list[dict[str, Any]] = field(default_factory=list)  # each one's name, leader and gain
    unfinished: list[str] = field(default_factory=list)  # the stages for which the time did not suffice
    proposed: dict[str, int] = field(default_factory=dict)  # templates that the model wrote, from so many examples
    no_model: dict[str, list[Row]] = field(default_factory=dict)  # each such baseline's rows for the verdict
