"""Loading and calling a folder's `handler.py` as Inference Endpoints does, and checking an export that way."""

import contextlib
import copy
import json
import os
import sys
import tempfile
import types
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...serving.checkpoint import choose_device
from ...serving.jobs import seeded
from ...serving.profile import CONFIG_NAME, read_config
from ...serving.requests import valid_request

PINNED_TRANSFORMERS = "4.51.3"  # by huggingface-inference-toolkit 0.5.6
CHECKS_NAME = "handler_checks.json"


def runs_on_pinned(architecture: str) -> bool:
    return architecture in (Path(__file__).parents[1] / "local/endpoint_architectures.txt").read_text().split()


def handler_file(folder: str | os.PathLike) -> Path:
    path = Path(folder).expanduser().resolve()
    file = path if path.name == "handler.py" else path / "handler.py"
    if not file.is_file():
        raise FileNotFoundError(f"{folder} holds no handler.py")
    return file


class Endpoint:
    """The `EndpointHandler` of a file. Making one runs the file's code."""

    def __init__(self, file: Path) -> None:
        self.folder, self._modules = file.parent, {"handler": types.ModuleType("handler")}
        self._paths = [str(self.folder)]
        module = self._modules["handler"]
        module.__file__ = str(file)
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
        """A handler may import the modules beside it. Only it sees them, as the next one may have namesakes."""
        path, bytecode, before = sys.path[:], sys.dont_write_bytecode, sys.modules.copy()
        sys.path[:0] = self._paths
        sys.modules.update(self._modules)
        sys.dont_write_bytecode = True
        try:
            yield
        finally:
            added = [entry for entry in sys.path if entry not in path]
            libraries = [entry for entry in added if "site-packages" in str(entry)]  # some extend the path themselves
            self._paths = [entry for entry in added if entry not in libraries]
            homes = [Path(entry) for entry in self._paths]
            for name in sys.modules.keys() - before.keys() - self._modules.keys():
                top = name.partition(".")[0]
                if any((home / f"{top}.py").is_file() or (home / top / "__init__.py").is_file() for home in homes):
                    self._modules[name] = sys.modules[name]
            for name in self._modules:
                sys.modules.pop(name, None)
            sys.modules.update({name: before[name] for name in self._modules if name in before})
            sys.path[:], sys.dont_write_bytecode = path + libraries, bytecode


class Check(NamedTuple):
    request: Any
    expected: Any  # None if the export saved no pairs
    got: Any
    error: str | None

    @property
    def passed(self) -> bool:
        return self.error is None and self.expected in (None, self.got)


def check(folder: str | os.PathLike) -> list[Check]:
    """Replay the saved pairs, from another directory and on a worker thread. Without any, send one plain request."""
    file = handler_file(folder)
    saved = file.with_name(CHECKS_NAME)
    try:
        pairs = [(pair["request"], pair["reply"]) for pair in json.loads(saved.read_bytes())] if saved.exists() else []
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{saved} is damaged ({error}); export again with checks=") from None
    results = []
    with tempfile.TemporaryDirectory() as elsewhere, contextlib.chdir(elsewhere), ThreadPoolExecutor(1) as worker:
        endpoint = Endpoint(file)
        for request, expected in pairs or [(_plain_request(file), None)]:
            try:
                with seeded(0, torch.device(choose_device())):  # as at export, for a handler that takes no seed
                    reply = json.loads(json.dumps(worker.submit(endpoint, copy.deepcopy(request)).result()))
                results.append(Check(request, expected, reply, None))
            except Exception as error:  # the endpoint would answer 400
                results.append(Check(request, expected, None, f"{type(error).__name__}: {error}"))
    return results


def _plain_request(file: Path) -> dict[str, Any]:
    if not file.with_name(CONFIG_NAME).exists():
        return {"inputs": "Hello"}
    config = read_config(file.parent)
    return (
        config["original"]["sample_request"] if "original" in config else json.loads(valid_request(config["profile"]))
    )
