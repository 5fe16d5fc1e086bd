"""The config of a plain handler. docs/formats.md describes it."""

import math
import re
from typing import Any

from ...evidence.run import Run
from ...serving.parameters import AROUND_GENERATE, LIBRARY, OFF, TABLE, Setting
from ...serving.penalties import PENALTIES
from ...serving.profile import FIELD, LIMITS, Profile
from .facts import Facts, Refusal

# The parameters that a request may set, beside those of `own_parameters`.
USUAL = (
    "max_new_tokens",
    "min_new_tokens",
    "do_sample",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "num_beams",
    "length_penalty",
    "early_stopping",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "seed",
)
# The full handler checks the scores for overflow as it generates. The plain one keeps to values that cannot overflow.
SAFE_RANGES = {
    "temperature": (0, 100),
    "repetition_penalty": (0.01, 100),
    "length_penalty": (-20, 20),
    "presence_penalty": (-100, 100),
    "frequency_penalty": (-100, 100),
}
LARGEST_COUNT = 2**31 - 1


def plain_config(run: Run, full_config: dict[str, Any], facts: Facts) -> dict[str, Any]:
    profile = _profile_section(run, full_config["profile"], facts)
    token_ids = {name: value for name, value in run.description["token_ids"].items() if value is not None}
    plain: dict[str, Any] = {
        "token_ids": token_ids,
        "limits": {**_limits(facts), "parameters": _accepted_parameters(facts.server.profile)},
    }
    if facts.checkpoint.base != facts.checkpoint.own:
        plain["weights"] = facts.checkpoint.base.name
    if facts.version_4:
        plain["transformers_4"] = facts.version_4
    model = {name: value for name, value in full_config["model"].items() if value}
    return {**full_config, "profile": profile, "model": model, "plain": plain}


def own_parameters(profile: Profile) -> list[str]:
    """The parameters that `generate` lacks and that this handler needs code for."""
    in_use = {name for name, value in profile.defaults.items() if value not in (None, OFF.get(name))}
    in_use.update(profile.locked)
    if "json_schema" in in_use and profile.think_tags:  # it follows the reasoning, as a budget does
        in_use.add("thinking_budget")
    features = [PENALTIES, ("candidates", "select"), ("thinking_budget",), ("json_schema",)]
    return [name for names in features if in_use.intersection(names) for name in names]


def _profile_section(run: Run, fields: dict[str, Any], facts: Facts) -> dict[str, Any]:
    """The fields that are not at their default."""
    fields = dict(fields)
    fields["defaults"] = _defaults(run, fields["defaults"])
    fields["template"] = _for_str_format(fields["template"])
    fields["chat_template"] = facts.chat_template
    default = Profile().to_dict()
    return {name: value for name, value in fields.items() if value != default.get(name)}


def _defaults(run: Run, defaults: Setting) -> Setting:
    """A parameter that is switched off is left out, unless that would let the model's own value back in."""
    if "max_length" in defaults:
        raise Refusal("its length is given as max_length, which counts the prompt; tune with max_new_tokens")
    if defaults.get("watermarking_config"):
        raise Refusal("it has no code for watermarking_config")
    kept = {}
    for name, value in defaults.items():
        if name in LIBRARY or name in run.resolver.configured or value != OFF.get(name):
            kept[name] = value
    return kept


def _for_str_format(template: str) -> str:
    """A profile takes a brace that is no part of a field as text. `str.format` needs it doubled, which both accept."""

    def doubled(match: re.Match) -> str:
        if match[0] in ("{", "}"):
            return match[0] * 2
        return match[0]

    return re.sub(FIELD.pattern + "|[{}]", doubled, template)


def _limits(facts: Facts) -> dict[str, int]:
    server = facts.server
    limits = LIMITS | dict(server.profile.limits)
    context = server.context
    if context == math.inf and server.seq2seq:
        context = limits["tokens"] + 1  # the decoder's start token
    elif context == math.inf:
        context = 2 * limits["tokens"]  # the prompt and the new tokens
    names = ["batch", "request_chars", "work"]
    if "input_chars" in server.profile.limits:
        names.append("input_chars")
    contexts = {"context": int(context)}
    if server.seq2seq:
        is_bounded = server.encoder_context < math.inf
        contexts["encoder_context"] = int(server.encoder_context) if is_bounded else limits["tokens"]
    return contexts | {name: limits[name] for name in names}


def _accepted_parameters(profile: Profile) -> dict[str, list[Any]]:
    """Each parameter that a request may set, with the name of its type and its lowest and highest value."""
    names = [name for name in (*USUAL, *profile.aliases.values()) if name not in (*PENALTIES, *AROUND_GENERATE)]
    names += own_parameters(profile)
    if "full_text" in profile.reply.values():
        names.append("return_full_text")

    limits = LIMITS | dict(profile.limits)
    ranges = {
        **SAFE_RANGES,
        "num_beams": (1, limits["num_beams"]),
        "candidates": (1, limits["candidates"]),
        "no_repeat_ngram_size": (0, limits["ngram"]),
        "seed": (-1, TABLE["seed"].high),  # many clients ask for a random seed with -1
    }
    accepted: dict[str, list[Any]] = {}
    if "select" in names:
        accepted["select"] = ["str"]  # the handler knows its rules
    for name in names:
        row = TABLE.get(name)
        if row is None or row.kind not in (int, float, bool) or name in ("max_length", "min_length"):
            continue
        if row.kind is bool:
            accepted[name] = ["bool", False, True]
        else:
            low, high = ranges.get(name, (max(row.low, -LARGEST_COUNT), min(row.high, LARGEST_COUNT)))
            accepted[name] = [row.kind.__name__, low, high]
    return accepted
