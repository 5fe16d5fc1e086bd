"""Two settings' outputs, example by example."""

from typing import Any

import pandas as pd

from ..common.markup import TextFrame
from ..examples.splits import TUNING
from .run import BASELINE, Run


def side_by_side(run: Run, number: int | None, name: str = "winner") -> pd.DataFrame:
    if number is None or run.generations(TUNING, number).empty:
        raise ValueError("that setting did not run on the tuning examples; pick a row of results.table")
    scale = run.scales[0]
    old, new = _typical(run, BASELINE), _typical(run, number)
    examples = [example for example in run.side(TUNING) if example.id in new.index]
    old, new = (side.loc[[example.id for example in examples]].reset_index() for side in (old, new))
    frame = TextFrame(
        {
            "id": new["id"],
            "input": [as_text(example.columns["input"]) for example in examples],
            "reference": ["\n".join(example.columns["references"]) for example in examples],
            "baseline": old["output"],
            name: new["output"],
            "baseline_score": old[scale.name],
            f"{name}_score": new[scale.name],
            "gain": scale.sign * (new[scale.name] - old[scale.name]),
        }
    )
    return frame.sort_values("gain", key=lambda gain: -gain.abs(), kind="stable", ignore_index=True)


def _typical(run: Run, number: int) -> pd.DataFrame:
    """For each tuning example, the sample that scored closest to its mean."""
    rows, name = run.generations(TUNING, number), run.scales[0].name
    distance = (rows[name] - rows.groupby("id", sort=False)[name].transform("mean")).abs().round(12)
    return rows.loc[distance.groupby(rows["id"], sort=False).idxmin()].set_index("id")


def as_text(given: Any) -> str:
    return (
        given if isinstance(given, str) else "\n".join(f"{turn['role']}: {turn.get('content') or ''}" for turn in given)
    )
