"""What a sweep needs of a model, whether a profile serves it or the user's own handler does."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from .. import space as settings
from ..decoding import hardware
from ..serving.checkpoint import as_ids
from ..serving.jobs import Job, stop_criteria
from ..serving.parameters import TOKEN_IDS, Setting
from ..serving.profile import Profile, Resolver


@dataclass(frozen=True)
class Identity:
    """Which model this is and how it runs. An export records it, and its handler loads by it."""

    name: str | None  # a Hub id or a folder; None for a model that was already in memory
    dtype: str
    device: str
    architecture: str
    revision: str | None = None
    weights_revision: str | None = None
    digest: str | None = None
    adapter: bool = False
    trust_remote_code: bool = False

    @property
    def label(self) -> str:
        if self.name is None:
            return f"{self.architecture} in memory"
        return self.name if self.revision else Path(self.name).name


class Task(NamedTuple):
    """One input under one setting."""

    given: Any
    setting: Setting
    seed: int | None


def identity_of(model: Any, name: str | None = None, **more: Any) -> Identity:
    return Identity(name, hardware.dtype_name(model.dtype), model.device.type, model.config.model_type, **more)


class Model(ABC):
    """A loaded model with the code that serves it. `load` and `load_handler` make one."""

    identity: Identity
    profile: Profile
    resolver: Resolver

    @abstractmethod
    def generate(self, input: Any, *, seed: int | None = None, **parameters: Any) -> str:
        """The text that the handler gives for one input and these request parameters, less any reasoning."""

    @abstractmethod
    def prompt(self, input: Any) -> str:
        """The rendered prompt, shortened as it would be at the default length."""

    @abstractmethod
    def with_profile(self, profile: Profile | str | os.PathLike | None) -> "Model":
        """The same weights under another profile. Closing either model closes both."""

    @abstractmethod
    def close(self) -> None:
        """Free the weights. Results made with this model stay readable and can be exported."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self.identity.label}, {self.identity.dtype} on {self.identity.device}>"

    # The rest is for the sweep

    def default_space(self, resolver: Resolver) -> list[settings.Grid]:
        return settings.default_space(resolver)

    @abstractmethod
    def check_settings(self, chosen: Sequence[Setting], axes: Sequence[str]) -> list[str]:
        """Refuse settings that the handler would not apply. Returns what else the user should know."""

    @abstractmethod
    def store_prefix(self) -> str:
        """A hash of all that decides a generation, apart from its job."""

    @abstractmethod
    def engine(self, kind: str, max_rows: int | None) -> Any:
        """What runs this model's jobs: an `Engine`, or something that acts like one."""

    @abstractmethod
    def given(self, example: Mapping[str, Any]) -> Any:
        """An example as this model's `Task.given`."""

    @abstractmethod
    def job(self, task: Task) -> Any: ...

    @abstractmethod
    def job_key(self, job: Any) -> Any:
        """Plain data that is equal for jobs with equal results."""

    def is_shortened(self, job: Any) -> bool:
        return False

    @abstractmethod
    def read(self, job: Any, value: Any) -> dict[str, Any]:
        """The columns of `Results.outputs` that describe what the engine delivered."""

    @abstractmethod
    def request(self, given: Any, seed: int | None) -> dict[str, Any]:
        """The body that a client would send."""

    @abstractmethod
    def serving(self, defaults: Setting) -> Callable[[dict[str, Any]], Any]:
        """What an export with these defaults would do with a request."""

    @abstractmethod
    def description(self) -> dict[str, Any]:
        """What a stored run keeps of its model: enough to export without it."""


def finish_reason(job: Job, tokens: Any, tokenizer: Any) -> str:
    """Why a generation ended: "eos", "stop" (a stop string), or "length" when the limit cut it off."""
    keywords = job.keywords
    at_limit = len(tokens) >= keywords["max_new_tokens"]
    if tokens and tokens[-1] in as_ids(keywords.get("eos_token_id")):
        return "length" if at_limit and keywords.get("forced_eos_token_id") is not None else "eos"
    if not at_limit:
        return "stop"
    criteria = stop_criteria(job, tokenizer)
    return "stop" if criteria and criteria(torch.tensor([tokens]), None)[0] else "length"


def own_token_ids(model: Any) -> dict[str, Any]:
    return {name: getattr(model.generation_config, name) for name in sorted(TOKEN_IDS)}
