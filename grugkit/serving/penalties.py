"""A logits processor for the presence and frequency penalties."""

from typing import Any

import torch
import transformers

PENALTIES = ("presence_penalty", "frequency_penalty")


def penalised(keywords: dict[str, Any], start: int) -> dict[str, Any]:
    """Replace the two penalties by a logits processor, which counts the tokens from position `start` on."""
    keywords = dict(keywords)
    presence = keywords.pop("presence_penalty", None) or 0.0
    frequency = keywords.pop("frequency_penalty", None) or 0.0

    def penalise(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        new = ids[:, start:]
        counts = torch.zeros_like(scores).scatter_add_(1, new, torch.ones_like(new, dtype=scores.dtype))
        return scores - (frequency * counts + presence * counts.sign())

    if presence or frequency:
        others = keywords.get("logits_processor") or ()
        keywords["logits_processor"] = transformers.LogitsProcessorList([penalise, *others])
    return keywords
