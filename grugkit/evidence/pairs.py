"""Two settings' outputs, example by example."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..common.markup import TextFrame
from ..examples.cells import transcript
from ..examples.splits import HOLDOUT, SIDE_NAMES, TUNING, Example
from ..serving.profile import suggestion
from . import stats
from .run import BASELINE, Run

INPUT_LENGTH, BINS = "input_length", 4
MOST_MEASURES = 12  # a column of fractions with more values than this is binned


def check_ran(run: Run, number: int, side: str) -> None:
    if side not in SIDE_NAMES:
        raise ValueError(f"side must be 'holdout' or 'tuning', got {side!r}")
    if not run.side(side):
        raise ValueError("no example was held out in this sweep; look at the tuning side")
    if run.generations(side, number).empty:
        remedy = "call results.confirm(setting) first" if side == HOLDOUT else "pick a row of results.table"
        raise ValueError(f"that setting did not run on the {SIDE_NAMES[side]} examples; {remedy}")


def own_columns(run: Run) -> list[str]:
    return [name for name in run.examples[0].columns if name not in ("id", "input", "references")]


def _check_columns(names: Sequence[str], known: Sequence[str]) -> None:
    for name in (name for name in names if name not in known):
        hint = suggestion(name, map(str, known)) or f"; there are: {', '.join(map(str, known))}"
        raise ValueError(f"the examples have no column {name!r}{hint}")


def paired(run: Run, first: int, second: int, side: str) -> pd.DataFrame:
    """For each example that both ran on: the `example`, the `gain`, and each one's columns, ending in _0 and _1."""
    scale = run.scales[0]
    old, new = (_typical(run, number, side) for number in (first, second))
    both = old.index.intersection(new.index)
    examples = [example for example in run.side(side) if example.id in both]
    ids = [example.id for example in examples]
    frame = pd.concat([old.loc[ids].add_suffix("_0"), new.loc[ids].add_suffix("_1")], axis=1).reset_index(drop=True)
    return frame.assign(example=examples, gain=scale.sign * (frame["score_1"] - frame["score_0"]))


def _typical(run: Run, number: int, side: str) -> pd.DataFrame:
    """For each example, the sample that scored closest to its mean."""
    rows, name = run.generations(side, number), run.scales[0].name
    distance = (rows[name] - rows.groupby("id", sort=False)[name].transform("mean")).abs().round(12)
    rows = rows.loc[distance.groupby(rows["id"], sort=False).idxmin()].set_index("id")
    return rows[["output", "finish_reason", "new_tokens"]].assign(score=rows[name])


def side_by_side(
    run: Run, number: int, name: str = "winner", most: int | None = None, columns: Sequence[str] = ()
) -> pd.DataFrame:
    """Largest difference first. Of `most` rows, gains and losses each get half, so that both are seen."""
    check_ran(run, number, TUNING)
    _check_columns(columns, own_columns(run))
    pairs = paired(run, BASELINE, number, TUNING)
    pairs = pairs.sort_values("gain", key=lambda gain: -gain.abs(), kind="stable", ignore_index=True)
    if most is not None and most > 0:
        halves = [pairs.index[part][: most // 2] for part in (pairs["gain"] > 0, pairs["gain"] < 0)]
        pairs = pairs.loc[sorted(list(dict.fromkeys([*halves[0], *halves[1], *pairs.index]))[:most])]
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
    for place, column in enumerate(columns, 1):
        frame.insert(place, f"own_{column}" if column in frame else column, [e[column] for e in examples])
    return frame


def slices(run: Run, by: str, number: int, side: str | None) -> pd.DataFrame:
    """The setting's paired gain over the baseline within each value of a column, or each quarter by length."""
    side, scale = side or (HOLDOUT if run.side(HOLDOUT) else TUNING), run.scales[0]
    _check_columns([by], [*own_columns(run), INPUT_LENGTH])
    check_ran(run := run.judging(number), number, side)
    ours, theirs = run.generations(side, number), run.generations(side, BASELINE)
    ran = set(ours["id"])
    examples = [example for example in run.side(side) if example.id in ran]
    values, units = _slicing(examples, by), [example.unit for example in examples]
    scores = {
        name: rows.groupby("id")[scale.name].mean().loc[[example.id for example in examples]].to_numpy()
        for name, rows in (("baseline_score", theirs), ("score", ours))
    }
    lines = []
    for value, part in pd.DataFrame(scores | {"unit": units}).groupby(values, observed=True, dropna=False):
        means = part.groupby("unit").mean()
        gains = scale.sign * (means["score"] - means["baseline_score"])
        low, high = (0, 0) if number == BASELINE else stats.paired_interval(gains, scale.size(means["baseline_score"]))
        counts = {"value": value, "side": side, "examples": len(part), "units": len(means)}
        lines.append(counts | means.mean().to_dict() | {"gain": gains.mean(), "gain_low": low, "gain_high": high})
    return TextFrame(lines).rename(columns={"value": f"own_{by}" if by in lines[0] and by != "value" else by})


def _slicing(examples: list[Example], by: str) -> pd.Series:
    if by in examples[0].columns:
        given = [example.columns[by] for example in examples]
        mixed = len({type(value) for value in given} - {type(None), float}) > 1
        values = pd.Series([str(v) if v is not None and (mixed or not np.isscalar(v)) else v for v in given])
        if values.dtype.kind != "f" or values.nunique() <= MOST_MEASURES:
            return values
    else:
        values = pd.Series([len(transcript(example.columns["input"])) for example in examples])
    bins = values.rank(method="min").sub(1).mul(BINS).floordiv(values.count())
    ends = values.groupby(bins).agg(["min", "max"])
    names = {place: " to ".join(dict.fromkeys(f"{end:,g}" for end in pair)) for place, *pair in ends.itertuples()}
    return bins.astype("category").cat.rename_categories(names)
