"""Choosing a device and dtype, and knowing beforehand whether a model fits."""

import contextlib
import gc
import platform
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import torch

from ..serving.handler import main_device

DTYPES = ("float32", "bfloat16", "float16")
OUT_OF_MEMORY = re.compile("out of memory|allocate memory|not enough memory|_ALLOC_FAILED|invalid buffer size", re.I)
CGROUP = Path("/sys/fs/cgroup")
CGROUP_FILES = (  # versions 2 and 1
    ("memory.max", "memory.current", ""),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_"),
)


def choose_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available():
        return "mps"
    return "cpu"


def supports_bfloat16(device: str) -> bool:
    if device.startswith("cuda"):
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return True


def device_name(device: Any) -> str:
    """The device asked for, if this machine has it. "cuda" spreads a model over the GPUs if none holds it."""
    if device is None or device == "auto":
        return choose_device()
    try:
        wanted = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be 'cpu', 'cuda', 'cuda:N', 'mps' or 'meta', got {device!r}") from None
    present = {"cpu": 1, "meta": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if (wanted.index or 0) >= present.get(wanted.type, 0):
        raise ValueError(f"this machine has no device {str(wanted)!r}; leave device out to use {choose_device()}")
    if wanted.type == "cuda":
        return str(wanted)
    return wanted.type


def choose_dtype(device: str) -> torch.dtype:
    if not device.startswith(("cuda", "mps")):
        return torch.float32
    if supports_bfloat16(device):
        return torch.bfloat16
    return torch.float16


def dtype_for(dtype: Any, device: str) -> torch.dtype:
    if dtype is None or dtype == "auto":
        return choose_dtype(device)
    if dtype_name(dtype) not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, got {dtype!r}")
    return getattr(torch, dtype_name(dtype))


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def for_device(table: Mapping[str, Any], device: torch.device) -> Any:
    """A table's entry for this kind of device, or else the CPU's."""
    return table.get(device.type, table["cpu"])


def free_bytes(device: str | torch.device) -> int:
    device = torch.device(device)
    if device.type == "mps":  # it shares the host's memory, but may use only a part of it
        allowed = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        return min(allowed, free_bytes("cpu"))
    if device.type != "cuda":
        return min([psutil.virtual_memory().available, *_container_free_bytes()])
    try:
        unused, _ = torch.cuda.mem_get_info(device.index)
    except RuntimeError:  # as for a GPU that is full, or that another process holds exclusively
        return 0
    return unused + torch.cuda.memory_reserved(device.index) - torch.cuda.memory_allocated(device.index)


def free_on_each_gpu() -> list[int]:
    return [free_bytes(f"cuda:{gpu}") for gpu in range(torch.cuda.device_count())]


def tells_its_peak(device: torch.device) -> bool:
    return device.type == "cuda"


def _container_free_bytes() -> Iterator[int]:
    """The free memory within a container's limit. Cached files count as free, as they do on the machine."""
    for limit, used, prefix in CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError):  # there is no such file, or the limit is "max"
            room = int((CGROUP / limit).read_text()) - int((CGROUP / used).read_text())
            lines = (CGROUP / limit).with_name("memory.stat").read_text().splitlines()
            counts = dict(line.split() for line in lines)
            yield room + int(counts.get(f"{prefix}active_file", 0)) + int(counts.get(f"{prefix}inactive_file", 0))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(OUT_OF_MEMORY.search(str(error)))


def unless_out_of_memory(work: Callable[..., Any], *arguments: Any) -> Any:
    """`work`'s result, or None with its memory given back."""
    try:
        return work(*arguments)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    release_memory()
    return None


def not_finite(dtype: torch.dtype) -> FloatingPointError:
    if dtype == torch.float16:
        return FloatingPointError(
            "the model's scores are not finite numbers, as it overflows in float16; load it with dtype='bfloat16', or "
            "with dtype='float32' on a GPU without that (and quantize='4bit' if it then does not fit)"
        )
    return FloatingPointError(
        f"the model's scores are not finite numbers in {dtype_name(dtype)}, also through plain generate; check that "
        "its weights and any adapter hold no NaN, as they do after training has diverged"
    )


def weights_bytes(model: Any) -> int:
    """The size of the weights, with the scales that bitsandbytes keeps beside them."""
    tensors = [*model.parameters(), *model.buffers()]
    scales = [getattr(getattr(tensor, "quant_state", None), "absmax", None) for tensor in tensors]
    return sum(tensor.nbytes for tensor in (*tensors, *scales) if tensor is not None)


def placement(model: Any) -> str:
    """Where the weights are, in words."""
    devices = {str(parameter.device).replace("meta", "offloaded") for parameter in model.parameters()}
    text = " + ".join(sorted(devices))
    device = main_device(model)
    if device.type == "cuda":
        text += f" ({torch.cuda.get_device_name(device)})"
    return text


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type} ({platform.machine()})"


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()
