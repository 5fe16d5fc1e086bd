"""What commit 823c377 stored, through its public names alone.

Run with that commit and its `tests/` on the path, this file writes the fixtures in `823c377/`. The tests run it on
today's code. The model is that of the first release's fixtures.
"""

import json
import shutil
import sqlite3
import tempfile
from pathlib import Path

import release_3c735cb as released
from release_3c735cb import EXAMPLES, length

import grugkit as gk

FIXTURES = Path(__file__).parent / "823c377"
LENGTH = {"max_new_tokens": 12}
REASONS = {"template": "{input}:", "chat": False, "think_tags": [":", "b"], "stop": ["C"], "thinking_message": "!"}
SWEEPS = {
    "chat": ({"system": "Be brief."}, {"shots": [0, 2], "num_beams": [2], "stop_strings": [["e"]]}),
    "candidates": ({}, {"temperature": [1.0], "candidates": [3], "select": ["vote", "consensus"]}),
    "constraints": (REASONS, {"thinking_budget": [None, 3], "json_schema": [None, {"enum": ["a b", 12]}]}),
}
EXPORTS = [(which, handler) for which in SWEEPS for handler in ("plain", "full")]
REQUESTS = [
    {"inputs": "question 1", "parameters": {"seed": 1}},
    {"inputs": ["a", "b"], "parameters": {"max_new_tokens": "9", "temperature": 0.7, "seed": 2}},
]


def sweep(which, scratch, store):
    folder = shutil.copytree(released.FIXTURES / "model", Path(scratch, "model").resolve(), dirs_exist_ok=True)
    profile, space = SWEEPS[which]
    with released.as_on_that_day(folder):
        model = gk.load(folder, gk.Profile(defaults=LENGTH, **profile), device="cpu")
        metrics = [length, "number_match"]
        rows = [row | {"reference": "12"} for row in EXAMPLES]
        return gk.sweep(model, rows, space, metric=metrics, store=store, name=which, progress=False)


def summary(results):
    tables = {name: json.loads(getattr(results, name).to_json(double_precision=5)) for name in ("outputs", "table")}
    return {**tables, "verdict": results.verdict.sentence, "notes": sorted(results.notes[:-1])}


if __name__ == "__main__":
    from conftest import serve_elsewhere

    FIXTURES.mkdir()
    store = FIXTURES / "store.sqlite"
    with tempfile.TemporaryDirectory() as scratch:
        sweeps = {which: sweep(which, scratch, store) for which in SWEEPS}
        found = {which: summary(results) for which, results in sweeps.items()}
        for which, handler in EXPORTS:
            last = len(sweeps[which].table) - 1
            folder = sweeps[which].export(Path(scratch, which, handler), setting=last, handler=handler)
            (found[f"{which} {handler}"],) = serve_elsewhere({folder: REQUESTS})["replies"]
            config = json.loads((folder / "handler_config.json").read_text().replace(scratch, "/models"))
            (FIXTURES / f"{which}_{handler}_config.json").write_text(json.dumps(config) + "\n")
    with sqlite3.connect(store, isolation_level=None) as db:
        db.execute("UPDATE runs SET record = replace(record, ?, '/models')", [scratch])
        db.execute("VACUUM")
    (FIXTURES / "results.json").write_text(json.dumps(found) + "\n")
