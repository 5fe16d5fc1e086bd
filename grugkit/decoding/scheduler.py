"""Which prompts are in the batch. One is admitted whenever there is room, judged by what the running ones use."""

import itertools
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .sampling_params import SamplingParams
from .searches import Sequences
from .tree import Forest, Tree, common_length

WARM_UP_STEPS = 16  # before this depth a tree's sequences have not branched yet, so its rows predict little
ROW_MARGIN = 1.2
MIN_GROWTH = 1 / 8  # a prefill takes a forward call, so prompts wait until they add this share to the batch
PROMPT_TOKENS_PER_ROW = 8  # so many read for each decoding step keep the device as busy as one more row
MIN_PREFILL = 32  # tokens in a forward call; fewer would save next to no memory


class Memory(NamedTuple):
    """One device, in bytes."""

    free: float
    slot: int  # a token's keys and values
    row: int  # a row's recurrent state, logits and working memory


class Limits(NamedTuple):
    rows: int
    slots: int
    prefill: int  # prompt tokens in one forward call


class AtRisk(NamedTuple):
    """A limit on the batch's unfinished work, which an interrupt would lose."""

    positions: float  # that the running prompts and their outputs may come to
    rows: int  # a batch with fewer would waste the device, unless reading prompts keeps that busy


class Capabilities(NamedTuple):
    """What a model runner can do."""

    rolls: bool  # prompts can join a running batch
    shares_slots: bool  # or else each row holds all its tokens, and is admitted for its longest output
    prefill: int  # the most prompt tokens that are worth reading in one forward call
    pads: bool = True  # prompts of different lengths can be in one batch


class Scheduler:
    def __init__(
        self,
        prompts: Sequence[tuple[int, ...]],
        params: SamplingParams,
        devices: Sequence[Memory],
        max_rows: int,
        capabilities: Capabilities,
        at_risk: AtRisk,
    ) -> None:
        """`prompts` has an entry for each job."""
        self.params = params
        self.capabilities = capabilities
        jobs_by_prompt = defaultdict(list)
        for job, prompt in enumerate(prompts):
            jobs_by_prompt[prompt].append(job)
        if capabilities.shares_slots:
            order = sorted(jobs_by_prompt)  # a prompt then follows the one with which it shares the longest prefix
            self._rows_per_slot = params.num_beams  # beams have all but their last few tokens in common
        else:
            order = sorted(jobs_by_prompt, key=len)
            self._rows_per_slot = np.ones_like(params.num_beams)
        self.waiting = deque(Tree(prompt, np.array(jobs_by_prompt[prompt])) for prompt in order)
        self._paused = False  # after a preemption, until a job finishes

        self._wide_enough = self._rows_worth_running(at_risk)

        # A smaller limit is pushed each time that memory runs out, and popped when enough jobs have finished.
        self._limits = [self._full_limits(devices, max_rows)]
        self._jobs_to_recover = 0
        self._jobs_since_change = 0

        # Totals over all steps, from which the forecasts are made.
        self._row_steps = 0
        self._sequence_steps = 0
        self._warm_row_steps = 0.0
        self._warm_sequence_steps = 0
        self._ended_sequences = 0

    def _rows_worth_running(self, at_risk: AtRisk) -> float:
        """How many rows keep the device busy. Long prompts with short answers need few."""
        prompts = [tree.prompt for tree in self.waiting]
        to_read = sum(map(len, prompts))
        if self.capabilities.shares_slots:
            to_read -= sum(itertools.starmap(common_length, itertools.pairwise(prompts)))
        to_write = int(self.params.num_beams @ self.params.max_new_tokens)
        most = at_risk.positions / (to_read + to_write) * self.params.num_beams.sum()
        least = at_risk.rows * to_write / (to_write + to_read / PROMPT_TOKENS_PER_ROW)
        return max(least, most)

    def _full_limits(self, devices: Sequence[Memory], max_rows: int) -> Limits:
        """Divide the memory between rows and slots, for sequences that get halfway to their length limit."""
        beams = self.params.num_beams
        lengths = self.params.max_new_tokens
        if self.capabilities.shares_slots:
            prompt_slots = sum(len(tree.prompt) for tree in self.waiting)
            slots = prompt_slots + int(beams @ lengths)
        else:
            prompt_slots = sum(len(tree.prompt) * int(beams[tree.jobs].sum()) for tree in self.waiting)
            slots = 2**62
        sequences = int(beams.sum())
        slots_per_row = (prompt_slots + beams @ (lengths / self._rows_per_slot) / 2) / sequences
        rows = min(max_rows, sequences)
        for device in devices:
            rows = min(rows, int(device.free / max(device.row + device.slot * slots_per_row, 1)))
        rows = max(rows, 1)
        for device in devices:
            if device.slot:
                slots = min(slots, int((device.free - rows * device.row) / device.slot))
        return Limits(rows, max(slots, 1), self.capabilities.prefill)

    @property
    def limits(self) -> Limits:
        return self._limits[-1]

    def admit(self, forest: Forest, running: Sequences, slots_in_use: int) -> list[Tree]:
        """Take from `waiting` the trees that join the batch in this step."""
        self._sequence_steps += len(running.rows)
        self._row_steps += len(forest)
        can_join = self.capabilities.rolls and not self._paused
        if not self.waiting or (len(forest) and not can_join):
            return []

        used = self._forecast_running(forest, running, slots_in_use)  # [rows, slots]
        rows_before = used[0]
        limits = np.array([self.limits.rows, self.limits.slots]) + 1e-6
        admitted: list[Tree] = []
        while self.waiting and self._can_batch([*forest.trees, *admitted], self.waiting[0]):
            tree = self.waiting[0]
            needs = self._forecast_tree(tree)
            if used[0] and used[0] * self._likely_share(tree) > self._wide_enough:
                break
            fitting = int((used + needs <= limits).all(axis=1).sum())
            # A tree that is too wide even alone is admitted in parts, each of at least half the batch.
            too_wide = (needs[-1] > limits).any()
            in_parts = too_wide and (used <= limits / 2).all() and (fitting or not used.any())
            if fitting < len(tree.jobs) and not in_parts:
                break
            fitting = max(fitting, 1)
            self.waiting.popleft()
            if fitting < len(tree.jobs):
                self.waiting.appendleft(Tree(tree.prompt, tree.jobs[fitting:]))
            admitted.append(Tree(tree.prompt, tree.jobs[:fitting]))
            used += needs[fitting - 1]
            if in_parts:
                return admitted
        if self.waiting and used[0] - rows_before < MIN_GROWTH * rows_before:
            self.waiting.extendleft(reversed(admitted))
            return []
        return admitted

    def _forecast_running(self, forest: Forest, running: Sequences, slots_in_use: int) -> np.ndarray:
        """The rows and the slots that the running sequences are expected to need."""
        if not self.capabilities.shares_slots:
            prompt_lengths = np.array([len(tree.prompt) for tree in forest.trees])[forest.tree_of[running.rows]]
            return np.array(
                [len(running.rows), (prompt_lengths + self.params.max_new_tokens[running.jobs]).sum()], float
            )
        depths = forest.depth_of(running.rows)
        row_shares = 1 / np.bincount(running.rows)[running.rows]  # a row counts once, however many sequences share it
        is_warm = depths >= WARM_UP_STEPS
        self._warm_row_steps += row_shares[is_warm].sum()
        self._warm_sequence_steps += int(is_warm.sum())
        row_shares = np.where(is_warm, row_shares, np.maximum(row_shares, self._rows_per_sequence()))
        return np.array([row_shares.sum(), slots_in_use + row_shares @ self._slots_to_reserve(running.jobs, depths)])

    def _forecast_tree(self, tree: Tree) -> np.ndarray:
        """[jobs, 2]: the rows and the slots that a tree would need with its first job, its first two, and so on."""
        rows = self.params.num_beams[tree.jobs] * self._rows_per_sequence()
        if self.capabilities.shares_slots:
            slots = len(tree.prompt) + (rows * self._slots_to_reserve(tree.jobs, 0)).cumsum()
        else:
            slots = (rows * (len(tree.prompt) + self.params.max_new_tokens[tree.jobs])).cumsum()
        return np.column_stack([rows.cumsum(), slots])

    def _rows_per_sequence(self) -> float:
        """What a new tree is expected to need: a row each, until older trees have shown how much they share."""
        if not self._warm_sequence_steps:
            return 1
        return min(ROW_MARGIN * self._warm_row_steps / self._warm_sequence_steps, 1)

    def _likely_share(self, tree: Tree) -> float:
        """The share of the forecast rows likely to be needed. A forecast assumes no sharing until it sees some."""
        if self._warm_sequence_steps:
            return 1 / ROW_MARGIN
        return max(float(self.params.num_beams[tree.jobs].sum()) ** -0.25, 0.35)

    def _can_batch(self, admitted: list[Tree], tree: Tree) -> bool:
        """Whether the prompts can run together. Rows that share no slots are padded, so need similar lengths."""
        if self.capabilities.shares_slots or not admitted:
            return True
        shortest = len(admitted[0].prompt)
        longest_allowed = 2 * shortest + 256 if self.capabilities.pads else shortest
        length = len(tree.prompt)
        return length <= longest_allowed and length * (len(admitted) + 1) <= self.limits.prefill

    def _steps_left(self, jobs: np.ndarray, depths: np.ndarray | int) -> np.ndarray:
        """How long these jobs are expected to go on, from the rate at which others have ended."""
        mean_length = self._sequence_steps / self._ended_sequences if self._ended_sequences else np.inf
        return np.minimum(self.params.max_new_tokens[jobs] - depths, mean_length)

    def _slots_to_reserve(self, jobs: np.ndarray, depths: np.ndarray | int) -> np.ndarray:
        """For each row, half of what it will generate, since other rows end and free theirs while it grows."""
        return np.ceil(self._steps_left(jobs, depths) / 2 / self._rows_per_slot[jobs])

    def positions_left(self, jobs: np.ndarray, depths: np.ndarray) -> float:
        """About how many tokens are still to be computed, for sequences at these depths and for all that waits."""
        queued = np.concatenate([jobs[:0], *(tree.jobs for tree in self.waiting)])
        steps = self._steps_left(jobs, depths).sum() + self.params.num_beams[queued] @ self._steps_left(queued, 0)
        rows_per_sequence = self._row_steps / self._sequence_steps if self._sequence_steps else 0.5
        return float(rows_per_sequence * steps + sum(len(tree.prompt) for tree in self.waiting))

    def note_finished(self, jobs: list[int]) -> None:
        self._ended_sequences += int(self.params.num_beams[jobs].sum())
        self._paused = False
        self._jobs_since_change += len(jobs)
        if self._jobs_since_change >= self._jobs_to_recover and len(self._limits) > 1:
            self._limits.pop()
            self._jobs_since_change = 0

    def preempt(self, trees: Sequence[Tree]) -> None:
        """Put these trees back, to start again later. Nothing is admitted until a job has finished."""
        self.waiting.extendleft(reversed([tree for tree in trees if len(tree.jobs)]))
        self._paused = True

    def shrink(self, trees: Sequence[Tree], rows: int) -> None:
        """Lower the limits after memory ran out with these trees. A single job at the smallest size is given up.

        The size recovers as jobs finish, and more slowly each time, so that a lasting limit is rarely met again.
        """
        limits = self.limits
        has_smaller_chunks = self.capabilities.shares_slots and limits.prefill > MIN_PREFILL
        if limits.rows > 1 or sum(len(tree.jobs) for tree in trees) > 1 or has_smaller_chunks:
            self.preempt(trees)
            rows = max(min(rows, limits.rows) // 2, 1)
            self._limits.append(Limits(rows, max(limits.slots // 2, 1), max(limits.prefill // 2, MIN_PREFILL)))
        if not self._jobs_to_recover:
            self._jobs_to_recover = self.limits.rows
        elif self._jobs_since_change:
            self._jobs_to_recover *= 2
        self._jobs_since_change = 0
