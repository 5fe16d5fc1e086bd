"""The model that a sweep's arguments name."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import grugkit as gk


def is_url(text: str) -> bool:
    return text.startswith(("http://", "https://"))


def connect(url: str, args: argparse.Namespace, profile: Any = None) -> "gk.Model":
    if not (kind := args.kind or {"handler": None, "ollama": "openai"}.get(args.target, args.target)):
        raise ValueError("say what answers at that URL with --kind: handler, vllm, llama.cpp or openai")
    options = {"concurrency": args.concurrency, "timeout": args.timeout, "field": args.field}
    return gk.connect(url, kind=kind, model=args.served_model, profile=profile, **options)


def load(args: argparse.Namespace) -> "gk.Model":
    from ..backends.own_handler.deployment import has_own_handler
    from ..profiles import as_profile
    from ..serving.checkpoint import holds_model
    from ..serving.profile import CONFIG_NAME, read_config

    texts = {name: getattr(args, name).replace(r"\n", "\n") for name in ("template", "system") if getattr(args, name)}
    if is_url(args.model):
        local = [name for name in ("device", "dtype", "revision", "trust_remote_code", "form") if getattr(args, name)]
        if given := local + list(texts) * (args.kind == "handler"):
            raise ValueError(f"the server decides --{given[0].replace('_', '-')} itself; leave it out")
        return connect(args.model, args, as_profile(args.profile).replace(**texts))
    folder = Path(args.model).expanduser()
    if not (args.profile or args.ignore_handler) and has_own_handler(folder):
        names = ("template", "system", "device", "dtype", "revision", "trust_remote_code")
        if given := [name for name in names if getattr(args, name)]:
            raise ValueError(
                f"{args.model} has a handler.py, which decides --{given[0].replace('_', '-')} itself; "
                "pass --ignore-handler to use the model without it"
            )
        print(f"Running the handler.py in {args.model}.", file=sys.stderr)
        return gk.load_handler(folder, form=form_of(args), field=args.field)
    if args.form or args.field:
        raise ValueError("--form and --field describe your own handler.py, and no such handler is being swept")
    name, revision, profile = args.model, args.revision, as_profile(args.profile)
    if (folder / CONFIG_NAME).is_file() and not (args.profile or args.ignore_handler):  # an export: tune it again
        config = read_config(folder)
        profile = config["profile"]
        if not holds_model(folder) and config["model"].get("name"):
            name, revision = config["model"]["name"], revision or config["model"].get("revision")
    device = args.device or ("meta" if args.workers or args.cluster else None)
    options = {"dtype": args.dtype, "revision": revision, "trust_remote_code": args.trust_remote_code}
    return gk.load(name, profile.replace(**texts), device=device, **options)


def form_of(args: argparse.Namespace) -> Any:
    try:
        return json.loads(args.form) if args.form else None
    except ValueError as error:
        raise ValueError(f"--form is not valid JSON: {error}") from None
