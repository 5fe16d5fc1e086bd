"""The forward pass with one cache row per prefix. Forking copies a row, which works on every architecture."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_outputs import BaseModelOutput

from .attention import Rerouting, Seating
from .tree import Level

# Encoder-decoders whose cross-attention can read one copy of the encoder's keys and values. Each is tested.
SHARED_ENCODER = {"t5", "bart"}


def _pad(prompts: Sequence[Sequence[int]], left: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """Token ids and their attention mask, both [prompts, longest]."""
    ids = torch.zeros(len(prompts), max(map(len, prompts)), dtype=torch.long)
    mask = torch.zeros_like(ids)
    for row, prompt in enumerate(prompts):
        place = slice(-len(prompt), None) if left else slice(len(prompt))
        ids[row, place], mask[row, place] = torch.tensor(prompt), 1
    return ids.to(device), mask.to(device)


class DecoderRows:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.takes = inspect.signature(model.forward).parameters
        self.cache: Any = None
        self.positions = 0  # how many tokens the model has computed

    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        ids, self.mask = _pad(prompts, left=True, device=self.model.device)
        return self._forward(ids)

    def step(self, level: Level) -> Tensor:
        parents = torch.tensor(level.parents, device=self.model.device)
        if level.parents != list(range(len(self.mask))):
            self.cache.reorder_cache(parents)
        self.mask = torch.nn.functional.pad(self.mask[parents], (0, 1), value=1)
        return self._forward(torch.tensor(level.tokens, device=self.model.device)[:, None])

    def _forward(self, ids: Tensor) -> Tensor:
        # Positions are always given: some models otherwise reuse the offsets of an earlier batch.
        optional = {"position_ids": (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :], "logits_to_keep": 1}
        optional = {name: value for name, value in optional.items() if name in self.takes}
        output = self.model(input_ids=ids, attention_mask=self.mask, cache=self.cache, use_cache=True, **optional)
        self.cache = output.cache
        self.positions += ids.numel()
        return output.logits[:, -1]


class Seq2SeqRows:
    """The encoder runs once a prompt. Only the decoder's own short cache forks, where the architecture allows."""

    def __init__(self, model: Any, start_token: int) -> None:
        self.model, self.start_token, self.attention = model, start_token, Rerouting(model)
        self.cache: Any = None
        self.positions = 0

    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        ids, self.mask = _pad(prompts, left=False, device=self.model.device)
        self.encoded = self.model.get_encoder()(input_ids=ids, attention_mask=self.mask).last_hidden_state
        self.positions += ids.numel()
        return self._forward([self.start_token] * len(prompts), self.encoded, self.mask)

    def step(self, level: Level) -> Tensor:
        parents = torch.tensor(level.parents, device=self.model.device)
        if self.model.config.model_type not in SHARED_ENCODER:
            self.cache.reorder_cache(parents)
            return self._forward(level.tokens, self.encoded[level.prompts], self.mask[level.prompts])
        self.cache.self_attention_cache.reorder_cache(parents)
        self.seating = Seating(level.prompts, len(self.mask))
        with self.attention.to(self._attend):
            return self._forward(level.tokens, self.encoded, None)

    def _attend(self, module: Any, query: Tensor, keys: Tensor, values: Tensor, _: Any, **options: Any) -> Any:
        if keys is not self.cache.cross_attention_cache.layers[module.layer_idx].keys:
            return sdpa_attention_forward(module, query, keys, values, None, **options)
        mask = self.mask.to(query.device, torch.bool)[:, None, None]
        return self.seating.attend(query[:, :, 0], keys, values, mask, options.get("scaling"))[:, None], None

    def _forward(self, tokens: list[int], encoded: Tensor, mask: Tensor | None) -> Tensor:
        output = self.model(
            decoder_input_ids=torch.tensor(tokens, device=self.model.device)[:, None],
            encoder_outputs=BaseModelOutput(last_hidden_state=encoded),
            attention_mask=mask,
            cache=self.cache,
            use_cache=True,
        )
        self.cache = output.cache
        self.positions += len(tokens)
        return output.logits[:, -1]
