"""Serves the handler that lies beside this file, with the tuned defaults of `handler_config.json`.

The tuned values go into the request where that handler reads them, and override those in its call of `generate`.
Whatever a request could set before, it still can. The original handler is unchanged, and does all the rest.
"""

import contextlib
import json
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

FORMAT_VERSION = 2
LENGTHS = {"max_new_tokens", "max_tokens", "max_length"}
MIN_LENGTHS = {"min_new_tokens", "min_length"}
BEAMS = {"num_beams", "length_penalty", "early_stopping"}
# `generate` is replaced for the length of a request, so requests take turns, also between several handlers.
LOCK = vars(transformers).setdefault("_grugkit_turns", threading.RLock())


def with_parameters(body: Mapping[str, Any], path: Sequence[Any], parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `body` with `parameters` added. `path` holds the keys that lead to where this handler reads them."""
    if not path:
        return {**body, **parameters}
    return {**body, path[0]: with_parameters(body.get(path[0]) or {}, path[1:], parameters)}


def _number(value: Any) -> float | None:
    try:
        return float({"true": 1, "false": 0}.get(str(value).lower(), value))
    except (TypeError, ValueError):
        return None


def fill_in(asked: Mapping[str, Any], original: Mapping[str, Any]) -> dict[str, Any]:
    """The tuned defaults, less those that would undo what the request asks for."""
    tuned = dict(original["parameters"])
    samples = _asks_to_sample(asked, original)
    if asked.keys() & LENGTHS:
        tuned = {name: value for name, value in tuned.items() if name not in LENGTHS}
    if samples and not original["samples"]:
        tuned = {name: value for name, value in tuned.items() if name not in BEAMS} | original["for_sampling"]
    elif samples is False and "do_sample" in tuned:
        tuned["do_sample"] = False
    return tuned | dict(asked)


def _asks_to_sample(asked: Mapping[str, Any], original: Mapping[str, Any]) -> bool | None:
    """None if the request leaves it open."""
    sample = _number(asked.get("do_sample"))
    temperature = _number(asked.get("temperature"))
    beams = _number(asked.get("num_beams"))
    if sample is not None:
        return bool(sample)
    if temperature == 0 or (beams or 1) > 1:
        return False
    if temperature and original["temperature_samples"]:
        return True
    return None


class Overrides:
    """Puts the tuned values into one request's main call of `generate`, and into any later call that is like it."""

    def __init__(self, original: Mapping[str, Any], asked: Mapping[str, Any], unusual: bool = False) -> None:
        """`asked` holds the request's parameters. An `unusual` request has options that only the handler knows."""
        self.original = original
        self.asked = asked
        self.unusual = unusual
        self.calls: list[dict[str, Any]] = []

    def __call__(self, keywords: dict[str, Any]) -> dict[str, Any]:
        pinned = self.original.get("pinned", {})
        main = self.original.get("call", 0)
        self.calls.append({name: keywords.get(name) for name in pinned})
        if not pinned or len(self.calls) <= main or self.calls[-1] != self.calls[main]:
            return keywords
        names = self.original["names"]  # in a request, for each parameter that was probed; None if it is ignored
        asked = {name: self.asked[alias] for name, alias in names.items() if alias in self.asked}
        asked |= {name: value for name, value in self.asked.items() if name not in names and name in keywords}

        left_alone = set(asked)
        for lengths in (LENGTHS, MIN_LENGTHS):
            if asked.keys() & lengths:
                left_alone |= lengths
        if self.unusual:  # a value that is not the handler's usual one may come from such an option
            usual = pinned | self.original["written"]
            left_alone |= {name for name in pinned if name in keywords and keywords[name] != usual[name]}
        samples = _asks_to_sample(asked, self.original)
        if samples and not self.original["samples"]:
            left_alone |= {"do_sample", *BEAMS}
        if samples is False:
            pinned = {**pinned, "do_sample": False}
        return keywords | {name: value for name, value in pinned.items() if name not in left_alone}


def penalised(keywords: dict[str, Any], start: int) -> dict[str, Any]:
    """Replace the presence and frequency penalties by a logits processor, which counts from position `start` on."""
    keywords = dict(keywords)
    presence = keywords.pop("presence_penalty", None) or 0.0
    frequency = keywords.pop("frequency_penalty", None) or 0.0

    def penalise(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        new = ids[:, start:]
        counts = torch.zeros_like(scores).scatter_add_(1, new, torch.ones_like(new, dtype=scores.dtype))
        return scores - (frequency * counts + presence * counts.sign())

    if presence or frequency:
        others = keywords.get("logits_processor") or ()
        keywords["logits_processor"] = transformers.LogitsProcessorList([penalise, *others])
    return keywords


def run(generate: Callable[..., Any], model: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Call `generate`, also with what it would refuse: the two penalties, and a streamer under beams."""
    if getattr(generate, "takes_any_setting", False):  # grugkit's own, when an export is tuned again
        return generate(model, *args, **keywords)
    prompts = [*args[:1], keywords.get("input_ids"), keywords.get("inputs")]
    if model.config.is_encoder_decoder:
        start = 1
    else:
        start = next((ids.shape[1] for ids in prompts if ids is not None), 0)
    keywords = penalised(keywords, start)
    streamer = None
    if (keywords.get("num_beams") or 1) > 1:
        streamer = keywords.pop("streamer", None)
    try:
        output = generate(model, *args, **keywords)
        if streamer:
            for part in getattr(output, "sequences", output)[:1].cpu().tensor_split([start], dim=1):
                streamer.put(part)
        return output
    finally:
        if streamer:
            streamer.end()


def prepare(data: Any, original: Mapping[str, Any]) -> tuple[Any, Overrides]:
    """The request for the original handler, and the overrides for its call of `generate`."""
    path = original["home"]
    asked = data
    for key in path:
        if isinstance(asked, dict):
            asked = {} if asked.get(key) is None else asked[key]
    if not isinstance(asked, dict):
        return data, Overrides(original, {})  # the original knows best what to say to this
    asked = {name: value for name, value in asked.items() if value is not None}
    names = original.get("names", {})
    usual = {"seed", *original.get("keys", ()), *path, *names, *names.values()}
    overrides = Overrides(original, asked, unusual=bool({*data, *asked} - usual))
    parameters = fill_in(asked, original)
    if parameters:
        data = with_parameters(data, path, parameters)
    return data, overrides


class EndpointHandler:
    def __init__(self, path: str = "") -> None:
        here = Path(path or Path(__file__).parent).resolve()
        config = json.loads((here / "handler_config.json").read_bytes())
        if config["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"handler_config.json has format version {config['format_version']}; export the handler again"
            )
        self.original = config["original"]
        folder = Path(self.original["folder"] or here)
        if not folder.is_dir() or any((here / name).is_file() for name in ("config.json", "adapter_config.json")):
            folder = here  # these files were put beside the weights
        source = here / self.original["file"]
        module = types.ModuleType("original_handler")
        sys.modules["original_handler"] = module
        module.__file__ = str(folder / "handler.py")  # it may look for its own files beside itself
        sys.path.insert(0, str(folder))
        self._overrides: Overrides | None = None
        with self._overriding(None):  # already now, since the handler may keep a reference to `generate`
            exec(compile(source.read_bytes(), source, "exec", dont_inherit=True), vars(module))
            self.handler = module.EndpointHandler(str(folder))

    @contextlib.contextmanager
    def _overriding(self, overrides: Overrides | None) -> Iterator[None]:
        def generate(model: Any, *args: Any, **keywords: Any) -> Any:
            if self._overrides:
                keywords = self._overrides(keywords)
            return run(before, model, args, keywords)

        with LOCK:
            before = transformers.GenerationMixin.generate
            transformers.GenerationMixin.generate = generate
            self._overrides = overrides
            try:
                yield
            finally:
                transformers.GenerationMixin.generate = before
                self._overrides = None

    def __call__(self, data: Any) -> Any:
        request, overrides = prepare(data, self.original)
        with self._overriding(overrides):
            return self.handler(request)
