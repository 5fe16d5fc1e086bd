"""What one parameter does, from pairs of settings that differ in nothing else."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..examples.splits import TUNING
from ..serving.parameters import OFF, is_active
from ..space import PROMPT_AXES, RUN
from .run import BASELINE, Run
from .verdict import Scale

INACTIVE = "off"


class Effect(NamedTuple):
    reference: str  # the value that the others are measured from
    gains: dict[str, list[float]]  # for each other value, the gain in each pair. Empty if there are no pairs.


class Grid:
    """A run's settings by the parameters that vary. Temperature stands for sampling, since it is off without it."""

    def __init__(self, run: Run, scale: Scale) -> None:
        self.run, self.numbers = run, run.table["setting"].tolist()
        self.axes = list(dict.fromkeys("temperature" if name == "do_sample" else name for name in run.shown))
        self.points = {number: {axis: self._level(number, axis) for axis in self.axes} for number in self.numbers}
        scores = scale.sign * run.by_unit(run.generations(TUNING))[scale.name].unstack("setting")
        self._scores = {number: scores[number].to_numpy() for number in scores}

    def _level(self, number: int, axis: str) -> Any:
        """None where the parameter is inactive."""
        setting = self.run.settings[number]
        if axis in (*PROMPT_AXES, RUN):
            value = setting.get(axis, "the profile's")
            return (
                value if isinstance(value, int) and axis not in self.run.names else self.run.labels.short(axis, value)
            )
        value = setting.get(axis, OFF.get(axis))
        return None if not is_active(axis, setting) else value if type(value) in (int, float) else str(value)

    def label(self, number: int, axis: str) -> str:
        level = self.points[number][axis]
        return INACTIVE if level is None else str(level)

    def levels(self, axis: str, numbers: Collection[int] = ()) -> dict[str, list[int]]:
        """The settings that have each value: off, then numbers by size, then the rest as the space lists them."""

        def place(number: int) -> tuple[int, float]:
            level = self.points[number][axis]
            return (0, number) if level is None else (2, number) if isinstance(level, str) else (1, level)

        found = defaultdict(list)
        for number in sorted(numbers or self.numbers, key=place):
            found[self.label(number, axis)].append(number)
        return dict(found)

    def gain(self, number: int, over: int) -> float:
        """On the units that both ran on, which in a race are not all."""
        return float(np.nanmean(self._scores[number] - self._scores[over]))

    def alike(self, ours: Sequence[int], theirs: Sequence[int], but: Collection[str]) -> Iterator[tuple[int, int]]:
        """The pairs that agree in every other parameter that is active in both, and in whether they sample."""

        def by_active(numbers: Sequence[int]) -> Any:
            groups = defaultdict(list)
            for number in numbers:
                point = self.points[number]
                groups[frozenset(a for a in point if point[a] is not None or a == "temperature")].append(number)
            return groups.items()

        for (active, first), (other, second) in itertools.product(by_active(ours), by_active(theirs)):
            shared, index = sorted(active & other - set(but)), defaultdict(list)
            for number in second:
                index[tuple(self.points[number][axis] for axis in shared)].append(number)
            yield from ((a, b) for a in first for b in index[tuple(self.points[a][axis] for axis in shared)])

    def effect(self, axis: str) -> Effect:
        """Measured from the value that pairs with the most others, which is the baseline's if that does as well."""
        levels = self.levels(axis)

        def paired_with(reference: str) -> dict[str, list[tuple[int, int]]]:
            pairs = {n: list(self.alike(its, levels[reference], [axis])) for n, its in levels.items() if n != reference}
            return {name: found for name, found in pairs.items() if found}

        own = self.label(BASELINE, axis)
        options = {name: paired_with(name) for name in [own, *sorted(levels, key=lambda n: -len(levels[n]))[:8]]}
        reference = max(options, key=lambda name: len(options[name]))
        return Effect(reference, {n: [self.gain(*pair) for pair in pairs] for n, pairs in options[reference].items()})

    def plane(self, x: str, y: str) -> pd.DataFrame:
        """The numbers of settings that differ only in `x` and `y`: the most that do, and then those with the best."""
        best: dict[tuple[str, str], int] = {}
        for anchor in self.numbers[:100]:
            members = [number for number, _ in self.alike(self.numbers, [anchor], [x, y])]
            cells = {(self.label(number, y), self.label(number, x)): number for number in members}
            best = cells if len(members) == len(cells) > len(best) else best
        rows, columns = (list(self.levels(axis, best.values())) for axis in (y, x))
        return pd.DataFrame([[best.get((row, column), np.nan) for column in columns] for row in rows], rows, columns)
