"""Comparing runs. Each way first joins them into one run with `merge`, on the examples that they share."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

from ..common.messages import count, warn, with_remarks
from ..examples.sameness import Example, joined_groups, matching, not_shown
from ..examples.splits import HOLDOUT, SPLIT_NAMES, TUNING
from ..space import RUN, own_value, prompt_of
from . import run_verdict
from .explaining import Wording, followed_by, judge
from .merged_run import MergedRun
from .paired_scores import paired_scores
from .rows import BASELINE, Row
from .run import Run
from .run_parts import PromptData, Tries
from .scores import MetricSpec
from .verdict import Design, Verdict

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
    name = run.options.name or "this run"
    other_name = other.options.name or "the other run"
    if name == other_name:
        name = "this run"
        other_name = "the other run"
    entries = [Entry(name, name, run, [run.best]), Entry(other_name, other_name, other, [other.best])]
    pair = merge(entries, rescore, same_split=False)
    if run.options.holdout and other.options.holdout:
        design = Design("held-out", margin=margin)
        ids = _ids(pair, 0, HOLDOUT) & _ids(pair, 1, HOLDOUT)
    else:
        design = Design(None, margin=margin)
        ids = {example.id for example in pair.examples}
    wording = Wording(
        f"the best setting of {name} ({run_verdict.label_without_run(pair, 0)})",
        f"the best of {other_name} ({run_verdict.label_without_run(pair, 1)})",
        pair.group_noun,
        ("this", "against"),
        if_keep="" if margin else f"Stay with {other_name}.",
    )
    verdict = _judge_pair(pair, 0, 1, ids, wording, design)
    if margin:
        advice = f"ship {name}." if verdict.no_worse else f"stay with {other_name}."
        verdict = replace(verdict, advice=followed_by(advice, verdict.advice))
    left_out = _on_what_is_left_out(entries, same_split=bool(design.examples))
    return verdict.with_notes(left_out, run_verdict.on_batches(pair, [0, 1]), *_on_servers(entries))


def gate(old: Run, new: Run, margin: float) -> Verdict:
    """What `new` would export against what `old` would, on all shared examples that did not choose the new setting."""
    before = run_verdict.supported(old)
    after = run_verdict.supported(new)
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
    wording = Wording(
        new.label(after), old.label(before), pair.group_noun, ("new run", "old run"), if_keep="Stay with the old run."
    )
    verdict = _judge_pair(pair, 1, 0, unbiased or shared, wording, design)
    sentences = [_on_what_is_left_out(entries, same_split=False), *_on_servers(entries)]
    if verdict.no_worse:
        return verdict.with_notes(*sentences)

    chose_the_old = unbiased & _ids(pair, 0, TUNING)
    if chose_the_old and before != BASELINE:
        sentences.append(f"The old setting was chosen on {len(chose_the_old):,} of these examples, which flatters it.")
    if after != BASELINE:
        sentences.append(
            "Every example would count if the new run had not chosen its setting: sweep it with --baseline-only."
        )
    return verdict.with_notes(*sentences)


def compare(runs: Mapping[str, Run], rescore: Rescore | None) -> tuple[Run, list[tuple[str, int]]]:
    """The runs as one, whose baseline is the first one's. Also gives each setting's run and its number there."""
    if len({(bool(run.options.holdout), run.simultaneous) for run in runs.values()}) > 1:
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
    origins = [(entry.name, number) for entry in entries for number in entry.numbers]
    left_out = _on_what_is_left_out(entries, same_split=True)
    remarks = {name: " ".join([left_out, *_on_servers(entries, {name, entries[0].name})]).strip() for name in runs}
    merged.notes.on_settings = {str(number): remarks[name] for number, (name, _) in enumerate(origins)}
    return merged, origins


def merge(entries: Sequence[Entry], rescore: Rescore | None, same_split: bool) -> Run:
    """One run with the entries' settings in order, each with its run's name as an axis, under the first run's ids.

    It holds the examples that every run has. With `same_split`, only those that also lie in one split in all of them.
    A run that was confirmed on a server brings the server's rows.
    """
    for entry in entries:
        if entry.run.best in entry.numbers and entry.run.awaits_confirming(entry.run.best):
            raise ValueError(f"the winner of {entry.title} has not run on the held-out examples. {run_verdict.CONFIRM}")
    first = entries[0].run
    metrics = first.metrics
    if not rescore:
        metrics = _common_metrics(entries)
    partners = [_partners(entry, entries, same_split, check_references=not rescore) for entry in entries]
    examples = [example for example in first.examples if all(example.id in each for each in partners)]
    groups = joined_groups(*([each[example.id].group for example in examples] for each in partners))
    examples = [replace(example, group=group) for example, group in zip(examples, groups, strict=True)]
    dropped = {metric.name for metric in first.metrics if metric not in metrics}
    require = {column: tests for column, tests in (first.options.require or {}).items() if column not in dropped}
    group = next((entry.run.options.group for entry in entries if entry.run.options.group), None)
    merged = MergedRun(
        description=replace(first.description, stand_in=any(entry.run.description.stand_in for entry in entries)),
        weights=_weights(entries),
        resolver=first.resolver,
        metrics=metrics,
        examples=examples,
        settings=[],
        options=replace(first.options, require=require, group=group),
        versions=first.versions,
        prompts=PromptData(first.prompts.few_shot),
        tries=Tries(method_switched=any(entry.run.tries.method_switched for entry in entries)),
    )

    prompt_axes = dict.fromkeys(axis for entry in entries for each in entry.run.settings for axis in prompt_of(each))
    for (name, _, run, numbers), partner in zip(entries, partners, strict=True):
        own_prompt = {axis: own_value(axis, run.resolver.profile) for axis in prompt_axes}
        ids = {partner[example.id].id: example.id for example in examples}
        for number in numbers:
            new_number = len(merged.settings)
            merged.settings.append({RUN: name, **own_prompt, **run.settings[number]})
            source = run.for_verdict(run.best if number == BASELINE else number)
            rows = [row for row in source.rows if row["setting"] == number and row["id"] in ids]
            rows = [{**row, "id": ids[row["id"]], "setting": new_number} for row in rows]
            if rescore and run is not first:
                rows = rescore(rows, {example.id: example.columns for example in examples})
            merged.add(rows)
            merged.tries.earlier[new_number] = run.tries.earlier.get(number, 0)
            if number in run.replays and source is run:
                merged.replays[new_number] = run.replays[number]
        for axis, names in run.names.items():
            merged.names[axis] = names | merged.names.get(axis, {})
    return merged


def _weights(entries: Sequence[Entry]) -> dict[str, Any]:
    """The columns that each run's weights add to the table, if they differ in size."""
    sizes = [entry.run.description.weights_bytes for entry in entries]
    if len(set(sizes) - {None}) < 2:
        return {}
    columns = {}
    for (name, _, run, _), size in zip(entries, sizes, strict=True):
        precision = run.identity.quantize or run.identity.dtype
        columns[name] = {"precision": precision, "weights_gb": size / 1e9 if size else math.nan}
    return columns


def _partners(entry: Entry, entries: Sequence[Entry], same_split: bool, check_references: bool) -> dict[Any, Example]:
    """This entry's examples, by the ids that they have in the first run, less those that any entry's prompt shows."""
    first = entries[0].run
    run = entry.run
    pairs = [(example, example) for example in run.examples]
    if run is not first:
        pairs = matching(first.examples, run.examples)
    other_references = sum(ours.columns["references"] != theirs.columns["references"] for ours, theirs in pairs)
    if other_references and check_references:
        warn(
            f"The runs have different references for {count(other_references, 'shared input')}, so those scores are "
            "not alike."
        )
    shots = [
        shot for each in entries for number in each.numbers for shot in each.run.shots_of(each.run.settings[number])
    ]
    scorable = {example.id for example in not_shown(run.examples, shots, run.prompt_columns)}
    if same_split:
        pairs = [(ours, theirs) for ours, theirs in pairs if ours.split == theirs.split]
    return {ours.id: theirs for ours, theirs in pairs if theirs.id in scorable}


def _on_what_is_left_out(entries: Sequence[Entry], same_split: bool) -> str:
    def shared(same_split: bool) -> int:
        ids = [set(_partners(entry, entries, same_split, check_references=False)) for entry in entries]
        return len(set.intersection(*ids))

    most = max(len(entry.run.examples) for entry in entries)
    in_all = shared(same_split=False)
    kept = shared(same_split)
    reasons = []
    if in_all < most:
        reasons.append(f"{most - in_all:,} that a run lacks or shows as shots")
    if kept < in_all:
        reasons.append(
            f"{in_all - kept:,} that one run tuned on and another held out, which would count if all were swept with "
            "the same holdout= and group="
        )
    if not reasons:
        return ""
    return f"This leaves out {most - kept:,} of {count(most, 'example')}: {', and '.join(reasons)}."


def _on_servers(entries: Sequence[Entry], compared: Collection[str] | None = None) -> list[str]:
    """Notes on whose outputs come from a server, and on any verdict from a server that is set aside."""
    sentences = []
    for name, title, run, _ in entries:
        if run.best not in run.server_results:
            if str(run.best) in run.notes.on_settings:
                sentences.append(f"Of {title}: {run.notes.on_settings[str(run.best)]}")
            continue
        server = run.server_results[run.best].on
        outcome = run_verdict.verdict_on(run, run.best).outcome
        if compared is None or name in compared:
            sentences.append(f"The outputs of {title} come from {server}, where its own verdict was {outcome!r}.")
        else:
            sentences.append(f"This sets aside that {title} was confirmed on {server}, with the verdict {outcome!r}.")
    return sentences


def _common_metrics(entries: Sequence[Entry]) -> list[MetricSpec]:
    metrics = entries[0].run.metrics
    for entry in entries:
        common = [metric for metric in metrics if any(map(metric.scores_as, entry.run.metrics))]
        if metrics[0] not in common:
            name = with_remarks(metrics[0].name, [metrics[0].signature] if metrics[0].signature else [])
            raise ValueError(f"{entry.title} was not scored with {name}; rescore it with that metric")
        metrics = common
    return metrics


def _ids(run: Run, number: int, split: str) -> set[Any]:
    return {row["id"] for row in run.rows if row["setting"] == number and row["split"] == split}


def _judge_pair(pair: Run, tested: int, baseline: int, ids: set[Any], wording: Wording, design: Design) -> Verdict:
    """Judge one setting of a merged run against the other, on the examples with these ids."""
    if not ids:
        raise ValueError("the two runs " + NOTHING_SHARED.format("held-out"))
    margin = design.margin
    if isinstance(margin, bool) or not (isinstance(margin, Real) and 0 <= margin < math.inf):
        raise ValueError(f"margin is the loss that you would accept, so 0 or more, got {margin!r}")
    paired = paired_scores(pair, tested, baseline, split=None)
    outputs = paired.rows.groupby(["setting", "id"])["output"].agg(frozenset)
    design = design._replace(identical=outputs[tested].to_dict() == outputs[baseline].to_dict())
    wording = wording._replace(differences=run_verdict.differences(pair, tested, baseline))
    scores, baseline_scores = paired.only(ids).by_group()
    return judge(scores, baseline_scores, pair.metrics, wording, design)
