"""The kernels that the tree's forward calls use."""

import contextlib
import functools
import platform
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from ..serving.core import ATTENTION
from . import hardware

SMALLEST_FOR_ONEDNN = 1 << 16  # weights in a layer
PACKED_SHARE = 1 / 8  # the most of the free memory that packed weights may take
# Outside these, MKL is about as fast there or faster, and oneDNN holds memory for every shape that it has seen.
ROWS_FOR_ONEDNN_ON_INTEL = range(8, 48)


class Kernels:
    """On x86, torch multiplies float32 with MKL, which is half as fast as oneDNN on AMD's processors."""

    def __init__(self, model: Any, pack: bool) -> None:
        """`pack` allows a second copy of the weights, in the order that oneDNN reads fastest."""
        self.forwards: dict[torch.nn.Module, Any] = {}
        if not torch.backends.mkldnn.is_available() or platform.machine().lower() not in ("x86_64", "amd64"):
            return
        layers = [layer for layer in model.modules() if _suits_onednn(layer)]
        if _is_intel():  # where packing gains too little for its memory
            self.forwards = {layer: functools.partial(_linear_on_intel, layer.weight, layer.bias) for layer in layers}
            return
        size = sum(layer.weight.nbytes for layer in layers)
        pack = pack and 0 < size < PACKED_SHARE * hardware.free_bytes("cpu")
        for layer in layers:
            weight = layer.weight
            if pack:
                weight = torch.ops.mkldnn._reorder_linear_weight(weight.data, 64)
            self.forwards[layer] = functools.partial(_linear, weight, layer.bias)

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


def _linear(weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")


def _linear_on_intel(weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    if input.numel() // input.shape[-1] in ROWS_FOR_ONEDNN_ON_INTEL:
        return _linear(weight, bias, input)
    return torch.nn.functional.linear(input, weight, bias)
