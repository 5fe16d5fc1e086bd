"""Making sure that the model which a handler finds in its folder is the one that was measured."""

import fnmatch
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors

from ..backends.checkpoint import Checkpoint, holds_model
from ..backends.tokens import tokenizer_fingerprint
from ..common.fingerprints import file_digest
from ..evidence.run import Run

GENERATION_CONFIG = "generation_config.json"
WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*", "adapter_model.*")
MODEL_FILES = (
    *WEIGHTS,
    *("config.json", "adapter_config.json", GENERATION_CONFIG, "chat_template.jinja", "chat_template.json"),
    *("tokenizer*.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json"),
)
LFS_POINTER = b"version https://git-lfs"


def model_files(names: Iterable[str], patterns: Iterable[str] = MODEL_FILES) -> set[str]:
    """The names among these that transformers reads when it loads a folder."""
    return {name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)}


def why_another_model(run: Run, folder: Path) -> str | None:
    """How the model in `folder` differs from the run's. None if it does not, or if it has no weights to compare."""
    if not holds_model(folder) or has_lfs_pointers(folder):
        return None
    identity = run.identity
    if run.description.original:  # that handler loads whatever lies beside it
        own = Path(run.description.original.folder)
        if own == folder.resolve() or not (_weights_in(folder) and _weights_in(own)):
            return None
        return None if _same_tensors(_weights_in(folder), _weights_in(own)) else "its weights differ"
    try:
        found = identity.checkpoint(run.resolver.profile, str(folder))
    except (OSError, ValueError) as error:
        return f"it does not load: {error!s:.200}"
    if found.adapter != identity.adapter:
        return "one of the two has an adapter"
    if found.skeleton().config.model_type != identity.architecture:
        return "it is another kind of model"
    if run.description.tokenizer not in (None, tokenizer_fingerprint(found.tokenizer)):
        return "its tokenizer or its chat template differs"
    if found.weight_files() and identity.digest not in (None, found.digest()) and not _is_saved_copy(run, found):
        return "its weights differ"
    return None


def has_lfs_pointers(folder: Path) -> bool:
    """Whether the folder is a clone without Git LFS, which holds short texts in place of the weights."""
    return any(file.stat().st_size < 1024 and file.read_bytes().startswith(LFS_POINTER) for file in _weights_in(folder))


def _weights_in(folder: Path) -> list[Path]:
    return [file for pattern in WEIGHTS for file in folder.glob(pattern) if file.suffix != ".json"]


def _is_saved_copy(run: Run, found: Checkpoint) -> bool:
    """Whether the files hold the tuned model's tensors, which `save_pretrained` may write as other bytes."""
    try:
        tuned = run.identity.checkpoint(run.resolver.profile)
    except (OSError, ValueError):
        return False
    is_unchanged = tuned.digest() == run.identity.digest
    return is_unchanged and _same_tensors(found.weight_files(), tuned.weight_files())


def _same_tensors(files: list[Path], others: list[Path]) -> bool:
    return _tensor_samples(files) == _tensor_samples(others)


def _tensor_samples(files: list[Path]) -> set[Any]:
    """Some values of every tensor. Their names are left out, since versions of transformers save them differently."""
    samples: set[Any] = set()
    for file in files:
        if file.suffix != ".safetensors":  # reading a pickle's tensors would load them all
            samples.add(file_digest(file))
            continue
        with safetensors.safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                values = tensors.get_tensor(name).flatten()
                samples.add(tuple(values[:: max(len(values) // 64, 1)].float().tolist()))
    return samples
