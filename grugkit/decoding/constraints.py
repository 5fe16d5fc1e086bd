"""Thinking budgets and schemas on the trees. Each job follows a constraint of `serving/`, as it does in `generate`."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..serving.handler_features.constraints import Constraint, resized
from .sampling_params import SamplingParams, TokenPairs
from .searches import Sequences
from .tree import NO_TOKEN, Forest

NO_MASK = -1


class Restrictions(NamedTuple):
    """What the constraints allow in one step."""

    forced: np.ndarray  # [sequences] a token, or NO_TOKEN
    mask_of: np.ndarray  # [sequences] an index into `masks`, or NO_MASK
    masks: list[np.ndarray]  # each [vocabulary]


class Constraints:
    """A constrained job has no beams, and so one sequence."""

    def __init__(self, params: SamplingParams, first: Mapping[int, Constraint]) -> None:
        self.params = params
        self.first = first
        self.current: dict[int, Constraint] = {}  # by job

    def start(self, jobs: np.ndarray) -> None:
        self.current |= {job: self.first[job] for job in jobs.tolist() if job in self.first}

    def advance(self, running: Sequences) -> None:
        """Take in each sequence's next token. Jobs that were at one constraint and agree stay at one."""
        if not self.current:
            return
        before = self.current
        self.current = {}
        following: dict[tuple[int, int], Constraint | None] = {}
        for job, token in zip(running.jobs.tolist(), running.next_tokens.tolist(), strict=True):
            if job not in before:
                continue
            step = (id(before[job]), token)
            if step not in following:
                following[step] = before[job].after(token)
            if constraint := following[step]:
                self.current[job] = constraint

    def restrictions(self, forest: Forest, jobs: np.ndarray, rows: np.ndarray) -> Restrictions:
        restrictions = Restrictions(np.full(len(jobs), NO_TOKEN), np.full(len(jobs), NO_MASK), [])
        if not self.current:
            return restrictions
        numbers: dict[Tensor, int] = {}  # a tensor is hashed by its identity
        for sequence, job in enumerate(jobs.tolist()):
            if job not in self.current:
                continue
            allowed = self.current[job].allowed()
            if isinstance(allowed, Tensor):
                restrictions.mask_of[sequence] = numbers.setdefault(allowed, len(numbers))
            elif allowed is not None:
                restrictions.forced[sequence] = allowed
        restrictions.masks.extend(resized(mask, self.params.vocab_size).numpy() for mask in numbers)
        if numbers:
            self._force_where_all_are_banned(restrictions, forest, jobs, rows)
        return restrictions

    def _force_where_all_are_banned(
        self, restrictions: Restrictions, forest: Forest, jobs: np.ndarray, rows: np.ndarray
    ) -> None:
        """As `serving.constraints.restrict` does: the first token of the mask."""
        banned = self.params.banned(forest, jobs, rows)
        forced = self.params.forced(forest, jobs, rows)
        for sequence in np.union1d(banned.sequences, forced.sequences):
            if restrictions.mask_of[sequence] == NO_MASK:
                continue
            mask = restrictions.masks[restrictions.mask_of[sequence]]
            if sequence in forced.sequences:
                left = mask[_tokens_of(forced, sequence)].sum()
            else:
                left = np.count_nonzero(mask) - mask[_tokens_of(banned, sequence)].sum()
            if not left:
                restrictions.forced[sequence] = mask.argmax()
                restrictions.mask_of[sequence] = NO_MASK


def _tokens_of(pairs: TokenPairs, sequence: int) -> np.ndarray:
    return np.unique(pairs.tokens[pairs.sequences == sequence])
