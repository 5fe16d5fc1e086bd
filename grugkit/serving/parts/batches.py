"""The inputs of a list run together, each with the logits processors and stopping criteria that it has alone."""

import functools
from collections import defaultdict
from typing import Any

import torch
import transformers

from ..core import IS_VERSION_4, PARTS, Job, Setting, log, main_device
from .shortcuts import TRIAL, Shortcuts

BATCH_TOKENS = 16_384  # of prompt and output, in all beams: about what one long request takes
MOST_TO_READ_ON_A_CPU = 4096  # tokens of prompts in a batch; a CPU reads more of them faster one by one
MOST_PADDING = 1024  # tokens in a batch; more would cost more than another batch does


class Batches(Shortcuts):
    serves = {"lists of inputs"}

    def answers(self, jobs: list[Job], setting: Setting) -> list[dict[str, Any]]:
        jobs = list(jobs)
        for numbers in self.batches(jobs, setting):
            try:
                outputs = self.generate_together([jobs[number] for number in numbers])
            except torch.cuda.OutOfMemoryError:
                log.warning("A batch of %d ran out of memory, so its inputs run one by one.", len(numbers))
                continue
            for number, tokens in zip(numbers, outputs, strict=True):
                jobs[number] = jobs[number]._replace(tokens=tokens)
        return super().answers(jobs, setting)

    def batches(self, jobs: list[Job], setting: Setting) -> list[list[int]]:
        """The numbers of jobs that can run together, shortest prompt first."""
        # transformers 4 goes on with a finished beam search until the others in its batch have finished too.
        waits_for_others = IS_VERSION_4 and setting["num_beams"] > 1 and setting.get("early_stopping") is not True
        if len(jobs) == 1 or waits_for_others or setting.get("candidates", 1) > 1:
            return []
        alike: dict[Any, list[list[int]]] = defaultdict(lambda: [[]])
        for number, job in sorted(enumerate(jobs), key=lambda pair: len(pair[1].prompt.ids)):
            if job.seed is not None or not self.takes_shortcuts(job):  # the rows of a batch share one random stream
                continue
            opening = job.prompt.ids[: job.prompt.opening]
            batches = alike[opening, job.keywords["max_new_tokens"], job.keywords.get("min_new_tokens")]
            if batches[-1] and not self.can_join(job, [jobs[other] for other in batches[-1]]):
                batches.append([])
            batches[-1].append(number)
        return [batch for batches in alike.values() for batch in batches if len(batch) > 1]

    def can_join(self, job: Job, others: list[Job]) -> bool:
        length = len(job.prompt.ids)
        tokens = (len(others) + 1) * job.keywords["num_beams"] * (length + job.keywords["max_new_tokens"])
        padding = sum(length - len(other.prompt.ids) for other in others)
        if tokens > min(BATCH_TOKENS, self.limit("work")) or padding > MOST_PADDING:
            return False
        to_read = (len(others) + 1) * (length - job.prompt.opening)
        if to_read > MOST_TO_READ_ON_A_CPU and main_device(self.model).type == "cpu":
            return False
        if job.prompt.opening:  # its padding comes after the opening, where a sliding window would count it
            return self.is_within("full_attention_up_to", job) and self.can_pad_inside
        return self.can_pad

    def generate_together(self, jobs: list[Job]) -> list[list[int]]:
        width = max(len(job.prompt.ids) for job in jobs)
        opening = jobs[0].prompt.opening
        rows, masks = zip(*(self.padded(job.prompt.ids, width, opening) for job in jobs), strict=True)
        ids = torch.tensor(rows, device=main_device(self.model))
        mask = torch.tensor(masks, device=ids.device)
        own = [self.own_arguments(job) for job in jobs]

        def by_job(all_ids: torch.Tensor) -> list[torch.Tensor]:
            """Each job's beams, without padding."""
            parts = list(all_ids.chunk(len(jobs)))
            if self.model.config.is_encoder_decoder:
                return parts
            rests = [opening + width - len(job.prompt.ids) for job in jobs]
            return [torch.cat([part[:, :opening], part[:, rest:]], 1) for part, rest in zip(parts, rests, strict=True)]

        def process(all_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            parts = zip(own, by_job(all_ids), scores.chunk(len(jobs)), strict=True)
            return torch.cat([each["logits_processor"](beams, part) for each, beams, part in parts])

        def has_stopped(all_ids: torch.Tensor, scores: Any, **options: Any) -> torch.Tensor:
            parts = zip(own, by_job(all_ids), strict=True)
            return torch.cat([each["stopping_criteria"](beams, None) for each, beams in parts])

        arguments = own[0] | {
            "logits_processor": [process] if any(each["logits_processor"] for each in own) else [],
            "stopping_criteria": [has_stopped] if any(each["stopping_criteria"] for each in own) else [],
        }
        outputs = by_job(self.call_model(jobs[0], ids, mask, arguments))
        new_tokens = []
        for job, output, each in zip(jobs, outputs, own, strict=True):
            output = self.up_to_its_end(job, output, each["stopping_criteria"])
            new_tokens.append(output[0, self.start(job.prompt) :].tolist())
        return new_tokens

    def own_arguments(self, job: Job) -> Setting:
        """A decoder's n-gram ban would read the padding, so it becomes one of the job's own processors."""
        arguments = self.arguments(job)
        processors = transformers.LogitsProcessorList(arguments["logits_processor"])
        if arguments.get("no_repeat_ngram_size") and not self.model.config.is_encoder_decoder:
            processors.insert(0, transformers.NoRepeatNGramLogitsProcessor(arguments["no_repeat_ngram_size"]))
            arguments["no_repeat_ngram_size"] = 0
        criteria = transformers.StoppingCriteriaList(arguments["stopping_criteria"])
        return arguments | {"logits_processor": processors, "stopping_criteria": criteria}

    def padded(self, ids: tuple[int, ...], width: int, opening: int) -> tuple[list[int], list[int]]:
        """The tokens and their mask. The padding repeats a token of the prompt, so that no new one is penalised."""
        place = len(ids) if self.model.config.is_encoder_decoder else opening
        size = width - len(ids)
        tokens = [*ids[:place], *ids[:1] * size, *ids[place:]]
        return tokens, [1] * place + [0] * size + [1] * (len(ids) - place)

    @functools.cached_property
    def can_pad(self) -> bool:
        return self.passes("batches", lambda: self.ignores_padding(opening=0))

    @functools.cached_property
    def can_pad_inside(self) -> bool:
        return self.passes("batches after an opening", lambda: self.ignores_padding(opening=2))

    def ignores_padding(self, opening: int) -> bool:
        short = TRIAL[:4]
        tokens, mask = self.padded(short, len(TRIAL), opening)
        together = self.bare_call([tokens, TRIAL], steps=2, mask=[mask, [1] * len(TRIAL)])
        alone = self.bare_call([short], steps=2)
        return self.agree(torch.stack(together.logits)[:, 0], torch.stack(alone.logits)[:, 0])


PARTS.append(Batches)
