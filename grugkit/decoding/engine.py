"""Deals jobs to the tree in batches that fit the device, and to plain `generate` where the tree would not be exact."""

import itertools
import json
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..serving.jobs import Job, run_generate
from .exactness import job_obstacle, model_obstacle, unhandled
from .hardware import free_bytes, release_memory
from .lockstep import decode

Tokens = tuple[int, ...]
# Beams and samples in one batch, before any are shared, and prompt tokens. More would only take memory.
CPU_BATCH, GPU_BATCH = (768, 12_288), (4096, 131_072)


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
        usual_rows, self.max_prompt_tokens = GPU_BATCH if model.device.type == "cuda" else CPU_BATCH
        self.max_rows = max_rows or usual_rows
        self.work = Work()
        self._model_obstacle = model_obstacle(model)
        self._tried: set[str] = set()

    @property
    def model(self) -> Any:
        return self._model()

    def obstacle(self, job: Job) -> str | None:
        """Why `job` goes to plain `generate`, or None."""
        if self.kind == "generate":
            return "engine='generate'"
        reason = self._model_obstacle or job_obstacle(self.model, job)
        if reason and self.kind == "tree":
            raise ValueError(f"engine='tree' cannot run this exactly ({reason}); engine='auto' hands it to generate")
        return reason

    def run(self, jobs: Sequence[Job], alone: Sequence[str | None] = ()) -> Iterator[tuple[int, Tokens]]:
        """Deliver each job's new tokens. A job that does not fit in memory even by itself is left undelivered.

        `alone` is a reason to run every job by itself, as the handler does.
        """
        obstacles = [reason or self.obstacle(job) for job, reason in itertools.zip_longest(jobs, alone)]
        for job in jobs:
            self._try_out(job)
        yield from self._run_trees(jobs, [index for index, reason in enumerate(obstacles) if not reason])
        for index, reason in enumerate(obstacles):
            if not reason:
                continue
            tokens = unless_out_of_memory(run_generate, self.model, self.tokenizer, jobs[index])
            if tokens is not None:
                self.work.generate += 1
                self.work.reasons[reason] += 1
                yield index, tokens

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

    def _run_trees(self, jobs: Sequence[Job], waiting: list[int]) -> Iterator[tuple[int, Tokens]]:
        waiting.sort(key=lambda index: (len(jobs[index].prompt.ids), jobs[index].prompt.ids, jobs[index].seed or 0))
        while waiting:
            batch = waiting[: self._batch_size(jobs, waiting)]
            left = yield from self._run_batch(jobs, batch)
            if len(batch) == 1:
                left = []
            elif left:
                self.work.retries += 1
                self.max_rows = max(sum(jobs[index].keywords["num_beams"] for index in batch) // 2, 1)
            waiting = left + waiting[len(batch) :]

    def _run_batch(self, jobs: Sequence[Job], batch: list[int]) -> Generator[tuple[int, Tokens], None, list[int]]:
        """Returns the jobs that were still running when memory ran out."""
        left = dict(enumerate(batch))
        steps = decode(self.model, self.tokenizer, [jobs[index] for index in batch], self.work)
        while finished := unless_out_of_memory(next, steps, None):
            self.work.tree += 1
            yield left.pop(finished[0]), finished[1]
        return list(left.values())

    def _batch_size(self, jobs: Sequence[Job], waiting: list[int]) -> int:
        """As many jobs as fit. A prompt's jobs stay together unless that one tree is too wide."""
        room, (per_token, per_row) = free_bytes(self.model.device) / 2, _row_bytes(self.model)
        rows = whole_trees = longest = prompt_tokens = 0
        for count, index in enumerate(waiting):
            job = jobs[index]
            if count and job.prompt.ids != jobs[waiting[count - 1]].prompt.ids:
                whole_trees, prompt_tokens = count, prompt_tokens + len(job.prompt.ids)
            rows += job.keywords["num_beams"]
            longest = max(longest, len(job.prompt.ids) + job.keywords["max_new_tokens"])
            if (
                rows > self.max_rows
                or prompt_tokens > self.max_prompt_tokens
                or rows * (per_row + per_token * longest) > room
            ):
                return whole_trees or max(count, 1)
        return len(waiting)


def _row_bytes(model: Any) -> tuple[int, int]:
    """Roughly what an unshared row costs: per cached token, and for its logits and their working copies."""
    config = model.config.get_text_config(decoder=True)
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "hidden_size", 1024) * (getattr(config, "num_key_value_heads", None) or heads) // heads
    return 2 * getattr(config, "num_hidden_layers", 24) * width * model.dtype.itemsize, 16 * config.vocab_size


def unless_out_of_memory(work: Callable[..., Any], *arguments: Any) -> Any:
    """`work`'s result, or None with its memory given back."""
    try:
        return work(*arguments)
    except (RuntimeError, MemoryError) as error:
        text = str(error).lower()
        if not (
            isinstance(error, torch.OutOfMemoryError | MemoryError)
            or "out of memory" in text
            or "allocate memory" in text
        ):
            raise
    release_memory()  # out here, because inside the except block the traceback still holds the tensors
    return None
