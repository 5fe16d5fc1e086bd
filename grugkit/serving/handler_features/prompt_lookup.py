"""Greedy decoding that guesses several tokens at a time from the prompt, which is quicker where a reply quotes it."""

from typing import Any

import torch

from ..handler import Config, Job, call_model, generation_kwargs
from .speedups import LOOKUP, allows_speedups, is_within, new_tokens


def is_exact(config: Config, job: Job) -> bool:
    """Whether a wrong guess can be taken back, which a sliding window or a recurrent state may not allow."""
    if job.setting["do_sample"] or job.setting["num_beams"] > 1 or config.model.get("is_encoder_decoder"):
        return False
    return allows_speedups(config, job) and is_within(config, "full_attention_up_to", job)


def generate(model: Any, tokenizer: Any, job: Job) -> list[int]:
    """Generate, and cut the reply at its end. transformers tests only the last of the tokens that a step adds."""
    guesses = job.setting[LOOKUP]
    kwargs = generation_kwargs(tokenizer, job)
    criteria = kwargs["stopping_criteria"]

    def has_stopped(output: torch.Tensor, scores: Any, **options: Any) -> torch.Tensor:
        ends = range(job.start + 1, output.shape[1] + 1)[-guesses - 1 :]
        stopped = any(has_ended(output[:, :end], None)[0] for end in ends for has_ended in criteria)
        return torch.tensor([stopped], device=output.device)

    output = call_model(model, [job.prompt.ids], kwargs | {LOOKUP: guesses, "stopping_criteria": [has_stopped]})
    return new_tokens(job, output[:, : job.start + job.setting["max_new_tokens"]], criteria)[0]
