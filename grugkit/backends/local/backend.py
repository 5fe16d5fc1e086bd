"""A model that grugkit's own handler serves, under a profile.

`LocalBackend.run` turns each task into a job, as the handler would, and gives the jobs to a `decoding.engine.Engine`.
"""

import contextlib
import copy
import json
import os
import uuid
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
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
from ...serving.checkpoint import as_ids
from ...serving.jobs import Job, main_device
from ...serving.parameters import OFF, Setting, coerce, spell_out
from ...serving.profile import Profile, Resolver
from ...serving.prompts import Prompt
from ...serving.server import Server
from ..prompts import given_for, prompt_columns, prompted
from ..protocol import Generation, Memory, Options, Task
from ..tokens import (
    end_of_turn,
    finish_reason,
    on_other_random_numbers,
    own_token_ids,
    reason_to_run_alone,
    stored_apart,
    tokenizer_fingerprint,
    undated,
)
from .deployment import quantiser_of
from .loading import Loaded, without_loading_noise
from .ray import Cluster


class LocalBackend:
    builds_prompts = True
    knows_finish_reasons = True
    _runner: Engine | Cluster  # `for_sweep` sets it

    def __init__(self, loaded: Loaded, profile: Profile) -> None:
        self._loaded = loaded
        self._profile_key = json.dumps(profile.to_dict())  # hashing a profile is too slow to do for each task
        self.profile = profile
        self.identity = loaded.identity
        self.resolver = self.server.resolver
        self.prompt_columns = prompt_columns(profile)
        self._engine = "auto"
        self._fingerprint = ""
        self._jobs: weakref.WeakKeyDictionary[Task, Job] = weakref.WeakKeyDictionary()
        self._last_input: Any = None
        self._last_prompts: dict[float, Prompt] = {}  # of that input, by their budget of tokens
        self._by_prompt: dict[str, LocalBackend] = {}  # for each prompt that a setting has named
        self._undated: LocalBackend | None = None  # makes the jobs for the store keys, if the prompt holds the date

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
        servers = self._loaded.servers
        if self._profile_key not in servers:
            servers[self._profile_key] = Server(self.model, self.tokenizer, self.profile)
        return servers[self._profile_key]

    @property
    def _chat_template(self) -> str:
        return str(self.profile.chat_template or self.tokenizer.chat_template)

    def _require_weights(self) -> None:
        if main_device(self.model).type == "meta":
            raise ValueError("device='meta' loads no weights, so this model can only sweep with workers= or cluster=")

    # For a sweep

    def default_space(self, resolver: Resolver) -> list[space.Grid]:
        return space.default_space(resolver)

    def check_settings(
        self, settings: Sequence[Setting], axes: Sequence[str], stated: Collection[str] = ()
    ) -> list[str]:
        """The handler honours whatever the profile has not locked. A chat template may not."""
        options: set[str] = set()
        for setting in settings:
            self.server.check_constraints(setting)
            options.update(self._with_prompt_of(setting | {"shots": 0}).profile.chat_options)
        cautions = [
            f"No chat template reads {name!r} here, so that entry of chat_options has no effect."
            for name in sorted(options)
            if name not in self._chat_template
        ]
        return cautions + self._on_the_end_of_turn(settings[0])

    def _on_the_end_of_turn(self, baseline: Setting) -> list[str]:
        if self.profile.chat is False or not self.server.prompter.can_chat:
            return []
        token = end_of_turn(self.tokenizer, self.profile.chat_template)
        eos = as_ids(baseline.get("eos_token_id") or self.server.token_ids["eos_token_id"])
        if token is None or token in eos:
            return []
        marker = self.tokenizer.decode([token])
        if marker in (*self.profile.stop, *(baseline.get("stop_strings") or ())):
            return []
        return [
            f"The chat template ends a turn with {marker!r} (id {token}), and generation stops only at {eos}, so "
            f"replies may run on. Use model.with_profile(model.profile.replace(eos_token_id={[*eos, token]}))."
        ]

    def for_sweep(self, options: Options) -> "LocalBackend":
        backend = LocalBackend(self._loaded, self.profile)
        backend._engine = options.engine
        if "strftime_now" in self._chat_template:
            backend._undated = LocalBackend(self._loaded, self.profile)
        if options.workers or options.cluster:
            backend._runner = Cluster(self._loaded, self.profile, options)
        else:
            self._require_weights()
            backend._runner = Engine(self.model, self.tokenizer, options.engine, options.max_rows)
        return backend

    def shortens(self, task: Task) -> bool:
        return self._job(task).prompt.shortened

    def batches(self, task: Task) -> bool:
        return not self._runner.fallback_reason(self._job(task))

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        if not isinstance(self._runner, Cluster):
            yield
            return
        with self._runner.opened() as (identity, stamp):
            if self.identity.device == "meta":  # only the workers know the weights
                self.identity = identity
                self._loaded = Loaded(self.model, self.tokenizer, identity, stamp)
            yield

    def run(
        self, tasks: Sequence[Task], on_progress: ProgressCallback = no_progress
    ) -> Iterator[tuple[Task, Generation]]:
        jobs = [self._job(task) for task in tasks]
        alone = [reason_to_run_alone(task, self.identity) for task in tasks]
        for index, tokens in self._runner.run(jobs, alone, on_progress):
            yield tasks[index], self.restore(tasks[index], tokens)

    def fingerprint(self) -> str:
        if not self._fingerprint:
            self._fingerprint = fingerprint(
                self._loaded.stamp or uuid.uuid4().hex,
                self.model.generation_config.decoder_start_token_id,
                self.identity.dtype,
                self.identity.device,
                self.identity.architecture,
                self.profile.attention,
                transformers.__version__,
                *filter(None, [self.identity.quantize]),
            )
        return self._fingerprint

    def key(self, task: Task) -> str:
        return self._key(task, self._job_for_key(task))

    def earlier_key(self, task: Task) -> str | None:
        """Under beams there is none, since a stop string may have ended any of the beams."""
        if not (self.profile.stop and self.profile.think_tags) or task.setting["num_beams"] > 1:
            return None
        job = self._job_for_key(task)
        stops = [*self.profile.stop, *(task.setting.get("stop_strings") or ())]
        return self._key(task, job._replace(keywords=job.keywords | {"stop_strings": stops, "answer_stop": None}))

    def recognise(self, store: Memory, tasks: Sequence[Task]) -> list[str]:
        return on_other_random_numbers(store, self, tasks, main_device(self.model))

    def _job_for_key(self, task: Task) -> Job:
        if not self._undated:
            return self._job(task)
        with undated():
            return self._undated._job(task)

    def _key(self, task: Task, job: Job) -> str:
        keywords = {name: value for name, value in job.keywords.items() if value is not None and value != OFF.get(name)}
        apart = stored_apart(task, self.identity, self._engine)
        return fingerprint(self.fingerprint(), (job.prompt.ids, keywords, job.seed), apart)

    def restore(self, task: Task, record: Any) -> Generation:
        """The record is the new tokens, so that a profile which reads them another way needs no new generation."""
        job = self._job(task)
        values = self.server.read(job, record)
        think_cut_off = values["think_cut_off"] if self.profile.think_tags else None
        reason = finish_reason(job, record, self.tokenizer)
        return Generation(
            values["answer"], reason, len(record), record, think_cut_off, values["think"], len(job.prompt.ids)
        )

    def work(self) -> dict[str, Any]:
        return self._runner.work.to_dict()

    def describe(self) -> dict[str, Any]:
        return {
            "model": self.identity.to_dict(),
            "profile": self.profile.to_dict(),
            "token_ids": own_token_ids(self.model) | self.server.token_ids,
            "tokenizer": tokenizer_fingerprint(self.tokenizer),
            "chats": self.server.prompter.can_chat,
            "quantiser": "bitsandbytes" if self.identity.quantize else quantiser_of(self.model.config),
            "attention": getattr(self.model.config, "_attn_implementation", None),
            "weights_bytes": None if main_device(self.model).type == "meta" else hardware.weights_bytes(self.model),
            "stand_in": self._loaded.stands_in,
        }

    # From a task to a job

    def _job(self, task: Task) -> Job:
        if task not in self._jobs:
            backend = self._with_prompt_of(task.setting)
            given = backend._request_input(task.example)
            self._jobs[task] = backend._job_for(given, space.decoding_of(task.setting), task.seed)
        return self._jobs[task]

    def _with_prompt_of(self, setting: Setting) -> "LocalBackend":
        prompt = space.prompt_of(setting)
        if not prompt:
            return self
        key = repr(prompt)
        if key not in self._by_prompt:
            self._by_prompt[key] = LocalBackend(self._loaded, prompted(self.profile, prompt))
        return self._by_prompt[key]

    def _request_input(self, example: Mapping[str, Any]) -> Any:
        given = given_for(example, self.profile, self.server.prompter.can_chat)
        if example.get("tools") and "tools" not in self._chat_template:
            warn("the chat template leaves tools out, so the model never sees them; set `chat_template` in the profile")
        return given

    def _job_for(self, given: Any, setting: Setting, seed: int | None) -> Job:
        if self._last_input != given:  # an input comes once for each setting, in a row
            self._last_input = copy.deepcopy(given)
            self._last_prompts = {}
        server = self.server
        budget = server.prompt_budget(setting)
        for prompt in self._last_prompts.values():
            if not prompt.shortened and len(prompt.ids) <= budget:
                return server.job(prompt, setting, seed)
        if budget not in self._last_prompts:
            self._last_prompts[budget] = server.prompter(given, budget)
        return server.job(self._last_prompts[budget], setting, seed)

    # For `Model` and an export

    def generate(self, input: Any, seed: int | None, parameters: Mapping[str, Any]) -> str:
        given = {name: value for name, value in parameters.items() if value is not None or name == "system"}
        changes = space.checked(given, self.resolver)
        if space.prompt_of(changes):
            return self._with_prompt_of(changes).generate(input, seed, space.decoding_of(changes))
        setting = self.resolver.setting(spell_out(changes, self.profile.temperature_samples))
        unused = [name for name, value in changes.items() if not space.has_effect(name, value, setting)]
        if unused:
            warn(f"{', '.join(unused)} had no effect: {space.describe(setting, ())} decoding does not use it")
        self._require_weights()
        return self.server.complete(input, changes, coerce("seed", seed))["answer"]

    def prompt(self, input: Any) -> str:
        return self._job_for(input, self.resolver.setting({}), None).prompt.text

    def with_profile(self, profile: Profile | str | os.PathLike | None) -> "LocalBackend":
        profile = as_profile(profile)
        loaded_with = {name: getattr(self.profile, name) for name in LOADING_FIELDS}
        ignored = [name for name, value in loaded_with.items() if getattr(profile, name) not in (None, value)]
        if ignored:
            warn(f"the profile's {', '.join(ignored)} can only take effect in gk.load; the loaded model's are kept")
        return LocalBackend(self._loaded, profile.replace(**loaded_with))

    @property
    def is_closed(self) -> bool:
        return self._loaded.model is None

    def close(self) -> None:
        self._loaded.model = None
        self._loaded.servers.clear()
        hardware.release_memory()

    def request(self, task: Task) -> dict[str, Any]:
        body = {"inputs": self._with_prompt_of(task.setting)._request_input(task.example)}
        if task.seed is not None:
            body["parameters"] = {"seed": task.seed}
        return body

    def serving(self, defaults: Setting) -> Server:
        profile = self._with_prompt_of(defaults).profile.replace(defaults=space.decoding_of(defaults))
        self._require_weights()
        return Server(self.model, self.tokenizer, profile)

    def save(self, folder: Path) -> None:
        """Write out a model that has no name to be loaded by."""
        with without_loading_noise():
            self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
