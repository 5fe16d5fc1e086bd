"""Which runner suits a model, and the memory that it needs. A few real forward calls decide, not a list of names."""

import weakref
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import hardware
from .cache_rows import DecoderRows, Seq2SeqRows, SharedEncoder
from .kernels import Kernels
from .pool import Pool
from .runner import AttentionLayout, ModelRunner, TokenIds
from .scheduler import Memory
from .transfer import TransferBuffer
from .tree import Forest, Tree

PROMPTS = ((41, 42, 43, 44), (41, 45, 46, 47, 48, 49))
STEPS = (([0, 0, 1], [50, 51, 52]), ([1, 2, 2], [53, 54, 55]))  # parents and tokens: rows fork, and one ends
# The error that is accepted, as a share of the logits' standard deviation.
FLOAT32_TOLERANCE = 1e-3
HALF_TOLERANCE = 0.25
USABLE = {"cuda": 0.8}  # of the free memory; the rest is for prefills and for attention's gathered keys
USABLE_ELSEWHERE = 0.5
WAYS: dict[type[ModelRunner], str] = {
    Pool: "with one cache for all sequences",
    DecoderRows: "with a cache for each sequence",
    SharedEncoder: "with each input's encoder states shared",
    Seq2SeqRows: "with encoder states for each sequence",
}
STATE_COPIES = 6  # that a recurrent layer works on


class ProbeResult(NamedTuple):
    runner: type[ModelRunner]
    layout: AttentionLayout
    vocab_size: int
    slot_bytes: Counter[torch.device]
    row_bytes: Counter[torch.device]

    def memory(self) -> list[Memory]:
        """Each device that the model computes on, as it is now."""
        devices = []
        for device in self.slot_bytes | self.row_bytes:
            free = USABLE.get(device.type, USABLE_ELSEWHERE) * hardware.free_bytes(device)
            devices.append(Memory(free, self.slot_bytes[device], self.row_bytes[device]))
        return devices


class Trial(NamedTuple):
    result: ProbeResult | None  # for the first runner that gives the model's own logits
    failures: list[str]  # of those that were tried before it


_trials: weakref.WeakKeyDictionary[Any, dict[Any, Trial]] = weakref.WeakKeyDictionary()


def try_runners(model: Any) -> Trial:
    """A model is tried once."""
    trials = _trials.setdefault(model, {})
    state = (model.device, model.dtype, getattr(model.config, "_attn_implementation", None))
    if state not in trials:
        trials[state] = _first_that_works(model)
    return trials[state]


def _first_that_works(model: Any) -> Trial:
    runner_types = (SharedEncoder, Seq2SeqRows) if model.config.is_encoder_decoder else (Pool, DecoderRows)
    failures: list[str] = []
    for runner_type in runner_types:
        try:
            result = _probe(runner_type(model, AttentionLayout(), Kernels(model, pack=False)))
            if result:
                return Trial(result, failures)
            cause = "gave other logits than the model's own"
        except Exception as error:  # a model that was not made for this may fail in any way
            if hardware.is_out_of_memory(error):
                raise
            cause = f"failed ({type(error).__name__}: {error!s:.150})"
        failures.append(f"a trial {WAYS[runner_type]} {cause}")
    return Trial(None, failures)


@torch.no_grad()
def _probe(runner: ModelRunner) -> ProbeResult | None:
    prompts = PROMPTS if runner.capabilities.pads else [prompt[-4:] for prompt in PROMPTS]
    forest = Forest(runner.start_token)
    forest.add_trees([Tree(prompt, np.zeros(0)) for prompt in prompts])
    list(runner.prefill(prompts, ()))
    for parents, tokens in STEPS:
        level, _ = forest.next_level(np.array(parents), np.array(tokens))
        forest.advance(level)
        logits: Any = runner.decode(level, TransferBuffer())

    tolerance = FLOAT32_TOLERANCE if runner.model.dtype == torch.float32 else HALF_TOLERANCE
    for row in (0, 2):
        expected = _uncached_logits(runner, prompts[forest.tree_of[row]], forest.generated[row].tolist())
        finite = expected.isfinite()
        error = logits[row].float().cpu() - expected
        if error[finite].std() / expected[finite].std() > tolerance:
            return None
    return _measure(runner, logits)


def _measure(runner: ModelRunner, logits: Tensor) -> ProbeResult:
    vocab_size = logits.shape[1]
    token_tensors, states = runner.memory_samples()
    slot_bytes: Counter[torch.device] = Counter()
    for tensor in token_tensors:
        slot_bytes[tensor.device] += tensor.nbytes
    row_bytes = Counter({runner.device: vocab_size * (3 * logits.itemsize + 4)})  # copies of its logits, and noise
    for state in states:
        row_bytes[state.device] += state.nbytes
    for device in {state.device for state in states}:
        row_bytes[device] += STATE_COPIES * max(state.nbytes for state in states)
    return ProbeResult(type(runner), runner.layout, vocab_size, slot_bytes, row_bytes)


def _uncached_logits(runner: ModelRunner, prompt: TokenIds, generated: list[int]) -> Tensor:
    def tensor(ids: Any) -> Tensor:
        return torch.tensor([list(ids)], device=runner.device)

    if runner.start_token is None:
        ids = tensor([*prompt, *generated])
        inputs = {"position_ids": tensor(range(ids.shape[1]))}
    else:
        ids = tensor(prompt)
        inputs = {"decoder_input_ids": tensor([runner.start_token, *generated])}
    with runner.kernels.applied():
        output = runner.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **inputs)
    return output.logits[0, -1].float().cpu()
