"""Attention in which all rows of one prompt read a single copy of that prompt's keys and values."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

NAME = "grugkit_tree"


class Seating:
    """Seats a level's rows in a [prompts, width] grid, so that one attention call serves every prompt."""

    def __init__(self, prompts: Sequence[int], count: int) -> None:
        taken = [0] * count
        places = []
        for prompt in prompts:
            places.append(taken[prompt])
            taken[prompt] += 1
        self.count, self.width = count, max(taken)
        self.seats = np.array(prompts) * self.width + np.array(places)
        self._on: dict[torch.device, Tensor] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None) -> Tensor:
        """query [rows, heads, d], keys and values [prompts, key heads, slots, d] -> [rows, heads, d].

        Heads that share a key head become extra queries, so `mask` is [prompts, 1, width * sharing or 1, slots].
        """
        if query.device not in self._on:
            self._on[query.device] = torch.from_numpy(self.seats).to(query.device)
        seats, (_, heads, size), key_heads = self._on[query.device], query.shape, keys.shape[1]
        grid = query.new_zeros(self.count * self.width, heads, size).index_copy_(0, seats, query)
        grid = grid.view(self.count, self.width, key_heads, -1, size).transpose(1, 2).flatten(2, 3)
        output = torch.nn.functional.scaled_dot_product_attention(grid, keys, values, attn_mask=mask, scale=scale)
        output = output.unflatten(2, (self.width, -1)).transpose(1, 2).reshape(self.count * self.width, heads, -1)
        return output.index_select(0, seats)


class Rerouting:
    """Sends a model's attention to a function of ours, through transformers' attention interface."""

    def __init__(self, model: Any) -> None:
        self.configs = list(
            {id(part.config): part.config for part in model.modules() if hasattr(part, "config")}.values()
        )

    @contextlib.contextmanager
    def to(self, attend: Callable[..., tuple[Tensor, None]]) -> Iterator[None]:
        """For one forward call, in which transformers builds no masks."""
        before = [config._attn_implementation_internal for config in self.configs]
        transformers.AttentionInterface.register(NAME, attend)
        try:
            for config in self.configs:
                config._attn_implementation_internal = NAME
            yield
        finally:
            for config, implementation in zip(self.configs, before, strict=True):
                config._attn_implementation_internal = implementation
            transformers.AttentionInterface.register(NAME, None)  # or it would keep the keys and values alive
