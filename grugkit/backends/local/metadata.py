"""What a handler config says of a model and its tokenizer. docs/formats.md describes it."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from ...decoding.fallback import BY_PLACE_IN_CACHE, rotary_limit
from ...profiles.parameters import LIMITS, OWN_TOKENS, as_ids
from ...serving.handler import Setting

# What configs call the most positions. The first that a model has counts.
DECODER_LIMITS = ("max_decoder_position_embeddings", "max_position_embeddings", "max_seq_len", "max_target_positions")
ENCODER_LIMITS = ("max_encoder_position_embeddings", "max_position_embeddings", "max_source_positions")
WINDOWS = ("sliding_window", "window_size", "attention_window_size")
SAMPLE_ROLES = (("user", "assistant", "user"), ("system", "user"), ("user", "assistant", "tool"))


def model_metadata(model: Any, tokenizer: Any, profile: dict[str, Any]) -> dict[str, Any]:
    """The model's limits and token ids. This needs no weights."""
    own_limit = profile.get("context") or math.inf
    context, encoder_context = (min(limit, own_limit) for limit in position_limits(model))
    most = profile.get("limits", {}).get("tokens", LIMITS["tokens"])  # nothing else bounds some models
    max_input_tokens = profile.get("max_input_tokens")
    if model.config.is_encoder_decoder:
        context = most + 1 if context == math.inf else context
        max_input_tokens = min(max_input_tokens or math.inf, most if encoder_context == math.inf else encoder_context)
    else:
        context = 2 * most if context == math.inf else context
        max_input_tokens = max_input_tokens and min(max_input_tokens, context - 1)
    return {
        "is_encoder_decoder": bool(model.config.is_encoder_decoder),
        "context": context,
        "max_input_tokens": max_input_tokens,
        "vocab_size": getattr(model.config.get_text_config(decoder=True), "vocab_size", len(tokenizer)),
        **speedup_limits(model),
        "generation_config": own_token_ids(model) | token_ids(model, tokenizer, profile),
    }


def tokenizer_metadata(tokenizer: Any, profile: dict[str, Any]) -> dict[str, Any]:
    chat_template = profile.get("chat_template") or tokenizer.chat_template
    return {
        "has_chat_template": bool(chat_template),
        "takes_tools": "tool" in str(chat_template),
        "turn_markers": turn_markers(tokenizer, profile),
    }


def turn_markers(tokenizer: Any, profile: dict[str, Any]) -> list[str]:
    """The added tokens with which the chat template or the profile's own template sets turns apart.

    A think tag is none, since chat templates look for those in earlier answers.
    """
    written = profile.get("template", "")
    source = ""
    if profile.get("chat_template") or tokenizer.chat_template:
        source = f"{profile.get('chat_template') or tokenizer.chat_template} {tokenizer.eos_token}"
        for roles in SAMPLE_ROLES:
            turns = [{"role": role, "content": "x"} for role in roles]
            with contextlib.suppress(Exception):  # a template may refuse a role, with any kind
                written += tokenizer.apply_chat_template(
                    turns, chat_template=profile.get("chat_template"), tokenize=False
                )
    markers = []
    for token in tokenizer.added_tokens_decoder.values():
        text = token.content
        is_in_a_tag = any(tag.startswith(text) for tag in profile.get("think_tags", ()))
        is_used = text in written or (token.special and text in source and not is_in_a_tag)
        if is_used and len(text.strip()) > 1 and text not in profile.get("think_tags", ()):
            markers.append(text)
    return markers


def position_limits(model: Any) -> tuple[float, float]:
    """The most positions that the model's decoder takes, and the most that its encoder does."""
    config = model.config
    decoder = _first_limit([config.get_text_config(decoder=True), config], DECODER_LIMITS)
    if not config.is_encoder_decoder:
        return decoder, math.inf
    own_config = getattr(config, "encoder", config)
    encoder = _first_limit([getattr(own_config, "text_config", own_config)], ENCODER_LIMITS)
    positions = getattr(getattr(model.get_encoder(), "embeddings", None), "position_embeddings", None)
    padding = getattr(positions, "padding_idx", None)
    if padding is not None:  # RoBERTa counts positions from after it
        encoder -= padding + 1
    return decoder, encoder


def _first_limit(configs: Sequence[Any], names: Sequence[str]) -> float:
    limits = (getattr(config, name, None) for name in names for config in configs)
    return next(filter(None, limits), math.inf)


def speedup_limits(model: Any) -> dict[str, int]:
    """The lengths, if any, past which the inference optimisations may not be exact for this model."""
    config = model.config.get_text_config(decoder=True)
    speedups = min(rotary_limit(model.config), *(_first_limit([config], [name]) for name in BY_PLACE_IN_CACHE))
    if getattr(config, "expert_capacity", None):  # it drops tokens when an expert is full
        speedups = 0
    full_attention = min(speedups, _first_limit([config], WINDOWS))
    other_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if other_layers or getattr(model, "_is_stateful", False):
        full_attention = 0
    limits = {"speedups_up_to": speedups, "full_attention_up_to": full_attention}
    return {name: int(limit) for name, limit in limits.items() if limit < math.inf}


def own_token_ids(model: Any) -> Setting:
    return {name: getattr(model.generation_config, name) for name in (*OWN_TOKENS, "decoder_start_token_id")}


def token_ids(model: Any, tokenizer: Any, profile: dict[str, Any]) -> Setting:
    """The special token ids that the profile or the tokenizer sets."""
    eos = as_ids(profile.get("eos_token_id"))
    if profile.get("eos_token_id") is None and profile.get("use_generation_config", True):
        eos = as_ids(model.generation_config.eos_token_id)
    eos = eos or as_ids(tokenizer.eos_token_id)
    pads = as_ids(profile.get("pad_token_id")) + as_ids(tokenizer.pad_token_id) + eos
    ids = {"eos_token_id": eos or None, "pad_token_id": pads[0] if pads else None}
    if profile.get("bos_token_id") is not None:
        ids["bos_token_id"] = profile["bos_token_id"]
    return ids
