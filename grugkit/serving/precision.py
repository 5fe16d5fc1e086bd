"""The number types of a model: choosing one, quantising weights, their size, and noticing an overflow."""

import contextlib
import importlib.util
import logging
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers

QUANTIZE_BITS = {"4bit": 4.5, "8bit": 8}  # for a weight, with its share of the scales
OVERFLOW = (
    "the model's scores are not finite numbers, as when it overflows in float16; load it with dtype='bfloat16', or "
    "with dtype='float32' on a card without that (and quantize='4bit' if it then does not fit)"
)


def supports_bfloat16(device: str) -> bool:
    if device.startswith("cuda"):
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return True


def choose_dtype(device: str) -> torch.dtype:
    if not device.startswith(("cuda", "mps")):
        return torch.float32
    if supports_bfloat16(device):
        return torch.bfloat16
    return torch.float16


def quantization_config(quantize: str, dtype: torch.dtype | str) -> Any:
    """For `from_pretrained`. `dtype` is the one to compute in."""
    import_bitsandbytes()
    if quantize == "8bit":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def import_bitsandbytes() -> None:
    """On some processors, importing it downloads a kernel from the Hub and runs it, if it can import `kernels`."""
    if importlib.util.find_spec("bitsandbytes") is None:
        raise ImportError("quantize needs bitsandbytes: pip install bitsandbytes, or grugkit's [quantize] extra")
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would advise installing that
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def bits_as_loaded(saved: Mapping[str, Any], device: str, dtype: torch.dtype) -> float | None:
    """For a weight of a checkpoint with this `quantization_config`. Some expand as they load. None if it is unknown."""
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


def size_of(skeleton: Any, dtype: torch.dtype, bits: float, linear_only: bool) -> int:
    """The bytes of a model whose matrices take this many bits a weight, apart from its embeddings.

    `linear_only`: the experts of a mixture, which are one tensor and no linear layers, stay as they are.
    """
    embeddings = [module for module in skeleton.modules() if isinstance(module, torch.nn.Embedding)]
    kept = {id(module.weight) for module in (*embeddings, skeleton.get_output_embeddings()) if module is not None}
    total = sum(buffer.numel() for buffer in skeleton.buffers()) * dtype.itemsize
    for weight in skeleton.parameters():
        is_matrix = weight.ndim == 2 or (weight.ndim == 3 and not linear_only)
        if is_matrix and id(weight) not in kept:
            total += weight.numel() * bits / 8
        else:
            total += weight.numel() * dtype.itemsize
    return int(total)


def refuse_overflow(model: Any, inputs: Any, output: Any) -> None:
    """A forward hook. `generate` would take the argmax of NaN, which is the token 0, and give an empty reply."""
    logits = getattr(output, "logits", None)
    if logits is not None and not logits[:, -1].max().isfinite():
        raise FloatingPointError(OVERFLOW)


@contextlib.contextmanager
def refusing_overflow(model: Any, keywords: Mapping[str, Any]) -> Iterator[None]:
    """For a call of `generate` with these keywords, unless they ask it to mend such scores."""
    if keywords.get("remove_invalid_values"):
        yield
        return
    if hasattr(model, "get_base_model"):  # peft's wrapper, which `generate` does not call
        model = model.get_base_model()
    with model.register_forward_hook(refuse_overflow):
        yield
