"""One call of `generate`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers

from .parameters import Setting, log
from .penalties import penalised
from .prompts import Prompt
from .replies import AnswerStop


class Job(NamedTuple):
    """One call of `generate`."""

    prompt: Prompt
    keywords: Setting
    seed: int | None = None


@functools.lru_cache(maxsize=8)
def stop_criteria_for(tokenizer: Any, strings: tuple[str, ...]) -> Any:
    """None if the tokenizer cannot write any of them. Cached, because building it reads the whole vocabulary."""
    if not strings:
        return None
    try:
        return transformers.StopStringCriteria(tokenizer, list(strings))
    except ValueError:
        log.warning("This tokenizer cannot write the stop strings %s, so they never stop it.", list(strings))
        return None


def stop_criteria(job: Job, tokenizer: Any) -> Any:
    return stop_criteria_for(tokenizer, tuple(job.keywords.get("stop_strings") or ()))


def answer_stop(job: Job, tokenizer: Any, start: int = 0) -> Any:
    """The criterion that ends a job at a stop string in its answer, or None. Its new tokens begin at `start`."""
    if not job.keywords.get("answer_stop"):
        return None
    return AnswerStop(tokenizer, start=start, **job.keywords["answer_stop"])


@contextlib.contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seed one generation, and leave later ones as random as they were."""
    options: dict[str, Any] = {"devices": []}
    if device.type == "cuda":
        options = {"devices": range(torch.cuda.device_count())}
    elif device.type != "cpu":
        options = {"devices": [0], "device_type": device.type}
    with torch.random.fork_rng(enabled=seed is not None, **options):
        if seed is not None:
            torch.manual_seed(seed)
        yield


def main_device(model: Any) -> torch.device:
    """Where a model takes its inputs. If its first weight is offloaded, `model.device` is "meta"."""
    if model.device.type == "meta" and hasattr(model, "_hf_hook"):
        return torch.device(model._hf_hook.execution_device or 0)
    return model.device


def first_new_position(model: Any, prompt_length: int) -> int:
    """Where the new tokens begin in the output of `generate`: after the prompt, or after a decoder's start token."""
    if model.config.is_encoder_decoder:
        return 1
    return prompt_length


def run_generate(model: Any, tokenizer: Any, job: Job) -> tuple[int, ...]:
    """The new tokens of one unbatched `generate` call."""
    ids = torch.tensor([job.prompt.ids], device=main_device(model))
    start = first_new_position(model, ids.shape[1])
    # Training often leaves `use_cache: false` in a model's config.
    keywords = penalised({"use_cache": True, **job.keywords, "stop_strings": None}, start)
    if isinstance(keywords.get("watermarking_config"), dict):
        keywords["watermarking_config"] = transformers.WatermarkingConfig(**keywords["watermarking_config"])
    keywords.pop("answer_stop", None)
    criteria = [each for each in (stop_criteria(job, tokenizer), answer_stop(job, tokenizer, start)) if each]
    if criteria:
        keywords["stopping_criteria"] = transformers.StoppingCriteriaList(criteria)
    if keywords.get("token_healing"):
        keywords["tokenizer"] = tokenizer
    with seeded(job.seed, ids.device), torch.no_grad():
        output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **keywords)
    return tuple(output[0, start:].tolist())


def guarded(job: Job) -> Job:
    """The job, made to stop before it samples from NaN, which on a GPU would break the device for later requests."""

    def check(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not (scores / job.keywords["temperature"]).max().isfinite():
            raise ValueError("the scores overflow, or every token is ruled out, so there is nothing to sample from")
        return scores

    if not job.keywords["do_sample"]:
        return job
    return job._replace(keywords={**job.keywords, "logits_processor": transformers.LogitsProcessorList([check])})
