"""Weights of 4 or 8 bits."""

import importlib.util
import logging
import sys
from typing import Any

import transformers


def loading_options(quantize: str | None, dtype: str) -> dict[str, Any]:
    """Options for `from_pretrained`. `quantize` is None for weights that were saved so. It computes in `dtype`."""
    is_installed = import_bitsandbytes()
    if not quantize:
        return {}
    if not is_installed:
        raise ImportError("quantize needs bitsandbytes: pip install bitsandbytes, or grugkit's [quantize] extra")
    bits: dict[str, Any] = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    if quantize == "8bit":
        bits = {"load_in_8bit": True}
    return {"quantization_config": transformers.BitsAndBytesConfig(**bits)}


def import_bitsandbytes() -> bool:
    """Import it before peft or transformers does, and say whether it is installed.

    On some processors, importing it downloads a kernel from the Hub and runs it, if it can import `kernels`.
    """
    if importlib.util.find_spec("bitsandbytes") is None:
        return False
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would advise installing that
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
    return True
