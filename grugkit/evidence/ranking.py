"""The table that ranks a run's settings, and what is read from it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..common.markup import TextFrame
from ..examples.splits import TUNING
from ..space import RUN
from . import bounds
from .rows import BASELINE, SHARES, slowest_cost
from .scores import interval_of, score_of
from .verdict import ROUNDING

if TYPE_CHECKING:
    from .run import Run


def summary_of(run: "Run", number: int, split: str = TUNING) -> dict[str, Any]:
    table = run.table if split == TUNING else table_of(run, split)
    summary = table[table["setting"] == number].iloc[0].to_dict()
    return summary | bounds.parameter_values(run.bounds, run.settings[number])


def shortfall(run: "Run") -> pd.Series:
    """How far each setting of the table is from meeting the bounds, by its number."""
    table = run.table.set_index("setting")
    required = run.bounds
    values = {number: bounds.parameter_values(required, run.settings[number]) for number in table.index}
    return bounds.shortfall(required, table.assign(**pd.DataFrame(values).T))


def table_of(run: "Run", split: str) -> pd.DataFrame:
    """A row for each setting that ran on this split, best first."""
    rows = run.rows_of(split)
    examples = rows.groupby("setting")["id"].nunique().to_dict()
    means = run.unit_means(rows)
    columns = {name: means[name].to_numpy() for name in means}
    required = run.bounds
    summaries = []
    for number, indices in means.groupby("setting").indices.items():
        summary = _summarise(run, number, {name: values[indices] for name, values in columns.items()})
        summary |= {"examples": examples[number], "baseline": number == BASELINE}
        if required:
            values = summary | bounds.parameter_values(required, run.settings[number])
            summary["meets"] = not bounds.breaches(required, values)
        summaries.append(summary)
    table = pd.DataFrame(sorted(summaries, key=lambda each: _rank(run, each)))
    return TextFrame(pd.concat([table[["setting"]], run.parameters(table["setting"]), table.iloc[:, 1:]], axis=1))


def _summarise(run: "Run", number: int, columns: Mapping[str, np.ndarray]) -> dict[str, Any]:
    summary: dict[str, Any] = {"setting": number}
    for metric in run.metrics:
        low, high = interval_of(metric, columns)
        summary[metric.name] = score_of(metric, columns)
        summary[f"{metric.name}_low"] = low
        summary[f"{metric.name}_high"] = high
    summary |= {name: columns[name].mean() for name in ("new_tokens", *SHARES) if name in columns}
    summary |= {name: columns[name].mean() for name in ("cost", "prompt_tokens", "decoded_tokens")}
    if run.weights:
        summary |= run.weights[run.settings[number][RUN]]
    return summary


def _rank(run: "Run", summary: Mapping[str, Any]) -> tuple:
    """Settings that a race dropped saw other examples, so they rank below all that finished."""
    metric = run.metrics[0]
    score = round(metric.sign * summary[metric.name], 12)
    values = {**summary, "needs_examples": bool(run.rows_picked(run.settings[summary["setting"]]))}
    ties = [values[name] for name in run.ties_by]
    return -summary["examples"], not summary.get("meets"), -score, ties, summary["setting"]


def cheapest(run: "Run", margin: float) -> int:
    """The setting of lowest cost among those that score within `margin` of the best, and cannot be slower than it."""
    if not margin >= 0:
        raise ValueError(f"margin is how much of the score you would give up, so 0 or more, got {margin!r}")
    metric = run.metrics[0]
    scores = metric.sign * run.table[metric.name]
    is_close = scores >= scores.iloc[0] - margin - ROUNDING
    finished = run.table["examples"] == run.table["examples"].max()
    close = run.table[is_close & finished]
    if run.bounds:
        close = close[close["meets"] == close["meets"].iloc[0]]
    slowest = slowest_cost(close["cost"], close["decoded_tokens"])
    close = close[slowest <= slowest.iloc[0]]
    return close.loc[close["cost"].idxmin(), "setting"]


def why_all_tie(run: "Run") -> str | None:
    """Why the tuning examples cannot tell the settings apart, or None if they can."""
    if len(run.table) == 1:
        return None
    rows = run.rows_of(TUNING)
    metric = run.metrics[0].name
    all_zero = (rows[metric] == 0).all()
    if all_zero and run.tuned and run.tuned.unfinished:
        return f"the settings that there was time for all scored 0 on {metric}, so there is no winner."
    if (rows.groupby("id")["output"].nunique() == 1).all():
        reason = "every setting gave the same outputs"
        if all_zero:
            reason += f", and scored 0 on {metric}"
        return f"{reason}, so there is no winner. Widen the space."
    if all_zero:
        return (
            f"every setting scored 0 on {metric}, so there is no winner. Read the outputs, and check the "
            "template, the references and the metric."
        )
    return None
