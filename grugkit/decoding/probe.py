"""Which runner suits a model, and what it holds for each token. Real forward calls decide, not a list of names."""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..serving.handler_features.speedups import tolerance
from . import hardware
from .cache_rows import DecoderRows
from .kernels import Kernels
from .kv_cache import KVCache
from .prefixes import Prefixes
from .runner import AttentionLayout, ModelRunner
from .self_check import Sample, agrees
from .seq2seq import Seq2SeqRows, SharedEncoder
from .transfer import TransferBuffer
from .tree import Forest, Tree

PROMPTS = ((41, 42, 43, 44, 45, 46, 47, 48, 49), (41, 45, 46, 47))
SHARING = ((41, 42, 43, 44, 45, 46, 47, 48), (41, 42, 43, 44, 45, 46, 49, 50))
STEPS = (([0, 0, 1], [50, 51, 52]), ([1, 2, 2], [53, 54, 55]))  # parents and tokens: rows fork, and one ends
WAYS: dict[type[ModelRunner], str] = {
    KVCache: "with one cache for all sequences",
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
    warm_ups: dict[Any, Any]  # what `memory` has measured


class Trial(NamedTuple):
    result: ProbeResult | None  # for the first runner that gives the model's own logits
    failures: list[str]  # of those that were tried before it


_trials: weakref.WeakKeyDictionary[Any, dict[Any, Trial]] = weakref.WeakKeyDictionary()


def try_runners(model: Any) -> Trial:
    """Try the runners on a model, once, and keep the result."""
    trials = _trials.setdefault(model, {})
    state = (model.device, model.dtype, getattr(model.config, "_attn_implementation", None))
    if state not in trials:
        trials[state] = _first_that_works(model)
    return trials[state]


def _first_that_works(model: Any) -> Trial:
    runner_types = (SharedEncoder, Seq2SeqRows) if model.config.is_encoder_decoder else (KVCache, DecoderRows)
    failures: list[str] = []
    for runner_type in runner_types:
        try:
            runner = runner_type(model, AttentionLayout(), Kernels(model), PROMPTS)
            result = _probe(runner)
            if result:
                failures += _probe_extras(runner)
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
    steps = torch.cat([part for part in runner.prefill(prompts, ()) if part is not None])[:, None]
    for parents, tokens in STEPS:
        level, _ = forest.next_level(np.array(parents), np.array(tokens))
        forest.advance(level)
        logits: Any = runner.decode(level, TransferBuffer())
        steps = torch.cat([steps[parents], logits[:, None]], 1)  # [rows, steps, vocabulary]

    samples = [Sample(prompts[forest.tree_of[row]], forest.generated[row].tolist(), steps[row]) for row in (0, 2)]
    if not agrees(runner, samples):
        return None
    return _measure(runner, logits)


def _probe_extras(runner: ModelRunner) -> list[str]:
    """Settle what the runner can do without, but is quicker with. Returns why it has to."""
    layout = runner.layout
    if isinstance(runner, KVCache) and runner.states:
        layout.resumes_states = True
        layout.resumes_states = _passes(_resumes_states, runner)
        if not layout.resumes_states:
            return [
                "its recurrent layers failed a trial of going on from a shared prefix, so each prompt is read whole"
            ]
    if isinstance(runner, Seq2SeqRows):
        layout.pads_decoder = _passes(_pads_decoder, runner)
        if not layout.pads_decoder:
            return ["it failed a trial of rows at different depths, so each batch ends before the next begins"]
    return []


def _passes(trial: Callable[[Any], bool], runner: ModelRunner) -> bool:
    try:
        with torch.no_grad():
            return trial(runner)
    except Exception as error:
        if hardware.is_out_of_memory(error):
            raise
        return False


def _resumes_states(probed: KVCache) -> bool:
    """Whether the runner can go on from a prefix's states. In 16 bits, the logits alone could hide a lost one."""
    resumed, whole = (KVCache(probed.model, probed.layout, probed.kernels, SHARING) for _ in range(2))
    resumed.prefixes = Prefixes(SHARING, min_tokens=1)
    *_, logits = resumed.prefill(SHARING, ())
    list(whole.prefill(SHARING, ()))
    assert resumed.states and whole.states and logits is not None
    for number, store in whole.states.stores.items():
        expected = store[1].float()
        if not (resumed.states.stores[number][1] - expected).norm() <= tolerance(probed.model) * expected.norm():
            return False
    return agrees(probed, [Sample(SHARING[1], [], logits)])


def _pads_decoder(probed: Seq2SeqRows) -> bool:
    """Whether padding is harmless, when a second prompt joins the first some tokens in."""
    runner = type(probed)(probed.model, probed.layout, probed.kernels, PROMPTS)
    forest = Forest(runner.start_token)
    tokens = (50, 51, 52)
    of_the_last_row = []
    for prompt in PROMPTS:
        forest.add_trees([Tree(prompt, np.zeros(0))])
        list(runner.prefill([prompt], ()))
        for token in tokens:
            level, _ = forest.next_level(np.arange(len(forest)), np.full(len(forest), token))
            forest.advance(level)
            logits: Any = runner.decode(level, TransferBuffer())
            of_the_last_row.append(logits[-1])
    return agrees(runner, [Sample(PROMPTS[1], tokens, torch.stack(of_the_last_row[-len(tokens) :]))])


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
    return ProbeResult(type(runner), runner.layout, vocab_size, slot_bytes, row_bytes, {})
