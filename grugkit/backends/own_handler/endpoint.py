"""Loading and calling a folder's `handler.py` as Inference Endpoints does."""

import contextlib
import os
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from ...common.fingerprints import file_digest
from ...formats import CONFIG_NAME, read_config, read_record

# Errors by which transformers 5 refuses what 4 took, and the change that runs under both.
REMOVED_IN_VERSION_5 = {
    r"task (summarization|translation|text2text-generation)": (
        "Replace the pipeline with AutoModelForSeq2SeqLM and its generate"
    ),
    r"load_in_[48]bit": "Pass quantization_config=BitsAndBytesConfig(...) in place of load_in_*bit",
    r"attribute '?(batch_)?encode_plus|as_target_tokenizer|prepare_seq2seq_batch": "Call the tokenizer itself",
    r"AttributeError: $|BatchEncoding|'tokenizers.Encoding' object": (
        "Pass return_dict=False to apply_chat_template, if you expect it to give a tensor"
    ),
    r"use_auth_token": "Pass token= in place of use_auth_token=",
    r"modified the pretrained model configuration": "Set these on model.generation_config, and not on model.config",
    r"import name .* from 'transformers|[Mm]odule (named )?'transformers|(Tokenizer|Backend|Config|Cache)\w*'? "
    r"(object )?has no attribute": "Replace the name that it lacks",
}
NO_GPU = (
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|CUDA.{0,20}(not available|required)|(needs|requires) a GPU"
)


def is_installed(path: str | os.PathLike) -> bool:
    """Whether a path lies among the installed packages. Debian and Colab keep them in dist-packages."""
    return bool({"site-packages", "dist-packages"} & set(Path(path).parts))


def handler_file(folder: str | os.PathLike) -> Path:
    path = Path(folder).expanduser().resolve()
    file = path if path.name == "handler.py" else path / "handler.py"
    if not file.is_file():
        raise FileNotFoundError(f"{folder} holds no handler.py")
    return file


def earlier_export(folder: Path) -> dict[str, Any]:
    """The `original` section, if `folder` is an export whose wrapper is still in place."""
    if not (folder / CONFIG_NAME).is_file():
        return {}
    if read_record(folder).get("files", {}).get("handler.py") != file_digest(folder / "handler.py"):
        return {}
    return read_config(folder).get("original", {})


def has_own_handler(folder: Path) -> bool:
    """Whether the folder's handler is, or wraps, one that grugkit did not write."""
    return (folder / "handler.py").is_file() and (
        not (folder / CONFIG_NAME).is_file() or "original" in read_config(folder)
    )


def known_cause(failure: str) -> str | None:
    """Why a handler that works on its endpoint fails like this here, and what to do. None if that is not known."""
    for pattern, change in REMOVED_IN_VERSION_5.items():
        if re.search(pattern, failure):
            return (
                f"It needs transformers 4, as on the endpoint, and this is {transformers.__version__}. {change}; that "
                "also runs under 4.51.3. Or tune it where it runs, with gk.connect(url, kind='handler')."
            )
    if not torch.cuda.is_available() and re.search(NO_GPU, failure, re.I):
        return (
            "It needs a CUDA GPU, and there is none here. Run grugkit on a machine with one, or have the handler ask "
            "torch.cuda.is_available() first, or tune it where it runs, with gk.connect(url, kind='handler')."
        )
    return None


@contextlib.contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seed one request to a handler that may take no seed, and leave later ones as random as they were."""
    gpus = [] if device.type == "cpu" else range(getattr(torch, device.type).device_count())
    with torch.random.fork_rng(gpus, enabled=seed is not None, device_type=device.type):
        if seed is not None:
            torch.manual_seed(seed)
        yield


class Endpoint:
    """Loads and calls the `EndpointHandler` of a file. Making one runs the file's code."""

    def __init__(self, file: Path) -> None:
        module = types.ModuleType("handler")
        module.__file__ = str(file)
        self.folder = file.parent
        self._modules = {"handler": module}
        self._paths = [str(self.folder)]
        with self._own_imports():
            exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
            if not hasattr(module, "EndpointHandler"):
                raise ValueError(f"{file} defines no EndpointHandler class, which is what the endpoint loads")
            self.handler = module.EndpointHandler(str(self.folder))

    def __call__(self, request: Any) -> Any:
        with self._own_imports():
            return self.handler(request)

    @contextlib.contextmanager
    def _own_imports(self) -> Iterator[None]:
        """Let the handler import the modules beside it, and hide them afterwards: another's may have those names."""
        path = sys.path.copy()
        bytecode = sys.dont_write_bytecode
        hidden = {name: sys.modules[name] for name in self._modules if name in sys.modules}
        sys.path[:0] = self._paths
        sys.modules.update(self._modules)
        sys.dont_write_bytecode = True
        before = list(sys.modules)
        try:
            yield
        finally:
            added = [entry for entry in sys.path if entry not in path]
            # Some libraries extend the path themselves.
            libraries = [entry for entry in added if entry not in self._paths and is_installed(entry)]
            self._paths = [entry for entry in added if entry not in libraries]
            imported = set() if list(sys.modules) == before else sys.modules.keys() - before  # the first is quicker
            for name in imported:
                if self._is_own_module(name):
                    self._modules[name] = sys.modules[name]
            for name in self._modules:
                sys.modules.pop(name, None)
            sys.modules.update(hidden)
            sys.path[:] = path + libraries
            sys.dont_write_bytecode = bytecode

    def _is_own_module(self, name: str) -> bool:
        top = name.partition(".")[0]
        return any(
            Path(path, f"{top}.py").is_file() or Path(path, top, "__init__.py").is_file() for path in self._paths
        )
