"""What a handler holds, and putting back whatever a request changed in it."""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from .endpoint import is_installed

DEPTH = 5
LARGEST = 10_000  # a bigger dict or list is a vocabulary or a corpus, not a place for settings
HOLDERS = (transformers.GenerationConfig, transformers.Pipeline, transformers.ProcessorMixin, types.SimpleNamespace)


def contents(endpoint: Any) -> list[Any]:
    """The objects within reach of the handler: through its attributes, its class and its module's globals."""
    found: dict[int, Any] = {}
    level = [endpoint]
    for _ in range(DEPTH):
        new = {id(item): item for item in level if id(item) not in found}
        found |= new
        level = [part for item in new.values() for part in _parts(item)]
    return list(found.values())


def _is_users(item: Any) -> bool:
    """Whether its class comes from outside the standard library and the installed packages."""
    name = type(item).__module__
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return (
        name.partition(".")[0] not in sys.stdlib_module_names and not is_installed(file) and hasattr(item, "__dict__")
    )


def _parts(item: Any) -> list[Any]:
    if isinstance(item, dict | list | tuple) and len(item) > LARGEST:
        return []
    if isinstance(item, dict):
        return list(item.values())
    if isinstance(item, list | tuple):
        return list(item)
    if isinstance(item, torch.nn.Module):
        return [getattr(item, "generation_config", None)]
    if isinstance(item, HOLDERS):
        return [vars(item)]
    if not _is_users(item):
        return []
    shared = {**getattr(type(item).__call__, "__globals__", {}), **vars(type(item))}
    return [vars(item), *(value for name, value in shared.items() if not name.startswith("__"))]


class Snapshot:
    """A shallow copy of each dict and list that the handler holds, attribute dicts included."""

    def __init__(self, endpoint: Any) -> None:
        self.holders = [item for item in contents(endpoint) if type(item) in (dict, list) and len(item) <= LARGEST]

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        saved = [holder.copy() for holder in self.holders]
        try:
            yield
        finally:
            for holder, copy in zip(self.holders, saved, strict=True):
                if isinstance(holder, list):
                    holder[:] = copy
                else:
                    holder.update(copy)
                    for key in holder.keys() - copy.keys():
                        del holder[key]
