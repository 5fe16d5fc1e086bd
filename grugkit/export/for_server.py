"""The export for a server: what makes a setting its default, and the request that a client should send."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..backends import request_formats
from ..backends.backend import Task
from ..backends.checkpoint import holds_model
from ..backends.description import HANDLER
from ..backends.prompts import prompted
from ..backends.remote import bodies, servers
from ..backends.remote.servers import SERVERS
from ..common.messages import say, warn
from ..evidence.run import Run
from ..profiles.profile import Profile
from ..serving.handler import Setting
from ..serving.handler_features.penalties import PENALTIES

REQUEST = "request.json"
SCRIPT = "serve.sh"
MODELFILE = "Modelfile"
TEMPLATE = "chat_template.jinja"
TEMPLATE_BESIDE_A_MODEL = "server_chat_template.jinja"  # there, the tokenizer reads a file of the usual name
REASONING_CONFIG = "--reasoning-config"  # of vLLM
FILES = (REQUEST, SCRIPT, MODELFILE, TEMPLATE, TEMPLATE_BESIDE_A_MODEL)


def stage(run: Run, setting: Setting, kind: str, staged: Path, folder: Path) -> dict[str, Any]:
    """Write the files for `folder`, and return further sections for the config."""
    description = run.description
    profile = prompted(description.profile_for_a_server, setting)
    servers.refuse_what_needs_a_handler(kind, [setting], profile)
    for note in servers.check(kind, [setting], profile):
        say(note)
    names = ["input", *profile.fields, *request_formats.columns_in(description.form)]
    task = Task({name: f"{{{name}}}" for name in names}, setting)
    if kind == HANDLER:
        post = bodies.for_handler(profile, description.form, task, description.named)._replace(path="/")
    else:
        post = bodies.for_server(kind, run.identity.name or "MODEL", description.profile_for_a_server, task)
        post = bodies.as_sent(post, description.refused)
    files = {REQUEST: _json(post._asdict()), **_defaults(run, kind, setting, profile)}
    if TEMPLATE in files and (holds_model(folder) or holds_model(staged)):
        files[TEMPLATE_BESIDE_A_MODEL] = files.pop(TEMPLATE)
        files[SCRIPT] = files[SCRIPT].replace(TEMPLATE, TEMPLATE_BESIDE_A_MODEL)
    for name, text in files.items():
        (staged / name).write_text(text, encoding="utf-8")
    if SCRIPT in files:
        (staged / SCRIPT).chmod(0o755)
    return {"target": kind}


def _defaults(run: Run, kind: str, setting: Setting, profile: Profile) -> dict[str, str]:
    """The files that make the setting the server's default."""
    if kind not in WRITERS:
        say(f"grugkit cannot set this server's defaults, so clients must send the values in {REQUEST}.")
        return {}
    server = SERVERS[kind]
    values = servers.translated(kind, setting, profile)
    defaults = {str(server.names[name].default): value for name, value in values.items() if server.names[name].default}
    if "thinking_budget" in values:
        defaults |= _thinking_message(kind, profile)
    to_send = [name for name in servers.in_effect(values) if not server.names[name].default]
    if profile.chat_options and server.chat_options_flag:
        defaults[server.chat_options_flag] = json.dumps(dict(profile.chat_options), ensure_ascii=False)
    elif profile.chat_options:
        to_send.append("chat_options")
    to_send += servers.token_fields(kind, profile, is_chat=profile.chat is not False)
    if profile.template != "{input}" or profile.system or profile.shots:
        to_send.append("the prompt")
    if to_send:
        say(f"{server.title} has no default for {' or '.join(to_send)}, so clients must send what {REQUEST} holds.")
    if kind == "vllm" and any(values[name] for name in PENALTIES):
        say(f"Only recent versions of vLLM take the penalties as defaults; to others, send what {REQUEST} holds.")
    return WRITERS[kind](defaults, profile, run)


def _thinking_message(kind: str, profile: Profile) -> Setting:
    """The flag by which a server learns what to write when a thinking budget is spent."""
    if kind == "llama.cpp":
        return {"--reasoning-budget-message": profile.thinking_message}
    opening, closing = profile.think_tags
    config = {"reasoning_start_str": opening, "reasoning_end_str": profile.thinking_message + closing}
    return {REASONING_CONFIG: json.dumps(config, ensure_ascii=False)}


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


def _vllm(defaults: Setting, profile: Profile, run: Run) -> dict[str, str]:
    flags = [shlex.join([flag, defaults.pop(flag)]) for flag in list(defaults) if flag.startswith("--")]
    files = {}
    eos = run.description.token_ids.get("eos_token_id")
    if eos is None:  # a file would replace the model's own, and with it the tokens that end a reply
        flags.insert(0, shlex.join(["--override-generation-config", json.dumps(defaults)]))
    else:
        flags.insert(0, '--generation-config "$here"')
        config = {"do_sample": defaults["temperature"] > 0, **defaults, "eos_token_id": eos}
        files["generation_config.json"] = _json(config)
    to_add = []  # the parsers are named after model families
    if profile.think_tags:
        to_add.append("Add --reasoning-parser NAME for your model, or its replies will hold the reasoning as text.")
    if run.has_tools:
        to_add.append("Add --enable-auto-tool-choice --tool-call-parser NAME, or vLLM refuses requests with tools.")
    for comment in to_add:
        say(f"When you run {SCRIPT}: {comment}")
    script = _script("vllm serve", "MODEL [options]", flags, profile, "--chat-template", to_add)
    return files | script


def _llama_cpp(defaults: Setting, profile: Profile, run: Run) -> dict[str, str]:
    fixed = {f"--{name.replace('_', '-')}": value for name, value in SERVERS["llama.cpp"].fixed.items()}
    flags = []
    for flag, value in (defaults | fixed).items():
        if isinstance(value, list):
            value = ";".join(value)
        flags.append(shlex.join([flag, str(value)]))
    if profile.think_tags or run.has_tools:
        flags.append("--jinja")  # older builds parse reasoning and tool calls only with it
    return _script("llama-server", "-m MODEL.gguf [options]", flags, profile, "--chat-template-file")


def _ollama(defaults: Setting, profile: Profile, run: Run) -> dict[str, str]:
    """The Modelfile. It has no escapes, so a text that could close its quotes is left to the request."""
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
