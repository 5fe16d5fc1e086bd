"""Proposing values from ranges with Optuna, in batches of trials that share one decode tree."""

from collections.abc import Sequence
from typing import Any

from ..common.messages import import_extra
from ..evidence import ranking
from ..evidence.gains import TuningGains
from ..evidence.rows import BASELINE
from ..evidence.run import Run
from ..profiles.parameters import NUMBERS, WHOLE_NUMBERS
from ..profiles.resolver import Resolver
from ..serving.handler import Setting
from ..serving.handler_features.client_formats import clamp
from ..space import Grid, Range, resolve
from .search import Batch, Proposer

BROKEN_REQUIREMENT = 1e9  # a penalty that ranks such a setting below all that meet the requirements
BATCH = 12  # trials
DIGITS = 3  # a default of 0.7134 would claim more than a sweep can know


def has_range(grid: Grid) -> bool:
    return any(isinstance(axis, Range) for axis in grid.values())


def corners(grid: Grid, resolver: Resolver) -> Grid:
    """The grid with each range as its two ends, which is what must be valid."""
    ends = {}
    for name, axis in grid.items():
        if not isinstance(axis, Range):
            continue
        resolve({name: axis.low}, resolver)  # a misspelt name gets its usual error
        if name not in NUMBERS:
            raise ValueError(f"{name} is not a number that can be searched; list its values")
        resolve({name: axis.high}, resolver)
        if not axis.low < axis.high or (axis.log and axis.low <= 0):
            raise ValueError(f"the range of {name} needs low below high, and above 0 with log=True, got {axis}")
        ends[name] = [axis.low, axis.high]
    return grid | ends


class Trials:
    """The proposer for ranges, which asks Optuna's TPE sampler."""

    def __init__(self, grids: Sequence[Grid], resolver: Resolver, trials: int, seed: int) -> None:
        self.optuna = import_extra("optuna", "searching a Range")
        self.grids = grids
        self.resolver = resolver
        self.trials = trials
        self.seed = seed
        self.names = [name for grid in grids for name, axis in grid.items() if isinstance(axis, Range)]

    def propose(self, run: Run) -> Proposer:
        """Yield batches of new settings, chosen from the seed and the scores so far."""
        verbosity = self.optuna.logging.get_verbosity()
        self.optuna.logging.set_verbosity(self.optuna.logging.WARNING)
        try:
            sampler = self.optuna.samplers.TPESampler(
                seed=self.seed % 2**32, n_startup_trials=BATCH, constant_liar=True
            )
            study = self.optuna.create_study(direction="maximize", sampler=sampler)
            for start in range(0, self.trials, BATCH):
                trials = [study.ask() for _ in range(min(BATCH, self.trials - start))]
                known = len(run.settings)
                numbers = [run.include(self._suggest(trial)) for trial in trials]
                if len(run.settings) > known:
                    yield Batch("Searching", range(known, len(run.settings)))
                for trial, score in zip(trials, _gains(run, numbers), strict=True):
                    study.tell(trial, score)
        finally:
            self.optuna.logging.set_verbosity(verbosity)

    def _suggest(self, trial: Any) -> Setting:
        grid = trial.suggest_categorical("grid", range(len(self.grids)))
        point = {}
        for name, axis in self.grids[grid].items():
            label = f"{grid}.{name}"
            if not isinstance(axis, Range):
                index = trial.suggest_categorical(label, range(len(axis)))
                point[name] = list(axis)[index]
            elif name in WHOLE_NUMBERS:
                point[name] = trial.suggest_int(label, int(axis.low), int(axis.high), log=axis.log)
            else:
                value = trial.suggest_float(label, axis.low, axis.high, log=axis.log)
                point[name] = clamp(float(f"{value:.{DIGITS}g}"), axis.low, axis.high)
        return resolve(point, self.resolver)


def _gains(run: Run, numbers: Sequence[int]) -> list[float]:
    """Each setting's paired gain over the baseline, which is fair also to those that a race dropped."""
    gain = TuningGains(run, run.metrics[0])
    gains = [gain(number, over=BASELINE) for number in numbers]
    if not run.requirements:
        return gains
    table = run.table.set_index("setting")
    penalties = BROKEN_REQUIREMENT * (~table["meets"] + ranking.shortfall(run))
    return [gain - penalties[number] for number, gain in zip(numbers, gains, strict=True)]
