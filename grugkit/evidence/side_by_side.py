"""Two settings' outputs, example by example and slice by slice."""

from collections.abc import Sequence
from numbers import Integral

import pandas as pd

from ..common.markup import TextFrame
from ..common.messages import suggestion
from ..examples.cells import transcript
from ..examples.sameness import Example
from ..examples.splits import HOLDOUT, SPLIT_NAMES, TUNING
from ..metrics import answer_column
from . import slicing, stats
from .paired_scores import Paired, paired_scores
from .rows import BASELINE
from .run import Run
from .scores import MetricSpec, gain_interval, gain_of

INPUT_LENGTH = "input_length"


def checked_pair(run: Run, number: int, split: str) -> Paired:
    """Pair this setting with the baseline, or raise an error if they did not run on the split."""
    if split not in SPLIT_NAMES:
        raise ValueError(f"side must be 'holdout' or 'tuning', got {split!r}")
    if not run.examples_in(split):
        raise ValueError("no example was held out in this sweep; look at the tuning split")
    paired = paired_scores(run, number, BASELINE, split)
    if not paired.examples:
        remedy = "call results.confirm(setting) first" if split == HOLDOUT else "pick a row of results.table"
        raise ValueError(f"that setting did not run on the {SPLIT_NAMES[split]} examples; {remedy}")
    return paired


def own_columns(run: Run) -> list[str]:
    return [name for name in run.examples[0].columns if name not in ("id", "input", "references")]


def _check_columns(names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            hint = suggestion(name, map(str, known)) or f"; there are: {', '.join(map(str, known))}"
            raise ValueError(f"the examples have no column {name!r}{hint}")


def by_example(run: Run, first: int, second: int, split: str, metric: str) -> pd.DataFrame:
    """A row for each example: the `example`, the second setting's `gain`, and columns for each, ending in _0 and _1.

    These are the means over its `samples` of the `score`, `new_tokens` and `cut_off`, and one typical `output`.
    Where a metric reads an answer out of the text, `answer` is the one that it read in that output. `think` is its
    reasoning, under a profile that has think_tags, and `others` holds the scores by the other metrics.
    """
    return _as_table(paired_scores(run, second, first, split), first, second, run.metric(metric), run.metrics)


def _as_table(paired: Paired, first: int, second: int, metric: MetricSpec, metrics: list[MetricSpec]) -> pd.DataFrame:
    others = {each.name: each.for_one_example.name for each in metrics if each != metric}
    answers = [answer_column(each.name) for each in (metric, *metrics) if answer_column(each.name) in paired.rows]
    frame = pd.DataFrame({"example": paired.examples, "gain": paired.gains(metric)})
    for index, (number, means) in enumerate([(first, paired.baseline), (second, paired.tested)]):
        rows = paired.rows[paired.rows["setting"] == number]
        frame[f"score_{index}"] = means[metric.name]
        frame[f"others_{index}"] = pd.Series(means[list(others)].rename(columns=others).to_dict("index"), dtype=object)
        frame[f"new_tokens_{index}"] = means["new_tokens"]
        frame[f"cut_off_{index}"] = means["cut_off"]
        frame[f"samples_{index}"] = rows["id"].value_counts()
        typical = _typical_rows(rows, metric.name)
        frame[f"output_{index}"] = typical["output"]
        frame[f"output_cut_off_{index}"] = typical["finish_reason"] == "length"
        if "think_cut_off" in typical and "think" in typical:
            frame[f"think_{index}"] = typical["think"]
        if answers:
            frame[f"answer_{index}"] = typical[answers[0]]
    return frame.assign(server=paired.server).reset_index(drop=True)


def _typical_rows(rows: pd.DataFrame, metric: str) -> pd.DataFrame:
    """For each example's id, the sample that scored closest to its mean."""
    means = rows.groupby("id", sort=False)[metric].transform("mean")
    distance = (rows[metric] - means).abs().round(12)
    return rows.loc[distance.groupby(rows["id"], sort=False).idxmin()].set_index("id")


def side_by_side(
    run: Run,
    number: int,
    metric: MetricSpec,
    name: str = "winner",
    most: int | None = None,
    columns: Sequence[str] = (),
) -> pd.DataFrame:
    """The baseline's and a setting's outputs, largest difference first. Half of `most` rows are losses."""
    paired = checked_pair(run, number, TUNING)
    _check_columns(columns, own_columns(run))
    pairs = _as_table(paired, BASELINE, number, metric, run.metrics)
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
            "baseline_cut_off": pairs["output_cut_off_0"],
            f"{name}_cut_off": pairs["output_cut_off_1"],
        }
    )
    for position, column in enumerate(columns, 1):
        heading = f"own_{column}" if column in frame else column
        frame.insert(position, heading, [example[column] for example in examples])
    return frame


def slices(run: Run, by: str, number: int, split: str | None, metric: MetricSpec) -> pd.DataFrame:
    """The setting's paired gain over the baseline within each value of a column, or each quarter of its range."""
    if not split:
        split = HOLDOUT if run.examples_in(HOLDOUT) else TUNING
    _check_columns([by], [*own_columns(run), INPUT_LENGTH])
    paired = checked_pair(run, number, split)
    positions = pd.Series(range(len(paired.examples)))

    rows = []
    for value, members in positions.groupby(_slice_of_each(paired.examples, by), observed=True, dropna=False):
        tested, baseline = paired.by_group(members.tolist())
        found = gain_of(metric, tested, baseline)
        interval: stats.Interval = (0, 0)
        if number != BASELINE:
            interval = gain_interval(metric, tested, baseline)
        row = {"value": value, "side": split, "examples": len(members), "units": len(tested)}
        row |= {"baseline_score": found.baseline_score, "score": found.score}
        low = max(interval[0], -metric.widest_gain)
        high = min(interval[1], metric.widest_gain)
        rows.append(row | {"gain": found.gain, "gain_low": low, "gain_high": high})
    if by in rows[0] and by != "value":
        by = f"own_{by}"
    table = TextFrame(rows)
    if any(isinstance(row["value"], Integral) for row in rows) and table["value"].dtype != bool:
        table["value"] = pd.Series([row["value"] for row in rows], dtype=object)  # a blank would make them floats
    return table.rename(columns={"value": by})


def _slice_of_each(examples: list[Example], by: str) -> pd.Series:
    if by in examples[0].columns:
        return slicing.slices_of([example.columns[by] for example in examples])
    return slicing.quarters(pd.Series([len(transcript(example.columns["input"])) for example in examples]))
