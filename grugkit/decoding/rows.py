"""The forward pass with a cache row for each prefix. Forking copies a row, which nearly every architecture allows."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_outputs import BaseModelOutput

from ..serving.checkpoint import as_ids
from .attention import Rerouting, Softmax, attend, seated
from .kernels import Kernels
from .parcel import Parcel
from .runner import Layout, Runner, Unsuited
from .schedule import Manner
from .slots import alike
from .states import holders
from .tree import NO_TOKEN, Level, padded

# Encoder-decoders whose cross-attention can read one copy of the encoder's keys and values. Each is tested.
SHARED_ENCODER = {"t5", "bart"}
ENCODED_AT_ONCE = {"cuda": (2048, 1 << 16), "cpu": (48, 1024)}  # tokens: the padding worth a call of its own, the most
STILL_READ = 0.75  # of the encoder's keys. Each step reads them all, so below this share the finished ones are dropped.


class Rows(Runner):
    cache: Any = None

    def _padded(self, prompts: Sequence[Sequence[int]], left: bool) -> tuple[Tensor, Tensor]:
        """Token ids and their attention mask, both [prompts, longest]."""
        ids = torch.from_numpy(padded(prompts, left)).to(self.device, torch.long)
        self.cache, self.positions = None, self.positions + ids.numel()
        return ids.clamp(min=0), (ids != NO_TOKEN).long()

    def _next(self, **inputs: Any) -> Tensor:
        output = self._call(self.cache, 1, **inputs)
        self.cache = getattr(output, self.cache_keyword)
        return output.logits[:, -1]

    def held(self) -> tuple[list[Tensor], list[Tensor]]:
        """Each counts twice, since a fork holds the old rows and the new."""
        cache = getattr(self.cache, "self_attention_cache", self.cache)
        parts = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
        tokens = [part[0, ..., 0, :] for part in parts if part is not None and part.numel()]
        return 2 * tokens, 2 * [held[key][0] for held, key in holders(cache)]


class DecoderRows(Rows):
    def __init__(self, model: Any, layout: Layout, kernels: Kernels) -> None:
        super().__init__(model, layout, kernels)
        # Padding leaks into a recurrent state, and into whatever counts positions by the cache's length.
        config = model.config.get_text_config(decoder=True)
        kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        self.manner = Manner(rolls=False, pads=not kinds and not getattr(config, "floor_scale", None))

    def read(self, prompts: Sequence[tuple[int, ...]], last: tuple[int, ...]) -> Iterator[Tensor | None]:
        ids, self.mask = self._padded(prompts, left=True)
        # Positions are always given: some models otherwise reuse the offsets of an earlier batch.
        yield self._next(input_ids=ids, attention_mask=self.mask, position_ids=(self.mask.cumsum(1) - 1).clamp(min=0))

    def step(self, level: Level, parcel: Parcel) -> Tensor | None:
        if not len(level.tokens):
            return None
        parents, tokens, positions = parcel.add(level[:3])(self.device)
        if not np.array_equal(level.parents, np.arange(len(self.mask))):
            self.cache.reorder_cache(parents)
        self.mask = torch.nn.functional.pad(self.mask[parents], (0, 1), value=1)
        self.positions += len(tokens)
        return self._next(input_ids=tokens[:, None], attention_mask=self.mask, position_ids=positions[:, None])


class Seq2SeqRows(Rows):
    """The encoder runs once a prompt."""

    manner = Manner(rolls=False)

    def __init__(self, model: Any, layout: Layout, kernels: Kernels) -> None:
        super().__init__(model, layout, kernels)
        config = model.generation_config
        self.start: int = (as_ids(config.decoder_start_token_id) + as_ids(config.bos_token_id))[0]

    def read(self, prompts: Sequence[tuple[int, ...]], last: tuple[int, ...]) -> Iterator[Tensor | None]:
        """Prompts of like length are encoded together, since padding costs the encoder as much as text does."""
        lengths = np.array([len(prompt) for prompt in prompts])
        parts: dict[int, Tensor] = {}
        for group in alike(lengths, *ENCODED_AT_ONCE.get(self.device.type, ENCODED_AT_ONCE["cpu"])):
            ids, mask = self._padded([prompts[index] for index in group], left=False)
            with self.kernels.chosen():
                encoded = self.model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
            parts |= dict(zip(group.tolist(), encoded.to(self.device), strict=True))
        self.encoded = pad_sequence([parts.pop(index) for index in range(len(prompts))], batch_first=True)
        self.mask = torch.from_numpy(np.arange(lengths.max()) < lengths[:, None]).to(self.device, torch.long)
        self.lengths, self.prompt_of = lengths, np.arange(len(prompts))
        yield self._decode(self.mask.new_full((len(prompts),), self.start), self.encoded, self.mask)

    def step(self, level: Level, parcel: Parcel) -> Tensor | None:
        self.prompt_of = self.prompt_of[level.parents] if len(level.tokens) else level.parents
        return self._step(level, parcel) if len(level.tokens) else None

    def _step(self, level: Level, parcel: Parcel) -> Tensor:
        parents, tokens, prompts = parcel.add([level.parents, level.tokens, self.prompt_of])(self.device)
        self.cache.reorder_cache(parents)
        return self._decode(tokens, self.encoded[prompts], self.mask[prompts])

    def _decode(self, tokens: Tensor, encoded: Tensor, mask: Tensor | None) -> Tensor:
        self.positions += len(tokens)
        encoder_outputs = BaseModelOutput(last_hidden_state=encoded)
        return self._next(decoder_input_ids=tokens[:, None], encoder_outputs=encoder_outputs, attention_mask=mask)


class SharedEncoder(Seq2SeqRows):
    """Only the decoder's own short cache forks."""

    def __init__(self, model: Any, layout: Layout, kernels: Kernels) -> None:
        super().__init__(model, layout, kernels)
        if model.config.model_type not in SHARED_ENCODER:
            raise Unsuited
        self.attention = Rerouting(model)

    def _step(self, level: Level, parcel: Parcel) -> Tensor:
        alive, places = np.unique(self.prompt_of, return_inverse=True)
        longest = int(self.lengths[alive].max())
        shrinks = len(alive) * longest < STILL_READ * self.mask.numel()
        if shrinks:
            self.prompt_of, self.lengths, kept = places, self.lengths[alive], parcel.add(alive)
        widths = np.bincount(self.prompt_of, minlength=len(self.lengths))
        who, belongs = seated(widths, widths.cumsum() - widths)
        self.who, self.seats = parcel.add(who.clip(min=0)), parcel.add(np.flatnonzero(belongs))
        parents, tokens = parcel.add(level[:2])(self.device)
        self.cache.self_attention_cache.reorder_cache(parents)
        if shrinks:
            self.encoded, self.mask = (part[kept(self.device), :longest] for part in (self.encoded, self.mask))
            for layer in self.cache.cross_attention_cache.layers:
                layer.keys, layer.values = (part[kept(part.device), :, :longest] for part in (layer.keys, layer.values))
        with self.attention.to(self._attend):
            return self._decode(tokens, self.encoded, None)

    def _attend(self, module: Any, query: Tensor, keys: Tensor, values: Tensor, _: Any, **asked: Any) -> Any:
        if keys is not self.cache.cross_attention_cache.layers[module.layer_idx].keys:
            return sdpa_attention_forward(module, query, keys, values, None, **asked)
        device, mask = query.device, self.mask.to(query.device, torch.bool)[:, None, None]
        output = attend(query[:, :, 0][self.who(device)], keys, values, mask, Softmax(asked.get("scaling")))
        return output.index_select(0, self.seats(device))[:, None], None
