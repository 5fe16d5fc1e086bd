"""What commit 3c735cb stored, through its public names alone.

Run with that commit on the path, this file writes the fixtures in `3c735cb/`. The tests run it on today's code.
"""

import contextlib
import hashlib
import json
import shutil
import sqlite3
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import grugkit as gk
from grugkit import load, load_handler

FIXTURES = Path(__file__).parent / "3c735cb"
EXAMPLES = [{"id": f"e{n}", "input": f"question {n * 37}", "reference": "a b c d e f"} for n in range(14)]
SPACE = [{"num_beams": [1, 3], "repetition_penalty": [1.5], "max_new_tokens": [12]}, {"temperature": [0.8]}]
SWEEPS = ("float32", "bfloat16", "own handler")


@contextlib.contextmanager
def as_on_that_day(folder):
    """Store keys hold transformers' version, a model's time stamps and a handler's path, so those are fixed."""
    stat, sha256 = Path.stat, hashlib.sha256

    def timeless(path, **options):
        real = stat(path, **options)
        fixed = types.SimpleNamespace(st_mode=real.st_mode, st_size=real.st_size, st_mtime_ns=0, st_ctime_ns=0)
        return fixed if path.parent == folder else real

    def placeless(data=b"", **options):
        return sha256(data.replace(str(folder).encode(), b"FOLDER"), **options)

    with (
        mock.patch.object(Path, "stat", timeless),
        mock.patch.object(hashlib, "sha256", placeless),
        contextlib.ExitStack() as patches,
    ):
        # transformers replaces its own module while it loads, so grugkit may hold more than one.
        held = {
            id(m.transformers): m.transformers
            for n, m in sys.modules.items()
            if n.startswith("grugkit") and "transformers" in vars(m)
        }
        for module in held.values():
            patches.enter_context(mock.patch.object(module, "__version__", "5.27.1"))
        yield


def sweep(which, scratch, store):
    folder = shutil.copytree(FIXTURES / "model", Path(scratch, "model").resolve(), dirs_exist_ok=True)
    with as_on_that_day(folder):
        if which == "own handler":
            model = load_handler(folder)
        else:
            profile = gk.Profile(template="Q: {input}", defaults={"max_new_tokens": 6}, stop="zz")
            model = load(folder, profile, device="cpu", dtype=which)
        return gk.sweep(model, EXAMPLES, SPACE, metric=length, samples=2, store=store, name=which, progress=False)


def length(text, example):
    return len(text)


def as_released(table, **options):
    """Without the columns that no release had."""
    later = ["prompt_tokens", "decoded_tokens", "precision", "weights_gb"]
    if "decoded_tokens" in table:
        table = table.assign(cost=table["decoded_tokens"])
    if "output" in table:
        later.append("cost")
    return json.loads(table.drop(columns=later, errors="ignore").to_json(orient="split", **options))


def summary(results):
    return {
        "outputs": as_released(results.outputs),
        "table": as_released(results.table, double_precision=5),
        "verdict": results.verdict.sentence,
        "best": results.best,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = {which: summary(sweep(which, scratch, FIXTURES / "store.sqlite")) for which in SWEEPS}
    with sqlite3.connect(FIXTURES / "store.sqlite", isolation_level=None) as db:
        db.execute("UPDATE runs SET record = replace(record, ?, '/models')", [scratch])
        db.execute("VACUUM")
    (FIXTURES / "results.json").write_text(json.dumps(found) + "\n")
