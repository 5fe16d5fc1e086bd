"""Few-shot examples. They go into prompts, and are therefore scored under no setting."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..common.fingerprints import unit_interval
from ..common.messages import count
from ..serving.handler_features.bm25 import longest_shot
from .sameness import Example, not_shown
from .splits import TUNING


def without(
    examples: Sequence[Example], shots: Iterable[Mapping[str, Any]], prompt_columns: Sequence[str]
) -> list[Example]:
    """The examples less those that the user gave as shots, if any are left to tune on."""
    rest = not_shown(examples, shots, prompt_columns)
    if not any(example.split == TUNING for example in rest):
        raise ValueError("every tuning example is also one of the shots, so none is left to score; add other examples")
    return rest


def draw(
    examples: Sequence[Example], number: int, seed: int, has_labels: bool = False
) -> tuple[list[dict[str, Any]], list[Example]]:
    """`number` shots, from as few groups of the tuning split as can be, and the examples of all other groups.

    With `has_labels`, the shots cover the labels as far as their number allows.
    """
    if not number:
        return [], list(examples)
    by_content = sorted(examples, key=lambda example: example.content)  # of several copies, always the same one
    tuning = {example.key: example for example in by_content if example.split == TUNING}
    by_group: dict[str, list[Example]] = {}
    longest = longest_shot([_size(example) for example in tuning.values()])
    shuffled = sorted(tuning.values(), key=lambda example: unit_interval("shots", seed, example.key))
    for example in sorted(shuffled, key=lambda example: _size(example) > longest):
        by_group.setdefault(example.group, []).append(example)
    drawn = [example for members in by_group.values() for example in members]
    if has_labels:
        drawn = _covering_the_labels(drawn)
    drawn = drawn[:number]
    groups = {example.group for example in drawn}
    if groups == by_group.keys():
        raise ValueError(
            f"shots={number} takes few-shot examples from the tuning split, which has only {len(tuning):,} distinct "
            "ones and must keep some to score; ask for fewer, add examples, or give the shots as a list"
        )
    for example in drawn:
        if not example.columns["references"]:
            raise ValueError(
                f"a few-shot example needs a reference, and example {example.id!r} has none; give shots as a list"
            )
    return [example.columns for example in drawn], [example for example in examples if example.group not in groups]


def _covering_the_labels(examples: list[Example]) -> list[Example]:
    """One of each label in turn, the commonest label first. A label's only example comes last, to be learnt from."""
    by_label: dict[Any, list[Example]] = {}
    for example in examples:
        by_label.setdefault(tuple(example.columns["references"][:1]), []).append(example)
    classes = sorted(by_label.values(), key=len, reverse=True)
    rounds = itertools.zip_longest(*(own for own in classes if len(own) > 1))
    return [*filter(None, itertools.chain(*rounds)), *(own[0] for own in classes if len(own) == 1)]


def _size(example: Example) -> int:
    return len(str(example.columns["input"])) + len(str(example.columns["references"][:1]))


def with_shots(setting: Mapping[str, Any], drawn: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The setting as a back end takes it: with a number of shots replaced by the examples themselves."""
    number = setting.get("shots")
    if not isinstance(number, int):
        return dict(setting)
    if number > len(drawn):
        raise ValueError(
            f"this sweep set aside {count(len(drawn), 'few-shot example')}; to try shots={number}, name it in the space"
        )
    return {**setting, "shots": list(drawn[:number])}
