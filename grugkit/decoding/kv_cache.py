"""The runner with one KV cache for all rows: each token's keys and values lie once, in a slot of each layer."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from .attention import AttentionOptions, AttentionOverride, AttentionPlan, MaskSpec
from .hardware import for_device
from .kernels import Kernels
from .prefixes import Prefixes
from .runner import AttentionLayout, ModelRunner, TokenIds, UnsupportedModel
from .scheduler import Capabilities
from .slots import SLOT, QueryBlocks, Slots
from .states import States, StatesOnly, with_capacity
from .transfer import TransferBuffer
from .tree import Level, common_length

PREFILL_TOKENS = {"cuda": 4096, "mps": 2048, "cpu": 512}  # in a forward call
PREFILL_BLOCK = 128  # prompt tokens in a query block
DECODE_BLOCK = {"cuda": 64, "mps": 64, "cpu": 24}  # rows in a query block, times the heads that share a key head
KNOWN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttention")
KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}


class Chunk(NamedTuple):
    """The tokens from `start` to `stop` of one prompt."""

    row: int
    prompt: TokenIds
    columns: np.ndarray  # of `Slots.table`, for the whole prompt
    start: int
    stop: int

    def in_blocks(self) -> list["Chunk"]:
        """Chunks that are each one query block."""
        starts = range(self.start, self.stop, PREFILL_BLOCK)
        return [self._replace(start=start, stop=min(start + PREFILL_BLOCK, self.stop)) for start in starts]


class KVCache(ModelRunner):
    splits_prompts = True

    def __init__(self, model: Any, layout: AttentionLayout, kernels: Kernels, prompts: Sequence[TokenIds]) -> None:
        super().__init__(model, layout, kernels, prompts)
        config = model.config.get_text_config(decoder=True)
        cache_layers = transformers.DynamicCache(config=model.config).layers
        layer_types = {type(layer).__name__ for layer in cache_layers}
        if not all(name.startswith(KNOWN_LAYERS) for name in layer_types):
            raise UnsupportedModel
        # Chunked attention and Llama 4's temperature matter only far into a text, so the probe would not show them.
        if getattr(config, "attention_chunk_size", None) or getattr(config, "floor_scale", None):
            raise UnsupportedModel

        self.capabilities = Capabilities(rolls=True, shares_slots=True, prefill=for_device(PREFILL_TOKENS, self.device))
        self.slots = Slots()
        self.layers: dict[int, list[Tensor]] = {}  # by attention layer: keys and values, each [slots, key heads, d]
        self.layer_owners: dict[tuple[int, torch.device], int] = {}
        self.states: States | None = None
        if any(name.startswith("LinearAttention") for name in layer_types):
            self.states = States()
            self.prefixes = Prefixes(prompts)
        self.attention = AttentionOverride(model)
        self.unseen_windows = {getattr(layer, "sliding_window", None) for layer in cache_layers} - {None}
        self.applies_soft_cap = config._attn_implementation != "sdpa"  # transformers' sdpa leaves it out
        self.heads_per_key = 1

    def slots_in_use(self, parents: np.ndarray | None = None) -> int:
        if parents is None:
            return len(self.slots)
        return self.slots.needed_for(parents)

    def memory_samples(self) -> tuple[list[Tensor], list[Tensor]]:
        token = [cache[0] for keys_and_values in self.layers.values() for cache in keys_and_values]
        if not self.states:
            return token, []
        return token, [store[0] for store in self.states.stores.values()]

    def prefill(self, prompts: Sequence[TokenIds], previous_prompt: TokenIds) -> Iterator[Tensor | None]:
        """Read prompts, packed end to end with no padding."""
        pairs = itertools.pairwise([previous_prompt, *prompts])
        shared = [common_length(before, prompt[:-1]) for before, prompt in pairs]
        if self.states:
            for prompt, common in zip(prompts, shared, strict=True):
                yield from self._prefill_with_states(self.states, prompt, common)
            return
        first_row = self.slots.rows
        columns = self.slots.add_prompts([len(prompt) for prompt in prompts], shared)

        budget = min(self.limits.prefill, max(self.limits.slots, PREFILL_BLOCK))
        chunks: list[Chunk] = []
        left = budget  # calls of one size need one set of kernels
        for index, prompt in enumerate(prompts):
            start = shared[index]
            while start < len(prompt):
                size = min(PREFILL_BLOCK, len(prompt) - start, left)
                chunks.append(Chunk(first_row + index, prompt, columns[index], start, start + size))
                start += size
                left -= size
                if not left:
                    yield self._prefill_chunks(chunks)
                    chunks = []
                    left = budget
        if chunks:
            yield self._prefill_chunks(chunks)

    def _prefill_with_states(self, states: States, prompt: TokenIds, shared: int) -> Iterator[Tensor | None]:
        """Read each prompt by itself, as a recurrent state needs, going on from any cached prefix."""
        start = self.prefixes.resume(prompt, shared)
        cache = self.prefixes.cache() if start else StatesOnly(config=self.model.config)
        row = self.slots.rows
        (columns,) = self.slots.add_prompts([len(prompt)], [start])
        if self.layout.resumes_states:
            branch_points = self.prefixes.branch_points(prompt, start)
            chunk_ends = range(start + self.limits.prefill, len(prompt), self.limits.prefill)
            for stop in sorted({*branch_points, *chunk_ends}):
                yield self._prefill_chunks(Chunk(row, prompt, columns, start, stop).in_blocks(), cache)
                if stop in branch_points:
                    self.prefixes.keep(prompt[:stop], cache)
                start = stop
        logits = self._prefill_chunks(Chunk(row, prompt, columns, start, len(prompt)).in_blocks(), cache)
        states.add(cache, self.limits.rows)
        yield logits

    def _prefill_chunks(self, chunks: list[Chunk], cache: Any = None) -> Tensor | None:
        tokens: list[int] = []
        positions: list[int] = []
        rows: list[int] = []
        prompt_ends = []  # a list, because accelerate would move a tensor to the first GPU, and the last one uses it
        for chunk in chunks:
            tokens += chunk.prompt[chunk.start : chunk.stop]
            positions += range(chunk.start, chunk.stop)
            rows += [chunk.row] * (chunk.stop - chunk.start)
            if chunk.stop == len(chunk.prompt):
                prompt_ends.append(len(tokens) - 1)
        new_columns = np.concatenate([chunk.columns[chunk.start : chunk.stop] for chunk in chunks])
        inputs = np.array([tokens, positions, self.slots.table[SLOT, new_columns]])[:, None]
        blocks = QueryBlocks(
            widths=np.array([chunk.stop - chunk.start for chunk in chunks]),
            sizes=np.array([chunk.stop for chunk in chunks]),
            columns=np.concatenate([chunk.columns[: chunk.stop] for chunk in chunks]),
        )
        self._plan(TransferBuffer(), inputs, blocks, np.array([np.arange(len(tokens)), rows, positions]))

        logits = self._forward(cache, logits_to_keep=prompt_ends or [0])[0]
        if not prompt_ends:
            return None
        if self.takes_logits_to_keep:
            return logits
        return logits[prompt_ends]

    def decode(self, level: Level, buffer: TransferBuffer) -> Tensor | None:
        slots = self.slots.advance(level.parents, level.positions)
        rows = np.arange(len(level.tokens))
        input_order = rows
        if self.states:
            copies = self.states.plan_copies(level.parents, buffer)
            input_order = self.states.entry_of
            row_order = buffer.add(input_order)
        if not len(rows):
            return None

        inputs = np.empty((3, len(rows), 1), int)
        inputs[:, input_order, 0] = [level.tokens, level.positions, slots]
        blocks = self.slots.query_blocks(
            level.trees, max(for_device(DECODE_BLOCK, self.device) // self.heads_per_key, 8)
        )
        self._plan(buffer, inputs, blocks, np.array([input_order, rows, level.positions]))
        if not self.states:
            return self._forward(cache=None)[:, -1]
        logits = self._forward(self.states.cache_for_step(copies, self.limits.rows))[:, -1]
        return logits.index_select(0, row_order(logits.device))

    def _plan(self, buffer: TransferBuffer, inputs: np.ndarray, blocks: QueryBlocks, queries: np.ndarray) -> None:
        """Complete the buffer for a forward call. `inputs` is [3, batch, length]: tokens, positions and slots."""
        self.plan = AttentionPlan(buffer, self.slots.table, blocks, queries, self.layout, self.device)
        self.inputs = buffer.add(inputs)
        self.positions += queries.shape[1]

    def _forward(self, cache: Any, logits_to_keep: list[int] | None = None) -> Tensor:
        """Call the model on the planned inputs. Each of its attention layers calls `_attend`."""
        self.layers_called = 0
        self.first_keys: list[Tensor] = []
        input_ids, position_ids, _ = self.inputs(self.device)
        inputs: dict[str, Any] = {"input_ids": input_ids, "position_ids": position_ids}
        if cache is None:
            # With neither a mask nor a cache, transformers would search the ids and positions, and wait for the device.
            inputs.update(attention_mask=torch.ones_like(input_ids), use_cache=False)
        with self.attention.using(self._attend):
            logits = self.call_model(cache, logits_to_keep, **inputs).logits
        if not self.layers_called or self.unseen_windows:  # a window that only the cache keeps is not a mask
            raise UnsupportedModel
        return logits

    def _attend(self, module: Any, query: Tensor, keys: Tensor, values: Tensor, mask: Any, **options: Any) -> Any:
        """Write the new keys and values to their slots, and attend. All are [batch, heads, length, d]."""
        layer = self.layers_called
        self.layers_called += 1
        if layer == len(self.layout.key_sources):
            self._inspect_layer(layer, keys, values, mask, options)
        batch, heads, length, _ = query.shape
        self.heads_per_key = heads // keys.shape[1]
        self.unseen_windows.discard(mask.window)

        # Layers that share keys have one cache on each of their devices.
        owner = self.layer_owners.setdefault((self.layout.key_sources[layer], query.device), layer)
        if owner == layer:
            self._write(layer, keys, values)
        keys, values = self.layers[owner]
        soft_cap = options.get("softcap") if self.applies_soft_cap else None
        attention_options = AttentionOptions(options.get("scaling"), soft_cap, options.get("s_aux"))
        if not attention_options.is_fused:
            self.layout.score_heads = max(self.layout.score_heads, heads)
        output = self.plan.attend(_by_token(query), keys, values, mask.window, attention_options)
        return output.view(batch, length, heads, -1), None

    def _write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        slots = self.inputs(keys.device)[2].flatten()
        before = self.layers.get(layer, (None, None))
        self.layers[layer] = []
        for old, new in zip(before, (_by_token(keys), _by_token(values)), strict=True):
            cache = with_capacity(old, new, self.slots.high_water, self.limits.slots)
            self.layers[layer].append(cache.index_copy_(0, slots, new))

    def _inspect_layer(self, layer: int, keys: Tensor, values: Tensor, mask: Any, options: dict[str, Any]) -> None:
        """In the model's first forward call: refuse what this cannot do, and find the layers that share keys."""
        tensors = {name for name, value in options.items() if isinstance(value, Tensor)}
        if not isinstance(mask, MaskSpec) or tensors - KNOWN_TENSORS or options.get("is_causal") is False:
            raise UnsupportedModel
        own = torch.cat([keys.flatten(), values.flatten()]).cpu()
        same = [number for number, other in enumerate(self.first_keys) if own.equal(other)]
        self.first_keys.append(own)
        self.layout.key_sources.append(min(same, default=layer))
        self.layout.key_size = max(self.layout.key_size, keys.shape[1] * keys.shape[3])


def _by_token(tensor: Tensor) -> Tensor:
    """[batch, heads, length, d] -> [tokens, heads, d]."""
    return tensor.transpose(1, 2).flatten(0, 1)
