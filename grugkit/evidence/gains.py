"""The gains of many pairs of settings on the tuning examples, for which `paired_scores` would be slow."""

import numpy as np

from ..examples.splits import TUNING
from .run import Run
from .scores import MetricSpec, score_of


class TuningGains:
    def __init__(self, run: Run, metric: MetricSpec) -> None:
        self.metric = metric
        means = run.generations.group_means(run.generations.of(TUNING))
        columns = list(means) if metric.corpus else [metric.name]
        self.columns = {name: means[name].unstack("setting") for name in columns}  # each [groups, settings]

    def __call__(self, number: int, over: int) -> float:
        """The gain of one setting over another, on the groups that both ran on. In a race those are not all."""
        ours, theirs = (self._of(each) for each in (number, over))
        shared = ~np.isnan(ours[self.metric.name] + theirs[self.metric.name])
        ours, theirs = ({name: values[shared] for name, values in each.items()} for each in (ours, theirs))
        if self.metric.corpus:
            return self.metric.sign * (score_of(self.metric, ours) - score_of(self.metric, theirs))
        return self.metric.sign * float((ours[self.metric.name] - theirs[self.metric.name]).mean())

    def _of(self, number: int) -> dict[str, np.ndarray]:
        return {name: table[number].to_numpy() for name, table in self.columns.items()}
