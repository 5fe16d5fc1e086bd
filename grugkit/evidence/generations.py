"""A run's scored generations as a table, and their means for each example and each independent group."""

import functools
from collections.abc import Sequence

import pandas as pd

from ..examples.sameness import Example
from ..examples.splits import TUNING
from . import stats
from .rows import BASELINE, COUNTS, SHARES, Row
from .scores import MetricSpec, combined, spread_statistics


class Generations:
    """An immutable table of rows. A group, such as an example with its copies, counts as one observation."""

    def __init__(self, rows: Sequence[Row], examples: Sequence[Example], metrics: Sequence[MetricSpec]) -> None:
        self.metrics = metrics
        self.group_of = {example.id: example.group for example in examples}
        self.frame = pd.DataFrame(rows)
        self.frame["seed"] = self.frame["seed"].astype("Int64")
        if self.frame["prompt_tokens"].hasnans:
            self.frame["prompt_tokens"] = self.frame["prompt_tokens"].astype("Int64")

    def of(self, split: str, number: int | None = None) -> pd.DataFrame:
        """The rows of a split, under all settings or under one."""
        rows = self.frame[self.frame["split"] == split]
        if number is None:
            return rows
        return rows[rows["setting"] == number]

    def example_means(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The means over each example's samples, indexed by setting and id."""
        rows = rows.assign(cut_off=rows["finish_reason"] == "length")
        columns = [metric.name for metric in self.metrics]
        columns += [name for name in (*COUNTS, *SHARES) if name in rows and name not in columns]
        statistics = [spread_statistics(rows, metric) for metric in self.metrics if metric.corpus]
        table = pd.concat([rows[columns], *statistics], axis=1).astype(float)
        return combined(table, [rows["setting"], rows["id"]], sort=False)

    def group_means(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The means over each group's examples, indexed by setting and group."""
        by_example = self.example_means(rows)
        groups = by_example.index.get_level_values("id").map(self.group_of)
        return combined(by_example, [by_example.index.get_level_values("setting"), groups.rename("group")])

    def score_matrix(self, metric: MetricSpec, rows: pd.DataFrame) -> pd.DataFrame:
        """The scores as [groups, settings], signed so that higher is better."""
        return metric.sign * self.group_means(rows)[metric.name].unstack("setting")

    @functools.cached_property
    def critical_value(self) -> float:
        """The multiple of the standard error for simultaneous confidence intervals of all settings' gains."""
        scores = self.group_means(self.of(TUNING))[self.metrics[0].name].unstack("setting")
        gains = scores.sub(scores[BASELINE], axis=0).fillna(0)  # a setting has no score for its shots
        return stats.max_t_critical_value(gains)
