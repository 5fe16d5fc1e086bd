"""The generation parameters: their defaults, their neutral values, and when each one is active."""

from collections.abc import Mapping
from typing import Any

import transformers

from ..serving import handler
from ..serving.handler import FOR_BEAMS, FOR_SAMPLING, Setting
from ..serving.handler_features import more_parameters, rare_parameters
from ..serving.handler_features.speedups import LOOKUP

RANGES = {**handler.RANGES, **more_parameters.RANGES, **rare_parameters.RANGES}
del RANGES["seed"]  # which is no part of a setting
NUMBERS = {name for name, (kind, _, _) in RANGES.items() if kind is not bool}
WHOLE_NUMBERS = {name for name, (kind, _, _) in RANGES.items() if kind is int}
LIMITS = handler.LIMITS | {"tokens": 16_384}  # which stands in for the context of a model that states none
# transformers' defaults. A setting always states those that are active, in this order.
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
# The value at which a parameter has no effect.
OFF: Setting = {
    **LIBRARY,
    **dict.fromkeys(("top_k", "min_length", "encoder_no_repeat_ngram_size", LOOKUP), 0),
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff", "diversity_penalty"), 0.0),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), 0.0),
    **dict.fromkeys(("typical_p", "encoder_repetition_penalty"), 1.0),
    **dict.fromkeys(("candidates", "num_beam_groups"), 1),
    **dict.fromkeys(("renormalize_logits", "remove_invalid_values", "calibrate"), False),
    "select": "consensus",
}
NEEDS = (
    dict.fromkeys(FOR_SAMPLING, "sampling")
    | dict.fromkeys(FOR_BEAMS, "beams")
    | {LOOKUP: "greedy", "calibrate": "greedy"}
)
# `generate` does not know these.
AROUND_GENERATE = ("candidates", "select", "thinking_budget", "json_schema", "choices", "calibrate")
OWN_TOKENS = ("eos_token_id", "pad_token_id", "bos_token_id")  # a profile may name these
# These decide what `generate` returns, not what it writes. The handler needs them at these values.
PLUMBING = {
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
    "output_scores": False,
    "output_logits": False,
    "output_attentions": False,
    "output_hidden_states": False,
}
# What a setting may hold: the options of the installed transformers, and those that can be switched off or are ours.
PARAMETERS = {name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")}
PARAMETERS -= {"transformers_version", *PLUMBING}
PARAMETERS |= {*OFF, *AROUND_GENERATE}
IN_REQUESTS = sorted({*RANGES, *rare_parameters.RARE, "select", "stop_strings"} & PARAMETERS)


def is_active(name: str, values: Mapping[str, Any]) -> bool:
    """Whether this parameter can change anything under the decoding mode in `values`."""
    if name == "select":
        return values["do_sample"] and values.get("candidates", 1) > 1
    if name == "calibrate" and not values.get("choices"):
        return False
    if name in (LOOKUP, "calibrate"):
        return not values["do_sample"] and values["num_beams"] == 1
    if name in ("length_penalty", "early_stopping") and values.get("choices"):
        return False
    return handler.is_active(name, values)


def as_ids(value: Any) -> list[int]:
    """One token id or several, as a list."""
    if value is None or isinstance(value, str):
        return []
    if isinstance(value, int):
        return [value]
    return list(value)
