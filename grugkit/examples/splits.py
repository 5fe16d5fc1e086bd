"""Which examples are independent of each other, which tune, and which are held out."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from ..common.fingerprints import fingerprint, unit_interval
from ..common.messages import count

TUNING, HOLDOUT = "tuning", "holdout"
SIDE_NAMES = {TUNING: "tuning", HOLDOUT: "held-out"}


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


def split(table: pd.DataFrame, holdout: float, group: str | None, asked: Sequence[str] = ()) -> list[Example]:
    """`asked` names the columns that reach the prompt beside the input. No seed and no order of rows moves a side."""
    if isinstance(holdout, bool) or not isinstance(holdout, int | float) or not 0 <= holdout < 1:
        raise ValueError(f"holdout is the share of examples to hold out, from 0 to below 1, got {holdout!r}")
    if group is not None and group not in table:
        raise ValueError(f"group={group!r} is not a column; there are: {', '.join(map(str, table.columns))}")
    rows = table.to_dict("records")
    keys = _keys(rows, asked)
    if group is None:
        first: dict[str, str] = {}
        units, joined = [first.setdefault(key, str(row["id"])) for key, row in zip(keys, rows, strict=True)], False
    else:
        groups = [_group_of(row, group) for row in rows]
        units = _joined(groups, keys)
        joined = units != groups
    sides = [HOLDOUT if unit_interval("split", name) < holdout else TUNING for name in (units if group else keys)]
    if TUNING not in sides:
        if not joined:
            raise ValueError(
                f"all {len(rows)} examples fell on the held-out side; add examples or groups, or lower holdout"
            )
        sides = [TUNING] * len(rows)  # shared inputs left too few units for a verdict, but they can still be ranked
    return [Example(*parts) for parts in zip(rows, keys, units, sides, strict=True)]


def _keys(rows: list[dict[str, Any]], asked: Sequence[str]) -> list[str]:
    """The input alone, unless it takes the other columns to tell rows apart."""
    inputs = [fingerprint(row["input"]) for row in rows]
    wholes = [
        fingerprint(key, {name: row[name] for name in asked if row.get(name) is not None}) if asked else key
        for key, row in zip(inputs, rows, strict=True)
    ]
    kinds = Counter(key for key, _ in set(zip(inputs, wholes, strict=True)))
    return [key if kinds[key] == 1 else whole for key, whole in zip(inputs, wholes, strict=True)]


def _group_of(row: Mapping[str, Any], group: str) -> str:
    if row[group] is None or row[group] == "":
        raise ValueError(f"example {row['id']!r} has no {group}; every row needs one to be grouped by it")
    return str(row[group])


def _joined(groups: list[str], keys: list[str]) -> list[str]:
    """Groups that share an input are one unit, named after the first of them in the alphabet."""
    units, first = DisjointSet(groups), dict(zip(keys, groups, strict=True))
    for group, key in zip(groups, keys, strict=True):
        units.merge(group, first[key])
    names = {group: name for unit in units.subsets() for name in [min(unit)] for group in unit}
    return [names[group] for group in groups]


def dependence(examples: Sequence[Example], group: str | None, asked: Sequence[str]) -> list[str]:
    """What the user should know of examples that are not independent."""
    found, units = [], len({example.unit for example in examples})
    if group is None and units < len(examples):
        found.append(
            f"The {len(examples):,} examples hold only {count(units, 'distinct input')}. Copies of an input are not "
            "independent evidence, so they stay on one side and count as one."
        )
    elif group and units < (groups := len({str(example.columns[group]) for example in examples})):
        found.append(
            f"Equal inputs occur under several values of {group!r}. They are not independent evidence, so the "
            f"{groups:,} groups count as {units:,}. Drop the repeated inputs to keep the groups apart."
        )
    alike = defaultdict(list)
    for example in examples:
        alike[_loosely([example.columns.get(name) for name in ("input", *asked)])].append(example)
    if astride := [e for same in alike.values() if len({e.split for e in same}) > 1 for e in same]:
        found.append(
            f"{len(astride):,} inputs differ only in case or spaces from one on the other side, such as example "
            f"{astride[0].id!r}. That makes the verdict too sure; spell them alike, or give them one value in a "
            "column and pass it as group=."
        )
    return found


def _loosely(value: Any) -> str:
    if isinstance(value, list | dict):
        return "\0".join(map(_loosely, value.values() if isinstance(value, dict) else value))
    return "".join(str(value).casefold().split())
