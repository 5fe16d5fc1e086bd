"""All the arrays that a step needs on a device, uploaded in one transfer."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Upload = Callable[[torch.device], Tensor]  # gives one array of a buffer as a tensor on that device


class TransferBuffer:
    """Add every array first. The whole buffer is uploaded when any of them is first used on a device."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self._size = 0
        self._uploaded: dict[torch.device, dict[type, Tensor]] = {}

    def add(self, values: ArrayLike) -> Upload:
        """Whole numbers arrive as int64, and others as float32."""
        array = np.asarray(values)
        dtype = np.float32 if array.dtype.kind == "f" else np.int32
        self._arrays.append(array.astype(dtype, copy=False).ravel().view(np.int32))
        span = slice(self._size, self._size + array.size)
        shape = array.shape
        self._size = span.stop
        return lambda device: self._on(device)[dtype][span].view(shape)

    def _on(self, device: torch.device) -> dict[type, Tensor]:
        if device not in self._uploaded:
            words = torch.from_numpy(np.concatenate(self._arrays))
            words = words.to(device, non_blocking=device.type == "cuda")
            self._uploaded[device] = {np.float32: words.view(torch.float32), np.int32: words.long()}
        return self._uploaded[device]
