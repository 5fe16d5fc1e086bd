"""Tuned values go into the request where the handler reads them, and are laid over its call of `generate`."""

import contextlib
import json
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers

from ...serving.penalties import penalised

FORMAT_VERSION = 1
LENGTHS = {"max_new_tokens", "max_tokens", "max_length"}
BEAMS = {"num_beams", "length_penalty", "early_stopping"}
# `generate` is replaced for the length of a request, so requests take turns, also between several handlers.
TURNS = vars(transformers).setdefault("_grugkit_turns", threading.RLock())


def with_parameters(body: Mapping[str, Any], home: Sequence[Any], parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `body` with `parameters` added at `home`, the keys that lead to where this handler reads them."""
    if not home:
        return {**body, **parameters}
    return {**body, home[0]: with_parameters(body.get(home[0]) or {}, home[1:], parameters)}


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
    sample, temperature, beams = (_number(asked.get(name)) for name in ("do_sample", "temperature", "num_beams"))
    if sample is not None:
        return bool(sample)
    if temperature == 0 or (beams or 1) > 1:
        return False
    return True if temperature and original["temperature_samples"] else None


class Overlay:
    """The values to lay over one request's main call of `generate`, and over any later call that is written alike."""

    def __init__(self, original: Mapping[str, Any], asked: Mapping[str, Any], unusual: bool = False) -> None:
        """`asked` holds the request's parameters. An `unusual` request has options that only the handler knows."""
        self.original, self.asked, self.unusual = original, asked, unusual
        self.calls: list[dict[str, Any]] = []

    def __call__(self, keywords: dict[str, Any]) -> dict[str, Any]:
        pinned, main = self.original.get("pinned", {}), self.original.get("call", 0)
        self.calls.append(own := {name: keywords.get(name) for name in pinned})
        if not pinned or len(self.calls) <= main or own != self.calls[main]:
            return keywords
        names = self.original["names"]  # in a request, for each parameter that was probed; None if it is ignored
        asked = {name: self.asked[wire] for name, wire in names.items() if wire in self.asked}
        asked |= {name: value for name, value in self.asked.items() if name not in names and name in keywords}
        theirs = {*asked, *(LENGTHS if asked.keys() & LENGTHS else ())}
        theirs |= {"min_length", "min_new_tokens"} if asked.keys() & {"min_length", "min_new_tokens"} else set()
        if self.unusual:
            written = self.original["written"]
            theirs |= {
                name for name in pinned if name in keywords and keywords[name] != written.get(name, pinned[name])
            }
        samples = _asks_to_sample(asked, self.original)
        if samples and not self.original["samples"]:
            theirs |= {"do_sample", *BEAMS}
        values = {**pinned, **({"do_sample": False} if samples is False else {})}
        return {**keywords, **{name: value for name, value in values.items() if name not in theirs}}


def run(generate: Callable[..., Any], model: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Call `generate`, also with what it would refuse: the two penalties, and a streamer under beams."""
    if getattr(generate, "takes_any_setting", False):  # grugkit's own, when an export is tuned again
        return generate(model, *args, **keywords)
    ids = next((x for x in (*args[:1], keywords.get("input_ids"), keywords.get("inputs")) if x is not None), None)
    start = 1 if model.config.is_encoder_decoder else 0 if ids is None else ids.shape[1]
    keywords = penalised(keywords, start)
    streamer = keywords.pop("streamer", None) if (keywords.get("num_beams") or 1) > 1 else None
    try:
        output = generate(model, *args, **keywords)
        if streamer:
            for part in getattr(output, "sequences", output)[:1].cpu().tensor_split([start], dim=1):
                streamer.put(part)
        return output
    finally:
        if streamer:
            streamer.end()


def prepare(data: Any, original: Mapping[str, Any]) -> tuple[Any, Overlay]:
    """The request for the original handler, and what to lay over its call."""
    asked = data
    for key in original["home"]:
        asked = asked.get(key) if isinstance(asked, dict) else False
        asked = {} if asked is None else asked
    if not isinstance(asked, dict):
        return data, Overlay(original, {})  # the original knows best what to say to this
    asked = {name: value for name, value in asked.items() if value is not None}
    parameters, names = fill_in(asked, original), original.get("names", {})
    usual = {"seed", *original.get("keys", ()), *original["home"], *names, *names.values()}
    overlay = Overlay(original, asked, unusual=bool({*data, *asked} - usual))
    return with_parameters(data, original["home"], parameters) if parameters else data, overlay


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
        module = sys.modules["original_handler"] = types.ModuleType("original_handler")
        module.__file__ = str(folder / "handler.py")  # it may look for its own files beside itself
        sys.path.insert(0, str(folder))
        self._overlay: Overlay | None = None
        with self._laying(None):  # already now, since the handler may keep a reference to `generate`
            exec(compile(source.read_bytes(), source, "exec", dont_inherit=True), vars(module))
            self.handler = module.EndpointHandler(str(folder))

    @contextlib.contextmanager
    def _laying(self, overlay: Overlay | None) -> Iterator[None]:
        def generate(model: Any, *args: Any, **keywords: Any) -> Any:
            return run(before, model, args, self._overlay(keywords) if self._overlay else keywords)

        with TURNS:
            before, self._overlay = transformers.GenerationMixin.generate, overlay
            transformers.GenerationMixin.generate = generate
            try:
                yield
            finally:
                transformers.GenerationMixin.generate, self._overlay = before, None

    def __call__(self, data: Any) -> Any:
        request, overlay = prepare(data, self.original)
        with self._laying(overlay):
            return self.handler(request)
