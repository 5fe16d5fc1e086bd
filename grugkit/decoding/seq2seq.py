"""The runners for encoder-decoders. The encoder runs once for each prompt.

A prompt that joins a running batch gets a cache that is padded on the left to the length of the deepest row's.
"""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_outputs import BaseModelOutput

from ..profiles.parameters import as_ids
from .attention import AttentionOptions, AttentionOverride, attend, pad_blocks
from .cache_rows import MAX_PADDED_TOKENS, CacheRows
from .hardware import for_device
from .kernels import Kernels
from .runner import AttentionLayout, TokenIds, UnsupportedModel
from .scheduler import Capabilities
from .slots import group_by_size
from .transfer import TransferBuffer, Upload
from .tree import Level

# Encoder-decoders whose cross-attention can read one copy of the encoder's keys and values. Each is tested.
SHARED_ENCODER = {"t5", "bart"}
# In one call: the most padding, and the most in all.
ENCODER_TOKENS = {"cuda": (2048, 1 << 16), "mps": (512, 1 << 13), "cpu": (48, 1024)}
# Each step reads all of the encoder's keys. When a smaller share than this is still in use, the rest is dropped.
MIN_SHARE_IN_USE = 0.75


class Seq2SeqRows(CacheRows):
    """Each row has a copy of its prompt's encoder keys and values."""

    def __init__(self, model: Any, layout: AttentionLayout, kernels: Kernels, prompts: Sequence[TokenIds]) -> None:
        super().__init__(model, layout, kernels, prompts)
        self.capabilities = Capabilities(rolls=layout.pads_decoder, shares_slots=False, prefill=MAX_PADDED_TOKENS)
        config = model.generation_config
        self.start_token: int = (as_ids(config.decoder_start_token_id) + as_ids(config.bos_token_id))[0]

    def prefill(self, prompts: Sequence[TokenIds], previous_prompt: TokenIds) -> Iterator[Tensor | None]:
        running, self.cache = self.cache, None
        lengths = np.array([len(prompt) for prompt in prompts])
        encoded = self._encode(prompts, lengths)
        mask = torch.from_numpy(np.arange(lengths.max()) < lengths[:, None]).to(self.device, torch.long)
        logits = self._run_decoder(mask.new_full((len(prompts),), self.start_token), encoded, mask)
        if running is None:
            self.lengths = lengths  # [prompts]
            self.encoded = encoded  # [prompts, longest, width]
            self.mask = mask  # [prompts, longest]
            self.prompt_of = np.arange(len(prompts))  # [rows]
        else:
            self._append_cache(running)
            self.prompt_of = np.append(self.prompt_of, len(self.lengths) + np.arange(len(prompts)))
            self.lengths = np.append(self.lengths, lengths)
            self.encoded = _stacked(self.encoded, encoded, dim=1)
            self.mask = _stacked(self.mask, mask, dim=1)
        yield logits

    def _append_cache(self, running: Any) -> None:
        """Put the cache of the new prompts below that of the running rows."""
        for name, left in (("self_attention_cache", True), ("cross_attention_cache", False)):
            for layer, new in zip(getattr(running, name).layers, getattr(self.cache, name).layers, strict=True):
                layer.keys = _stacked(layer.keys, new.keys, dim=2, left=left)
                layer.values = _stacked(layer.values, new.values, dim=2, left=left)
        self.cache = running

    def _encode(self, prompts: Sequence[TokenIds], lengths: np.ndarray) -> Tensor:
        """Prompts of similar length are encoded together, since padding costs the encoder as much as text does."""
        by_prompt: dict[int, Tensor] = {}
        for group in group_by_size(lengths, *for_device(ENCODER_TOKENS, self.device)):
            ids, mask = self._padded_inputs([prompts[index] for index in group], left=False)
            with self.kernels.applied():
                encoded = self.model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
            by_prompt.update(zip(group.tolist(), encoded.to(self.device), strict=True))
        return pad_sequence([by_prompt[index] for index in range(len(prompts))], batch_first=True)

    def decode(self, level: Level, buffer: TransferBuffer) -> Tensor | None:
        if not len(level.tokens):
            self.cache = None
            return None
        self.prompt_of = self.prompt_of[level.parents]
        kept = self._drop_ended_prompts(buffer)
        self._plan(buffer)
        inputs = buffer.add([level.parents, level.tokens, level.positions, self.prompt_of])
        parents, tokens, positions, prompts = inputs(self.device)

        deepest = int(level.positions.max())
        _keep(self.cache.self_attention_cache, parents, slice(-deepest, None))
        if kept:
            self.encoded = self.encoded[kept(self.device), : self.lengths.max()]
            self.mask = self.mask[kept(self.device), : self.lengths.max()]
        decoder_mask = None
        if level.positions.min() < deepest:
            decoder_mask = torch.arange(deepest, -1, -1, device=self.device) <= positions[:, None]
        with self._at_their_positions(positions, np.unique(level.positions).tolist()):
            return self._decode_rows(tokens, parents, prompts, kept, decoder_mask)

    def _drop_ended_prompts(self, buffer: TransferBuffer) -> Upload | None:
        """Returns the numbers that the remaining prompts had, if it is time to drop the others."""
        alive, renumbered = np.unique(self.prompt_of, return_inverse=True)
        if len(alive) * self.lengths[alive].max() >= MIN_SHARE_IN_USE * self.mask.numel():
            return None
        self.prompt_of = renumbered
        self.lengths = self.lengths[alive]
        return buffer.add(alive)

    def _plan(self, buffer: TransferBuffer) -> None:
        """Add what else the step needs on the device."""

    def _decode_rows(
        self, tokens: Tensor, parents: Tensor, prompts: Tensor, kept: Upload | None, decoder_mask: Tensor | None
    ) -> Tensor:
        _keep(self.cache.cross_attention_cache, parents, slice(self.mask.shape[1]))
        return self._run_decoder(tokens, self.encoded[prompts], self.mask[prompts], decoder_mask)

    def _run_decoder(
        self, tokens: Tensor, encoded: Tensor, mask: Tensor | None, decoder_mask: Tensor | None = None
    ) -> Tensor:
        self.positions += len(tokens)
        return self._next_logits(
            decoder_input_ids=tokens[:, None],
            decoder_attention_mask=decoder_mask,
            encoder_outputs=BaseModelOutput(last_hidden_state=encoded),
            attention_mask=mask,
        )

    def _at_their_positions(self, positions: Tensor, distinct: list[int]) -> contextlib.AbstractContextManager[Any]:
        """Models such as BART embed the cache's length as every row's position. Padding does not move T5's offsets."""
        module = getattr(self.model.get_decoder(), "embed_positions", None)
        if module is None or len(distinct) == 1:
            return contextlib.nullcontext()
        signature = inspect.signature(type(module).forward)
        length = "cache_length" if "cache_length" in signature.parameters else "past_key_values_length"  # before 5.27

        def embed_each(_: Any, arguments: Any, keywords: Any, embedded: Tensor) -> Tensor:
            given = signature.bind(module, *arguments, **keywords).arguments
            given = {name: value for name, value in given.items() if name not in ("self", "position_ids")}
            rows = positions.to(embedded.device)[:, None, None]
            for position in distinct[:-1]:
                own = module.forward(**{**given, length: position})
                embedded = torch.where(rows == position, own, embedded)
            return embedded

        return module.register_forward_hook(embed_each, with_kwargs=True)


class SharedEncoder(Seq2SeqRows):
    """A prompt's rows read one copy of its encoder keys and values. Only the decoder's own short cache forks."""

    def __init__(self, model: Any, layout: AttentionLayout, kernels: Kernels, prompts: Sequence[TokenIds]) -> None:
        super().__init__(model, layout, kernels, prompts)
        if model.config.model_type not in SHARED_ENCODER:
            raise UnsupportedModel
        self.attention = AttentionOverride(model)

    def _plan(self, buffer: TransferBuffer) -> None:
        """The rows of one prompt are one query block."""
        widths = np.bincount(self.prompt_of, minlength=len(self.lengths))
        block_rows, is_real = pad_blocks(widths, widths.cumsum() - widths)
        self.block_rows = buffer.add(block_rows.clip(min=0))
        self.output_index = buffer.add(np.flatnonzero(is_real))

    def _decode_rows(
        self, tokens: Tensor, parents: Tensor, prompts: Tensor, kept: Upload | None, decoder_mask: Tensor | None
    ) -> Tensor:
        if kept:
            _keep(self.cache.cross_attention_cache, kept(self.device), slice(self.mask.shape[1]))
        self.decoder_mask = decoder_mask
        with self.attention.using(self._attend):
            return self._run_decoder(tokens, self.encoded, None)

    def _attend(self, module: Any, query: Tensor, keys: Tensor, values: Tensor, _: Any, **options: Any) -> Any:
        is_cross_attention = keys is self.cache.cross_attention_cache.layers[module.layer_idx].keys
        if not is_cross_attention:
            own_mask = None
            if self.decoder_mask is not None:
                own_mask = self.decoder_mask.to(query.device)[:, None, None]
            return sdpa_attention_forward(module, query, keys, values, own_mask, **options)
        mask = self.mask.to(query.device, torch.bool)[:, None, None]
        blocks = query[:, :, 0][self.block_rows(query.device)]
        output = attend(blocks, keys, values, mask, AttentionOptions(options.get("scaling")))
        return output.index_select(0, self.output_index(query.device))[:, None], None


def _keep(cache: Any, rows: Tensor, columns: slice) -> None:
    for layer in cache.layers:
        layer.keys = layer.keys[:, :, columns].index_select(0, rows.to(layer.keys.device))
        layer.values = layer.values[:, :, columns].index_select(0, rows.to(layer.values.device))


def _stacked(upper: Tensor, lower: Tensor, dim: int, left: bool = False) -> Tensor:
    """One tensor above another, padded with zeros to one length along `dim`."""
    shape = list(upper.shape)
    shape[0] += len(lower)
    shape[dim] = max(upper.shape[dim], lower.shape[dim])
    both = upper.new_zeros(shape)
    for rows, part in ((both[: len(upper)], upper), (both[len(upper) :], lower)):
        start = shape[dim] - part.shape[dim] if left else 0
        rows.narrow(dim, start, part.shape[dim]).copy_(part)
    return both
