"""Attention in which many rows read a single copy of the keys and values that they share."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from .parcel import Parcel, Sent
from .slots import HIGH, LOW, POSITION, SLOT, Benches, alike

NAME = "grugkit_tree"
# In elements of gathered keys: the padding that is worth one more call of attention, and the most in one call.
WASTE, MOST = {"cuda": 1 << 24, "cpu": 1 << 16}, {"cuda": 1 << 27, "cpu": 1 << 20}


@dataclass(frozen=True)
class Reach:
    """Stands in for the mask that transformers would hand a layer."""

    window: int | None


class Softmax(NamedTuple):
    """What a layer asks of its attention."""

    scale: float | None
    cap: float | None = None
    sinks: Tensor | None = None  # [heads]


def attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, softmax: Softmax) -> Tensor:
    """query [benches, width, heads, d], keys and values [benches, key heads, slots, d] -> [benches * width, heads, d].

    Heads that share a key head become extra queries, so `mask` is [benches, 1, width * sharing or 1, slots].
    """
    (benches, width, heads, size), key_heads = query.shape, keys.shape[1]
    query = query.view(benches, width, key_heads, -1, size).transpose(1, 2).flatten(2, 3)
    if softmax.cap is None and softmax.sinks is None:
        output = torch.nn.functional.scaled_dot_product_attention(query, keys, values, mask, scale=softmax.scale)
    else:
        scores = query @ keys.mT * (softmax.scale or size**-0.5)
        scores = (scores if softmax.cap is None else (scores / softmax.cap).tanh() * softmax.cap) + mask
        if softmax.sinks is not None:
            sinks = softmax.sinks.view(1, key_heads, -1, 1).repeat(benches, 1, width, 1)
            scores = torch.cat([scores, sinks.to(scores.dtype)], dim=-1)
        output = scores.softmax(-1, dtype=torch.float32)[..., : keys.shape[2]].to(values.dtype) @ values
    return output.unflatten(2, (width, -1)).transpose(1, 2).reshape(benches * width, heads, -1)


def seated(widths: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The query in each seat, [benches, widest], and whether it belongs there. A spare seat repeats its neighbour."""
    seats = np.arange(widths.max())
    return starts[:, None] + np.minimum(seats, widths[:, None] - 1), seats < widths[:, None]


class Seating:
    """One forward call's queries on their benches. Benches of like size attend in one call."""

    def __init__(
        self, parcel: Parcel, table: np.ndarray, benches: Benches, queries: np.ndarray, key_size: int, kind: str
    ) -> None:
        """`table` is that of `Slots`; `queries` holds each query's place in the input, row and position."""
        unseen = [[table[SLOT, benches.entries[0]]], [0], [0], [0]]  # padding must be a slot that has been written
        self.table = parcel.add(np.hstack([table, np.array(unseen, np.int32)]))
        first_query, first_entry = (counts.cumsum() - counts for counts in (benches.widths, benches.sizes))
        self.groups: list[tuple[Sent, Sent]] = []
        seat_of, seats = np.empty(queries.shape[1], int), 0
        waste, most = (limit.get(kind, limit["cpu"]) // key_size for limit in (WASTE, MOST))
        for group in alike(benches.sizes, waste, most):
            who, belongs = seated(benches.widths[group], first_query[group])
            seat_of[queries[0, who[belongs]]] = seats + np.flatnonzero(belongs)
            seats += who.size
            columns = np.full((len(group), -(-benches.sizes[group[0]] // 16) * 16), table.shape[1], np.int32)
            for row, start, size in zip(
                columns, first_entry[group].tolist(), benches.sizes[group].tolist(), strict=True
            ):
                row[:size] = benches.entries[start : start + size]
            self.groups.append((parcel.add(queries[:, who]), parcel.add(columns)))
        self.seat_of = parcel.add(seat_of)
        self._prepared: dict[Any, tuple[Tensor, list[tuple[Tensor, Tensor, Tensor]]]] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, reach: Reach, softmax: Softmax) -> Tensor:
        """query [queries, heads, d], keys and values [all slots, key heads, d] -> [queries, heads, d]."""
        key = (query.device, query.dtype, reach.window, query.shape[1] // keys.shape[1])
        if key not in self._prepared:  # layers differ, and a sharded model has several devices
            self._prepared[key] = self.seat_of(query.device), [self._prepare(a, b, *key) for a, b in self.groups]
        seat_of, groups = self._prepared[key]
        outputs = []
        for places, slots, mask in groups:
            own, seen_keys, seen_values = (
                whole.index_select(0, picks).unflatten(0, (len(mask), -1))
                for whole, picks in ((query, places), (keys, slots), (values, slots))
            )
            outputs.append(attend(own, seen_keys.transpose(1, 2), seen_values.transpose(1, 2), mask, softmax))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, seat_of)

    def _prepare(
        self, queries: Sent, columns: Sent, device: torch.device, dtype: torch.dtype, window: int | None, sharing: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        (places, row, position), picks = queries(device)[..., None], columns(device)
        seen = self.table(device).index_select(1, picks.flatten()).view(4, len(picks), 1, -1)
        hidden = (row < seen[LOW]) | (row >= seen[HIGH]) | (seen[POSITION] > position)
        if window:
            hidden |= seen[POSITION] <= position - window
        mask = torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, -torch.inf)
        mask = mask[:, None, :, None].expand(-1, -1, -1, sharing, -1).flatten(2, 3)
        return places.flatten(), seen[SLOT].flatten(), mask


class Rerouting:
    """Sends a model's attention to a function of ours, through transformers' attention interface."""

    def __init__(self, model: Any) -> None:
        parts = (part.config for part in model.modules() if hasattr(part, "config"))
        self.configs = list({id(config): config for config in parts}.values())
        transformers.AttentionMaskInterface.register(NAME, _reach)

    @contextlib.contextmanager
    def to(self, attend: Callable[..., tuple[Tensor, None]]) -> Iterator[None]:
        """For one forward call, in which a layer gets a `Reach` in place of its mask."""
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


def _reach(local_size: int | None = None, **_: Any) -> Reach:
    return Reach(local_size)
