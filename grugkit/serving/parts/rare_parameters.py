"""The parameters that few requests set, such as token ids and lists of them. transformers checks most of these."""

import contextlib
import json
from typing import Any

import torch
import transformers

from ..core import PARTS, EndpointHandler, Job, Prompt, Setting, require

TOKEN_IDS = {"eos_token_id", "pad_token_id", "bos_token_id", "decoder_start_token_id"}
TOKEN_RULES = ("bad_words_ids", "sequence_bias", "force_words_ids")


class RareParameters(EndpointHandler):
    serves = {"a rare parameter"}

    def checked(self, name: str, value: Any) -> Any:
        if name not in self.facts["rare"] or self.facts["rules"][name] != ["data"]:
            return super().checked(name, value)
        value = as_data(name, value)
        if name in TOKEN_RULES:
            self.check_limit("token_rules", json.dumps(value).count(","))
        return value

    def setting(self, changes: Setting) -> Setting:
        setting = super().setting(changes)
        if setting.get("penalty_alpha") and not setting["do_sample"]:  # contrastive search, as wide as its top_k
            setting["top_k"] = changes.get("top_k", self.profile["defaults"]["top_k"])
            self.check_limit("num_beams", setting["top_k"])
        rare = [f"{name}={value!r:.80}" for name, value in changes.items() if name in self.facts["rare"]]
        if rare:
            setting["asked_for"] = ", ".join(rare)
        return setting

    def job(self, prompt: Prompt, setting: Setting, seed: int | None = None) -> Job:
        """On a GPU, an index out of range would break the device for every later request."""
        for name in sorted(setting.keys() & {*TOKEN_IDS, "forced_bos_token_id", "forced_eos_token_id"}):
            size = self.model.config.get_text_config(decoder=True).vocab_size
            ids = setting[name] if isinstance(setting[name], list) else [setting[name]]
            are_ids = setting[name] is None or all(type(token) is int and 0 <= token < size for token in ids)
            require(are_ids, f"{name} must hold token ids from 0 to {size - 1}, got {setting[name]!r:.80}")
        return super().job(prompt, setting, seed)

    def arguments(self, job: Job) -> Setting:
        def check_scores(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            """Sampling from NaN would also break a GPU."""
            is_finite = (scores / job.keywords.get("temperature", 1)).max().isfinite()
            require(is_finite, "the scores overflow, or every token is ruled out, so there is nothing to sample from")
            return scores

        arguments = super().arguments(job)
        if arguments.pop("asked_for", None) and arguments["do_sample"]:
            arguments["logits_processor"].append(check_scores)
        if isinstance(arguments.get("watermarking_config"), dict):
            arguments["watermarking_config"] = transformers.WatermarkingConfig(**arguments["watermarking_config"])
        if arguments.get("token_healing"):
            arguments["tokenizer"] = self.tokenizer
        return arguments

    def generate(self, job: Job, rows: int = 1) -> list[list[int]]:
        """A failure under rare parameters that the request set is the request's fault."""
        try:
            return super().generate(job, rows)
        except Exception as error:  # transformers raises every kind for values that it cannot use
            is_the_models = isinstance(error, FloatingPointError | MemoryError | torch.cuda.OutOfMemoryError)
            if is_the_models or "asked_for" not in job.keywords:
                raise
            raise ValueError(f"cannot generate with {job.keywords['asked_for']}: {error!r:.500}") from error


def as_data(name: str, value: Any) -> Any:
    """The value as plain JSON data. A text that holds JSON is read."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    try:
        return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be plain data that a JSON config can hold, got {value!r:.80}") from None


PARTS.append(RareParameters)
