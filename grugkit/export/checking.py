"""Loading an export as the endpoint does, and replaying the requests that it saved."""

import contextlib
import copy
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..backends.deployment import sample_request
from ..backends.own_handler.endpoint import Endpoint, handler_file
from ..serving.checkpoint import choose_device
from ..serving.jobs import seeded
from ..serving.profile import CONFIG_NAME, read_config

CHECKS_NAME = "handler_checks.json"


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
    return sample_request(read_config(file.parent))
