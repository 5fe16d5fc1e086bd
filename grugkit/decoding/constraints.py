"""Thinking budgets and schemas on the trees. Each job follows a constraint of `serving/`, as it does in `generate`."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..serving.handler_features.constraints import Constraint, Mask, allowed_by, stacked
from .sampling_params import SamplingParams
from .searches import Sequences
from .tree import NO_TOKEN, Forest

NO_MASK = -1


class Restrictions(NamedTuple):
    """What the constraints allow in one step."""

    forced: np.ndarray  # [sequences] a token, or NO_TOKEN
    mask_of: np.ndarray  # [sequences] an index into `masks`, or NO_MASK
    masks: list[Mask]


class Constraints:
    """The current constraint of each job. A constrained job has no beams, and so one sequence."""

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
        numbers: dict[int, int] = {}  # by a mask's identity, since sequences that have one in common share a row
        for sequence, allowed in enumerate(allowed_by([self.current.get(job) for job in jobs.tolist()])):
            if isinstance(allowed, int):
                restrictions.forced[sequence] = allowed
            elif allowed is not None:
                if id(allowed) not in numbers:
                    numbers[id(allowed)] = len(numbers)
                    restrictions.masks.append(allowed)
                restrictions.mask_of[sequence] = numbers[id(allowed)]
        if numbers:
            self._force_where_all_are_banned(restrictions, forest, jobs, rows)
        return restrictions

    def _force_where_all_are_banned(
        self, restrictions: Restrictions, forest: Forest, jobs: np.ndarray, rows: np.ndarray
    ) -> None:
        """Force the mask's first token where other rules ban all that it allows, as the handler does."""
        masked = np.flatnonzero(restrictions.mask_of != NO_MASK)
        banned = self.params.banned(forest, jobs[masked], rows[masked])
        forced = self.params.forced(forest, jobs[masked], rows[masked])
        affected = np.union1d(banned.sequences, forced.sequences)
        masks = [restrictions.masks[number] for number in restrictions.mask_of[masked[affected]]]
        left = stacked(masks, self.params.vocab_size)

        forced_rows = affected.searchsorted(forced.sequences)
        may_be_forced = left[forced_rows, forced.tokens // 8] >> forced.tokens % 8 & 1
        bits = (1 << banned.tokens % 8).astype(np.uint8)
        np.bitwise_and.at(left, (affected.searchsorted(banned.sequences), banned.tokens // 8), ~bits)
        has_any = np.asarray(left.view(np.int32).any(axis=1))
        has_any[forced_rows] = False
        has_any[forced_rows[may_be_forced == 1]] = True

        for index in np.flatnonzero(~has_any):
            sequence = masked[affected[index]]
            restrictions.forced[sequence] = np.unpackbits(masks[index], bitorder="little").argmax()
            restrictions.mask_of[sequence] = NO_MASK
