"""Scoring generations: each distinct text once, in batches, and from the store where a metric has a version."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..backends.backend import Task
from ..common.fingerprints import fingerprint
from ..evidence.rows import Row
from ..metrics import BATCH, Metric
from ..metrics.builtins import SAMPLES
from ..metrics.corpus import statistics_column
from .store import Store

Examples = Mapping[Any, Mapping[str, Any]]  # the columns of each, by its id


class Scorer:
    """Scores rows by a run's metrics."""

    def __init__(self, metrics: Sequence[Metric], store: Store, samples: int) -> None:
        self.metrics = metrics
        self.store = store
        self.samples = samples

    def __call__(self, rows: Sequence[Row], examples: Examples) -> list[Row]:
        """The rows with their scores. They must hold all samples of an example under a setting, or none."""
        scored = [dict(row) for row in rows]
        same_output = defaultdict(list)  # settings often agree
        same_setting = defaultdict(list)
        for row in scored:
            same_output[row["id"], row["output"], row["finish_reason"], row["new_tokens"]].append(row)
            same_setting[row["id"], row["setting"]].append(row)

        texts = []
        shown = []  # to the metric: the example's columns, and how the generation ended
        for example_id, output, finish_reason, new_tokens in same_output:
            texts.append(output)
            shown.append({"finish_reason": finish_reason, "new_tokens": new_tokens, **examples[example_id]})

        for metric in self.metrics:
            if metric.across_samples:
                groups = list(same_setting.values())
                scores = [self._score_samples(metric, group, examples[group[0]["id"]]) for group in groups]
            else:
                groups = list(same_output.values())
                scores = self._score_texts(metric, texts, shown)
            for group, score in zip(groups, scores, strict=True):
                values = _columns_of(metric, score, group[0]["output"], examples[group[0]["id"]])
                for row in group:
                    row.update(values)
            if metric.pass_at:
                for group in same_setting.values():
                    _score_pass_at(metric, group)
        return scored

    def _score_samples(self, metric: Metric, rows: list[Row], example: Mapping[str, Any]) -> float:
        """Score an example's samples together. A setting that does not sample ran once, so its text is repeated."""
        texts = [row["output"] for row in rows] * max(self.samples // len(rows), 1)
        return metric(texts[0], {**example, SAMPLES: texts})

    def _score_texts(self, metric: Metric, texts: list[str], examples: list[dict[str, Any]]) -> list[float]:
        keys: Sequence[Any] = range(len(texts))
        scores = {}
        stored_as = metric.stored_as
        if stored_as:
            keys = [fingerprint(stored_as, text, example) for text, example in zip(texts, examples, strict=True)]
            scores = self.store.scores(keys)
        missing = [index for index, key in enumerate(keys) if key not in scores]
        size = min(_batch_size(metric), len(texts) or 1)
        for start in range(0, len(missing), size):
            batch = missing[start : start + size]
            values = metric.batch([texts[index] for index in batch], [examples[index] for index in batch])
            new = {keys[index]: value for index, value in zip(batch, values, strict=True)}
            if stored_as:
                self.store.add_scores(new)
            scores |= new
        return [scores[key] for key in keys]


def _batch_size(metric: Metric) -> int:
    """How many texts to score at once. A judge gets all, when generating has ended and freed its memory."""
    if metric.judge:
        return sys.maxsize
    return BATCH if metric.batched else 1


def _columns_of(metric: Metric, score: float, output: str, example: Mapping[str, Any]) -> Row:
    columns: Row = {metric.name: score}
    if metric.answer_column:
        columns[metric.answer_column] = metric.answer(output, example)
    if metric.corpus:
        columns[statistics_column(metric.name)] = metric.corpus.statistics(output, example["references"])
    return columns


def _score_pass_at(metric: Metric, samples: list[Row]) -> None:
    """Give each sample its example's pass@k. A setting that does not sample ran once, so its score is repeated."""
    scores = [row[metric.name] for row in samples]
    if samples[0]["seed"] is None:
        scores *= metric.pass_at or 1
    chance = metric.chance_to_pass(scores)
    for row in samples:
        row[metric.name] = chance


class ScoreBuffer:
    """Holds rows until their example is complete and there are enough for a batch. It also knows the leader so far."""

    def __init__(self, scorer: Scorer, numbers: Sequence[int], label: Callable[[int], str]) -> None:
        """`numbers` holds the setting's number for each generation of one example."""
        self._scorer = scorer
        self._label = label
        self._rows_per_example = len(numbers)
        self._samples = Counter(numbers)
        self._batch_size = max(map(_batch_size, scorer.metrics))
        self._incomplete: dict[Any, dict[Task, Row]] = defaultdict(dict)  # by example
        self._complete: dict[Task, Row] = {}
        self._scored: dict[Task, Row] = {}
        self._failure: ValueError | None = None
        self._distinct_texts = 0  # among the complete ones
        self._totals: dict[int, Any] = dict.fromkeys(numbers, 0.0)  # of the first metric or its statistics, by setting
        self._scored_examples = 0

    def add(self, task: Task, row: Row) -> bool:
        """Take a row, and return whether a batch was scored."""
        rows = self._incomplete[row["id"]]
        rows[task] = row
        if len(rows) == self._rows_per_example:
            self._complete |= self._incomplete.pop(row["id"])
            self._distinct_texts += len({each["output"] for each in rows.values()})
        if self._distinct_texts < self._batch_size or self._failure:
            return False
        try:
            self._score_complete()
        except ValueError as error:
            self._failure = error
        return True

    def finish(self) -> dict[Task, Row]:
        """The scored rows of the complete examples since the last call. A metric's failure is raised only here."""
        if self._failure:
            raise self._failure
        self._score_complete()
        scored = self._scored
        self._scored = {}
        return scored

    def _score_complete(self) -> None:
        examples = {row["id"]: task.example for task, row in self._complete.items()}
        rows = self._scorer(list(self._complete.values()), examples)
        metric = self._scorer.metrics[0]
        for row in rows:
            if metric.corpus:
                self._totals[row["setting"]] += np.array(row[statistics_column(metric.name)])
            else:
                self._totals[row["setting"]] += row[metric.name] / self._samples[row["setting"]]
        self._scored |= dict(zip(self._complete, rows, strict=True))
        self._scored_examples += len(examples)
        self._complete = {}
        self._distinct_texts = 0

    def leader(self) -> str:
        """The leading setting and its score, for the progress bar."""
        if not self._scored_examples or len(self._totals) < 2:
            return ""
        metric = self._scorer.metrics[0]
        if metric.corpus:
            scores = {number: metric.corpus.score(total) for number, total in self._totals.items()}
        else:
            scores = {number: total / self._scored_examples for number, total in self._totals.items()}
        best = min if metric.lower_is_better else max
        number = best(scores, key=lambda number: scores[number])
        return f"leader: {self._label(number)} ({scores[number]:.3f})"
