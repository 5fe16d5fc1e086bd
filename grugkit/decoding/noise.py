"""Sampling as seeded `generate` does, for many settings at once."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .tree import Tree


class Noise:
    """The randomness of seeded `generate`, a stream for each seed of each tree.

    `torch.multinomial` takes the argmax of probabilities over exponential noise. Drawing that noise once a step
    lets every setting with the same seed share it, and each still gets the token that it would get alone.
    """

    def __init__(self, seeds: Sequence[int | None], device: torch.device) -> None:
        self.seeds = seeds
        self.device = device
        self.stream_of = np.zeros(len(seeds), int)  # for each job
        self.streams: dict[int, torch.Generator] = {}
        self._numbers = itertools.count()

    def start(self, tree: Tree) -> None:
        stream_by_seed: dict[int, int] = {}
        for job in tree.jobs.tolist():
            seed = self.seeds[job]
            if seed is None:
                continue
            if seed not in stream_by_seed:
                stream_by_seed[seed] = next(self._numbers)
                self.streams[stream_by_seed[seed]] = torch.Generator(self.device).manual_seed(seed)
            self.stream_of[job] = stream_by_seed[seed]

    def draw(self, streams: np.ndarray, vocabulary: int) -> Tensor:
        """The next noise of these streams. All others have ended."""
        self.streams = {stream: self.streams[stream] for stream in streams.tolist()}
        noise = torch.empty(len(streams), vocabulary, device=self.device)
        for row, generator in zip(noise, self.streams.values(), strict=True):
            row.exponential_(generator=generator)
        return noise


@functools.cache
def noise_matches_multinomial(device: torch.device) -> bool:
    """Whether this device's `torch.multinomial` works the way that `Noise` relies on."""
    if device.type == "meta":  # the workers will ask again, of their own devices
        return True
    probabilities = torch.full((1, 1000), 1e-3, device=device)
    ours = torch.Generator(device).manual_seed(0)
    theirs = torch.Generator(device).manual_seed(0)
    for _ in range(4):
        noise = torch.empty(1000, device=device).exponential_(generator=ours)
        if (probabilities / noise).argmax() != torch.multinomial(probabilities, 1, generator=theirs):
            return False
    return True


def random_sample(device: torch.device) -> list[float]:
    """Some of a seed's noise. A GPU deals it out to its cores, so two kinds of GPU differ only far into it."""
    generator = torch.Generator(device).manual_seed(0)
    draws = [torch.empty(1 << 18, device=device).exponential_(generator=generator) for _ in range(2)]
    return torch.cat(draws)[:: 1 << 13].cpu().round(decimals=3).tolist()
