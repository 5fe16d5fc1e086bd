"""Watching, and answering, the calls that a handler makes to `generate`."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import transformers

from ...serving.checkpoint import as_ids
from ...serving.jobs import Job, main_device
from ...serving.parameters import LIBRARY, OFF, PARAMETERS, PLUMBING, SAME_LENGTH, TOKEN_IDS, Setting, coerce
from ...serving.penalties import PENALTIES
from ...serving.prompts import Prompt
from . import wrapper

GENERATE = transformers.GenerationMixin.generate
SIGNATURE = inspect.signature(GENERATE)
KNOWN = {*PARAMETERS, *PLUMBING} - {*PENALTIES}
NO_EFFECT = {"input_ids", "inputs", "attention_mask", "generation_config", "tokenizer", "max_length", "min_length"}


class Call:
    """One call of `generate`, with what it would have resolved its parameters to."""

    def __init__(self, model: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.model = model
        self.keywords = {**dict(zip(list(SIGNATURE.parameters)[1:], args, strict=False)), **keywords}
        self.inputs = next(
            (self.keywords[n] for n in ("input_ids", "inputs") if self.keywords.get(n) is not None), None
        )
        self.ids: tuple[int, ...] = () if self.inputs is None else tuple(self.inputs[0].tolist())
        self.thread, self.autocast = threading.current_thread(), torch.is_autocast_enabled(main_device(model).type)
        self.seed = _fresh_seed(main_device(model))
        self.from_pipeline = _inside_pipeline()
        self.error: Exception | None = None
        self.tokens: tuple[int, ...] | None = None  # the new ones, once it has run
        own, passed = model.generation_config, self.keywords.get("generation_config")
        self.passed = {name: value for name, value in (vars(passed) if passed else {}).items() if value is not None}
        merged = {
            **{name: value for name, value in vars(own).items() if value is not None},
            **self.passed,
            **self.keywords,
        }
        self.values = {name: value for name, value in merged.items() if name in KNOWN}
        self.values |= {name: keywords[name] for name in PENALTIES if name in keywords}  # a config's are never read

    def effective(self) -> Setting:
        """Every parameter as `generate` takes it, dormant ones included."""
        values = {name: value for name, value in self.values.items() if name in PARAMETERS - TOKEN_IDS - {"use_cache"}}
        if values.get("cache_implementation") != "quantized":
            values.pop("cache_implementation", None)
        result = dict(LIBRARY)
        for new, total in SAME_LENGTH.items():
            count, length = values.pop(new, None), values.pop(total, None)
            if count is not None:
                result[new] = coerce(new, count)
            elif length and self.model.config.is_encoder_decoder:
                result[new] = coerce(total, length) - 1
            elif length:
                result[total] = coerce(total, length)
                del result[new]
        result |= {name: coerce(name, value) for name, value in values.items()} | {
            "do_sample": bool(values.get("do_sample"))
        }
        return {name: value for name, value in result.items() if name in LIBRARY or value != OFF.get(name)}

    def job(self) -> Job:
        keywords: Setting = self.effective() | {"eos_token_id": as_ids(self.values.get("eos_token_id")) or None}
        for new, total in SAME_LENGTH.items():
            if total in keywords:
                keywords[new] = max(keywords.pop(total) - len(self.ids), 0)
        return Job(Prompt("", self.ids), keywords, self.seed if keywords["do_sample"] else None)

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
        mask, pad = self.keywords.get("attention_mask"), self.values.get("pad_token_id")
        guessed = pad in self.ids and pad not in as_ids(self.values.get("eos_token_id"))
        if len(self.inputs) > 1 or (guessed if mask is None else not mask.all()):
            return "the handler sends a batch or padding to generate"
        if self.model.training or self.autocast:
            return "the handler runs in training mode or under autocast"
        keywords = self.job().keywords
        if keywords["do_sample"] and (self.seed is None or not keywords["temperature"]):
            return "the handler draws random numbers of its own, or samples at temperature 0"
        return "the prompt fills max_length" if keywords["max_new_tokens"] < 1 else None

    def run(self, most: int | None = None) -> Any:
        """Really generate, for at most `most` steps."""
        keywords, start = dict(self.keywords), 1 if self.model.config.is_encoder_decoder else len(self.ids)
        if most:
            stop = transformers.StoppingCriteriaList(
                [*(keywords.get("stopping_criteria") or ()), _StopAt(start + most)]
            )
            keywords.update(stopping_criteria=stop, streamer=None)
        try:
            output = wrapper.run(GENERATE, self.model, (), keywords)
        except Exception as error:
            self.error = error
            if streamer := self.keywords.get("streamer"):
                streamer.end()  # or its reader would wait for ever
            raise
        self.tokens = tuple(getattr(output, "sequences", output)[0, start:].tolist())
        return output

    def answer(self, tokens: Sequence[int]) -> Any:
        """What `generate` would have returned, and streamed, had it written `tokens`."""
        start: Any = self.values.get("decoder_start_token_id", self.values.get("bos_token_id"))
        if self.model.config.is_encoder_decoder:
            opening = torch.full(
                (1 if self.inputs is None else len(self.inputs), 1), start, device=main_device(self.model)
            )
        else:
            opening = torch.zeros(1, 0, dtype=torch.long) if self.inputs is None else self.inputs
        if streamer := self.keywords.get("streamer"):
            streamer.put(opening.cpu())
            for token in tokens:
                streamer.put(torch.tensor([token]))
            streamer.end()
        sequences = torch.cat([opening, opening.new_tensor(tokens).expand(len(opening), -1)], dim=1)
        sequences = sequences.repeat_interleave(self.values.get("num_return_sequences") or 1, dim=0)
        self.tokens = tuple(tokens)
        return (
            transformers.generation.GenerateDecoderOnlyOutput(sequences)
            if self.values.get("return_dict_in_generate")
            else sequences
        )


class _StopAt(transformers.StoppingCriteria):
    def __init__(self, length: int) -> None:
        self.length = length

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        return torch.full((len(input_ids),), input_ids.shape[1] >= self.length, device=input_ids.device)


def _fresh_seed(device: torch.device) -> int | None:
    """The seed of the device's random stream, if nothing has been drawn from it yet. A handler may set its own."""
    if device.type not in ("cpu", "cuda"):
        return None
    stream = torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index or 0]
    fresh = torch.Generator(device).manual_seed(stream.initial_seed())
    return stream.initial_seed() if torch.equal(fresh.get_state(), stream.get_state()) else None


def _inside_pipeline() -> bool:
    frame: Any = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("transformers.pipelines"):
        frame = frame.f_back
    return frame is not None


_listeners: list[Callable[..., Any]] = []


def _generate(model: Any, *args: Any, **keywords: Any) -> Any:
    """It stays the same function, so that a reference which a handler took while it loaded is heard as well."""
    return _listeners[-1](model, args, keywords) if _listeners else wrapper.run(GENERATE, model, args, keywords)


vars(_generate)["takes_any_setting"] = True


def listening() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(transformers.GenerationMixin, "generate", _generate)


@contextlib.contextmanager
def tapped(respond: Callable[[Call], Any], overlay: wrapper.Overlay | None = None) -> Iterator[list[Call]]:
    """While this is open, `respond` answers every model's `generate`. Gives the list of calls."""
    calls: list[Call] = []

    def listener(model: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        calls.append(call := Call(model, args, overlay(keywords) if overlay else keywords))
        return respond(call)

    _listeners.append(listener)
    try:
        with listening():
            yield calls
    finally:
        _listeners.pop()
