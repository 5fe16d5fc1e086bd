"""The state of recurrent layers. Each row has one, which is copied only when the row forks."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import transformers
from torch import Tensor

from .transfer import TransferBuffer, Upload


class StatesOnly(transformers.DynamicCache):
    """A cache that leaves keys and values to the KV cache."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def state_entries(cache: Any) -> Iterator[tuple[dict[int, Tensor], int]]:
    """Each of a cache's states, as the dict that holds it and its key there."""
    for layer in cache.layers:
        for states in (getattr(layer, "conv_states", {}), getattr(layer, "recurrent_states", {})):
            for key, state in states.items():
                if state is not None:
                    yield states, key


def with_capacity(store: Tensor | None, like: Tensor, needed: int, planned: int) -> Tensor:
    """`store`, or if it is too short a longer one with its contents: as long as `planned`, if that is enough."""
    if store is not None and len(store) >= needed:
        return store
    length = planned if planned >= needed else needed + needed // 4
    longer = like.new_empty(length, *like.shape[1:])
    if store is not None:
        longer[: len(store)] = store
    return longer


class States:
    """The states of n rows fill the first n entries of each store. The model gets the rows in that order."""

    def __init__(self) -> None:
        self.cache: Any = None  # one that has been through a prefill, and so continues from the states that it is given
        self.stores: dict[int, Tensor] = {}  # each [entries, ...]
        self.entry_of = np.zeros(0, int)  # [rows]

    def add(self, cache: Any, planned: int) -> None:
        """Append the states of a cache that has one row."""
        entry = len(self.entry_of)
        self.cache = cache
        self.entry_of = np.append(self.entry_of, entry)
        for number, (states, key) in enumerate(state_entries(cache)):
            self.stores[number] = with_capacity(self.stores.get(number), states[key], entry + 1, planned)
            self.stores[number][entry : entry + 1] = states[key]

    def plan_copies(self, parents: np.ndarray, buffer: TransferBuffer) -> Upload | None:
        """A first child takes its parent's entry, and other rows fill the gaps. Returns any sources and targets."""
        sources = self.entry_of[parents]
        is_later_child = np.diff(parents, prepend=-1) == 0
        moves = is_later_child | (sources >= len(parents))
        self.entry_of = sources.copy()
        self.entry_of[moves] = np.setdiff1d(np.arange(len(parents)), sources[~moves])
        if not moves.any():
            return None
        return buffer.add([sources[moves], self.entry_of[moves]])

    def cache_for_step(self, copies: Upload | None, planned: int) -> Any:
        """Make the copies, and point the cache at the stores. Layers write their new state over the old."""
        rows = len(self.entry_of)
        for number, (states, key) in enumerate(state_entries(self.cache)):
            store = with_capacity(self.stores[number], states[key], rows, planned)
            self.stores[number] = store
            if copies:
                sources, targets = copies(store.device)
                store.index_copy_(0, targets, store.index_select(0, sources))
            states[key] = store[:rows]
        return self.cache
