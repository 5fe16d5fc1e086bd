"""Running with a cache row for each row. A fork copies its cache row, which nearly every architecture allows."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .kernels import Kernels
from .runner import AttentionLayout, ModelRunner, TokenIds
from .scheduler import Capabilities
from .states import state_entries
from .transfer import TransferBuffer
from .tree import NO_TOKEN, Level, padded

MAX_PADDED_TOKENS = 16_384  # of the prompts in a padded batch


class CacheRows(ModelRunner):
    cache: Any = None

    def _padded_inputs(self, prompts: Sequence[TokenIds], left: bool) -> tuple[Tensor, Tensor]:
        """Token ids and their attention mask, both [prompts, longest]."""
        ids = torch.from_numpy(padded(prompts, left)).to(self.device, torch.long)
        self.positions += ids.numel()
        return ids.clamp(min=0), (ids != NO_TOKEN).long()

    def _next_logits(self, **inputs: Any) -> Tensor:
        output = self.call_model(self.cache, logits_to_keep=1, **inputs)
        self.cache = getattr(output, self.cache_keyword)
        return output.logits[:, -1]

    def memory_samples(self) -> tuple[list[Tensor], list[Tensor]]:
        """One token's and one row's tensors, each twice, since a fork holds the old rows and the new."""
        cache = getattr(self.cache, "self_attention_cache", self.cache)
        tensors = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
        token = [tensor[0, ..., 0, :] for tensor in tensors if tensor is not None and tensor.numel()]
        row = [states[key][0] for states, key in state_entries(cache)]
        return 2 * token, 2 * row


class DecoderRows(CacheRows):
    def __init__(self, model: Any, layout: AttentionLayout, kernels: Kernels, prompts: Sequence[TokenIds]) -> None:
        super().__init__(model, layout, kernels, prompts)
        # Padding leaks into a recurrent state, and into whatever counts positions by the cache's length.
        config = model.config.get_text_config(decoder=True)
        other_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        pads = not other_layers and not getattr(config, "floor_scale", None)
        self.capabilities = Capabilities(rolls=False, shares_slots=False, prefill=MAX_PADDED_TOKENS, pads=pads)

    def prefill(self, prompts: Sequence[TokenIds], previous_prompt: TokenIds) -> Iterator[Tensor | None]:
        self.cache = None
        ids, self.mask = self._padded_inputs(prompts, left=True)
        # Positions are always given: some models otherwise reuse the offsets of an earlier batch.
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)
        yield self._next_logits(input_ids=ids, attention_mask=self.mask, position_ids=positions)

    def decode(self, level: Level, buffer: TransferBuffer) -> Tensor | None:
        if not len(level.tokens):
            return None
        parents, tokens, positions = buffer.add([level.parents, level.tokens, level.positions])(self.device)
        if not np.array_equal(level.parents, np.arange(len(self.mask))):
            self.cache.reorder_cache(parents)
        self.mask = torch.nn.functional.pad(self.mask[parents], (0, 1), value=1)
        self.positions += len(tokens)
        return self._next_logits(input_ids=tokens[:, None], attention_mask=self.mask, position_ids=positions[:, None])
