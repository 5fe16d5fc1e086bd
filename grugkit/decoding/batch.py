"""The decode loop. In each step every sequence gains a token, and each distinct one is computed once."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from torch import Tensor

from .attention import concatenate
from .constraints import Constraints
from .noise import Noise
from .runner import ModelRunner, TokenIds
from .sampler import Sampler
from .scheduler import Scheduler
from .searches import Finished, Searches
from .transfer import TransferBuffer
from .tree import Forest, Level, Tree

PROGRESS_SECONDS = 0.2


class Batch:
    """Decodes the scheduler's trees until none is left, or until memory runs out."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        seeds: Sequence[int | None],
        constraints: Constraints,
        on_progress: Callable[[float], None],
    ) -> None:
        """`on_progress` is called from time to time with about how many tokens are still to be computed."""
        self.scheduler = scheduler
        self.runner = runner
        self.on_progress = on_progress
        self.forest = Forest(runner.start_token)
        self.searches = Searches(scheduler.params)
        self.noise = Noise(seeds, runner.device)
        self.constraints = constraints
        self.finished: deque[Finished] = deque()
        self._reported_at = 0.0

    def run(self) -> Iterator[Finished]:
        """Yield each job as it ends."""
        while self.scheduler.waiting or len(self.searches.sequences().jobs):
            level = self._extend_rows()
            self.runner.limits = self.scheduler.limits
            previous_prompt = self.forest.trees[-1].prompt if self.forest.trees else ()
            prompts = [tree.prompt for tree in self._admit(level)]
            jobs, rows, _ = self.searches.sequences()
            buffer = TransferBuffer()
            restrictions = self.constraints.restrictions(self.forest, jobs, rows)
            sampler = Sampler(self.scheduler.params, self.forest, jobs, rows, restrictions, self.noise, buffer)

            logits = [self.runner.decode(level, buffer)]
            if prompts:
                logits += self._prefill(prompts, previous_prompt)
            sampler.start(concatenate([part for part in logits if part is not None]))
            del logits
            yield from self.pop_finished()  # the caller stores and scores them while the device works
            self._report_progress(prefill_left=0)

            tokens, scores = sampler.download()
            finished = self.searches.advance(self.forest, tokens, scores)
            self.constraints.advance(self.searches.sequences())
            if finished:
                self.finished += finished
                self.scheduler.note_finished([job for job, _ in finished])
        yield from self.pop_finished()

    def pop_finished(self) -> Iterator[Finished]:
        while self.finished:
            yield self.finished.popleft()

    def unfinished(self) -> list[Tree]:
        running = self.searches.sequences().jobs
        return [Tree(tree.prompt, tree.jobs[np.isin(tree.jobs, running)]) for tree in self.forest.trees]

    def _extend_rows(self) -> Level:
        """Append the token that each sequence chose. Jobs are preempted until the new rows fit."""
        while True:
            jobs, parents, tokens = self.searches.sequences()
            level, rows = self.forest.next_level(parents, tokens)
            if self._fits(level) or jobs.min() == jobs.max():
                break
            youngest = level.trees[-1]
            preempted = np.unique(jobs[level.trees[rows] == youngest])
            if youngest == level.trees[0]:  # the only tree keeps half of its jobs
                preempted = preempted[len(preempted) // 2 :]
            self.searches.drop(preempted)
            self.scheduler.preempt([Tree(self.forest.trees[youngest].prompt, preempted)])
        self.forest.advance(level)
        self.searches.move_to(rows)
        return level

    def _fits(self, level: Level) -> bool:
        rows = len(level.parents)
        limits = self.scheduler.limits
        if rows == 0:
            return True
        if rows > limits.rows:
            return False
        if self.runner.slots_in_use() + rows <= limits.slots:  # an upper bound, which is quicker to get
            return True
        return self.runner.slots_in_use(level.parents) <= limits.slots

    def _prefill(self, prompts: list[TokenIds], previous_prompt: TokenIds) -> Iterator[Tensor | None]:
        prefill_end = self.runner.positions + sum(map(len, prompts))
        for logits in self.runner.prefill(prompts, previous_prompt):
            yield logits
            self._report_progress(prefill_left=max(prefill_end - self.runner.positions, 0))

    def _admit(self, level: Level) -> list[Tree]:
        slots = self.runner.slots_in_use(level.parents) if self.scheduler.waiting else 0
        trees = self.scheduler.admit(self.forest, self.searches.sequences(), slots)
        if trees:
            roots = len(self.forest) + np.arange(len(trees))
            self.forest.add_trees(trees)
            jobs = np.concatenate([tree.jobs for tree in trees])
            self.searches.add(jobs, roots.repeat([len(tree.jobs) for tree in trees]))
            self.constraints.start(jobs)
            for tree in trees:
                self.noise.start(tree)
        return trees

    def _report_progress(self, prefill_left: int) -> None:
        if time.monotonic() - self._reported_at < PROGRESS_SECONDS:
            return
        sequences = self.searches.sequences()
        decode_left = self.scheduler.positions_left(sequences.jobs, self.forest.depth_of(sequences.rows))
        self.on_progress(prefill_left + decode_left)
        self._reported_at = time.monotonic()
