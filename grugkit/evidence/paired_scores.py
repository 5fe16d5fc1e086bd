"""Two settings' scores on the same examples. Every verdict, table and figure that compares two settings starts here."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..examples.sameness import Example
from .rows import BASELINE
from .run import Run
from .scores import MetricSpec, combined


class Paired(NamedTuple):
    examples: list[Example]
    tested: pd.DataFrame  # a row for each example, by its id: each metric, new_tokens and cut_off, over its samples
    baseline: pd.DataFrame
    rows: pd.DataFrame  # the generations that these are the means of
    server: str | None  # where they ran, if that was not where the sweep ran

    def gains(self, metric: MetricSpec) -> pd.Series:
        """Each example's gain, by its own score even under a corpus metric. A positive gain is good."""
        return metric.sign * (self.tested[metric.name] - self.baseline[metric.name])

    def only(self, ids: Collection[Any]) -> "Paired":
        examples = [example for example in self.examples if example.id in ids]
        kept = [example.id for example in examples]
        rows = self.rows[self.rows["id"].isin(kept)]
        return Paired(examples, self.tested.loc[kept], self.baseline.loc[kept], rows, self.server)

    def by_group(self, positions: Sequence[int] | None = None) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Both settings' means for each group, over all examples or those at these positions."""
        positions = list(range(len(self.examples)) if positions is None else positions)
        groups = np.array([self.examples[position].group for position in positions], dtype=object)
        return combined(self.tested.iloc[positions], groups), combined(self.baseline.iloc[positions], groups)


def paired_scores(run: Run, tested: int, baseline: int, split: str | None) -> Paired:
    """Pair two settings on the examples of `split` (or of both) that both ran on and that neither has as a shot.

    If a setting was confirmed against the run's baseline on a server, the server's rows count for that pair.
    """
    server = None
    confirmed = tested if baseline == BASELINE else baseline
    if BASELINE in (tested, baseline) and confirmed in run.server_results and split == run.verdict_split:
        server = run.server_results[confirmed].on
        run = run.for_verdict(confirmed)
    rows = run.generations.frame if split is None else run.generations.of(split)
    rows = rows[rows["setting"].isin([tested, baseline])]
    means = run.generations.example_means(rows)
    numbers = means.index.get_level_values("setting")
    ours = means[numbers == tested].droplevel("setting")
    theirs = means[numbers == baseline].droplevel("setting")
    examples = run.scorable([run.settings[tested], run.settings[baseline]])
    return Paired(examples, ours, theirs, rows, server).only(set(ours.index) & set(theirs.index))
