"""Which forward pass suits a model, and what it costs in memory. A short trial decides, and no list of names."""

import logging
import weakref
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..serving.jobs import main_device
from . import hardware
from .kernels import Kernels
from .parcel import Parcel
from .pool import Pool
from .rows import DecoderRows, Seq2SeqRows, SharedEncoder
from .runner import Layout, Runner
from .schedule import Memory
from .tree import Forest, Tree

PROMPTS = ((41, 42, 43, 44), (41, 45, 46, 47, 48, 49))
STEPS = (([0, 0, 1], [50, 51, 52]), ([1, 2, 2], [53, 54, 55]))  # parents and tokens: rows fork, and one dies
TOLERANCE = {torch.float32: 1e-3}  # of the logits' spread; a 16-bit type rounds too much for more than a rough test
ROUGH = 0.25
USABLE = {"cuda": 0.8}  # of the free memory; the rest is for reading prompts and for attention's gathered keys


class Survey(NamedTuple):
    runner: type[Runner]
    layout: Layout
    vocabulary: int
    slot: Counter[torch.device]  # bytes
    row: Counter[torch.device]

    def memory(self) -> list[Memory]:
        """Each device that the model computes on, as it is now."""
        return [
            Memory(USABLE.get(device.type, 0.5) * hardware.free_bytes(device), self.slot[device], self.row[device])
            for device in self.slot | self.row
        ]


_known: weakref.WeakKeyDictionary[Any, dict[Any, Survey | None]] = weakref.WeakKeyDictionary()


def survey(model: Any) -> Survey | None:
    """The first forward pass that gives the model's own logits, or None."""
    known, key = _known.setdefault(model, {}), (model.device, model.dtype, model.config._attn_implementation)
    if key not in known:
        runners = (SharedEncoder, Seq2SeqRows) if model.config.is_encoder_decoder else (Pool, DecoderRows)
        known[key] = next(filter(None, (_tried(model, runner) for runner in runners)), None)
    return known[key]


def _tried(model: Any, kind: type[Runner]) -> Survey | None:
    try:
        return _trial(kind(model, Layout(), Kernels(model, pack=False)))
    except Exception as error:  # a model that was not made for this may fail in any way
        if hardware.is_out_of_memory(error):
            raise
        logging.getLogger(__name__).debug("%s does not suit the model", kind.__name__, exc_info=True)
        return None


@torch.no_grad()
def _trial(runner: Runner) -> Survey | None:
    prompts = PROMPTS if runner.manner.pads else [prompt[-4:] for prompt in PROMPTS]
    forest = Forest(runner.start)
    forest.plant([Tree(prompt, np.zeros(0)) for prompt in prompts])
    list(runner.read(prompts, ()))
    for parents, tokens in STEPS:
        level, _ = forest.level(np.array(parents), np.array(tokens))
        forest.grow(level)
        logits: Any = runner.step(level, Parcel())
    errors = []
    for tip in (0, 2):
        own = _plain_logits(runner, prompts[forest.tree_of[tip]], forest.written[tip].tolist())
        finite = own.isfinite()
        errors.append(float((logits[tip].float().cpu() - own)[finite].std() / own[finite].std()))
    if any(error > TOLERANCE.get(runner.model.dtype, ROUGH) for error in errors):
        return None
    slot: Counter[torch.device] = Counter()
    row = Counter({runner.device: logits.shape[1] * (3 * logits.itemsize + 4)})  # copies of its logits, and noise
    tokens_held, states = runner.held()
    for total, samples in ((slot, tokens_held), (row, states)):
        for sample in samples:
            total[sample.device] += sample.nbytes
    for device in {state.device for state in states}:  # a recurrent layer works on several copies of its state
        row[device] += 6 * max(state.nbytes for state in states)
    return Survey(type(runner), runner.layout, logits.shape[1], slot, row)


def _plain_logits(runner: Runner, prompt: tuple[int, ...], written: list[int]) -> Tensor:
    def tensor(ids: Any) -> Tensor:
        return torch.tensor([list(ids)], device=main_device(runner.model))

    if runner.start is None:
        ids = tensor([*prompt, *written])
        inputs = {"position_ids": tensor(range(ids.shape[1]))}
    else:
        ids, inputs = tensor(prompt), {"decoder_input_ids": tensor([runner.start, *written])}
    with runner.kernels.chosen():
        output = runner.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **inputs)
    return output.logits[0, -1].float().cpu()
