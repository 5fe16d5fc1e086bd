"""A model that grugkit's own handler serves, under a profile."""

import contextlib
import copy
import os
import uuid
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import transformers

from ... import space
from ...common.fingerprints import fingerprint
from ...common.messages import warn
from ...common.progress import ProgressCallback, no_progress
from ...decoding import hardware
from ...decoding.engine import Engine
from ...profiles import LOADING_FIELDS, as_profile
from ...serving.jobs import Job, main_device
from ...serving.parameters import OFF, Setting, coerce, spell_out
from ...serving.profile import Profile, Resolver
from ...serving.prompts import Prompt
from ...serving.server import Server
from ..prompts import given_for, prompted
from ..protocol import Generation, Options, Task
from ..tokens import finish_reason, own_token_ids, reason_to_run_alone, rounds, stored_apart, undated
from .deployment import quantiser_of
from .loading import Loaded, without_loading_noise
from .ray import Cluster


class LocalBackend:
    builds_prompts = True
    _runner: Engine | Cluster  # only a sweep's sibling has one

    def __init__(self, loaded: Loaded, profile: Profile) -> None:
        self._loaded, self.profile = loaded, profile
        self._name = fingerprint(profile.to_dict())  # hashing a profile is too slow to do for each task
        self._last_prompt: tuple[Any, dict[float, Prompt]] = (None, {})
        self.identity, self.resolver = loaded.identity, self.server.resolver
        self._jobs: weakref.WeakKeyDictionary[Task, Job] = weakref.WeakKeyDictionary()
        self._variants: dict[str, LocalBackend] = {}  # for each prompt that a setting has named
        self._fingerprint, self._engine = "", "auto"
        self._dateless: LocalBackend | None = None  # holds the jobs that give the keys, if the prompt has a date

    @property
    def model(self) -> Any:
        """The transformers model."""
        if self._loaded.model is None:
            raise RuntimeError(f"{self._loaded.identity.label} is closed; load it again")
        return self._loaded.model

    @property
    def tokenizer(self) -> Any:
        return self._loaded.tokenizer

    @property
    def server(self) -> Server:
        if self._name not in self._loaded.servers:
            self._loaded.servers[self._name] = Server(self.model, self.tokenizer, self.profile)
        return self._loaded.servers[self._name]

    def _with_weights(self) -> Server:
        if main_device(self.model).type == "meta":
            raise ValueError("device='meta' loads no weights, so this model can only sweep with workers= or cluster=")
        return self.server

    def generate(self, input: Any, seed: int | None, parameters: Mapping[str, Any]) -> str:
        given = {name: value for name, value in parameters.items() if value is not None or name == "system"}
        changes = space.checked(given, self.resolver)
        if prompt := space.prompt_of(changes):
            return self._variant(prompt).generate(input, seed, space.decoding_of(changes))
        setting = self.resolver.setting(spell_out(changes, self.profile.temperature_samples))
        if idle := [name for name, value in changes.items() if not space.has_effect(name, value, setting)]:
            warn(f"{', '.join(idle)} had no effect: {space.describe(setting, ())} decoding does not use it")
        seed = None if seed is None else coerce("seed", seed)
        return self._with_weights().complete(input, changes, seed)["answer"]

    def prompt(self, input: Any) -> str:
        return self._job_for(input, self.resolver.setting({}), None).prompt.text

    def with_profile(self, profile: Profile | str | os.PathLike | None) -> "LocalBackend":
        profile = as_profile(profile)
        loaded_with = {name: getattr(self.profile, name) for name in LOADING_FIELDS}
        if ignored := [name for name, value in loaded_with.items() if getattr(profile, name) not in (None, value)]:
            warn(f"the profile's {', '.join(ignored)} can only take effect in gk.load; the loaded model's are kept")
        return LocalBackend(self._loaded, profile.replace(**loaded_with))

    def close(self) -> None:
        self._loaded.model = None
        self._loaded.servers.clear()
        hardware.release_memory()

    def for_sweep(self, options: Options) -> "LocalBackend":
        sibling = LocalBackend(self._loaded, self.profile)
        sibling._engine = options.engine
        if "strftime_now" in str(self.profile.chat_template or self.tokenizer.chat_template):
            sibling._dateless = LocalBackend(self._loaded, self.profile)
        if options.workers or options.cluster:
            sibling._runner = Cluster(self._loaded, self.profile, options)
        else:
            sibling._runner = Engine(self._with_weights().model, self.tokenizer, options.engine, options.max_rows)
        return sibling

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with self._runner.opened() if isinstance(self._runner, Cluster) else contextlib.nullcontext() as reported:
            if reported and self.identity.device == "meta":  # only the workers know the weights
                self.identity, stamp = reported
                self._loaded = Loaded(self.model, self.tokenizer, self.identity, stamp)
            yield

    def columns(self) -> list[str]:
        return [*(name for name in self.profile.fields if name != "input"), "tools"]

    def default_space(self, resolver: Resolver) -> list[space.Grid]:
        return space.default_space(resolver)

    def check_settings(
        self, settings: Sequence[Setting], axes: Sequence[str], stated: Collection[str] = ()
    ) -> list[str]:
        """The handler honours whatever the profile has not locked. A chat template may not."""
        source = str(self.profile.chat_template or self.tokenizer.chat_template)
        options = {name for setting in settings for name in self._variant(setting, shots=0).profile.chat_options}
        return [
            f"No chat template reads {name!r} here, so that entry of chat_options has no effect."
            for name in sorted(options)
            if name not in source
        ]

    def check(self, task: Task) -> None:
        self._runner.fallback_reason(self._job(task))

    def shortens(self, task: Task) -> bool:
        return self._job(task).prompt.shortened

    def batches(self, task: Task) -> bool:
        return rounds(self.identity) and not self._runner.fallback_reason(self._job(task))

    def fingerprint(self) -> str:
        if not self._fingerprint:
            start, stamp = self.model.generation_config.decoder_start_token_id, self._loaded.stamp or uuid.uuid4().hex
            runs = (self.identity.dtype, self.identity.device, self.identity.architecture, self.profile.attention)
            self._fingerprint = fingerprint(stamp, start, *runs, transformers.__version__)
        return self._fingerprint

    def key(self, task: Task) -> str:
        with undated() if self._dateless else contextlib.nullcontext():
            job = (self._dateless or self)._job(task)
        keywords = {name: value for name, value in job.keywords.items() if value is not None and value != OFF.get(name)}
        return fingerprint(
            self.fingerprint(), (job.prompt.ids, keywords, job.seed), stored_apart(task, self.identity, self._engine)
        )

    def run(
        self, tasks: Sequence[Task], on_progress: ProgressCallback = no_progress
    ) -> Iterator[tuple[Task, Generation]]:
        alone = [reason_to_run_alone(task, self.identity) for task in tasks]
        for index, tokens in self._runner.run([self._job(task) for task in tasks], alone, on_progress):
            yield tasks[index], self.restore(tasks[index], tokens)

    def restore(self, task: Task, record: Any) -> Generation:
        """The record is the new tokens, so that a profile which reads them another way needs no new generation."""
        job = self._job(task)
        values, reason = self.server.read(job, record), finish_reason(job, record, self.tokenizer)
        think_cut_off = values["think_cut_off"] if self.profile.think_tags else None
        return Generation(values["answer"], reason, len(record), record, think_cut_off)

    def work(self) -> dict[str, Any]:
        return self._runner.work.to_dict()

    def _given(self, example: Mapping[str, Any]) -> Any:
        given = given_for(example, self.profile)
        if example.get("tools") and "tools" not in str(self.profile.chat_template or self.tokenizer.chat_template):
            warn("the chat template leaves tools out, so the model never sees them; set `chat_template` in the profile")
        return given

    def _job(self, task: Task) -> Job:
        if task not in self._jobs:
            own = self._variant(task.setting)
            self._jobs[task] = own._job_for(own._given(task.example), space.decoding_of(task.setting), task.seed)
        return self._jobs[task]

    def _variant(self, setting: Setting, **changes: Any) -> "LocalBackend":
        """This model under the setting's prompt."""
        if not (prompt := space.prompt_of(setting | changes)):
            return self
        if (name := repr(prompt)) not in self._variants:
            self._variants[name] = LocalBackend(self._loaded, prompted(self.profile, prompt))
        return self._variants[name]

    def _job_for(self, given: Any, setting: Setting, seed: int | None) -> Job:
        server = self.server
        if self._last_prompt[0] != given:  # an input comes once for each setting, in a row
            self._last_prompt = (copy.deepcopy(given), {})
        prompts, budget = self._last_prompt[1], server.prompt_budget(setting)
        if budget not in prompts:
            prompts[budget] = server.prompter(given, budget)
        return server.job(prompts[budget], setting, seed)

    def serving(self, defaults: Setting) -> Server:
        profile = self._variant(defaults).profile.replace(defaults=space.decoding_of(defaults))
        return Server(self._with_weights().model, self.tokenizer, profile)

    def request(self, task: Task) -> dict[str, Any]:
        given = self._variant(task.setting)._given(task.example)
        return {"inputs": given, **({} if task.seed is None else {"parameters": {"seed": task.seed}})}

    def describe(self) -> dict[str, Any]:
        token_ids = {**own_token_ids(self.model), **self.server.token_ids}
        described: dict[str, Any] = {
            "model": asdict(self.identity),
            "profile": self.profile.to_dict(),
            "token_ids": token_ids,
        }
        described["chats"] = self.server.prompter.can_chat
        return {**described, "quantiser": quantiser_of(self.model.config), "stand_in": self._loaded.stands_in}

    def save(self, folder: Path) -> None:
        with without_loading_noise():
            self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
