"""Calibrated choices: the model's log-likelihood of each whole choice goes through a linear map, which picks one."""

import copy
import inspect
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.attention import sdpa_kernel

from ..handler import ATTENTION, Job, Output, RefuseOverflow, Setting, feature, main_device, require
from .choices import spellings

Tokens = Sequence[int]
MOST_ROWS = 32  # choices in one call of the model, each with a copy of the prompt's KV cache
MOST_CACHED = 16_384  # tokens in all those copies
TRIAL_PROMPT = tuple(range(41, 53))  # any tokens would do
TRIAL_CHOICES = ((53, 54, 55), (56, 57))
cache_is_exact: Any = weakref.WeakKeyDictionary()  # by model


def applies(setting: Setting) -> bool:
    return bool(setting.get("calibrate")) and not setting["do_sample"] and setting["num_beams"] == 1


def answer(handler: Any, job: Job) -> Output:
    prefix_cache = handler.speedups and handler.speedups.prefix_cache
    if prefix_cache:
        job = feature("speedups").planned(handler.tokenizer, handler.config, job)
    scores = log_likelihoods(handler.model, handler.tokenizer, job, prefix_cache)
    choice, confidence = choose(job.setting, scores)
    return Output(choice, choice, tokens=choice_tokens(handler.tokenizer, job, choice), confidence=confidence)


def choose(setting: Setting, scores: Sequence[float]) -> tuple[str, float]:
    """The choice that the map gives the highest probability, and that probability."""
    fitted = setting["calibrate"]
    require(isinstance(fitted, dict), "calibrate has to be fitted on examples first; sweep it, and load the export")
    require(fitted["choices"] == list(setting["choices"]), "calibrate was fitted for other choices; sweep it again")
    logits = np.array(fitted["weights"]) @ (np.array(scores) - np.mean(scores)) + fitted["bias"]
    return fitted["choices"][int(logits.argmax())], float(1 / np.exp(logits - logits.max()).sum())


def choice_tokens(tokenizer: Any, job: Job, choice: str) -> Tokens:
    """The tokens of a choice. After a word or a colon, it follows a space."""
    own = spellings(tokenizer, choice)
    return own[-1] if job.prompt.text[-1:].isalnum() or job.prompt.text.endswith((":", "?", ".")) else own[0]


def log_likelihoods(model: Any, tokenizer: Any, job: Job, prefix_cache: Any = None) -> list[float]:
    """The log-likelihood of each choice with the end of the reply. The prompt is read once, if the model allows."""
    require(not (job.reasoning and job.reasoning.opened), "calibrate needs a prompt that opens no reasoning")
    first = [job.setting["forced_bos_token_id"]] if job.setting.get("forced_bos_token_id") is not None else []
    choices = [choice_tokens(tokenizer, job, choice) for choice in job.setting["choices"]]
    ends = np.ravel(job.setting["eos_token_id"]).tolist()
    with torch.no_grad(), sdpa_kernel(ATTENTION):
        if model not in cache_is_exact:
            cache_is_exact[model] = passes_the_trial(model)
        prefix = {}
        if prefix_cache and cache_is_exact[model]:
            prefix = prefix_cache.kwargs_for(job, [[1] * len(job.prompt.ids)], 1)
        reader = Reader(model, job.prompt.ids, first)
        if cache_is_exact[model]:
            reader.read_prompt(job.prefix_length if prefix else 0, prefix)
        rows = min(MOST_ROWS, max(MOST_CACHED // len(job.prompt.ids), 1))
        scores = torch.cat([reader.score(choices[at : at + rows], ends) for at in range(0, len(choices), rows)])
    RefuseOverflow()(None, scores)
    return scores.clamp(min=-1e4).tolist()


def passes_the_trial(model: Any) -> bool:
    """Whether the model can go on from a copy of its cache by several tokens at once."""
    reader = Reader(model, TRIAL_PROMPT, [])
    expected = reader.score(TRIAL_CHOICES, [0])
    try:
        reader.read_prompt(0, {})
        found = reader.score(TRIAL_CHOICES, [0])
    except Exception:  # such a model may fail in any way
        return False
    is_exact = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
    return torch.allclose(found, expected, rtol=1e-4 if is_exact else 2e-2)


class Reader:
    """Scores continuations of one prompt. Until `read_prompt`, it reads all of the decoder's tokens for each."""

    def __init__(self, model: Any, prompt: Tokens, forced: list[int]) -> None:
        self.model = model
        self.device = main_device(model)
        self.takes = inspect.signature(model.forward).parameters
        self.context = list(prompt)  # the decoder's tokens before a choice
        self.cached = 0
        self.cache: Setting = {}
        self.encoded = None
        if model.config.is_encoder_decoder:
            self.encoded = model.get_encoder()(input_ids=torch.tensor([prompt], device=self.device))[0]
            self.context = [model.generation_config.decoder_start_token_id, *forced]

    def read_prompt(self, skipped: int, prefix: Setting) -> None:
        """`prefix` holds the cache of its first `skipped` tokens."""
        prefix = {name: value for name, value in prefix.items() if name != "position_ids"}
        output = self.forward([self.context[skipped:]], skipped, 1, prefix)
        self.first_scores = output.logits[0, -1].float().log_softmax(-1)
        keyword = "cache" if "cache" in self.takes else "past_key_values"  # it was renamed in transformers 5.27
        self.cache = {keyword: output[keyword]}
        self.cached = len(self.context)

    def score(self, choices: Sequence[Tokens], ends: list[int]) -> torch.Tensor:
        """Each choice's log-likelihood. Padding follows a choice, where it changes nothing before it."""
        width = max(map(len, choices))
        padded = [[*tokens, *[tokens[-1]] * (width - len(tokens))] for tokens in choices]
        cache = copy.deepcopy(self.cache)
        for each in cache.values():
            each.reorder_cache(torch.zeros(len(choices), dtype=torch.long))
        kept = width if self.cached else width + 1
        rows = [self.context[self.cached :] + tokens for tokens in padded]
        logits = self.forward(rows, self.cached, kept, cache).logits[:, -kept:]
        steps = logits.log_softmax(-1, dtype=torch.float32)  # [choices, kept, vocabulary]
        tokens = torch.tensor(padded, device=steps.device)
        lengths = torch.tensor([len(each) for each in choices], device=steps.device)[:, None]
        written = steps[:, :-1].gather(2, tokens[:, width + 1 - kept :, None])[..., 0]
        if self.cached:
            written = torch.cat([self.first_scores[tokens[:, :1]], written], 1)
        written.masked_fill_(torch.arange(width, device=steps.device) >= lengths, 0)
        ending = steps[..., ends].logsumexp(-1).gather(1, lengths + kept - width - 1)
        return written.sum(1) + ending[:, 0]

    def forward(self, rows: list[list[int]], start: int, kept: int, cache: Setting) -> Any:
        ids = torch.tensor(rows, device=self.device)
        if self.encoded is not None:
            encoded = (self.encoded.expand(len(rows), -1, -1),)
            return self.model(encoder_outputs=encoded, decoder_input_ids=ids, use_cache=True, **cache)
        positions = torch.arange(start, start + ids.shape[1], device=self.device).expand_as(ids)
        more = {
            name: value for name, value in (("position_ids", positions), ("logits_to_keep", kept)) if name in self.takes
        }
        mask = ids.new_ones(len(rows), start + ids.shape[1])
        return self.model(input_ids=ids, attention_mask=mask, use_cache=True, **more, **cache)
