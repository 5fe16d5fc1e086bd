"""All the arrays that a step needs on a device, sent there in one transfer."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Sent = Callable[[torch.device], Tensor]


class Parcel:
    """Add everything first. It goes to a device when any part of it is first wanted there."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self._size = 0
        self._on: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def add(self, values: ArrayLike) -> Sent:
        """Whole numbers arrive as int64, and others as float32."""
        array = np.asarray(values)
        whole = array.dtype.kind != "f"
        self._arrays.append(array.astype(np.int32 if whole else np.float32, copy=False).ravel().view(np.int32))
        place, shape = slice(self._size, self._size + array.size), array.shape
        self._size = place.stop
        return lambda device: self._opened(device)[whole][place].view(shape)

    def _opened(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if device not in self._on:
            words = torch.from_numpy(np.concatenate(self._arrays)).to(device, non_blocking=device.type == "cuda")
            self._on[device] = words.view(torch.float32), words.long()
        return self._on[device]
