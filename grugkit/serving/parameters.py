"""Generation parameters: one table of them, with their types and ranges."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import transformers

from .core import Setting

A_NUMBER = "a number"
A_WHOLE_NUMBER = "a whole number"
SWITCH = "true or false"
DATA = "data"  # any JSON, which a part or transformers checks
LEAST = 1e-6  # dividing the scores by less could overflow
MOST = 10**9


class Parameter(NamedTuple):
    """A row of `TABLE`."""

    kind: str = DATA
    low: float = 0
    high: float = MOST
    default: Any = None  # transformers' default; a setting always states an active parameter that has one
    off: Any = None  # the value at which it has no effect
    needs: str | None = None  # it is active only under "sampling", "beams" or "greedy"
    in_requests: bool = True  # whether a request may set it

    @property
    def rule(self) -> list[Any]:
        """The arguments of `core.parsed`."""
        if self.kind in (A_NUMBER, A_WHOLE_NUMBER):
            return [self.kind, self.low, self.high]
        return [self.kind]


# The core serves these. A setting lists those that have a default in this order.
USUAL = {
    "do_sample": Parameter(SWITCH, default=False, off=False),
    "num_beams": Parameter(A_WHOLE_NUMBER, low=1, default=1, off=1),
    "temperature": Parameter(A_NUMBER, default=1.0, off=1.0, needs="sampling"),
    "top_p": Parameter(A_NUMBER, high=1, default=1.0, off=1.0, needs="sampling"),
    "top_k": Parameter(A_WHOLE_NUMBER, default=50, off=0, needs="sampling"),
    "repetition_penalty": Parameter(A_NUMBER, low=LEAST, default=1.0, off=1.0),
    "no_repeat_ngram_size": Parameter(A_WHOLE_NUMBER, default=0, off=0),
    "length_penalty": Parameter(A_NUMBER, low=-50, high=50, default=1.0, off=1.0, needs="beams"),
    "early_stopping": Parameter(SWITCH, default=False, off=False, needs="beams"),
    "min_new_tokens": Parameter(A_WHOLE_NUMBER, default=0, off=0),
    "max_new_tokens": Parameter(A_WHOLE_NUMBER, low=1, default=20, off=20),  # with no value, `generate` stops at 20
    "min_p": Parameter(A_NUMBER, high=1, off=0.0, needs="sampling"),
    "typical_p": Parameter(A_NUMBER, low=LEAST, high=1, off=1.0, needs="sampling"),
}
# Each of these has a part.
WITH_A_PART = {
    "presence_penalty": Parameter(A_NUMBER, low=-MOST, off=0.0),
    "frequency_penalty": Parameter(A_NUMBER, low=-MOST, off=0.0),
    "candidates": Parameter(A_WHOLE_NUMBER, low=1, off=1, needs="sampling"),
    "select": Parameter(off="consensus", needs="sampling"),
    "thinking_budget": Parameter(A_WHOLE_NUMBER),
    "json_schema": Parameter(in_requests=False),
    "choices": Parameter(in_requests=False),
    "prompt_lookup_num_tokens": Parameter(A_WHOLE_NUMBER, high=64, off=0, needs="greedy"),
    "stop_strings": Parameter(),
    "min_length": Parameter(A_WHOLE_NUMBER, off=0),
    "max_length": Parameter(A_WHOLE_NUMBER, low=2),
}
# The part for rare parameters serves these, and in a profile's defaults any other option of transformers.
RARE = {
    "top_h": Parameter(A_NUMBER, low=LEAST, high=1, needs="sampling"),
    "epsilon_cutoff": Parameter(A_NUMBER, high=1, off=0.0, needs="sampling"),
    "eta_cutoff": Parameter(A_NUMBER, high=1, off=0.0, needs="sampling"),
    "encoder_repetition_penalty": Parameter(A_NUMBER, low=LEAST, off=1.0),
    "encoder_no_repeat_ngram_size": Parameter(A_WHOLE_NUMBER, off=0),
    "guidance_scale": Parameter(A_NUMBER, low=-MOST),
    "renormalize_logits": Parameter(SWITCH, off=False),
    "remove_invalid_values": Parameter(SWITCH, off=False),
    "num_beam_groups": Parameter(off=1, needs="beams"),
    "diversity_penalty": Parameter(off=0.0, needs="beams"),
    **dict.fromkeys(("eos_token_id", "pad_token_id", "bos_token_id", "decoder_start_token_id"), Parameter()),
    **dict.fromkeys(
        ("bad_words_ids", "sequence_bias", "force_words_ids", "exponential_decay_length_penalty"), Parameter()
    ),
    **dict.fromkeys(
        ("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"), Parameter()
    ),
    **dict.fromkeys(("penalty_alpha", "max_time", "dola_layers", "token_healing", "watermarking_config"), Parameter()),
}
TABLE = {**USUAL, **WITH_A_PART, **RARE}

NUMBERS = {name for name, row in TABLE.items() if row.kind in (A_NUMBER, A_WHOLE_NUMBER)}
WHOLE_NUMBERS = {name for name, row in TABLE.items() if row.kind == A_WHOLE_NUMBER}
LIBRARY: Setting = {name: row.default for name, row in TABLE.items() if row.default is not None}
OFF: Setting = {name: row.off for name, row in TABLE.items() if row.off is not None}
NEEDS = {name: row.needs for name, row in TABLE.items() if row.needs}
AROUND_GENERATE = ("candidates", "select", "thinking_budget", "json_schema", "choices")  # which does not know them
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
IN_REQUESTS = [name for name, row in TABLE.items() if row.in_requests and name in PARAMETERS]


def is_active(name: str, values: Mapping[str, Any]) -> bool:
    """Whether the way of decoding in `values` reads this parameter."""
    if name == "top_k" and values.get("penalty_alpha"):  # contrastive search
        return True
    if name == "select":
        return values["do_sample"] and values.get("candidates", 1) > 1
    if NEEDS.get(name) == "sampling":
        return values["do_sample"]
    if NEEDS.get(name) == "greedy":
        return not values["do_sample"] and values["num_beams"] == 1
    return name not in NEEDS or values["num_beams"] > 1
