"""Generation parameters: one table of them, and what one implies for another."""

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


class Parameter(NamedTuple):
    """A row of `TABLE`."""

    kind: Any  # int, float, bool, the words to choose from, or one of the kinds named below
    low: float = -math.inf
    high: float = math.inf
    default: Any = None  # transformers' default; a setting always states an active parameter that has one
    off: Any = None  # the value at which it has no effect
    needs: str | None = None  # it is active only under "sampling", under "beams", or among several "candidates"
    in_requests: bool = True  # whether a request may set it


POSITIVE = math.ulp(0.0)  # the smallest float above 0
ANY_NUMBER = "any number"  # kept as it is written, whole or not
SPECIAL_TOKEN = "special token"  # the id of a token with a role; a profile has fields for these
TOKEN_RULE = "token rule"  # lists of token ids, whose size is limited
DATA = "data"  # any JSON, which transformers checks
SCHEMA = "schema"  # a JSON schema
SELECTION_RULES = ("consensus", "vote", "vote_number")

# A setting lists the parameters that have a default in this order.
TABLE = {
    "do_sample": Parameter(bool, default=False, off=False),
    "num_beams": Parameter(int, low=1, default=1, off=1),
    "temperature": Parameter(float, low=0, default=1.0, off=1.0, needs="sampling"),
    "top_p": Parameter(float, low=0, high=1, default=1.0, off=1.0, needs="sampling"),
    "top_k": Parameter(int, low=0, default=50, off=0, needs="sampling"),
    "repetition_penalty": Parameter(float, low=POSITIVE, default=1.0, off=1.0),
    "no_repeat_ngram_size": Parameter(int, low=0, default=0, off=0),
    "length_penalty": Parameter(float, default=1.0, off=1.0, needs="beams"),
    "early_stopping": Parameter(bool, default=False, off=False, needs="beams"),
    "min_new_tokens": Parameter(int, low=0, default=0, off=0),
    "max_new_tokens": Parameter(int, low=1, default=20, off=20),  # with no value, `generate` stops at 20
    "presence_penalty": Parameter(float, off=0.0),
    "frequency_penalty": Parameter(float, off=0.0),
    "candidates": Parameter(int, low=1, off=1, needs="sampling"),
    "select": Parameter(SELECTION_RULES, off="consensus", needs="candidates"),
    "thinking_budget": Parameter(int, low=0),
    "json_schema": Parameter(SCHEMA, in_requests=False),
    "min_p": Parameter(float, low=0, high=1, off=0.0, needs="sampling"),
    "typical_p": Parameter(float, low=POSITIVE, high=1, off=1.0, needs="sampling"),
    "top_h": Parameter(float, low=POSITIVE, high=1, needs="sampling"),
    "epsilon_cutoff": Parameter(float, low=0, high=1, off=0.0, needs="sampling"),
    "eta_cutoff": Parameter(float, low=0, high=1, off=0.0, needs="sampling"),
    "encoder_repetition_penalty": Parameter(float, low=POSITIVE, off=1.0),
    "encoder_no_repeat_ngram_size": Parameter(int, low=0, off=0),
    "guidance_scale": Parameter(float),
    "min_length": Parameter(int, low=0, off=0),
    "max_length": Parameter(int, low=2),
    "renormalize_logits": Parameter(bool, off=False),
    "remove_invalid_values": Parameter(bool, off=False),
    "num_beam_groups": Parameter(ANY_NUMBER, off=1, needs="beams"),
    "diversity_penalty": Parameter(ANY_NUMBER, off=0.0, needs="beams"),
    "penalty_alpha": Parameter(ANY_NUMBER),
    "max_time": Parameter(ANY_NUMBER),
    "eos_token_id": Parameter(SPECIAL_TOKEN),
    "pad_token_id": Parameter(SPECIAL_TOKEN),
    "bos_token_id": Parameter(SPECIAL_TOKEN),
    "decoder_start_token_id": Parameter(SPECIAL_TOKEN),
    "bad_words_ids": Parameter(TOKEN_RULE),
    "sequence_bias": Parameter(TOKEN_RULE),
    "force_words_ids": Parameter(TOKEN_RULE),
    "stop_strings": Parameter(DATA),
    "forced_bos_token_id": Parameter(DATA),
    "forced_eos_token_id": Parameter(DATA),
    "suppress_tokens": Parameter(DATA),
    "begin_suppress_tokens": Parameter(DATA),
    "exponential_decay_length_penalty": Parameter(DATA),
    "dola_layers": Parameter(DATA),
    "token_healing": Parameter(DATA),
    "watermarking_config": Parameter(DATA),
    # These steer machinery that all requests share. So does any option of transformers that this table lacks.
    "use_cache": Parameter(DATA, in_requests=False),
    "cache_implementation": Parameter(DATA, in_requests=False),
    # A request may carry these two, but they are no part of a setting.
    "seed": Parameter(int, low=0, high=2**64 - 1),
    "return_full_text": Parameter(bool),
}

NUMBERS = {name: Bounds(row.kind, row.low, row.high) for name, row in TABLE.items() if row.kind in (int, float)}
SWITCHES = {name for name, row in TABLE.items() if row.kind is bool}
OTHER_NUMBERS = {name for name, row in TABLE.items() if row.kind == ANY_NUMBER}
TOKEN_IDS = {name for name, row in TABLE.items() if row.kind == SPECIAL_TOKEN}
TOKEN_RULES = {name for name, row in TABLE.items() if row.kind == TOKEN_RULE}
LIBRARY: Setting = {name: row.default for name, row in TABLE.items() if row.default is not None}
OFF: Setting = {name: row.off for name, row in TABLE.items() if row.off is not None}
SAMPLING_ONLY = {name for name, row in TABLE.items() if row.needs in ("sampling", "candidates")}
BEAMS_ONLY = {name for name, row in TABLE.items() if row.needs == "beams"}
# The handler implements these around its call of `generate`, which does not know them.
AROUND_GENERATE = ("candidates", "select", "thinking_budget", "json_schema")

# These decide what `generate` returns, not what it writes. The handler needs them at these values.
PLUMBING = {
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
    "output_scores": False,
    "output_logits": False,
    "output_attentions": False,
    "output_hidden_states": False,
}
# What a setting may hold: the options of the installed transformers, the parameters that can be switched
# off, and our own.
PARAMETERS = {name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")}
PARAMETERS -= {"transformers_version", *PLUMBING}
PARAMETERS |= {*OFF, *AROUND_GENERATE}
IN_REQUESTS = {name for name, row in TABLE.items() if row.in_requests and name in PARAMETERS}

SAME_LENGTH = {"max_new_tokens": "max_length", "min_new_tokens": "min_length"}  # in new tokens, and with the prompt
TRUTH = {"true": True, "1": True, "yes": True, "on": True, "false": False, "0": False, "no": False, "off": False}


def coerce(name: str, value: Any) -> Any:
    """A parameter's value in the type that `generate` wants. Strings are parsed, and None switches it off."""
    if hasattr(value, "tolist"):  # numpy
        value = value.tolist()
    if value is None and name not in ("max_new_tokens", "max_length"):
        return OFF.get(name)
    if name in NUMBERS:
        return _checked_number(name, value)
    if name in SWITCHES:
        return _checked_switch(name, value)
    if name == "select":
        if value not in SELECTION_RULES:
            raise ValueError(f"select must be one of {', '.join(map(repr, SELECTION_RULES))}, got {value!r:.80}")
        return value
    if name == "json_schema":
        value = _checked_schema(value)
    elif name == "stop_strings":
        if isinstance(value, str):
            value = [value]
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


def coerce_change(name: str, value: Any) -> Any:
    """As `coerce`, for a value that `spell_out` will read. That must see a None, which asks for no way of decoding."""
    if value is None and name in ("temperature", "num_beams"):
        return None
    return coerce(name, value)


def check_text(what: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{what} holds a lone surrogate, {text[error.start]!r}: half of a character, which no tokenizer takes. "
            "Remove it, or cut the text between characters."
        ) from None


def _checked_schema(value: Any) -> dict[str, Any]:
    schema = value
    if hasattr(value, "model_json_schema"):  # pydantic
        schema = value.model_json_schema()
    elif isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            schema = json.loads(value)
    if not isinstance(schema, Mapping):
        raise ValueError(
            'json_schema must be a dict such as {"type": "object", "properties": {...}}, or a class with '
            f"model_json_schema(), got {value!r:.80}"
        )
    return dict(schema)


def _checked_switch(name: str, value: Any) -> bool | str:
    word = str(value).strip().lower()
    if name == "early_stopping" and word == "never":
        return word
    if word not in TRUTH:
        raise ValueError(f"{name} must be true or false, got {value!r:.80}")
    return TRUTH[word]


def _checked_number(name: str, value: Any) -> float:
    kind, low, high = NUMBERS[name]
    number = as_number(value)
    if number is not None and low <= number <= high and (kind is float or number == int(number)):
        return kind(number)
    rule = "a number"
    if kind is int:
        rule = "a whole number"
    if low == POSITIVE:
        rule += " above 0"
    elif low > -math.inf:
        rule += f" of at least {low}"
    if high < math.inf:
        rule += f" and at most {high}"
    raise ValueError(f"{name} must be {rule}, got {value!r:.80}")


def as_number(value: Any) -> float | None:
    """None unless the value is a finite number, or a text that spells one. An int keeps all its digits."""
    if isinstance(value, bool):
        return None
    try:
        if isinstance(value, str) and value.isdecimal():
            value = int(value)
        elif not isinstance(value, int):
            value = float(value)
        if math.isfinite(value):
            return value
    except (TypeError, ValueError, OverflowError):
        pass
    return None


def spell_out(changes: Mapping[str, Any], temperature_samples: bool = True) -> Setting:
    """Add what `changes` imply and do not name: a temperature samples, sampling has one beam, beams do not sample."""
    switched_off = {name: OFF[name] for name in ("temperature", "num_beams") if changes.get(name, 0) is None}
    changes = {name: value for name, value in changes.items() if name not in switched_off}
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
    return changes | switched_off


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
    """Whether the way of decoding in `values` reads this parameter."""
    if name == "top_k" and values.get("penalty_alpha"):  # contrastive search
        return True
    if name == "select":
        return values["do_sample"] and values.get("candidates", 1) > 1
    if name in SAMPLING_ONLY:
        return values["do_sample"]
    if name in BEAMS_ONLY:
        return values["num_beams"] > 1
    return True


def configured_parameters(generation_config: Any) -> Setting:
    """The parameters that a model's generation config sets."""
    values = generation_config.to_diff_dict()
    if values.get("cache_implementation") != "quantized":  # any other cache gives the same tokens
        values.pop("cache_implementation", None)
    names = PARAMETERS - TOKEN_IDS - {"use_cache", *PENALTIES, *AROUND_GENERATE}  # some files hold those for servers
    try:
        return {name: coerce(name, value) for name, value in values.items() if name in names and value is not None}
    except ValueError as error:
        raise ValueError(f"in the model's generation_config.json, {error}; mend that file") from None
