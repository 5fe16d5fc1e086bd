"""The runners with a cache row for each row. A fork copies its cache row, which nearly every architecture allows."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_outputs import BaseModelOutput

from ..serving.checkpoint import as_ids
from .attention import AttentionOptions, AttentionOverride, attend, pad_blocks
from .kernels import Kernels
from .runner import AttentionLayout, ModelRunner, TokenIds, UnsupportedModel
from .scheduler import Capabilities
from .slots import group_by_size
from .states import state_entries
from .transfer import TransferBuffer
from .tree import NO_TOKEN, Level, padded

# Encoder-decoders whose cross-attention can read one copy of the encoder's keys and values. Each is tested.
SHARED_ENCODER = {"t5", "bart"}
ENCODER_TOKENS = {"cuda": (2048, 1 << 16), "cpu": (48, 1024)}  # in one call: the most padding, and the most in all
# Each step reads all of the encoder's keys. When a smaller share than this is still in use, the rest is dropped.
MIN_SHARE_IN_USE = 0.75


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
        """Each is listed twice, since a fork holds the old rows and the new."""
        cache = getattr(self.cache, "self_attention_cache", self.cache)
        tensors = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
        token = [tensor[0, ..., 0, :] for tensor in tensors if tensor is not None and tensor.numel()]
        row = [states[key][0] for states, key in state_entries(cache)]
        return 2 * token, 2 * row


class DecoderRows(CacheRows):
    def __init__(self, model: Any, layout: AttentionLayout, kernels: Kernels) -> None:
        super().__init__(model, layout, kernels)
        # Padding leaks into a recurrent state, and into whatever counts positions by the cache's length.
        config = model.config.get_text_config(decoder=True)
        other_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        pads = not other_layers and not getattr(config, "floor_scale", None)
        self.capabilities = Capabilities(continuous=False, pads=pads)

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


class Seq2SeqRows(CacheRows):
    """The encoder runs once for each prompt."""

    capabilities = Capabilities(continuous=False)

    def __init__(self, model: Any, layout: AttentionLayout, kernels: Kernels) -> None:
        super().__init__(model, layout, kernels)
        config = model.generation_config
        self.start_token: int = (as_ids(config.decoder_start_token_id) + as_ids(config.bos_token_id))[0]

    def prefill(self, prompts: Sequence[TokenIds], previous_prompt: TokenIds) -> Iterator[Tensor | None]:
        self.cache = None
        self.lengths = np.array([len(prompt) for prompt in prompts])
        self.prompt_of = np.arange(len(prompts))  # [rows]
        self.encoded = self._encode(prompts)
        is_real = np.arange(self.lengths.max()) < self.lengths[:, None]
        self.mask = torch.from_numpy(is_real).to(self.device, torch.long)
        start_tokens = self.mask.new_full((len(prompts),), self.start_token)
        yield self._run_decoder(start_tokens, self.encoded, self.mask)

    def _encode(self, prompts: Sequence[TokenIds]) -> Tensor:
        """Prompts of similar length are encoded together, since padding costs the encoder as much as text does."""
        by_prompt: dict[int, Tensor] = {}
        max_padding, max_tokens = ENCODER_TOKENS.get(self.device.type, ENCODER_TOKENS["cpu"])
        for group in group_by_size(self.lengths, max_padding, max_tokens):
            ids, mask = self._padded_inputs([prompts[index] for index in group], left=False)
            with self.kernels.applied():
                encoded = self.model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
            by_prompt.update(zip(group.tolist(), encoded.to(self.device), strict=True))
        return pad_sequence([by_prompt[index] for index in range(len(prompts))], batch_first=True)

    def decode(self, level: Level, buffer: TransferBuffer) -> Tensor | None:
        if not len(level.tokens):
            return None
        self.prompt_of = self.prompt_of[level.parents]
        return self._decode_rows(level, buffer)

    def _decode_rows(self, level: Level, buffer: TransferBuffer) -> Tensor:
        parents, tokens, prompts = buffer.add([level.parents, level.tokens, self.prompt_of])(self.device)
        self.cache.reorder_cache(parents)
        return self._run_decoder(tokens, self.encoded[prompts], self.mask[prompts])

    def _run_decoder(self, tokens: Tensor, encoded: Tensor, mask: Tensor | None) -> Tensor:
        self.positions += len(tokens)
        outputs = BaseModelOutput(last_hidden_state=encoded)
        return self._next_logits(decoder_input_ids=tokens[:, None], encoder_outputs=outputs, attention_mask=mask)


class SharedEncoder(Seq2SeqRows):
    """A prompt's rows read one copy of its encoder keys and values. Only the decoder's own short cache forks."""

    def __init__(self, model: Any, layout: AttentionLayout, kernels: Kernels) -> None:
        super().__init__(model, layout, kernels)
        if model.config.model_type not in SHARED_ENCODER:
            raise UnsupportedModel
        self.attention = AttentionOverride(model)

    def _decode_rows(self, level: Level, buffer: TransferBuffer) -> Tensor:
        alive, renumbered = np.unique(self.prompt_of, return_inverse=True)
        longest = int(self.lengths[alive].max())
        shrinks = len(alive) * longest < MIN_SHARE_IN_USE * self.mask.numel()
        if shrinks:
            self.prompt_of = renumbered
            self.lengths = self.lengths[alive]
            kept = buffer.add(alive)

        # The rows of one prompt are one query block.
        widths = np.bincount(self.prompt_of, minlength=len(self.lengths))
        block_rows, is_real = pad_blocks(widths, widths.cumsum() - widths)
        self.block_rows = buffer.add(block_rows.clip(min=0))
        self.output_index = buffer.add(np.flatnonzero(is_real))
        parents, tokens = buffer.add([level.parents, level.tokens])(self.device)

        self.cache.self_attention_cache.reorder_cache(parents)
        if shrinks:
            self.encoded = self.encoded[kept(self.device), :longest]
            self.mask = self.mask[kept(self.device), :longest]
            for layer in self.cache.cross_attention_cache.layers:
                layer.keys = layer.keys[kept(layer.keys.device), :, :longest]
                layer.values = layer.values[kept(layer.values.device), :, :longest]
        with self.attention.using(self._attend):
            return self._run_decoder(tokens, self.encoded, None)

    def _attend(self, module: Any, query: Tensor, keys: Tensor, values: Tensor, _: Any, **options: Any) -> Any:
        is_cross_attention = keys is self.cache.cross_attention_cache.layers[module.layer_idx].keys
        if not is_cross_attention:
            return sdpa_attention_forward(module, query, keys, values, None, **options)
        mask = self.mask.to(query.device, torch.bool)[:, None, None]
        blocks = query[:, :, 0][self.block_rows(query.device)]
        output = attend(blocks, keys, values, mask, AttentionOptions(options.get("scaling")))
        return output.index_select(0, self.output_index(query.device))[:, None], None
