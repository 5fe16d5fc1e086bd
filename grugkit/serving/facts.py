"""The facts that a handler reads beside its profile. docs/formats.md describes them."""

import json
import math
from collections.abc import Sequence
from typing import Any

from .core import FIELD, Setting
from .parameters import IN_REQUESTS, MOST, NEEDS, OFF, PARAMETERS, PLUMBING, RARE, TABLE, USUAL, WITH_A_PART
from .texts import as_ids

LIMITS = {
    "input_chars": 2_000_000,
    "request_chars": 8_000_000,
    "nesting": 32,
    "batch": 256,
    "num_beams": 64,
    "candidates": 64,
    "tokens": 16_384,
    "work": 4_000_000,
    "stop_chars": 4_096,
    "token_rules": 100_000,
    "ngram": 1_024,
}
# What configs call the most positions. The first that a model has counts.
DECODER_LIMITS = ("max_decoder_position_embeddings", "max_position_embeddings", "max_seq_len", "max_target_positions")
ENCODER_LIMITS = ("max_encoder_position_embeddings", "max_position_embeddings", "max_source_positions")
WINDOWS = ("sliding_window", "window_size", "attention_window_size")
BY_PLACE_IN_CACHE = ("attention_chunk_size", "floor_scale")  # Llama 4's, which padding would shift
OWN_TOKENS = ("eos_token_id", "pad_token_id", "bos_token_id")  # a profile may name these
# The profile's fields that the core reads, and those that only the facts depend on.
CORE_FIELDS = ("template", "system", "add_special_tokens", "defaults", "locked", "temperature_samples", "limits")
SETTLED_FIELDS = {"context", "max_input_tokens", "use_generation_config", "chat", "model", "weights", "loader"}
SETTLED_FIELDS |= {"attention", "quantize", *OWN_TOKENS}
# What clients send for other servers: for a pipeline, for Text Generation Inference, and for OpenAI's API.
OF_PIPELINES = ["generate_parameters", "clean_up_tokenization_spaces", "truncation", "src_lang", "tgt_lang"]
OF_SERVERS = ["adapter_id", "best_of", "decoder_input_details", "details", "grammar", "top_n_tokens", "truncate"]
OF_SERVERS += ["watermark", "n", "logprobs", "logit_bias", "response_format", "echo", "prefix", "return_tensors"]


def model_facts(model: Any, tokenizer: Any, profile: dict[str, Any]) -> dict[str, Any]:
    """The model needs no weights for these."""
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
    chat_template = profile.get("chat_template") or tokenizer.chat_template
    return {
        "context": context,
        "max_input_tokens": max_input_tokens,
        "is_decoder": not model.config.is_encoder_decoder,
        **shortcut_limits(model),
        "chats": bool(chat_template),
        "takes_tools": "tool" in str(chat_template),
        "keywords": own_token_ids(model) | token_ids(model, tokenizer, profile),
    }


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


def rotary_limit(config: Any) -> float:
    """Past this length, a row's positions depend on the longest row of its batch."""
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


def shortcut_limits(model: Any) -> dict[str, Any]:
    """The lengths past which a trial on a few tokens would say nothing of a model."""
    config = model.config.get_text_config(decoder=True)
    shortcuts = min(MOST, rotary_limit(model.config), *(_first_limit([config], [name]) for name in BY_PLACE_IN_CACHE))
    if getattr(config, "expert_capacity", None):  # it drops tokens when an expert is full
        shortcuts = 0
    full_attention = min(shortcuts, _first_limit([config], WINDOWS))
    other_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if other_layers or getattr(model, "_is_stateful", False) or model.config.is_encoder_decoder:
        full_attention = 0
    return {"shortcuts_up_to": shortcuts, "full_attention_up_to": full_attention}


def own_token_ids(model: Any) -> Setting:
    return {name: getattr(model.generation_config, name) for name in (*OWN_TOKENS, "decoder_start_token_id")}


def token_ids(model: Any, tokenizer: Any, profile: dict[str, Any]) -> Setting:
    """Those that the profile or the tokenizer settles."""
    eos = as_ids(profile.get("eos_token_id"))
    if profile.get("eos_token_id") is None and profile.get("use_generation_config", True):
        eos = as_ids(model.generation_config.eos_token_id)
    eos = eos or as_ids(tokenizer.eos_token_id)
    pads = as_ids(profile.get("pad_token_id")) + as_ids(tokenizer.pad_token_id) + eos
    ids = {"eos_token_id": eos or None, "pad_token_id": pads[0] if pads else None}
    if profile.get("bos_token_id") is not None:
        ids["bos_token_id"] = profile["bos_token_id"]
    return ids


def request_facts(profile: dict[str, Any], parts: Sequence[Any]) -> dict[str, Any]:
    """What a handler with these parts does with each parameter, and which of its config's values may be edited."""
    served = {*CORE_FIELDS, *USUAL, *(name for part in parts for name in part.serves)}
    if "a rare parameter" in served:
        served |= PARAMETERS - WITH_A_PART.keys()
    limits = LIMITS | profile.get("limits", {})
    locked = {*profile.get("locked", {}), *(name for name in OWN_TOKENS if profile.get(name) is not None)}
    offered = [name for name in IN_REQUESTS if name not in locked and name != "stop_strings"]
    impossible = [*OF_PIPELINES, *OF_SERVERS, *PLUMBING, *sorted(PARAMETERS - {*IN_REQUESTS, *locked, "use_cache"})]
    if not profile.get("think_tags"):
        impossible.append("thinking_budget")

    rules = {name: TABLE[name].rule for name in offered if name in served and name not in impossible}
    for name in rules.keys() & {"no_repeat_ngram_size", "encoder_no_repeat_ngram_size"}:
        rules[name][-1] = limits["ngram"]
    rules["seed"] = ["a whole number", -(2**63), 2**64 - 1]  # many clients ask for a random seed with -1
    rules["stop"] = ["a list of texts"]
    if "full_text" in profile.get("reply", {}).values():
        rules["return_full_text"] = ["true or false"]
    else:
        impossible.append("return_full_text")
    left_out = [name for name in offered if name not in rules and name not in impossible]
    return {
        "parts": [part.__name__ for part in parts],
        "editable": sorted(name for name in served - SETTLED_FIELDS if name.isidentifier()),
        "fixed": {name: value for name, value in (profile["defaults"] | profile).items() if name in SETTLED_FIELDS},
        "request": valid_request(profile),
        "limits": LIMITS,
        "rules": rules,
        "aliases": {"stop_sequences": "stop", "stop_strings": "stop"},
        "needs": {name: needs for name, needs in NEEDS.items() if name in served},
        "rare": [name for name in rules if name in RARE],
        "pipeline": OF_PIPELINES,
        "refused": {
            'it was exported without that part; export it with handler="full"': left_out,
            "a custom handler cannot stream, so ask for the whole reply": ["stream"],
            "send max_new_tokens": ["max_tokens", "max_completion_tokens"],
            "leave it out": impossible,
        },
        "off": {name: OFF[name] for name in left_out if name in OFF}
        | {"num_return_sequences": 1, "best_of": 1, "n": 1, "top_n_tokens": 0, "truncation": "do_not_truncate"},
    }


def valid_request(profile: dict[str, Any]) -> str:
    """A request that the profile's handler answers, as JSON."""
    fields = [name for name in FIELD.findall(profile.get("template", "{input}")) if name]
    if "text" not in profile.get("accepts", ["text"]):
        return json.dumps({"inputs": {"messages": [{"role": "user", "content": "Hello"}]}})
    if set(fields) == {"input"}:
        return json.dumps({"inputs": "Hello"})
    return json.dumps({"inputs": dict.fromkeys(fields, "...")})
