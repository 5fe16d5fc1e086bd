"""Comparing runs. Each way first joins them into one run with `merge`, on the examples that they share."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from ..common.fingerprints import fingerprint
from ..common.messages import count, warn
from ..examples.splits import HOLDOUT, SPLIT_NAMES, TUNING, Example
from ..space import RUN, own_value, prompt_of
from . import comparing
from .run import BASELINE, Row, Run
from .verdict import Design, MetricSpec, Parties, Verdict, judge

# Scores rows again with the first run's metrics, given the examples by id. Only a run that has its model has one.
Rescore = Callable[[Sequence[Row], Mapping[Any, Mapping[str, Any]]], list[Row]]
NOTHING_SHARED = "have no {} example in common; sweep them on the same inputs, holdout and group"


class Entry(NamedTuple):
    """A run in a comparison."""

    name: str
    title: str  # in a sentence
    run: Run
    numbers: Sequence[int]  # of the settings that take part


def against(run: Run, other: Run, rescore: Rescore | None, margin: float) -> Verdict:
    """One run's best setting against the other's, on the examples that both held out."""
    name = run.options["name"] or "this run"
    other_name = other.options["name"] or "the other run"
    entries = [Entry(name, name, run, [run.best]), Entry(other_name, other_name, other, [other.best])]
    pair = merge(entries, rescore, same_split=False)
    if run.options["holdout"] and other.options["holdout"]:
        design = Design("held-out", margin=margin)
        ids = _ids(pair, 0, HOLDOUT) & _ids(pair, 1, HOLDOUT)
    else:
        design = Design(None, margin=margin)
        ids = {example.id for example in pair.examples}
    parties = Parties(name, other_name, run.unit_name, if_keep=f"Stay with {other_name}.")
    verdict = _judge_pair(pair, 0, 1, ids, parties, design)
    return verdict.explained(verdict.explanation, comparing.on_batches(pair, [0, 1]))


def gate(old: Run, new: Run, margin: float) -> Verdict:
    """What `new` would export against what `old` would, on all shared examples that did not choose the new setting."""
    before = comparing.supported(old)
    after = comparing.supported(new)
    old_title = f"the old run ({old.label(before)})"
    new_title = f"the new run ({new.label(after)})"
    entries = [Entry("old", old_title, old, [before]), Entry("new", new_title, new, [after])]
    pair = merge(entries, None, same_split=False)
    shared = {example.id for example in pair.examples}
    if after == BASELINE:
        design = Design("shared", margin=margin)
        unbiased = shared
    else:
        unbiased = _ids(pair, 1, HOLDOUT)
        design = Design("held-out" if unbiased else None, margin=margin)
    parties = Parties(new_title, old_title, old.unit_name, if_keep="Stay with the old run.")
    verdict = _judge_pair(pair, 1, 0, unbiased or shared, parties, design)
    if verdict.no_worse:
        return verdict

    sentences = [verdict.explanation]
    chose_the_old = unbiased & _ids(pair, 0, TUNING)
    if chose_the_old and before != BASELINE:
        sentences.append(f"The old setting was chosen on {len(chose_the_old):,} of these examples, which flatters it.")
    if after != BASELINE:
        sentences.append(
            "Every example would count if the new run had not chosen its setting: sweep it with --baseline-only."
        )
    return verdict.explained(*sentences)


def compare(runs: Mapping[str, Run], rescore: Rescore | None) -> tuple[Run, list[tuple[str, int]]]:
    """The runs as one, whose baseline is the first one's. Also gives each setting's run and its number there."""
    if len({(bool(run.options["holdout"]), run.simultaneous) for run in runs.values()}) > 1:
        raise ValueError("these runs reach their verdicts in different ways; sweep all with one holdout= and verdict=")
    entries = []
    for name, run in runs.items():
        numbers = sorted({BASELINE, run.best})  # only these ran on both splits
        if run.simultaneous:  # its interval must allow for every setting that had a chance
            numbers = list(range(len(run.settings)))
        entries.append(Entry(name, f"the run {name!r}", run, numbers))
    merged = merge(entries, rescore, same_split=True)
    for split, split_name in SPLIT_NAMES.items():
        if entries[0].run.examples_in(split) and not merged.examples_in(split):
            raise ValueError("the runs " + NOTHING_SHARED.format(split_name))
    return merged, [(entry.name, number) for entry in entries for number in entry.numbers]


def merge(entries: Sequence[Entry], rescore: Rescore | None, same_split: bool) -> Run:
    """One run with the entries' settings in order, each with its run's name as an axis, under the first run's ids.

    It holds the examples that every run has. With `same_split`, only those that also lie in one split in all of them.
    """
    first = entries[0].run
    metrics = first.metrics
    if not rescore:
        metrics = _common_metrics(entries)
    id_maps = [_matching_ids(first, entry.run, same_split, check_references=not rescore) for entry in entries]
    shared = set.intersection(*(set(ids.values()) for ids in id_maps))
    examples = [example for example in first.examples if example.id in shared]
    dropped = {metric.name for metric in first.metrics if metric not in metrics}
    require = {column: bound for column, bound in first.options.get("require", {}).items() if column not in dropped}
    merged = Run(
        description=first.description | {"stand_in": any(entry.run.stand_in for entry in entries)},
        resolver=first.resolver,
        metrics=metrics,
        examples=examples,
        settings=[],
        options=first.options | {"require": require},
        versions=first.versions,
        few_shot=first.few_shot,
        method_switched=any(entry.run.method_switched for entry in entries),
    )

    prompt_axes = dict.fromkeys(axis for entry in entries for each in entry.run.settings for axis in prompt_of(each))
    for (name, _, run, numbers), ids in zip(entries, id_maps, strict=True):
        own_prompt = {axis: own_value(axis, run.resolver.profile) for axis in prompt_axes}
        for number in numbers:
            new_number = len(merged.settings)
            merged.settings.append({RUN: name, **own_prompt, **run.settings[number]})
            rows = [row for row in run.rows if row["setting"] == number and ids.get(row["id"]) in shared]
            rows = [{**row, "id": ids[row["id"]], "setting": new_number} for row in rows]
            if rescore and run is not first:
                rows = rescore(rows, {example.id: example.columns for example in examples})
            merged.add(rows)
            merged.tried_before[new_number] = run.tried_before.get(number, 0)
            if number in run.replays:
                merged.replays[new_number] = run.replays[number]
        for axis, names in run.names.items():
            merged.names[axis] = names | merged.names.get(axis, {})
    return merged


def _matching_ids(run: Run, other: Run, same_split: bool, check_references: bool) -> dict[Any, Any]:
    """From the id of each of the other run's examples to the id of the one in `run` that asks the same."""

    def identifiers(example: Example) -> list[Any]:
        # The surest first. Templates that name different columns can give one row two keys. Ids tell copies apart.
        return [fingerprint(example.columns), (example.key, example.id), example.key]

    known = {identifier: example for example in run.examples for identifier in identifiers(example)}
    ids = {}
    other_references = 0
    for theirs in other.examples:
        ours = next((known[identifier] for identifier in identifiers(theirs) if identifier in known), None)
        if ours is None:
            continue
        if ours.columns["references"] != theirs.columns["references"]:
            other_references += 1
        if ours.split == theirs.split or not same_split:
            ids[theirs.id] = ours.id
    if other_references and check_references:
        warn(
            f"The runs have different references for {count(other_references, 'shared input')}, so those scores are "
            "not alike."
        )
    return ids


def _common_metrics(entries: Sequence[Entry]) -> list[MetricSpec]:
    metrics = entries[0].run.metrics
    for entry in entries:
        if metrics[0] not in entry.run.metrics:
            raise ValueError(f"{entry.title} was not scored with {metrics[0].name}; sweep it again with that metric")
        metrics = [metric for metric in metrics if metric in entry.run.metrics]
    return metrics


def _ids(run: Run, number: int, split: str) -> set[Any]:
    return {row["id"] for row in run.rows if row["setting"] == number and row["split"] == split}


def _judge_pair(pair: Run, candidate: int, baseline: int, ids: set[Any], parties: Parties, design: Design) -> Verdict:
    """Judge one setting of a merged run against the other, on the examples with these ids."""
    if not ids:
        raise ValueError("the two runs " + NOTHING_SHARED.format("held-out"))
    margin = design.margin
    if isinstance(margin, bool) or not (isinstance(margin, Real) and 0 <= margin < math.inf):
        raise ValueError(f"margin is the loss that you would accept, so 0 or more, got {margin!r}")
    outputs = []
    scores = []
    for number in (candidate, baseline):
        rows = pair.frame[pair.frame["setting"] == number]
        outputs.append(rows.groupby("id")["output"].agg(frozenset).to_dict())
        scores.append(pair.unit_means(rows[rows["id"].isin(ids)]).droplevel("setting"))
    design = design._replace(identical=outputs[0] == outputs[1])
    return judge(scores[0], scores[1], pair.metrics, parties, design)
