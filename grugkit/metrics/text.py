"""Metrics that read a prediction as text, in any script."""

import functools
from collections import Counter
from typing import Any

import regex

from ..serving.handler_features.words import ARTICLE, WORD, answer_words, composed, folded, normalised

SENTENCE_END = regex.compile(
    r"(?<=[.!?…।؟][\"'”’)]*)(?<!\b(?:Mr|Mrs|Ms|Dr|Prof|St|vs|e\.g|i\.e|\p{Lu})\.)\s+|(?<=[。！？])"
)
SENTENCE_BREAK = regex.compile(r" ?<n> ?")  # Pegasus writes it for a line break


class Words:
    """The tokenizer that `rouge_score` is given. On ASCII text it agrees with that package's own."""

    def __init__(self, stem: bool) -> None:
        from nltk.stem.porter import PorterStemmer

        self.stem = functools.lru_cache(maxsize=65536)(PorterStemmer().stem) if stem else None

    def tokenize(self, text: str) -> list[str]:
        words = WORD.findall(folded(text))
        if not self.stem:
            return words
        return [self.stem(word) if len(word) > 3 and word.isascii() else word for word in words]


@functools.cache
def _scorer(kind: str, stem: bool, stock: bool) -> Any:
    from rouge_score import rouge_scorer, tokenizers

    return rouge_scorer.RougeScorer([kind], tokenizer=tokenizers.DefaultTokenizer(stem) if stock else Words(stem))


def rouge(prediction: str, reference: str, *, kind: str, stem: bool, stock: bool) -> float:
    if not stock:
        prediction = SENTENCE_BREAK.sub("\n", prediction)
        reference = SENTENCE_BREAK.sub("\n", reference)
    if kind == "rougeLsum" and not stock:
        prediction = _one_sentence_a_line(prediction)
        reference = _one_sentence_a_line(reference)
    return float(_scorer(kind, stem, stock).score(reference, prediction)[kind].fmeasure)


def _one_sentence_a_line(text: str) -> str:
    """Put each sentence on a line, unless the text has line breaks already."""
    return text if "\n" in text.strip() else SENTENCE_END.sub("\n", composed(text))


def exact_match(prediction: str, reference: str) -> float:
    return float(normalised(prediction) == normalised(reference))


def exact_match_strict(prediction: str, reference: str) -> float:
    return float(composed(prediction) == composed(reference))


def f1(prediction: str, reference: str) -> float:
    predicted = _word_counts(prediction)
    expected = _word_counts(reference)
    total = predicted.total() + expected.total()
    if not total:
        return 1.0
    return 2 * (predicted & expected).total() / total


def _word_counts(text: str) -> Counter[str]:
    return Counter(answer_words(ARTICLE.sub("", composed(text))))


def _grams(text: str, size: int) -> list[tuple[str, ...]]:
    words = WORD.findall(folded(text))
    return list(zip(*(words[start:] for start in range(size)), strict=False))


def repetition(prediction: str) -> float:
    grams = _grams(prediction, 4)
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def distinct(samples: list[str]) -> float:
    """The share of word pairs that are distinct. A text of one word or none counts as one pair."""
    pairs = [pair for text in samples for pair in _grams(text, 2) or _grams(text, 1) or [()]]
    return len(set(pairs)) / len(pairs)


def from_sacrebleu(name: str, prediction: str, references: list[str], **options: Any) -> float:
    import sacrebleu

    return getattr(sacrebleu, name)(composed(prediction), [*map(composed, references)], **options).score
