"""Setting against baseline, and run against run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from ..common.fingerprints import fingerprint
from ..common.markup import TextFrame
from ..common.messages import count
from ..examples.splits import HOLDOUT, TUNING, Example
from ..metrics import Metric
from .run import BASELINE, Run
from .verdict import Parties, Verdict, judge


def verdict_on(run: Run, number: int) -> Verdict:
    held_out = bool(run.options["holdout"])
    split, is_best = HOLDOUT if held_out else TUNING, number == run.best
    argument = "setting=results.best" if is_best else "setting=..."
    parties = Parties(
        f"{'the winner' if is_best else 'the chosen setting'} ({run.label(number)})",
        unit=run.unit_name,
        if_better="Export it." if is_best else f"Export it with export(folder, {argument}).",
        if_unclear=f"Export keeps the baseline; to ship this setting anyway, use export(folder, {argument}).",
    )
    candidate = run.units(split, number)
    verdict = judge(candidate, run.units(split, BASELINE), run.scales, parties, held_out)
    if is_best and (reason := run.stalemate()):
        verdict = replace(verdict, outcome="keep", needed=None, sentence=f"Keep: {reason}")
    elif number == BASELINE:
        outcome = "keep" if held_out else "unconfirmed"
        won = is_best and len(run.table) > 1
        label = run.label(BASELINE)
        fact = f"the baseline ({label}) won on the tuning examples" if won else f"this is the baseline ({label})"
        units = count(verdict.units, "held-out " * held_out + run.unit_name)
        scored = f" It scored {verdict.score:.3f} {run.scales[0].label} on {units}."
        sentence = f"{outcome.capitalize()}: {fact}.{scored if verdict.units else ''}"
        verdict = replace(verdict, outcome=outcome, needed=None, interval=(0.0, 0.0), sentence=sentence)
    elif tried := run.tried_before.get(number, 0):
        verdict = replace(verdict, tried_before=tried).adding(
            f"These held-out rows have judged {count(tried, 'other candidate')} before, and each try raises the odds "
            "of a lucky one."
        )
    return verdict.adding(*_cut_off_remarks(run, number), *_batch_remarks((run, number), (run, BASELINE)))


def supported(run: Run) -> int:
    """The setting that the verdict says to serve."""
    return run.best if verdict_on(run, run.best).outcome in ("better", "unconfirmed") else BASELINE


def _batch_remarks(*sides: tuple[Run, int]) -> list[str]:
    batched = {(id(run), number): run.replays[number] for run, number in sides if number in run.replays}
    agreed = [same for replays in batched.values() for same in replays]
    remark = (
        "The held-out examples ran in batches, whose 16-bit rounding changes single outputs but favours no setting: "
        f"{sum(agreed)} of {count(len(agreed), 'request')} replayed through the handler gave the same text. "
        "as_served=True runs them all that way."
    )
    return [remark] if batched else []


def _cut_off_remarks(run: Run, number: int) -> list[str]:
    shares = {
        n: (run.frame.loc[run.frame["setting"] == n, "finish_reason"] == "length").mean() for n in (number, BASELINE)
    }
    whose = {number: "the top setting's" if number == run.best else "the chosen setting's", BASELINE: "the baseline's"}
    parts = [f"{share:.0%} of {whose[n]}" for n, share in shares.items() if share > 0.5]
    return [f"Many outputs were cut off at max_new_tokens: {' and '.join(parts)}."] if parts else []


def between(run: Run, other: Run, metrics: Sequence[Metric] | None) -> Verdict:
    """With `metrics`, the other run's outputs are scored afresh, so that both sides meet one yardstick."""
    held_out = bool(run.options["holdout"] and other.options["holdout"])
    ours, theirs = (side.frame[side.frame["setting"] == side.best] for side in (run, other))
    if held_out:
        ours, theirs = (rows[rows["split"] == HOLDOUT] for rows in (ours, theirs))
    mine = {example.id: example for example in run.examples}
    theirs = theirs.assign(id=theirs["id"].map(_partners(run, other).get).astype(object))
    theirs = theirs[theirs["id"].isin(set(ours["id"]))].astype({"id": ours["id"].dtype})
    if theirs.empty:
        raise ValueError(
            "the two runs have no held-out example in common; sweep both on the same inputs, holdout and group"
        )
    if metrics:
        pairs = list(zip(theirs["output"], theirs["id"], strict=True))
        theirs = theirs.assign(**{m.name: [m(output, mine[id_].columns) for output, id_ in pairs] for m in metrics})
    elif missing := [scale.name for scale in run.scales if scale not in other.scales]:
        raise ValueError(f"the other run was not scored with {missing[0]}; sweep it again with that metric")
    names = [side.options["name"] for side in (run, other)]
    parties = Parties(names[0] or "this run", names[1] or "the other run", run.unit_name)
    tables = [run.by_unit(rows).droplevel("setting") for rows in (ours[ours["id"].isin(set(theirs["id"]))], theirs)]
    verdict = judge(tables[0], tables[1], run.scales, parties, held_out)
    return verdict.adding(*_batch_remarks((run, run.best), (other, other.best)))


def _partners(run: Run, other: Run) -> dict[Any, Any]:
    """For each id of the other run, the id here of the example that asks the same."""

    def marks(example: Example) -> list[Any]:
        # Templates that name different columns can give one row two keys. Ids only tell copies apart.
        return [fingerprint(example.columns), (example.key, example.id), example.key]

    ids = {mark: example.id for example in run.examples for mark in marks(example)}
    return {e.id: next((ids[mark] for mark in marks(e) if mark in ids), None) for e in other.examples}


def side_by_side(run: Run, number: int | None, name: str = "winner") -> pd.DataFrame:
    if number is None or run.generations(TUNING, number).empty:
        raise ValueError("that setting did not run on the tuning examples; pick a row of results.table")
    scale = run.scales[0]
    old, new = _typical(run, BASELINE), _typical(run, number)
    examples = [example for example in run.side(TUNING) if example.id in new.index]
    old, new = (side.loc[[example.id for example in examples]].reset_index() for side in (old, new))
    frame = TextFrame(
        {
            "id": new["id"],
            "input": [as_text(example.columns["input"]) for example in examples],
            "reference": ["\n".join(example.columns["references"]) for example in examples],
            "baseline": old["output"],
            name: new["output"],
            "baseline_score": old[scale.name],
            f"{name}_score": new[scale.name],
            "gain": scale.sign * (new[scale.name] - old[scale.name]),
        }
    )
    return frame.sort_values("gain", key=lambda gain: -gain.abs(), kind="stable", ignore_index=True)


def _typical(run: Run, number: int) -> pd.DataFrame:
    """For each tuning example, the sample that scored closest to its mean."""
    rows, name = run.generations(TUNING, number), run.scales[0].name
    distance = (rows[name] - rows.groupby("id", sort=False)[name].transform("mean")).abs().round(12)
    return rows.loc[distance.groupby(rows["id"], sort=False).idxmin()].set_index("id")


def as_text(given: Any) -> str:
    return (
        given if isinstance(given, str) else "\n".join(f"{turn['role']}: {turn.get('content') or ''}" for turn in given)
    )
