"""Scoring predictions, with a score for each example."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import regex

from ..common.messages import warn
from ..examples.cells import as_references, is_record
from ..examples.reading import read_examples
from ..examples.table import REFERENCE_COLUMNS
from ..serving.handler_features.words import UNSPACED
from .metric import Metric, answer_column, as_metrics

BATCH = 64  # texts in one call of a batched metric
UNSPACED_RUN = regex.compile(rf"[{UNSPACED}]{{4}}")


def mismatches(table: pd.DataFrame, metrics: Sequence[Metric]) -> list[str]:
    """Warnings about references that a metric would score, but not as the user means."""
    return _on_records(table, metrics) + _on_unspaced_text(table, metrics)


def _on_unspaced_text(table: pd.DataFrame, metrics: Sequence[Metric]) -> list[str]:
    warnings = []
    for metric in metrics:
        corpus = metric.corpus
        if not corpus or corpus.name != "corpus_bleu" or corpus.options.keys() & {"tokenize", "trg_lang"}:
            continue
        if sum(bool(UNSPACED_RUN.search(" ".join(texts))) for texts in table["references"]) > len(table) / 2:
            warnings.append(
                f"The references are written without spaces, so {metric.name} scores whole phrases as words. Use "
                "gk.Metric('corpus_bleu', options={'tokenize': 'zh'}), or 'ja-mecab' or 'char', or use corpus_chrf."
            )
    return warnings


def _on_records(table: pd.DataFrame, metrics: Sequence[Metric]) -> list[str]:
    """A warning if references are dicts, which a metric for text would score with their keys and braces."""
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
        metrics: One metric or a list of them, as `gk.sweep` takes them. Every row of a corpus metric holds the score
            of all the texts together.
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
    for warning in mismatches(table, metrics):
        warn(warning)
    for metric in metrics:
        metric.check_samples(1)
    return pd.DataFrame({metric.name: _scores(metric, predictions, examples) for metric in metrics}, dtype=float)


def _scores(metric: Metric, predictions: list[str], examples: list[Any]) -> list[float]:
    if metric.judge:
        metric = metric.for_run(store=None, progress=False)
        metric.check(examples)
        scores = metric.batch(predictions, examples)
        for note in metric.notes():
            warn(note)
        return scores
    if metric.corpus and examples:
        metric.check(examples)
        statistics = map(metric.corpus.statistics, predictions, [example["references"] for example in examples])
        return [metric.corpus.score(np.sum(list(statistics), axis=0))] * len(examples)
    scores = []
    for start in range(0, len(examples), BATCH):
        scores += metric.batch(predictions[start : start + BATCH], examples[start : start + BATCH])
    return scores
