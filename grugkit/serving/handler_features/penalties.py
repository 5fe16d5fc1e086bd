"""The presence and frequency penalties, which transformers lacks."""

from typing import Any

import torch

from ..handler import Job, Setting

PENALTIES = ("presence_penalty", "frequency_penalty")


def add_to_kwargs(kwargs: Setting, tokenizer: Any, job: Job) -> None:
    presence, frequency = (kwargs.pop(name, None) or 0.0 for name in PENALTIES)

    def penalise(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        new = ids[:, job.start :]
        counts = torch.zeros_like(scores).scatter_add_(1, new, torch.ones_like(new, dtype=scores.dtype))
        return scores - (frequency * counts + presence * counts.sign())

    if presence or frequency:
        kwargs["logits_processor"].append(penalise)
