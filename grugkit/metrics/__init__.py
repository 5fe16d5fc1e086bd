"""Scoring predictions, with a score for each example."""

import copy
import difflib
import functools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from ..common.messages import count, warn
from ..examples.cells import as_references, is_record
from ..examples.reading import read_examples
from ..examples.table import REFERENCE_COLUMNS
from . import from_evaluate
from .builtins import BUILT_IN, Definition

Columns = Mapping[Any, Any]  # of one example
BATCH = 64  # texts in one call of a batched metric


class Metric:
    """A metric with options. Without options, pass its name or its function to `gk.sweep` directly.

        words = gk.Metric(lambda output, example: len(output.split()), name="words", lower_is_better=True)

    Args:
        source: A built-in's name, a function of the output and the example's columns, or an `evaluate` metric (the
            object, its Hub name or its path).
        name: Its column in the tables.
        lower_is_better: For a metric such as an error rate.
        key: Which number to take, if an `evaluate` metric returns several.
        options: Keywords for the `compute` of an `evaluate` metric, or for sacrebleu.
        batched: The function takes a list of outputs and a list of their examples, and returns a list of scores.
        version: With one, a sweep stores the scores and reuses them. Change it whenever the metric changes.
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
        own_name, definition = _define(source, key, options or {}, batched)
        self._definition = definition
        self.kind = definition.kind
        self.needs_references = definition.needs_references
        self.compares_text = definition.compares_text
        if (key and self.kind != "evaluate") or (options and self.kind not in ("evaluate", "sacrebleu")):
            raise ValueError(f"key and options are for evaluate metrics, and {own_name} is not one")
        if batched and self.kind != "function":
            raise ValueError(f"batched=True is for a function of two lists, and {own_name} is not one")
        self.name: str = name or key or own_name
        if lower_is_better is None:
            lower_is_better = definition.lower_is_better
        self.lower_is_better = bool(lower_is_better)
        self.answer_column = answer_column(self.name) if definition.answer else None
        self.batched = bool(batched)
        self.version = version
        self.across_samples = self.kind == "built-in" and own_name == "distinct"
        self.stored_as = None if version is None else [self.name, own_name, str(version), key, options]
        if version is not None and self.name in ("lambda", "partial"):
            raise ValueError("scores with a version are stored under the metric's name, so give this one a name=")

    def __call__(self, prediction: str, example: Columns) -> float:
        """The score against the example's best reference."""
        if self.batched:
            return self.batch([prediction], [example])[0]
        if self.needs_references and not example["references"]:
            others = ", ".join(str(name) for name in example if name not in ("id", "input", "references")) or "none"
            raise ValueError(
                f"{self._on(example)}: there is no reference; name the column with read_examples(..., reference=...). "
                f"The other columns are: {others}"
            )
        scores = [self._finite(score, example) for score in self._call(prediction, example, self._on(example))]
        return min(scores) if self.lower_is_better else max(scores)

    def batch(self, predictions: Sequence[str], examples: Sequence[Columns]) -> list[float]:
        """A score for each prediction."""
        if not self.batched:
            return list(map(self, predictions, examples))
        where = f"{self.name} on {count(len(predictions), 'text')}, from example {examples[0]['id']!r} on,"
        scores = self._call(list(predictions), list(examples), where)
        if len(scores) != len(predictions):
            raise ValueError(f"{where} gave {count(len(scores), 'score')}; a batched metric gives one for each text")
        return list(map(self._finite, scores, examples))

    def answer(self, prediction: str, example: Columns) -> str | None:
        """The number or the option that this metric reads in a prediction. None if it finds none, or reads neither."""
        if not self._definition.answer:
            return None
        return self._definition.answer(prediction, example)

    def for_column(self, examples: Sequence[Columns]) -> "Metric":
        """This metric, set to read the references in the way that fits all of these examples."""
        if not self._definition.for_column:
            return self
        metric = copy.copy(self)
        metric._definition = self._definition.for_column(examples)
        return metric

    def _on(self, example: Columns) -> str:
        return f"{self.name} on example {example['id']!r}"

    def _call(self, predictions: Any, examples: Any, where: str) -> list[Any]:
        try:
            return list(self._definition.scores(predictions, examples))
        except Exception as error:
            raise ValueError(f"{where} failed: {type(error).__name__}: {error}") from error

    def _finite(self, score: Any, example: Columns) -> float:
        if not (hasattr(score, "__float__") and math.isfinite(score)):
            raise ValueError(f"{self._on(example)} gave {score!r}; a score must be a finite number")
        return float(score)

    def check(self, examples: Sequence[Columns]) -> None:
        """Fail now on references that could not be scored later. A function is never called with made-up text."""
        for index, example in enumerate(examples):
            references = example["references"]
            if self.kind == "built-in" or (self.needs_references and not references):
                self("", example)
            elif self.kind != "function" and index == 0:  # these are slow, so one example stands for all
                self(references[0] if references else "text", example)

    def __repr__(self) -> str:
        if self.lower_is_better:
            return f"Metric({self.name!r}, lower_is_better=True)"
        return f"Metric({self.name!r})"


def answer_column(metric_name: str) -> str:
    return f"{metric_name}_answer"


def _define(source: Any, key: str | None, options: Mapping[str, Any], batched: bool) -> tuple[str, Definition]:
    """The source's own name, and how it scores."""
    if isinstance(source, os.PathLike):
        source = os.fspath(source)
    if isinstance(source, str) and source in BUILT_IN and not os.path.isfile(f"{source}/{source}.py"):
        built_in = BUILT_IN[source]
        return source, built_in._replace(scores=functools.partial(built_in.scores, **options))
    if isinstance(source, str) or hasattr(source, "compute"):
        module = _load(source) if isinstance(source, str) else source
        wrapped = from_evaluate.Evaluated(module, key, options)
        name = getattr(module, "name", type(module).__name__)
        is_error_rate = name in from_evaluate.ERROR_RATES
        return name, Definition(
            wrapped.scores, wrapped.needs_references, lower_is_better=is_error_rate, kind="evaluate"
        )
    if not callable(source):
        raise TypeError(
            f"a metric is a name, an evaluate metric or a function(prediction, example), got {source!r:.80}"
        )

    def scores(prediction: str, example: Columns) -> list[float]:
        return [source(prediction, example)]

    name = getattr(source, "__name__", type(source).__name__).strip("<>")
    return name, Definition(
        source if batched else scores,
        needs_references=False,
        compares_text=False,
        lower_is_better=getattr(source, "lower_is_better", False),
        kind="function",
    )


def _load(name: str) -> Any:
    """A slip of the pen must not fetch and run code from the Hub."""
    by_lower = {known.lower(): known for known in BUILT_IN}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.8)
    if close and name != "rouge" and not os.path.exists(name):
        raise ValueError(
            f"there is no metric {name!r}; did you mean {by_lower[close[0]]!r}? For one on the Hub, write 'owner/name'."
        )
    try:
        return from_evaluate.load(name)
    except Exception as error:  # `evaluate` raises many kinds, also when it is offline
        related = [known for known in BUILT_IN if name.lower() in known.lower()] or list(BUILT_IN)
        raise ValueError(
            f"metric {name!r} is not built in, and `evaluate` could not load it: {error!s:.300}. That takes the Hub, "
            f"or the path of the metric's folder. These need no network: {', '.join(related)}."
        ) from None


def as_metrics(metrics: Any) -> list[Metric]:
    given = metrics if isinstance(metrics, list | tuple) else [metrics]
    result = [metric if isinstance(metric, Metric) else Metric(metric) for metric in given]
    names = [metric.name for metric in result]
    if not names:
        raise ValueError("name at least one metric, such as 'rougeL' or 'exact_match'")
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"two metrics are called {name!r}; rename one with gk.Metric(metric, name=...)")
    return result


def misfits(table: pd.DataFrame, metrics: Sequence[Metric]) -> list[str]:
    """A caution if references are dicts, which a metric for text would score with their keys and braces."""
    names = [metric.name for metric in metrics if metric.compares_text and metric.needs_references]
    if not names:
        return []
    dicts = [text for texts in table["references"] for text in texts if is_record(text)]
    if not dicts:
        return []
    return [
        f"The column {table.attrs.get(REFERENCE_COLUMNS, 'references')!r} holds dicts such as {dicts[0]:.60}, which "
        f"{names[0]} scores as text, keys and all. Put the text in a column of its own, or use json_match."
    ]


def score(predictions: Iterable[str], references: Any, metrics: Any) -> pd.DataFrame:
    """Score texts that you already have, with no model and no sweep. Gives a row per text and a column per metric.

        gk.score(["The cat sat."], ["A cat sat down."], ["rougeL", "exact_match"])

    Args:
        predictions: The texts to score.
        references: For each of them a text or a list of texts. It may also be the table from `gk.read_examples`, whose
            other columns the metrics then see, or None for metrics that need no reference.
        metrics: One metric or a list of them, as `gk.sweep` takes them.
    """
    if isinstance(predictions, str) or isinstance(references, str):
        raise TypeError("predictions and references must be lists, with an entry for each example")
    predictions = list(predictions)
    if isinstance(references, pd.DataFrame):
        table = read_examples(references)
    else:
        if references is None:
            references = [None] * len(predictions)
        given = [as_references(value) for value in references]
        table = pd.DataFrame({"id": range(len(given)), "references": given})
    examples = table.to_dict("records")
    metrics = [metric.for_column(examples) for metric in as_metrics(metrics)]
    if len(examples) != len(predictions):
        raise ValueError(f"there are {len(predictions)} predictions and {len(examples)} references; give one for each")
    for prediction, example in zip(predictions, examples, strict=True):
        if not isinstance(prediction, str):
            raise TypeError(f"the prediction for example {example['id']!r} must be text, got {prediction!r:.80}")
    for caution in misfits(table, metrics):
        warn(caution)
    scores: dict[str, list[float]] = {metric.name: [] for metric in metrics}
    for metric in metrics:
        for start in range(0, len(examples), BATCH):
            scores[metric.name] += metric.batch(predictions[start : start + BATCH], examples[start : start + BATCH])
    return pd.DataFrame(scores, dtype=float)
