"""Quantising the weights to 4 or 8 bits as they load."""

import importlib.util
import logging
import sys
from typing import Any

import torch
import transformers

from ..core import PARTS, EndpointHandler


class Quantize(EndpointHandler):
    serves = {"quantised weights"}

    def from_pretrained(self, what: str, source: str, **options: Any) -> Any:
        if what == "model" and self.profile.get("quantize"):
            options["quantization_config"] = quantization_config(self.profile["quantize"], self.tuned["dtype"])
        elif what == "model" and self.facts["loading"]["quantised"]:
            import_bitsandbytes()
        return super().from_pretrained(what, source, **options)


def quantization_config(quantize: str, dtype: torch.dtype | str) -> Any:
    """For `from_pretrained`. `dtype` is the one to compute in."""
    if not import_bitsandbytes():
        raise ImportError("quantize needs bitsandbytes: pip install bitsandbytes, or grugkit's [quantize] extra")
    if quantize == "8bit":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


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


PARTS.append(Quantize)
