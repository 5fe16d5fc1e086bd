"""Inference optimisations. In float32 they change no text, so any of their modules can be deleted, or this one."""

from collections.abc import Callable
from typing import Any

import torch

from ..handler import MOST, Config, EndpointHandler, Job, call_model, feature, generation_kwargs, log

LOOKUP = "prompt_lookup_num_tokens"
# A job with any other parameter gets none, since that may read the padding, or change the cache or the prompt.
PLAIN = {
    *("do_sample", "temperature", "top_p", "top_k", "min_p", "typical_p", "suppress_tokens"),
    *("num_beams", "length_penalty", "early_stopping", "min_new_tokens", "max_new_tokens"),
    *("repetition_penalty", "no_repeat_ngram_size", "presence_penalty", "frequency_penalty"),
    *("stop", "stop_strings", "thinking_budget", "json_schema", "choices", "calibrate", "candidates", "select"),
    LOOKUP,
    *("eos_token_id", "pad_token_id", "bos_token_id", "decoder_start_token_id", "use_cache"),
}
PLAIN_AFTER_AN_ENCODER = {*PLAIN, "forced_bos_token_id", "forced_eos_token_id"}
TRIAL = tuple(range(41, 57))  # any tokens would do
# The error that rounding may cause, as a share of the standard deviation.
FLOAT32_TOLERANCE = 1e-3
HALF_TOLERANCE = 0.25


class Speedups:
    def __init__(self, model: Any, tokenizer: Any, config: Any = None) -> None:
        """Without a config, it runs only single jobs that have been through `planned`."""
        self.model = model
        self.tokenizer = tokenizer
        self.config = config
        self.prefix_cache = feature("prefix_cache") and feature("prefix_cache").PrefixCache(model)
        self.batcher = feature("batching") and feature("batching").Batcher(model, tokenizer, config, self.prefix_cache)

    def generate(self, jobs: list[Job]) -> list[list[int]]:
        jobs = [planned(self.tokenizer, self.config, job) for job in jobs]
        batched = self.batcher.generate(jobs) if self.batcher else {}
        return [batched.get(number) or self.generate_one(job) for number, job in enumerate(jobs)]

    def generate_one(self, job: Job) -> list[int]:
        if job.setting.get(LOOKUP):  # under which transformers would read the whole prompt again on top of a cache
            return feature("prompt_lookup").generate(self.model, self.tokenizer, job)
        kwargs = generation_kwargs(self.tokenizer, job)
        if self.prefix_cache:
            kwargs |= self.prefix_cache.kwargs_for(job, [[1] * len(job.prompt.ids)], kwargs["num_beams"])
        return call_model(self.model, [job.prompt.ids], kwargs, job.seed)[0, job.start :].tolist()


def start(handler: EndpointHandler) -> Speedups:
    speedups = Speedups(handler.model, handler.tokenizer, handler.config)
    if speedups.prefix_cache:
        speedups.prefix_cache.warm_up(handler.tokenizer, handler.config)
    return speedups


def planned(tokenizer: Any, config: Config, job: Job) -> Job:
    """The job with the length of its cached prefix, and with prompt lookup only where that is exact."""
    if job.setting.get(LOOKUP) and not (feature("prompt_lookup") and feature("prompt_lookup").is_exact(config, job)):
        job = job._replace(setting=job.setting | {LOOKUP: None})
    if feature("prefix_cache") and allows_speedups(config, job):
        job = job._replace(prefix_length=feature("prefix_cache").prefix_length(tokenizer, config, job.prompt))
    return job


def allows_speedups(config: Config, job: Job) -> bool:
    plain = PLAIN_AFTER_AN_ENCODER if config.model.get("is_encoder_decoder") else PLAIN
    is_plain = all(name in plain for name, value in job.setting.items() if value)
    return is_plain and job.setting.get("use_cache", True) and is_within(config, "speedups_up_to", job)


def is_within(config: Config, limit: str, job: Job) -> bool:
    return len(job.prompt.ids) + job.setting["max_new_tokens"] <= config.model.get(limit, MOST)


def new_tokens(job: Job, output: torch.Tensor, criteria: list[Any]) -> list[list[int]]:
    """The new tokens of each row of `generate`'s output, up to where it would have stopped alone."""
    eos = job.setting["eos_token_id"]
    tokens = output[:, job.start :]
    ends = torch.isin(tokens, torch.tensor([] if eos is None else eos, dtype=torch.long, device=tokens.device))
    for has_ended in criteria:
        for step in range(tokens.shape[1]):
            ends[:, step] |= has_ended(output[:, : job.start + step + 1].clamp(min=0), None)
    ends[:, -1] = True
    return [row[: ended.index(True) + 1] for row, ended in zip(tokens.tolist(), ends.tolist(), strict=True)]


def passes(speedup: str, trial: Callable[[], bool]) -> bool:
    """Whether a trial on a few tokens succeeds. Models and versions differ too much for a list of names."""
    try:
        if trial():
            return True
        cause = "gave other scores"
    except Exception as error:  # a model that was not made for it may fail in any way
        cause = f"failed with {error!r:.200}"
    log.warning("Serving the same text without %s, as a trial %s.", speedup, cause)
    return False


def bare_call(model: Any, rows: Any, steps: int, **more: Any) -> Any:
    """`generate` with its logits and its cache. It writes fixed tokens, so that calls can be compared."""
    kwargs = {"do_sample": False, "num_beams": 1, "max_new_tokens": steps, "use_cache": True, **more}
    kwargs |= {"prefix_allowed_tokens_fn": lambda *_: [TRIAL[0]], "num_return_sequences": 1}
    return call_model(model, rows, kwargs | {"output_logits": True, "return_dict_in_generate": True})


def agree(model: Any, found: torch.Tensor, expected: torch.Tensor) -> bool:
    finite = expected.isfinite()
    error = found[finite].float() - expected[finite].float()
    return bool(error.square().mean().sqrt() <= tolerance(model) * expected[finite].float().std())


def tolerance(model: Any) -> float:
    if model.dtype == torch.float32 and not getattr(model, "is_quantized", False):
        return FLOAT32_TOLERANCE
    return HALF_TOLERANCE
