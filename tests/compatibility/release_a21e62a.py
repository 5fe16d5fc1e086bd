"""What commit a21e62a stored, through its public names alone.

Run with that commit and its `tests/` on the path, this file writes the fixtures in `a21e62a/`. The tests run it on
today's code. The model is that of the first release's fixtures.
"""

import json
import shutil
import sqlite3
import tempfile
from pathlib import Path

import release_3c735cb as released
from release_823c377 import REQUESTS, summary

import grugkit as gk

FIXTURES = Path(__file__).parent / "a21e62a"
EXAMPLES = [{"id": f"e{n}", "input": f"item {n} shade {n % 3}", "reference": "xyz"[n % 3]} for n in range(40)]
SPACES = {
    "nearest shots": {"nearest_shots": [0, 2], "choices": [None, ["x", "y", "z"]]},
    "tied prompts": {"template": ["A long way to ask for it: {input}", "{input}?"], "max_new_tokens": [1]},
}
RUNS = ("tune", *SPACES)


def one_token(text, example):
    return float(example["new_tokens"] == 1)


def run(which, scratch, store):
    folder = shutil.copytree(released.FIXTURES / "model", Path(scratch, "model").resolve(), dirs_exist_ok=True)
    options = {"store": store, "name": which, "progress": False}
    with released.as_on_that_day(folder):
        model = gk.load(folder, gk.Profile(defaults={"max_new_tokens": 4}), device="cpu")
        if which == "tune":
            return gk.tune(model, EXAMPLES, **options)
        metric = one_token if which == "tied prompts" else "exact_match"
        return gk.sweep(model, EXAMPLES[:16], SPACES[which], metric=metric, **options)


if __name__ == "__main__":
    from conftest import serve_elsewhere

    FIXTURES.mkdir()
    store = FIXTURES / "store.sqlite"
    with tempfile.TemporaryDirectory() as scratch:
        runs = {which: run(which, scratch, store) for which in RUNS}
        found = {which: summary(results) | {"best": results.best} for which, results in runs.items()}
        found["floor"] = runs["tune"].verdict.floor
        folder = runs["tune"].export(Path(scratch, "out"), setting=runs["tune"].best, with_examples=True)
        (found["replies"],) = serve_elsewhere({folder: REQUESTS})["replies"]
    with sqlite3.connect(store, isolation_level=None) as db:
        db.execute("UPDATE runs SET record = replace(record, ?, '/models')", [scratch])
        db.execute("VACUUM")
    (FIXTURES / "results.json").write_text(json.dumps(found) + "\n")
