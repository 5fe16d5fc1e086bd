"""Scoring generations as they come, and knowing which setting leads."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ..backends.protocol import Generation, Task
from ..examples.splits import Example
from ..metrics import Metric
from ..serving.parameters import Setting
from ..space import describe, varying


class Tally:
    def __init__(self, metrics: Sequence[Metric], settings: Mapping[int, Setting], draws: Sequence[int]) -> None:
        """`draws` holds the setting's number for each generation of one example."""
        self.metrics, self.settings, self.draws = metrics, settings, Counter(draws)
        self.shown, self.size = varying(list(settings.values())), len(draws)
        self._scores: dict[tuple[Any, str], dict[str, float]] = {}
        self._open: dict[Any, list[tuple[int, float]]] = {}
        self._sums = dict.fromkeys(settings, 0.0)  # over the examples that every setting has finished
        self.whole = 0

    def row(self, example: Example, number: int, task: Task, generation: Generation) -> dict[str, Any]:
        if (scored := (example.id, generation.text)) not in self._scores:  # settings often agree
            self._scores[scored] = {metric.name: metric(generation.text, example.columns) for metric in self.metrics}
        self._open.setdefault(example.id, []).append((number, self._scores[scored][self.metrics[0].name]))
        if len(self._open[example.id]) == self.size:
            self.whole += 1
            for each, score in self._open.pop(example.id):
                self._sums[each] += score / self.draws[each]
        return {
            "id": example.id,
            "split": example.split,
            "setting": number,
            "seed": task.seed,
            "output": generation.text,
            "finish_reason": generation.finish_reason,
            "new_tokens": generation.new_tokens,
            **({} if generation.think_cut_off is None else {"think_cut_off": generation.think_cut_off}),
            **self._scores[scored],
        }

    def leader(self) -> str:
        if not self.whole or len(self.settings) < 2:
            return ""
        number = (min if self.metrics[0].lower_is_better else max)(self._sums, key=self._sums.__getitem__)
        return f"leader: {describe(self.settings[number], self.shown)} ({self._sums[number] / self.whole:.3f})"
