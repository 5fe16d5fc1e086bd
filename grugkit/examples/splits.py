"""Which examples tune, and which are held out."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..common.fingerprints import fingerprint, unit_interval

TUNING, HOLDOUT = "tuning", "holdout"


@dataclass(frozen=True)
class Example:
    """An example in a sweep."""

    columns: dict[str, Any]  # `id`, `input`, `references` and the user's own
    key: str  # of its input: the same in every run, whatever its id or the template
    unit: str  # examples with one unit count as one observation
    split: str

    @property
    def id(self) -> Any:
        return self.columns["id"]


def split(table: pd.DataFrame, holdout: float, group: str | None) -> list[Example]:
    """A row's side depends on its input (or its group) alone, so adding rows or changing the seed never moves it."""
    if isinstance(holdout, bool) or not isinstance(holdout, int | float) or not 0 <= holdout < 1:
        raise ValueError(f"holdout is the share of examples to hold out, from 0 to below 1, got {holdout!r}")
    if group is not None and group not in table:
        raise ValueError(f"group={group!r} is not a column; there are: {', '.join(map(str, table.columns))}")
    examples = []
    for row in table.to_dict("records"):
        key = fingerprint(row["input"])
        if group is not None and (row[group] is None or row[group] == ""):
            raise ValueError(f"example {row['id']!r} has no {group}; every row needs one to be grouped by it")
        unit = str(row["id"] if group is None else row[group])
        place = unit_interval("split", key if group is None else unit)
        examples.append(Example(row, key, unit, HOLDOUT if place < holdout else TUNING))
    if all(example.split == HOLDOUT for example in examples):
        raise ValueError(
            f"all {len(examples)} examples fell on the held-out side; add examples or groups, or lower holdout"
        )
    return examples
