"""The table that ranks a run's settings."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..serving.handler import Setting
from . import requirements
from .generations import Generations
from .rows import BASELINE, SHARES
from .scores import MetricSpec, interval_of, score_of


class RankedSetting(NamedTuple):
    """What the ranking needs of a setting, beside its generations."""

    setting: Setting
    needs_examples: bool  # of the user's, in its export
    columns: Mapping[str, Any]  # further ones for the table


def ranked(
    generations: Generations,
    split: str,
    settings: Sequence[RankedSetting],
    required: list[requirements.Requirement],
    ties_by: Sequence[str],
) -> pd.DataFrame:
    """A row for each setting that ran on this split, best first."""
    rows = generations.of(split)
    examples = rows.groupby("setting")["id"].nunique().to_dict()
    means = generations.group_means(rows)
    columns = {name: means[name].to_numpy() for name in means}
    summaries = []
    for number, indices in means.groupby("setting").indices.items():
        own = {name: values[indices] for name, values in columns.items()}
        summary = {"setting": number, **_scores(generations.metrics, own), **settings[number].columns}
        summary |= {"examples": examples[number], "baseline": number == BASELINE}
        if required:
            values = summary | requirements.parameter_values(required, settings[number].setting)
            summary["meets"] = not requirements.violations(required, values)
        summaries.append(summary)

    def rank(summary: Mapping[str, Any]) -> tuple:
        """Settings that a race dropped saw other examples, so they rank below all that finished."""
        metric = generations.metrics[0]
        score = round(metric.sign * summary[metric.name], 12)
        values = {**summary, "needs_examples": settings[summary["setting"]].needs_examples}
        ties = [values[name] for name in ties_by]
        return -summary["examples"], not summary.get("meets"), -score, ties, summary["setting"]

    return pd.DataFrame(sorted(summaries, key=rank))


def _scores(metrics: Sequence[MetricSpec], columns: Mapping[str, np.ndarray]) -> dict[str, Any]:
    scores: dict[str, Any] = {}
    for metric in metrics:
        low, high = interval_of(metric, columns)
        scores[metric.name] = score_of(metric, columns)
        scores[f"{metric.name}_low"] = low
        scores[f"{metric.name}_high"] = high
    scores |= {name: columns[name].mean() for name in ("new_tokens", *SHARES) if name in columns}
    return scores | {name: columns[name].mean() for name in ("cost", "prompt_tokens", "decoded_tokens")}
