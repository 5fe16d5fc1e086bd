"""The rows of the batch, and the tokens that lead to each. Sequences with the same tokens share one row."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

NO_TOKEN = -1


class Tree(NamedTuple):
    """A prompt, and the jobs that continue it. They all gain one token in each step."""

    prompt: tuple[int, ...]
    jobs: np.ndarray


class Level(NamedTuple):
    """The next step's rows, with an entry for each. They keep their parents' order, so siblings are neighbours."""

    parents: np.ndarray  # rows of the step before
    tokens: np.ndarray
    positions: np.ndarray  # of those tokens
    trees: np.ndarray


def common_length(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    return len(os.path.commonprefix([first, second]))  # type: ignore[type-var]


def padded(lists: Sequence[Sequence[int]], left: bool = False) -> np.ndarray:
    width = max(map(len, lists), default=0)
    table = np.full((len(lists), width), NO_TOKEN, np.int32)
    for row, items in zip(table, lists, strict=True):
        start = width - len(items) if left else 0
        row[start : start + len(items)] = items
    return table


class Forest:
    """The trees in the batch, oldest first, and their rows.

    A tree's prefix is what the decoder sees before the new tokens: the prompt, or an encoder-decoder's start token.
    """

    def __init__(self, start_token: int | None = None) -> None:
        self.start_token = start_token
        self.trees: list[Tree] = []
        self.depths = np.zeros(0, int)  # [trees] new tokens so far
        self.prefixes = padded([])  # [trees, longest], padded on the left
        self.prefix_lengths = np.zeros(0, int)  # [trees]
        self.distinct_tokens = padded([])  # [trees, most] each token of the prefix once
        self.distinct_counts = np.zeros(0, int)  # [trees]
        self.tree_of = np.zeros(0, int)  # [rows]
        self.generated = padded([])  # [rows, deepest] the new tokens

    def __len__(self) -> int:
        return len(self.tree_of)

    def add_trees(self, trees: Sequence[Tree]) -> None:
        """Add a row for each prompt."""
        prefixes = [tree.prompt for tree in trees]
        if self.start_token is not None:
            prefixes = [(self.start_token,)] * len(trees)
        self.tree_of = np.append(self.tree_of, len(self.trees) + np.arange(len(trees)))
        self.trees += trees
        self.depths = np.append(self.depths, [0] * len(trees))
        self.prefixes = _stacked(self.prefixes, padded(prefixes, left=True), left=True)
        self.prefix_lengths = np.append(self.prefix_lengths, [len(prefix) for prefix in prefixes])
        self.distinct_tokens = _stacked(self.distinct_tokens, padded([list(set(prefix)) for prefix in prefixes]))
        self.distinct_counts = (self.distinct_tokens != NO_TOKEN).sum(axis=1)
        self.generated = _stacked(self.generated, padded([()] * len(trees)))

    def next_level(self, parents: np.ndarray, tokens: np.ndarray) -> tuple[Level, np.ndarray]:
        """The distinct pairs of a parent row and a token, and the new row of each pair that was given."""
        pairs, rows = np.unique(parents << 32 | tokens, return_inverse=True)
        parents = pairs >> 32
        tokens = pairs & 0xFFFFFFFF
        trees = self.tree_of[parents]
        positions = (self.prefix_lengths + self.depths)[trees]
        return Level(parents, tokens, positions, trees), rows

    def advance(self, level: Level) -> None:
        """Replace the rows with those of `level`. A tree that has none is dropped."""
        alive, self.tree_of = np.unique(level.trees, return_inverse=True)
        if len(alive) < len(self.trees):
            self._keep_trees(alive)
        deepest = self.depths.max(initial=0)
        generated = np.full((len(self), deepest + 1), NO_TOKEN, np.int32)
        generated[:, :deepest] = self.generated[level.parents, :deepest]
        generated[np.arange(len(self)), self.depths[self.tree_of]] = level.tokens
        self.generated = generated
        self.depths = self.depths + 1

    def _keep_trees(self, alive: np.ndarray) -> None:
        self.trees = [self.trees[index] for index in alive]
        self.depths = self.depths[alive]
        self.prefix_lengths = self.prefix_lengths[alive]
        self.distinct_counts = self.distinct_counts[alive]
        spare_columns = self.prefixes.shape[1] - self.prefix_lengths.max(initial=0)
        self.prefixes = self.prefixes[alive, spare_columns:]
        self.distinct_tokens = self.distinct_tokens[alive, : self.distinct_counts.max(initial=0)]

    def depth_of(self, rows: np.ndarray | int) -> np.ndarray:
        return self.depths[self.tree_of[rows]]

    def output(self, row: int, last_token: int) -> tuple[int, ...]:
        """The new tokens that lead to a row, and one more."""
        return (*self.generated[row, : self.depth_of(row)].tolist(), int(last_token))

    def token_table(self, rows: np.ndarray, tail: int, whole_prefix: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The rows' tokens, padded at both ends, and the last `tail` tokens of each."""
        trees = self.tree_of[rows]
        kept = self.prefix_lengths[trees].max() if whole_prefix else tail
        prefixes = self.prefixes[trees, -kept:]
        padding = np.full((len(rows), tail), NO_TOKEN, np.int32)
        table = np.hstack([padding, prefixes, self.generated[rows]])
        tail_columns = (prefixes.shape[1] + self.depths[trees])[:, None] + np.arange(tail)
        return table, np.take_along_axis(table, tail_columns, axis=1)


def _stacked(upper: np.ndarray, lower: np.ndarray, left: bool = False) -> np.ndarray:
    """One padded table above another."""
    width = max(upper.shape[1], lower.shape[1])
    table = np.full((len(upper) + len(lower), width), NO_TOKEN, np.int32)
    for rows, part in ((table[: len(upper)], upper), (table[len(upper) :], lower)):
        start = width - part.shape[1] if left else 0
        rows[:, start : start + part.shape[1]] = part
    return table
