"""Which examples tune, and which are held out."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ..common.fingerprints import unit_interval
from ..common.messages import count
from .cells import is_blank
from .dialogues import linked_rows
from .files.rows import plain_name
from .sameness import Example, joined_groups, keys_of

TUNING = "tuning"
HOLDOUT = "holdout"
SPLIT_NAMES = {TUNING: "tuning", HOLDOUT: "held-out"}
USUAL_SHARE = 0.3
TEST_NAMES = ("test", "testing", "holdout", "held_out", "heldout")
VALIDATION_NAMES = ("eval", "evaluation", "validation", "valid", "val", "dev")
USUAL_NAMES = {*TEST_NAMES, *VALIDATION_NAMES, "train", "training", TUNING}


def split_column(table: pd.DataFrame, holdout: str | None = None) -> str | None:
    """The column that gives each row's split: one with the usual names of splits, or with `holdout` among them."""
    columns = [name for name in table if name not in ("id", "input", "references")]
    for name in sorted(columns, key=lambda name: plain_name(name) != "split"):
        is_called_so = plain_name(name) == "split"
        if not is_called_so and _names_in(table[name][:20]) - USUAL_NAMES:
            continue
        names = _names_in(table[name])
        if holdout is not None and plain_name(holdout) in names:
            return name
        if holdout is None and names and (names <= USUAL_NAMES or (is_called_so and names & USUAL_NAMES)):
            return name
    return None


def _names_in(column: pd.Series) -> set[str]:
    return {plain_name(str(value)) for value in column if not is_blank(value)}


def chosen_holdout(table: pd.DataFrame, holdout: Any) -> float | str:
    """Check `holdout`, and give a share or the name of a split. None takes the examples' own split, if any."""
    if isinstance(holdout, str):
        if split_column(table, holdout) is None:
            own = [sorted(_names_in(table[name])) for name in table if plain_name(name) == "split"]
            found = f"it has {', '.join(own[0]):.200}" if own else "these examples have no such column"
            raise ValueError(
                f"holdout is a share such as 0.3, or a value of the column 'split', got {holdout!r}; {found}"
            )
        return holdout
    if holdout is None:
        column = split_column(table)
        names = _names_in(table[column]) if column else set()
        held_out = [name for name in (*TEST_NAMES, *VALIDATION_NAMES) if name in names]
        return held_out[0] if held_out and len(names) > 1 else USUAL_SHARE
    if isinstance(holdout, bool) or not isinstance(holdout, int | float) or not 0 <= holdout < 1:
        raise ValueError(f"holdout is the share of examples to hold out, from 0 to below 1, got {holdout!r}")
    return holdout


def split(
    table: pd.DataFrame, holdout: float | str, group: str | None, prompt_columns: Sequence[str] = ()
) -> list[Example]:
    """Give each example its group and its split, by the split that `holdout` names or else by the group's hash.

    So no seed and no order of rows moves an example. `prompt_columns` are those that reach the prompt beside the input.
    """
    if group is not None and group not in table:
        raise ValueError(f"group={group!r} is not a column; there are: {', '.join(map(str, table.columns))}")
    rows = table.to_dict("records")
    keys = keys_of(rows, prompt_columns)
    given = keys  # copies of an input are one group
    if group is not None:
        given = [_group_of(row, group) for row in rows]
    groups = joined_groups(given, keys, links=linked_rows(rows, keys))
    if isinstance(holdout, str):
        is_named = _is_in_split(table, holdout)
        held_out = {name for name, named in zip(groups, is_named, strict=True) if named}
    else:
        held_out = {name for name in set(groups) if unit_interval("split", name) < holdout}
    splits = [HOLDOUT if name in held_out else TUNING for name in groups]
    if TUNING not in splits:
        if groups == given or isinstance(holdout, str):
            raise ValueError(
                f"all {len(rows)} examples fell on the held-out split; add examples or groups, or lower holdout"
            )
        splits = [TUNING] * len(rows)  # shared inputs left too few groups for a verdict, but they can still be ranked
    return [Example(*parts) for parts in zip(rows, keys, groups, splits, strict=True)]


def _is_in_split(table: pd.DataFrame, name: str) -> list[bool]:
    return [plain_name(str(value)) == plain_name(name) for value in table[split_column(table, name)]]


def on_own_split(table: pd.DataFrame, holdout: float | str, examples: Sequence[Example]) -> str | None:
    """A note on how the examples' own split column was used, if they have one."""
    if isinstance(holdout, str):
        named = sum(_is_in_split(table, holdout))
        text = f"The {count(named, 'row')} whose {split_column(table, holdout)!r} is {holdout!r} are held out"
        others = sum(example.split == HOLDOUT for example in examples) - named
        if others > 0:
            text += f", and {others:,} more that share an input or a group with them"
        return f"{text}."
    column = split_column(table)
    if column is None:
        return None
    tuned_on = [example for example in examples if example.split == TUNING]
    test_rows = sum(plain_name(str(example.columns[column])) in TEST_NAMES for example in tuned_on)
    if not test_rows:
        return None
    if len(_names_in(table[column])) == 1:
        return f"The column {column!r} calls every row a test row, so {test_rows:,} of them have to serve for tuning."
    return f"holdout={holdout} tunes on {count(test_rows, 'test row')} of the column {column!r}; the default would not."


def _group_of(row: Mapping[str, Any], group: str) -> str:
    if row[group] is None or row[group] == "":
        raise ValueError(f"example {row['id']!r} has no {group}; every row needs one to be grouped by it")
    return str(row[group])


def dependence(examples: Sequence[Example], group: str | None, prompt_columns: Sequence[str]) -> list[str]:
    """Warnings about examples that are not independent."""
    warnings = []
    groups = len({example.group for example in examples})
    inputs = len({example.key for example in examples})
    if group is None and inputs < len(examples):
        warnings.append(
            f"The {len(examples):,} examples hold only {count(inputs, 'distinct input')}. Copies of an input are not "
            "independent evidence, so they stay in one split and count as one."
        )
    if group is None and groups < inputs:
        warnings.append(
            "Some inputs hold another row's answer, as the turns of a dialogue do. Such rows stay in one split and "
            f"count as one, which leaves {count(groups, 'group')}."
        )
    if group:
        given = len({str(example.columns[group]) for example in examples})
        if groups < given:
            warnings.append(
                f"Equal inputs, or turns of one dialogue, occur under several values of {group!r}. They are not "
                f"independent evidence, so the {given:,} groups count as {groups:,}. Drop the repeated inputs to keep "
                "the groups apart."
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
        warnings.append(
            f"{len(in_both_splits):,} inputs differ only in case or spaces from one in the other split, such as "
            f"example {in_both_splits[0].id!r}. That makes the verdict too sure; spell them alike, or give them one "
            "value in a column and pass it as group=."
        )
    return warnings


def _without_case_and_spaces(value: Any) -> str:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return "\0".join(map(_without_case_and_spaces, value))
    return "".join(str(value).casefold().split())
