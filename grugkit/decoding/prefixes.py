"""The recurrent states at the ends of prefixes that several prompts share, so that those are read once."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .runner import TokenIds
from .tree import common_length

MIN_TOKENS = 32  # a shorter stretch is not worth a forward call of its own
MAX_KEPT = 4  # each takes the memory of a row


class Prefixes:
    """A stack of cached prefixes. Prompts come sorted, so those that are still of use lie inside one another."""

    def __init__(self, prompts: Sequence[TokenIds], min_tokens: int = MIN_TOKENS) -> None:
        ordered = sorted(set(prompts))
        self.index_of = {prompt: index for index, prompt in enumerate(ordered)}
        self.shared_with_next = np.array([common_length(*pair) for pair in itertools.pairwise(ordered)], int)
        self.min_tokens = min_tokens
        self.kept: list[tuple[TokenIds, Any]] = []  # each prefix and its cache, shortest first

    def resume(self, prompt: TokenIds, most: int) -> int:
        """Keep the prefixes of this prompt that have at most so many tokens, and return the longest one's length."""
        self.kept = [each for each in self.kept if len(each[0]) <= most and prompt[: len(each[0])] == each[0]]
        return len(self.kept[-1][0]) if self.kept else 0

    def cache(self) -> Any:
        """A copy of the longest prefix's cache."""
        return copy.deepcopy(self.kept[-1][1])

    def keep(self, prefix: TokenIds, cache: Any) -> None:
        self.kept.append((prefix, copy.deepcopy(cache)))

    def branch_points(self, prompt: TokenIds, start: int) -> list[int]:
        """The lengths beyond `start` at which later prompts part from this one, as far as they are worth keeping."""
        later = np.minimum.accumulate(self.shared_with_next[self.index_of[prompt] :])
        points = [start]
        for length in np.unique(later.clip(max=len(prompt) - 1)).tolist():
            if length - points[-1] >= self.min_tokens:
                points.append(length)
        return points[1:][: MAX_KEPT - len(self.kept)]
