"""What a model's files settle for the plain handler. Finding it out takes the tokenizer, and no weights."""

import json
import types
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from ...evidence.run import Run
from ...serving.checkpoint import Checkpoint, config_for_version_4, tokenizer_for_version_4
from ...serving.profile import Profile
from ...serving.server import Server
from ..destination import tokenizer_differs


class Refusal(Exception):
    """Says why the plain handler would not serve what was measured."""


class Facts(NamedTuple):
    checkpoint: Checkpoint  # the model that the export will serve
    server: Server  # that model without its weights, under the profile that was measured
    tokenizer_class: str
    chat_template: str | None  # the profile's, or one that the tokenizer does not load by itself
    version_4: dict[str, Any]  # the options that transformers 4 needs to load the "model" and the "tokenizer"


def find_facts(run: Run, profile_fields: dict[str, Any], staged: Path, folder: Path | None) -> Facts:
    profile = Profile.from_dict(profile_fields)
    checkpoint = _served_checkpoint(run, profile, staged, folder)
    skeleton = checkpoint.skeleton()
    _check_same_model(run, checkpoint, skeleton)
    skeleton.generation_config = transformers.GenerationConfig(**run.description["token_ids"])
    server = Server(skeleton, checkpoint.tokenizer, profile)

    chat_template = profile.chat_template
    if not chat_template and not checkpoint.tokenizer.init_kwargs.get("chat_template"):
        chat_template = checkpoint.tokenizer.chat_template  # it was saved with a processor, if there is one

    tokenizer_class, tokenizer_options = tokenizer_for_version_4(checkpoint.tokenizer_place)
    saved_config = json.loads((checkpoint.base.folder / "config.json").read_bytes())
    renamed = config_for_version_4(types.SimpleNamespace(**saved_config))
    model_options = {name: value for name, value in renamed.items() if value is not None}  # some configs lack those
    options = {"model": model_options, "tokenizer": tokenizer_options}
    version_4 = {part: values for part, values in options.items() if values}
    return Facts(checkpoint, server, tokenizer_class, chat_template, version_4)


def _served_checkpoint(run: Run, profile: Profile, staged: Path, folder: Path | None) -> Checkpoint:
    """As the handler chooses: the model in its own folder, or else the one that its config names."""
    name = run.identity.name
    if name is None:
        name = str(staged)
    elif folder:
        name = str(folder)
    try:
        return run.identity.checkpoint(profile, name)
    except OSError as error:
        raise Refusal(f"it is checked with the model's tokenizer, which cannot be read ({error})") from None


def _check_same_model(run: Run, checkpoint: Checkpoint, skeleton: Any) -> None:
    identity = run.identity
    place = checkpoint.own.name
    if identity.name is None:
        place = "the saved model"
    if (skeleton.config.model_type, checkpoint.adapter) != (identity.architecture, identity.adapter):
        raise Refusal(f"{place} holds another kind of model than the sweep ran on")
    if tokenizer_differs(run, checkpoint):
        raise Refusal(f"the tokenizer or the chat template of {place} differs from the one that the sweep used")
