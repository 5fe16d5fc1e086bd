"""The model that a sweep's arguments name."""

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import grugkit as gk

if TYPE_CHECKING:
    from ..evidence.run import Run

KIND_OF_TARGET = {"vllm": "vllm", "llama.cpp": "llama.cpp", "ollama": "openai"}
PROMPT_FLAGS = ("template", "system", "shorten")
LOADING_FLAGS = ("device", "dtype", "quantize", "revision", "trust_remote_code")


def is_url(text: str) -> bool:
    return text.startswith(("http://", "https://"))


def connect(url: str, args: argparse.Namespace, profile: Any = None) -> "gk.Model":
    kind = args.kind or KIND_OF_TARGET.get(args.target)
    if not kind:
        raise ValueError("say what answers at that URL with --kind: handler, vllm, llama.cpp or openai")
    options = {"concurrency": args.concurrency, "timeout": args.timeout, "field": args.field}
    options |= {
        "same_model": args.same_model,
        "form": form_of(args) if kind == "handler" or is_url(args.model) else None,
    }
    return gk.connect(url, kind=kind, model=args.served_model, profile=profile, **options)


def uses_own_handler(args: argparse.Namespace) -> bool:
    from ..backends.own_handler.endpoint import has_own_handler

    return not (args.profile or args.ignore_handler) and has_own_handler(Path(args.model).expanduser())


def prompt_flags(args: argparse.Namespace) -> dict[str, str]:
    return {name: getattr(args, name).replace(r"\n", "\n") for name in PROMPT_FLAGS if getattr(args, name)}


def load(args: argparse.Namespace) -> "gk.Model":
    from ..backends.checkpoint import holds_model
    from ..builtin_profiles import as_profile
    from ..formats import CONFIG_NAME, read_config, read_record

    prompt = prompt_flags(args)
    if is_url(args.model):
        flag = _first_given(args, *LOADING_FLAGS)
        if args.kind == "handler":
            flag = flag or _first_given(args, *PROMPT_FLAGS)
        if flag:
            raise ValueError(f"the server decides {flag} itself; leave it out")
        return connect(args.model, args, as_profile(args.profile).replace(**prompt))

    folder = Path(args.model).expanduser()
    if uses_own_handler(args):
        flag = _first_given(args, *PROMPT_FLAGS, *LOADING_FLAGS)
        if flag:
            raise ValueError(
                f"{args.model} has a handler.py, which decides {flag} itself; "
                "pass --ignore-handler to use the model without it"
            )
        print(f"Running the handler.py in {args.model}.", file=sys.stderr)
        return gk.load_handler(folder, form=form_of(args), field=args.field)

    if (args.form or args.field) and args.kind != "handler":
        raise ValueError("--form and --field describe your own handler.py, and no such handler is being swept")
    name = args.model
    revision = args.revision
    profile = as_profile(args.profile)
    if (folder / CONFIG_NAME).is_file() and not (args.profile or args.ignore_handler):  # an export: tune it again
        tuned = read_config(folder).get("model") or read_record(folder).get("model", {})
        profile = as_profile(folder)
        if not holds_model(folder) and tuned.get("name"):
            name = tuned["name"]
            revision = revision or tuned.get("revision")
    device = args.device
    if not device and args.command == "sweep" and (args.workers or args.cluster):
        device = "meta"
    options = {"dtype": args.dtype, "revision": revision, "trust_remote_code": args.trust_remote_code}
    return gk.load(name, profile.replace(**prompt), device=device, quantize=args.quantize, **options)


def load_for_run(run: "Run", args: argparse.Namespace) -> "gk.Model":
    """The model that `--model` names, loaded as the run's was."""
    description = run.description
    options: dict[str, Any]
    if description.server:
        served = None if description.server == "handler" else run.identity.name
        options = {"model": served, "profile": run.resolver.profile, "form": description.form}
        return gk.connect(args.model, kind=description.server, field=args.field, **options)
    if description.original:
        return gk.load_handler(args.model, form=form_of(args), field=args.field)
    options = {"dtype": run.identity.dtype, "device": args.device, "trust_remote_code": args.trust_remote_code}
    if args.model == run.identity.name:
        options["revision"] = run.identity.revision
    return gk.load(args.model, run.resolver.profile, **options)


def _first_given(args: argparse.Namespace, *names: str) -> str | None:
    """The first of these flags that was given, as it is typed."""
    return next((f"--{name.replace('_', '-')}" for name in names if getattr(args, name)), None)


def form_of(args: argparse.Namespace) -> Any:
    try:
        return json.loads(args.form) if args.form else None
    except ValueError as error:
        raise ValueError(f"--form is not valid JSON: {error}") from None
