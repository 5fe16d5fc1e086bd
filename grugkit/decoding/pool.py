"""The forward pass with one copy of each key and value, in a pool of slots for each attention layer."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from .attention import Reach, Rerouting, Seating, Softmax
from .kernels import Kernels
from .parcel import Parcel
from .runner import Layout, Runner, Unsuited
from .schedule import Manner
from .slots import SLOT, Benches, Slots
from .states import States, StatesOnly, with_room
from .tree import Level

READ_AT_ONCE = {"cuda": 4096, "cpu": 512}  # prompt tokens in a forward call
READERS_A_BENCH = 128
QUERIES_A_BENCH = {"cuda": 64, "cpu": 24}  # rows times the heads that share a key head
KNOWN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttention")
KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}


class Piece(NamedTuple):
    """A stretch of a prompt that is read on one bench."""

    row: int
    prompt: tuple[int, ...]
    columns: np.ndarray  # of `Slots.table`, for the whole prompt
    start: int
    stop: int


class Pool(Runner):
    manner = Manner(rolls=True)

    def __init__(self, model: Any, layout: Layout, kernels: Kernels) -> None:
        super().__init__(model, layout, kernels)
        config = model.config.get_text_config(decoder=True)
        cached = transformers.DynamicCache(config=model.config).layers
        layers = {type(layer).__name__ for layer in cached}
        self.unmasked = {getattr(layer, "sliding_window", None) for layer in cached} - {None}  # windows yet to be seen
        # Chunks and Llama 4's temperature matter only far into a text, so no short trial would show them.
        by_cache_length = getattr(config, "attention_chunk_size", None) or getattr(config, "floor_scale", None)
        if by_cache_length or not all(name.startswith(KNOWN_LAYERS) for name in layers):
            raise Unsuited
        self.attention, self.slots = Rerouting(model), Slots()
        self.states = States() if any(name.startswith("LinearAttention") for name in layers) else None
        self.pools: dict[int, list[Tensor]] = {}  # keys and values [slots, key heads, d], by call of attention
        self.owners: dict[tuple[int, torch.device], int] = {}
        self.caps = config._attn_implementation != "sdpa"  # which leaves out a soft cap
        self.kind = "cuda" if self.device.type == "cuda" else "cpu"
        self.sharing = 1

    def slots_in_use(self, parents: np.ndarray | None = None) -> int:
        return len(self.slots) if parents is None else self.slots.needed_for(parents)

    def held(self) -> tuple[list[Tensor], list[Tensor]]:
        states = self.states.stores.values() if self.states else ()
        return [pool[0] for pair in self.pools.values() for pool in pair], [store[0] for store in states]

    def read(self, prompts: Sequence[tuple[int, ...]], last: tuple[int, ...]) -> Iterator[Tensor | None]:
        """Prompts are read end to end, with no padding. A recurrent state needs each one whole and by itself."""
        shared = [
            0 if self.states else len(os.path.commonprefix([before, prompt[:-1]]))  # type: ignore[type-var]
            for before, prompt in zip([last, *prompts], prompts, strict=False)
        ]
        first_row, most = self.slots.rows, min(READ_AT_ONCE[self.kind], max(self.limits.slots, READERS_A_BENCH))
        paths = self.slots.plant([len(prompt) for prompt in prompts], shared)
        pieces: list[Piece] = []
        for row, (prompt, columns, start) in enumerate(zip(prompts, paths, shared, strict=True), first_row):
            for begin in range(start, len(prompt), READERS_A_BENCH):
                pieces.append(Piece(row, prompt, columns, begin, min(begin + READERS_A_BENCH, len(prompt))))
                whole, size = pieces[-1].stop == len(prompt), sum(piece.stop - piece.start for piece in pieces)
                if whole if self.states else size >= most:
                    yield self._read(pieces)
                    pieces = []
        if pieces:
            yield self._read(pieces)

    def _read(self, pieces: list[Piece]) -> Tensor | None:
        widths = np.array([piece.stop - piece.start for piece in pieces])
        seen = [piece.columns[: piece.stop] for piece in pieces]
        benches = Benches(widths, np.array([len(columns) for columns in seen]), np.concatenate(seen))
        positions = np.concatenate([np.arange(piece.start, piece.stop) for piece in pieces])
        queries = np.array([np.arange(len(positions)), np.repeat([piece.row for piece in pieces], widths), positions])
        slots = self.slots.table[SLOT, np.concatenate([piece.columns[piece.start : piece.stop] for piece in pieces])]
        tokens = [token for piece in pieces for token in piece.prompt[piece.start : piece.stop]]
        # A list, since accelerate would move a tensor to the first card, and the last one uses it.
        ends = [
            int(end) - 1 for end, piece in zip(widths.cumsum(), pieces, strict=True) if piece.stop == len(piece.prompt)
        ]
        cache = StatesOnly(config=self.model.config) if self.states else None
        inputs = np.array([tokens, positions, slots])[:, None]
        logits = self._forward(Parcel(), inputs, benches, queries, lambda: cache, ends or [0])[0]
        if self.states:
            self.states.add(cache, self.limits.rows)
        return None if not ends else logits if "logits_to_keep" in self.takes else logits[ends]

    def step(self, level: Level, parcel: Parcel) -> Tensor | None:
        slots, states, rows = self.slots.grow(level.parents, level.positions), self.states, np.arange(len(level.tokens))
        copies = states.plan(level.parents, parcel) if states else None
        if not len(rows):
            return None
        places = states.place_of if states else rows
        inputs = np.empty((3, len(rows), 1), int)
        inputs[:, places, 0] = level.tokens, level.positions, slots
        benches = self.slots.benches(level.trees, max(QUERIES_A_BENCH[self.kind] // self.sharing, 8))
        queries, in_order = np.array([places, rows, level.positions]), parcel.add(places)
        logits = self._forward(
            parcel, inputs, benches, queries, lambda: states and states.arranged(copies, self.limits.rows)
        )
        return logits[:, -1].index_select(0, in_order(logits.device)) if states else logits[:, -1]

    def _forward(
        self, parcel: Parcel, inputs: np.ndarray, benches: Benches, queries: np.ndarray, cache: Any, keep: Any = None
    ) -> Tensor:
        """`inputs` holds tokens, positions and slots. `cache()` is called once the parcel is complete."""
        self.seating = Seating(parcel, self.slots.table, benches, queries, self.layout.key_size, self.kind)
        self.inputs, self.calls = parcel.add(inputs), 0
        self.first_keys: list[Tensor] = []
        self.positions += queries.shape[1]
        ids, positions, _ = self.inputs(self.device)
        # With neither a mask nor a cache, transformers would search the ids and positions, and wait for the device.
        unused = {} if self.states else {"attention_mask": torch.ones_like(ids), "use_cache": False}
        with self.attention.to(self._attend):
            logits = self._call(cache(), keep, input_ids=ids, position_ids=positions, **unused).logits
        if not self.calls or self.unmasked:  # a window that only the cache keeps is not the same as a mask
            raise Unsuited
        return logits

    def _attend(self, module: Any, query: Tensor, keys: Tensor, values: Tensor, reach: Any, **asked: Any) -> Any:
        """Write the new keys and values to their slots, and attend. All are [batch, heads, length, d]."""
        number, self.calls = self.calls, self.calls + 1
        if number == len(self.layout.sources):
            self._learn(keys, values, reach, asked)
        shape, self.sharing = (query.shape[0], query.shape[2], query.shape[1], -1), query.shape[1] // keys.shape[1]
        query, keys, values = (part.transpose(1, 2).flatten(0, 1) for part in (query, keys, values))
        # Layers that share keys have one pool on each of their devices.
        source = self.owners.setdefault((self.layout.sources[number], query.device), number)
        if source == number:
            stores, slots = self.pools.get(number, (None, None)), self.inputs(query.device)[2].flatten()
            self.pools[number] = [
                with_room(store, new, self.slots.reach, self.limits.slots).index_copy_(0, slots, new)
                for store, new in zip(stores, (keys, values), strict=True)
            ]
        self.unmasked.discard(reach.window)
        softmax = Softmax(asked.get("scaling"), asked.get("softcap") if self.caps else None, asked.get("s_aux"))
        keys, values = self.pools[source]
        return self.seating.attend(query, keys, values, reach, softmax).view(shape), None

    def _learn(self, keys: Tensor, values: Tensor, reach: Any, asked: dict[str, Any]) -> None:
        """In the model's first forward call: refuse what the pool cannot do, and find the layers that share keys."""
        tensors = {name for name, value in asked.items() if isinstance(value, Tensor)}
        if not isinstance(reach, Reach) or tensors - KNOWN_TENSORS or asked.get("is_causal") is False:
            raise Unsuited
        self.first_keys.append(own := torch.cat([keys.flatten(), values.flatten()]).cpu())
        self.layout.sources.append(
            next((n for n, other in enumerate(self.first_keys) if own.equal(other)), self.calls - 1)
        )
        self.layout.key_size = max(self.layout.key_size, keys.shape[1] * keys.shape[3])
