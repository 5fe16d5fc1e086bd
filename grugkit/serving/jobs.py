"""One call of `generate`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from .checkpoint import as_ids
from .constraints import Constrained, Constraint, FromSecondToken
from .parameters import Setting, log
from .penalties import penalised
from .precision import refusing_overflow
from .prompts import Prompt
from .replies import AnswerStop
from .schemas import JsonAfterReasoning, json_answer
from .thinking import Reasoning

# Not cuDNN's, which torch prefers on the H100 and later: it builds a plan for each shape, and every step has a new one.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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


def first_constraint(job: Job, tokenizer: Any, start: int) -> Constraint | None:
    """What a thinking budget and a schema allow of a job's first token, which is at position `start`."""
    keywords = job.keywords
    reasoning = None
    answer = None
    if keywords.get("reasoning"):
        reasoning = Reasoning.start(tokenizer, **keywords["reasoning"])
    if keywords.get("json_schema"):
        answer = json_answer(tokenizer, keywords["json_schema"], tuple(as_ids(keywords["eos_token_id"])))
    constraint: Constraint | None = reasoning or answer
    if reasoning and answer:
        constraint = JsonAfterReasoning(reasoning, answer)
    if constraint and start == 1 and keywords.get("forced_bos_token_id") is not None:
        return FromSecondToken(constraint)
    return constraint


def run_generate(model: Any, tokenizer: Any, job: Job) -> tuple[int, ...]:
    """The new tokens of one unbatched `generate` call."""
    return tuple(_generate_rows(model, tokenizer, job, rows=1)[0])


def run_generate_batch(model: Any, tokenizer: Any, job: Job, count: int) -> list[tuple[int, ...]]:
    """The new tokens of this many samples, from one `generate` call."""
    rows = _generate_rows(model, tokenizer, job, count)
    return [without_padding(row, as_ids(job.keywords["eos_token_id"]), job.keywords["pad_token_id"]) for row in rows]


def without_padding(tokens: list[int], eos: list[int], pad: int | None) -> tuple[int, ...]:
    """A row of a batch is padded after its end token, or after a stop string."""
    for position, token in enumerate(tokens):
        if token in eos:
            return tuple(tokens[: position + 1])
    end = len(tokens)
    while end and tokens[end - 1] == pad:
        end -= 1
    return tuple(tokens[:end])


def _generate_rows(model: Any, tokenizer: Any, job: Job, rows: int) -> list[list[int]]:
    ids = torch.tensor([job.prompt.ids] * rows, device=main_device(model))
    start = first_new_position(model, ids.shape[1])
    # Training often leaves `use_cache: false` in a model's config.
    keywords = penalised({"use_cache": True, **job.keywords, "stop_strings": None}, start)
    if isinstance(keywords.get("watermarking_config"), dict):
        keywords["watermarking_config"] = transformers.WatermarkingConfig(**keywords["watermarking_config"])
    for name in ("answer_stop", "reasoning", "json_schema"):
        keywords.pop(name, None)
    criteria = [each for each in (stop_criteria(job, tokenizer), answer_stop(job, tokenizer, start)) if each]
    if criteria:
        keywords["stopping_criteria"] = transformers.StoppingCriteriaList(criteria)
    constraint = first_constraint(job, tokenizer, start)
    if constraint:
        processors = [*(keywords.get("logits_processor") or ()), Constrained(constraint, start)]
        keywords["logits_processor"] = transformers.LogitsProcessorList(processors)
    if keywords.get("token_healing"):
        keywords["tokenizer"] = tokenizer
    with seeded(job.seed, ids.device), torch.no_grad(), sdpa_kernel(ATTENTION), refusing_overflow(model, keywords):
        output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **keywords)
    return output[:, start:].tolist()


def guarded(job: Job) -> Job:
    """The job, made to stop before it samples from NaN, which on a GPU would break the device for later requests."""

    def check(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not (scores / job.keywords["temperature"]).max().isfinite():
            raise ValueError("the scores overflow, or every token is ruled out, so there is nothing to sample from")
        return scores

    if not job.keywords["do_sample"]:
        return job
    return job._replace(keywords={**job.keywords, "logits_processor": transformers.LogitsProcessorList([check])})
