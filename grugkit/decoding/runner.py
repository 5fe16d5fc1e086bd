"""What the loop needs of a forward pass, and what all of them have in common."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from ..serving.jobs import main_device
from .kernels import Kernels
from .parcel import Parcel
from .schedule import Limits, Manner
from .tree import Level


class Unsuited(Exception):
    """The model needs what this forward pass cannot give."""


@dataclass
class Layout:
    """What the first forward call showed of a model's attention."""

    sources: list[int] = field(default_factory=list)  # for each call of attention, the first with the same keys
    key_size: int = 1  # elements in a token's keys, in the widest layer


def cache_keyword(model: Any) -> str | None:
    """`past_key_values` was renamed in transformers 5.27."""
    takes = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in takes), None)


class Runner(ABC):
    """Rows are numbered as in the forest: a step's children first, then the prompts that are read."""

    manner: Manner
    start: int | None = None  # the token that an encoder-decoder's decoder begins with

    def __init__(self, model: Any, layout: Layout, kernels: Kernels) -> None:
        self.model, self.layout, self.kernels = model, layout, kernels
        self.device, self.cache_keyword = main_device(model), cache_keyword(model) or ""
        self.takes = inspect.signature(model.forward).parameters
        self.limits = Limits(1, 1)  # what to allocate for
        self.positions = 0  # how many tokens the model has computed

    @abstractmethod
    def read(self, prompts: Sequence[tuple[int, ...]], last: tuple[int, ...]) -> Iterator[Tensor | None]:
        """Add a row for each prompt; `last` is that of the row before. Yields any logits after each forward call."""

    @abstractmethod
    def step(self, level: Level, parcel: Parcel) -> Tensor | None:
        """The logits of the level's rows, if it has any."""

    @abstractmethod
    def held(self) -> tuple[list[Tensor], list[Tensor]]:
        """A token's keys and values, and a row's recurrent states, as samples to measure."""

    def slots_in_use(self, parents: np.ndarray | None = None) -> int:
        """Now, or after a step from these rows. A batch that does not roll is admitted for its worst case instead."""
        return 0

    def _call(self, cache: Any, logits_to_keep: Any = None, **inputs: Any) -> Any:
        if logits_to_keep is not None and "logits_to_keep" in self.takes:
            inputs["logits_to_keep"] = logits_to_keep
        with self.kernels.chosen():
            return self.model(**{"use_cache": True, self.cache_keyword: cache, **inputs})
