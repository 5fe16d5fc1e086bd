"""How much memory a model's weights take, known before they are fetched."""

import importlib.util
from collections.abc import Mapping
from typing import Any

import torch

from ...decoding import hardware
from ..checkpoint import Checkpoint

QUANTIZE_BITS = {"4bit": 4.5, "8bit": 8}  # for a weight, with its share of the scales
HEADROOM = 1.25  # times the weights
SHARE_OF_ONE_GPU = 0.97  # that weights may take; loading them needs the rest
SHARE_WHEN_SPREAD = 0.9  # accelerate places whole layers, and transformers keeps as much again back when it quantises


def check_weights_fit(checkpoint: Checkpoint, device: str, dtype: torch.dtype) -> None:
    needed = size_of(checkpoint, dtype, device)
    room = bytes_for_weights(checkpoint, device)
    if needed is None or needed <= room:
        return
    remedies = []
    if dtype == torch.float32:
        remedies.append(f"dtype='bfloat16' ({_in_gb(size_of(checkpoint, torch.bfloat16, device))})")
    if not checkpoint.saved_quantization and checkpoint.profile.get("quantize") != "4bit":
        remedies.append(f"quantize='4bit' ({_in_gb(size_of(checkpoint, dtype, device, '4bit'))})")
    remedy = "Close other models, or use a larger machine or a smaller model"
    if remedies:
        remedy += f", or pass {' or '.join(remedies)}"
    precision = checkpoint.profile.get("quantize") or hardware.dtype_name(dtype)
    if checkpoint.saved_quantization:
        precision = "the form in which this device loads them"
    raise MemoryError(
        f"{checkpoint.base.name} needs {_in_gb(needed)} for its weights in {precision}, and {device} has "
        f"{_in_gb(room)} free for them, so they were not fetched. {remedy}."
    )


def bytes_for_weights(checkpoint: Checkpoint, device: str) -> int:
    if not device.startswith("cuda"):
        return hardware.free_bytes(device)
    free = hardware.free_on_each_gpu() if device == "cuda" else [hardware.free_bytes(device)]
    return int(max(SHARE_OF_ONE_GPU * max(free), _bytes_when_spread(checkpoint, free)))


def _bytes_when_spread(checkpoint: Checkpoint, free: list[int]) -> float:
    return sum(free) * SHARE_WHEN_SPREAD ** (2 if checkpoint.is_quantised else 1)


def _in_gb(size: int | None) -> str:
    return f"{(size or 0) / 1e9:.1f} GB"


def device_map(checkpoint: Checkpoint, device: str, dtype: torch.dtype) -> Any:
    """Prefer one GPU that holds the whole model: split over several, its layers only take turns."""
    if device != "cuda":
        return {"": device}
    size = size_of(checkpoint, dtype, device)
    if size is None:
        return "auto"
    free = hardware.free_on_each_gpu()
    for gpu, own in enumerate(free):
        if own >= HEADROOM * size:
            return {"": gpu}
    if sum(map(bool, free)) > 1 and size <= _bytes_when_spread(checkpoint, free):
        return "auto"
    return {"": free.index(max(free))}  # "auto" would keep a part of it back, and offload


def size_of(checkpoint: Checkpoint, dtype: torch.dtype, device: str = "cpu", quantize: str | None = None) -> int | None:
    """The bytes that the weights take once they are loaded. None if that cannot be told beforehand."""
    quantize = quantize or checkpoint.profile.get("quantize")
    saved = checkpoint.saved_quantization
    bits: float | None = 8 * dtype.itemsize
    if quantize:
        bits = QUANTIZE_BITS[quantize]
    elif saved:
        bits = _bits_as_loaded(saved, device, dtype)
    if bits is None:
        return None
    # Embeddings are never quantised. bitsandbytes also leaves the experts of a mixture, which are one tensor.
    quantises_experts = quantiser_of(checkpoint.config) not in (None, "bitsandbytes")
    skeleton = checkpoint.skeleton()
    embeddings = [module for module in skeleton.modules() if isinstance(module, torch.nn.Embedding)]
    kept = {id(module.weight) for module in (*embeddings, skeleton.get_output_embeddings()) if module is not None}
    total = sum(buffer.numel() for buffer in skeleton.buffers()) * dtype.itemsize
    for weight in skeleton.parameters():
        is_matrix = weight.ndim == 2 or (weight.ndim == 3 and quantises_experts)
        if is_matrix and id(weight) not in kept:
            total += weight.numel() * bits / 8
        else:
            total += weight.numel() * dtype.itemsize
    return int(total)


def _bits_as_loaded(saved: Mapping[str, Any], device: str, dtype: torch.dtype) -> float | None:
    """The bits that a weight takes once loaded under this `quantization_config`, or None if that is unknown."""
    method = saved.get("quant_method", "bitsandbytes")  # its early files name no method
    capability = (0, 0)
    if device.startswith("cuda"):
        capability = torch.cuda.get_device_capability(device)
    if method == "bitsandbytes":
        return QUANTIZE_BITS["4bit" if saved.get("load_in_4bit") else "8bit"]
    if method == "fp8" and capability >= (8, 9):
        return 8
    if method == "mxfp4" and capability >= (7, 5) and all(map(importlib.util.find_spec, ("kernels", "triton"))):
        return 4.25
    if method in ("fp8", "mxfp4", "compressed-tensors"):
        return 8 * dtype.itemsize
    if saved.get("bits"):
        return saved["bits"] + 0.25
    return None


def quantiser_of(config: Any) -> str | None:
    found = getattr(config, "quantization_config", None)
    if not found:
        return None
    values = found if isinstance(found, dict) else found.to_dict()
    method = values.get("quant_method", "bitsandbytes")  # its early files name no method
    return getattr(method, "value", method)
