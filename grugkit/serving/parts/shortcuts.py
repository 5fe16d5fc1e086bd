"""What the parts that save time have in common. In float32 a shortcut changes no text, or it is not taken."""

from collections.abc import Callable
from typing import Any

import torch

from ..core import EndpointHandler, Job, Prompt, log, main_device
from ..texts import as_ids

# A job with any other keyword takes no shortcut, since that may read the padding, or change the cache or the prompt.
PLAIN_KEYWORDS = {
    *("do_sample", "temperature", "top_p", "top_k", "min_p", "typical_p", "suppress_tokens"),
    *("num_beams", "length_penalty", "early_stopping", "min_new_tokens", "max_new_tokens"),
    *("repetition_penalty", "no_repeat_ngram_size", "presence_penalty", "frequency_penalty"),
    *("stop", "stop_strings", "answer_stop", "reasoning", "json_schema", "choices", "lookup"),
    *("eos_token_id", "pad_token_id", "bos_token_id", "decoder_start_token_id", "use_cache"),
}
PLAIN_AFTER_AN_ENCODER = {*PLAIN_KEYWORDS, "forced_bos_token_id", "forced_eos_token_id"}
TRIAL = tuple(range(41, 57))  # any tokens would do
# The error that rounding may cause, as a share of the standard deviation.
FLOAT32_TOLERANCE = 1e-3
HALF_TOLERANCE = 0.25


class Shortcuts(EndpointHandler):
    def takes_shortcuts(self, job: Job) -> bool:
        plain = PLAIN_AFTER_AN_ENCODER if self.model.config.is_encoder_decoder else PLAIN_KEYWORDS
        is_plain = all(name in plain for name, value in job.keywords.items() if value)
        return is_plain and job.keywords.get("use_cache", True) and self.is_within("shortcuts_up_to", job)

    def is_within(self, limit: str, job: Job) -> bool:
        return len(job.prompt.ids) + job.keywords["max_new_tokens"] <= self.facts.get(limit, 0)

    def up_to_its_end(self, job: Job, output: torch.Tensor, criteria: list[Any]) -> torch.Tensor:
        """An output of one row, without the tokens that came after a plain call would have stopped."""
        eos = as_ids(job.keywords["eos_token_id"])
        start = self.start(job.prompt)
        for end, token in enumerate(output[0, start:].tolist(), start + 1):
            if token in eos or any(has_ended(output[:, :end], None)[0] for has_ended in criteria):
                return output[:, :end]
        return output

    def passes(self, shortcut: str, trial: Callable[[], bool]) -> bool:
        """Models and versions of transformers differ too much for a list of names, so a few tokens decide."""
        try:
            if trial():
                return True
            cause = "gave other scores"
        except Exception as error:  # a model that was not made for it may fail in any way
            cause = f"failed with {error!r:.200}"
        log.warning("Serving the same text without %s, as a trial %s.", shortcut, cause)
        return False

    def bare_call(self, rows: Any, steps: int, mask: Any = None, **more: Any) -> Any:
        """`generate` with its logits and its cache. It writes fixed tokens, so that calls can be compared."""
        ids = torch.tensor(rows, device=main_device(self.model))
        mask = torch.ones_like(ids) if mask is None else torch.tensor(mask, device=ids.device)
        arguments = {"do_sample": False, "num_beams": 1, "max_new_tokens": steps, "use_cache": True, **more}
        arguments |= {"prefix_allowed_tokens_fn": lambda *_: [TRIAL[0]], "num_return_sequences": 1}
        arguments |= {"output_logits": True, "return_dict_in_generate": True}
        return self.call_model(Job(Prompt("", ()), {}), ids, mask, arguments)

    def agree(self, found: torch.Tensor, expected: torch.Tensor) -> bool:
        finite = expected.isfinite()
        error = found[finite].float() - expected[finite].float()
        return bool(error.square().mean().sqrt() <= tolerance(self.model) * expected[finite].float().std())


def tolerance(model: Any) -> float:
    if model.dtype == torch.float32 and not getattr(model, "is_quantized", False):
        return FLOAT32_TOLERANCE
    return HALF_TOLERANCE
