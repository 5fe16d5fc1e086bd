"""A run's rows: one for each output that it scored."""

from typing import Any

Row = dict[str, Any]  # one served output: id, split, setting, seed, output, finish_reason, the COUNTS, and the scores

BASELINE = 0  # its number among the settings
NO_MODEL = -1  # stands for the setting in the rows of the floor
COUNTS = ("new_tokens", "prompt_tokens", "cost")  # the cost is the tokens decoded, in all beams and candidates
SHARES = ("cut_off", "think_cut_off")  # the columns that hold a share of the outputs
