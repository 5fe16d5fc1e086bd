"""Metrics that read a prediction as text, in any script."""

import functools
import unicodedata
from collections import Counter
from typing import Any

import regex

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# A letter of a script without spaces, with its marks; or a run of any other letters, digits and marks.
WORD = regex.compile(
    rf"[[{UNSPACED}]&&[\p{{L}}\p{{Nl}}]]\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}]--[[{UNSPACED}]&&[\p{{L}}\p{{Nl}}]]]+",
    regex.V1,
)
ANSWER_UNIT = regex.compile(rf"[{UNSPACED}]\p{{M}}*|[^\s{UNSPACED}]+")
SENTENCE_END = regex.compile(
    r"(?<=[.!?…।؟][\"'”’)]*)(?<!\b(?:Mr|Mrs|Ms|Dr|Prof|St|vs|e\.g|i\.e|\p{Lu})\.)\s+|(?<=[。！？])"
)
# Punctuation that only shapes a sentence. Signs that are part of a number or a name (3.5, -5, F#, A-) stay.
PUNCTUATION = regex.compile(
    r"(?<=\d)[.,:/*](?=\d)(*SKIP)(*FAIL)|(?<!\w)\.(?=\d)(*SKIP)(*FAIL)"
    r"|[\p{P}--[#%‰&@*/\\_\-]]|`|\*\*|(?<=\p{L}\p{M}*)-(?=\p{L})|(?<!\S)-+(?!\S)",
    regex.V1,
)
INSIDE_WORD = regex.compile(r"(?<=\p{L})['’](?=\p{L})|(?<=\b\p{L})\.(?=\p{L}\b)|(?<=\d),(?=\d{3}(?!\d))")
# An article stands right before a word. The "A" of "A, C", "A C" or "A-list" is a letter.
ARTICLE = regex.compile(
    r"(?<![\w'’.])(?:(?i:the|an)(?:\s+|-)|a(?:\s+|-)|A\s+(?!\p{Lu}(?![\w'’-])))(?=[\"'“‘(\[*`\p{Sc}#]*\w)"
)
SENTENCE_BREAK = regex.compile(r" ?<n> ?")  # Pegasus writes it for a line break


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def folded(text: str) -> str:
    return composed(composed(text).casefold())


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
    """Text that has line breaks already is taken as its writer split it."""
    return text if "\n" in text.strip() else SENTENCE_END.sub("\n", composed(text))


def answer_words(text: str) -> list[str]:
    """A short answer without case and sentence punctuation. Nothing is normalised down to nothing."""
    text = folded(text).replace("−", "-")
    return ANSWER_UNIT.findall(PUNCTUATION.sub(" ", INSIDE_WORD.sub("", text.replace("–", "-")))) or text.split()


def exact_match(prediction: str, reference: str) -> float:
    return float(_without_first_article(prediction) == _without_first_article(reference))


def _without_first_article(text: str) -> list[str]:
    text = composed(text)
    article = ARTICLE.search(text)
    if article and not WORD.search(text, endpos=article.start()):
        text = text[: article.start()] + text[article.end() :]
    return answer_words(text)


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
    """A text of one word or none counts as one pair."""
    pairs = [pair for text in samples for pair in _grams(text, 2) or _grams(text, 1) or [()]]
    return len(set(pairs)) / len(pairs)


def from_sacrebleu(name: str, prediction: str, references: list[str], **options: Any) -> float:
    import sacrebleu

    return getattr(sacrebleu, name)(composed(prediction), [*map(composed, references)], **options).score
