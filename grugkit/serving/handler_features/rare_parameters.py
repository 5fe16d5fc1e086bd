"""The parameters that few requests set, such as token ids and lists of them. transformers checks most of these."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from ..handler import MOST, OF_GENERATE, Config, Job, Setting, check_limit, parse, require

RANGES = {
    "top_h": (float, 1e-6, 1),
    "epsilon_cutoff": (float, 0, 1),
    "eta_cutoff": (float, 0, 1),
    "encoder_repetition_penalty": (float, 1e-6, MOST),
    "encoder_no_repeat_ngram_size": (int, 0, MOST),
    "guidance_scale": (float, -MOST, MOST),
    "renormalize_logits": (bool, 0, 1),
    "remove_invalid_values": (bool, 0, 1),
}
TOKEN_IDS = {"eos_token_id", "pad_token_id", "bos_token_id", "decoder_start_token_id"}
FORCED_IDS = {"forced_bos_token_id", "forced_eos_token_id"}
TOKEN_RULES = {"bad_words_ids", "sequence_bias", "force_words_ids"}
RARE = {*RANGES, *TOKEN_IDS, *FORCED_IDS, *TOKEN_RULES, "suppress_tokens", "begin_suppress_tokens"}
RARE |= {"num_beam_groups", "diversity_penalty", "exponential_decay_length_penalty", "penalty_alpha", "max_time"}
RARE |= {"dola_layers", "token_healing", "watermarking_config"}


def takes(name: str) -> bool:
    return name in RARE and name in OF_GENERATE


def read(name: str, value: Any, config: Config) -> Any:
    value = parse(name, value, *RANGES[name]) if name in RANGES else as_data(name, value)
    if name in TOKEN_RULES:
        check_limit(config, "token_rules", json.dumps(value).count(","))
    if name == "encoder_no_repeat_ngram_size":
        check_limit(config, "ngram", value)
    check_token_ids({name: value}, config.model["vocab_size"])
    return value


def as_data(name: str, value: Any) -> Any:
    """The value as plain JSON data. A text that holds JSON is read."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    try:
        return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be plain data that a JSON config can hold, got {value!r:.80}") from None


def check_token_ids(setting: Setting, size: int) -> None:
    """Refuse token ids outside the vocabulary. On a GPU, one would break the device for every later request."""
    for name in sorted(setting.keys() & (TOKEN_IDS | FORCED_IDS)):
        ids = setting[name] if isinstance(setting[name], list) else [setting[name]]
        are_ids = setting[name] is None or all(type(token) is int and 0 <= token < size for token in ids)
        require(are_ids, f"{name} must hold token ids from 0 to {size - 1}, got {setting[name]!r:.80}")


def add_to_kwargs(kwargs: Setting, tokenizer: Any, job: Job) -> None:
    def check_scores(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Sampling from NaN would also break a GPU."""
        is_finite = (scores / job.setting.get("temperature", 1)).max().isfinite()
        require(is_finite, "the scores overflow, or every token is ruled out, so there is nothing to sample from")
        return scores

    if kwargs["do_sample"] and any(kwargs.get(name) for name in RARE - TOKEN_IDS):
        kwargs["logits_processor"].append(check_scores)
    if isinstance(kwargs.get("watermarking_config"), dict):
        kwargs["watermarking_config"] = transformers.WatermarkingConfig(**kwargs["watermarking_config"])
    if kwargs.get("token_healing"):
        kwargs["tokenizer"] = tokenizer


@contextlib.contextmanager
def guarding(config: Config, setting: Setting, overrides: Setting) -> Iterator[None]:
    """Report a failure under rare parameters that the request sent as the request's fault."""
    if setting.get("penalty_alpha") and not setting["do_sample"]:  # contrastive search, as wide as its top_k
        check_limit(config, "num_beams", setting.get("top_k", 50))
    sent = ", ".join(f"{name}={value!r:.80}" for name, value in overrides.items() if name in RARE)
    try:
        yield
    except Exception as error:  # transformers raises every kind for values that it cannot use
        if not sent or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
            raise
        raise ValueError(f"cannot generate with {sent}: {error!r:.500}") from error
