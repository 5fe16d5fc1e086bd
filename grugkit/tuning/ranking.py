"""Measuring settings on the tuning side, so that the run can rank them."""

from collections.abc import Sequence

import pandas as pd

from ..common.fingerprints import unit_interval
from ..common.messages import count
from ..evidence import bounds
from ..evidence.run import BASELINE, Run
from ..examples.splits import TUNING, Example
from ..serving.parameters import Setting
from . import racing
from .bench import Bench
from .search import Search

OUT_OF_BOUNDS = 1e9  # a search goes by rank, so this puts a setting that breaks a bound below all that do not


def tune(run: Run, bench: Bench, search: Search | None, race: bool) -> None:
    """The listed settings first, then those that a search of the ranges proposes."""
    _measure(run, bench, list(range(len(run.settings))), race, "Tuning")
    if search:
        search.run(lambda wave: _measure_wave(run, bench, wave, race))


def _measure(run: Run, bench: Bench, numbers: list[int], race: bool, label: str) -> None:
    """In a race, the settings are paced by the baseline or the best so far."""
    examples = run.side(TUNING)
    if not race:
        run.add(bench.measure(run, examples, {number: run.settings[number] for number in numbers}, label))
        return
    members: dict[str, list[Example]] = {}
    for example in sorted(examples, key=lambda example: unit_interval("race", run.options["seed"], example.key)):
        members.setdefault(example.unit, []).append(example)
    pacer, first = run.best if run.rows else BASELINE, run.scales[0]

    def measure(units: Sequence[str], alive: list[int]) -> pd.DataFrame:
        chosen = [example for unit in units for example in members[unit]]
        done = {row["setting"] for row in run.rows if row["id"] == chosen[0].id}
        if todo := {number: run.settings[number] for number in alive if number not in done}:
            run.add(bench.measure(run, chosen, todo, f"{label}, {count(len(todo), 'setting')} in the race"))
        rows = run.frame[run.frame["id"].isin([example.id for example in chosen])]
        return first.sign * run.by_unit(rows)[first.name].unstack("setting")

    def barred() -> list[int]:
        return run.table.loc[~run.table["meets"], "setting"].tolist() if run.bounds else []

    runners = {number: run.settings[number] for number in (pacer, *numbers)}
    while True:  # a leader may break a bound late, and then those that were dropped for it get their turn
        before = len(run.rows)
        racing.race(list(members), runners, pacer, measure, barred)
        if not run.bounds or len(run.rows) == before:
            return


def _measure_wave(run: Run, bench: Bench, wave: list[Setting], race: bool) -> list[float]:
    """Each setting's paired gain over the baseline, which is fair also to those that a race dropped."""
    known = len(run.settings)
    numbers = [run.include(setting) for setting in wave]
    if new := list(range(known, len(run.settings))):
        _measure(run, bench, new, race, "Searching")
    first = run.scales[0]
    scores = first.sign * run.by_unit(run.generations(TUNING))[first.name].unstack("setting")
    gains = [float((scores[number] - scores[BASELINE]).mean()) for number in numbers]
    if not run.bounds:
        return gains
    table = run.table.set_index("setting")
    penalties = OUT_OF_BOUNDS * (~table["meets"] + bounds.shortfall(run.bounds, table))
    return [gain - penalties[number] for number, gain in zip(numbers, gains, strict=True)]
