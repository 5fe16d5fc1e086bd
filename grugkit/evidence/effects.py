"""What one parameter does, from pairs of settings that differ in nothing else."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..profiles.parameters import OFF, is_active
from ..space import OUTPUT_CONSTRAINTS, PROMPT_AXES, RUN
from .gains import TuningGains
from .rows import BASELINE
from .run import Run
from .scores import MetricSpec

INACTIVE = "off"
MOST_REFERENCES = 8  # levels that are tried as the one to measure from
MOST_ANCHORS = 100  # settings around which a plane is looked for


class Effect(NamedTuple):
    reference: str  # the value that the others are measured from
    gains: dict[str, list[float]]  # for each other value, the gain in each pair. Empty if there are no pairs.


class ParameterSpace:
    """A run's settings as points, with an axis for each parameter that varies. A value on an axis is a level.

    Temperature stands for sampling, since it is off without it.
    """

    def __init__(self, run: Run, metric: MetricSpec) -> None:
        self.run = run
        self.numbers = run.table["setting"].tolist()
        self.axes = list(dict.fromkeys(map(axis_of, run.varied)))
        self.points = {number: {axis: self._level(number, axis) for axis in self.axes} for number in self.numbers}
        self.gain = TuningGains(run, metric)

    def _level(self, number: int, axis: str) -> Any:
        """A number, a text, or None where the parameter is inactive."""
        setting = self.run.settings[number]
        if axis in (*PROMPT_AXES, RUN):
            value = setting.get(axis, "the profile's")
            if isinstance(value, int) and axis not in self.run.names:
                return value
            return self.run.labels.short(axis, value)
        if axis in OUTPUT_CONSTRAINTS:
            return self.run.labels.short(axis, setting.get(axis))
        if not is_active(axis, setting):
            return None
        value = setting.get(axis, OFF.get(axis))
        if type(value) in (int, float):
            return value
        return str(value)

    def label(self, number: int, axis: str) -> str:
        level = self.points[number][axis]
        return INACTIVE if level is None else str(level)

    def levels(self, axis: str, numbers: Collection[int] = ()) -> dict[str, list[int]]:
        """The settings that have each level: off, then numbers by size, then the rest as the space lists them."""

        def order(number: int) -> tuple[int, float]:
            level = self.points[number][axis]
            if level is None:
                return 0, number
            if isinstance(level, str):
                return 2, number
            return 1, level

        found = defaultdict(list)
        for number in sorted(numbers or self.numbers, key=order):
            found[self.label(number, axis)].append(number)
        return dict(found)

    def matching_pairs(
        self, ours: Sequence[int], theirs: Sequence[int], free: Collection[str]
    ) -> Iterator[tuple[int, int]]:
        """The pairs that agree in whether they sample, and in every axis that is active in both and not `free`."""
        groups = itertools.product(self._by_active_axes(ours).items(), self._by_active_axes(theirs).items())
        for (our_axes, our_numbers), (their_axes, their_numbers) in groups:
            axes = sorted((our_axes & their_axes) - set(free))
            by_levels = defaultdict(list)
            for number in their_numbers:
                by_levels[tuple(self.points[number][axis] for axis in axes)].append(number)
            for number in our_numbers:
                for match in by_levels[tuple(self.points[number][axis] for axis in axes)]:
                    yield number, match

    def _by_active_axes(self, numbers: Sequence[int]) -> dict[frozenset[str], list[int]]:
        groups = defaultdict(list)
        for number in numbers:
            active = [axis for axis, level in self.points[number].items() if level is not None or axis == "temperature"]
            groups[frozenset(active)].append(number)
        return groups

    def effect(self, axis: str) -> Effect:
        """One parameter's gains, from the level that pairs with the most others. A tie goes to the baseline's."""
        levels = self.levels(axis)

        def pairs_with(reference: str) -> dict[str, list[tuple[int, int]]]:
            found = {}
            for level, numbers in levels.items():
                if level != reference:
                    found[level] = list(self.matching_pairs(numbers, levels[reference], free=[axis]))
            return {level: pairs for level, pairs in found.items() if pairs}

        commonest = sorted(levels, key=lambda level: -len(levels[level]))[:MOST_REFERENCES]
        options = {level: pairs_with(level) for level in [self.label(BASELINE, axis), *commonest]}
        reference = max(options, key=lambda level: len(options[level]))
        gains = {level: [self.gain(*pair) for pair in pairs] for level, pairs in options[reference].items()}
        return Effect(reference, gains)

    def plane(self, x: str, y: str) -> pd.DataFrame:
        """The numbers of the largest set of settings that differ only in `x` and `y`. Of equal sets, the best one."""
        largest: dict[tuple[str, str], int] = {}
        for anchor in self.numbers[:MOST_ANCHORS]:
            members = [number for number, _ in self.matching_pairs(self.numbers, [anchor], free=[x, y])]
            cells = {(self.label(number, y), self.label(number, x)): number for number in members}
            if len(cells) == len(members) and len(cells) > len(largest):
                largest = cells
        rows = list(self.levels(y, largest.values()))
        columns = list(self.levels(x, largest.values()))
        return pd.DataFrame([[largest.get((row, column), np.nan) for column in columns] for row in rows], rows, columns)


def axis_of(parameter: Any) -> Any:
    return "temperature" if parameter == "do_sample" else parameter
