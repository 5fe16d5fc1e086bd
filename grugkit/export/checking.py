"""Loading an export as the endpoint does, and replaying the requests that it saved."""

import contextlib
import copy
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..backends.forms import text_at
from ..backends.own_handler.endpoint import Endpoint, handler_file, seeded
from ..formats import CONFIG_NAME, edited_values, read_config, served_digest
from ..serving.facts import valid_request
from ..serving.parts.half_precision import choose_device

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
        sample = original.get("sample_request") or json.loads(valid_request(config["profile"]))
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


def was_edited(config: Mapping[str, Any]) -> bool:
    """Also true of a config that no export wrote."""
    return config.get("evidence", {}).get("digest") != served_digest(config)


def why_evidence_is_stale(folder: str | os.PathLike) -> str | None:
    file = handler_file(folder).with_name(CONFIG_NAME)
    config = read_config(file) if file.exists() else {}
    if "evidence" not in config or not was_edited(config):
        return None
    edits = "; ".join(edited_values(config)) or "its prompt or its profile is not the one that was measured"
    return (
        f"{CONFIG_NAME} was edited after the export: {edits}. So its evidence is for another setting than the one that "
        "is served. Sweep this folder to measure it."
    )
