"""Attention in which many rows read a single copy of the keys and values that they share."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from .hardware import for_device
from .runner import AttentionLayout
from .slots import HIGH, LOW, POSITION, SLOT, QueryBlocks, group_by_size
from .transfer import TransferBuffer, Upload

IMPLEMENTATION = "grugkit_tree"  # our name in transformers' attention interface
# Both count the elements of gathered keys, and of any scores that are held.
MAX_PADDING = {"cuda": 1 << 24, "mps": 1 << 22, "cpu": 1 << 16}  # more would cost more than another attention call
MAX_PER_CALL = {"cuda": 1 << 27, "mps": 1 << 25, "cpu": 1 << 20}
KEY_ALIGNMENT = 16
SCORE_COPIES = 3  # scores and their softmax in float32 take about as much as three keys and values of their size


@dataclass(frozen=True)
class MaskSpec:
    """What a layer gets in place of its attention mask."""

    window: int | None


class AttentionOptions(NamedTuple):
    scale: float | None
    soft_cap: float | None = None
    sinks: Tensor | None = None  # [heads]

    @property
    def is_fused(self) -> bool:
        """Whether torch's fused kernels can compute this attention. They never hold all the scores."""
        return self.soft_cap is None and self.sinks is None


def attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    """query [blocks, width, heads, d], keys and values [blocks, key heads, slots, d] -> [blocks * width, heads, d].

    Heads that share a key head become extra queries, so `mask` is [blocks, 1, width * heads per key or 1, slots].
    """
    blocks, width, heads, head_size = query.shape
    key_heads = keys.shape[1]
    query = query.view(blocks, width, key_heads, -1, head_size).transpose(1, 2).flatten(2, 3)
    if options.is_fused:
        output = torch.nn.functional.scaled_dot_product_attention(query, keys, values, mask, scale=options.scale)
    else:
        scores = query @ keys.mT * (options.scale or head_size**-0.5)
        if options.soft_cap is not None:
            scores = (scores / options.soft_cap).tanh() * options.soft_cap
        scores = scores + mask
        if options.sinks is not None:
            sinks = options.sinks.view(1, key_heads, -1, 1).repeat(blocks, 1, width, 1)
            scores = torch.cat([scores, sinks.to(scores.dtype)], dim=-1)
        weights = scores.softmax(-1, dtype=torch.float32)[..., : keys.shape[2]]
        output = weights.to(values.dtype) @ values
    return output.unflatten(2, (width, -1)).transpose(1, 2).reshape(blocks * width, heads, -1)


def pad_blocks(widths: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each block's queries, [blocks, widest], and which are real. Padding repeats the block's last query."""
    offsets = np.arange(widths.max())
    queries = starts[:, None] + np.minimum(offsets, widths[:, None] - 1)
    return queries, offsets < widths[:, None]


class AttentionPlan:
    """How one forward call's queries attend. Query blocks of similar size are padded and attend in one call."""

    def __init__(
        self,
        buffer: TransferBuffer,
        table: np.ndarray,
        blocks: QueryBlocks,
        queries: np.ndarray,
        layout: AttentionLayout,
        device: torch.device,
    ) -> None:
        """`table` is `Slots.table`. `queries` is [3, queries]: each one's index in the input, row and position."""
        # One more column pads the keys. No row sees it, but it must name a slot that has been written.
        padding = np.array([[table[SLOT, blocks.columns[0]]], [0], [0], [0]], np.int32)
        padding_column = table.shape[1]
        self.table = buffer.add(np.hstack([table, padding]))

        first_query = blocks.widths.cumsum() - blocks.widths
        first_column = blocks.sizes.cumsum() - blocks.sizes
        output_index = np.empty(queries.shape[1], int)  # of each input, in the padded outputs of all groups
        outputs = 0
        self.groups: list[tuple[Upload, Upload]] = []
        slot_size = layout.key_size + SCORE_COPIES * layout.score_heads * int(blocks.widths.max())
        max_padding = for_device(MAX_PADDING, device) // slot_size
        max_size = for_device(MAX_PER_CALL, device) // slot_size
        for group in group_by_size(blocks.sizes, max_padding, max_size):
            members, is_real = pad_blocks(blocks.widths[group], first_query[group])
            output_index[queries[0, members[is_real]]] = outputs + np.flatnonzero(is_real)
            outputs += members.size

            sizes = blocks.sizes[group].tolist()
            padded_size = math.ceil(sizes[0] / KEY_ALIGNMENT) * KEY_ALIGNMENT
            columns = np.full((len(group), padded_size), padding_column, np.int32)
            for block, start in enumerate(first_column[group].tolist()):
                columns[block, : sizes[block]] = blocks.columns[start : start + sizes[block]]
            self.groups.append((buffer.add(queries[:, members]), buffer.add(columns)))
        self.output_index = buffer.add(output_index)
        self._prepared: dict[Any, tuple[Tensor, list[tuple[Tensor, Tensor, Tensor]]]] = {}

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, window: int | None, options: AttentionOptions
    ) -> Tensor:
        """query [queries, heads, d], keys and values [all slots, key heads, d] -> [queries, heads, d]."""
        heads_per_key = query.shape[1] // keys.shape[1]
        layer_kind = (query.device, query.dtype, window, heads_per_key)
        if layer_kind not in self._prepared:
            groups = [self._prepare(queries, columns, *layer_kind) for queries, columns in self.groups]
            self._prepared[layer_kind] = (self.output_index(query.device), groups)
        output_index, groups = self._prepared[layer_kind]

        outputs = []
        for inputs, slots, mask in groups:
            by_block = (len(mask), -1)
            block_query = query.index_select(0, inputs).unflatten(0, by_block)
            block_keys = keys.index_select(0, slots).unflatten(0, by_block).transpose(1, 2)
            block_values = values.index_select(0, slots).unflatten(0, by_block).transpose(1, 2)
            outputs.append(attend(block_query, block_keys, block_values, mask, options))
        return concatenate(outputs).index_select(0, output_index)

    def _prepare(
        self,
        queries: Upload,
        columns: Upload,
        device: torch.device,
        dtype: torch.dtype,
        window: int | None,
        heads_per_key: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One group's indices into the input, its slots, and its additive mask."""
        inputs, rows, positions = queries(device)[..., None]  # each [blocks, width, 1]
        table = self.table(device).index_select(1, columns(device).flatten())
        table = table.view(4, len(inputs), 1, -1)  # [4, blocks, 1, slots]
        hidden = (rows < table[LOW]) | (rows >= table[HIGH]) | (table[POSITION] > positions)
        if window:
            hidden |= table[POSITION] <= positions - window
        mask = torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, -torch.inf)
        mask = mask[:, None, :, None].expand(-1, -1, -1, heads_per_key, -1).flatten(2, 3)
        return inputs.flatten(), table[SLOT].flatten(), mask


def concatenate(parts: list[Tensor], dim: int = 0) -> Tensor:
    """As `torch.cat`, but a single part is not copied."""
    if len(parts) == 1:
        return parts[0]
    return torch.cat(parts, dim)


class AttentionOverride:
    """Replaces a model's attention with a function of ours, through transformers' attention interface."""

    def __init__(self, model: Any) -> None:
        configs = {id(module.config): module.config for module in model.modules() if hasattr(module, "config")}
        self.configs = list(configs.values())
        transformers.AttentionMaskInterface.register(IMPLEMENTATION, _mask_spec)

    @contextlib.contextmanager
    def using(self, attention: Callable[..., tuple[Tensor, None]]) -> Iterator[None]:
        """Use this attention function for one forward call, in which each layer gets a `MaskSpec` as its mask."""
        before = [config._attn_implementation_internal for config in self.configs]
        transformers.AttentionInterface.register(IMPLEMENTATION, attention)
        try:
            for config in self.configs:
                config._attn_implementation_internal = IMPLEMENTATION
            yield
        finally:
            for config, implementation in zip(self.configs, before, strict=True):
                config._attn_implementation_internal = implementation
            # A registered function would keep its runner's keys and values alive.
            transformers.AttentionInterface.register(IMPLEMENTATION, None)


def _mask_spec(local_size: int | None = None, **_: Any) -> MaskSpec:
    return MaskSpec(local_size)
