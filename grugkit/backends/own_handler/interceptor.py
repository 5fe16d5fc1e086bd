"""Intercepting the calls that a handler makes to `generate`."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch.nn.attention import sdpa_kernel

from ...common.patching import replaced
from ...decoding.hardware import not_finite
from ...profiles.parameters import AROUND_GENERATE, LIBRARY, OFF, PARAMETERS, PLUMBING, as_ids
from ...profiles.resolver import configured_parameters
from ...profiles.values import coerce
from ...serving.handler import ATTENTION, Job, Prompt, Setting, main_device
from ...serving.handler_features.lengths import SAME_LENGTH
from ...serving.handler_features.penalties import PENALTIES
from ...serving.handler_features.rare_parameters import TOKEN_IDS
from . import wrapper

GENERATE = transformers.GenerationMixin.generate
POSITIONAL = list(inspect.signature(GENERATE).parameters)[1:]  # after `self`
KNOWN = {*PARAMETERS, *PLUMBING} - {*PENALTIES, *AROUND_GENERATE}
NO_EFFECT = {"input_ids", "inputs", "attention_mask", "generation_config", "tokenizer", "max_length", "min_length"}


class GenerateCall:
    """One call of `generate`, with what it would have resolved its parameters to."""

    def __init__(self, model: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.model = model
        self.keywords = dict(zip(POSITIONAL, args, strict=False)) | keywords
        self.inputs = self.keywords.get("input_ids")
        if self.inputs is None:
            self.inputs = self.keywords.get("inputs")
        self.ids: tuple[int, ...] = () if self.inputs is None else tuple(self.inputs[0].tolist())
        self.thread = threading.current_thread()
        self.autocast = torch.is_autocast_enabled(main_device(model).type)
        self.seed = _fresh_seed(main_device(model))
        self.from_pipeline = _called_from("transformers.pipelines")
        self.from_data_loader = _called_from("transformers.pipelines.pt_utils")
        self.error: Exception | None = None
        self.tokens: tuple[int, ...] | None = None  # the new ones, once it has run
        self.passed = _values_of(self.keywords.get("generation_config"))
        merged = _values_of(model.generation_config) | self.passed | self.keywords
        self.values = {name: value for name, value in merged.items() if name in KNOWN}
        self.values |= {name: keywords[name] for name in PENALTIES if name in keywords}  # a config's are never read

    def effective(self) -> Setting:
        """Every parameter as `generate` takes it, inactive ones included."""
        values = {name: value for name, value in self.values.items() if name in PARAMETERS - TOKEN_IDS - {"use_cache"}}
        if values.get("cache_implementation") != "quantized":
            values.pop("cache_implementation", None)
        result = dict(LIBRARY)
        for new, total in SAME_LENGTH.items():
            count = values.pop(new, None)
            length = values.pop(total, None)
            if count is not None:
                result[new] = coerce(new, count)
            elif length and self.model.config.is_encoder_decoder:
                result[new] = coerce(total, length) - 1
            elif length:
                result[total] = coerce(total, length)
                del result[new]
        result |= {name: coerce(name, value) for name, value in values.items()}
        result["do_sample"] = bool(values.get("do_sample"))  # as `generate` reads it, even the text "false"
        return {name: value for name, value in result.items() if name in LIBRARY or value != OFF.get(name)}

    def job(self) -> Job:
        keywords: Setting = self.effective() | {"eos_token_id": as_ids(self.values.get("eos_token_id")) or None}
        for new, total in SAME_LENGTH.items():
            if total in keywords:
                keywords[new] = max(keywords.pop(total) - len(self.ids), 0)
        for name in configured_parameters(self.model.generation_config).keys() - set(SAME_LENGTH.values()):
            keywords.setdefault(name, self.values.get(name))  # the call switched it off, and so must the job
        start = 1 if self.model.config.is_encoder_decoder else len(self.ids)
        return Job(Prompt("", self.ids), keywords, self.seed if keywords["do_sample"] else None, start)

    def fallback_reason(self) -> str | None:
        """Why the tree cannot answer this call in `generate`'s place, or None."""
        if self.keywords.get("streamer") is not None or self.thread is not threading.current_thread():
            return "the handler uses a streamer or a thread"
        rest = [n for n, v in self.keywords.items() if n not in self.values and n not in NO_EFFECT and v is not None]
        rest += [name for name, usual in PLUMBING.items() if self.values.get(name) not in (None, usual)]
        if self.values.get("decoder_start_token_id") != self.model.generation_config.decoder_start_token_id:
            rest.append("decoder_start_token_id")
        if rest or self.inputs is None:
            return f"the handler passes {', '.join(rest) or 'no input_ids'} to generate"
        if len(self.inputs) > 1 or self._has_padding():
            return "the handler sends a batch or padding to generate"
        if self.model.training or self.autocast:
            return "the handler runs in training mode or under autocast"
        keywords = self.job().setting
        if keywords["do_sample"] and not keywords["temperature"]:
            return "the handler samples at temperature 0"
        if keywords["do_sample"] and self.seed is None:
            if self.from_data_loader:
                return "the handler passes a list to a pipeline, whose data loader uses up the seed"
            return "the handler draws random numbers of its own"
        if keywords["max_new_tokens"] < 1:
            return "the prompt fills max_length"
        return None

    def _has_padding(self) -> bool:
        mask = self.keywords.get("attention_mask")
        if mask is not None:
            return not mask.all()
        pad = self.values.get("pad_token_id")  # by which `generate` guesses a mask
        return pad in self.ids and pad not in as_ids(self.values.get("eos_token_id"))

    def run(self, max_steps: int | None = None) -> Any:
        """Make the call for real, for at most `max_steps` tokens."""
        keywords = dict(self.keywords)
        start = 1 if self.model.config.is_encoder_decoder else len(self.ids)
        if max_steps:
            criteria = [*(keywords.get("stopping_criteria") or ()), _StopAt(start + max_steps)]
            keywords.update(stopping_criteria=transformers.StoppingCriteriaList(criteria), streamer=None)
        try:
            with sdpa_kernel(ATTENTION), _refusing_overflow(self.model, self.values):
                output = wrapper.run(GENERATE, self.model, (), keywords)
        except Exception as error:
            self.error = error
            if self.keywords.get("streamer"):
                self.keywords["streamer"].end()  # or its reader would wait for ever
            raise
        self.tokens = tuple(getattr(output, "sequences", output)[0, start:].tolist())
        return output

    def answer(self, tokens: Sequence[int]) -> Any:
        """What `generate` would have returned, and streamed, had it written `tokens`."""
        prefix = self.inputs
        if prefix is None:
            prefix = torch.zeros(1, 0, dtype=torch.long)
        if self.model.config.is_encoder_decoder:
            start_token: Any = self.values.get("decoder_start_token_id", self.values.get("bos_token_id"))
            prefix = torch.full((len(prefix), 1), start_token, device=main_device(self.model))
        streamer = self.keywords.get("streamer")
        if streamer:
            streamer.put(prefix.cpu())
            for token in tokens:
                streamer.put(torch.tensor([token]))
            streamer.end()
        sequences = torch.cat([prefix, prefix.new_tensor(tokens).expand(len(prefix), -1)], dim=1)
        sequences = sequences.repeat_interleave(self.values.get("num_return_sequences") or 1, dim=0)
        self.tokens = tuple(tokens)
        if self.values.get("return_dict_in_generate"):
            return transformers.generation.GenerateDecoderOnlyOutput(sequences)
        return sequences


class _StopAt(transformers.StoppingCriteria):
    def __init__(self, length: int) -> None:
        self.length = length

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        return torch.full((len(input_ids),), input_ids.shape[1] >= self.length, device=input_ids.device)


@contextlib.contextmanager
def _refusing_overflow(model: Any, keywords: Setting) -> Iterator[None]:
    """Raise an error on logits that are not finite, for which `generate` would give an empty reply."""

    def refuse(module: Any, inputs: Any, output: Any) -> None:
        logits = getattr(output, "logits", None)
        if logits is not None and not keywords.get("remove_invalid_values") and not logits[:, -1].max().isfinite():
            raise not_finite(model.dtype)

    with model.register_forward_hook(refuse):
        yield


def _values_of(generation_config: Any) -> Setting:
    if not generation_config:
        return {}
    return {name: value for name, value in vars(generation_config).items() if value is not None}


def _fresh_seed(device: torch.device) -> int | None:
    """The seed of the device's random stream, if nothing has been drawn from it yet. A handler may set its own."""
    if device.type not in ("cpu", "cuda"):
        return None
    stream = torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index or 0]
    fresh = torch.Generator(device).manual_seed(stream.initial_seed())
    if not torch.equal(fresh.get_state(), stream.get_state()):
        return None
    return stream.initial_seed()


def _called_from(module: str) -> bool:
    frame: Any = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(module):
        frame = frame.f_back
    return frame is not None


_listeners: list[Callable[..., Any]] = []


def _generate(model: Any, *args: Any, **keywords: Any) -> Any:
    """Stands in for `generate`. It is always this function, so a reference that a handler keeps is intercepted too."""
    if _listeners:
        return _listeners[-1](model, args, keywords)
    return wrapper.run(GENERATE, model, args, keywords)


vars(_generate)["takes_any_setting"] = True


def installed() -> contextlib.AbstractContextManager[Any]:
    return replaced(transformers.GenerationMixin, "generate", _generate)


@contextlib.contextmanager
def intercepted(
    respond: Callable[[GenerateCall], Any], overrides: wrapper.Overrides | None = None
) -> Iterator[list[GenerateCall]]:
    """While this is open, `respond` answers every model's `generate`. Gives the list of calls."""
    calls: list[GenerateCall] = []

    def listener(model: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if overrides:
            keywords = overrides(keywords)
        calls.append(GenerateCall(model, args, keywords))
        return respond(calls[-1])

    _listeners.append(listener)
    try:
        with installed():
            yield calls
    finally:
        _listeners.pop()
