"""sacrebleu's corpus scores. A text gives counts, and the score of any set of texts follows from the sum of theirs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

CLASSES = {"corpus_bleu": "BLEU", "corpus_chrf": "CHRF"}


class Corpus:
    """It calls the methods that sacrebleu's own significance tests do."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        import sacrebleu

        self.name = name
        self.options = dict(options)
        kind = getattr(sacrebleu, CLASSES[name])
        try:
            self._metric = kind(**options)
        except (TypeError, KeyError, AssertionError) as error:
            raise ValueError(f"sacrebleu's {kind.__name__} refuses the options {self.options}: {error!r}") from None
        self._for_one_text = self._metric
        if name == "corpus_bleu":  # a short text lacks n-grams of some order, and would score 0 for it
            self._for_one_text = kind(**{**options, "effective_order": True})

    def statistics(self, prediction: str, references: Sequence[str]) -> list[int]:
        return self._metric._extract_corpus_statistics([prediction], [[text] for text in references])[0]

    def score(self, total: ArrayLike) -> float:
        return float(self._metric._compute_score_from_stats(np.asarray(total).tolist()).score)

    def sentence_scores(self, prediction: str, example: Mapping[str, Any]) -> list[float]:
        return [self._for_one_text._compute_score_from_stats(self.statistics(prediction, example["references"])).score]

    def signature(self, examples: Sequence[Mapping[str, Any]]) -> str:
        counts = {len(example["references"]) for example in examples}
        self._metric.num_refs = counts.pop() if len(counts) == 1 else -1
        return str(self._metric.get_signature())

    def to_dict(self) -> dict[str, Any]:
        """The arguments of a `Corpus` that scores these statistics alike, and needs no tokenizer installed."""
        options = {name: value for name, value in self.options.items() if name not in ("tokenize", "trg_lang")}
        return {"name": self.name, "options": options}


def statistics_column(metric_name: str) -> str:
    return f"{metric_name} statistics"
