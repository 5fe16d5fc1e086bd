"""Which examples are independent of each other, which tune, and which are held out."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from ..common.fingerprints import fingerprint, unit_interval
from ..common.messages import count

TUNING = "tuning"
HOLDOUT = "holdout"
SPLIT_NAMES = {TUNING: "tuning", HOLDOUT: "held-out"}


@dataclass(frozen=True)
class Example:
    """An example in a sweep."""

    columns: dict[str, Any]  # `id`, `input`, `references` and the user's own
    key: str  # of what it asks: equal for copies, and the same in every run, whatever its id or the template's wording
    unit: str  # examples with one unit count as one observation
    split: str

    @property
    def id(self) -> Any:
        return self.columns["id"]


def split(table: pd.DataFrame, holdout: float, group: str | None, prompt_columns: Sequence[str] = ()) -> list[Example]:
    """A hash of each input, or of its group, decides its split. So no seed and no order of rows moves an example.

    `prompt_columns` are those that reach the prompt beside the input.
    """
    if isinstance(holdout, bool) or not isinstance(holdout, int | float) or not 0 <= holdout < 1:
        raise ValueError(f"holdout is the share of examples to hold out, from 0 to below 1, got {holdout!r}")
    if group is not None and group not in table:
        raise ValueError(f"group={group!r} is not a column; there are: {', '.join(map(str, table.columns))}")
    rows = table.to_dict("records")
    keys = _keys(rows, prompt_columns)
    if group is None:
        first_ids: dict[str, str] = {}  # copies of an input are one unit, named by the id of the first
        units = [first_ids.setdefault(key, str(row["id"])) for key, row in zip(keys, rows, strict=True)]
        groups_were_joined = False
    else:
        groups = [_group_of(row, group) for row in rows]
        units = _joined(groups, keys)
        groups_were_joined = units != groups
    hashed = units if group else keys
    splits = [HOLDOUT if unit_interval("split", name) < holdout else TUNING for name in hashed]
    if TUNING not in splits:
        if not groups_were_joined:
            raise ValueError(
                f"all {len(rows)} examples fell on the held-out side; add examples or groups, or lower holdout"
            )
        splits = [TUNING] * len(rows)  # shared inputs left too few units for a verdict, but they can still be ranked
    return [Example(*parts) for parts in zip(rows, keys, units, splits, strict=True)]


def _keys(rows: list[dict[str, Any]], prompt_columns: Sequence[str]) -> list[str]:
    """A hash of the input alone, unless it takes the other columns to tell rows apart."""
    inputs = [fingerprint(row["input"]) for row in rows]
    if not prompt_columns:
        return inputs
    pairs = []
    for key, row in zip(inputs, rows, strict=True):
        others = {name: row[name] for name in prompt_columns if row.get(name) is not None}
        pairs.append((key, fingerprint(key, others)))
    variants = Counter(key for key, _ in set(pairs))
    return [key if variants[key] == 1 else full_key for key, full_key in pairs]


def _group_of(row: Mapping[str, Any], group: str) -> str:
    if row[group] is None or row[group] == "":
        raise ValueError(f"example {row['id']!r} has no {group}; every row needs one to be grouped by it")
    return str(row[group])


def _joined(groups: list[str], keys: list[str]) -> list[str]:
    """Groups that share an input are one unit, named after the first of them in the alphabet."""
    units = DisjointSet(groups)
    a_group_of = dict(zip(keys, groups, strict=True))
    for group, key in zip(groups, keys, strict=True):
        units.merge(group, a_group_of[key])
    names = {}
    for unit in units.subsets():
        names.update(dict.fromkeys(unit, min(unit)))
    return [names[group] for group in groups]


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
