"""Whether a runner's logits are the model's own, to within the model's own rounding error."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..serving.handler_features.speedups import FLOAT32_TOLERANCE, HALF_TOLERANCE, tolerance
from .runner import ModelRunner, TokenIds

ROUNDING_MARGIN = 2.5  # times the model's own error


class Sample(NamedTuple):
    """A runner's logits after each of the last few tokens of a sequence."""

    prompt: TokenIds
    generated: Sequence[int]
    logits: Tensor  # [steps, vocabulary]


def agrees(runner: ModelRunner, samples: Sequence[Sample]) -> bool:
    """Whether the logits match the model's. If it gives no finite one they do, and sampling then reports that."""
    expected = _uncached_logits(runner, samples)
    if not expected.isfinite().any():
        return True
    errors = _errors(torch.cat([sample.logits for sample in samples]).float().cpu(), expected)
    if errors.max() <= FLOAT32_TOLERANCE:
        return True
    if tolerance(runner.model) == FLOAT32_TOLERANCE or not errors.isfinite().all():
        return False
    with _rounded_differently(runner.model):
        rounding = _errors(_uncached_logits(runner, samples), expected)
    # Rounding can send one token to another expert, so the worst error is held only loosely.
    by_sample = errors.split([len(sample.logits) for sample in samples])
    is_usually_close = all(own.median() <= ROUNDING_MARGIN * rounding.median() for own in by_sample)
    is_never_far = errors.max() <= max(HALF_TOLERANCE, ROUNDING_MARGIN * float(rounding.max()))
    return bool(is_usually_close and is_never_far)


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    """For each row, the standard deviation of its errors over that of its logits."""
    finite = expected.isfinite().all(0)  # some models rule tokens out
    return (found - expected)[:, finite].std(1) / expected[:, finite].std(1)


@contextlib.contextmanager
def _rounded_differently(model: Any) -> Iterator[None]:
    """Move the embeddings by about their last bit, so that all that follows rounds in another way."""
    dtype = torch.bfloat16 if getattr(model, "is_quantized", False) else model.dtype
    generator = torch.Generator().manual_seed(0)

    def nudge(module: Any, arguments: Any, embedded: Tensor) -> Tensor:
        noise = torch.rand(embedded.shape, generator=generator).to(embedded.device) - 0.5
        return (embedded * (1 + torch.finfo(dtype).eps * noise)).to(embedded.dtype)

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):
                hooks.enter_context(module.register_forward_hook(nudge))
        yield


def _uncached_logits(runner: ModelRunner, samples: Sequence[Sample]) -> Tensor:
    def tensor(ids: Any) -> Tensor:
        return torch.tensor([list(ids)], device=runner.device)

    parts = []
    for prompt, generated, logits in samples:
        if runner.start_token is None:
            ids = tensor([*prompt, *generated])
            inputs = {"position_ids": tensor(range(ids.shape[1]))}
        else:
            ids = tensor(prompt)
            inputs = {"decoder_input_ids": tensor([runner.start_token, *generated])}
        with runner.kernels.applied():
            output = runner.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **inputs)
        parts.append(output.logits[0, -len(logits) :])
    return torch.cat(parts).float().cpu()
