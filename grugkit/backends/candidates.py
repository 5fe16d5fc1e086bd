"""Running a task's candidates as tasks of their own, and selecting among them, for any back end."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..serving.handler_features.best_of import Selection, candidate_seeds, select
from .backend import Generation, Task


class Outcome(NamedTuple):
    """All that a task generated. Most tasks have one candidate."""

    candidates: Sequence[Generation]
    selection: Selection

    @property
    def served(self) -> Generation:
        return self.candidates[self.selection.number]

    @property
    def all_new_tokens(self) -> int:
        return sum(candidate.new_tokens for candidate in self.candidates)


def candidate_tasks(task: Task) -> list[Task]:
    count = task.setting.get("candidates", 1)
    if count == 1:
        return [task]
    if task.seed is None:
        return [replace(task) for _ in range(count)]
    return [replace(task, seed=seed) for seed in candidate_seeds(task.seed, count)]


def outcome_of(task: Task, candidates: Sequence[Generation]) -> Outcome:
    if len(candidates) == 1:
        return Outcome(candidates, Selection(0, 1.0))
    answers = [None if each.think_cut_off else each.text for each in candidates]
    return Outcome(candidates, select(task.setting["select"], answers))
