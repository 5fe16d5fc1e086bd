"""Sweeps on a real Ray, on loopback."""

import ipaddress
import os
import signal
import subprocess
import sys

import psutil
import pytest
import tiny

import grugkit as gk
from grugkit.backends.local import ray as workers
from grugkit.tuning.store import Store

SPACE = [{"num_beams": [1, 3]}, {"temperature": [0.8]}]
WIDER = [*SPACE, {"temperature": [0.9], "candidates": [3], "json_schema": [{"enum": ["a b", "b", 12]}]}]
PROFILE = gk.Profile(defaults={"max_new_tokens": 8})


def sweep(model, examples, space=SPACE, **options):
    return gk.sweep(model, examples, space, **{"metric": tiny.letters, "progress": False, "store": None, **options})


def test_two_workers_equal_a_local_run_even_when_one_is_killed(model, examples, monkeypatch):
    import ray

    monkeypatch.setattr(workers, "PROMPTS_A_CHUNK", 2)
    add, start, actors, killed, listening = Store.add_generations, workers.Cluster._start, [], [], []
    monkeypatch.setattr(workers.Cluster, "_start", lambda cluster: actors.extend(start(cluster)) or list(actors))

    def add_and_kill(store, values):
        add(store, values)
        if not killed:
            ours = psutil.Process().children(recursive=True)
            listening.extend(c.laddr.ip for p in ours for c in p.net_connections() if c.status == "LISTEN")
            assert not any("dashboard.py" in " ".join(process.cmdline()) for process in ours)
            killed.append(ray.get(actors[0].__ray_call__.remote(lambda _: os.getpid())))
            os.kill(killed[0], signal.SIGKILL)

    expected = sweep(model, examples, WIDER)
    monkeypatch.setattr(Store, "add_generations", add_and_kill)
    results = sweep(model, examples, WIDER, workers=2, store="s.db")
    assert results.outputs.equals(expected.outputs) and results.work["tree"] == expected.work["tree"]
    assert killed and len(actors) == 2 and not ray.is_initialized()
    addresses = [ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in listening]
    assert addresses and all(address.is_loopback for address in addresses), listening
    assert sweep(model, examples, WIDER, store="s.db").work["tree"] == 0


def test_a_cluster_address_with_a_driver_that_holds_no_weights(model, llama, examples, tmp_path):
    import pandas as pd
    import ray

    pd.DataFrame(examples).to_csv("data.csv", index=False)
    address = workers.start_local_ray(2).address_info["gcs_address"]
    try:
        arguments = [
            "--space",
            "num_beams=1,3",
            "--space",
            "temperature=0.8",
            "--baseline",
            "max_new_tokens=8",
            "--metric",
            "f1",
        ]
        command = [sys.executable, "-m", "grugkit", "sweep", llama, "data.csv", "--out", "run", *arguments]
        done = subprocess.run(
            [*command, "--cluster", address, "--workers", "1"],
            env={**os.environ, **workers.LOCAL_ONLY},
            capture_output=True,
            text=True,
        )
    finally:
        ray.shutdown()
    assert (
        done.returncode == 0 and "1 worker loaded" in done.stderr and "Loaded" not in done.stderr.split("1 worker")[0]
    ), done.stderr
    local = sweep(model, examples, metric="f1", store="run/store.sqlite")
    assert local.work["tree"] == 0
    assert gk.Results.open("run/store.sqlite", 1).outputs.equals(sweep(model, examples, metric="f1").outputs)


def test_what_workers_cannot_do_is_refused(llama, examples):
    with pytest.raises(ValueError, match="loads the model itself"):
        sweep(gk.load((tiny.model(), tiny.tokenizer()), PROFILE), examples, workers=2)
    with pytest.raises(ValueError, match="loads no weights"):
        sweep(gk.load(llama, PROFILE, device="meta"), examples)
