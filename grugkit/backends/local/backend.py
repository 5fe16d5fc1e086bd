"""A model that grugkit's own handler serves, under a profile.

`LocalBackend.run` has the handler turn each task into a job, and gives the jobs to a `decoding.engine.Engine`.
"""

import contextlib
import copy
import re
import uuid
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers

from ... import space
from ...common.fingerprints import fingerprint
from ...common.messages import warn
from ...common.progress import ProgressCallback, no_progress
from ...common.work import Fallback
from ...decoding import hardware
from ...decoding.engine import Engine
from ...profiles.parameters import as_ids
from ...profiles.profile import LOADING_FIELDS, Profile
from ...profiles.values import coerce, with_implied_values
from ...serving import handler
from ...serving.handler import Config, Job, Prompt, Setting, main_device
from ...serving.handler_features import calibration, speedups
from ...serving.handler_features.best_of import without_candidates
from ...serving.handler_features.constraints import first_constraint
from ...serving.handler_features.prefix_cache import prefix_of
from ...serving.handler_features.rare_parameters import check_token_ids
from ...serving.handler_features.speedups import LOOKUP
from ..backend import Backend, Generation, Options, Task
from ..checkpoint import check_fit
from ..description import Description
from ..prompts import given_for, prompt_columns, prompted
from ..reasoning import SWITCHES, is_switched_off, think_tags_of
from ..tokens import (
    FIXED_DAY,
    end_of_turn,
    finish_reason,
    on_other_random_numbers,
    reason_to_run_alone,
    stored_apart,
    tokenizer_fingerprint,
)
from .handlers import LoadedHandler, build_prompt, config_for, resolver_for
from .loading import Loaded, without_loading_noise
from .metadata import model_metadata, tokenizer_metadata
from .ray import Cluster
from .sizes import quantiser_of
from .store_keys import as_stored

if TYPE_CHECKING:
    from ...tuning.store import Store

TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")  # in a chat template


class LocalBackend(Backend):
    _runner: Engine | Cluster  # `for_sweep` sets it

    def __init__(self, loaded: Loaded, profile: Profile, engine: str = "auto") -> None:
        self._loaded = loaded
        self._engine = engine
        check_fit(profile.replace(loader=None).to_dict(), self.model.config, self.tokenizer)
        self.profile = profile
        self.identity = loaded.identity
        self.resolver = resolver_for(self.model, profile)
        self.prompt_columns = prompt_columns(profile)
        self.context = model_metadata(self.model, self.tokenizer, profile.to_dict())["context"]
        self.fingerprint = self._fingerprint()
        self._chat_template = str(profile.chat_template or self.tokenizer.chat_template)
        self._configs: dict[str, Config] = {}  # for each prompt that a setting has named
        self._jobs: weakref.WeakKeyDictionary[Task, Job] = weakref.WeakKeyDictionary()
        self._prefixes: dict[Any, tuple[int, ...]] = {}  # by the config's id, and the request's system turns and tools
        self._last_input: Any = None
        self._last_prompts: dict[Any, Prompt] = {}  # of that input, by the config's id and the length

    @property
    def model(self) -> Any:
        """The transformers model."""
        if self.is_closed:
            raise RuntimeError(f"{self._loaded.identity.label} is closed; load it again")
        return self._loaded.model

    @property
    def tokenizer(self) -> Any:
        return self._loaded.tokenizer

    @property
    def _chats(self) -> bool:
        return self.profile.chat is not False and bool(self.profile.chat_template or self.tokenizer.chat_template)

    def _require_weights(self) -> None:
        if main_device(self.model).type == "meta":
            raise ValueError("device='meta' loads no weights, so this model can only sweep with workers= or cluster=")

    def _fingerprint(self) -> str:
        return fingerprint(
            self._loaded.weights_fingerprint or uuid.uuid4().hex,
            self.model.generation_config.decoder_start_token_id,
            self.identity.dtype,
            self.identity.device,
            self.identity.architecture,
            self.profile.attention,
            transformers.__version__,
            *filter(None, [self.identity.quantize]),
        )

    # From a task to a job

    def _config(self, setting: Setting, chat_template: str | None = None) -> Config:
        """The config of a handler with the setting's prompt."""
        key = repr((space.prompt_of(setting), chat_template))
        if key not in self._configs:
            profile = prompted(self.profile, setting).replace(chat_template=chat_template or self.profile.chat_template)
            self._configs[key] = config_for(self.model, self.tokenizer, profile, is_measured=True)
        return self._configs[key]

    def _given(self, task: Task) -> Any:
        """The `inputs` of a request for this task."""
        if task.example.get("tools") and "tools" not in self._chat_template:
            warn("the chat template leaves tools out, so the model never sees them; set `chat_template` in the profile")
        config = self._config(task.setting)
        return given_for(task.example, config.profile, config.tokenizer["has_chat_template"])

    def _job(self, task: Task) -> Job:
        if task not in self._jobs:
            self._jobs[task] = self._new_job(task)
        return self._jobs[task]

    def _new_job(self, task: Task, chat_template: str | None = None) -> Job:
        """Make the task's job. It has the handler's inference optimisations only if it must round as a request does."""
        config = self._config(task.setting, chat_template)
        setting = without_candidates(space.decoding_of(task.setting))
        job = handler.make_job(config, self._prompt(config, self._given(task), setting), setting, task.seed)
        if setting.get("calibrate"):  # what is stored are the choices' scores, whatever the map
            job.setting["calibrate"] = True
        if setting.get("calibrate") or stored_apart(task, self.identity, self._engine):
            return speedups.planned(self.tokenizer, config, job)
        job.setting.pop(LOOKUP, None)
        return job

    def _prompt(self, config: Config, given: Any, setting: Setting) -> Prompt:
        """Build a prompt. An input comes once for each setting, in a row, so the last one's prompts are cached."""
        if self._last_input != given:
            self._last_input = copy.deepcopy(given)
            self._last_prompts = {}
        new_tokens = setting.get("max_new_tokens", 1)
        whole = self._last_prompts.get(id(config))
        if whole and len(whole.ids) + new_tokens <= config.model["context"]:
            return whole
        key = (id(config), new_tokens)
        if key not in self._last_prompts:
            prompt = self._last_prompts[key] = build_prompt(self.tokenizer, config, given, setting)
            if not (prompt.shortened or config.profile.get("nearest_shots")):  # so it suits any length that fits
                self._last_prompts[id(config)] = prompt
        return self._last_prompts[key]

    # For a sweep

    def check_settings(self, settings: Sequence[Setting], axes: Sequence[str], stated: Collection[str]) -> list[str]:
        """Check the settings against the tokenizer and the chat template."""
        options: set[str] = set()
        for setting in settings:
            config = self._config(setting | {"shots": 0})
            check_token_ids(setting, config.model["vocab_size"])
            first_constraint(self.tokenizer, handler.make_job(config, Prompt("", ()), space.decoding_of(setting)))
            options.update(config.profile.get("chat_options", ()))
        warnings = [
            f"No chat template reads {name!r} here, so that entry of chat_options has no effect."
            for name in sorted(options)
            if name not in self._chat_template
        ]
        return warnings + self._on_the_end_of_turn(settings[0]) + self._on_prompt_lookup(settings, axes)

    def _on_prompt_lookup(self, settings: Sequence[Setting], axes: Sequence[str]) -> list[str]:
        metadata = self._config({}).model
        cannot_look_up = metadata["is_encoder_decoder"] or metadata.get("full_attention_up_to") == 0
        if cannot_look_up and any(setting.get(LOOKUP) for setting in settings):
            return [f"{LOOKUP} has no effect on this model: it needs a decoder that has only attention layers."]
        if LOOKUP in axes:
            return [f"{LOOKUP} changes time and not text, so its values tie. Time them with results.latency(setting)."]
        return []

    def _on_the_end_of_turn(self, baseline: Setting) -> list[str]:
        if not self._chats:
            return []
        token = end_of_turn(self.tokenizer, self.profile.chat_template)
        eos = as_ids(baseline.get("eos_token_id") or self._config({}).model["generation_config"]["eos_token_id"])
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
        backend = LocalBackend(self._loaded, self.profile, options.engine)
        if options.workers or options.cluster:
            backend._runner = Cluster(self._loaded, self.profile, options)
        else:
            self._require_weights()
            backend._runner = Engine(self.model, self.tokenizer, options.engine, options.max_rows)
        backend.work = backend._runner.work
        return backend

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        if not isinstance(self._runner, Cluster):
            yield
            return
        with self._runner.opened() as (identity, weights_fingerprint):
            if self.identity.device == "meta":  # only the workers know the weights
                self.identity = identity
                self._loaded = replace(self._loaded, identity=identity, weights_fingerprint=weights_fingerprint)
                self.fingerprint = self._fingerprint()
            yield

    def shortens(self, task: Task) -> bool:
        return self._job(task).prompt.shortened

    def prompt_of(self, task: Task) -> str:
        return self._job(task).prompt.text

    def count_tokens(self, text: str) -> int:
        return len(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def added_tokens(self) -> list[str]:
        return [token.content for token in self.tokenizer.added_tokens_decoder.values()]

    def fallback(self, task: Task) -> Fallback | None:
        job = self._job(task)
        if job.setting.get("calibrate") and job.reasoning and job.reasoning.opened:
            raise ValueError("calibrate reads the answer at once, and this prompt opens reasoning; switch thinking off")
        return self._runner.fallback(job)

    def run(self, tasks: Sequence[Task], on_progress: ProgressCallback = no_progress) -> Iterator[tuple[Task, Any]]:
        """Generate. A record is the new tokens, so that a profile which reads them differently can reuse it."""
        jobs = [self._job(task) for task in tasks]
        alone = [reason_to_run_alone(task, self.identity) for task in tasks]
        for index, tokens in self._runner.run(jobs, alone, on_progress):
            yield tasks[index], tokens

    def read(self, task: Task, record: Any) -> Generation:
        job = self._job(task)
        if job.setting.get("calibrate"):
            return self._read_scores(task, job, record)
        output = handler.read_output(self.tokenizer, self._config({}), job, record)
        reason = finish_reason(job, record, self.tokenizer)
        reasoning = (output.think_cut_off, output.think)
        cached = self._cached_tokens(task, job)
        return Generation(output.answer, reason, len(record), *reasoning, len(job.prompt.ids), cached)

    def _read_scores(self, task: Task, job: Job, scores: Sequence[float]) -> Generation:
        """The generation for a calibrated choice. The choices' tokens count as prompt, since they are read at once."""
        choice, confidence = calibration.choose(task.setting, scores)
        read = sum(len(calibration.choice_tokens(self.tokenizer, job, each)) for each in job.setting["choices"])
        think_cut_off = False if job.reasoning else None
        return Generation(
            choice, "eos", 1, think_cut_off, "", len(job.prompt.ids) + read, job.prefix_length, confidence
        )

    def _cached_tokens(self, task: Task, job: Job) -> int:
        config = self._config(task.setting)
        question = task.example["input"]
        system = [turn for turn in question if turn["role"] == "system"] if isinstance(question, list) else None
        key = (id(config), repr(system), repr(task.example.get("tools")))
        if key not in self._prefixes:
            self._prefixes[key] = prefix_of(self.tokenizer, config, job.prompt.input)
        prefix = self._prefixes[key]
        if (
            job.prompt.ids[: len(prefix)] != prefix
            or task.setting.get(LOOKUP)
            or not speedups.allows_speedups(config, job)
        ):
            return 0
        return len(prefix)

    def key(self, task: Task) -> str:
        job = self._job(task)
        if "strftime_now" in self._chat_template:
            template = self.tokenizer.get_chat_template(self.profile.chat_template, task.example.get("tools"))
            template = TODAY.sub(lambda call: repr(FIXED_DAY.strftime(call[2])), template)
            job = self._new_job(task, template)
        apart = stored_apart(task, self.identity, self._engine) and not job.setting.get("calibrate")  # it has no batch
        return fingerprint(self.fingerprint, as_stored(job), apart)

    def recognise(self, store: "Store", tasks: Sequence[Task]) -> list[str]:
        return on_other_random_numbers(store, self, tasks, main_device(self.model))

    def describe(self) -> Description:
        fields = self.profile.to_dict()
        loading = self._loaded.loading or {"model": {}, "tokenizer": {}}
        model = loading["model"] | model_metadata(self.model, self.tokenizer, fields)
        tokenizer = loading["tokenizer"] | tokenizer_metadata(self.tokenizer, fields)
        return Description(
            self.identity,
            self.profile,
            model["generation_config"],
            for_handler={"model": model, "tokenizer": tokenizer},
            tokenizer=tokenizer_fingerprint(self.tokenizer),
            chats=tokenizer["has_chat_template"],
            quantiser="bitsandbytes" if self.identity.quantize else quantiser_of(self.model.config),
            attention=getattr(self.model.config, "_attn_implementation", None),
            weights_bytes=None if main_device(self.model).type == "meta" else hardware.weights_bytes(self.model),
            stand_in=self._loaded.stands_in,
        )

    def detected_think_tags(self) -> Sequence[str]:
        return think_tags_of(self.tokenizer, self.profile)

    def thinking_switch(self) -> Mapping[str, Any] | None:
        def prompt_under(options: Mapping[str, Any]) -> str:
            config = self._config({"chat_options": {**self.profile.chat_options, **options}})
            plain = config._replace(profile=config.profile | {"template": "{input}", "system": None})
            return handler.render_prompt(self.tokenizer, plain, handler.Input({"input": "Hello"})).text

        if not self._chats:
            return {}
        for options in SWITCHES:
            if prompt_under(options) != prompt_under({}):
                return options
            if is_switched_off(options) and prompt_under(dict.fromkeys(options, True)) != prompt_under({}):
                return None
        return {}

    # For `Model`

    def generate(self, input: Any, seed: int | None, parameters: Mapping[str, Any]) -> str:
        given = {name: value for name, value in parameters.items() if value is not None or name == "system"}
        changes = space.checked(given, self.resolver)
        live = LoadedHandler(self.model, self.tokenizer, prompted(self.profile, changes), speedups=False)
        changes = space.decoding_of(changes)
        setting = self.resolver.setting(with_implied_values(changes, self.profile.temperature_samples))
        unused = [name for name, value in changes.items() if not space.has_effect(name, value, setting)]
        if unused:
            warn(f"{', '.join(unused)} had no effect: {space.describe(setting, ())} decoding does not use it")
        self._require_weights()
        check_token_ids(setting, live.config.model["vocab_size"])
        prompt = build_prompt(self.tokenizer, live.config, input, setting)
        if prompt.shortened:
            warn(f"the input was shortened to fit a prompt of {len(prompt.ids):,} tokens")
        job = handler.make_job(live.config, prompt, setting, coerce("seed", seed))
        return live.answer([job])[0].answer

    def prompt(self, input: Any) -> str:
        config = config_for(self.model, self.tokenizer, self.profile)
        return build_prompt(self.tokenizer, config, input, self.resolver.setting({})).text

    def with_profile(self, profile: Profile) -> "LocalBackend":
        loaded_with = {name: getattr(self.profile, name) for name in LOADING_FIELDS}
        ignored = [name for name, value in loaded_with.items() if getattr(profile, name) not in (None, value)]
        if ignored:
            warn(f"the profile's {', '.join(ignored)} can only take effect in gk.load; the loaded model's are kept")
        return LocalBackend(self._loaded, profile.replace(**loaded_with), self._engine)

    def serving(self, defaults: Setting) -> Callable[[Task], tuple[Any, Any]]:
        self._require_weights()
        profile = prompted(self.profile, defaults).replace(defaults=space.decoding_of(defaults))
        live = LoadedHandler(self.model, self.tokenizer, profile)

        def exchange(task: Task) -> tuple[Any, Any]:
            request = {"inputs": self._given(task)}
            if task.seed is not None:
                request["parameters"] = {"seed": task.seed}
            return request, live(request)

        return exchange

    def close(self) -> None:
        self._loaded.model = None
        hardware.release_memory()

    @property
    def is_closed(self) -> bool:
        return self._loaded.model is None

    def save(self, folder: Path) -> None:
        with without_loading_noise():
            self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
