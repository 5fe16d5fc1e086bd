"""Loading an export as the endpoint does, and replaying the requests that it saved."""

import contextlib
import copy
import json
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from ..backends.deployment import sample_request
from ..backends.forms import text_at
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
    fields: Sequence[Any] = ()  # where a handler of the user's own has its text; the rest may hold an id or the time

    @property
    def passed(self) -> bool:
        text = text_at(self.expected, self.fields)
        same_text = text is not None and text == text_at(self.got, self.fields)
        return self.error is None and (same_text or self.expected in (None, self.got))


def check(folder: str | os.PathLike) -> list[Check]:
    """Replay the saved pairs, from another directory and on a worker thread. Without any, send one plain request."""
    file = handler_file(folder)
    saved = file.with_name(CHECKS_NAME)
    try:
        pairs = [(pair["request"], pair["reply"]) for pair in json.loads(saved.read_bytes())] if saved.exists() else []
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{saved} is damaged ({error}); export again with checks=") from None
    config = read_config(file.parent) if file.with_name(CONFIG_NAME).exists() else {}
    results, fields = [], config.get("original", {}).get("fields", ())
    with tempfile.TemporaryDirectory() as elsewhere, contextlib.chdir(elsewhere), ThreadPoolExecutor(1) as worker:
        endpoint = Endpoint(file)
        for request, expected in pairs or [(sample_request(config) if config else {"inputs": "Hello"}, None)]:
            try:
                with seeded(0, torch.device(choose_device())):  # as at export, for a handler that takes no seed
                    reply = json.loads(json.dumps(worker.submit(endpoint, copy.deepcopy(request)).result()))
                results.append(Check(request, expected, reply, None, fields))
            except Exception as error:  # the endpoint would answer 400
                results.append(Check(request, expected, None, f"{type(error).__name__}: {error}"))
    return results
