"""What commit 575cf40 stored, through its public names alone.

Run with that commit and `tests/` on the path, this file writes the fixtures in `575cf40/`. The tests run it on today's
code. The model is that of the first release's fixtures.
"""

import contextlib
import hashlib
import json
import re
import shutil
import sqlite3
import tempfile
from pathlib import Path
from unittest import mock

import release_3c735cb as released
from backends.mock_server import serving
from release_3c735cb import EXAMPLES, length

import grugkit as gk

FIXTURES = Path(__file__).parent / "575cf40"
PROFILE = gk.Profile(template="Q: {input}", defaults={"max_new_tokens": 6, "do_sample": False})
LONGER = {"max_new_tokens": [4, 9]}
SWEEPS = {
    "prompts": {
        "space": {"template": {"ask": "Ask: {input}"}, "shots": [0, 1], "presence_penalty": [0.5], **LONGER},
        "metric": gk.Metric(length, version=1),
    },
    "bounds": {"space": LONGER, "require": {"new_tokens": "<= 5"}, "verdict": "simultaneous"},
    "target": {"space": {"temperature": [0.8], **LONGER}, "target": "llama.cpp"},
    "server": {"space": LONGER},
    "own handler": {"space": {"frequency_penalty": [0.5], **LONGER}},
}
EXPORTED = ("prompts", "own handler")
REQUESTS = [
    {"inputs": "question 1"},
    {"inputs": "question 2", "parameters": {"max_new_tokens": 3, "num_beams": 2}},
]


@contextlib.contextmanager
def at_a_fixed_address():
    """A mock server. Store keys hold its URL, so the port is left out of them."""
    sha256 = hashlib.sha256
    with serving() as server:

        def portless(data=b"", **options):
            return sha256(data.replace(server.url.encode(), b"URL"), **options)

        with mock.patch.object(hashlib, "sha256", portless):
            yield server.url


def sweep(which, scratch, store):
    folder = shutil.copytree(released.FIXTURES / "model", Path(scratch, "model").resolve(), dirs_exist_ok=True)
    with at_a_fixed_address() as url, released.as_on_that_day(folder):
        server = gk.connect(url, kind="llama.cpp", profile=PROFILE, token="")
        if which == "server":
            model = server
        elif which == "own handler":
            model = gk.load_handler(folder)
        else:
            model = gk.load(folder, PROFILE, device="cpu")
        options = {"metric": length, **SWEEPS[which]}
        results = gk.sweep(model, EXAMPLES, store=store, name=which, progress=False, **options)
        if which == "target":
            results.confirm(results.best, on=server)
        return results


def summary(results):
    """Without the mock server's port."""

    return json.loads(re.sub(r"127\.0\.0\.1:\d+", "SERVER", json.dumps(released.summary(results))))


def comparisons(store):
    prompts = gk.Results.open(store, "prompts")
    server = gk.Results.open(store, "server")
    comparison = gk.compare({"server": server, "prompts": prompts})
    return {
        "runs": json.loads(gk.runs(store).drop(columns=["finished", "model"]).to_json(double_precision=5)),
        "table": released.as_released(comparison.table, double_precision=5),
        "verdict": comparison.verdict.sentence,
        "against": prompts.against(server, margin=1.0).sentence,
    }


if __name__ == "__main__":
    from conftest import serve_elsewhere

    FIXTURES.mkdir()
    store = FIXTURES / "store.sqlite"
    with tempfile.TemporaryDirectory() as scratch:
        sweeps = {which: sweep(which, scratch, store) for which in SWEEPS}
        found = {which: summary(results) for which, results in sweeps.items()}
        found["replies"] = {}
        for which in EXPORTED:
            folder = sweeps[which].export(Path(scratch, which), setting=sweeps[which].best)
            (found["replies"][which],) = serve_elsewhere({folder: REQUESTS})["replies"]
            config = (folder / "handler_config.json").read_text().replace(scratch, "/models")
            (FIXTURES / f"{which.replace(' ', '_')}_config.json").write_text(config)
    with sqlite3.connect(store, isolation_level=None) as db:
        db.execute("UPDATE runs SET record = replace(record, ?, '/models')", [scratch])
        db.execute("VACUUM")
    found["comparisons"] = comparisons(store)
    (FIXTURES / "results.json").write_text(json.dumps(found) + "\n")
