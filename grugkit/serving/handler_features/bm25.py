"""A pool of examples, and a search for those whose inputs are nearest to a text, by BM25."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .words import WORD, folded

K1 = 1.2
B = 0.75
OUTLIER = 8  # times the median length, from which a row is too long to be shown with a short input
ALWAYS_SHORT = 1000  # characters
STEM = 4  # letters, by which "cards" finds "card" in any language


class FewShotIndex(tuple):
    """A searchable pool. Its rows hold the template's fields, a "reference", and perhaps the name of a "group"."""

    def nearest(self, texts: Iterable[Any], fields: Sequence[str], most: int, leave_out: bool = False) -> list[dict]:
        """The nearest row first. `texts` are a request's values for these fields.

        With `leave_out`, neither a copy of the input nor its group is found, since they would give a measurement away.
        """
        indexes = vars(self).setdefault("indexes", {})
        if tuple(fields) not in indexes:
            documents = [words_of(row.get(name) for name in fields) for row in self]
            indexes[tuple(fields)] = Index(documents, [row.get("group", -n - 1) for n, row in enumerate(self)])
        texts = list(texts)
        sizes = self.sizes(fields)
        longest = max(longest_shot(sizes), 2 * sum(len(str(text)) for text in texts))
        index = indexes[tuple(fields)]
        words = words_of(texts)
        is_allowed = sizes <= longest
        if leave_out:
            is_allowed &= ~np.isin(index.groups, index.groups[index.copies.get(words, [])])
        return [self[number] for number in index.search(words, most, is_allowed)]

    def sizes(self, fields: Sequence[str]) -> np.ndarray:
        """The characters that each row adds to a prompt."""
        sizes = vars(self).setdefault("sizes_by_fields", {})
        if tuple(fields) not in sizes:
            names = [*fields, "reference"]
            sizes[tuple(fields)] = np.array([sum(len(str(row.get(name))) for name in names) for row in self])
        return sizes[tuple(fields)]


def longest_shot(sizes: Any) -> float:
    """The most characters of a usual shot. A longer row shares words with every input, and would swell every prompt."""
    return max(OUTLIER * float(np.median(sizes)), ALWAYS_SHORT)


class Index:
    def __init__(self, documents: list[tuple[str, ...]], groups: list[Any]) -> None:
        _, self.groups = np.unique(list(map(str, groups)), return_inverse=True)
        self.copies = defaultdict(list)
        postings = defaultdict(list)
        lengths = np.array([len(words) for words in documents])
        for number, words in enumerate(documents):
            self.copies[words].append(number)
            for term, times in Counter(terms_of(words)).items():
                postings[term].append((number, times))
        damping = K1 * (1 - B + B * lengths / max(lengths.mean(), 1))
        self.weights = {}  # whole numbers, so that every machine finds the same order
        for term, pairs in postings.items():
            numbers, counts = np.array(pairs).T
            rarity = math.log(1 + (len(documents) - len(pairs) + 0.5) / (len(pairs) + 0.5))
            self.weights[term] = (numbers, (1e4 * rarity * counts / (counts + damping[numbers])).astype(np.int64))

    def search(self, words: tuple[str, ...], most: int, is_allowed: np.ndarray) -> list[int]:
        scores: np.ndarray = np.zeros(len(self.groups), np.int64)
        for term in set(terms_of(words)) & self.weights.keys():
            numbers, weights = self.weights[term]
            scores[numbers] += weights
        allowed = np.flatnonzero(is_allowed)
        ranks = allowed - scores[allowed] * len(scores)  # the earlier row wins a tie
        if len(ranks) > most:
            ranks = np.partition(ranks, most)[:most]
        return (np.sort(ranks) % len(scores)).tolist()


def words_of(texts: Iterable[Any]) -> tuple[str, ...]:
    """The words of some fields. Of a conversation, only the user's turns count."""
    words: list[str] = []
    for text in texts:
        if isinstance(text, list) and all(isinstance(turn, dict) and "role" in turn for turn in text):
            words += words_of(turn.get("content") or "" for turn in text if turn["role"] == "user")
        else:
            words += WORD.findall(folded(str(text))) or str(text).split()
    return tuple(words)


def terms_of(words: Sequence[str]) -> list[str]:
    """The search terms of some words. In a script without spaces, pairs of letters count too."""
    stems = [word[:STEM] + "-" for word in words if len(word) >= STEM]
    pairs = [first + second for first, second in zip(words, words[1:], strict=False) if len(first + second) <= STEM]
    return [*words, *stems, *pairs]
