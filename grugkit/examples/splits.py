"""Which examples tune, and which are held out."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..common.fingerprints import fingerprint, unit_interval

TUNING, HOLDOUT = "tuning", "holdout"


@dataclass(frozen=True)
class Case:
    """An example in a sweep."""

    example: dict[str, Any]
    key: str  # of its input: the same in every run, whatever its id or the template
    unit: str  # cases with one unit count as one observation
    split: str

    @property
    def id(self) -> Any:
        return self.example["id"]


def split(examples: pd.DataFrame, holdout: float, group: str | None) -> list[Case]:
    """A row's side depends on its input (or its group) alone, so adding rows or changing the seed never moves it."""
    if isinstance(holdout, bool) or not isinstance(holdout, int | float) or not 0 <= holdout < 1:
        raise ValueError(f"holdout is the share of examples to hold out, from 0 to below 1, got {holdout!r}")
    if group is not None and group not in examples:
        raise ValueError(f"group={group!r} is not a column; there are: {', '.join(map(str, examples.columns))}")
    cases = []
    for example in examples.to_dict("records"):
        key = fingerprint(example["input"])
        if group is not None and (example[group] is None or example[group] == ""):
            raise ValueError(f"example {example['id']!r} has no {group}; every row needs one to be grouped by it")
        unit = str(example["id"] if group is None else example[group])
        place = unit_interval("split", key if group is None else unit)
        cases.append(Case(example, key, unit, HOLDOUT if place < holdout else TUNING))
    if all(case.split == HOLDOUT for case in cases):
        raise ValueError(
            f"all {len(cases)} examples fell on the held-out side; add examples or groups, or lower holdout"
        )
    return cases
