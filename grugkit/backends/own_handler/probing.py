"""Learning what a handler does, by sending it requests and watching what reaches `generate`."""

import contextlib
import copy
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers

from ...common.patching import replaced
from ...profiles.parameters import AROUND_GENERATE, OFF, PARAMETERS, is_active
from ...serving.handler import Setting, main_device
from .. import request_formats
from ..local.loading import without_loading_noise
from . import endpoint, state
from .interceptor import GenerateCall, installed, intercepted
from .wrapper import Overrides, with_parameters


class Probe(NamedTuple):
    values: tuple[Any, Any]  # two, in case one is the default
    needs: Setting = {}  # what else must be set for the parameter to matter


ASKED = "Why do zebras have stripes"  # the input of a probe
WRITTEN = "seven purple kettles"  # what the model is made to answer
PROBES = {
    "max_new_tokens": Probe((7, 9)),
    "min_new_tokens": Probe((2, 3)),
    "do_sample": Probe((True, False)),
    "temperature": Probe((0.83, 1.37), {"do_sample": True}),
    "top_p": Probe((0.77, 0.31), {"do_sample": True}),
    "top_k": Probe((13, 3), {"do_sample": True}),
    "min_p": Probe((0.07, 0.3), {"do_sample": True}),
    "num_beams": Probe((3, 2)),
    "length_penalty": Probe((1.7, 0.3), {"num_beams": 3}),
    "early_stopping": Probe((True, False), {"num_beams": 3}),
    "repetition_penalty": Probe((1.13, 1.9)),
    "no_repeat_ngram_size": Probe((5, 1)),
}
LENGTH_ALIASES = ("max_tokens", "max_length")


class Exchange(NamedTuple):
    request: Any
    reply: Any
    calls: list[GenerateCall]
    error: Exception | None

    @property
    def first_error(self) -> Exception | None:
        """The first error, even if the handler caught it or it ended a thread of the handler's."""
        return self.error or next((call.error for call in self.calls if call.error), None)

    @property
    def failure(self) -> str | None:
        """The first error, or else the text of an "error" in the reply."""
        error = self.first_error
        if error is None:
            return next((text for route, text in request_formats.leaves(self.reply) if "error" in route and text), None)
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


class WorkingForm(NamedTuple):
    form: Any
    exchange: Exchange


class RecordingDict(dict):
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
    """Silence the libraries' warnings, since probes are odd on purpose."""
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


class ProbedHandler:
    """A loaded handler and what probing showed of it. Loading runs the handler's code."""

    def __init__(self, folder: str | os.PathLike, form: Any = None, field: str | None = None) -> None:
        self.file = endpoint.handler_file(folder)
        if form is not None:
            request_formats.check(form)
        self._stated: set[str] = set()
        self.endpoint = self._load()
        self.snapshot = state.Snapshot(self.endpoint.handler)
        held = state.contents(self.endpoint.handler)
        self.tokenizer: Any = next(
            (item for item in held if isinstance(item, transformers.PreTrainedTokenizerBase)), None
        )
        self.model: Any = next((item for item in held if isinstance(item, transformers.GenerationMixin)), None)
        self.main_call = -1  # which of several calls of `generate` takes the parameters
        self.parameter_path = request_formats.PARAMETER_PATHS[0]
        usual, chat = self._find_forms(form)
        self.form = usual.form
        self.first = usual.exchange
        self.chat_form = chat.form if chat else None
        self.is_opaque = not self.first.calls  # it may call an API, or decode by itself
        written = None if self.is_opaque else WRITTEN
        self.field = request_formats.find_field(self.first.reply, written, ASKED, field)
        self.fields = [self.field]  # and another, if conversations are answered in another shape
        if chat and self.field not in dict(request_formats.leaves(chat.exchange.reply)):
            named = field if request_formats.routes_called(chat.exchange.reply, field) else None
            self.fields.append(request_formats.find_field(chat.exchange.reply, written, ASKED, named))
        self.request_names: dict[str, str] = {}  # for each parameter that the handler honours, its name in a request
        self.defaults: Setting = {}
        self._find_parameters()
        self.ignored = [name for name in PROBES if name not in self.request_names]

    def _load(self) -> endpoint.Endpoint:
        try:
            with without_loading_noise(), installed(), self._noting("__init__"):
                return endpoint.Endpoint(self.file)
        except Exception as error:
            cause = endpoint.known_cause(str(error))
            if cause:
                raise ValueError(
                    f"{self.file} cannot load ({type(error).__name__}: {error!s:.70}...). {cause}"
                ) from error
            raise

    def _noting(self, method: str) -> contextlib.AbstractContextManager[Any]:
        """Note which parameters a pipeline is told in this method, or finds in its model's generation config."""

        def noted(pipeline: Any, *args: Any, **options: Any) -> Any:
            model = None
            if method == "__init__":
                model = args[0] if args else options.get("model")
            configs = (getattr(model, "generation_config", None), options.get("generation_config"))
            told = [options, *(vars(config) for config in configs if config is not None)]
            self._stated |= {name for values in told for name, value in values.items() if value is not None}
            return plain(pipeline, *args, **options)

        plain = getattr(transformers.Pipeline, method)
        return replaced(transformers.Pipeline, method, noted)

    def unstated(self) -> list[str]:
        """What the handler leaves to a pipeline's own defaults, which differ between transformers 4 and 5."""
        if self.is_opaque or not self.first.calls[self.main_call].from_pipeline:
            return []
        with self._noting("__call__"):
            self.probe(self.first.request, real_step=False)
        pipeline_defaults: Setting = {"max_new_tokens": 256, "do_sample": True}
        if self.defaults["do_sample"]:
            pipeline_defaults["temperature"] = 0.7
        in_effect = [name for name, value in pipeline_defaults.items() if self.defaults.get(name) == value]
        return [name for name in in_effect if name not in self._stated]

    def send(
        self,
        request: Any,
        respond: Callable[[GenerateCall], Any],
        seed: int | None = 0,
        restore: bool = True,
        overrides: Overrides | None = None,
    ) -> Exchange:
        """One request, with `respond` in the place of `generate`."""
        device = main_device(self.model) if self.model is not None else torch.device("cpu")
        restoring = self.snapshot.restoring() if restore else contextlib.nullcontext()
        with restoring, intercepted(respond, overrides) as calls, endpoint.seeded(seed, device):
            try:
                return Exchange(request, self.endpoint(copy.deepcopy(request)), calls, None)
            except Exception as error:
                return Exchange(request, None, calls, error)

    def fake_answer(self, call: GenerateCall) -> Any:
        """Answer with known words, without running the model."""
        if self.tokenizer is None:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(call.model.name_or_path)
        return call.answer(self.tokenizer.encode(f" {WRITTEN}", add_special_tokens=False))

    def probe(
        self, request: Any, real_step: bool = True, restore: bool = True, overrides: Overrides | None = None
    ) -> Exchange:
        """Send a request, and fake the answer. With `real_step`, `generate` first takes a step, and so can refuse."""

        def respond(call: GenerateCall) -> Any:
            output = call.run(max_steps=1) if real_step else None
            fake = self.fake_answer(call)
            if isinstance(output, dict):  # keep its scores, which the handler may read
                output["sequences"] = fake.sequences
                return output
            return fake

        with quietly():
            return self.send(request, respond, restore=restore, overrides=overrides)

    def body(self, given: Any = ASKED, parameters: Any = None, form: Any = None) -> Any:
        values = request_formats.values_of(given)
        if form is None:
            chat = "input" not in values or values.get("tools")
            form = self.chat_form if chat else self.form
            if form is None:
                raise ValueError(
                    "the handler takes no conversation in any usual form; give texts, or pass form= with {messages}"
                )
        if given is not ASKED:
            request_formats.check_values(form, values)
        names = request_formats.placeholders(form) - {"parameters", "tools"}
        body = request_formats.fill(form, {**dict.fromkeys(names, values.get("input")), **values})
        if parameters:
            return with_parameters(body, self.parameter_path, parameters)
        return body

    def probe_body(self, text: Any, form: Any = None) -> Any:
        """A probe's body for this text or conversation, with any other placeholder filled in."""
        others = request_formats.placeholders(form or self.form) - {"input", "messages", "tools", "parameters"}
        return self.body({**dict.fromkeys(others, ASKED), "input": text}, form=form)

    def text_of(self, call: GenerateCall) -> str:
        return self.tokenizer.decode(call.ids)

    def _find_forms(self, named: Any) -> tuple[WorkingForm, WorkingForm | None]:
        """The form for a text, and the one for a conversation if there is one. A chat form can serve as both."""
        failures: list[str] = []
        if named:
            text = self._first_working([named], failures, is_named=True)
            chat = text if "messages" in request_formats.placeholders(named) else None
        else:
            text = self._first_working(request_formats.TEXT_FORMS, failures)
            chat = self._first_working(request_formats.CHAT_FORMS, failures)
            if chat and text and not chat.exchange.calls:  # nothing shows that the conversation was understood
                chat = None
            elif chat and text and not text.exchange.calls:
                text = None
        usual = text or chat
        if usual:
            return usual, chat
        for failure in failures:
            cause = endpoint.known_cause(failure)
            if cause:
                raise ValueError(f"the handler cannot answer here: {failure}. {cause}")
        raise ValueError(
            f"the handler answered no {'request of that form' if named else 'usual request'}: {failures[0]}. "
            'Describe its request with form=, such as {"inputs": {"text": "{input}"}}.'
        )

    def _first_working(self, candidates: list[Any], failures: list[str], is_named: bool = False) -> WorkingForm | None:
        """The first form whose input reaches the prompt as it is. What the others gave is added to `failures`."""
        with_empty_parameters = [{**form, "parameters": {}} for form in candidates if "parameters" not in form]
        for form in candidates + with_empty_parameters:
            exchange = self.probe(self.body(form=form))
            prompts = "\n".join(self.text_of(call) for call in exchange.calls if call.ids).casefold()
            as_repr = f"'{ASKED}'".casefold() in prompts  # a list or a dict was formatted into it
            arrived = not prompts or (ASKED.casefold() in prompts and not as_repr)
            if not exchange.failure and (arrived or is_named):
                return WorkingForm(form, exchange)
            failures.append(f"{exchange.request} gave {exchange.failure or 'a prompt without the input'}")
        return None

    def _find_parameters(self) -> None:
        """Try each place for the parameters, and each of several calls, until the handler honours some."""
        paths = request_formats.parameter_paths(self.form)
        if not paths:
            inputs_is_dict = isinstance(self.form.get("inputs"), dict)
            paths = [path for path in request_formats.PARAMETER_PATHS if inputs_is_dict or "inputs" not in path]
        last_call_first = [-1 - index for index in range(max(len(self.first.calls), 1))]
        candidates = [(call, path) for call in last_call_first for path in paths]
        for call, path in [*candidates, candidates[0]]:  # if it honours none, end on the usual place
            self.main_call = call
            self.parameter_path = path
            self.request_names = {}
            if self.is_opaque:
                self._learn_from_replies()
            else:
                self._learn_from_calls()
            if self.request_names:
                return

    def effective_setting(self, parameters: Any) -> Setting | None:
        """What reaches `generate` for these request parameters, or None if nothing usable does."""
        calls = self.probe(self.body(parameters=parameters), real_step=False).calls
        try:
            return calls[self.main_call].effective()
        except (IndexError, ValueError):
            return None

    def _learn_from_calls(self) -> None:
        call = self.first.calls[self.main_call]
        self.model = call.model
        self.defaults = call.effective()
        for name, (values, needs) in PROBES.items():
            aliases = [name]
            if name == "max_new_tokens":
                aliases += LENGTH_ALIASES
            for alias in aliases:
                if any(self._follows(name, alias, values, extra) for extra in ({}, needs)):
                    self.request_names[name] = alias
                    break

    def _follows(self, name: str, alias: str, values: tuple[Any, Any], extra: Setting) -> bool:
        """Whether what reaches `generate` follows the request."""
        return all((self.effective_setting({**extra, alias: value}) or {}).get(name) == value for value in values)

    def looked_up_names(self) -> dict[str, Any]:
        """The names that the handler looks for among a request's parameters, with the defaults that it gives."""
        spy = RecordingDict()
        body = with_parameters(self.body(), self.parameter_path, {})
        if self.parameter_path:
            request_formats.follow(body, self.parameter_path[:-1])[self.parameter_path[-1]] = spy
        with quietly(), self.snapshot.restoring(), intercepted(self.fake_answer), contextlib.suppress(Exception):
            self.endpoint(body)
        return spy.asked

    def _learn_from_replies(self) -> None:
        """Without a `generate` to watch, find the parameters from what is looked up and how the replies change."""
        asked = self.looked_up_names()
        known = PARAMETERS - set(AROUND_GENERATE)
        self.defaults = {name: value for name, value in asked.items() if name in known and value is not None}
        for name, (values, needs) in PROBES.items():
            if name in asked or self._replies_differ([{**needs, name: value} for value in values]):
                self.request_names[name] = name

    def _replies_differ(self, requests: list[Setting]) -> bool:
        exchanges = (self.probe(self.body(parameters=parameters)) for parameters in requests)
        return (
            len({repr(e.reply and request_formats.follow(e.reply, self.field)) for e in exchanges if not e.failure}) > 1
        )
