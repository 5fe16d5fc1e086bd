"""What the trees cannot decode exactly as `generate` would, and what a batched `generate` cannot either."""

import inspect
import math
from typing import Any

import torch
import transformers

from ..profiles.parameters import OFF, PLUMBING, as_ids
from ..serving.handler import Job
from ..serving.handler_features.prefix_cache import cache_keyword
from .noise import noise_matches_multinomial
from .sampling_params import IMPLEMENTED

NO_EFFECT = {**PLUMBING, **OFF}
BY_PLACE_IN_CACHE = ("attention_chunk_size", "floor_scale")  # of Llama 4's config; padding would shift what they count
# Under these, `generate` treats each row of a batch as it would treat that row alone.
ROW_BY_ROW = {
    *IMPLEMENTED,
    *("typical_p", "top_h", "epsilon_cutoff", "eta_cutoff", "renormalize_logits", "remove_invalid_values"),
    *("bad_words_ids", "sequence_bias", "begin_suppress_tokens", "exponential_decay_length_penalty"),
    *("encoder_no_repeat_ngram_size", "decoder_start_token_id", "disable_compile", "max_matching_ngram_size"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind"),
}


def reason_for_model(model: Any) -> str | None:
    name = type(model).__name__
    arguments = inspect.signature(model.forward).parameters.keys()
    if not type(model).__module__.startswith("transformers.models."):
        return f"{name} is not one of transformers' own models"
    takes_usual_cache = getattr(model, "_supports_default_dynamic_cache", lambda: True)()  # if not, its trial fails
    if not cache_keyword(model) or not takes_usual_cache or hasattr(model, "_reorder_cache"):
        return f"{name} has no cache that can fork"
    if not model.config.is_encoder_decoder and not {"position_ids", "attention_mask"} <= arguments:
        return f"{name} takes no position_ids"
    return None


def reason_for_job(job: Job, device: torch.device) -> str | None:
    keywords = job.setting
    has_beams = keywords["num_beams"] > 1
    if keywords["do_sample"] and has_beams:
        return "beam sampling"
    if has_beams and any(keywords.get(name) is not None for name in ("thinking_budget", "json_schema")):
        return "beams under a json_schema or a thinking_budget"
    if has_beams and keywords.get("choices"):
        return "beams under choices"
    if keywords["do_sample"] and not noise_matches_multinomial(device):
        return f"sampling on {device.type}"
    if names := not_implemented(job):
        return ", ".join(names)
    eos = as_ids(keywords.get("eos_token_id"))
    if has_beams and len(set(eos)) < len(eos):
        return "an EOS id that is listed twice"
    forced = as_ids(keywords.get("forced_bos_token_id")) + as_ids(keywords.get("forced_eos_token_id"))
    if set(forced) & set(keywords.get("suppress_tokens") or ()):
        return "a token that is both forced and suppressed"
    return None


def reason_to_run_model_alone(model: Any) -> str | None:
    if hasattr(model, "get_base_model"):  # PEFT's wrapper, which passes `generate` on
        model = model.get_base_model()
    name = type(model).__name__
    if type(model).generate is not transformers.GenerationMixin.generate or "generate" in vars(model):
        return f"{name} has a generate of its own"
    if getattr(model.config, "expert_capacity", None):
        return f"{name} drops tokens when an expert is full, so a row would depend on its batch"
    return None


def reason_to_run_job_alone(job: Job, max_length: float) -> str | None:
    """Why a batched `generate` could change this job's text, or None. `max_length` is the model's `rotary_limit`."""
    if job.setting.get("calibrate"):
        return "calibrate, which scores the choices and generates nothing"
    if names := [name for name in not_implemented(job) if name not in ROW_BY_ROW]:
        return ", ".join(names)
    if len(job.prompt.ids) + job.setting["max_new_tokens"] > max_length:
        return "a length at which the model rescales its positions"
    return None


def not_implemented(job: Job) -> list[str]:
    """The parameters in effect that only `generate` knows."""
    return [
        name
        for name, value in job.setting.items()
        if name not in IMPLEMENTED and value is not None and value != NO_EFFECT.get(name)
    ]


def rotary_limit(config: Any) -> float:
    """The length past which a row's rotary positions depend on the longest row of its batch."""
    if config.is_encoder_decoder:
        return math.inf
    config = config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    limits = [getattr(config, "original_max_position_embeddings", None)]
    for parameters in (rope, *by_layer_type):
        if parameters.get("rope_type") == "longrope":
            limits.append(parameters["original_max_position_embeddings"])
        elif parameters.get("rope_type") == "dynamic":
            limits.append(config.max_position_embeddings)
    return min(filter(None, limits), default=math.inf)
