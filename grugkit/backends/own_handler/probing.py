"""Learning what a handler does, by sending it requests and watching what reaches `generate`."""

import contextlib
import copy
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

from ...serving.jobs import main_device, seeded
from ...serving.parameters import OFF, PARAMETERS, Setting, is_active
from .. import forms
from ..local.loading import without_loading_noise
from . import endpoint, obstacles, state
from .tap import Call, listening, tapped
from .wrapper import Overlay, with_parameters

ASKED, WRITTEN = "Why do zebras have stripes", "seven purple kettles"
# Two values each, in case one is the default; and what else must be set for the parameter to matter.
PROBES: dict[str, tuple[tuple[Any, Any], Setting]] = {
    "max_new_tokens": ((7, 9), {}),
    "min_new_tokens": ((2, 3), {}),
    "do_sample": ((True, False), {}),
    "temperature": ((0.83, 1.37), {"do_sample": True}),
    "top_p": ((0.77, 0.31), {"do_sample": True}),
    "top_k": ((13, 3), {"do_sample": True}),
    "min_p": ((0.07, 0.3), {"do_sample": True}),
    "num_beams": ((3, 2), {}),
    "length_penalty": ((1.7, 0.3), {"num_beams": 3}),
    "early_stopping": ((True, False), {"num_beams": 3}),
    "repetition_penalty": ((1.13, 1.9), {}),
    "no_repeat_ngram_size": ((5, 1), {}),
}
LENGTH_ALIASES = ("max_tokens", "max_length")


class Exchange(NamedTuple):
    request: Any
    reply: Any
    calls: list[Call]
    error: Exception | None

    @property
    def failure(self) -> str | None:
        """Also an error that the handler caught, or that ended a thread of its own."""
        error = self.error or next((call.error for call in self.calls if call.error), None)
        if error is None:
            return next((text for route, text in forms.leaves(self.reply) if "error" in route and text), None)
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


class Spy(dict):
    """Request parameters that note which names the handler asks for, and the default that it gives."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.asked: dict[str, Any] = {}

    def __bool__(self) -> bool:
        return True

    def get(self, name: str, default: Any = None) -> Any:
        self.asked[name] = default
        return super().get(name, default)

    pop = get  # type: ignore[assignment]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Probes are odd on purpose, so what the libraries say of them is noise."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def active(values: Setting) -> Setting:
    """The part of a setting that has an effect."""
    return {name: value for name, value in values.items() if is_active(name, values) and value != OFF.get(name)}


class OwnHandler:
    """A loaded handler and what probing showed of it. Loading runs the handler's code."""

    def __init__(self, folder: str | os.PathLike, form: Any = None, field: str | None = None) -> None:
        self.file = endpoint.handler_file(folder)
        if form is not None and not (isinstance(form, Mapping) and forms.placeholders(form) - {"parameters", "tools"}):
            raise ValueError(
                f'form must be a request body with a placeholder, such as {{"inputs": {{"text": "{{input}}"}}}}, got '
                f"{form!r:.80}"
            )
        self._stated: set[str] = set()
        self.endpoint = self._load()
        self.snapshot = state.Snapshot(self.endpoint.handler)
        held = state.contents(self.endpoint.handler)
        self.tokenizer: Any = next(
            (item for item in held if isinstance(item, transformers.PreTrainedTokenizerBase)), None
        )
        self.model: Any = next((item for item in held if isinstance(item, transformers.GenerationMixin)), None)
        self.main, self.home = -1, forms.HOMES[0]  # which call of several takes the parameters, and where they go
        self.form, self.chat_form, self.first, talked = self._find_forms(form)
        self.opaque = not self.first.calls
        self.field = forms.find_field(self.first.reply, None if self.opaque else WRITTEN, ASKED, field)
        self.fields = [self.field]  # and another, if conversations are answered in another shape
        if talked and self.field not in dict(forms.leaves(talked.reply)):
            named = field if forms.routes_called(talked.reply, field) else None
            self.fields.append(forms.find_field(talked.reply, None if self.opaque else WRITTEN, ASKED, named))
        self.wire_names: dict[str, str] = {}  # for each parameter that the handler honours, its name in a request
        self.defaults: Setting = {}
        self._find_parameters()
        self.ignored = [name for name in PROBES if name not in self.wire_names]

    def _load(self) -> endpoint.Endpoint:
        try:
            with without_loading_noise(), listening(), self._noting("__init__"):
                return endpoint.Endpoint(self.file)
        except Exception as error:
            if cause := obstacles.explained(str(error)):
                raise ValueError(
                    f"{self.file} cannot load ({type(error).__name__}: {error!s:.70}...). {cause}"
                ) from error
            raise

    def _noting(self, method: str) -> contextlib.AbstractContextManager[Any]:
        """Note which parameters a pipeline is told in this method, or finds in its model's generation config."""

        def noted(pipeline: Any, *args: Any, **options: Any) -> Any:
            model = options.get("model", args[0] if args else None) if method == "__init__" else None
            configs = (getattr(model, "generation_config", None), options.get("generation_config"))
            told = [options, *(vars(config) for config in configs if config is not None)]
            self._stated |= {name for values in told for name, value in values.items() if value is not None}
            return plain(pipeline, *args, **options)

        plain = getattr(transformers.Pipeline, method)
        return mock.patch.object(transformers.Pipeline, method, noted)

    def unstated(self) -> list[str]:
        """What the handler leaves to a pipeline's own defaults, which differ between transformers 4 and 5."""
        if self.opaque or not self.first.calls[self.main].from_pipeline:
            return []
        with self._noting("__call__"):
            self.probe(self.first.request, really=False)
        theirs = {
            "max_new_tokens": 256,
            "do_sample": True,
            **({"temperature": 0.7} if self.defaults["do_sample"] else {}),
        }
        return [name for name, value in theirs.items() if name not in self._stated and self.defaults.get(name) == value]

    def send(
        self,
        request: Any,
        respond: Callable[[Call], Any],
        seed: int | None = 0,
        restore: bool = True,
        overlay: Overlay | None = None,
    ) -> Exchange:
        """One request, with `respond` in the place of `generate`."""
        device = main_device(self.model) if self.model is not None else torch.device("cpu")
        restoring = self.snapshot.restoring() if restore else contextlib.nullcontext()
        with restoring, tapped(respond, overlay) as calls, seeded(seed, device):
            try:
                return Exchange(request, self.endpoint(copy.deepcopy(request)), calls, None)
            except Exception as error:
                return Exchange(request, None, calls, error)

    def pretend(self, call: Call) -> Any:
        """Answer with known words, without running the model."""
        if self.tokenizer is None:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(call.model.name_or_path)
        return call.answer(self.tokenizer.encode(f" {WRITTEN}", add_special_tokens=False))

    def probe(
        self, request: Any, really: bool = True, restore: bool = True, overlay: Overlay | None = None
    ) -> Exchange:
        """`really` lets the model take one step first, so that `generate` can refuse what it was given."""

        def respond(call: Call) -> Any:
            output = call.run(most=1) if really else None
            pretended = self.pretend(call)
            if isinstance(output, dict):  # keep its scores, which the handler may read
                output["sequences"] = pretended.sequences
                return output
            return pretended

        with quietly():
            return self.send(request, respond, restore=restore, overlay=overlay)

    def body(self, given: Any = ASKED, parameters: Any = None, form: Any = None) -> Any:
        values = forms.values_of(given)
        if form is None:
            chat = "input" not in values or values.get("tools")
            form = self.chat_form if chat else self.form
            if form is None:
                raise ValueError(
                    "the handler takes no conversation in any usual form; give texts, or pass form= with {messages}"
                )
        names = forms.placeholders(form) - {"parameters", "tools"}
        if given is not ASKED and (missing := [name for name in names if values.get(name) is None]):
            raise ValueError(f"the request form names {{{missing[0]}}}, which the example does not have")
        body = forms.fill(form, {**dict.fromkeys(names, values.get("input")), **values})
        return with_parameters(body, self.home, parameters) if parameters else body

    def asking(self, text: Any, form: Any = None) -> Any:
        """A probe's body for this text or conversation, with any other placeholder filled in."""
        others = forms.placeholders(form or self.form) - {"input", "messages", "tools", "parameters"}
        return self.body({**dict.fromkeys(others, ASKED), "input": text}, form=form)

    def text_of(self, call: Call) -> str:
        return self.tokenizer.decode(call.ids)

    def _find_forms(self, named: Any) -> tuple[Any, Any, Exchange, Exchange | None]:
        """The first form for text, and the first for a conversation, whose input reaches the prompt as it is."""
        failures = []

        def first_working(candidates: list[Any]) -> tuple[Any, Exchange] | None:
            for form in [*candidates, *({**form, "parameters": {}} for form in candidates if "parameters" not in form)]:
                exchange = self.probe(self.body(form=form))
                prompts = [self.text_of(call).casefold() for call in exchange.calls if call.ids]
                as_repr = [f"'{ASKED}'".casefold() in prompt for prompt in prompts]
                arrived = not prompts or (any(ASKED.casefold() in prompt for prompt in prompts) and not any(as_repr))
                if not exchange.failure and (arrived or named):
                    return form, exchange
                failures.append(f"{exchange.request} gave {exchange.failure or 'a prompt without the input'}")
            return None

        if named:
            text = first_working([named])
            chat = text if "messages" in forms.placeholders(named) else None
        else:
            text, chat = first_working(forms.TEXT_FORMS), first_working(forms.CHAT_FORMS)
            if chat and text and not chat[1].calls:  # nothing shows that the conversation was understood
                chat = None
            elif chat and text and not text[1].calls:
                text = None
        if not (found := text or chat):
            if cause := obstacles.explained(" ".join(failures)):
                raise ValueError(f"the handler cannot answer here: {failures[0]}. {cause}")
            raise ValueError(
                f"the handler answered no {'request of that form' if named else 'usual request'}: {failures[0]}. "
                'Describe its request with form=, such as {"inputs": {"text": "{input}"}}.'
            )
        return found[0], chat and chat[0], found[1], chat and chat[1]

    def _find_parameters(self) -> None:
        """Try each place for the parameters, and each of several calls, until the handler honours some."""
        homes = [route for route, text in forms.leaves(self.form) if text == "{parameters}"] or [
            home for home in forms.HOMES if "inputs" not in home or isinstance(self.form.get("inputs"), dict)
        ]
        places = [(main, home) for main in range(-1, -max(len(self.first.calls), 1) - 1, -1) for home in homes]
        for main, home in [*places, places[0]]:  # if it honours none, end on the usual place
            self.main, self.home, self.wire_names = main, home, {}
            if self.opaque:
                self._learn_blind()
            else:
                self.model, self.defaults = self.first.calls[self.main].model, self.first.calls[self.main].effective()
                self._learn()
            if self.wire_names:
                return

    def reaching(self, parameters: Any) -> Setting | None:
        """What reaches `generate` for these request parameters, or None if nothing usable does."""
        calls = self.probe(self.body(parameters=parameters), really=False).calls
        try:
            return calls[self.main].effective()
        except (IndexError, ValueError):
            return None

    def _learn(self) -> None:
        for name, (values, needs) in PROBES.items():
            for wire in (name, *(LENGTH_ALIASES if name == "max_new_tokens" else ())):
                if any(self._follows(name, wire, values, extra) for extra in ({}, needs)):
                    self.wire_names[name] = wire
                    break

    def _follows(self, name: str, wire: str, values: tuple[Any, Any], extra: Setting) -> bool:
        """Whether what reaches `generate` follows the request."""
        return all((self.reaching({**extra, wire: value}) or {}).get(name) == value for value in values)

    def looks_up(self) -> dict[str, Any]:
        """The names that the handler looks for among a request's parameters, with the defaults that it gives."""
        spy, body = Spy(), with_parameters(self.body(), self.home, {})
        if self.home:
            forms.follow(body, self.home[:-1])[self.home[-1]] = spy
        with quietly(), self.snapshot.restoring(), tapped(self.pretend), contextlib.suppress(Exception):
            self.endpoint(body)
        return spy.asked

    def _learn_blind(self) -> None:
        """With no `generate` to watch, go by the names that the handler looks up, and by whether its reply changes."""
        asked = self.looks_up()
        self.defaults = {name: value for name, value in asked.items() if name in PARAMETERS and value is not None}
        for name, (values, needs) in PROBES.items():
            if name in asked or self._replies_differ([{**needs, name: value} for value in values]):
                self.wire_names[name] = name

    def _replies_differ(self, requests: list[Setting]) -> bool:
        exchanges = (self.probe(self.body(parameters=parameters)) for parameters in requests)
        return len({repr(e.reply and forms.follow(e.reply, self.field)) for e in exchanges if not e.failure}) > 1
