"""Generation parameters: their types, their defaults, and what one implies for another."""

import contextlib
import json
import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import transformers

from .penalties import PENALTIES

log = logging.getLogger("grugkit.handler")
Setting = dict[str, Any]


class Bounds(NamedTuple):
    kind: type
    low: float = -math.inf
    high: float = math.inf


POSITIVE = math.ulp(0.0)
NUMBERS = {
    "num_beams": Bounds(int, 1),
    "temperature": Bounds(float, 0),
    "top_p": Bounds(float, 0, 1),
    "top_k": Bounds(int, 0),
    "min_p": Bounds(float, 0, 1),
    "typical_p": Bounds(float, POSITIVE, 1),
    "top_h": Bounds(float, POSITIVE, 1),
    "epsilon_cutoff": Bounds(float, 0, 1),
    "eta_cutoff": Bounds(float, 0, 1),
    "repetition_penalty": Bounds(float, POSITIVE),
    "presence_penalty": Bounds(float),
    "frequency_penalty": Bounds(float),
    "encoder_repetition_penalty": Bounds(float, POSITIVE),
    "no_repeat_ngram_size": Bounds(int, 0),
    "encoder_no_repeat_ngram_size": Bounds(int, 0),
    "length_penalty": Bounds(float),
    "guidance_scale": Bounds(float),
    "min_new_tokens": Bounds(int, 0),
    "max_new_tokens": Bounds(int, 1),
    "min_length": Bounds(int, 0),
    "max_length": Bounds(int, 2),
    "seed": Bounds(int, 0, 2**64 - 1),
}
SWITCHES = {"do_sample", "early_stopping", "renormalize_logits", "remove_invalid_values", "return_full_text"}
TRUTH = {"true": True, "1": True, "yes": True, "on": True, "false": False, "0": False, "no": False, "off": False}

# transformers' defaults. A setting always holds these when they are active, so none stays hidden.
LIBRARY: Setting = {
    "do_sample": False,
    "num_beams": 1,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 50,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "length_penalty": 1.0,
    "early_stopping": False,
    "min_new_tokens": 0,
    "max_new_tokens": 20,
}
# The value that switches a parameter off, where that is not None.
OFF: Setting = {
    **LIBRARY,
    "top_k": 0,
    **dict.fromkeys(PENALTIES, 0.0),
    "min_p": 0.0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "encoder_repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    "renormalize_logits": False,
    "remove_invalid_values": False,
}
SAMPLING_ONLY = {"temperature", "top_p", "top_k", "min_p", "typical_p", "top_h", "epsilon_cutoff", "eta_cutoff"}
BEAMS_ONLY = {"length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty"}
SAME_LENGTH = {"max_new_tokens": "max_length", "min_new_tokens": "min_length"}
# These decide what `generate` returns, not what it writes; the handler needs them as they are.
PLUMBING = {
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
    **dict.fromkeys(("output_scores", "output_logits", "output_attentions", "output_hidden_states"), False),
}
TOKEN_IDS = {"eos_token_id", "pad_token_id", "bos_token_id", "decoder_start_token_id"}
PARAMETERS = (
    {name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")}
    - {"transformers_version", *PLUMBING}
) | set(OFF)
OTHER_NUMBERS = {"max_time", "num_beam_groups", "diversity_penalty", "penalty_alpha"}  # kept as they are written
TOKEN_RULES = {"bad_words_ids", "sequence_bias", "force_words_ids"}
# What a request may set: all that shapes the text. The rest steers machinery that every request shares.
IN_REQUESTS = PARAMETERS & {
    *NUMBERS,
    *OTHER_NUMBERS,
    *SWITCHES,
    *TOKEN_IDS,
    *TOKEN_RULES,
    "stop_strings",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
    "exponential_decay_length_penalty",
    "dola_layers",
    "token_healing",
    "watermarking_config",
}


def coerce(name: str, value: Any) -> Any:
    """A parameter's value in the type that `generate` wants. Strings are parsed, and None switches it off."""
    value = value.tolist() if hasattr(value, "tolist") else value  # numpy
    if value is None and name not in ("max_new_tokens", "max_length"):
        return OFF.get(name)
    if name in NUMBERS:
        return _number(name, value)
    if name in SWITCHES:
        word = str(value).strip().lower()
        if name == "early_stopping" and word == "never":
            return word
        if word not in TRUTH:
            raise ValueError(f"{name} must be true or false, got {value!r:.80}")
        return TRUTH[word]
    if name == "stop_strings":
        value = [value] if isinstance(value, str) else value
        if not isinstance(value, list | tuple) or not all(isinstance(text, str) and text for text in value):
            raise ValueError(f"stop_strings must be a list of non-empty strings, got {value!r:.80}")
    elif isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be plain data that a JSON config can hold, got {value!r:.80}") from None
    check_text(name, text)
    return json.loads(text)


def check_text(what: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{what} holds a lone surrogate, {text[error.start]!r}: half of a character, which no tokenizer takes. "
            "Remove it, or cut the text between characters."
        ) from None


def _number(name: str, value: Any) -> float:
    kind, low, high = NUMBERS[name]
    number = _as_number(value)
    if number is not None and low <= number <= high and (kind is float or number == int(number)):
        return kind(number)
    rule = "a whole number" if kind is int else "a number"
    rule += " above 0" if low == POSITIVE else f" of at least {low}" if low > -math.inf else ""
    rule += f" and at most {high}" if high < math.inf else ""
    raise ValueError(f"{name} must be {rule}, got {value!r:.80}")


def _as_number(value: Any) -> float | None:
    if isinstance(value, bool):
        return None
    try:
        number = int(value) if isinstance(value, str) and value.isdecimal() else value
        number = number if isinstance(number, int) else float(number)
        return number if math.isfinite(number) else None
    except (TypeError, ValueError, OverflowError):
        return None


def spell_out(changes: Mapping[str, Any], temperature_samples: bool = True) -> Setting:
    """Add what `changes` imply and do not name: a temperature samples, sampling has one beam, beams do not sample."""
    changes = dict(changes)
    if changes.get("temperature") == 0:
        del changes["temperature"]
        changes["do_sample"] = False
        if temperature_samples:
            changes.setdefault("num_beams", 1)
    elif changes.get("num_beams", 1) > 1:
        changes.setdefault("do_sample", False)
    elif "temperature" in changes and temperature_samples:
        changes.setdefault("do_sample", True)
    if changes.get("do_sample"):
        changes.setdefault("num_beams", 1)
    return changes


def overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Setting:
    """`changes` over `base`. A length in new tokens and a total length replace each other."""
    merged = {**base, **changes}
    for new, total in SAME_LENGTH.items():
        if new in changes:
            merged.pop(total, None)
        elif total in changes:
            merged.pop(new, None)
    return merged


def is_active(name: str, values: Mapping[str, Any]) -> bool:
    if name == "top_k" and values.get("penalty_alpha"):  # contrastive search
        return True
    return (values["do_sample"] or name not in SAMPLING_ONLY) and (values["num_beams"] > 1 or name not in BEAMS_ONLY)


def configured_parameters(generation_config: Any) -> Setting:
    """The parameters that a model's generation config sets."""
    values = generation_config.to_diff_dict()
    if values.get("cache_implementation") != "quantized":  # any other cache gives the same tokens
        values.pop("cache_implementation", None)
    names = PARAMETERS - TOKEN_IDS - {"use_cache", *PENALTIES}  # some files hold those for other servers
    try:
        return {name: coerce(name, value) for name, value in values.items() if name in names and value is not None}
    except ValueError as error:
        raise ValueError(f"in the model's generation_config.json, {error}; mend that file") from None
