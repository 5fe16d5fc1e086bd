"""The parts of a score after `tune`: by label, by JSON field, or by the input's length."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..examples.cells import transcript
from ..metrics.labels import label_key, labels_in
from ..metrics.structured import field_matches, json_match
from .paired_scores import Paired
from .rows import BASELINE
from .scores import MetricSpec, score_of
from .tuned_run import TunedRun

OTHERS = "(all others)"  # the labels or fields that an export may not name
LENGTH_RANGES = 3


class Part(NamedTuple):
    name: str
    examples: int
    score: float
    baseline_score: float


class Breakdown(NamedTuple):
    kind: str  # "label", "field" or "input length"
    parts: list[Part]
    never_written: list[str] = []  # labels, the commonest first
    wholly_right: float = math.nan


Judge = Callable[[str, list[str]], Iterator[tuple[str, bool]]]  # of an output and its references: each part's result


def breakdown(run: TunedRun, paired: Paired, number: int, private: bool) -> Breakdown:
    """Break a setting's score down. Without `private`, it names no label or field that only one example has."""
    shown = None if private else set(run.public_names)
    if run.task in ("classification", "multi_label"):
        return _by_label(paired, number, shown, is_multi_label=run.task == "multi_label")
    if run.task == "json":
        return _by_field(paired, number, shown)
    return Breakdown("input length", _by_length(paired, run.metrics[0]))


def _by_label(paired: Paired, number: int, shown: Collection[str] | None, is_multi_label: bool) -> Breakdown:
    def written_in(output: str) -> set[tuple[str, ...]]:
        return set(map(label_key, labels_in(output) if is_multi_label else [output]))

    def recalled(output: str, references: list[str]) -> Iterator[tuple[str, bool]]:
        written = written_in(output)
        if is_multi_label:
            yield from ((label, label_key(label) in written) for label in labels_in(references[0]))
        else:
            yield references[0], any(label_key(text) in written for text in references)

    parts = _parts(paired, number, recalled, shown)
    ever_written = set().union(*map(written_in, _rows_of(paired, number)["output"]))
    unwritten = [part for part in parts if part.name != OTHERS and label_key(part.name) not in ever_written]
    return Breakdown("label", parts, [part.name for part in sorted(unwritten, key=lambda part: -part.examples)])


def _by_field(paired: Paired, number: int, shown: Collection[str] | None) -> Breakdown:
    def matched(output: str, references: list[str]) -> Iterator[tuple[str, bool]]:
        records = [text for text in references if text.lstrip().startswith("{")]
        matches = [field_matches(output, text) for text in records]
        yield from max(matches, key=lambda match: sum(match.values()), default={}).items()

    def is_right(output: str, references: list[str]) -> Iterator[tuple[str, bool]]:
        fields = [right for _, right in matched(output, references)]
        yield "", all(fields) if fields else any(json_match(output, text) for text in references)

    (whole,) = _parts(paired, number, is_right, None)
    return Breakdown("field", _parts(paired, number, matched, shown), wholly_right=whole.score)


def _parts(paired: Paired, number: int, judge: Judge, shown: Collection[str] | None) -> list[Part]:
    """Each part's score, the lowest first."""
    references = {example.id: example.columns["references"] for example in paired.examples}

    def results_of(setting: int) -> dict[str, list[tuple[object, bool]]]:
        results = defaultdict(list)
        rows = _rows_of(paired, setting)
        for example_id, output in zip(rows["id"], rows["output"], strict=True):
            for name, is_right in judge(output, references[example_id]):
                results[name if shown is None or name in shown else OTHERS].append((example_id, is_right))
        return results

    def share_right(results: list[tuple[object, bool]]) -> float:
        return float(np.mean([is_right for _, is_right in results])) if results else math.nan

    baseline = results_of(BASELINE)
    parts = [
        Part(name, len(dict(results)), share_right(results), share_right(baseline[name]))
        for name, results in results_of(number).items()
    ]
    return sorted(parts, key=lambda part: (part.score, -part.examples, part.name))


def _rows_of(paired: Paired, number: int) -> pd.DataFrame:
    return paired.rows[paired.rows["setting"] == number]


def _by_length(paired: Paired, metric: MetricSpec) -> list[Part]:
    lengths = pd.Series({example.id: len(transcript(example.columns["input"])) for example in paired.examples})
    ranges = np.ceil(lengths.rank(method="max", pct=True) * LENGTH_RANGES)
    parts = []
    for _, own in lengths.groupby(ranges):
        scores = [score_of(metric, table.loc[own.index]) for table in (paired.tested, paired.baseline)]
        parts.append(Part(f"{own.min():,} to {own.max():,} characters", len(own), *scores))
    return parts
