"""Run against run, on the examples that they share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import pandas as pd

from ..common.fingerprints import fingerprint
from ..common.messages import count, warn
from ..examples.splits import HOLDOUT, TUNING, Example
from ..space import RUN, own_value, prompt_of
from . import comparing
from .run import BASELINE, Run
from .verdict import Parties, Scale, Trial, Verdict, judge

# Scores rows afresh with a live run's metrics, given the examples by id, so that all sides meet one yardstick.
Rescore = Callable[[list[dict[str, Any]], Mapping[Any, Mapping[str, Any]]], None]
NOTHING_SHARED = "have no {}example in common; sweep them on the same inputs, holdout and group"


def between(run: Run, other: Run, rescore: Rescore | None, margin: float) -> Verdict:
    """This run's best setting against the other's, on the examples that both held out."""
    ours, theirs = _paired(run, run.best, other, other.best, rescore)
    held_out = bool(run.options["holdout"] and other.options["holdout"])
    ids = set(ours.loc[ours["split"] == HOLDOUT, "id"]) & set(theirs.loc[theirs["split"] == HOLDOUT, "id"])
    if held_out and not ids:
        raise ValueError("the two runs " + NOTHING_SHARED.format("held-out "))
    names = run.options["name"] or "this run", other.options["name"] or "the other run"
    trial = Trial("held-out" if held_out else None, margin=margin)
    scales = run.scales if rescore else _common_scales([run, other], names)
    verdict = _judged(run, ours, theirs, ids if held_out else set(ours["id"]), scales, names, trial)
    return verdict.adding(*comparing.batch_remarks((run, run.best), (other, other.best)))


def gate(old: Run, new: Run, margin: float) -> Verdict:
    """What `new` would export against what `old` would, on all shared examples that did not choose the new setting."""
    before, after = comparing.supported(old), comparing.supported(new)
    theirs, ours = _paired(old, before, new, after, None)
    ids = set(ours.loc[(ours["split"] == HOLDOUT) | (after == BASELINE), "id"])
    names = f"the new run ({new.label(after)})", f"the old run ({old.label(before)})"
    trial = Trial(None if not ids else "shared" if after == BASELINE else "held-out", margin=margin)
    scales = _common_scales([old, new], names[::-1])
    verdict = _judged(old, ours, theirs, ids or set(ours["id"]), scales, names, trial)
    if verdict.no_worse:
        return verdict
    chose = theirs.loc[theirs["id"].isin(ids) & (theirs["split"] == TUNING) & (before != BASELINE), "id"].nunique()
    remarks = [f"The old setting was chosen on {chose:,} of these examples, which flatters it."] if chose else []
    alone = "Every example would count if the new run had not chosen its setting: sweep it with --baseline-only."
    return verdict.adding(*remarks, *[alone] * (after != BASELINE))


def _judged(
    run: Run,
    ours: pd.DataFrame,
    theirs: pd.DataFrame,
    ids: set[Any],
    scales: list[Scale],
    names: tuple[str, str],
    trial: Trial,
) -> Verdict:
    if isinstance(trial.margin, bool) or not (isinstance(trial.margin, Real) and 0 <= trial.margin < float("inf")):
        raise ValueError(f"margin is the loss that you would accept, so 0 or more, got {trial.margin!r}")
    texts = [rows.groupby("id")["output"].agg(frozenset).to_dict() for rows in (ours, theirs)]
    measuring = replace(run, scales=scales)
    tables = [measuring.by_unit(rows[rows["id"].isin(ids)]).droplevel("setting") for rows in (ours, theirs)]
    parties = Parties(*names, run.unit_name, if_keep=f"Stay with {names[1].partition(' (')[0]}.")
    return judge(tables[0], tables[1], scales, parties, trial._replace(identical=texts[0] == texts[1]))


def _paired(run: Run, number: int, other: Run, rival: int, rescore: Rescore | None) -> tuple[pd.DataFrame, ...]:
    """Two settings' rows for the examples that both ran on, under the first run's ids."""
    ours = run.frame[run.frame["setting"] == number]
    ids = {theirs.id: mine.id for theirs, mine in _partners(run, other, rescore)}
    known = set(ours["id"])
    rows = [{**r, "id": ids[r["id"]]} for r in other.rows if r["setting"] == rival and ids.get(r["id"]) in known]
    if not rows:
        raise ValueError("the two runs " + NOTHING_SHARED.format("held-out "))
    if rescore:
        rescore(rows, {example.id: example.columns for example in run.examples})
    theirs = pd.DataFrame(rows).astype({"id": ours["id"].dtype})
    return ours[ours["id"].isin(set(theirs["id"]))], theirs


def _partners(run: Run, other: Run, rescore: Rescore | None) -> list[tuple[Example, Example]]:
    """Each example of the other run that has one here which asks the same, with that one."""

    def marks(example: Example) -> list[Any]:
        # Templates that name different columns can give one row two keys. Ids only tell copies apart.
        return [fingerprint(example.columns), (example.key, example.id), example.key]

    known = {mark: example for example in run.examples for mark in marks(example)}
    found = ((example, next((known[m] for m in marks(example) if m in known), None)) for example in other.examples)
    pairs = [(theirs, mine) for theirs, mine in found if mine]
    if not rescore and (unlike := sum(a.columns["references"] != b.columns["references"] for a, b in pairs)):
        warn(f"The runs have different references for {count(unlike, 'shared input')}, so those scores are not alike.")
    return pairs


def _common_scales(runs: Sequence[Run], names: Sequence[str]) -> list[Scale]:
    first = runs[0].scales[0]
    if lacking := [name for run, name in zip(runs, names, strict=True) if first not in run.scales]:
        raise ValueError(f"{lacking[0]} was not scored with {first.name}; sweep it again with that metric")
    return [scale for scale in runs[0].scales if all(scale in run.scales for run in runs)]


def merged(runs: Mapping[str, Run], rescore: Rescore | None) -> tuple[Run, list[tuple[str, int]]]:
    """The runs as one, with their names as an axis and the first one's baseline; and where each setting came from.

    It holds the examples that lie on the same side in every run. Of each run it takes the winner and the baseline,
    which are what has run on both sides, or for a simultaneous verdict every setting that had a chance.
    """
    first, *_ = runs.values()
    if len({(bool(run.options["holdout"]), run.simultaneous) for run in runs.values()}) > 1:
        raise ValueError("these runs reach their verdicts in different ways; sweep all with one holdout= and verdict=")
    scales = first.scales if rescore else _common_scales([*runs.values()], [f"the run {name!r}" for name in runs])
    ids = {
        name: {theirs.id: mine.id for theirs, mine in _partners(first, run, rescore) if theirs.split == mine.split}
        for name, run in runs.items()
    }
    shared = set.intersection(*(set(each.values()) for each in ids.values()))
    examples = [example for example in first.examples if example.id in shared]
    if lacking := {example.split for example in first.examples} - {example.split for example in examples}:
        raise ValueError("the runs " + NOTHING_SHARED.format("tuning " if TUNING in lacking else "held-out "))
    dropped = {scale.name for scale in first.scales if scale not in scales}
    require = {c: b for c, b in first.options.get("require", {}).items() if c not in dropped}
    whole = replace(first, scales=scales, examples=examples, settings=[], rows=[], notes=[], names={}, number=None)
    whole.options, whole.replays, whole.tried_before = first.options | {"require": require}, {}, {}
    whole.served = {}
    whole.work, whole.description = {}, first.description | {"stand_in": any(run.stand_in for run in runs.values())}
    axes = dict.fromkeys(axis for run in runs.values() for setting in run.settings for axis in prompt_of(setting))
    origins = []
    for name, run in runs.items():
        for number in range(len(run.settings)) if run.simultaneous else dict.fromkeys((BASELINE, run.best)):
            place, own = len(whole.settings), {axis: own_value(axis, run.resolver.profile) for axis in axes}
            rows = [row for row in run.rows if row["setting"] == number and ids[name].get(row["id"]) in shared]
            rows = [{**row, "id": ids[name][row["id"]], "setting": place} for row in rows]
            if rescore and run is not first:
                rescore(rows, {example.id: example.columns for example in examples})
            whole.settings.append({RUN: name, **own, **run.settings[number]})
            whole.add(rows)
            whole.tried_before[place] = run.tried_before.get(number, 0)
            whole.replays |= {place: run.replays[number]} if number in run.replays else {}
            origins.append((name, number))
        for axis, named in run.names.items():
            whole.names[axis] = named | whole.names.get(axis, {})
    whole.switched = any(run.switched for run in runs.values())
    return whole, origins
