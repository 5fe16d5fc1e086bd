"""What the tree cannot do exactly as `model.generate` would."""

import inspect
import math
from typing import Any, NamedTuple

import torch
import transformers

from ..serving.checkpoint import as_ids
from ..serving.jobs import Job, main_device
from ..serving.parameters import LIBRARY, OFF, PLUMBING
from ..serving.penalties import PENALTIES
from .noise import noise_matches_multinomial
from .runner import cache_keyword

HANDLED = {
    *LIBRARY,
    *PENALTIES,
    *("min_p", "stop_strings", "suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("eos_token_id", "pad_token_id", "bos_token_id", "use_cache"),
}
HARMLESS = {**PLUMBING, **OFF}


def model_obstacle(model: Any) -> str | None:
    """Why no job of this model can run on the tree, or None."""
    takes = inspect.signature(model.forward).parameters
    if not type(model).__module__.startswith("transformers.models."):
        return f"{type(model).__name__} is not one of transformers' own models"
    if type(model).generate is not transformers.GenerationMixin.generate or "generate" in vars(model):
        return f"{type(model).__name__} has a generate of its own"
    if not cache_keyword(model) or not model._supports_default_dynamic_cache() or hasattr(model, "_reorder_cache"):
        return f"{type(model).__name__} has no cache that can fork"
    if not model.config.is_encoder_decoder and not {"position_ids", "attention_mask"} <= takes.keys():
        return f"{type(model).__name__} takes no position_ids"
    if getattr(model.config, "expert_capacity", None):
        return f"{type(model).__name__} drops tokens when an expert is full, so a row would depend on its batch"
    return None


class Traits(NamedTuple):
    """What decides whether one of a model's jobs can run on the tree."""

    device: torch.device
    rotary_limit: float

    @classmethod
    def of(cls, model: Any) -> "Traits":
        config = model.config
        return cls(
            main_device(model),
            math.inf if config.is_encoder_decoder else _rotary_limit(config.get_text_config(decoder=True)),
        )


def job_obstacle(job: Job, traits: Traits) -> str | None:
    """Why this job cannot run on the tree, or None."""
    keywords = job.keywords
    if keywords["do_sample"] and keywords["num_beams"] > 1:
        return "beam sampling"
    if keywords["do_sample"] and not noise_matches_multinomial(traits.device):
        return f"sampling on {traits.device.type}"
    if others := unhandled(job):
        return ", ".join(others)
    eos = as_ids(keywords.get("eos_token_id"))
    if len(set(eos)) < len(eos) and keywords["num_beams"] > 1:
        return "an EOS id that is listed twice"
    forced = as_ids(keywords.get("forced_bos_token_id")) + as_ids(keywords.get("forced_eos_token_id"))
    if set(forced) & set(keywords.get("suppress_tokens") or ()):
        return "a token that is both forced and suppressed"
    if len(job.prompt.ids) + keywords["max_new_tokens"] > traits.rotary_limit:
        return "a length at which the model rescales its positions"
    return None


def unhandled(job: Job) -> list[str]:
    """The parameters in effect that only `generate` knows."""
    return [
        name
        for name, value in job.keywords.items()
        if name not in HANDLED and value is not None and value != HARMLESS.get(name)
    ]


def _rotary_limit(config: Any) -> float:
    """Past this length, a row's positions depend on the longest row of its batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [getattr(config, "original_max_position_embeddings", None)]
    for part in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if part.get("rope_type") == "longrope":
            limits.append(part["original_max_position_embeddings"])
        elif part.get("rope_type") == "dynamic":
            limits.append(config.max_position_embeddings)
    return min(filter(None, limits), default=math.inf)
