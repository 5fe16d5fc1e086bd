"""Which examples are copies, which form one group, and which a prompt shows. Nothing else decides these."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scipy.cluster.hierarchy import DisjointSet

from ..common.fingerprints import fingerprint
from ..profiles.values import as_number
from .cells import as_text, is_blank
from .table import read_shot


@dataclass(frozen=True)
class Example:
    """An example in a sweep."""

    columns: dict[str, Any]  # `id`, `input`, `references` and the user's own
    key: str  # of what it asks: equal for copies, and the same in every run, whatever its id or the template's wording
    group: str  # it and its copies, or the user's group. The examples of a group count as one observation
    split: str

    @property
    def id(self) -> Any:
        return self.columns["id"]

    @property
    def content(self) -> str:
        """A hash of all its columns but the id. Sorting by it gives an order that the file's order does not change."""
        return fingerprint(sorted((str(name), str(value)) for name, value in self.columns.items() if name != "id"))


def keys_of(rows: list[dict[str, Any]], prompt_columns: Sequence[str]) -> list[str]:
    """A hash of the input alone, unless it takes the other columns that reach the prompt to tell rows apart."""
    inputs = [fingerprint(row["input"]) for row in rows]
    if not prompt_columns:
        return inputs
    pairs = []
    for key, row in zip(inputs, rows, strict=True):
        others = {name: row[name] for name in prompt_columns if row.get(name) is not None}
        pairs.append((key, fingerprint(key, others)))
    variants = Counter(key for key, _ in set(pairs))
    return [key if variants[key] == 1 else full_key for key, full_key in pairs]


def joined_groups(
    groups: Sequence[str], *other_groupings: Sequence[str], links: Iterable[tuple[int, int]] = ()
) -> list[str]:
    """Each example's group, after joining the groups that any other grouping of the same examples ties together.

    `links` are further pairs of examples, by their positions. A joined group is named after its first member in the
    alphabet.
    """
    sets = DisjointSet(groups)
    for grouping in other_groupings:
        a_group_of = dict(zip(grouping, groups, strict=True))
        for group, other in zip(groups, grouping, strict=True):
            if group != a_group_of[other]:
                sets.merge(group, a_group_of[other])
    for first, second in links:
        sets.merge(groups[first], groups[second])
    names = {}
    for members in sets.subsets():
        names.update(dict.fromkeys(members, min(members)))
    return [names[group] for group in groups]


def not_shown(
    examples: Sequence[Example], shots: Iterable[Mapping[str, Any]], prompt_columns: Sequence[str]
) -> list[Example]:
    """The examples that may be scored under these shots: all but the shots and the rest of their groups."""
    shown = defaultdict(set)  # by the columns that a shot has
    for shot in shots:
        row = read_shot(shot)
        forms: list[Mapping[str, Any]] = [row]
        if "input" not in row or row["input"] in [shot.get(name) for name in ("input", *prompt_columns)]:
            forms.append(shot)  # without its input, it would match every example that has the same options
        for form in forms:
            names = tuple(name for name in ("input", *prompt_columns) if name in form and name in examples[0].columns)
            if names:
                shown[names].add(_values(form, names))
    groups = set()
    for names, values in shown.items():
        groups |= {example.group for example in examples if _values(example.columns, names) in values}
    return [example for example in examples if example.group not in groups]


def _values(columns: Mapping[str, Any], names: Sequence[str]) -> tuple:
    return tuple(_comparable(columns[name]) for name in names)


def _comparable(value: Any) -> Any:
    """One cell is the text "1" to a CSV reader, and the number 1 or 1.0 to pandas."""
    if is_blank(value):
        return None
    if isinstance(value, list | dict):
        return fingerprint(value)
    number = as_number(value)
    if number is not None:
        return number
    text = as_text(value).strip()
    if text.lower() in ("true", "false"):
        return text.lower()
    return text


def matching(ours: Sequence[Example], theirs: Sequence[Example]) -> list[tuple[Example, Example]]:
    """The examples that two runs share, one to one. Neither ids nor the order of rows play a part.

    An input can stand on several rows, so the closest matches are taken first. The first test needs no key, since
    templates that name different columns can give one row two keys.
    """
    shared = [name for name in ours[0].columns if name in theirs[0].columns and name != "id"]
    tests = (
        lambda example: fingerprint(_values(example.columns, shared), example.columns["input"]),
        lambda example: fingerprint(example.key, example.columns["references"]),
        lambda example: example.key,
    )
    ours = sorted(ours, key=lambda example: example.content)
    theirs = sorted(theirs, key=lambda example: example.content)
    pairs = []
    for test in tests:
        waiting = defaultdict(list)
        for example in ours:
            waiting[test(example)].append(example)
        unmatched = []
        for example in theirs:
            candidates = waiting[test(example)]
            if candidates:
                pairs.append((candidates.pop(0), example))
            else:
                unmatched.append(example)
        ours = [example for candidates in waiting.values() for example in candidates]
        theirs = unmatched
    return pairs
