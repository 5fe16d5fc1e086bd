"""A model that grugkit's own handler serves, under a profile."""

import copy
import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import transformers

from ... import space as settings
from ...common.fingerprints import fingerprint
from ...common.messages import warn
from ...decoding import hardware
from ...decoding.engine import Engine
from ...profiles import as_profile
from ...serving.jobs import Job
from ...serving.parameters import OFF, Setting, coerce, spell_out
from ...serving.profile import Profile
from ...serving.prompts import Prompt
from ...serving.server import Server
from ..protocol import Identity, Model, Task, finish_reason, own_token_ids

LOADING_FIELDS = ("weights", "loader", "attention")


@dataclass
class Loaded:
    """The weights that a model shares with its `with_profile` siblings."""

    model: Any
    tokenizer: Any
    identity: Identity
    stamp: str | None  # changes whenever the files do; None if nothing vouches for the weights
    servers: dict[Profile, Server] = field(default_factory=dict)


class ProfileModel(Model):
    def __init__(self, loaded: Loaded, profile: Profile) -> None:
        self._loaded, self.profile = loaded, profile
        self._last_prompt: tuple[Any, dict[float, Prompt]] = (None, {})
        self.identity, self.resolver = loaded.identity, self.server.resolver

    @property
    def model(self) -> Any:
        """The transformers model."""
        if self._loaded.model is None:
            raise RuntimeError(f"{self.identity.label} is closed; load it again")
        return self._loaded.model

    @property
    def tokenizer(self) -> Any:
        return self._loaded.tokenizer

    @property
    def server(self) -> Server:
        if self.profile not in self._loaded.servers:
            self._loaded.servers[self.profile] = Server(self.model, self.tokenizer, self.profile)
        return self._loaded.servers[self.profile]

    def _with_weights(self) -> Server:
        if self.model.device.type == "meta":
            raise ValueError("device='meta' loads no weights, so this model can only sweep with workers= or cluster=")
        return self.server

    def generate(self, input: Any, *, seed: int | None = None, **parameters: Any) -> str:
        changes = settings.checked(
            {name: value for name, value in parameters.items() if value is not None}, self.resolver
        )
        setting = self.resolver.setting(spell_out(changes, self.profile.temperature_samples))
        if idle := [name for name, value in changes.items() if not settings.has_effect(name, value, setting)]:
            warn(f"{', '.join(idle)} had no effect: {settings.describe(setting, ())} decoding does not use it")
        seed = None if seed is None else coerce("seed", seed)
        return self._with_weights().complete(input, changes, seed)["answer"]

    def prompt(self, input: Any) -> str:
        return self.job(Task(input, self.resolver.setting({}), None)).prompt.text

    def with_profile(self, profile: Profile | str | os.PathLike | None) -> Model:
        profile = as_profile(profile)
        loaded_with = {name: getattr(self.profile, name) for name in LOADING_FIELDS}
        if ignored := [name for name, value in loaded_with.items() if getattr(profile, name) not in (None, value)]:
            warn(f"the profile's {', '.join(ignored)} can only take effect in gk.load; the loaded model's are kept")
        return ProfileModel(self._loaded, profile.replace(**loaded_with))

    def close(self) -> None:
        self._loaded.model = None
        self._loaded.servers.clear()
        hardware.release_memory()

    def check_settings(self, chosen: Sequence[Setting], axes: Sequence[str]) -> list[str]:
        return []  # the handler honours whatever the profile has not locked

    def store_prefix(self) -> str:
        start = self.model.generation_config.decoder_start_token_id
        runs = (self.identity.dtype, self.identity.device, self.identity.architecture, self.profile.attention)
        return fingerprint(self._loaded.stamp or uuid.uuid4().hex, start, *runs, transformers.__version__)

    def engine(self, kind: str, max_rows: int | None) -> Engine:
        return Engine(self._with_weights().model, self.tokenizer, kind, max_rows)

    def given(self, example: Mapping[str, Any]) -> Any:
        extra = {name: example.get(name) for name in self.profile.fields if name != "input"}
        if missing := [name for name in extra if name not in example]:
            columns = ", ".join(name for name in example if name != "references")
            raise ValueError(
                f"the template names {{{missing[0]}}}, and the examples have only these columns: {columns}"
            )
        text, tools = example["input"], example.get("tools")
        if isinstance(text, str) and not tools and "text" in self.profile.accepts:
            return {"input": text, **extra} if extra else text
        if "messages" not in self.profile.accepts:
            raise ValueError("the profile's handler takes text, and this example holds messages or tools")
        if tools and "tools" not in str(self.profile.chat_template or self.tokenizer.chat_template):
            warn("the chat template leaves tools out, so the model never sees them; set `chat_template` in the profile")
        messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
        return {"messages": messages, **({"tools": tools} if tools else {}), **extra}

    def job(self, task: Task) -> Job:
        server = self.server
        if self._last_prompt[0] != task.given:  # an input comes once for each setting, in a row
            self._last_prompt = (copy.deepcopy(task.given), {})
        prompts, budget = self._last_prompt[1], server.prompt_budget(task.setting)
        if budget not in prompts:
            prompts[budget] = server.prompter(task.given, budget)
        return server.job(prompts[budget], task.setting, task.seed)

    def job_key(self, job: Job) -> Any:
        keywords = {name: value for name, value in job.keywords.items() if value is not None and value != OFF.get(name)}
        return job.prompt.ids, keywords, job.seed

    def is_shortened(self, job: Job) -> bool:
        return job.prompt.shortened

    def read(self, job: Job, tokens: Any) -> dict[str, Any]:
        values = self.server.read(job, tokens)
        reasoning = {"think_cut_off": values["think_cut_off"]} if self.profile.think_tags else {}
        reason = finish_reason(job, tokens, self.tokenizer)
        return {"output": values["answer"], "finish_reason": reason, "new_tokens": len(tokens), **reasoning}

    def serving(self, defaults: Setting) -> Server:
        return Server(self._with_weights().model, self.tokenizer, self.profile.replace(defaults=defaults))

    def request(self, given: Any, seed: int | None) -> dict[str, Any]:
        return {"inputs": given, **({} if seed is None else {"parameters": {"seed": seed}})}

    def description(self) -> dict[str, Any]:
        token_ids = {**own_token_ids(self.model), **self.server.token_ids}
        return {"model": asdict(self.identity), "profile": self.profile.to_dict(), "token_ids": token_ids}
