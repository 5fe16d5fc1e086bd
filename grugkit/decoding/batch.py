"""The decode loop: all searches take a step, prompts leave and enter, and each new prefix is computed once."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from .choice import Choice
from .noise import Noise
from .parcel import Parcel
from .runner import Runner
from .schedule import Schedule
from .searches import Finished, Searches
from .tree import Forest, Level, Tree

PULSE_SECONDS = 0.2


class Batch:
    """Runs the schedule's trees until none is left, or until memory runs out."""

    def __init__(self, schedule: Schedule, runner: Runner, seeds: Sequence[int | None]) -> None:
        self.schedule, self.runner, self.rules = schedule, runner, schedule.rules
        self.forest, self.searches, self.noise = Forest(runner.start), Searches(self.rules), Noise(seeds, runner.device)
        self.finished: deque[Finished] = deque()
        self._pulsed = 0.0

    def run(self, pulse: Callable[[float], None]) -> Iterator[Finished]:
        """Each job as it ends. `pulse` hears from time to time how many positions are still to be computed."""
        forest, runner = self.forest, self.runner
        while self.schedule.waiting or len(self.searches.tips()[0]):
            level, runner.limits = self._grow(), self.schedule.limits
            last = forest.trees[-1].prompt if forest.trees else ()
            entering = self._admit(level)
            jobs, rows, _ = self.searches.tips()
            parcel = Parcel()
            choice = Choice(self.rules, forest, jobs, rows, self.noise, parcel)
            logits = [runner.step(level, parcel)]
            unread, before = sum(len(tree.prompt) for tree in entering), runner.positions
            for part in runner.read([tree.prompt for tree in entering], last) if entering else ():
                logits.append(part)
                self._pulse(pulse, jobs, rows, max(unread - (runner.positions - before), 0))
            parts = [part for part in logits if part is not None]
            choice.start(torch.cat(parts) if len(parts) > 1 else parts[0])
            del logits, parts
            yield from self.drain()  # while the device works
            self._pulse(pulse, jobs, rows, 0)
            if finished := self.searches.advance(forest, *choice.finish()):
                self.finished += finished
                self.schedule.finished([job for job, _ in finished])
        yield from self.drain()

    def drain(self) -> Iterator[Finished]:
        while self.finished:
            yield self.finished.popleft()

    def unfinished(self) -> list[Tree]:
        running = self.searches.tips()[0]
        return [tree._replace(jobs=tree.jobs[np.isin(tree.jobs, running)]) for tree in self.forest.trees]

    def _grow(self) -> Level:
        """Move the searches on. While they do not fit, the youngest tree goes back to wait, or half of an only one."""
        while True:
            jobs, parents, tokens = self.searches.tips()
            level, rows = self.forest.level(parents, tokens)
            if self._fits(level) or jobs.min() == jobs.max():
                break
            youngest = np.unique(jobs[level.trees[rows] == level.trees[-1]])
            leaving = youngest[len(youngest) // 2 :] if level.trees[0] == level.trees[-1] else youngest
            self.searches.drop(leaving)
            self.schedule.put_back([Tree(self.forest.trees[level.trees[-1]].prompt, leaving)])
        self.forest.grow(level)
        self.searches.move(rows)
        return level

    def _fits(self, level: Level) -> bool:
        rows, limits, in_use = len(level.parents), self.schedule.limits, self.runner.slots_in_use
        return not rows or (
            rows <= limits.rows and (in_use() + rows <= limits.slots or in_use(level.parents) <= limits.slots)
        )

    def _admit(self, level: Level) -> list[Tree]:
        jobs, rows, _ = self.searches.tips()
        slots = self.runner.slots_in_use(level.parents) if self.schedule.waiting else 0
        entering = self.schedule.admit(self.forest, jobs, rows, slots)
        if entering:
            roots = len(self.forest) + np.repeat(np.arange(len(entering)), [len(tree.jobs) for tree in entering])
            self.forest.plant(entering)
            self.searches.add(np.concatenate([tree.jobs for tree in entering]), roots)
            for tree in entering:
                self.noise.start(tree)
        return entering

    def _pulse(self, pulse: Callable[[float], None], jobs: np.ndarray, rows: np.ndarray, unread: int) -> None:
        if time.monotonic() - self._pulsed >= PULSE_SECONDS:
            pulse(unread + self.schedule.positions_left(jobs, self.forest.depth_of(rows)))
            self._pulsed = time.monotonic()
