"""A metric with its options, from a name, a function, an `evaluate` metric or a judge."""

import copy
import difflib
import math
import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from ..common.messages import count
from . import from_evaluate
from .builtins import BUILT_IN, Columns, Definition, Judge, built_in


class Metric:
    """A metric with options. Without options, pass its name or its function to `gk.sweep` directly.

        words = gk.Metric(lambda output, example: len(output.split()), name="words", lower_is_better=True)

    Args:
        source: A built-in's name, a function of the output and the example's columns, an `evaluate` metric (the
            object, its Hub name or its path), or a judge from `gk.judge`.
        name: Its column in the tables.
        lower_is_better: For a metric such as an error rate.
        key: Which number to take, if an `evaluate` metric returns several. For json_fields, which field.
        options: Keywords for the `compute` of an `evaluate` metric, for sacrebleu, or for choice_match.
        batched: The function takes a list of outputs and a list of their examples, and returns a list of scores.
        version: With one, a sweep stores the scores and reuses them. Change it whenever the metric changes.
        pass_at: For a metric that gives 0 or 1, score the chance that one of this many samples is right.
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
        pass_at: int | None = None,
    ) -> None:
        own_name, definition = _define(source, key, options or {}, batched)
        self._definition = definition
        self.kind = definition.kind
        self.needs_references = definition.needs_references
        self.compares_text = definition.compares_text
        if key and self.kind != "evaluate" and own_name != "json_fields":
            raise ValueError(f"key is for evaluate metrics and json_fields, and {own_name} is not one")
        if options and self.kind not in ("evaluate", "sacrebleu") and own_name != "choice_match":
            raise ValueError(f"options are for evaluate metrics, sacrebleu's and choice_match, not for {own_name}")
        if batched and self.kind != "function":
            raise ValueError(f"batched=True is for a function of two lists, and {own_name} is not one")
        self.name: str = name or key or own_name
        if lower_is_better is None:
            lower_is_better = definition.lower_is_better
        self.lower_is_better = bool(lower_is_better)
        self.pass_at = None
        if pass_at is not None:
            self.pass_at = self._checked_pass_at(pass_at)
            self.name = name or f"{self.name}_pass_at_{pass_at}"
        self.corpus = definition.corpus
        self.signature = definition.judge.signature if definition.judge else ""  # how it scores, if a name cannot say
        self.answer_column = answer_column(self.name) if definition.answer else None
        self.batched = bool(batched or definition.judge)
        self.version = version
        self.across_samples = self.kind == "built-in" and own_name == "distinct"
        self.stored_as = None if version is None else [self.name, own_name, str(version), key, options]
        if version is not None and self.name in ("lambda", "partial"):
            raise ValueError("scores with a version are stored under the metric's name, so give this one a name=")

    def _checked_pass_at(self, pass_at: Any) -> int:
        if isinstance(pass_at, bool) or not isinstance(pass_at, Integral) or pass_at < 1:
            raise ValueError(f"pass_at must be a whole number of at least 1, got {pass_at!r}")
        if self._definition.is_graded or self.lower_is_better:
            raise ValueError(f"pass_at needs a metric that gives 1 for right and 0 for wrong, and {self.name} does not")
        return int(pass_at)

    @property
    def judge(self) -> Judge | None:
        return self._definition.judge

    @property
    def first_index(self) -> int | None:
        return self._definition.first_index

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
        if self.judge:
            return self.judge.scores(predictions, examples)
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
        metric = copy.copy(self)
        if self._definition.for_column:
            metric._definition = self._definition.for_column(examples)
            metric.corpus = metric._definition.corpus
        if self.corpus:
            metric.signature = self.corpus.signature(examples)
        return metric

    def for_run(self, store: Any, progress: bool) -> "Metric":
        """This metric, with any judge set to keep its replies in the store."""
        if not self.judge:
            return self
        metric = copy.copy(self)
        metric._definition = self._definition._replace(judge=self.judge.for_run(store, progress))
        return metric

    def notes(self) -> list[str]:
        if not self.judge:
            return []
        return [f"{self.name}: {note}" for note in self.judge.notes()]

    def check_samples(self, samples: int) -> None:
        if self.pass_at and samples < self.pass_at:
            raise ValueError(
                f"{self.name} needs {self.pass_at} samples of each example, and there {'are' if samples > 1 else 'is'} "
                f"{samples}; sweep with samples={self.pass_at} or more"
            )

    def chance_to_pass(self, scores: Sequence[float]) -> float:
        """The share of the subsets of `pass_at` samples that hold a right one, as in Chen et al. (2021)."""
        self.check_samples(len(scores))
        for score in scores:
            if score not in (0, 1):
                raise ValueError(f"pass_at needs scores of 0 or 1, and {self.name} gave {score}")
        size = self.pass_at or 1
        return 1 - math.comb(scores.count(0), size) / math.comb(len(scores), size)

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
        """Fail now on references that could not be scored later. A user's function never gets made-up text."""
        if self.judge:
            self.judge.check(examples)
            return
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
        return source, built_in(source, key, options)
    if isinstance(source, Definition):
        return source.kind, source
    if isinstance(source, Metric) and source.judge:
        return source.name, source._definition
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
    """Load an `evaluate` metric. A near miss of a built-in's name is refused, so that a typo runs no Hub code."""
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
