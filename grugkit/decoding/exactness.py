"""What the tree cannot do exactly as `model.generate` would."""

import inspect
from typing import Any

import transformers

from ..serving.checkpoint import as_ids
from ..serving.jobs import Job
from ..serving.parameters import LIBRARY, OFF, PLUMBING
from .choice import noise_matches_multinomial

HANDLED = {
    *LIBRARY,
    *("min_p", "stop_strings", "suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("eos_token_id", "pad_token_id", "bos_token_id", "use_cache"),
}
HARMLESS = {**PLUMBING, **OFF}


def model_obstacle(model: Any) -> str | None:
    """Why no job of this model can run on the tree, or None."""
    takes = inspect.signature(model.forward).parameters
    if not type(model).__module__.startswith("transformers.models."):
        return f"{type(model).__name__} is not one of transformers' own models"
    if type(model).generate is not transformers.GenerationMixin.generate:
        return f"{type(model).__name__} has a generate of its own"
    if "cache" not in takes or not model._supports_default_dynamic_cache() or hasattr(model, "_reorder_cache"):
        return f"{type(model).__name__} has no cache that can fork"
    if not model.config.is_encoder_decoder and not {"position_ids", "attention_mask"} <= takes.keys():
        return f"{type(model).__name__} takes no position_ids"
    return None


def job_obstacle(model: Any, job: Job) -> str | None:
    """Why this job cannot run on the tree, or None."""
    keywords = job.keywords
    if keywords["do_sample"] and keywords["num_beams"] > 1:
        return "beam sampling"
    if keywords["do_sample"] and not noise_matches_multinomial(model.device):
        return f"sampling on {model.device.type}"
    if others := unhandled(job):
        return ", ".join(others)
    eos = as_ids(keywords.get("eos_token_id"))
    if len(set(eos)) < len(eos) and keywords["num_beams"] > 1:
        return "an EOS id that is listed twice"
    if model.config.is_encoder_decoder:
        return None
    if keywords.get("forced_bos_token_id") is not None and len(job.prompt.ids) == 1:
        return "a forced BOS after a prompt of one token"
    if len(job.prompt.ids) + keywords["max_new_tokens"] > _rotary_limit(model.config.get_text_config(decoder=True)):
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
    return min(filter(None, limits), default=float("inf"))
