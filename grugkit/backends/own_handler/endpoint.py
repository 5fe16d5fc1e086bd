"""Loading and calling a folder's `handler.py` as Inference Endpoints does."""

import contextlib
import os
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any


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
