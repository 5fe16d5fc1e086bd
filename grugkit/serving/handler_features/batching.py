"""The inputs of a list run in padded batches, wherever that gives each the text that it has alone."""

import functools
from collections import defaultdict
from typing import Any

import torch
import transformers

from ..handler import IS_VERSION_4, Job, call_model, generation_kwargs, log, main_device
from .speedups import TRIAL, agree, allows_speedups, bare_call, is_within, new_tokens, passes

BATCH_TOKENS = 16_384  # of prompt and output, in all beams: about what one long request takes
MOST_TO_READ_ON_A_CPU = 4096  # tokens of prompts in a batch; a CPU reads more of them faster one by one
MOST_PADDING = 1024  # tokens in a batch; more would cost more than another batch does


class Batcher:
    def __init__(self, model: Any, tokenizer: Any, config: Any, prefix_cache: Any) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.config = config
        self.prefix_cache = prefix_cache

    def generate(self, jobs: list[Job]) -> dict[int, list[int]]:
        """The new tokens of those jobs that can run in batches, by their numbers."""
        generated: dict[int, list[int]] = {}
        for numbers in self.batches(jobs):
            try:
                generated |= zip(numbers, self.generate_together([jobs[number] for number in numbers]), strict=True)
            except torch.cuda.OutOfMemoryError:
                log.warning("A batch of %d ran out of memory, so its inputs run one by one.", len(numbers))
        return generated

    def batches(self, jobs: list[Job]) -> list[list[int]]:
        """The numbers of jobs that can run together, shortest prompt first."""
        setting = jobs[0].setting
        # transformers 4 goes on with a finished beam search until the others in its batch have finished too.
        stops_early = setting.get("early_stopping") is True and not setting.get("choices")
        if IS_VERSION_4 and setting["num_beams"] > 1 and not stops_early:
            return []
        alike: dict[Any, list[list[int]]] = defaultdict(lambda: [[]])
        for number, job in sorted(enumerate(jobs), key=lambda pair: len(pair[1].prompt.ids)):
            if job.seed is not None or not allows_speedups(self.config, job):  # a batch shares one random stream
                continue
            prefix = job.prompt.ids[: job.prefix_length]
            opened = job.reasoning and job.reasoning.opened
            batches = alike[prefix, job.setting["max_new_tokens"], job.setting.get("min_new_tokens"), opened]
            if batches[-1] and not self.can_join(job, [jobs[other] for other in batches[-1]]):
                batches.append([])
            batches[-1].append(number)
        return [batch for batches in alike.values() for batch in batches if len(batch) > 1]

    def can_join(self, job: Job, others: list[Job]) -> bool:
        length = len(job.prompt.ids)
        tokens = (len(others) + 1) * job.setting["num_beams"] * (length + job.setting["max_new_tokens"])
        padding = sum(length - len(other.prompt.ids) for other in others)
        if tokens > BATCH_TOKENS or padding > MOST_PADDING:
            return False
        to_read = (len(others) + 1) * (length - job.prefix_length)
        if to_read > MOST_TO_READ_ON_A_CPU and main_device(self.model).type == "cpu":
            return False
        if not padding:
            return True
        if stop_reaches_padding(others[0]):
            return False
        if job.prefix_length:  # its padding comes after the prefix, where a sliding window would count it
            return is_within(self.config, "full_attention_up_to", job) and self.can_pad_inside
        return self.can_pad

    def generate_together(self, jobs: list[Job]) -> list[list[int]]:
        """Generate for jobs with one setting, in one padded batch."""
        width = max(len(job.prompt.ids) for job in jobs)
        rows, masks = zip(*(self.padded(job.prompt.ids, width, job.prefix_length) for job in jobs), strict=True)
        is_decoder = not self.model.config.is_encoder_decoder
        together = jobs[0]._replace(start=width) if is_decoder else jobs[0]
        kwargs = generation_kwargs(self.tokenizer, together)
        kwargs["attention_mask"] = torch.tensor(masks, device=main_device(self.model))
        if kwargs.get("no_repeat_ngram_size") and is_decoder and not all(map(all, masks)):
            kwargs["logits_processor"].insert(0, ngram_ban(kwargs["no_repeat_ngram_size"], jobs, width))
            kwargs["no_repeat_ngram_size"] = 0
        if self.prefix_cache:
            kwargs |= self.prefix_cache.kwargs_for(together, masks, kwargs["num_beams"])
        return new_tokens(together, call_model(self.model, rows, kwargs), kwargs["stopping_criteria"])

    def padded(self, ids: tuple[int, ...], width: int, prefix: int) -> tuple[list[int], list[int]]:
        """The tokens and their mask. The padding repeats a token of the prompt, so that no new one is penalised."""
        place = len(ids) if self.model.config.is_encoder_decoder else prefix
        size = width - len(ids)
        tokens = [*ids[:place], *ids[:1] * size, *ids[place:]]
        return tokens, [1] * place + [0] * size + [1] * (len(ids) - place)

    @functools.cached_property
    def can_pad(self) -> bool:
        return passes("batches", lambda: self.ignores_padding(prefix=0))

    @functools.cached_property
    def can_pad_inside(self) -> bool:
        return passes("batches after a cached prefix", lambda: self.ignores_padding(prefix=2))

    def ignores_padding(self, prefix: int) -> bool:
        short = TRIAL[:4]
        tokens, mask = self.padded(short, len(TRIAL), prefix)
        masks = torch.tensor([mask, [1] * len(TRIAL)], device=main_device(self.model))
        together = bare_call(self.model, [tokens, TRIAL], steps=2, attention_mask=masks)
        alone = bare_call(self.model, [short], steps=2)
        return agree(self.model, torch.stack(together.logits)[:, 0], torch.stack(alone.logits)[:, 0])


def stop_reaches_padding(job: Job) -> bool:
    """Whether a stop string could begin in the padding before the prompt. A token has at least one byte."""
    own_tokens = len(job.prompt.ids) - job.prefix_length
    return any(len(stop.encode()) > own_tokens for stop in job.setting.get("stop_strings") or ())


def ngram_ban(size: int, jobs: list[Job], width: int) -> Any:
    """A ban on repeated n-grams that skips the padding, which transformers' own would read."""
    ban = transformers.NoRepeatNGramLogitsProcessor(size)

    def process(all_ids: torch.Tensor, all_scores: torch.Tensor) -> torch.Tensor:
        parts = []
        for job, ids, scores in zip(jobs, all_ids.chunk(len(jobs)), all_scores.chunk(len(jobs)), strict=True):
            after_padding = job.prefix_length + width - len(job.prompt.ids)
            parts.append(ban(torch.cat([ids[:, : job.prefix_length], ids[:, after_padding:]], 1), scores))
        return torch.cat(parts)

    return process
