"""How much of each device a batch may fill with its KV cache and its rows."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch

from . import hardware
from .probe import ProbeResult
from .runner import ModelRunner, TokenIds
from .scheduler import MIN_PREFILL, Limits, Memory

USABLE = {"cuda": 0.8, "mps": 0.6, "cpu": 0.5}  # of the free memory, where no warm-up measured a forward call
USABLE_BESIDE_THE_PEAK = 0.92  # the rest is for keys that attention gathers, and for gaps between allocations
PEAK_MARGIN = 2  # a warm-up stands for calls of up to about twice its size
NewRunner = Callable[[Sequence[TokenIds]], ModelRunner]


def plan_memory(
    probed: ProbeResult, new_runner: NewRunner, prompts: Sequence[TokenIds], prefill: int
) -> tuple[dict[torch.device, Memory], int]:
    """Each device that the model computes on, and how many prompt tokens to read in a call: `prefill`, if they fit."""
    devices = list(probed.slot_bytes | probed.row_bytes)
    gpus = [device for device in devices if hardware.tells_its_peak(device)]
    free = {device: hardware.free_bytes(device) for device in devices}
    peak: Counter[torch.device] = Counter()
    tokens = 1
    while gpus:
        warm_up = _warm_up_prompts(prompts, prefill, probed.runner.splits_prompts)
        tokens = sum(map(len, warm_up))
        size = (len(warm_up).bit_length(), tokens.bit_length())
        if size not in probed.warm_ups:
            probed.warm_ups[size] = hardware.unless_out_of_memory(_peak_of, new_runner, warm_up, gpus)
        measured = probed.warm_ups[size]
        if measured is None:  # which need not be so the next time
            del probed.warm_ups[size]
        fits = measured is not None and all(PEAK_MARGIN * measured[gpu] <= free[gpu] / 2 for gpu in gpus)
        if fits or min(prefill, tokens) <= MIN_PREFILL or tokens > prefill:
            peak = measured or peak
            break
        prefill = max(tokens // 2, MIN_PREFILL)

    memory = {}
    for device in devices:
        usable = hardware.for_device(USABLE, device) * free[device]
        if device in gpus:
            usable = USABLE_BESIDE_THE_PEAK * max(free[device] - PEAK_MARGIN * peak[device], free[device] / 4)
        row = probed.row_bytes[device] + peak[device] // tokens
        memory[device] = Memory(usable, probed.slot_bytes[device], row)
    return memory, prefill


def _warm_up_prompts(prompts: Sequence[TokenIds], prefill: int, splits_prompts: bool) -> list[TokenIds]:
    """As many of the longest prompt as one call would read. Their first tokens differ, so that they share nothing."""
    longest = max(prompts, key=len)
    if splits_prompts:
        longest = longest[:prefill]
    count = min(len(set(prompts)), max(prefill // len(longest), 1))
    return [(41 + number % 2, *longest[1:]) for number in range(count)]


def _peak_of(new_runner: NewRunner, prompts: Sequence[TokenIds], gpus: Sequence[torch.device]) -> Counter[torch.device]:
    """The bytes that one call takes for a while, beyond the keys and values that it leaves."""
    runner = new_runner(prompts)
    tokens = sum(map(len, prompts))
    runner.limits = Limits(rows=1, slots=tokens, prefill=tokens)
    for gpu in gpus:
        torch.cuda.reset_peak_memory_stats(gpu)
    next(runner.prefill(prompts, ()))
    return Counter({gpu: torch.cuda.max_memory_allocated(gpu) - torch.cuda.memory_allocated(gpu) for gpu in gpus})
