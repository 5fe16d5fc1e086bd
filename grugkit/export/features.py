"""Which modules of `handler_features/` an export holds."""

import ast
import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..backends.prompts import given_for
from ..evidence.run import Run
from ..profiles.parameters import AROUND_GENERATE, PARAMETERS
from ..profiles.profile import REASONING_REPLY, Profile
from ..serving import handler, handler_features
from ..serving.handler import Config
from ..serving.handler_features.penalties import PENALTIES
from ..serving.handler_features.prefix_cache import prefix_of
from ..serving.handler_features.special_tokens import special_tokens_for
from ..serving.handler_features.speedups import LOOKUP

FEATURES_FOLDER = "handler_features"
SOURCE = Path(handler_features.__file__).parent
ALL = sorted(file.stem for file in SOURCE.glob("[!_]*.py"))
ONLY_SAVE_TIME = {"speedups", "batching", "prefix_cache", "prompt_lookup"}
CLIENT_FORMATS = ["accepts", "top_level", "input_alias", "aliases", "clamps", "reply", "reply_in_list", "batch_key"]
FIELDS = {  # of the profile, that each module serves
    "client_formats": CLIENT_FORMATS,
    "few_shot": ["nearest_shots"],
    "truncation": ["shorten"],
    "reasoning": ["think_tags", "thinking_message"],
}
TOTAL_LENGTHS = {"max_length", "min_length"}
RARE = PARAMETERS - {*handler.RANGES, *AROUND_GENERATE, *PENALTIES, *TOTAL_LENGTHS, "stop_strings"}
MOST_PREFIXES_TRIED = 50


def needed(run: Run, profile: Profile, config: Config, tokenizer: Any) -> list[str]:
    """The modules that an export needs. Without a `tokenizer` to ask, one that may be needed is taken."""
    fields = profile.to_dict()
    if profile.reply == REASONING_REPLY:
        del fields["reply"]
    parameters = {*profile.defaults, *profile.locked, *profile.clamps, *profile.aliases.values(), *profile.top_level}
    is_constrained = parameters & {"choices", "json_schema", "thinking_budget", "calibrate"}
    has_candidates = parameters & {"candidates", "select"}
    chat_template = str(profile.chat_template or (tokenizer.chat_template if tokenizer else "tool_calls"))
    has_batches = has_candidates or profile.limits.get("batch") != 1
    allows_speedups = config.model.get("speedups_up_to") != 0
    is_needed = {name: fields.keys() & served for name, served in FIELDS.items()} | {
        "constraints": is_constrained,
        "choices": "choices" in parameters,
        "calibration": profile.defaults.get("calibrate"),
        "json_schema": "json_schema" in parameters,
        "thinking_budget": is_constrained and profile.think_tags,
        "best_of": has_candidates,
        "numbers": "vote_number" in (profile.defaults.get("select"), profile.locked.get("select")),
        "penalties": parameters & set(PENALTIES),
        "lengths": parameters & TOTAL_LENGTHS,
        "rare_parameters": parameters & RARE,
        "special_tokens": profile.stop and (not tokenizer or special_tokens_for(tokenizer, *profile.stop)),
        "tool_calls": config.tokenizer["takes_tools"] and "tool_calls" in chat_template,
        "base_weights": "base" in config.model,
        "adapter": config.model.get("adapter"),
        "quantization": config.model.get("quantized"),
        "batching": allows_speedups and has_batches and not profile.defaults.get("calibrate"),
        "prefix_cache": allows_speedups and _has_a_long_prefix(run, config, tokenizer),
        "prompt_lookup": LOOKUP in parameters,
    }
    names = {name for name, applies in is_needed.items() if applies}
    if profile.locked or not profile.temperature_samples:  # under which it ignores bad values that have no effect
        names.add("client_formats")
    if names & {"thinking_budget", "best_of", "penalties", "lengths", "rare_parameters"}:
        names.add("more_parameters")
    return sorted(_with_their_imports(names))


def in_the_config(names: Iterable[str], profile: Profile) -> dict[str, list[str]]:
    """The modules without which the handler must not start, each with the fields of the profile that it serves."""
    required = {name: FIELDS.get(name, []) for name in names if name not in ONLY_SAVE_TIME}
    if profile.think_tags and "client_formats" not in required:
        required["reasoning"] = [*FIELDS["reasoning"], "reply"]
    return required


def _with_their_imports(names: Iterable[str]) -> set[str]:
    found = set(names)
    for name in names:
        statements = ast.parse((SOURCE / f"{name}.py").read_bytes()).body
        imported = [str(each.module) for each in statements if isinstance(each, ast.ImportFrom) and each.level == 1]
        found |= _with_their_imports(imported)
    return found


def _has_a_long_prefix(run: Run, config: Config, tokenizer: Any) -> bool:
    """Whether the first example, or one with tools or a system turn, has a prompt prefix worth caching."""
    if not tokenizer:
        return not config.model.get("is_encoder_decoder")
    first, *others = (example.columns for example in run.examples)
    with_turns = [example for example in others if example.get("tools") or isinstance(example["input"], list)]
    for example in [first, *with_turns[:MOST_PREFIXES_TRIED]]:
        with contextlib.suppress(ValueError):  # the template was not swept, and needs other fields
            given = given_for(example, config.profile, config.tokenizer["has_chat_template"])
            if prefix_of(tokenizer, config, handler.read_input(config, given)):
                return True
    return False
