"""Evaluating settings on the tuning examples, so that the run can rank them."""

from collections import defaultdict
from collections.abc import Sequence

import pandas as pd

from ..common.fingerprints import unit_interval
from ..common.messages import count
from ..evidence.gains import TuningGains
from ..evidence.run import BASELINE, Run
from ..examples.splits import TUNING
from ..serving.parameters import Setting
from . import racing
from .evaluator import Evaluator
from .search import Search

OUT_OF_BOUNDS = 1e9  # a search goes by rank, so this puts a setting that breaks a bound below all that do not


def tune(run: Run, evaluator: Evaluator, search: Search | None, race: bool) -> None:
    """Add the rows of the listed settings to the run, and then of those that a search of the ranges proposes."""
    _evaluate(run, evaluator, range(len(run.settings)), race, "Tuning")
    if search:
        search.run(lambda proposed: _evaluate_proposed(run, evaluator, proposed, race))


def _evaluate(run: Run, evaluator: Evaluator, numbers: Sequence[int], race: bool, label: str) -> None:
    if race:
        _race(run, evaluator, numbers, label)
    else:
        settings = {number: run.settings[number] for number in numbers}
        run.add(evaluator.evaluate(run, run.examples_in(TUNING), settings, label))


def _race(run: Run, evaluator: Evaluator, numbers: Sequence[int], label: str) -> None:
    """The baseline, or the best setting so far, runs to the end beside them."""
    shuffled = sorted(run.examples_in(TUNING), key=lambda e: unit_interval("race", run.options["seed"], e.key))
    by_unit = defaultdict(list)
    for example in shuffled:
        by_unit[example.unit].append(example)
    keep = run.best if run.rows else BASELINE

    def measure(units: Sequence[str], alive: list[int]) -> pd.DataFrame:
        examples = [example for unit in units for example in by_unit[unit]]
        done = {row["setting"] for row in run.rows if row["id"] == examples[0].id}
        missing = {number: run.settings[number] for number in alive if number not in done}
        if missing:
            heading = f"{label}, {count(len(missing), 'setting')} in the race"
            run.add(evaluator.evaluate(run, examples, missing, heading))
        rows = run.frame[run.frame["id"].isin([example.id for example in examples])]
        return run.score_matrix(run.metrics[0], rows)

    def barred() -> list[int]:
        if not run.bounds:
            return []
        return run.table.loc[~run.table["meets"], "setting"].tolist()

    settings = {number: run.settings[number] for number in (keep, *numbers)}
    while True:  # a leader may break a bound late, and then those that were dropped for it get their turn
        rows_before = len(run.rows)
        racing.race(list(by_unit), settings, keep, measure, barred)
        if not run.bounds or len(run.rows) == rows_before:
            return


def _evaluate_proposed(run: Run, evaluator: Evaluator, proposed: list[Setting], race: bool) -> list[float]:
    """Each setting's paired gain over the baseline, which is fair also to those that a race dropped."""
    known = len(run.settings)
    numbers = [run.include(setting) for setting in proposed]
    if len(run.settings) > known:
        _evaluate(run, evaluator, range(known, len(run.settings)), race, "Searching")
    gain = TuningGains(run, run.metrics[0])
    gains = [gain(number, over=BASELINE) for number in numbers]
    if not run.bounds:
        return gains
    table = run.table.set_index("setting")
    penalties = OUT_OF_BOUNDS * (~table["meets"] + run.shortfall())
    return [gain - penalties[number] for number, gain in zip(numbers, gains, strict=True)]
