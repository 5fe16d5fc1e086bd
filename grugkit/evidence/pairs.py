"""Two settings' outputs, example by example."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..common.markup import TextFrame
from ..examples.cells import transcript
from ..examples.splits import HOLDOUT, SPLIT_NAMES, TUNING, Example
from ..serving.profile import suggestion
from . import stats
from .run import BASELINE, Run

INPUT_LENGTH = "input_length"
BINS = 4
MOST_VALUES = 12  # a column of fractions with more values than this is binned


def check_ran(run: Run, number: int, split: str) -> None:
    if split not in SPLIT_NAMES:
        raise ValueError(f"side must be 'holdout' or 'tuning', got {split!r}")
    if not run.examples_in(split):
        raise ValueError("no example was held out in this sweep; look at the tuning side")
    if run.rows_of(split, number).empty:
        remedy = "call results.confirm(setting) first" if split == HOLDOUT else "pick a row of results.table"
        raise ValueError(f"that setting did not run on the {SPLIT_NAMES[split]} examples; {remedy}")


def own_columns(run: Run) -> list[str]:
    return [name for name in run.examples[0].columns if name not in ("id", "input", "references")]


def _check_columns(names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            hint = suggestion(name, map(str, known)) or f"; there are: {', '.join(map(str, known))}"
            raise ValueError(f"the examples have no column {name!r}{hint}")


def paired(run: Run, first: int, second: int, split: str) -> pd.DataFrame:
    """For each example that both ran on: the `example`, the `gain`, and each one's columns, ending in _0 and _1."""
    old = _typical_samples(run, first, split).add_suffix("_0")
    new = _typical_samples(run, second, split).add_suffix("_1")
    both = old.index.intersection(new.index)
    examples = [example for example in run.examples_in(split) if example.id in both]
    ids = [example.id for example in examples]
    frame = pd.concat([old.loc[ids], new.loc[ids]], axis=1).reset_index(drop=True)
    return frame.assign(example=examples, gain=run.metrics[0].sign * (frame["score_1"] - frame["score_0"]))


def _typical_samples(run: Run, number: int, split: str) -> pd.DataFrame:
    """For each example, the sample that scored closest to its mean."""
    rows = run.rows_of(split, number)
    metric = run.metrics[0].name
    means = rows.groupby("id", sort=False)[metric].transform("mean")
    distance = (rows[metric] - means).abs().round(12)
    rows = rows.loc[distance.groupby(rows["id"], sort=False).idxmin()].set_index("id")
    return rows[["output", "finish_reason", "new_tokens"]].assign(score=rows[metric])


def side_by_side(
    run: Run, number: int, name: str = "winner", most: int | None = None, columns: Sequence[str] = ()
) -> pd.DataFrame:
    """Largest difference first. Of `most` rows, gains and losses each get half, so that both are seen."""
    check_ran(run, number, TUNING)
    _check_columns(columns, own_columns(run))
    pairs = paired(run, BASELINE, number, TUNING)
    pairs = pairs.sort_values("gain", key=lambda gain: -gain.abs(), kind="stable", ignore_index=True)
    if most is not None and most > 0:
        gains = pairs.index[pairs["gain"] > 0][: most // 2]
        losses = pairs.index[pairs["gain"] < 0][: most // 2]
        by_priority = list(dict.fromkeys([*gains, *losses, *pairs.index]))
        pairs = pairs.loc[sorted(by_priority[:most])]
    pairs = pairs.iloc[:most].reset_index(drop=True)
    examples = [example.columns for example in pairs["example"]]
    frame = TextFrame(
        {
            "id": [example["id"] for example in examples],
            "input": [transcript(example["input"]) for example in examples],
            "reference": ["\n".join(example["references"]) for example in examples],
            "baseline": pairs["output_0"],
            name: pairs["output_1"],
            "baseline_score": pairs["score_0"],
            f"{name}_score": pairs["score_1"],
            "gain": pairs["gain"],
        }
    )
    for position, column in enumerate(columns, 1):
        heading = f"own_{column}" if column in frame else column
        frame.insert(position, heading, [example[column] for example in examples])
    return frame


def slices(run: Run, by: str, number: int, split: str | None) -> pd.DataFrame:
    """The setting's paired gain over the baseline within each value of a column, or each quarter by length."""
    if not split:
        split = HOLDOUT if run.examples_in(HOLDOUT) else TUNING
    _check_columns([by], [*own_columns(run), INPUT_LENGTH])
    run = run.for_verdict(number)
    check_ran(run, number, split)
    metric = run.metrics[0]
    scores = run.rows_of(split, number).groupby("id")[metric.name].mean()
    baseline_scores = run.rows_of(split, BASELINE).groupby("id")[metric.name].mean()
    examples = [example for example in run.examples_in(split) if example.id in scores.index]
    ids = [example.id for example in examples]
    frame = pd.DataFrame(
        {
            "baseline_score": baseline_scores.loc[ids].to_numpy(),
            "score": scores.loc[ids].to_numpy(),
            "unit": [example.unit for example in examples],
        }
    )

    rows = []
    for value, part in frame.groupby(_slice_of_each(examples, by), observed=True, dropna=False):
        means = part.groupby("unit").mean()
        gains = metric.sign * (means["score"] - means["baseline_score"])
        interval: stats.Interval = (0, 0)
        if number != BASELINE:
            interval = stats.paired_interval(gains, metric.largest_win(means["baseline_score"]))
        row = {"value": value, "side": split, "examples": len(part), "units": len(means), **means.mean()}
        rows.append(row | {"gain": gains.mean(), "gain_low": interval[0], "gain_high": interval[1]})
    if by in rows[0] and by != "value":
        by = f"own_{by}"
    return TextFrame(rows).rename(columns={"value": by})


def _slice_of_each(examples: list[Example], by: str) -> pd.Series:
    if by not in examples[0].columns:
        return _binned(pd.Series([len(transcript(example.columns["input"])) for example in examples]))
    given = [example.columns[by] for example in examples]
    mixed_types = len({type(value) for value in given} - {type(None), float}) > 1

    def sortable(value: Any) -> Any:
        if value is not None and (mixed_types or not np.isscalar(value)):
            return str(value)
        return value

    values = pd.Series([sortable(value) for value in given])
    if values.dtype.kind == "f" and values.nunique() > MOST_VALUES:
        return _binned(values)
    return values


def _binned(values: pd.Series) -> pd.Series:
    """Quarters, each named by its lowest and highest value."""
    bins = (values.rank(method="min") - 1) * BINS // values.count()
    names = {}
    for index, low, high in values.groupby(bins).agg(["min", "max"]).itertuples():
        names[index] = " to ".join(dict.fromkeys([f"{low:,g}", f"{high:,g}"]))
    return bins.astype("category").cat.rename_categories(names)
