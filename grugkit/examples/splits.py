"""Which examples tune, and which are held out."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ..common.fingerprints import unit_interval
from ..common.messages import count
from .sameness import Example, joined_units, keys_of

TUNING = "tuning"
HOLDOUT = "holdout"
SPLIT_NAMES = {TUNING: "tuning", HOLDOUT: "held-out"}


def split(table: pd.DataFrame, holdout: float, group: str | None, prompt_columns: Sequence[str] = ()) -> list[Example]:
    """A hash of each input, or of its group, decides its split. So no seed and no order of rows moves an example.

    `prompt_columns` are those that reach the prompt beside the input.
    """
    if isinstance(holdout, bool) or not isinstance(holdout, int | float) or not 0 <= holdout < 1:
        raise ValueError(f"holdout is the share of examples to hold out, from 0 to below 1, got {holdout!r}")
    if group is not None and group not in table:
        raise ValueError(f"group={group!r} is not a column; there are: {', '.join(map(str, table.columns))}")
    rows = table.to_dict("records")
    keys = keys_of(rows, prompt_columns)
    groups = keys  # copies of an input are one unit
    units = keys
    if group is not None:
        groups = [_group_of(row, group) for row in rows]
        units = joined_units(groups, keys)
    splits = [HOLDOUT if unit_interval("split", unit) < holdout else TUNING for unit in units]
    if TUNING not in splits:
        if units == groups:
            raise ValueError(
                f"all {len(rows)} examples fell on the held-out side; add examples or groups, or lower holdout"
            )
        splits = [TUNING] * len(rows)  # shared inputs left too few units for a verdict, but they can still be ranked
    return [Example(*parts) for parts in zip(rows, keys, units, splits, strict=True)]


def _group_of(row: Mapping[str, Any], group: str) -> str:
    if row[group] is None or row[group] == "":
        raise ValueError(f"example {row['id']!r} has no {group}; every row needs one to be grouped by it")
    return str(row[group])


def dependence(examples: Sequence[Example], group: str | None, prompt_columns: Sequence[str]) -> list[str]:
    """What the user should know of examples that are not independent."""
    cautions = []
    units = len({example.unit for example in examples})
    if group is None and units < len(examples):
        cautions.append(
            f"The {len(examples):,} examples hold only {count(units, 'distinct input')}. Copies of an input are not "
            "independent evidence, so they stay on one side and count as one."
        )
    elif group:
        groups = len({str(example.columns[group]) for example in examples})
        if units < groups:
            cautions.append(
                f"Equal inputs occur under several values of {group!r}. They are not independent evidence, so the "
                f"{groups:,} groups count as {units:,}. Drop the repeated inputs to keep the groups apart."
            )
    near_copies = defaultdict(list)
    for example in examples:
        values = [example.columns.get(name) for name in ("input", *prompt_columns)]
        near_copies[_without_case_and_spaces(values)].append(example)
    in_both_splits = []
    for copies in near_copies.values():
        if len({example.split for example in copies}) > 1:
            in_both_splits += copies
    if in_both_splits:
        cautions.append(
            f"{len(in_both_splits):,} inputs differ only in case or spaces from one on the other side, such as example "
            f"{in_both_splits[0].id!r}. That makes the verdict too sure; spell them alike, or give them one value in a "
            "column and pass it as group=."
        )
    return cautions


def _without_case_and_spaces(value: Any) -> str:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return "\0".join(map(_without_case_and_spaces, value))
    return "".join(str(value).casefold().split())
