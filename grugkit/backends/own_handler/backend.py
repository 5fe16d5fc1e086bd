"""A model that the user's own handler serves."""

import copy
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import torch
import transformers

from ... import space
from ...common.fingerprints import file_digest, fingerprint
from ...common.patching import replaced
from ...common.progress import ProgressCallback, no_progress
from ...common.work import Fallback
from ...decoding import hardware
from ...examples.conversations import for_template
from ...profiles.parameters import AROUND_GENERATE, NEEDS, OFF
from ...profiles.profile import Profile
from ...profiles.resolver import Resolver
from ...serving.handler import Setting, main_device
from .. import request_formats
from ..backend import Backend, Generation, Options, Task
from ..description import Description, Identity, Original
from ..local.metadata import own_token_ids
from ..tokens import (
    FIXED_DAY,
    NO_WORKERS,
    identity_of,
    on_other_random_numbers,
    reason_to_run_alone,
    stored_apart,
)
from . import wrapper
from .endpoint import earlier_export
from .interceptor import GenerateCall
from .probing import ASKED, PROBES, ProbedHandler
from .runner import HandlerRequest, RequestRunner
from .settings import (
    call_metadata_of,
    check_overrides,
    defaults_for_chat,
    defaults_for_long_inputs,
    overrides_for,
    request_parameters,
    wrapper_section,
)

if TYPE_CHECKING:
    from ...tuning.store import Store

SOURCE_FILES = (".py", ".json", ".txt", ".jinja", ".yaml", ".yml", ".toml", ".model")


class HandlerBackend(Backend):
    builds_prompts = False

    def __init__(self, probed: ProbedHandler) -> None:
        folder = probed.file.parent
        self.identity = Identity(str(folder), "unknown", "unknown", "unknown")
        if probed.model is not None:
            self.identity = identity_of(probed.model, str(folder))
        self.profile = Profile(defaults=probed.defaults)
        self.resolver = Resolver(self.profile, {}, bool(probed.model and probed.model.config.is_encoder_decoder))
        self.prompt_columns = request_formats.columns_in([probed.form, probed.chat_form])
        self.knows_finish_reasons = not probed.is_opaque
        if probed.is_opaque:  # there is no call of `generate` to override
            self.tunable = probed.request_names
        self._probed = probed
        self._engine = "auto"
        self._runner = RequestRunner(probed, "generate", None)
        self._call_metadata = call_metadata_of(probed)
        self._requests: dict[str, Setting] = {}  # for each setting, the parameters that its requests carry
        self._overridden: set[str] = set()  # the settings that no request can ask for
        self._original = self._describe_original(folder)
        self.fingerprint = self._fingerprint(folder)

    @property
    def probed(self) -> ProbedHandler:
        if self.is_closed:
            raise RuntimeError(f"the handler in {self.identity.label} is closed; load it again")
        return self._probed

    @property
    def handler(self) -> Any:
        """The user's `EndpointHandler`."""
        return self.probed.endpoint.handler

    def generate(self, input: Any, seed: int | None, parameters: Mapping[str, Any]) -> str:
        self._refuse_ignored(parameters)
        probed = self.probed
        if not probed.is_opaque:  # which is sent whatever it is given
            _refuse_our_own(parameters)
        if probed.is_opaque or parameters.keys() <= probed.request_names.keys():
            named = {probed.request_names.get(name, name): value for name, value in parameters.items()}
            request = HandlerRequest(probed.body(input, named), seed, {})
        else:
            setting = space.resolve(parameters, self.resolver)
            request = HandlerRequest(
                probed.body(input, self._parameters(setting)), seed, overrides_for(setting, self._call_metadata)
            )
        return self._runner.call(request, seed)["output"]

    def prompt(self, input: Any) -> str:
        exchange = self.probed.probe(self.probed.body(input), real_step=False)
        if not exchange.calls:
            raise ValueError(f"no prompt reached generate: {exchange.failure or 'the handler does not call it'}")
        return self.probed.text_of(exchange.calls[self.probed.main_call])

    def with_profile(self, profile: Profile) -> "HandlerBackend":
        raise ValueError(
            "this model's prompts come from its handler.py; edit that file, or use gk.load(folder, profile)"
        )

    @property
    def is_closed(self) -> bool:
        return not vars(self._probed)

    def close(self) -> None:
        vars(self._probed).clear()  # the copies that `for_sweep` made share it
        hardware.release_memory()

    def _refuse_ignored(self, names: Any) -> None:
        names = list(names)
        prompts = [name for name in names if name in space.PROMPT_AXES]
        if prompts:
            raise ValueError(
                f"this model's prompts come from its handler.py, so {prompts[0]} cannot vary; to tune the prompt, "
                "describe the handler as a gk.Profile and use gk.load"
            )
        ignored = [name for name in names if name in self.probed.ignored]
        if ignored and self.probed.is_opaque:
            raise ValueError(
                f"the handler ignores {', '.join(ignored)} in a request, so every value would give the same outputs. "
                f"It honours {', '.join(self.probed.request_names) or 'no parameter'}. "
                "It makes no call of generate to lay a value over; make it pass the parameter on, or leave it out."
            )

    def check_settings(self, settings: Sequence[Setting], axes: Sequence[str], stated: Collection[str]) -> list[str]:
        probed = self.probed
        self._refuse_ignored(name for setting in settings for name in space.prompt_of(setting))
        for setting in settings:
            _refuse_our_own(setting)
        varied = space.varying(settings)
        swept = [name for name in dict.fromkeys(axes) if name in varied]
        if probed.request_names:  # a temperature can stand for do_sample
            swept = [name for name in swept if name != "do_sample"]
        self._refuse_ignored(swept)
        for setting in settings:
            self._parameters(setting)
        if probed.is_opaque:
            return [
                "The handler makes no call of generate, so each request runs by itself and nothing confirms that it "
                "applies a setting. Baseline values that it does not show are assumed to be transformers'; state them "
                "with baseline=."
            ]
        warnings = self._on_varying_defaults()
        if "do_sample" in stated:
            stated = [*stated, "temperature"]
        unstated = [name for name in probed.unstated() if name not in stated]
        if unstated:
            warnings.append(
                f"Which baseline is served? The handler leaves {', '.join(unstated)} to its pipeline, which is greedy "
                "with 20 new tokens under transformers 4.51.3, as on Inference Endpoints, and samples at 0.7 with 256 "
                "under 5. This sweep takes the latter. If the former is served, pass "
                "baseline={'temperature': 0, 'max_new_tokens': 20}."
            )
        if ASKED in request_formats.follow(probed.first.reply, probed.field):
            warnings.append("The handler's reply repeats the prompt, and the scores count that text; see gk.audit.")
        return warnings

    def _on_varying_defaults(self) -> list[str]:
        if not self._call_metadata["by_input"]:
            return []
        by_length = defaults_for_long_inputs(self.probed)
        for_chat = defaults_for_chat(self.probed)
        warnings = []
        for name, value in self._call_metadata["by_input"].items():
            if name in by_length:
                warnings.append(
                    f"The handler works out {name} from each input. Settings with {name}={value}, which is what a "
                    "short text gets, leave that to it; any other value is fixed."
                )
            else:
                warnings.append(
                    f"The handler has {name}={value} for a text, and {name}={for_chat[name]} for a conversation. "
                    f"Settings that show {value} keep both; any other value holds for both."
                )
        return warnings

    def _parameters(self, setting: Setting) -> Setting:
        key = space.key(setting)
        if key not in self._requests:
            parameters = request_parameters(self.probed, setting, self.resolver.setting({}))
            if parameters is None:
                check_overrides(self.probed, setting, self._call_metadata)
                self._overridden.add(key)
            self._requests[key] = parameters or {}
        return self._requests[key]

    def _fingerprint(self, folder: Path) -> str:
        """Hash the handler's files, its weights and what it sends to `generate`, since it may load anything."""
        probed = self.probed
        if probed.is_opaque:  # nothing shows what it depends on
            return uuid.uuid4().hex
        files: list[Path] = []
        for each in {folder, Path(self._original.folder)}:
            files += {*each.glob("*"), *each.glob("[!.]*/*.py")}
        files = sorted(file for file in files if file.suffix in SOURCE_FILES and file.is_file())
        undated = {"strftime_now": FIXED_DAY.strftime}
        render = jinja2.Template.render
        with replaced(jinja2.Template, "render", lambda own, *args, **more: render(own, *args, **undated | more)):
            calls = [(call.ids, call.values, _weights(call)) for call in probed.probe(probed.first.request).calls]
        return fingerprint(
            [(file.name, file_digest(file)) for file in files],
            calls,
            probed.field,
            self.identity.to_dict(),
            transformers.__version__,
        )

    def for_sweep(self, options: Options) -> "HandlerBackend":
        if options.workers or options.cluster:
            raise ValueError(NO_WORKERS)
        backend = copy.copy(self)
        backend._engine = options.engine
        backend._runner = RequestRunner(self.probed, options.engine, options.max_rows)
        backend.work = backend._runner.work
        return backend

    def _given(self, task: Task) -> dict[str, Any]:
        columns = for_template(task.example, self.prompt_columns, takes_turns=bool(self.probed.chat_form))
        return {name: value for name, value in columns.items() if name != "references"}

    def _request(self, task: Task) -> HandlerRequest:
        body = self.probed.body(self._given(task), self._parameters(task.setting))
        return HandlerRequest(body, task.seed, overrides_for(task.setting, self._call_metadata))

    def shortens(self, task: Task) -> bool:
        self._request(task)
        return False  # as far as anyone can tell

    def fallback(self, task: Task) -> Fallback | None:
        return self._runner.fallback(self._request(task))

    def key(self, task: Task) -> str:
        request = self._request(task)
        parts = [request.body, request.seed]
        if space.key(task.setting) in self._overridden:
            parts.append(request.overrides)
        return fingerprint(self.fingerprint, parts, stored_apart(task, self.identity, self._engine))

    def run(self, tasks: Sequence[Task], on_progress: ProgressCallback = no_progress) -> Iterator[tuple[Task, Any]]:
        alone = [reason_to_run_alone(task, self.identity) for task in tasks]
        for index, record in self._runner.run([self._request(task) for task in tasks], alone, on_progress):
            yield tasks[index], record

    def recognise(self, store: "Store", tasks: Sequence[Task]) -> list[str]:
        if self.probed.model is None:
            return []
        return on_other_random_numbers(store, self, tasks, main_device(self.probed.model))

    def read(self, task: Task, record: Any) -> Generation:
        ending = (record["finish_reason"], record["new_tokens"])
        return Generation(record["output"], *ending, prompt_tokens=record.get("prompt_tokens"))

    def serving(self, defaults: Setting) -> Callable[[Task], tuple[Any, Any]]:
        setting = self.resolver.setting(defaults)
        self._parameters(setting)
        section = wrapper_section(self._original, setting)

        def exchange(task: Task) -> tuple[Any, Any]:
            body = self.probed.body(self._given(task))
            request, overrides = wrapper.prepare(body, section)
            sent = self.probed.send(request, GenerateCall.run, seed=0, overrides=overrides)
            if sent.error:
                raise sent.error
            return body, sent.reply

        return exchange

    def _describe_original(self, folder: Path) -> Original:
        """Describe the handler for an export. If it is itself an export, the next one wraps the same original."""
        probed = self.probed
        earlier = earlier_export(folder)
        source = folder / earlier.get("file", "handler.py")
        sampling = {"do_sample": True, "num_beams": 1}
        sampling |= {n: value for n, value in self.resolver.defaults.items() if NEEDS.get(n) == "sampling" and value}
        for_sampling = {name: value for name, value in sampling.items() if name in probed.request_names}
        with_temperature = probed.effective_setting({"temperature": PROBES["temperature"].values[0]})
        temperature_samples = bool((with_temperature or self.resolver.defaults)["do_sample"])
        metadata = dict(self._call_metadata)
        if metadata:
            metadata |= {name: earlier[name] for name in ("names", "written") if name in earlier}
        return Original(
            source=str(source),
            digest=file_digest(source),
            folder=earlier.get("folder") or str(folder),
            home=list(probed.parameter_path),
            temperature_samples=earlier.get("temperature_samples", temperature_samples),
            for_sampling=earlier.get("for_sampling") or for_sampling,
            sample_request=probed.body(),
            earlier_parameters=earlier.get("parameters", {}),
            requests=self._requests,
            fields=probed.fields,
            call_metadata=metadata,
        )

    def describe(self) -> Description:
        token_ids = {} if self.probed.model is None else own_token_ids(self.probed.model)
        return Description(self.identity, self.profile, token_ids, original=self._original)


def _refuse_our_own(values: Mapping[str, Any]) -> None:
    for name in AROUND_GENERATE:
        if values.get(name) not in (None, OFF.get(name)):
            raise ValueError(
                f"{name} needs code in the handler, and cannot be laid over a handler.py of your own; describe the "
                "handler as a gk.Profile, and use gk.load"
            )


def _weights(call: GenerateCall) -> list[Any]:
    """A sum and a few values of every tensor: any training changes them."""
    tensors = [tensor.detach() for tensor in call.model.parameters() if not tensor.is_meta]
    return [(tensor.sum(dtype=torch.float32).item(), tensor.flatten()[:8].tolist()) for tensor in tensors]
