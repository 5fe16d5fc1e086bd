"""Plain `generate` for the jobs that leave the trees, in batches that give each job the text that it has alone."""

import contextlib
import json
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ..common.patching import replaced
from ..common.work import Work
from ..serving.handler import SAMPLING_LOCK, Job, main_device
from ..serving.handler_features.batching import Batcher, stop_reaches_padding
from . import hardware
from .fallback import BY_PLACE_IN_CACHE
from .memory import USABLE
from .searches import Finished

ACTIVATIONS = 24  # hidden states for each token of a prompt, while it is read
LOGIT_BYTES = 24  # for each token of the vocabulary, in a row's copies of its scores
CALL_TOKENS = {"cuda": 512, "mps": 128, "cpu": 48}  # reading so many takes about as long as one decoding step

_pads_safely: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()  # by model, which is tried once


class BatchedGenerate:
    def __init__(self, model: Any, tokenizer: Any, max_rows: int, work: Work) -> None:
        self.model = model
        self.device = main_device(model)
        self.max_rows = max_rows
        self.batcher = Batcher(model, tokenizer, None, None)
        self.config = model.config.get_text_config(decoder=True)
        self.vocab_size = getattr(self.config, "vocab_size", len(tokenizer))
        self.work = work

    def run(self, jobs: Mapping[int, Job]) -> Iterator[Finished]:
        """Yield each job's tokens. A batch that runs out of memory is halved, and a job that never fits is left out."""
        waiting = deque(self._batches(jobs))
        most = len(jobs)  # in a batch
        while waiting:
            batch = waiting.popleft()
            if len(batch) > most:
                waiting.extendleft([batch[most:], batch[:most]])
                continue
            outputs = hardware.unless_out_of_memory(self._generate, [jobs[index] for index in batch])
            if outputs:
                yield from zip(batch, map(tuple, outputs), strict=True)
            elif len(batch) > 1:
                self.work.retries += 1
                most = len(batch) // 2
                waiting.appendleft(batch)

    def _batches(self, jobs: Mapping[int, Job]) -> list[list[int]]:
        """The jobs of each setting, shortest prompt first."""
        usable = hardware.for_device(USABLE, self.device) * hardware.free_bytes(self.device)
        by_setting: dict[str, list[list[int]]] = defaultdict(lambda: [[]])
        for index in sorted(jobs, key=lambda index: len(jobs[index].prompt.ids)):
            job = jobs[index]
            batches = by_setting[json.dumps([job.setting, job.reasoning], default=repr)]
            if batches[-1] and not self._can_join(job, [jobs[other] for other in batches[-1]], usable):
                batches.append([])
            batches[-1].append(index)
        return [batch for batches in by_setting.values() for batch in batches]

    def _can_join(self, job: Job, others: Sequence[Job], usable: float) -> bool:
        rows = (len(others) + 1) * job.setting["num_beams"]
        length = len(job.prompt.ids) + job.setting["max_new_tokens"]
        if rows > self.max_rows or rows * self._bytes_for_a_row(length) > usable:
            return False
        padding = sum(len(job.prompt.ids) - len(other.prompt.ids) for other in others)
        if padding > hardware.for_device(CALL_TOKENS, self.device) * job.setting["max_new_tokens"]:
            return False  # another batch costs less
        return not padding or self._can_pad(others[0])

    def _bytes_for_a_row(self, length: int) -> int:
        """An upper estimate of a row's memory, as if no heads shared their keys."""
        hidden_size = getattr(self.config, "hidden_size", 4096)
        layers = getattr(self.config, "num_hidden_layers", 32)
        token_bytes = (2 * layers + ACTIVATIONS) * hidden_size * self.model.dtype.itemsize
        return length * token_bytes + LOGIT_BYTES * self.vocab_size

    def _can_pad(self, shortest: Job) -> bool:
        """Whether neither the model nor the setting's rules would read the padding of this prompt."""
        setting = shortest.setting
        if setting.get("encoder_no_repeat_ngram_size"):
            return False
        if not self.model.config.is_encoder_decoder:
            words = [*(setting.get("bad_words_ids") or ()), *(ids for ids, _ in setting.get("sequence_bias") or ())]
            if max(map(len, words), default=0) > len(shortest.prompt.ids) or stop_reaches_padding(shortest):
                return False
            if setting.get("forced_bos_token_id") is not None and len(shortest.prompt.ids) == 1:
                return False
            if setting.get("forced_eos_token_id") is not None and setting.get("no_repeat_ngram_size"):
                return False  # in a padded batch, the n-gram ban comes after the forcing
            if any(getattr(self.config, name, None) for name in BY_PLACE_IN_CACHE):
                return False
        if self.model not in _pads_safely:
            _pads_safely[self.model] = self.batcher.can_pad
        return _pads_safely[self.model]

    def _generate(self, jobs: list[Job]) -> list[list[int]]:
        if not jobs[0].setting["do_sample"]:
            return self.batcher.generate_together(jobs)
        with _each_row_seeded([job.seed for job in jobs], self.device):
            return self.batcher.generate_together(jobs)


@contextlib.contextmanager
def _each_row_seeded(seeds: Sequence[int | None], device: torch.device) -> Iterator[None]:
    """Give each row its own random stream. `generate` has only one for a whole batch."""
    multinomial = torch.multinomial
    thread = threading.current_thread()
    generators = [None if seed is None else torch.Generator(device).manual_seed(seed) for seed in seeds]

    def row_by_row(probabilities: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
        if threading.current_thread() is not thread:
            return multinomial(probabilities, *arguments, **options)
        rows = zip(probabilities.split(1), generators, strict=True)
        return torch.cat([multinomial(row, *arguments, **options, generator=generator) for row, generator in rows])

    with SAMPLING_LOCK, replaced(torch, "multinomial", row_by_row):
        yield
