"""Which prompts are in the batch. One enters whenever there is room, judged by what the running ones really use."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .rules import Rules
from .tree import Forest, Tree

YOUNG = 16  # steps in which a tree's own rows say little, as its searches have yet to part
MARGIN = 1.2
WORTH_READING = 1 / 8  # reading takes a forward call, so prompts wait until they add this share to the batch
MOST_PADDED = 16_384  # prompt tokens in a batch that does not roll


class Memory(NamedTuple):
    """One device, in bytes."""

    free: float
    slot: int  # a token's keys and values
    row: int  # a row's recurrent state, logits and working memory


class Limits(NamedTuple):
    rows: int
    slots: int


class Manner(NamedTuple):
    """What a forward pass can hold."""

    rolls: bool  # prompts enter a running batch, and rows share slots
    pads: bool = True  # prompts of several lengths go together


class Schedule:
    def __init__(
        self, prompts: Sequence[tuple[int, ...]], rules: Rules, devices: Iterable[Memory], max_rows: int, manner: Manner
    ) -> None:
        self.rules, self.manner = rules, manner
        # Rows to a slot: a search's beams have all but their last few tokens in common.
        self._sharing = rules.beams if manner.rolls else np.ones_like(rules.beams)
        jobs: dict[tuple[int, ...], list[int]] = {}
        for job, prompt in enumerate(prompts):
            jobs.setdefault(prompt, []).append(job)
        # In the order of a dictionary, a prompt follows the one with which it shares the most.
        order = sorted(jobs) if manner.rolls else sorted(jobs, key=len)
        self.waiting = deque(Tree(prompt, np.array(jobs[prompt])) for prompt in order)
        self._limits = [self._full_limits(list(devices), max_rows)]  # a smaller one follows each time memory ran out
        self._patience = self._calm = 0  # jobs that must finish, and that have, before the size recovers
        self._crowded = False
        self._grown = np.zeros(2)  # rows and tips of trees that were no longer young, summed over steps
        self._tip_steps = self._row_steps = self._ended_tips = 0

    def _full_limits(self, devices: list[Memory], max_rows: int) -> Limits:
        """Memory divided between rows and slots, for sequences that get halfway to their limit."""
        rules, read = self.rules, sum(len(tree.prompt) for tree in self.waiting)
        tips, written = int(rules.beams.sum()), int(rules.beams @ rules.most)
        if not self.manner.rolls:
            read = sum(len(tree.prompt) * int(rules.beams[tree.jobs].sum()) for tree in self.waiting)
        each = (read + rules.beams @ (rules.most / self._sharing) / 2) / tips
        rows = max(int(min(max_rows, tips, *(d.free / max(d.row + d.slot * each, 1) for d in devices))), 1)
        slots = [(device.free - rows * device.row) / device.slot for device in devices if device.slot]
        return Limits(rows, max(int(min([*slots, read + written if self.manner.rolls else 2**62])), 1))

    @property
    def limits(self) -> Limits:
        return self._limits[-1]

    def admit(self, forest: Forest, jobs: np.ndarray, tips: np.ndarray, slots: int) -> list[Tree]:
        """The trees that enter a batch which has these tips and uses these slots."""
        self._tip_steps, self._row_steps = self._tip_steps + len(tips), self._row_steps + len(forest)
        if not self.waiting or (len(forest) and (self._crowded or not self.manner.rolls)):
            return []
        depths = forest.depth_of(tips)
        weights = 1 / np.bincount(tips)[tips]  # a row counts once, however many tips stand on it
        if (grown := depths >= YOUNG).any() and self.manner.rolls:
            self._grown = self._grown + (weights[grown].sum(), grown.sum())
        weights = np.where(grown, weights, np.maximum(weights, self._rows_a_tip))
        before = weights.sum()
        used = np.array([before, slots + weights @ self._to_come(jobs, depths)])
        entering: list[Tree] = []
        while self.waiting and (not entering or self._go_together(entering, self.waiting[0])):
            tree, limits = self.waiting[0], np.array(self.limits) + 1e-6
            needs = self._needs(tree)
            fitting = int((used + needs <= limits).all(axis=1).sum())
            # A tree that is too wide even alone enters in parts, each of at least half the batch.
            in_parts = (needs[-1] > limits).any() and (used <= limits / 2).all() and (fitting or not used.any())
            if fitting < len(tree.jobs) and not in_parts:
                break
            self.waiting.popleft()
            if len(rest := tree.jobs[(fitting := max(fitting, 1)) :]):
                self.waiting.appendleft(tree._replace(jobs=rest))
            entering.append(tree._replace(jobs=tree.jobs[:fitting]))
            used += needs[fitting - 1]
            if in_parts:
                return entering
        if self.waiting and used[0] - before < WORTH_READING * before:
            self.waiting.extendleft(reversed(entering))
            return []
        return entering

    @property
    def _rows_a_tip(self) -> float:
        """What a young tree is expected to come to: a row for each tip, until grown ones have shown how they share."""
        return min(MARGIN * self._grown[0] / self._grown[1], 1) if self._grown[1] else 1

    def _needs(self, tree: Tree) -> np.ndarray:
        """[jobs, 2]: the rows and the slots that a tree would need with its first job, its first two, and so on."""
        rows = self.rules.beams[tree.jobs] * self._rows_a_tip
        if self.manner.rolls:
            slots = len(tree.prompt) + (rows * self._to_come(tree.jobs, 0)).cumsum()
        else:
            slots = (rows * (len(tree.prompt) + self.rules.most[tree.jobs])).cumsum()
        return np.column_stack([rows.cumsum(), slots])

    def _go_together(self, entering: list[Tree], tree: Tree) -> bool:
        shortest, length = len(entering[0].prompt), len(tree.prompt)
        alike = length <= 2 * shortest + 256 if self.manner.pads else length == shortest
        return self.manner.rolls or (alike and length * (len(entering) + 1) <= MOST_PADDED)

    def _left(self, jobs: np.ndarray, depths: np.ndarray | int) -> np.ndarray:
        """The steps that these jobs are expected to go on for, from the rate at which others have ended."""
        return np.minimum(
            self.rules.most[jobs] - depths, self._tip_steps / self._ended_tips if self._ended_tips else np.inf
        )

    def _to_come(self, jobs: np.ndarray, depths: np.ndarray | int) -> np.ndarray:
        """The slots to keep free for a row: half of what it will write, since others leave while it grows."""
        return np.ceil(self._left(jobs, depths) / 2 / self._sharing[jobs])

    def positions_left(self, jobs: np.ndarray, depths: np.ndarray) -> float:
        """About how many tokens are still to be computed, for tips at these depths and for all that waits."""
        queued = np.concatenate([jobs[:0], *(tree.jobs for tree in self.waiting)])
        steps = self._left(jobs, depths).sum() + self.rules.beams[queued] @ self._left(queued, 0)
        sharing = self._row_steps / self._tip_steps if self._tip_steps else 0.5
        return float(sharing * steps + sum(len(tree.prompt) for tree in self.waiting))

    def finished(self, jobs: Sequence[int]) -> None:
        self._ended_tips += int(self.rules.beams[list(jobs)].sum())
        self._calm, self._crowded = self._calm + len(jobs), False
        if self._calm >= self._patience and len(self._limits) > 1:
            self._limits.pop()
            self._calm = 0

    def put_back(self, trees: Sequence[Tree]) -> None:
        """These start again later. Nothing enters until a job has finished."""
        self.waiting.extendleft(reversed([tree for tree in trees if len(tree.jobs)]))
        self._crowded = True

    def shrink(self, trees: Sequence[Tree], rows: int) -> None:
        """Memory ran out with these trees on this many rows. A single job at the smallest size is given up.

        The size recovers as jobs finish, and more slowly each time, so that a lasting limit is rarely met again.
        """
        if self.limits.rows > 1 or sum(len(tree.jobs) for tree in trees) > 1:
            self.put_back(trees)
            self._limits.append(Limits(max(min(rows, self.limits.rows) // 2, 1), max(self.limits.slots // 2, 1)))
        self._patience, self._calm = (2 * self._patience if self._calm else self._patience) or self.limits.rows, 0
