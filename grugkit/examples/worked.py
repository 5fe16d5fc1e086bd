"""Worked examples, which go into prompts and are therefore scored under no setting."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..common.fingerprints import unit_interval
from ..common.messages import count
from .splits import TUNING, Example


def without(examples: Sequence[Example], shots: Iterable[Mapping[str, Any]], asked: Sequence[str]) -> list[Example]:
    """The examples less those that the user gave as shots, and the rest of their units."""

    def same(shot: Mapping[str, Any], example: Example) -> bool:
        shared = [name for name in ("input", *asked) if name in shot and name in example.columns]
        return bool(shared) and all(shot[name] == example.columns[name] for name in shared)

    units = {example.unit for shot in shots for example in examples if same(shot, example)}
    rest = [example for example in examples if example.unit not in units]
    if not any(example.split == TUNING for example in rest):
        raise ValueError("every tuning example is also one of the shots, so none is left to score; add other examples")
    return rest


def draw(examples: Sequence[Example], number: int, seed: int) -> tuple[list[dict[str, Any]], list[Example]]:
    """`number` worked examples from the tuning side, and the examples of all other units."""
    tuning = {example.key: example for example in examples if example.split == TUNING}
    order = sorted(tuning.values(), key=lambda example: unit_interval("shots", seed, example.key))
    first = {example.unit: place for place, example in reversed(list(enumerate(order)))}
    drawn = sorted(order, key=lambda example: first[example.unit])[:number]  # from as few units as can be
    units = {example.unit for example in drawn}
    if number and units >= first.keys():
        raise ValueError(
            f"shots={number} takes worked examples from the tuning side, which has only {len(tuning):,} distinct ones "
            "and must keep some to score; ask for fewer, add examples, or give the shots as a list"
        )
    if lacking := [example for example in drawn if not example.columns["references"]]:
        raise ValueError(
            f"a worked example needs a reference, and example {lacking[0].id!r} has none; give shots as a list"
        )
    return [example.columns for example in drawn], [example for example in examples if example.unit not in units]


def filled(setting: Mapping[str, Any], worked: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The setting as a back end takes it: with a number of shots as the examples themselves."""
    number = setting.get("shots")
    if not isinstance(number, int):
        return dict(setting)
    if number > len(worked):
        raise ValueError(
            f"this sweep set aside {count(len(worked), 'worked example')}; to try shots={number}, name it in the space"
        )
    return {**setting, "shots": list(worked[:number])}
