"""The forward pass with one copy of each key and value, for decoders whose layers all attend to everything.

Each prompt has a shelf of slots. A token's keys and values are written to one slot and never moved; a row is just
the set of slots that it can see, so a fork copies nothing.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .attention import Rerouting, Seating
from .tree import Level

# Architectures whose attention is a plain softmax and whose positions come from `position_ids`. Each is tested.
ARCHITECTURES = {"llama", "mistral", "qwen2", "qwen3", "phi3", "gemma", "olmo2", "granite", "gpt2", "gpt_neox"}
WORTH_SHARING = 16  # a shorter common opening saves less than its own forward call costs
PADDING = {"cuda": 0.3}  # the share by which prompts that are read together may differ; a CPU gains nothing by it
READ_TOGETHER = 16


def can_pack(model: Any, length: int) -> bool:
    """Whether sequences of up to `length` tokens can be packed."""
    window = getattr(model.config, "sliding_window", None)
    built_in = type(model).__module__.startswith("transformers.models.")
    return built_in and model.config.model_type in ARCHITECTURES and (not window or length <= window)


def _common_opening(prompts: Sequence[Sequence[int]]) -> int:
    """How many tokens all prompts begin with. Each keeps its last, whose logits are needed."""
    most = min(map(len, prompts)) - 1
    return next((place for place in range(most) if len({prompt[place] for prompt in prompts}) > 1), most)


def _alike(lengths: Sequence[int], slack: float) -> Iterator[slice]:
    """Runs of prompts that are no more than `slack` longer than their first."""
    start = 0
    for end in range(1, len(lengths) + 1):
        if end == len(lengths) or end - start == READ_TOGETHER or lengths[end] > lengths[start] * (1 + slack):
            yield slice(start, end)
            start = end


class Slots:
    """Which slots each row sees. A slot that no live row sees is used again."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.visible = np.arange(max(lengths)) < np.array(lengths)[:, None]  # [rows, slots]

    def assign(self, level: Level) -> np.ndarray:
        """Move to `level`, and return the slot of each row's new token."""
        prompts = np.array(level.prompts)
        visible = np.pad(self.visible[level.parents], ((0, 0), (0, np.bincount(prompts).max())))
        slots = np.empty_like(prompts)
        for prompt in set(level.prompts):
            rows = np.flatnonzero(prompts == prompt)
            slots[rows] = np.flatnonzero(~visible[rows].any(axis=0))[: len(rows)]
        visible[np.arange(len(slots)), slots] = True
        self.visible = visible[:, : np.flatnonzero(visible.any(axis=0))[-1] + 1]
        return slots


class PackedDecoder:
    def __init__(self, model: Any) -> None:
        self.model, self.attention = model, Rerouting(model)
        self.shelves: list[Tensor] = []  # per layer [2 (keys, values), prompts, key heads, slots, d]
        self.positions = 0  # how many tokens the model has computed

    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        self.lengths = [len(prompt) for prompt in prompts]
        self.slots, self.shelved = Slots(self.lengths), list(range(len(prompts)))
        shared = _common_opening(prompts)  # a system prompt, say
        shared = shared if shared >= WORTH_SHARING and len(prompts) > 1 else 0
        opening = self._read([prompts[0][:shared]], None)[1] if shared else None
        logits = []
        for group in _alike(self.lengths, PADDING.get(self.model.device.type, 0)):
            last, cache = self._read([prompt[shared:] for prompt in prompts[group]], opening)
            logits.append(last)
            for number, layer in enumerate(cache.layers):
                _, heads, length, size = layer.keys.shape
                if number == len(self.shelves):
                    self.shelves.append(layer.keys.new_zeros(2, len(prompts), heads, max(self.lengths), size))
                self.shelves[number][:, group, :, :length] = torch.stack([layer.keys, layer.values])
        return torch.cat(logits)

    def _read(self, texts: Sequence[Sequence[int]], opening: Any) -> tuple[Tensor, Any]:
        """Each text's last logits, and their cache. Padding comes last, where no real token sees it."""
        longest = max(map(len, texts))
        ids = torch.tensor([[*text, *[0] * (longest - len(text))] for text in texts], device=self.model.device)
        ends = torch.tensor([[len(text) - 1] for text in texts], device=self.model.device)
        cache = copy.deepcopy(opening)
        if cache is not None and len(texts) > 1:
            cache.batch_repeat_interleave(len(texts))
        self.positions += ids.numel()
        mask = ids.new_ones(len(texts), longest + (0 if cache is None else cache.get_seq_length()))
        output = self.model(ids, attention_mask=mask, cache=cache, use_cache=True, logits_to_keep=ends)
        return output.logits[:, 0], output.cache

    def step(self, level: Level) -> Tensor:
        slots = self.slots.assign(level)
        self._fit_shelves(sorted(set(level.prompts)), self.slots.visible.shape[1])
        shelf_of = {prompt: shelf for shelf, prompt in enumerate(self.shelved)}
        shelves = [shelf_of[prompt] for prompt in level.prompts]
        self.seating, self.targets = Seating(shelves, len(self.shelved)), torch.tensor(np.array([shelves, slots]))
        self.prepared: dict[torch.device, tuple[Tensor, Tensor]] = {}
        positions = [self.lengths[prompt] + level.depth - 1 for prompt in level.prompts]
        ids, position_ids = torch.tensor([level.tokens, positions], device=self.model.device)[:, :, None]
        self.positions += len(level.tokens)
        unused = torch.ones_like(ids)  # without a mask, GPT-2 searches the ids for padding and warns of it
        with self.attention.to(self._attend):
            return self.model(ids, attention_mask=unused, position_ids=position_ids, use_cache=False).logits[:, -1]

    def _fit_shelves(self, live: list[int], slots: int) -> None:
        """Drop the shelves of finished prompts, and lengthen the rest with some room to spare."""
        keep = [self.shelved.index(prompt) for prompt in live] if live != self.shelved else None
        short = slots - self.shelves[0].shape[3]
        for number, shelf in enumerate(self.shelves):
            shelf = shelf[:, keep] if keep else shelf
            self.shelves[number] = torch.nn.functional.pad(shelf, (0, 0, 0, short + slots // 4)) if short > 0 else shelf
        self.shelved = live

    def _attend(self, module: Any, query: Tensor, keys: Tensor, values: Tensor, _: Any, **options: Any) -> Any:
        """Shelve the new tokens' keys and values, all [rows, heads, 1, d], and attend to what each row sees."""
        if query.device not in self.prepared:  # a sharded model has several
            self.prepared[query.device] = (
                self.targets.to(query.device),
                self._mask(query, query.shape[1] // keys.shape[1]),
            )
        (shelves, slots), mask = self.prepared[query.device]
        all_keys, all_values = self.shelves[module.layer_idx][:, :, :, : mask.shape[-1]]
        all_keys[shelves, :, slots], all_values[shelves, :, slots] = keys[:, :, 0], values[:, :, 0]
        return self.seating.attend(query[:, :, 0], all_keys, all_values, mask, options.get("scaling"))[:, None], None

    def _mask(self, like: Tensor, sharing: int) -> Tensor:
        seating, visible = self.seating, self.slots.visible
        hidden = np.zeros((seating.count * seating.width, visible.shape[1]), dtype=bool)  # an empty seat sees all
        hidden[seating.seats] = ~visible
        mask = like.new_zeros(hidden.shape).masked_fill_(torch.from_numpy(hidden).to(like.device), -torch.inf)
        return mask.view(seating.count, 1, seating.width, -1).repeat_interleave(sharing, dim=2)
