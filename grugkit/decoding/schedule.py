"""Which prompts are in the batch. One enters whenever there is room, judged by what the running ones really use."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .rules import Rules
from .tree import Forest, Tree

YOUNG = 16  # steps for which a tree is taken to need a row for each tip, as its searches have yet to part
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
        jobs: dict[tuple[int, ...], list[int]] = {}
        for job, prompt in enumerate(prompts):
            jobs.setdefault(prompt, []).append(job)
        # In the order of a dictionary, a prompt follows the one with which it shares the most.
        order = sorted(jobs) if manner.rolls else sorted(jobs, key=len)
        self.waiting = deque(Tree(prompt, np.array(jobs[prompt])) for prompt in order)
        self._limits = [self._full_limits(list(devices), max_rows)]  # a smaller one follows each time memory ran out
        self._patience = self._calm = 0  # jobs that must finish, and that have, before the size recovers
        self._crowded = False
        self._tip_steps = self._row_steps = self._ended_tips = 0

    def _full_limits(self, devices: list[Memory], max_rows: int) -> Limits:
        """Memory divided between rows and slots, for sequences that get halfway to their limit."""
        rules, read = self.rules, sum(len(tree.prompt) for tree in self.waiting)
        tips, written = int(rules.beams.sum()), int(rules.beams @ rules.most)
        if not self.manner.rolls:
            read = sum(len(tree.prompt) * int(rules.beams[tree.jobs].sum()) for tree in self.waiting)
        each = (read + written / 2) / tips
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
        young = forest.depth_of(tips) < YOUNG
        weights = np.where(young, 1, 1 / np.bincount(tips)[tips])  # an old row counts once, however many stand on it
        rows, slots = weights.sum(), slots + weights @ self._to_come(jobs, forest.depth_of(tips))
        before = rows
        entering: list[Tree] = []
        while self.waiting:
            tree = self.waiting[0]
            more_rows, more_slots = self._needs(tree)
            fitting = int(
                ((rows + more_rows <= self.limits.rows + 1e-6) & (slots + more_slots <= self.limits.slots)).sum()
            )
            if entering and not self._go_together(entering, tree):
                break
            if fitting < len(tree.jobs):
                if not rows:  # it is too wide even alone
                    self.waiting[0] = tree._replace(jobs=tree.jobs[max(fitting, 1) :])
                    entering.append(tree._replace(jobs=tree.jobs[: max(fitting, 1)]))
                    if not len(self.waiting[0].jobs):
                        self.waiting.popleft()
                break
            entering.append(self.waiting.popleft())
            rows, slots = rows + more_rows[-1], slots + more_slots[-1]
        if self.waiting and rows - before < WORTH_READING * before:
            self.waiting.extendleft(reversed(entering))
            return []
        return entering

    def _needs(self, tree: Tree) -> tuple[np.ndarray, np.ndarray]:
        """The rows and the slots that a tree would need with its first job, with its first two, and so on."""
        beams = self.rules.beams[tree.jobs]
        if self.manner.rolls:
            return beams.cumsum(), len(tree.prompt) + (beams * self._to_come(tree.jobs, 0)).cumsum()
        return beams.cumsum(), (beams * (len(tree.prompt) + self.rules.most[tree.jobs])).cumsum()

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
        return np.ceil(self._left(jobs, depths) / 2)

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
