"""A metric's score over many groups, and its gain. That is a mean, or for a corpus metric the score of summed counts.

A table of scores has a row for each group and a column for each metric. A corpus metric has one per statistic too.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..common.messages import with_remarks
from ..metrics import Metric
from ..metrics.corpus import FOR_ONE_EXAMPLE, corpus_score, statistics_column
from . import bootstrap, stats

STATISTIC = re.compile(rf"{statistics_column('(.*)')} \d+")
INCIDENTAL = re.compile(r"^nrefs:\w+|\|version:[\w.]+$")


class MetricSpec(NamedTuple):
    """What a finished run knows of a metric."""

    name: str
    lower_is_better: bool = False
    kind: str = "built-in"
    signature: str = ""  # sacrebleu's, or a judge's model and question
    corpus: Mapping[str, Any] | None = None  # the arguments of `corpus_score`

    @classmethod
    def of(cls, metric: Metric) -> "MetricSpec":
        corpus = metric.corpus.to_dict() if metric.corpus else None
        return cls(metric.name, metric.lower_is_better, metric.kind, metric.signature, corpus)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value not in ("", None)}

    def scores_as(self, other: "MetricSpec") -> bool:
        """Whether the scores of the two can be compared. Neither sacrebleu's version nor the references count."""
        ours, theirs = (each._replace(signature=INCIDENTAL.sub("", each.signature)) for each in (self, other))
        return ours == theirs

    @property
    def is_a_share(self) -> bool:
        return self.kind in ("built-in", "judge")

    @property
    def sign(self) -> int:
        """1 or -1. Times this, a higher score is always better."""
        return -1 if self.lower_is_better else 1

    def largest_win(self, scores: Any) -> float:
        """How large a win on one example could be, for when none was seen."""
        if self.is_a_share:
            return 1.0
        return float(abs(scores).max()) or 1.0

    @property
    def widest_gain(self) -> float:
        if self.is_a_share:
            return 1.0
        return 100.0 if self.kind == "sacrebleu" else math.inf

    @property
    def for_one_example(self) -> "MetricSpec":
        """The metric that scores a single output, which for a corpus metric has another name."""
        if not self.corpus:
            return self
        return self._replace(name=FOR_ONE_EXAMPLE[self.corpus["name"]])

    @property
    def label(self) -> str:
        remarks = []
        if self.kind == "evaluate":
            remarks.append("mean of examples")
        if self.lower_is_better:
            remarks.append("lower is better")
        return with_remarks(self.name, remarks)


class Gain(NamedTuple):
    """A setting's gain over a baseline. A positive one is good."""

    score: float
    baseline_score: float
    gain: float
    by_group: np.ndarray  # whose mean is the gain


def spread_statistics(rows: pd.DataFrame, metric: MetricSpec) -> pd.DataFrame:
    """A column for each of the statistics that these generations keep as a list."""
    name = statistics_column(metric.name)
    return pd.DataFrame(rows[name].tolist(), rows.index).add_prefix(f"{name} ")


def combined(table: pd.DataFrame, keys: Any, sort: bool = True) -> pd.DataFrame:
    """A row for each key, with the means of the scores and the sums of the statistics."""
    groups = table.groupby(keys, sort=sort)
    result = groups.mean()
    summed = [name for name in table if STATISTIC.fullmatch(name)]
    if summed:
        result[summed] = groups[summed].sum()
    return result


def score_of(metric: MetricSpec, table: Any) -> float:
    if not metric.corpus:
        return float(table[metric.name].mean())
    return corpus_score(**metric.corpus).score(_statistics(metric, table).sum(axis=0))


def interval_of(metric: MetricSpec, table: Any) -> stats.Interval:
    if not metric.corpus:
        return stats.mean_interval(table[metric.name], bounded=metric.is_a_share)
    return bootstrap.interval(corpus_score(**metric.corpus).score, _statistics(metric, table))


def gain_of(metric: MetricSpec, tested: pd.DataFrame, baseline: pd.DataFrame) -> Gain:
    score = score_of(metric, tested)
    baseline_score = score_of(metric, baseline)
    if not metric.corpus:
        gains = metric.sign * (tested[metric.name].to_numpy() - baseline[metric.name].to_numpy())
        return Gain(score, baseline_score, float(gains.mean()), gains)
    scorer = corpus_score(**metric.corpus).score
    shares = bootstrap.shares(scorer, _statistics(metric, tested), _statistics(metric, baseline))
    return Gain(score, baseline_score, metric.sign * (score - baseline_score), metric.sign * shares)


def gain_interval(
    metric: MetricSpec, tested: pd.DataFrame, baseline: pd.DataFrame, critical: float | None = None
) -> stats.Interval:
    """The gain's 95% confidence interval. `critical` makes it simultaneous, which a corpus metric's cannot be."""
    gains = gain_of(metric, tested, baseline).by_group
    student = stats.paired_interval(gains, metric.largest_win(baseline[metric.name]), critical)
    if not metric.corpus:
        return _within_reach(metric, student)
    scorer = corpus_score(**metric.corpus).score
    ends = bootstrap.paired_interval(scorer, _statistics(metric, tested), _statistics(metric, baseline))
    low, high = sorted(metric.sign * end for end in ends)
    if np.count_nonzero(gains) < bootstrap.FEWEST_DIFFERENCES:
        return _within_reach(metric, (min(low, student[0]), max(high, student[1])))
    return low, high


def _within_reach(metric: MetricSpec, interval: stats.Interval) -> stats.Interval:
    low, high = interval
    return max(low, -metric.widest_gain), min(high, metric.widest_gain)


def _statistics(metric: MetricSpec, table: Any) -> np.ndarray:
    """A corpus metric's counts, as [groups, statistics]."""
    matches = [STATISTIC.fullmatch(name) for name in table]
    return np.column_stack([table[match[0]] for match in matches if match and match[1] == metric.name])
