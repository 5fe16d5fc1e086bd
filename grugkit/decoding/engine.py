"""Deals jobs to the tree, and to plain `generate` where the tree would not be exact."""

import functools
import itertools
import json
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..common.progress import Pulse, ignore
from ..serving.jobs import Job, main_device, run_generate, stop_criteria
from .batch import Batch
from .exactness import Traits, job_obstacle, model_obstacle, unhandled
from .hardware import is_out_of_memory, release_memory
from .kernels import Kernels
from .rules import Rules, StopTest
from .schedule import Schedule
from .searches import Finished
from .survey import Survey, survey
from .tree import NO_TOKEN

Tokens = tuple[int, ...]
MOST_ROWS = {"cuda": 4096, "cpu": 1024}  # more would only take memory
WORTH_PACKING = 16  # steps


@dataclass
class Work:
    """How a sweep's generations came about."""

    tree: int = 0
    generate: int = 0
    positions: int = 0  # tokens that the model computed on the tree
    retries: int = 0  # batches that ran out of memory
    reasons: Counter[str] = field(default_factory=Counter)  # why jobs left the tree

    def add(self, other: "Work") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "reasons": dict(self.reasons)}


class Engine:
    def __init__(self, model: Any, tokenizer: Any, kind: str = "auto", max_rows: int | None = None) -> None:
        self._model = weakref.ref(model)  # results keep their engine, and must not keep the weights
        self.tokenizer, self.kind = tokenizer, kind
        self.max_rows = max_rows or MOST_ROWS.get(main_device(model).type, MOST_ROWS["cpu"])
        self.work = Work()
        self._model_obstacle, self._traits = model_obstacle(model), Traits.of(model)
        self._tried: set[str] = set()

    @property
    def model(self) -> Any:
        return self._model()

    def obstacle(self, job: Job) -> str | None:
        """Why `job` goes to plain `generate`, as far as can be told without running the model."""
        if self.kind == "generate":
            return "engine='generate'"
        return self._allowed(self._model_obstacle or job_obstacle(job, self._traits))

    def _allowed(self, reason: str | None) -> str | None:
        if reason and self.kind == "tree":
            raise ValueError(f"engine='tree' cannot run this exactly ({reason}); engine='auto' hands it to generate")
        return reason

    def run(self, jobs: Sequence[Job], alone: Sequence[str | None] = (), pulse: Pulse = ignore) -> Iterator[Finished]:
        """Each job's number and new tokens as it ends. A job that does not fit in memory even by itself is left out.

        `alone` holds any reason to run a job by itself, as the handler does.
        """
        obstacles = [reason or self.obstacle(job) for job, reason in itertools.zip_longest(jobs, alone)]
        for job in jobs:
            self._try_out(job)
        if on_tree := [index for index, reason in enumerate(obstacles) if not reason]:
            if found := unless_out_of_memory(survey, self.model):
                share = len(on_tree) / len(jobs)
                for place, tokens in self._run_trees(
                    [jobs[i] for i in on_tree], found, lambda done: pulse(share * done)
                ):
                    self.work.tree += 1
                    yield on_tree[place], tokens
            else:
                failed = self._allowed(f"{type(self.model).__name__} failed a trial on the tree")
                obstacles = [reason or failed for reason in obstacles]
        plain = [(index, reason) for index, reason in enumerate(obstacles) if reason]
        for done, (index, reason) in enumerate(plain, len(jobs) - len(plain) + 1):
            if tokens := unless_out_of_memory(run_generate, self.model, self.tokenizer, jobs[index]):
                self.work.generate += 1
                self.work.reasons[reason] += 1
                yield index, tokens
            pulse(done / len(jobs))

    def _try_out(self, job: Job) -> None:
        """Only `generate` can judge the values of its rarer parameters, so ask it for one token first."""
        rare = {name: job.keywords[name] for name in unhandled(job)}
        key = json.dumps([rare, job.keywords["do_sample"], job.keywords["num_beams"]]) if rare else ""
        if not rare or key in self._tried:
            return
        self._tried.add(key)
        short = Job(
            job.prompt._replace(ids=job.prompt.ids[-8:]), {**job.keywords, "max_new_tokens": 1, "min_new_tokens": 0}, 0
        )
        try:
            run_generate(self.model, self.tokenizer, short)
        except (ValueError, TypeError, IndexError, AttributeError, KeyError) as error:
            raise ValueError(f"generate refuses {rare}: {error}") from error

    def _run_trees(self, jobs: Sequence[Job], found: Survey, pulse: Pulse) -> Iterator[Finished]:
        model, work, start = self.model, self.work, self.work.positions
        rules = Rules([job.keywords for job in jobs], _stop_tests(jobs, self.tokenizer), found.vocabulary)
        kernels = Kernels(model, pack=rules.most.max() >= WORTH_PACKING)
        runner = found.runner(model, found.layout, kernels)
        schedule = Schedule([job.prompt.ids for job in jobs], rules, found.memory(), self.max_rows, runner.manner)

        def report(left: float) -> None:
            done = work.positions - start + runner.positions
            pulse(done / (done + left))

        while schedule.waiting:
            batch = Batch(schedule, runner, [job.seed for job in jobs])
            try:
                yield from batch.run(report)
                return
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            finally:
                work.positions += runner.positions
            work.retries += 1
            schedule.shrink(batch.unfinished(), max(len(batch.forest), len(batch.searches.tips()[0])))
            finished, runner = list(batch.drain()), found.runner(model, found.layout, kernels)
            del batch
            release_memory()  # out here, because inside the except block the traceback still holds the tensors
            yield from finished


def _stop_tests(jobs: Sequence[Job], tokenizer: Any) -> list[StopTest | None]:
    @functools.cache
    def test(criteria: Any) -> StopTest:
        def completes(tails: np.ndarray) -> np.ndarray:
            ids = np.where(tails == NO_TOKEN, 2**31, tails)  # it passes over ids beyond the vocabulary
            return criteria(torch.from_numpy(ids), None).numpy()

        return StopTest(criteria.maximum_token_len, completes)

    return [test(criteria) if (criteria := stop_criteria(job, tokenizer)) else None for job in jobs]


def unless_out_of_memory(work: Callable[..., Any], *arguments: Any) -> Any:
    """`work`'s result, or None with its memory given back."""
    try:
        return work(*arguments)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    release_memory()
    return None
