"""`Model`, and the functions that load or connect to one."""

import os
from typing import Any, Self

import torch

from .backends import request_formats
from .backends.backend import Backend
from .backends.description import HANDLER
from .backends.local import loading
from .backends.local.backend import LocalBackend
from .backends.own_handler.backend import HandlerBackend
from .backends.own_handler.probing import ProbedHandler
from .backends.prompts import as_input
from .backends.remote import servers
from .backends.remote.client import Client
from .backends.remote.endpoint import EndpointBackend
from .backends.remote.server import ServerBackend
from .builtin_profiles import as_profile
from .common.messages import check_choice, say
from .display.exploration import Exploration
from .metrics import Metric
from .metrics.builtins import Definition
from .profiles.profile import Profile
from .space import Space
from .tuning import exploring
from .tuning.judging import ModelJudge

FROM_BACKEND = ("identity", "profile", "resolver", "model", "tokenizer", "handler")


class Model:
    """A model together with the code that serves it. `gk.load`, `gk.load_handler` and `gk.connect` make one.

    Try it with `generate`, `prompt` and `explore`, and tune it with `gk.sweep`. `model.profile` says how it is served.
    After `gk.load`, `model.model` and `model.tokenizer` are the objects of transformers.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def generate(self, input: Any, *, seed: int | None = None, **parameters: Any) -> str:
        """The text that the handler gives for one input, without any reasoning.

            model.generate("The text to summarize", num_beams=4, max_new_tokens=60)

        `input` is a text, a list of messages, a dict of the template's fields, or a row of your examples.
        `seed` makes sampling repeatable.
        """
        return self.backend.generate(as_input(input), seed, parameters)

    def explore(self, input: Any, space: Space | None = None, *, seed: int = 0) -> Exploration:
        """Show what each setting of the space, and the baseline, writes for one input. It needs no metric.

        model.explore("The text to summarize", {"num_beams": [1, 4], "repetition_penalty": [1.0, 1.3]})
        """
        return Exploration(*exploring.explore(self.backend, as_input(input), space, seed))

    def prompt(self, input: Any) -> str:
        """The exact text that the model would read for this input. It is shortened if the handler's would be."""
        return self.backend.prompt(as_input(input))

    def with_profile(self, profile: Profile | str | os.PathLike | None) -> "Model":
        """The same weights under another profile. Closing either model closes both."""
        return _as_model(self.backend.with_profile(as_profile(profile)))

    def close(self) -> None:
        """Free the weights. Results made with this model stay readable and can be exported."""
        self.backend.close()

    def __getattr__(self, name: str) -> Any:
        """The `profile`, and where the back end has them transformers' `model` and `tokenizer` or your `handler`."""
        if name not in FROM_BACKEND:
            raise AttributeError(f"'Model' object has no attribute {name!r}")
        return getattr(self.backend, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        identity = self.identity
        if identity.device in identity.label.split():  # a server's URL
            return f"<Model {identity.label}>"
        return f"<Model {identity.label}, {identity.precision} on {identity.device}>"


def _as_model(backend: Backend) -> Model:
    """Wrap a back end. A profile without think_tags gets those of the model, if it reasons."""
    profile = backend.profile
    tags = profile.think_tags or backend.detected_think_tags()
    if tags and not profile.think_tags:
        backend = backend.with_profile(profile.replace(think_tags=tags))
    backend.profile.check_budget({**profile.defaults, **profile.locked})
    return Model(backend)


def load(
    model: str | os.PathLike | tuple[Any, Any],
    profile: Profile | str | os.PathLike | None = None,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    quantize: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Load a model, to try it and to sweep it.

        model = gk.load("google/flan-t5-small", gk.Profile(template="Summarize: {input}"))

    Args:
        model: A Hub id, a folder, or a `(model, tokenizer)` pair that is already in memory.
        profile: How it is served: a `gk.Profile`, a name from `gk.PROFILES`, or an exported folder.
        device: "cpu", "cuda", "cuda:1" or "mps". None takes the best that is present. "meta" loads no weights, for a
            sweep whose workers load their own.
        dtype: None is bfloat16 on a GPU (float16 on one without it), and float32 on a CPU.
        quantize: "4bit" or "8bit", for a model that would not fit otherwise. None takes the profile's.
        revision: A branch, tag or commit on the Hub.
        trust_remote_code: Allow code from the model's repository to run.
    """
    profile = as_profile(profile)
    if quantize is not None:
        profile = profile.replace(quantize=quantize)
    return _as_model(LocalBackend(loading.load(model, profile, device, dtype, revision, trust_remote_code), profile))


def load_handler(folder: str | os.PathLike, *, form: Any = None, field: str | None = None) -> Model:
    """Load a folder's `handler.py` as the endpoint does, to sweep it. This runs its code.

    `form` is its request body with placeholders, such as `{"inputs": {"text": "{input}"}}`, and `field` is the key
    of its reply that holds the text. Both are detected where they are usual.
    """
    probed = ProbedHandler(folder, form, field)
    backend = HandlerBackend(probed)
    reply = request_formats.spell(probed.field)
    say(f"Loaded the handler in {backend.identity.label}. It takes {probed.form}, and its text is {reply}.")
    return Model(backend)


def connect(
    url: str,
    *,
    kind: str,
    model: str | None = None,
    profile: Profile | str | os.PathLike | None = None,
    field: str | None = None,
    token: str | None = None,
    concurrency: int = 4,
    timeout: float = 120.0,
    retries: int = 6,
    form: Any = None,
    same_model: bool = False,
) -> Model:
    """Use a model that a server holds, to try it and to sweep it.

        model = gk.connect("http://127.0.0.1:8000", kind="vllm")

    Args:
        url: The server's address.
        kind: "handler" (an Inference Endpoint), "vllm", "llama.cpp", or "openai" for any other with OpenAI's routes.
        model: Which of the server's models, if it has several.
        profile: The prompt and the defaults, as for `gk.load`.
        field: The key of a handler's reply that holds the text, if it has no usual name.
        token: None reads GRUGKIT_TOKEN, or else that kind of server's usual variable. It is sent to this URL alone,
            and is never written down.
        concurrency: How many requests to send at once.
        timeout: Seconds to wait for a whole reply.
        retries: How often to send a failed request again.
        form: A handler's request body with placeholders, if it is not `{"inputs": ...}`; as for `gk.load_handler`.
        same_model: Resume from the store even though the server's answer to the prompt that identifies it has changed.
    """
    check_choice("kind", kind, servers.KINDS)
    if (field or form is not None) and kind != HANDLER:
        raise ValueError("form= and field= describe a handler's request and reply, so they need kind='handler'")
    profile = as_profile(profile)
    client = Client(url, token, servers.token_variables(kind), timeout, retries, concurrency, same_model)
    backend: Backend
    if kind == HANDLER:
        backend = EndpointBackend(client, model, profile, form, field)
    else:
        backend = ServerBackend(client, kind, model, profile)
    if client.token_source:
        say(f"Connected to {backend.identity.label}, with the token in {client.token_source}.")
    else:
        say(f"Connected to {backend.identity.label}.")
    return _as_model(backend)


def judge(model: Model, question: str) -> Metric:
    """A metric that asks a model a question about each output, and scores 1 for "yes" and 0 for "no".

        agrees = gk.judge(grader, 'Does "{output}" say the same as "{reference}"? Answer yes or no.')

    `question` is a template over `{output}`, `{reference}` and the example's columns. The metric is called "judge";
    rename it with `gk.Metric(agrees, name=...)`.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must come from gk.load, gk.load_handler or gk.connect, got a {type(model).__name__}")
    asked = ModelJudge(model.backend, question)
    return Metric(Definition(asked.scores, needs_references=False, compares_text=False, kind="judge", judge=asked))
