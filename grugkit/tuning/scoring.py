"""Scoring generations: each distinct text once, in batches, and from the store where a metric has a version."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ..common.fingerprints import fingerprint
from ..metrics import BATCH, Metric
from ..metrics.builtins import SAMPLES
from .store import Store

Row = dict[str, Any]
TOLD = ("finish_reason", "new_tokens")  # what a metric learns of the generation, unless the example has such a column


class Scorer:
    def __init__(self, metrics: Sequence[Metric], store: Store, samples: int) -> None:
        self.metrics, self.store, self.samples = metrics, store, samples
        self.wants = BATCH if any(metric.batched for metric in metrics) else 1  # distinct texts at a time

    def __call__(self, rows: Sequence[Row], examples: Mapping[Any, Mapping[str, Any]]) -> None:
        """Add the scores to `rows`, which hold all samples of an example under a setting or none."""
        alike, drawn = defaultdict(list), defaultdict(list)
        for row in rows:
            alike[row["id"], row["output"], row["finish_reason"], row["new_tokens"]].append(row)  # settings often agree
            drawn[row["id"], row["setting"]].append(row)
        texts = [same[0]["output"] for same in alike.values()]
        seen = [{**{name: same[0][name] for name in TOLD}, **examples[same[0]["id"]]} for same in alike.values()]
        for metric in self.metrics:
            if metric.across_samples:
                groups, scores = drawn, [self._across(metric, same, examples) for same in drawn.values()]
            else:
                groups, scores = alike, self._scores(metric, texts, seen)  # type: ignore[assignment]
            for same, score in zip(groups.values(), scores, strict=True):
                for row in same:
                    row[metric.name] = score

    def _across(self, metric: Metric, rows: list[Row], examples: Mapping[Any, Mapping[str, Any]]) -> float:
        """A setting that does not sample runs once, and would have written that text each time."""
        texts = [row["output"] for row in rows] * max(self.samples // len(rows), 1)
        return metric(texts[0], {**examples[rows[0]["id"]], SAMPLES: texts})

    def _scores(self, metric: Metric, texts: list[str], seen: list[dict[str, Any]]) -> list[float]:
        stored = metric.stored_as
        keys: list[Any] = [
            fingerprint(stored, *pair) if stored else n for n, pair in enumerate(zip(texts, seen, strict=True))
        ]
        known = self.store.scores(keys) if stored else {}
        todo, size = [n for n, key in enumerate(keys) if key not in known], BATCH if metric.batched else 1
        for part in (todo[start : start + size] for start in range(0, len(todo), size)):
            scores = metric.batch([texts[n] for n in part], [seen[n] for n in part])
            known |= (new := dict(zip([keys[n] for n in part], scores, strict=True)))
            if stored:
                self.store.add_scores(new)
        return [known[key] for key in keys]
