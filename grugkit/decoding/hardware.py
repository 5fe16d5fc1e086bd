"""Choosing a device and dtype, and knowing beforehand whether a model fits."""

import copy
import gc
import itertools
from typing import Any

import psutil
import torch

from ..serving.checkpoint import Checkpoint, choose_device, choose_dtype, choose_loader

DTYPES = ("float32", "bfloat16", "float16")


def device_name(device: Any) -> str:
    """The device asked for, if this machine has it. "cuda" spreads a model over all GPUs."""
    if device is None or device == "auto":
        return choose_device()
    try:
        wanted = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be 'cpu', 'cuda', 'cuda:N', 'mps' or 'meta', got {device!r}") from None
    present = {"cpu": 1, "meta": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if (wanted.index or 0) >= present.get(wanted.type, 0):
        raise ValueError(f"this machine has no device {str(wanted)!r}; leave device out to use {choose_device()}")
    return str(wanted) if wanted.type == "cuda" else wanted.type


def dtype_for(dtype: Any, device: str) -> torch.dtype:
    if dtype is None or dtype == "auto":
        return choose_dtype(device)
    if dtype_name(dtype) not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, got {dtype!r}")
    return getattr(torch, dtype_name(dtype))


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def free_bytes(device: str | torch.device) -> int:
    """Free memory on a device. Plain "cuda" adds up all GPUs."""
    device = torch.device(device)
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cards = range(torch.cuda.device_count()) if device.index is None else [device.index]
    return sum(
        torch.cuda.mem_get_info(card)[0] + torch.cuda.memory_reserved(card) - torch.cuda.memory_allocated(card)
        for card in cards
    )


def skeleton(checkpoint: Checkpoint) -> Any:
    """The model without its weights, built from its config alone."""
    config = copy.deepcopy(checkpoint.config)
    loader = choose_loader(config, checkpoint.profile)
    with torch.device("meta"):
        if hasattr(loader, "from_config"):
            return loader.from_config(config, **checkpoint.trust)
        return loader(config if isinstance(config, loader.config_class) else config.get_text_config())


def check_room(model: Any, name: str, device: str, dtype: torch.dtype) -> None:
    if getattr(model.config, "quantization_config", None):  # its size cannot be told from its shapes
        return
    need = sum(tensor.numel() for tensor in itertools.chain(model.parameters(), model.buffers())) * dtype.itemsize
    if need > (free := free_bytes(device)):
        raise MemoryError(
            f"{name} needs {need / 1e9:.1f} GB for its weights in {dtype_name(dtype)}, and {device} has "
            f"{free / 1e9:.1f} GB free, so its weights were not fetched. Close other models, or use a larger machine "
            "or a smaller model" + (", or pass dtype='bfloat16'." if dtype == torch.float32 else ".")
        )


def placement(model: Any) -> str:
    """Where the weights are, in words."""
    places = sorted({str(parameter.device) for parameter in model.parameters()})
    card = f" ({torch.cuda.get_device_name(model.device)})" if model.device.type == "cuda" else ""
    return " + ".join(places) + card


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()
