"""Corpus scores. A text gives counts, and the score of any set of texts follows from the sum of theirs."""

import string
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..serving.handler_features.words import normalised

CLASSES = {"corpus_bleu": "BLEU", "corpus_chrf": "CHRF"}
FOR_ONE_EXAMPLE = {"corpus_bleu": "sentence_bleu", "corpus_chrf": "sentence_chrf", "macro_f1": "exact_match"}
EPSILON = 1e-16


class Sacrebleu:
    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        import sacrebleu

        self.name = name
        self.options = dict(options)
        self.is_bleu = name == "corpus_bleu"
        kind = getattr(sacrebleu, CLASSES[name])
        try:
            self._metric = kind(**options)
        except (TypeError, KeyError, AssertionError) as error:
            raise ValueError(f"sacrebleu's {kind.__name__} refuses the options {self.options}: {error!r}") from None
        self._for_one_text = self._metric
        if self.is_bleu:  # a short text lacks n-grams of some order, and would score 0 for it
            self._for_one_text = kind(**{**options, "effective_order": True})
            self._unsmoothed = kind(**{**options, "effective_order": True, "smooth_method": "none"})

    def statistics(self, prediction: str, references: Sequence[str]) -> list[int]:
        if not self.is_bleu:
            return max((_chrf_counts(self._metric, prediction, text) for text in references), key=self.score)
        found = self._unsmoothed.sentence_score(prediction, references)
        return [found.sys_len, found.ref_len, *found.counts, *found.totals]

    def score(self, total: ArrayLike) -> float:
        metric = self._metric
        if not self.is_bleu:
            return _chrf(metric, np.reshape(total, (-1, 3)).tolist())
        length, reference_length, *counts = np.asarray(total).tolist()
        order = metric.max_ngram_order
        options = (metric.smooth_method, metric.smooth_value, metric.effective_order, order)
        return metric.compute_bleu(counts[:order], counts[order:], int(length), int(reference_length), *options).score

    def sentence_scores(self, prediction: str, example: Mapping[str, Any]) -> list[float]:
        return [self._for_one_text.sentence_score(prediction, example["references"]).score]

    def signature(self, examples: Sequence[Mapping[str, Any]]) -> str:
        counts = {len(example["references"]) for example in examples}
        self._metric.num_refs = counts.pop() if len(counts) == 1 else -1
        return str(self._metric.get_signature())

    def to_dict(self) -> dict[str, Any]:
        """Arguments for `corpus_score` that score these statistics alike, with no tokenizer installed."""
        options = {name: value for name, value in self.options.items() if name not in ("tokenize", "trg_lang")}
        return {"name": self.name, "options": options}


class MacroF1:
    """The mean F1 of the labels that the references hold. Labels are compared as by `exact_match`."""

    name = "macro_f1"
    options: dict[str, Any] = {}

    def __init__(self, examples: Sequence[Mapping[str, Any]] = ()) -> None:
        labels = sorted({normalised(text) for example in examples for text in example["references"]})
        self._positions = {label: position for position, label in enumerate(labels)}

    def statistics(self, prediction: str, references: Sequence[str]) -> list[int]:
        """For each label: whether it is rightly predicted, whether it is predicted, and whether it is right."""
        predicted = normalised(prediction)
        accepted = [normalised(text) for text in references]
        right = predicted if predicted in accepted else accepted[0]
        counts = np.zeros((len(self._positions), 3), int)
        counts[self._positions[right]] = [predicted == right, 0, 1]
        if predicted in self._positions:
            counts[self._positions[predicted], 1] = 1
        return counts.flatten().tolist()

    def score(self, total: ArrayLike) -> float:
        counts = np.reshape(total, (-1, 3))
        hits, predicted, right = counts[counts[:, 2] > 0].T
        return float((2 * hits / (predicted + right)).mean())

    def sentence_scores(self, prediction: str, example: Mapping[str, Any]) -> list[float]:
        return [float(normalised(prediction) == normalised(text)) for text in example["references"]]

    def signature(self, examples: Sequence[Mapping[str, Any]]) -> str:
        return ""

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "options": {}}


Corpus = Sacrebleu | MacroF1


def corpus_score(name: str, options: Mapping[str, Any]) -> Corpus:
    """The corpus metric with this name, for scoring statistics that were gathered before."""
    return MacroF1() if name == MacroF1.name else Sacrebleu(name, options)


def statistics_column(metric_name: str) -> str:
    return f"{metric_name} statistics"


def _chrf_counts(metric: Any, prediction: str, reference: str) -> list[int]:
    """For each order: the prediction's n-grams, the reference's, and the common ones. sacrebleu shows none."""
    counts = []
    for ours, theirs in zip(_ngrams(metric, prediction), _ngrams(metric, reference), strict=True):
        counts += [ours.total() if theirs else 0, theirs.total(), (ours & theirs).total()]
    return counts


def _ngrams(metric: Any, text: str) -> list[Counter[str]]:
    from sacrebleu.metrics import helpers

    if metric.lowercase:
        text = text.lower()
    words = []
    for word in text.split():  # chrF++ parts one mark from a word
        if len(word) > 1 and word[-1] in string.punctuation:
            words += [word[:-1], word[-1]]
        elif len(word) > 1 and word[0] in string.punctuation:
            words += [word[0], word[1:]]
        else:
            words.append(word)
    of_characters = helpers.extract_all_char_ngrams(text, metric.char_order, metric.whitespace)
    return of_characters + [helpers.extract_word_ngrams(words, size + 1) for size in range(metric.word_order)]


def _chrf(metric: Any, orders: list[list[float]]) -> float:
    """The F-score of the mean precision and recall, over the orders that both texts have (Popović, 2015)."""

    def f_score(precision: float, recall: float) -> float:
        weight = metric.beta**2
        return (1 + weight) * precision * recall / (weight * precision + recall or 1)

    if metric.eps_smoothing:  # every order counts, and what is undefined is EPSILON, which settles ties of references
        total = 0.0
        for ours, theirs, common in orders:
            precision = common / ours if ours else EPSILON
            recall = common / theirs if theirs else EPSILON
            total += f_score(precision, recall) if precision or recall else EPSILON
        return 100 * total / len(orders)
    shares = [(common / ours, common / theirs) for ours, theirs, common in orders if ours and theirs]
    if not shares:
        return 0.0
    precisions, recalls = zip(*shares, strict=True)
    return 100 * f_score(sum(precisions) / len(shares), sum(recalls) / len(shares))
