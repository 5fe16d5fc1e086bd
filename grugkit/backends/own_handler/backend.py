"""A model that the user's own handler serves."""

import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from ... import space as settings
from ...common.fingerprints import fingerprint
from ...common.messages import say
from ...decoding import hardware
from ...export.folders import file_digest
from ...serving.parameters import SAMPLING_ONLY, Setting
from ...serving.profile import Profile, Resolver
from ..protocol import Identity, Model, Task, identity_of, own_token_ids
from . import deployment as wrapping
from . import forms, wrapper
from .probing import ASKED, PROBES, Foreign, active
from .runner import Errand, HandlerEngine
from .tap import Call

SOURCE_FILES = (".py", ".json", ".txt", ".jinja", ".yaml", ".yml", ".toml", ".model")


def load_handler(folder: str | os.PathLike, *, form: Any = None, field: str | None = None) -> "HandlerModel":
    """Load a folder's `handler.py` as the endpoint does, to sweep it. This runs its code.

    `form` is its request body with placeholders, such as `{"inputs": {"text": "{input}"}}`, and `field` is the key
    of its reply that holds the text. Both are detected where they are usual.
    """
    model = HandlerModel(Foreign(folder, form, field))
    foreign = model.foreign
    say(
        f"Loaded the handler in {model.identity.label}. It takes {foreign.form}, and its text is "
        f"{forms.spell(foreign.field)}."
    )
    return model


class HandlerModel(Model):
    def __init__(self, foreign: Foreign) -> None:
        self._foreign: Foreign | None = foreign
        folder = foreign.file.parent
        unknown = Identity(None, "unknown", "unknown", "unknown")
        self.identity = replace(unknown if foreign.model is None else identity_of(foreign.model), name=str(folder))
        self.profile = Profile(defaults=foreign.defaults)
        self.resolver = Resolver(self.profile, {}, bool(foreign.model and foreign.model.config.is_encoder_decoder))
        self._requests: dict[str, Setting] = {}  # for each setting, the request parameters that bring it about
        self._original = self._describe_original(folder)
        self._stamp = self._take_stamp(folder)

    @property
    def foreign(self) -> Foreign:
        if self._foreign is None:
            raise RuntimeError(f"the handler in {self.identity.label} is closed; load it again")
        return self._foreign

    @property
    def handler(self) -> Any:
        """The user's `EndpointHandler`."""
        return self.foreign.endpoint.handler

    def generate(self, input: Any, *, seed: int | None = None, **parameters: Any) -> str:
        self._refuse_ignored(parameters)
        named = {self.foreign.wire_names.get(name, name): value for name, value in parameters.items()}
        return self.engine("generate", None).call(Errand(self.foreign.body(input, named), seed), seed)["output"]

    def prompt(self, input: Any) -> str:
        exchange = self.foreign.probe(self.foreign.body(input), really=False)
        if not exchange.calls:
            raise ValueError(f"no prompt reached generate: {exchange.failure or 'the handler does not call it'}")
        return self.foreign.text_of(exchange.calls[self.foreign.main])

    def with_profile(self, profile: Any) -> Model:
        raise ValueError(
            "this model's prompts come from its handler.py; edit that file, or use gk.load(folder, profile)"
        )

    def close(self) -> None:
        if self._foreign:
            vars(self._foreign).clear()  # an engine may still point at it
        self._foreign = None
        hardware.release_memory()

    def default_space(self, resolver: Resolver) -> list[settings.Grid]:
        """The usual grids, as far as this handler can be made to follow them."""
        space = []
        for grid in settings.default_space(resolver):
            grid = {
                name: values for name, values in grid.items() if name == "do_sample" or name in self.foreign.wire_names
            }
            if all(isinstance(self._wire(s), dict) for s in settings.plan([grid], resolver).settings):
                space.append(grid)
        if len(settings.plan(space, resolver).settings) < 2:
            raise ValueError(
                f"the handler ignores the usual parameters ({', '.join(self.foreign.ignored)}), so there is nothing "
                "to sweep; make it pass `parameters` on to generate"
            )
        return space

    def _refuse_ignored(self, names: Any) -> None:
        if ignored := [name for name in names if name in self.foreign.ignored]:
            raise ValueError(
                f"the handler ignores {', '.join(ignored)} in a request, so every value would give the same outputs. "
                f"It honours {', '.join(self.foreign.wire_names) or 'no parameter'}. "
                "Make it pass the parameter on to generate, or leave it out."
            )

    def check_settings(self, chosen: Sequence[Setting], axes: Sequence[str]) -> list[str]:
        foreign = self.foreign
        self._refuse_ignored(
            name for name in dict.fromkeys(axes) if name in settings.varying(chosen) and name != "do_sample"
        )
        if not foreign.wire_names:
            self._refuse_ignored(dict.fromkeys(axes))
        for setting in chosen:
            self._parameters(setting)
        if foreign.opaque:
            return [
                "The handler makes no call of generate, so each request runs by itself and nothing confirms that it "
                "applies a setting. Baseline values that it does not show are assumed to be transformers'; state them "
                "with baseline=."
            ]
        echoes = ASKED in forms.follow(foreign.first.reply, foreign.field)
        return ["The handler's reply repeats the prompt, and the scores count that text; see gk.audit."] * echoes

    def _parameters(self, setting: Setting) -> Setting:
        key = settings.key(setting)
        if key not in self._requests:
            found = self._wire(setting)
            if isinstance(found, str):
                raise ValueError(found)
            self._requests[key] = found
        return self._requests[key]

    def _wire(self, setting: Setting) -> Setting | str:
        """Request parameters under which exactly `setting` reaches `generate`, or why there are none."""
        foreign, own = self.foreign, self.resolver.setting({})
        if active(setting) == active(own):
            return {}
        whole = {foreign.wire_names.get(n, n): value for n, value in setting.items() if n not in foreign.ignored}
        by_temperature = (
            {**whole, "temperature": 0.0} if not setting["do_sample"] and "temperature" in foreign.wire_names else whole
        )
        if foreign.opaque:
            return whole if "do_sample" in foreign.wire_names else by_temperature
        changed = {foreign.wire_names.get(n, n): value for n, value in setting.items() if value != own.get(n)}
        seen = []
        for parameters in (whole, by_temperature, changed):
            seen.append(foreign.reaching(parameters))
            if seen[-1] is not None and active(seen[-1]) == active(setting):
                return parameters
        got = next(filter(None, seen), None)
        if got is None:
            return f"the handler fails on {whole}: {foreign.probe(foreign.body(parameters=whole)).failure}"
        names = [n for n in {**setting, **got} if active(got).get(n) != active(setting).get(n)]
        name = next((n for n in ("do_sample", "num_beams") if n in names), names[0])
        return (
            f"the handler ignores or overrides {name}: for {settings.describe(setting, [name])}, generate must get "
            f"{name}={setting.get(name)}, and it gets {got.get(name)}. Change the handler, or name {name}: "
            f"[{got.get(name)}] in the space."
        )

    def _take_stamp(self, folder: Path) -> str:
        """A handler may load anything, so this goes by its files, its weights and what it sends to `generate`."""
        foreign = self.foreign
        if foreign.opaque:  # nothing shows what it depends on
            return uuid.uuid4().hex
        folders = {folder, Path(self._original["folder"])}
        files = sorted(
            file
            for each in folders
            for file in {*each.glob("*"), *each.glob("[!.]*/*.py")}
            if file.suffix in SOURCE_FILES and file.is_file()
        )
        calls = [(call.ids, call.values, _weights(call)) for call in foreign.first.calls]
        return fingerprint(
            [(file.name, file_digest(file)) for file in files],
            calls,
            foreign.field,
            asdict(self.identity),
            transformers.__version__,
        )

    def store_prefix(self) -> str:
        return self._stamp

    def engine(self, kind: str, max_rows: int | None) -> HandlerEngine:
        return HandlerEngine(self.foreign, kind, max_rows)

    def given(self, example: Mapping[str, Any]) -> Any:
        return {name: value for name, value in example.items() if name != "references"}

    def job(self, task: Task) -> Errand:
        return Errand(self.foreign.body(task.given, self._parameters(task.setting)), task.seed)

    def job_key(self, job: Errand) -> Any:
        return job

    def read(self, job: Errand, value: Any) -> dict[str, Any]:
        return value

    def request(self, given: Any, seed: int | None) -> dict[str, Any]:
        return self.foreign.body(given)

    def serving(self, defaults: Setting) -> Callable[[dict[str, Any]], Any]:
        setting = self.resolver.setting(defaults)
        self._parameters(setting)
        section = wrapping.section(self._original, setting)

        def serve(body: dict[str, Any]) -> Any:
            exchange = self.foreign.send(wrapper.complete(body, section), Call.run, seed=0)
            if exchange.error:
                raise exchange.error
            return exchange.reply

        return serve

    def _describe_original(self, folder: Path) -> dict[str, Any]:
        """If the handler is itself an export, the next export wraps the same original, not the wrapper."""
        foreign, earlier = self.foreign, wrapping.earlier_export(folder) or {}
        source = folder / earlier.get("file", "handler.py")
        sampling = {name: value for name, value in self.resolver.defaults.items() if name in SAMPLING_ONLY and value}
        sampling = {"do_sample": True, "num_beams": 1, **sampling}
        warmed = foreign.reaching({"temperature": PROBES["temperature"][0][0]}) or self.resolver.defaults
        return {
            "source": str(source),
            "digest": file_digest(source),
            "folder": earlier.get("folder") or str(folder),
            "home": list(foreign.home),
            "temperature_samples": earlier.get("temperature_samples", bool(warmed["do_sample"])),
            "for_sampling": earlier.get("for_sampling")
            or {n: v for n, v in sampling.items() if n in foreign.wire_names},
            "sample_request": foreign.body(),
            "earlier_parameters": earlier.get("parameters", {}),
            "requests": self._requests,
        }

    def description(self) -> dict[str, Any]:
        token_ids = {} if self.foreign.model is None else own_token_ids(self.foreign.model)
        return {
            "model": asdict(self.identity),
            "profile": self.profile.to_dict(),
            "token_ids": token_ids,
            "original": self._original,
        }


def _weights(call: Call) -> list[Any]:
    """A sum and a few values of every tensor: any training changes them."""
    tensors = [tensor.detach() for tensor in call.model.parameters() if not tensor.is_meta]
    return [(tensor.sum(dtype=torch.float32).item(), tensor.flatten()[:8].tolist()) for tensor in tensors]
