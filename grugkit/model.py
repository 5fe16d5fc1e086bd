"""The user's handle on a back end, and the ways to get one."""

import os
from typing import Any, Self

import torch

from .backends.local import loading
from .backends.local.backend import LocalBackend
from .backends.own_handler import backend as own_handler
from .backends.protocol import Backend
from .display.exploration import Exploration
from .profiles import as_profile
from .serving.profile import Profile
from .space import Space
from .tuning import exploring

SHOWN = ("identity", "profile", "resolver", "model", "tokenizer", "server", "handler")


class Model:
    """A loaded model with the code that serves it. `load` and `load_handler` make one."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def generate(self, input: Any, *, seed: int | None = None, **parameters: Any) -> str:
        """The text that the handler gives for one input and these request parameters, less any reasoning."""
        return self.backend.generate(input, seed, parameters)

    def explore(self, input: Any, space: Space | None = None, *, seed: int = 0) -> Exploration:
        """One input under the baseline and every setting of the space, decoded together."""
        return Exploration(*exploring.explore(self.backend, input, space, seed))

    def prompt(self, input: Any) -> str:
        """The rendered prompt, shortened as it would be at the default length."""
        return self.backend.prompt(input)

    def with_profile(self, profile: Profile | str | os.PathLike | None) -> "Model":
        """The same weights under another profile. Closing either model closes both."""
        return Model(self.backend.with_profile(profile))

    def close(self) -> None:
        """Free the weights. Results made with this model stay readable and can be exported."""
        self.backend.close()

    def __getattr__(self, name: str) -> Any:
        """The `profile`, and where the back end has them transformers' `model` and `tokenizer` or your `handler`."""
        if name not in SHOWN:
            raise AttributeError(f"'Model' object has no attribute {name!r}")
        return getattr(self.backend, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        label, device = self.identity.label, self.identity.device
        return f"<Model {label}>" if device in label.split() else f"<Model {label}, {self.identity.dtype} on {device}>"


def load(
    model: str | os.PathLike | tuple[Any, Any],
    profile: Profile | str | os.PathLike | None = None,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Load a Hub id or a folder, or adopt a `(model, tokenizer)` pair.

    The default device is CUDA (spread over all GPUs as needed), else MPS, else the CPU. The default dtype is
    bfloat16 on CUDA (float16 on cards without it) and float32 elsewhere. `device="meta"` loads no weights, for a
    sweep whose workers load their own.
    """
    profile = as_profile(profile)
    return Model(LocalBackend(loading.load(model, profile, device, dtype, revision, trust_remote_code), profile))


def load_handler(folder: str | os.PathLike, *, form: Any = None, field: str | None = None) -> Model:
    """Load a folder's `handler.py` as the endpoint does, to sweep it. This runs its code.

    `form` is its request body with placeholders, such as `{"inputs": {"text": "{input}"}}`, and `field` is the key
    of its reply that holds the text. Both are detected where they are usual.
    """
    return Model(own_handler.load_handler(folder, form, field))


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
) -> Model:
    """A model behind HTTP. `kind` is "handler" (an Inference Endpoint), "vllm", "llama.cpp" or "openai".

    docs/servers.md describes each option. The token goes to this URL alone, and is never written down.
    """
    from .backends.remote import backend as remote

    return Model(remote.connect(url, kind, model, profile, field, token, concurrency, timeout, retries))
