"""The kernels that the tree's forward calls use."""

import contextlib
import functools
import math
import platform
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from ..serving.handler import ATTENTION

SMALLEST_FOR_ONEDNN = 1 << 16  # weights in a layer
ROW_STEPS = {16: 1, 256: 8, 512: 16, math.inf: 64}  # up to so many rows, they are padded to a multiple of this
# Outside these, MKL is about as fast there, or faster.
ROWS_FOR_ONEDNN_ON_INTEL = range(8, 48)


class Kernels:
    """Chooses the kernels. On x86, torch multiplies float32 with MKL, which on AMD is half as fast as oneDNN."""

    def __init__(self, model: Any) -> None:
        self.forwards: dict[torch.nn.Module, Any] = {}
        if torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64"):
            linear = _linear_on_intel if _is_intel() else _linear
            layers = [layer for layer in model.modules() if _suits_onednn(layer)]
            self.forwards = {layer: functools.partial(linear, layer.weight, layer.bias) for layer in layers}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        try:
            for layer, forward in self.forwards.items():
                vars(layer)["forward"] = forward
            with torch.no_grad(), sdpa_kernel(ATTENTION):
                yield
        finally:
            for layer in self.forwards:
                vars(layer).pop("forward", None)


def _is_intel() -> bool:
    if not hasattr(torch.cpu, "get_capabilities"):  # an older torch
        return False
    return "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")


def _suits_onednn(layer: torch.nn.Module) -> bool:
    if type(layer) is not torch.nn.Linear or "forward" in vars(layer) or type(layer.weight) is not torch.nn.Parameter:
        return False
    return layer.weight.is_cpu and layer.weight.dtype == torch.float32 and layer.weight.numel() >= SMALLEST_FOR_ONEDNN


def _onednn(weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")


def _linear(weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    """Multiply with oneDNN. It keeps a kernel for each number of rows, so they are padded to one of a few."""
    rows = input.numel() // input.shape[-1]
    step = next(step for most, step in ROW_STEPS.items() if rows <= most)
    if rows % step == 0:
        return _onednn(weight, bias, input)
    flat = input.flatten(0, -2)
    padded = torch.cat([flat, flat[: -rows % step]])
    return _onednn(weight, bias, padded)[:rows].view(*input.shape[:-1], -1)


def _linear_on_intel(weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    if input.numel() // input.shape[-1] in ROWS_FOR_ONEDNN_ON_INTEL:
        return _onednn(weight, bias, input)
    return torch.nn.functional.linear(input, weight, bias)
