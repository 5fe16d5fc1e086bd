"""Which prefixes exist. A prefix that several searches reach is one row, and so is computed once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

NO_TOKEN = -1


class Tree(NamedTuple):
    """A prompt, and the jobs that grow from it in lockstep."""

    prompt: tuple[int, ...]
    jobs: np.ndarray


class Level(NamedTuple):
    """The next step's prefixes, an entry per row. Rows keep their parents' order, so relatives stay together."""

    parents: np.ndarray  # rows of the step before
    tokens: np.ndarray
    positions: np.ndarray  # of those tokens
    trees: np.ndarray


def padded(lists: Sequence[Sequence[int]], left: bool = False) -> np.ndarray:
    width = max(map(len, lists), default=0)
    table = np.full((len(lists), width), NO_TOKEN, np.int32)
    for row, items in zip(table, lists, strict=True):
        row[slice(width - len(items), None) if left else slice(len(items))] = items
    return table


class Forest:
    """The trees in the batch, oldest first, and their live prefixes. Each tree has a depth of its own."""

    def __init__(self, start: int | None = None) -> None:
        self.start = start  # an encoder-decoder's first token, which stands in the place of the prompt
        self.trees: list[Tree] = []
        self.depths = np.zeros(0, int)  # [trees] new tokens so far
        self.lengths = np.zeros(0, int)  # [trees] tokens before those
        self.openings = padded([])  # [trees, longest] those tokens, padded on the left
        self.distinct = padded([])  # [trees, most] each of them once
        self.variety = np.zeros(0, int)  # [trees] how many that is
        self.tree_of = np.zeros(0, int)  # [rows]
        self.written = padded([])  # [rows, deepest] the new tokens

    def __len__(self) -> int:
        return len(self.tree_of)

    def plant(self, trees: Sequence[Tree]) -> None:
        """Add a row for each prompt."""
        openings = [tree.prompt if self.start is None else (self.start,) for tree in trees]
        self.tree_of = np.append(self.tree_of, len(self.trees) + np.arange(len(trees)))
        self.trees += trees
        self.depths = np.append(self.depths, [0] * len(trees))
        self.lengths = np.append(self.lengths, [len(opening) for opening in openings])
        self.openings = _stacked(self.openings, padded(openings, left=True), left=True)
        self.distinct = _stacked(self.distinct, padded([list(set(opening)) for opening in openings]))
        self.variety = (self.distinct != NO_TOKEN).sum(axis=1)
        self.written = _stacked(self.written, padded([()] * len(trees)))

    def level(self, parents: np.ndarray, tokens: np.ndarray) -> tuple[Level, np.ndarray]:
        """The distinct prefixes that these tokens make of these rows, and which of them each pair is."""
        pairs, rows = np.unique(parents << 32 | tokens, return_inverse=True)
        trees = self.tree_of[pairs >> 32]
        return Level(pairs >> 32, pairs & 0xFFFFFFFF, (self.lengths + self.depths)[trees], trees), rows

    def grow(self, level: Level) -> None:
        """Move on to `level`. Prefixes that nobody extended are gone, and so are trees without any."""
        alive, self.tree_of = np.unique(level.trees, return_inverse=True)
        if len(alive) < len(self.trees):
            self.trees = [self.trees[index] for index in alive]
            self.depths, self.lengths, self.variety = self.depths[alive], self.lengths[alive], self.variety[alive]
            self.openings = self.openings[alive, self.openings.shape[1] - self.lengths.max(initial=0) :]
            self.distinct = self.distinct[alive, : self.variety.max(initial=0)]
        deepest = self.depths.max(initial=0)
        written = np.full((len(level.tokens), deepest + 1), NO_TOKEN, np.int32)
        written[:, :deepest] = self.written[level.parents, :deepest]
        written[np.arange(len(written)), self.depth_of(slice(None))] = level.tokens
        self.written, self.depths = written, self.depths + 1

    def depth_of(self, rows: np.ndarray | slice) -> np.ndarray:
        return self.depths[self.tree_of[rows]]

    def tokens(self, row: int, then: int) -> tuple[int, ...]:
        """The new tokens that lead to a row, and one more."""
        return (*self.written[row, : self.depths[self.tree_of[row]]].tolist(), int(then))

    def sequences(self, rows: np.ndarray, last: int, whole: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The rows' tokens, padded at both ends, and the `last` of each. Only `whole` ones hold all of the prompt."""
        openings = self.openings[:, -(self.lengths[self.tree_of[rows]].max() if whole else last) :]
        room = np.full((len(rows), last), NO_TOKEN, np.int32)
        sequences = np.hstack([room, openings[self.tree_of[rows]], self.written[rows]])
        places = (openings.shape[1] + self.depth_of(rows))[:, None] + np.arange(last)
        return sequences, np.take_along_axis(sequences, places, axis=1)


def _stacked(upper: np.ndarray, lower: np.ndarray, left: bool = False) -> np.ndarray:
    width = max(upper.shape[1], lower.shape[1])
    table = np.full((len(upper) + len(lower), width), NO_TOKEN, np.int32)
    for rows, part in ((table[: len(upper)], upper), (table[len(upper) :], lower)):
        rows[:, slice(width - part.shape[1], None) if left else slice(part.shape[1])] = part
    return table
