"""The state of recurrent layers: one for each row, which stays where it is unless the row forks."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import transformers
from torch import Tensor

from .parcel import Parcel, Sent


class StatesOnly(transformers.DynamicCache):
    """A cache that leaves keys and values to the pool."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def holders(cache: Any) -> Iterator[tuple[dict[int, Tensor], int]]:
    """Each of a cache's states, as the dict that holds it and its key there."""
    for layer in cache.layers:
        for held in (getattr(layer, "conv_states", {}), getattr(layer, "recurrent_states", {})):
            yield from ((held, key) for key, state in held.items() if state is not None)


def with_room(store: Tensor | None, like: Tensor, needed: int, planned: int) -> Tensor:
    """`store`, or if it is too short a longer one with its contents: as long as `planned`, if that is enough."""
    if store is not None and len(store) >= needed:
        return store
    longer = like.new_empty(planned if planned >= needed else needed + needed // 4, *like.shape[1:])
    if store is not None:
        longer[: len(store)] = store
    return longer


class States:
    """The model sees the rows in the order of their places, which are always the first of each store."""

    def __init__(self) -> None:
        self.cache: Any = None  # one that has read a prompt, and so continues from what it is given
        self.stores: dict[int, Tensor] = {}  # each [places, ...]
        self.place_of = np.zeros(0, int)

    def add(self, cache: Any, planned: int) -> None:
        """Take in a cache of one row."""
        place = len(self.place_of)
        self.cache, self.place_of = cache, np.append(self.place_of, place)
        for number, (held, key) in enumerate(holders(cache)):
            self.stores[number] = with_room(self.stores.get(number), held[key], place + 1, planned)
            self.stores[number][place : place + 1] = held[key]

    def plan(self, parents: np.ndarray, parcel: Parcel) -> Sent | None:
        """A first child takes its parent's place, and the others fill the gaps. Gives the copies that this takes."""
        sources = self.place_of[parents]
        moves = (np.diff(parents, prepend=-1) == 0) | (sources >= len(parents))
        self.place_of = sources.copy()
        self.place_of[moves] = np.setdiff1d(np.arange(len(parents)), sources[~moves])
        return parcel.add([sources[moves], self.place_of[moves]]) if moves.any() else None

    def arranged(self, copies: Sent | None, planned: int) -> Any:
        """The cache for a step. Layers write their new state over the old."""
        rows = len(self.place_of)
        for number, (held, key) in enumerate(holders(self.cache)):
            store = self.stores[number] = with_room(self.stores[number], held[key], rows, planned)
            if copies:
                sources, targets = copies(store.device)
                store.index_copy_(0, targets, store.index_select(0, sources))
            held[key] = store[:rows]
        return self.cache
