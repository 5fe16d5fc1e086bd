"""Scoring each example once all its generations have come, and knowing which setting leads."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..backends.protocol import Generation, Task
from ..examples.splits import Example
from ..serving.parameters import Setting
from .scoring import Row, Scorer


class Tally:
    def __init__(
        self, scorer: Scorer, settings: Mapping[int, Setting], draws: Sequence[int], label: Callable[[Setting], str]
    ) -> None:
        """`draws` holds the setting's number for each generation of one example."""
        self.scorer, self.settings, self.label = scorer, settings, label
        self.draws, self.size = Counter(draws), len(draws)
        self._open: dict[Any, list[Row]] = {}
        self._whole: list[Row] = []  # of the examples that wait to be scored
        self._examples: dict[Any, Mapping[str, Any]] = {}
        self._texts = 0  # distinct ones among them
        self._sums = dict.fromkeys(settings, 0.0)
        self.scored = 0  # examples

    def row(self, example: Example, number: int, task: Task, generation: Generation) -> Row:
        """It gets its scores in `score`."""
        row = {
            "id": example.id,
            "split": example.split,
            "setting": number,
            "seed": task.seed,
            "output": generation.text,
            "finish_reason": generation.finish_reason,
            "new_tokens": generation.new_tokens,
            **({} if generation.think_cut_off is None else {"think_cut_off": generation.think_cut_off}),
        }
        self._open.setdefault(example.id, []).append(row)
        if len(self._open[example.id]) == self.size:
            self._texts += len({each["output"] for each in self._open[example.id]})
            self._whole += self._open.pop(example.id)
            self._examples[example.id] = example.columns
        return row

    @property
    def due(self) -> bool:
        return self._texts >= self.scorer.wants

    def score(self) -> None:
        self.scorer(self._whole, self._examples)
        for row in self._whole:
            self._sums[row["setting"]] += row[self.scorer.metrics[0].name] / self.draws[row["setting"]]
        self.scored += len(self._examples)
        self._whole, self._examples, self._texts = [], {}, 0

    def leader(self) -> str:
        if not self.scored or len(self.settings) < 2:
            return ""
        number = (min if self.scorer.metrics[0].lower_is_better else max)(self._sums, key=self._sums.__getitem__)
        return f"leader: {self.label(self.settings[number])} ({self._sums[number] / self.scored:.3f})"
