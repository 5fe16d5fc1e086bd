"""Serving in 16 bits or fewer: a card may lack bfloat16, and scores may overflow."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..core import PARTS, EndpointHandler, Job, Setting, log

OVERFLOW = (
    "the model's scores are not finite numbers, as when it overflows in float16; load it with dtype='bfloat16', or "
    "with dtype='float32' on a card without that (and quantize='4bit' if it then does not fit)"
)


class HalfPrecision(EndpointHandler):
    serves = {"16 bits or fewer"}

    def load(self, folder: Path) -> None:
        if self.tuned["dtype"] == "bfloat16" and not supports_bfloat16(choose_device()):
            log.warning("Tuned in bfloat16, which this card lacks; serving in float16.")
            self.tuned = self.tuned | {"dtype": "float16"}
        super().load(folder)

    def call_model(self, job: Job, ids: torch.Tensor, mask: torch.Tensor, arguments: Setting) -> Any:
        with refusing_overflow(self.model, job.keywords):
            return super().call_model(job, ids, mask, arguments)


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


PARTS.append(HalfPrecision)
