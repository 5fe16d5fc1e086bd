"""Scoring predictions, with a score for each example."""

import difflib
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from ..common.messages import count, warn
from ..examples.cells import as_references, is_record
from ..examples.reading import REFERENCE_COLUMNS, read_examples
from . import from_evaluate
from .builtins import BUILT_IN

Example = Mapping[Any, Any]
BATCH = 64  # texts in one call of a batched metric


class Metric:
    """A built-in's name, an `evaluate` metric (object, Hub name or path), or a function `f(prediction, example)`.

    Wrap one in `Metric` to name it, to say that lower is better, or, for `evaluate`, to pick one `key` of its result
    and pass `options` to its `compute`. A `batched` function takes a list of predictions and a list of their examples.
    With a `version`, a sweep stores the scores under the metric's name; change it whenever the metric changes.
    """

    def __init__(
        self,
        source: Any,
        *,
        name: str | None = None,
        lower_is_better: bool | None = None,
        key: str | None = None,
        options: Mapping[str, Any] | None = None,
        batched: bool = False,
        version: str | int | None = None,
    ) -> None:
        source = os.fspath(source) if isinstance(source, os.PathLike) else source
        self._scores: Callable[[Any, Any], Iterable[Any]]
        self.compares_text, lower = False, getattr(source, "lower_is_better", False)
        if isinstance(source, str) and source in BUILT_IN and not os.path.isfile(f"{source}/{source}.py"):
            own_name, (scores, self.needs_references, self.compares_text, lower, self.kind) = source, BUILT_IN[source]
            self._scores = lambda prediction, example: scores(prediction, example, **options or {})
        elif isinstance(source, str) or hasattr(source, "compute"):
            module = _load(source) if isinstance(source, str) else source
            evaluated = from_evaluate.Evaluated(module, key, options or {})
            own_name = getattr(module, "name", type(module).__name__)
            self.kind, self.needs_references, self.compares_text = "evaluate", evaluated.needs_references, True
            lower = own_name in from_evaluate.ERROR_RATES
            self._scores = lambda prediction, example: evaluated.scores(prediction, example["references"])
        elif callable(source):
            own_name = getattr(source, "__name__", type(source).__name__).strip("<>")
            self.kind, self.needs_references = "function", False
            self._scores = source if batched else lambda prediction, example: [source(prediction, example)]
        else:
            raise TypeError(
                f"a metric is a name, an evaluate metric or a function(prediction, example), got {source!r:.80}"
            )
        if self.kind != "evaluate" and (key or options and self.kind != "sacrebleu"):
            raise ValueError(f"key and options are for evaluate metrics, and {own_name} is not one")
        if batched and self.kind != "function":
            raise ValueError(f"batched=True is for a function of two lists, and {own_name} is not one")
        self.name: str = name or key or own_name
        self.lower_is_better = bool(lower if lower_is_better is None else lower_is_better)
        self.batched, self.version = bool(batched), version
        self.across_samples = self.kind == "built-in" and own_name == "distinct"
        self.stored_as = None if version is None else [self.name, own_name, str(version), key, options]
        if version is not None and self.name in ("lambda", "partial"):
            raise ValueError("scores with a version are stored under the metric's name, so give this one a name=")

    def __call__(self, prediction: str, example: Example) -> float:
        """The score against the example's best reference."""
        if self.batched:
            return self.batch([prediction], [example])[0]
        if self.needs_references and not example["references"]:
            raise ValueError(
                f"{self._on(example)}: there is no reference; name the column with read_examples(..., reference=...)"
            )
        scores = [self._finite(score, example) for score in self._call(prediction, example, self._on(example))]
        return (min if self.lower_is_better else max)(scores)

    def batch(self, predictions: Sequence[str], examples: Sequence[Example]) -> list[float]:
        if not self.batched:
            return list(map(self, predictions, examples))
        where = f"{self.name} on {count(len(predictions), 'text')}, from example {examples[0]['id']!r} on,"
        scores = self._call(list(predictions), list(examples), where)
        if len(scores) != len(predictions):
            raise ValueError(f"{where} gave {count(len(scores), 'score')}; a batched metric gives one for each text")
        return list(map(self._finite, scores, examples))

    def _on(self, example: Example) -> str:
        return f"{self.name} on example {example['id']!r}"

    def _call(self, predictions: Any, examples: Any, where: str) -> list[Any]:
        try:
            return list(self._scores(predictions, examples))
        except Exception as error:
            raise ValueError(f"{where} failed: {type(error).__name__}: {error}") from error

    def _finite(self, score: Any, example: Example) -> float:
        if not (hasattr(score, "__float__") and math.isfinite(score)):
            raise ValueError(f"{self._on(example)} gave {score!r}; a score must be a finite number")
        return float(score)

    def check(self, examples: Sequence[Example]) -> None:
        """Fail now on references that could not be scored later. A function is never called with made-up text."""
        for index, example in enumerate(examples):
            lacking = self.needs_references and not example["references"]
            if lacking or self.kind == "built-in" or (self.kind != "function" and index == 0):
                self("" if self.kind == "built-in" else next(iter(example["references"]), "text"), example)

    def __repr__(self) -> str:
        return f"Metric({self.name!r}{', lower_is_better=True' * self.lower_is_better})"


def _load(name: str) -> Any:
    """A slip of the pen must not fetch and run code from the Hub."""
    by_lower = {known.lower(): known for known in BUILT_IN}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.8)
    if close and name != "rouge" and not os.path.exists(name):
        raise ValueError(
            f"there is no metric {name!r}; did you mean {by_lower[close[0]]!r}? For one on the Hub, write 'owner/name'."
        )
    return from_evaluate.load(name)


def as_metrics(metrics: Any) -> list[Metric]:
    given = metrics if isinstance(metrics, list | tuple) else [metrics]
    result = [metric if isinstance(metric, Metric) else Metric(metric) for metric in given]
    names = [metric.name for metric in result]
    if not names:
        raise ValueError("name at least one metric, such as 'rougeL' or 'exact_match'")
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two metrics are called {twice[0]!r}; rename one with gk.Metric(metric, name=...)")
    return result


def misfits(table: pd.DataFrame, metrics: Sequence[Metric]) -> list[str]:
    """A caution if references are dicts, which a metric for text would score with their keys and braces."""
    names = [metric.name for metric in metrics if metric.compares_text and metric.needs_references]
    dicts = [text for texts in table["references"] for text in texts if is_record(text)] if names else []
    if not dicts:
        return []
    return [
        f"The column {table.attrs.get(REFERENCE_COLUMNS, 'references')!r} holds dicts such as {dicts[0]:.60}, which "
        f"{names[0]} scores as text, keys and all. Put the text in a column of its own, or use json_match."
    ]


def score(predictions: Iterable[str], references: Any, metrics: Any) -> pd.DataFrame:
    """A row per example and a column per metric.

    `references` holds a text or a list of texts for each prediction, or is the table from `read_examples`, or None.
    """
    if isinstance(predictions, str) or isinstance(references, str):
        raise TypeError("predictions and references must be lists, with an entry for each example")
    predictions = list(predictions)
    if isinstance(references, pd.DataFrame):
        table = read_examples(references)
    else:
        given = [as_references(value) for value in ([None] * len(predictions) if references is None else references)]
        table = pd.DataFrame({"id": range(len(given)), "references": given})
    examples, metrics = table.to_dict("records"), as_metrics(metrics)
    if len(examples) != len(predictions):
        raise ValueError(f"there are {len(predictions)} predictions and {len(examples)} references; give one for each")
    for prediction, example in zip(predictions, examples, strict=True):
        if not isinstance(prediction, str):
            raise TypeError(f"the prediction for example {example['id']!r} must be text, got {prediction!r:.80}")
    for caution in misfits(table, metrics):
        warn(caution)
    parts = [slice(start, start + BATCH) for start in range(0, len(examples), BATCH)]
    scores = {m.name: [s for part in parts for s in m.batch(predictions[part], examples[part])] for m in metrics}
    return pd.DataFrame(scores, dtype=float)
