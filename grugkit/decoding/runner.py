"""The interface of a forward pass. `kv_cache`, `cache_rows` and `seq2seq` implement it."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from ..serving.handler import main_device
from ..serving.handler_features.prefix_cache import cache_keyword
from .kernels import Kernels
from .scheduler import Capabilities, Limits
from .transfer import TransferBuffer
from .tree import Level

TokenIds = tuple[int, ...]


class UnsupportedModel(Exception):
    """The model needs something that this runner cannot give."""


@dataclass
class AttentionLayout:
    """What the probe's forward calls showed of a model."""

    key_sources: list[int] = field(default_factory=list)  # for each attention layer, the first with the same keys
    key_size: int = 1  # elements in a token's keys, in the widest layer
    score_heads: int = 0  # attention heads whose scores are held in memory, as sinks and soft caps need
    resumes_states: bool = False  # a prompt can go on from the recurrent states at the end of its prefix
    pads_decoder: bool = False  # an encoder-decoder's rows can be at different depths


class ModelRunner(ABC):
    """Runs the model on a forest's rows: those of a decode step first, and then the prompts that are prefilled."""

    capabilities: Capabilities
    splits_prompts = False  # so that a long one is read in several forward calls
    start_token: int | None = None  # the token that an encoder-decoder's decoder begins with

    def __init__(self, model: Any, layout: AttentionLayout, kernels: Kernels, prompts: Sequence[TokenIds]) -> None:
        """`prompts` are all that are to come."""
        self.model = model
        self.layout = layout
        self.kernels = kernels
        self.device = main_device(model)
        self.cache_keyword = cache_keyword(model)
        self.takes_logits_to_keep = "logits_to_keep" in inspect.signature(model.forward).parameters
        self.limits = Limits(rows=1, slots=1, prefill=128)  # what to allocate for
        self.positions = 0  # how many tokens the model has computed

    @abstractmethod
    def prefill(self, prompts: Sequence[TokenIds], previous_prompt: TokenIds) -> Iterator[Tensor | None]:
        """Add a row for each prompt. After each forward call, yields the logits of the prompts that it completed."""

    @abstractmethod
    def decode(self, level: Level, buffer: TransferBuffer) -> Tensor | None:
        """The logits of the level's rows, if it has any."""

    @abstractmethod
    def memory_samples(self) -> tuple[list[Tensor], list[Tensor]]:
        """One token's keys and values, and one row's recurrent states, whose sizes can be measured."""

    def slots_in_use(self, parents: np.ndarray | None = None) -> int:
        """The KV cache's slots in use now, or after a step from these rows. A runner that shares none gives 0."""
        return 0

    def call_model(self, cache: Any, logits_to_keep: Any = None, **inputs: Any) -> Any:
        """The model's forward call."""
        inputs[self.cache_keyword] = cache
        inputs.setdefault("use_cache", True)
        if logits_to_keep is not None and self.takes_logits_to_keep:
            inputs["logits_to_keep"] = logits_to_keep
        with self.kernels.applied():
            return self.model(**inputs)
