"""The export for a server: what makes a setting its default, and the request that a client should send."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...common.messages import say, warn
from ...serving.checkpoint import holds_model
from ...serving.parameters import Setting
from ...serving.penalties import PENALTIES
from ...serving.profile import Profile
from ...space import decoding_of
from .. import forms
from ..prompts import given_for, prompted
from . import bodies, servers
from .dialect import Dialect
from .servers import HANDLER, SERVERS

REQUEST = "request.json"
SCRIPT = "serve.sh"
MODELFILE = "Modelfile"
TEMPLATE = "chat_template.jinja"
TEMPLATE_BESIDE_A_MODEL = "server_chat_template.jinja"  # there, the tokenizer reads a file of the usual name
REASONING_CONFIG = "--reasoning-config"  # of vLLM
FILES = (REQUEST, SCRIPT, MODELFILE, TEMPLATE, TEMPLATE_BESIDE_A_MODEL)


class ServerDeployment:
    defaults_from = "the profile"

    def __init__(self, description: dict[str, Any], kind: str) -> None:
        self.description = description
        self.kind = kind
        self.profile = for_a_server(description)

    def knows(self, setting: Setting) -> bool:
        return True

    def stage(self, setting: Setting, staged: Path, folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
        profile = prompted(self.profile, setting)
        servers.refuse_candidates(self.kind, [setting])
        for note in servers.check(self.kind, [setting], profile):
            say(note)
        given = given_for({name: f"{{{name}}}" for name in ("input", *profile.fields)}, profile)
        if self.kind == HANDLER:
            named = {*self.description["named"], *profile.defaults, *servers.in_effect(setting)}
            if named & {"temperature", "num_beams"}:
                named |= {"do_sample", "num_beams"}
            parameters = {name: value for name, value in decoding_of(setting).items() if name in named}
            post = bodies.Post("/", self._handler_body(given, parameters))
        else:
            model = self.description["model"]["name"] or "MODEL"
            post = bodies.for_server(self.kind, model, profile, given, setting, None)
            post = Dialect(self.description.get("refused", ())).adapted(post)
        files = {REQUEST: _json(post._asdict()), **self._defaults(setting, profile)}
        if TEMPLATE in files and (holds_model(folder) or holds_model(staged)):
            files[TEMPLATE_BESIDE_A_MODEL] = files.pop(TEMPLATE)
            files[SCRIPT] = files[SCRIPT].replace(TEMPLATE, TEMPLATE_BESIDE_A_MODEL)
        for name, text in files.items():
            (staged / name).write_text(text, encoding="utf-8")
        if SCRIPT in files:
            (staged / SCRIPT).chmod(0o755)
        return {"target": self.kind}, {}

    def _handler_body(self, given: Any, parameters: Setting) -> dict[str, Any]:
        form = self.description.get("form")
        if not form:
            return {"inputs": given, "parameters": parameters}
        return forms.request_for(form, {name: f"{{{name}}}" for name in forms.placeholders(form)}, parameters)

    def _defaults(self, setting: Setting, profile: Profile) -> dict[str, str]:
        if self.kind not in WRITERS:
            say(f"grugkit cannot set this server's defaults, so clients must send the values in {REQUEST}.")
            return {}
        server = SERVERS[self.kind]
        values = servers.translated(self.kind, setting, profile)
        defaults = {
            str(server.names[name].default): value for name, value in values.items() if server.names[name].default
        }
        if "thinking_budget" in values:
            defaults |= _thinking_message(self.kind, profile)
        to_send = [name for name in servers.in_effect(values) if not server.names[name].default]
        if profile.template != "{input}" or profile.system or profile.shots or profile.chat_options:
            to_send.append("the prompt")
        if to_send:
            say(f"{server.title} has no default for {' or '.join(to_send)}, so clients must send what {REQUEST} holds.")
        if self.kind == "vllm" and any(values[name] for name in PENALTIES):
            say(f"Only recent versions of vLLM take the penalties as defaults; to others, send what {REQUEST} holds.")
        return WRITERS[self.kind](defaults, profile, self.description)


def _thinking_message(kind: str, profile: Profile) -> Setting:
    """The flag by which a server learns what to write when a thinking budget is spent."""
    if kind == "llama.cpp":
        return {"--reasoning-budget-message": profile.thinking_message}
    opening, closing = profile.think_tags
    config = {"reasoning_start_str": opening, "reasoning_end_str": profile.thinking_message + closing}
    return {REASONING_CONFIG: json.dumps(config, ensure_ascii=False)}


def for_a_server(description: dict[str, Any]) -> Profile:
    """The run's profile. A server cannot know that the tokenizer which was measured had no chat template."""
    profile = Profile.from_dict(description["profile"])
    if description.get("chats") is False:
        return profile.replace(chat=False)
    return profile


def _json(data: Any) -> str:
    return json.dumps(data, indent=2, ensure_ascii=False) + "\n"


def _script(
    command: str, usage: str, flags: list[str], profile: Profile, template_flag: str, comments: Sequence[str] = ()
) -> dict[str, str]:
    """The script that starts the server, and any chat template that it names."""
    files = {}
    if profile.chat_template:
        files[TEMPLATE] = profile.chat_template
        flags = [*flags, f'{template_flag} "$here/{TEMPLATE}"']
    start = " \\\n  ".join([f'exec {command} "$@"', *flags])
    lines = ["#!/bin/sh", f"# Serves with the tuned defaults. Usage: sh {SCRIPT} {usage}"]
    lines += [f"# {comment}" for comment in comments]
    if "$here" in start:
        lines.append('here=$(dirname "$0")')
    files[SCRIPT] = "\n".join([*lines, start]) + "\n"
    return files


def _vllm(defaults: Setting, profile: Profile, description: dict[str, Any]) -> dict[str, str]:
    token_ids = description["token_ids"]
    flags = ['--generation-config "$here"']
    if REASONING_CONFIG in defaults:
        flags.append(shlex.join([REASONING_CONFIG, defaults.pop(REASONING_CONFIG)]))
    config = {"do_sample": defaults["temperature"] > 0, **defaults}
    if token_ids.get("eos_token_id") is not None:
        config["eos_token_id"] = token_ids["eos_token_id"]
    to_add = []  # the parsers are named after model families
    if profile.think_tags:
        to_add.append("Add --reasoning-parser NAME for your model, or its replies will hold the reasoning as text.")
    if description.get("has_tools"):
        to_add.append("Add --enable-auto-tool-choice --tool-call-parser NAME, or vLLM refuses requests with tools.")
    for comment in to_add:
        say(f"When you run {SCRIPT}: {comment}")
    script = _script("vllm serve", "MODEL [options]", flags, profile, "--chat-template", to_add)
    return {"generation_config.json": _json(config), **script}


def _llama_cpp(defaults: Setting, profile: Profile, description: dict[str, Any]) -> dict[str, str]:
    fixed = {f"--{name.replace('_', '-')}": value for name, value in SERVERS["llama.cpp"].fixed.items()}
    flags = []
    for flag, value in (defaults | fixed).items():
        if isinstance(value, list):
            value = ";".join(value)
        flags.append(shlex.join([flag, str(value)]))
    if profile.think_tags or description.get("has_tools"):
        flags.append("--jinja")  # older builds parse reasoning and tool calls only with it
    return _script("llama-server", "-m MODEL.gguf [options]", flags, profile, "--chat-template-file")


def _ollama(defaults: Setting, profile: Profile, description: dict[str, Any]) -> dict[str, str]:
    """A Modelfile has no escapes, so a text that could close its quotes is left to the request."""
    texts = [("PARAMETER stop", text) for text in defaults.pop("stop", ())]
    if profile.system:
        texts.append(("SYSTEM", profile.system))
    lines = ["# Point FROM at your model, then: ollama create NAME -f Modelfile", "FROM ./model.gguf"]
    lines += [f"PARAMETER {name} {value}" for name, value in (defaults | dict(SERVERS["ollama"].fixed)).items()]
    for command, text in texts:
        if re.search(r'"""|\A"|"\Z', text):
            warn(f"A Modelfile cannot quote {text!r:.60}, so only {REQUEST} holds it.")
        else:
            lines.append(f'{command} """{text}"""')
    if profile.chat_template:
        warn("A Modelfile takes no Jinja template; put the profile's chat_template into the GGUF file.")
    return {MODELFILE: "\n".join(lines) + "\n"}


WRITERS = {"vllm": _vllm, "llama.cpp": _llama_cpp, "ollama": _ollama}
