"""Bad days: interrupts, kills, full disks, shared and damaged stores."""

import multiprocessing
import os
import random
import shutil
import signal
import sqlite3
import time
from pathlib import Path

import pytest
import tiny
from conftest import sized

import grugkit as gk
from grugkit.tuning.store import Store

SPACE = [{"num_beams": [1, 2]}, {"temperature": [1.0]}]


def sweep(model, examples, **options):
    return gk.sweep(
        model, examples, SPACE, **{"metric": tiny.letters, "progress": False, "store": "s.db", "max_rows": 8, **options}
    )


def stored():
    Store("s.db")
    with sqlite3.connect("s.db") as db:
        return {key for (key,) in db.execute("SELECT key FROM generations")}


def in_a_process(target, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["grugkit.sweeps", "grugkit.model", "transformers.models.llama.modeling_llama"])
    process = context.Process(target=target, args=arguments)
    process.start()
    return process


def logged_sweep(folder, llama, examples, log):
    """Sweep, and write down the key of each job before the engine starts on it."""
    os.chdir(folder)
    from grugkit.backends.local.backend import LocalBackend

    run = LocalBackend.run

    def logged(backend, tasks, *rest):
        with open(log, "a") as stream:
            stream.write("".join(backend.key(task) + "\n" for task in tasks))
        return run(backend, tasks, *rest)

    LocalBackend.run = logged
    sweep(gk.load(llama, gk.Profile(defaults={"max_new_tokens": 8}), device="cpu"), examples)


def test_kills_lose_nothing_and_repeat_nothing(model, llama, tmp_path):
    examples = [{"input": f"question {n}"} for n in range(sized(120, 400))]
    rng, progress = random.Random(0), []
    for attempt in range(sized(6, 20)):
        before, log = stored(), tmp_path / f"log{attempt}"
        process = in_a_process(logged_sweep, tmp_path, llama, examples, log)
        enough = len(before) + rng.randint(0, 24)
        while process.is_alive() and not (log.exists() and len(stored()) >= enough):
            time.sleep(0.005)
        time.sleep(rng.random() * 0.02)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL, "the sweep must still be running"
        assert before <= stored() and not before & set(log.read_text().split())
        progress.append(len(stored()))
    resumed = sweep(model, examples)
    assert resumed.work["reused"] == progress[-1] > progress[0]
    assert resumed.outputs.equals(sweep(model, examples, store=None, max_rows=None).outputs)


def test_two_processes_share_a_store(model, llama, examples, tmp_path):
    processes = [in_a_process(logged_sweep, tmp_path, llama, examples, tmp_path / f"log{n}") for n in range(2)]
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    assert gk.Results.open("s.db", 1).outputs.equals(gk.Results.open("s.db", 2).outputs)
    assert sweep(model, examples).work["tree"] == 0


def test_an_interrupt_keeps_what_is_finished_and_says_how_to_go_on(model, examples, capsys):
    calls = []

    def interrupt(*_):
        calls.append(1)
        if len(calls) == 40:
            raise KeyboardInterrupt

    model.model.register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        sweep(model, examples)
    kept = len(stored())
    assert f"{kept} new generations saved" in capsys.readouterr().err and kept > 0
    assert sweep(model, examples).work["reused"] == kept


def test_a_full_disk_is_explained_and_the_same_call_resumes(model, examples, monkeypatch):
    def small(path):
        store = Store(path)
        store._db.execute("PRAGMA max_page_count = 6")  # SQLite then reports a full disk
        return store

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk is full.*same call again"):
        patch.setattr("grugkit.sweeps.Store", small)
        sweep(model, examples)
    kept = len(stored())
    resumed = sweep(model, examples)
    assert resumed.work["reused"] == kept > 0 and resumed.outputs.equals(sweep(model, examples, store=None).outputs)


def sql(statement):
    def run(path):
        db = sqlite3.connect(path)
        db.execute(statement)
        db.close()

    return run


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (sql("PRAGMA user_version = 2"), "format version 2.*upgrade"),
        (sql("PRAGMA application_id = 0"), "another program"),
        (sql("DROP TABLE generations"), "damaged"),
        (lambda path: path.write_bytes(b"my notes\n" * 100), "not a grugkit store"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"x")), "damaged"),
    ],
)
def test_a_damaged_or_newer_store_is_refused_and_left(model, examples, harm, message):
    sweep(model, examples[:6])
    harm(Path("s.db"))
    before = Path("s.db").read_bytes()
    with pytest.raises(OSError, match=message):
        sweep(model, examples[:9])
    assert Path("s.db").read_bytes() == before


def test_results_reopen_without_the_model(llama, examples, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "m")
    model = gk.load(folder, gk.Profile(defaults={"max_new_tokens": 8}))
    live = sweep(model, examples, name="first")
    confirmed = live.confirm({"num_beams": 4})
    sweep(model, examples[:9])
    shutil.rmtree(folder)
    opened = gk.Results.open("s.db", "first")
    assert opened.table.equals(live.table) and opened.outputs.equals(live.outputs) and str(opened) == str(live)
    assert opened.confirm({"num_beams": 4}) == confirmed and opened.export("out").is_dir()
    assert opened.against(gk.Results.open("s.db")).units > 0
    with pytest.raises(RuntimeError, match="needs the model"):
        opened.confirm({"num_beams": 3})
    with pytest.raises(LookupError, match="1 'first'"):
        gk.Results.open("s.db", "second")
    with pytest.raises(FileNotFoundError):
        gk.Results.open("none.db")
