"""A run's rows: one for each output that it scored."""

from typing import Any

Row = dict[str, Any]  # one served output: id, split, setting, seed, output, finish_reason, the COUNTS, and the scores

BASELINE = 0  # its number among the settings
NO_MODEL = -1  # stands for the setting in the rows of a no-model baseline
# The decoded tokens are those of all beams and candidates. The cost adds the prompt's, less any cached prefix.
COUNTS = ("new_tokens", "prompt_tokens", "decoded_tokens", "cost")
DECODE_TO_PROMPT_RATIO = 100  # the most prompt tokens that take as long as one decoded token, on any hardware
SHARES = ("cut_off", "think_cut_off")  # the columns that hold a share of the outputs


def slowest_cost(cost: Any, decoded_tokens: Any) -> Any:
    """The cost on hardware where decoding is slowest. A setting is surely cheaper only if this is lower too."""
    return cost + (DECODE_TO_PROMPT_RATIO - 1) * decoded_tokens
