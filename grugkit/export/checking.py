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

from ..backends.deployment import sample_request
from ..backends.forms import text_at
from ..backends.own_handler.endpoint import Endpoint, handler_file
from ..common.fingerprints import fingerprint
from ..serving.checkpoint import choose_device
from ..serving.jobs import seeded
from ..serving.profile import CONFIG_NAME, read_config
from ..space import RUN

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
        sample = sample_request(config)
        fields = config.get("original", {}).get("fields", ())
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


def served_digest(config: Mapping[str, Any]) -> str:
    """Of the parts of a config, as JSON data, that decide what is served. The evidence holds it."""
    return fingerprint([config.get(name) for name in ("profile", "plain", "original")])


def was_edited(config: Mapping[str, Any]) -> bool:
    """Also true of a config that no export wrote. One of the first two releases has no digest, only its setting."""
    if "evidence" not in config:
        return True
    if "digest" in config["evidence"]:
        return config["evidence"]["digest"] != served_digest(config)
    return bool(_edited_values(config))


def _edited_values(config: Mapping[str, Any]) -> list[str]:
    profile = {**config["profile"], **config["profile"].get("defaults", {})}
    edits = []
    for name, measured in config["evidence"].get("setting", {}).items():
        if name not in (RUN, "shots", "template") and profile.get(name, measured) != measured:
            edits.append(f"{name} is {profile[name]!r}, and {measured!r} was measured")
    return edits


def why_evidence_is_stale(folder: str | os.PathLike) -> str | None:
    file = handler_file(folder).with_name(CONFIG_NAME)
    config = json.loads(file.read_bytes()) if file.exists() else {}
    if "evidence" not in config or not was_edited(config):
        return None
    edits = "; ".join(_edited_values(config)) or "its prompt or its profile is not the one that was measured"
    return (
        f"{CONFIG_NAME} was edited after the export: {edits}. So its evidence is for another setting than the one that "
        "is served. Sweep this folder to measure it."
    )
