"""Loading and calling a folder's `handler.py` as Inference Endpoints does, and checking an export that way."""

import contextlib
import importlib.util
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

PINNED_TRANSFORMERS = "4.51.3"  # by huggingface-inference-toolkit 0.5.6
CHECKS_NAME = "handler_checks.json"
_loads = itertools.count()


def runs_on_pinned(architecture: str) -> bool:
    return architecture in Path(__file__).with_name("endpoint_architectures.txt").read_text().split()


def handler_file(folder: str | os.PathLike) -> Path:
    path = Path(folder).expanduser().resolve()
    file = path if path.name == "handler.py" else path / "handler.py"
    if not file.is_file():
        raise FileNotFoundError(f"{folder} holds no handler.py")
    return file


def load_endpoint(file: Path, path: Path | None = None) -> Any:
    """`EndpointHandler(path)` from `file`. This runs the file's code."""
    spec: Any = importlib.util.spec_from_file_location(f"grugkit_endpoint_{next(_loads)}", file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with _importing_from(file.parent):
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
        if not hasattr(module, "EndpointHandler"):
            raise ValueError(f"{file} defines no EndpointHandler class, which is what the endpoint loads")
        return module.EndpointHandler(str(path or file.parent))


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """A handler may import the modules beside it. They are forgotten afterwards, as the next one may have namesakes."""
    before, bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = bytecode
        sys.path.remove(str(folder))
        for name in set(sys.modules) - before:
            top = name.partition(".")[0]
            if (folder / f"{top}.py").is_file() or (folder / top / "__init__.py").is_file():
                del sys.modules[name]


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
        endpoint = load_endpoint(file)
        for request, expected in pairs or [(_plain_request(file), None)]:
            try:
                reply = json.loads(json.dumps(worker.submit(endpoint, json.loads(json.dumps(request))).result()))
                results.append(Check(request, expected, reply, None))
            except Exception as error:  # the endpoint would answer 400
                results.append(Check(request, expected, None, f"{type(error).__name__}: {error}"))
    return results


def _plain_request(file: Path) -> dict[str, Any]:
    from .handler import CONFIG_NAME, read_config, valid_request

    if not file.with_name(CONFIG_NAME).exists():
        return {"inputs": "Hello"}
    config = read_config(file.parent)
    return (
        config["original"]["sample_request"] if "original" in config else json.loads(valid_request(config["profile"]))
    )
