"""From a name to a model on its device."""

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from ...common.fingerprints import fingerprint
from ...common.messages import say, warn
from ...decoding import hardware
from ...profiles.profile import Profile
from ...serving.handler import Config, load_model
from ...serving.handler_features.base_weights import hub_token
from ..checkpoint import WEIGHT_FILES, Checkpoint
from ..description import Identity
from ..tokens import identity_of
from . import sizes

TOKENIZER_FILES = ("tokenizer*", "vocab*", "merges.txt", "*.model")


@dataclass
class Loaded:
    """The weights, which all models that `with_profile` makes from one another share."""

    model: Any
    tokenizer: Any
    identity: Identity
    weights_fingerprint: str | None  # changes whenever the files do; None if nothing vouches for the weights
    loading: dict[str, Any] | None = None  # how a handler loads its files, if it has files
    stands_in: bool = False  # for a profile's real model, which does not fit here


def load(
    model: Any, profile: Profile, device: Any, dtype: Any, revision: str | None, trust_remote_code: bool
) -> Loaded:
    if isinstance(model, tuple | list) and len(model) == 2:
        if (device, dtype, revision, profile.quantize) != (None, None, None, None):
            raise ValueError(
                "a model in memory is used as it is; move, cast or quantise it yourself, and leave out device, dtype, "
                "quantize and revision"
            )
        loaded = _adopt(*model)
    elif isinstance(model, str | os.PathLike):
        if revision and Path(model).is_dir():
            raise ValueError(f"revision is for Hub models, and {model} is a folder")
        device = hardware.device_name(device)
        chosen = hardware.dtype_for(dtype, device)
        _refuse_gguf(os.path.expanduser(model))
        checkpoint = Checkpoint(os.path.expanduser(model), profile.to_dict(), revision, None, trust_remote_code)
        if device == "meta":
            return _without_weights(checkpoint, "auto" if dtype in (None, "auto") else hardware.dtype_name(chosen))
        loaded = read_checkpoint(checkpoint, device, chosen)
    else:
        raise TypeError(f"model must be a Hub id, a folder or a (model, tokenizer) pair, got a {type(model).__name__}")
    say(f"Loaded {loaded.identity.label} in {loaded.identity.precision} on {hardware.placement(loaded.model)}.")
    return loaded


def _refuse_gguf(name: str) -> None:
    path = Path(name)
    if path.is_dir():
        has_other_weights = any((path / file).is_file() for file in (*WEIGHT_FILES, "adapter_config.json"))
        is_gguf = any(path.glob("*.gguf")) and not has_other_weights
    else:
        is_gguf = name.lower().endswith((".gguf", "-gguf"))
    if is_gguf:
        raise ValueError(
            f"{name} holds GGUF weights, which are for llama.cpp. Start `llama-server -m FILE`, and use "
            "gk.connect('http://127.0.0.1:8080', kind='llama.cpp'); or load the model that they were made from."
        )


def _adopt(model: Any, tokenizer: Any) -> Loaded:
    if not hasattr(model, "generate") or not hasattr(tokenizer, "decode"):
        raise TypeError("a pair must be (model, tokenizer), in that order, with a model that can generate")
    adapter = getattr(model, "active_peft_config", None)
    if adapter and adapter.is_prompt_learning:
        raise ValueError(
            f"the model has a {adapter.peft_type.value} adapter, whose virtual tokens an exported handler could not "
            "add. Load it with peft in a handler.py of your own, and use gk.load_handler."
        )
    if model.training:
        say("The model was in training mode, where dropout makes outputs random; it is now in eval mode.")
    return Loaded(model.eval(), tokenizer, identity_of(model), weights_fingerprint=None)


def _source(checkpoint: Checkpoint) -> dict[str, Any]:
    """The fields of an identity by which a handler or a worker loads the same files."""
    source = {"name": checkpoint.own.name, "revision": checkpoint.own.revision, "adapter": checkpoint.adapter}
    if checkpoint.base != checkpoint.own:
        source["weights_revision"] = checkpoint.base.revision
    return source | checkpoint.trust | {"quantize": checkpoint.profile.get("quantize")}


def _without_weights(checkpoint: Checkpoint, dtype: str) -> Loaded:
    model = checkpoint.skeleton()
    identity = replace(identity_of(model, **_source(checkpoint)), dtype=dtype)
    return Loaded(model, checkpoint.tokenizer, identity, None, checkpoint.loading())


def read_weights(checkpoint: Checkpoint, device: str, dtype: torch.dtype) -> Any:
    """Load the weights as an exported handler does, but onto this device."""
    options = {"token": hub_token(), **checkpoint.trust}
    if device != "cpu" or checkpoint.is_quantised:  # which would go to a GPU by itself
        options["device_map"] = sizes.device_map(checkpoint, device, dtype)
    config = Config(checkpoint.profile, **checkpoint.loading())
    return load_model(config, checkpoint.own.name, hardware.dtype_name(dtype), **options)


def read_checkpoint(checkpoint: Checkpoint, device: str, dtype: torch.dtype) -> Loaded:
    sizes.check_weights_fit(checkpoint, device, dtype)
    with without_loading_noise():
        model = read_weights(checkpoint, device, dtype)
        loading = checkpoint.loading()
    if device == "cuda" and {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()):
        warn(f"part of {checkpoint.own.name} did not fit on the GPUs and was offloaded, which is many times slower")
    identity = identity_of(model, digest=checkpoint.digest(), **_source(checkpoint))
    versions = [place.revision or folder_fingerprint(place.folder) for place in (checkpoint.own, checkpoint.base)]
    weights_fingerprint = fingerprint(identity.digest, type(model).__name__, versions)
    return Loaded(model, checkpoint.tokenizer, identity, weights_fingerprint, loading)


def folder_fingerprint(folder: Path) -> list[Any]:
    """The sizes and times of a model's files, which change on any write, even one that keeps the modification time."""
    patterns = ("*.safetensors", "*.bin", "config.json", "adapter_config.json", "modeling*.py", *TOKENIZER_FILES)
    stats = {file.name: file.stat() for pattern in patterns for file in folder.glob(pattern)}
    return sorted((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items())


@contextlib.contextmanager
def without_loading_noise() -> Iterator[None]:
    """Hide transformers' bar for reading weights, and its advice to the authors of checkpoints such as Flan-T5."""

    def silent(make: Any, arguments: Any, options: Any) -> Any:
        return make(*arguments, **{**options, "disable": True})

    def matters(record: logging.LogRecord) -> bool:
        return not any(advice in record.getMessage() for advice in ("will NOT tie them", "Ignoring clean_up"))

    loggers = [
        logging.getLogger(f"transformers.{name}") for name in ("modeling_utils", "tokenization_utils_tokenizers")
    ]
    previous = transformers.utils.logging.set_tqdm_hook(silent)
    for logger in loggers:
        logger.addFilter(matters)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(matters)
        transformers.utils.logging.set_tqdm_hook(previous)
