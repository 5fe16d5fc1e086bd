"""Searching ranges with Optuna, in waves of trials that share one decode tree."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..common.messages import import_extra
from ..serving.parameters import NUMBERS, Setting
from ..serving.profile import Resolver
from ..space import Grid, Range, resolve

WAVE = 12
DIGITS = 3  # a default of 0.7134 would claim more than a sweep can know


def has_range(grid: Grid) -> bool:
    return any(isinstance(axis, Range) for axis in grid.values())


def corners(grid: Grid, resolver: Resolver) -> Grid:
    """The grid with each range as its two ends, which is what must be valid."""
    for name, axis in grid.items():
        if not isinstance(axis, Range):
            continue
        if name not in NUMBERS:
            resolve({name: axis.low}, resolver)  # a misspelt name gets its usual error
            raise ValueError(f"{name} is not a number that can be searched; list its values")
        for end in (axis.low, axis.high):
            resolve({name: end}, resolver)
        if not axis.low < axis.high or (axis.log and axis.low <= 0):
            raise ValueError(f"the range of {name} needs low below high, and above 0 with log=True, got {axis}")
    return {name: [axis.low, axis.high] if isinstance(axis, Range) else axis for name, axis in grid.items()}


class Search:
    def __init__(self, grids: Sequence[Grid], resolver: Resolver, trials: int, seed: int) -> None:
        self.optuna = import_extra("optuna", "searching a Range")
        self.grids, self.resolver, self.trials, self.seed = grids, resolver, trials, seed

    def run(self, measure: Callable[[list[Setting]], list[float]]) -> None:
        """`measure` scores a wave of settings, higher being better. The same seed and scores give the same waves."""
        verbosity = self.optuna.logging.get_verbosity()
        self.optuna.logging.set_verbosity(self.optuna.logging.WARNING)
        try:
            sampler = self.optuna.samplers.TPESampler(seed=self.seed % 2**32, n_startup_trials=WAVE, constant_liar=True)
            study = self.optuna.create_study(direction="maximize", sampler=sampler)
            for start in range(0, self.trials, WAVE):
                wave = [study.ask() for _ in range(min(WAVE, self.trials - start))]
                scores = measure([resolve(dict(self._point(trial)), self.resolver) for trial in wave])
                for trial, score in zip(wave, scores, strict=True):
                    study.tell(trial, score)
        finally:
            self.optuna.logging.set_verbosity(verbosity)

    def _point(self, trial: Any) -> Iterator[tuple[str, Any]]:
        which = trial.suggest_categorical("grid", range(len(self.grids)))
        for name, axis in self.grids[which].items():
            label = f"{which}.{name}"
            if not isinstance(axis, Range):
                yield name, list(axis)[trial.suggest_categorical(label, range(len(axis)))]
            elif NUMBERS[name].kind is int:
                yield name, trial.suggest_int(label, int(axis.low), int(axis.high), log=axis.log)
            else:
                value = float(f"{trial.suggest_float(label, axis.low, axis.high, log=axis.log):.{DIGITS}g}")
                yield name, min(max(value, axis.low), axis.high)
