"""Sends jobs to the decode trees, and to plain `generate` where a tree would not be exact."""

import functools
import itertools
import json
import weakref
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..common.messages import say
from ..common.progress import ProgressCallback, no_progress
from ..common.work import ASKED_FOR, Fallback, Work
from ..serving.handler import Job, main_device, stop_criteria
from ..serving.handler_features.calibration import log_likelihoods
from ..serving.handler_features.constraints import first_constraint
from ..serving.handler_features.reasoning import answer_stop
from ..serving.handler_features.speedups import Speedups
from . import fallback
from .batch import Batch
from .batched_generate import BatchedGenerate
from .constraints import Constraints
from .hardware import for_device, is_out_of_memory, not_finite, release_memory, unless_out_of_memory
from .kernels import Kernels
from .memory import plan_memory
from .probe import WAYS, ProbeResult, Trial, try_runners
from .sampler import less_working_memory
from .sampling_params import SamplingParams, StopTest
from .scheduler import AtRisk, Scheduler
from .searches import Finished
from .tree import NO_TOKEN

MAX_ROWS = {"cuda": 4096, "mps": 512, "cpu": 768}  # more would only take memory
SECONDS_AT_RISK = 30  # of unfinished work, on a slow device of its kind
FLOPS = {"cuda": 100e12, "mps": 3e12, "cpu": 50e9}  # a CPU's for each thread
EFFICIENT_ROWS = {"cuda": 512, "mps": 64, "cpu": 48}
PLAIN_ROWS = {"cuda": 1024, "mps": 128, "cpu": 64}  # in a batch of `generate`, all of which an interrupt loses


class Engine:
    """Runs jobs on one model. `kind` is "auto", "tree" (refuse to fall back) or "generate" (never use the trees)."""

    def __init__(self, model: Any, tokenizer: Any, kind: str = "auto", max_rows: int | None = None) -> None:
        self._model = weakref.ref(model)  # results keep their engine, and must not keep the weights
        self.tokenizer = tokenizer
        self.kind = kind
        self.work = Work()
        self._device = main_device(model)
        self.max_rows = max_rows or for_device(MAX_ROWS, self._device)
        self._model_reason = fallback.reason_for_model(model)
        self._model_runs_alone = fallback.reason_to_run_model_alone(model)
        self._rotary_limit = fallback.rotary_limit(model.config)
        self._validated: set[str] = set()

    @property
    def model(self) -> Any:
        return self._model()

    def fallback(self, job: Job) -> Fallback | None:
        """Why `job` goes to plain `generate`, as far as can be told without running the model."""
        if self.kind == "generate":
            return Fallback(ASKED_FOR, alone=True)
        alone = fallback.reason_to_run_job_alone(job, self._rotary_limit) or self._model_runs_alone
        reason = alone or self._model_reason or fallback.reason_for_job(job, self._device)
        if not reason:
            return None
        if not job.setting.get("calibrate"):
            self._check_may_fall_back(reason)
        return Fallback(reason, bool(alone))

    def _check_may_fall_back(self, reason: str) -> None:
        if self.kind == "tree":
            raise ValueError(f"engine='tree' cannot run this exactly ({reason}); engine='auto' hands it to generate")

    def run(
        self, jobs: Sequence[Job], alone: Sequence[str | None] = (), on_progress: ProgressCallback = no_progress
    ) -> Iterator[Finished]:
        """Each job's index and new tokens as it ends. A job that does not fit in memory even by itself is left out.

        `alone` holds, for each job, any reason of the caller's to give it a `generate` call of its own.
        """
        fallbacks: dict[int, Fallback] = {}
        for index, (job, reason) in enumerate(itertools.zip_longest(jobs, alone)):
            found = Fallback(reason, alone=True) if reason else self.fallback(job)
            if found:
                fallbacks[index] = found
            self._validate(job)

        on_tree = {index: job for index, job in enumerate(jobs) if index not in fallbacks}
        if on_tree:
            share = len(on_tree) / len(jobs)
            fallbacks |= yield from self._run_on_tree(on_tree, lambda done: on_progress(share * done))
        done = len(jobs) - len(fallbacks)
        try:
            for index, tokens in self._run_plainly(jobs, fallbacks):
                self.work.generate += 1
                self.work.reasons[fallbacks[index].reason] += 1
                yield index, tokens
                done += 1
                on_progress(done / len(jobs))
        except FloatingPointError:
            raise not_finite(self.model.dtype) from None

    def _run_on_tree(
        self, jobs: dict[int, Job], on_progress: ProgressCallback
    ) -> Generator[Finished, None, dict[int, Fallback]]:
        """Decode jobs on the trees, and return those that they could not finish, and why."""
        probed = self._probe()
        if not probed:
            failure = f"{type(self.model).__name__} failed a trial on the tree"
            self._check_may_fall_back(f"{failure}. {' '.join(self.work.trials)}")
            return dict.fromkeys(jobs, Fallback(failure))

        indices = list(jobs)
        unfinished = set(jobs)
        try:
            for number, tokens in self._run_trees(list(jobs.values()), probed, on_progress):
                self.work.tree += 1
                unfinished.remove(indices[number])
                yield indices[number], tokens
            rest = Fallback("out of memory on the tree", alone=True)
        except FloatingPointError:
            if self.model.dtype == torch.float16:
                raise not_finite(torch.float16) from None
            rest = Fallback("the tree's scores were not finite")
            self._check_may_fall_back(rest.reason)
            say(f"The rest goes to plain generate, which is slower, since {rest.reason}.")
        if not unfinished or self.kind == "tree":
            return {}
        release_memory()
        return dict.fromkeys(sorted(unfinished), rest)

    def _run_plainly(self, jobs: Sequence[Job], fallbacks: dict[int, Fallback]) -> Iterator[Finished]:
        batched = {index: jobs[index] for index, found in fallbacks.items() if not found.alone}
        if batched:
            max_rows = min(self.max_rows, for_device(PLAIN_ROWS, self._device))
            yield from BatchedGenerate(self.model, self.tokenizer, max_rows, self.work).run(batched)
        speedups = Speedups(self.model, self.tokenizer)
        for index, found in fallbacks.items():
            if found.alone and (tokens := unless_out_of_memory(run_generate, speedups, jobs[index])):
                yield index, tokens

    def _probe(self) -> ProbeResult | None:
        """Find the model's runner, and note why if that is not the first choice."""
        trial = unless_out_of_memory(try_runners, self.model) or Trial(None, ["the trial ran out of memory"])
        if trial.failures:
            way = f"on the tree, {WAYS[trial.result.runner]}" if trial.result else "through plain generate"
            note = f"{type(self.model).__name__} runs {way}, since {' and '.join(trial.failures)}."
            if note not in self.work.trials and not trial.result and self.kind != "tree":
                say(note)
            self.work.trials.add(note)
        return trial.result

    def _validate(self, job: Job) -> None:
        """Check the rarer parameters by asking `generate` for one token, since only it can judge their values."""
        rare = {name: job.setting[name] for name in fallback.not_implemented(job)}
        if not rare or job.setting.get("calibrate"):
            return
        key = json.dumps([rare, job.setting["do_sample"], job.setting["num_beams"]])
        if key in self._validated:
            return
        self._validated.add(key)
        prompt = job.prompt._replace(ids=job.prompt.ids[-8:])
        keywords = {**job.setting, "max_new_tokens": 1, "min_new_tokens": 0}
        try:
            short = Job(prompt, keywords, 0, min(job.start, len(prompt.ids)), job.reasoning)
            run_generate(Speedups(self.model, self.tokenizer), short)
        except (ValueError, TypeError, IndexError, AttributeError, KeyError) as error:
            raise ValueError(f"generate refuses {rare}: {error}") from error

    def _at_risk(self) -> AtRisk:
        """How much unfinished work a batch may hold. It goes by the model's size, so that batches are repeatable."""
        flops = for_device(FLOPS, self._device)
        if self._device.type == "cpu":
            flops *= torch.get_num_threads()
        positions = SECONDS_AT_RISK * flops / (2 * self.model.num_parameters())
        return AtRisk(positions, for_device(EFFICIENT_ROWS, self._device))

    def _run_trees(self, jobs: Sequence[Job], probed: ProbeResult, on_progress: ProgressCallback) -> Iterator[Finished]:
        """Run a `Batch`, and a smaller one each time that memory runs out."""
        stop_tests = _stop_tests(jobs, self.tokenizer)
        answer_stops = [answer_stop(self.tokenizer, job) for job in jobs]
        params = SamplingParams([job.setting for job in jobs], stop_tests, probed.vocab_size, answer_stops)
        new_runner = functools.partial(probed.runner, self.model, probed.layout, Kernels(self.model))
        prompts = [job.prompt.ids for job in jobs]
        runner = new_runner(prompts)
        memory, prefill = plan_memory(probed, new_runner, prompts, runner.capabilities.prefill)
        memory[runner.device] = less_working_memory(memory[runner.device], params, runner.device)
        capabilities = runner.capabilities._replace(prefill=prefill)
        scheduler = Scheduler(prompts, params, list(memory.values()), self.max_rows, capabilities, self._at_risk())
        first_constraints = (first_constraint(self.tokenizer, job) for job in jobs)
        constraints = {index: constraint for index, constraint in enumerate(first_constraints) if constraint}
        positions_before = self.work.positions

        def report(positions_left: float) -> None:
            done = self.work.positions - positions_before + runner.positions
            on_progress(done / (done + positions_left))

        while scheduler.waiting:
            batch = Batch(scheduler, runner, [job.seed for job in jobs], Constraints(params, constraints), report)
            try:
                yield from batch.run()
                return
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            finally:
                self.work.positions += runner.positions

            # This is outside the except block, where the traceback would still hold the tensors.
            self.work.retries += 1
            rows = max(len(batch.forest), len(batch.searches.sequences().jobs))
            scheduler.shrink(batch.unfinished(), rows)
            finished = list(batch.pop_finished())
            runner = new_runner(prompts)
            del batch
            release_memory()
            yield from finished


def run_generate(speedups: Speedups, job: Job) -> tuple[Any, ...]:
    """The new tokens of one call of `generate`, as the handler makes it, or under `calibrate` the choices' scores."""
    if job.setting.get("calibrate"):
        return tuple(log_likelihoods(speedups.model, speedups.tokenizer, job, speedups.prefix_cache))
    return tuple(speedups.generate_one(job))


def _stop_tests(jobs: Sequence[Job], tokenizer: Any) -> list[StopTest | None]:
    """Each job's test for its stop strings. Jobs with the same ones share a test."""

    @functools.cache
    def as_test(criteria: Any) -> StopTest | None:
        if criteria is None:
            return None

        def matches(tails: np.ndarray) -> np.ndarray:
            ids = np.where(tails == NO_TOKEN, 2**31, tails)  # the criteria ignore ids beyond the vocabulary
            return criteria(torch.from_numpy(ids), None).numpy()

        return StopTest(criteria.maximum_token_len, matches)

    return [as_test(stop_criteria(tokenizer, *job.setting.get("stop_strings") or ())) for job in jobs]
