"""Loading an export as the endpoint does, and replaying the requests that it saved."""

import contextlib
import copy
import json
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..backends.own_handler.endpoint import Endpoint, handler_file, seeded
from ..backends.request_formats import text_at
from ..decoding.hardware import choose_device
from ..formats import CONFIG_NAME, edited_values, read_config, read_record, was_edited
from ..serving.handler_features.client_formats import example_request

CHECKS_NAME = "handler_checks.json"


class Check(NamedTuple):
    request: Any
    expected: Any  # None if the export saved no pairs
    got: Any
    error: str | None
    fields: Sequence[Any] = ()  # where a handler of the user's own has its text; the rest may hold an id or the time

    @property
    def passed(self) -> bool:
        if self.error is not None:
            return False
        if self.expected is None or self.expected == self.got:
            return True
        text = text_at(self.expected, self.fields)
        return text is not None and text == text_at(self.got, self.fields)


def check(folder: str | os.PathLike) -> list[Check]:
    """Replay the saved pairs, from another directory and on a worker thread. Without any, send one plain request."""
    file = handler_file(folder)
    pairs = _saved_pairs(file.with_name(CHECKS_NAME))
    sample = {"inputs": "Hello"}
    fields = ()
    if file.with_name(CONFIG_NAME).exists():
        config = read_config(file.parent)
        original = config.get("original", {})
        sample = original.get("sample_request") or json.loads(example_request(config["profile"]))
        fields = original.get("fields", ())
    results = []
    with tempfile.TemporaryDirectory() as elsewhere, contextlib.chdir(elsewhere), ThreadPoolExecutor(1) as worker:
        endpoint = Endpoint(file)
        for request, expected in pairs or [(sample, None)]:
            try:
                with seeded(0, torch.device(choose_device())):  # as at export, for a handler that takes no seed
                    reply = worker.submit(endpoint, copy.deepcopy(request)).result()
                results.append(Check(request, expected, json.loads(json.dumps(reply)), None, fields))
            except Exception as error:  # the endpoint would answer 400
                results.append(Check(request, expected, None, f"{type(error).__name__}: {error}"))
    return results


def _saved_pairs(file: Path) -> list[tuple[Any, Any]]:
    if not file.exists():
        return []
    try:
        return [(pair["request"], pair["reply"]) for pair in json.loads(file.read_bytes())]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is damaged ({error}); export again with checks=") from None


def why_evidence_is_stale(folder: str | os.PathLike) -> str | None:
    folder = handler_file(folder).parent
    record = read_record(folder)
    if "evidence" not in record or not (folder / CONFIG_NAME).exists():
        return None
    config = read_config(folder)
    if not was_edited(config, record):
        return None
    edits = "; ".join(edited_values(config, record)) or "its prompt or its profile is not the one that was measured"
    return (
        f"{CONFIG_NAME} was edited after the export: {edits}. So its evidence is for another setting than the one that "
        "is served. Sweep this folder to measure it."
    )
