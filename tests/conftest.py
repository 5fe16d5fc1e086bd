import functools
import gc
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from filelock import FileLock

import grugkit as gk
from grugkit.backends.local.backend import LocalBackend
from grugkit.export.requirements import PINNED_TRANSFORMERS
from grugkit.serving.handler_features.quantization import import_bitsandbytes

ROOT = Path(__file__).parent.parent
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores, and torch's threads would fight over them
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
if importlib.util.find_spec("bitsandbytes"):  # before peft does, which would fetch a kernel
    import_bitsandbytes()
UNPATCHED_ENVIRONMENT = dict(os.environ)
FULL_SIZE = bool(os.environ.get("GRUGKIT_FULL_SIZE"))  # as `make test-full` sets it


def sized(usual, full):
    """How many draws a test makes. The manual's figures come from the full size."""
    return full if FULL_SIZE else usual


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="module")
def _spare_the_collector():
    """Closing a model collects garbage, which takes 0.3 s if it has to walk all that torch and transformers hold."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("GRUGKIT_PUBLIC_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / "scitldr.jsonl").exists():
        pytest.skip("the public data sets are absent; point GRUGKIT_PUBLIC_DATA at their folder")
    return folder


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def model(llama):
    with gk.load(llama, gk.Profile(defaults={"max_new_tokens": 8}), device="cpu") as loaded:
        yield loaded


@pytest.fixture
def examples():
    return [
        {"id": f"e{n}", "input": f"question {n * 37}", "reference": "abc def", "topic": f"t{n // 2}"} for n in range(48)
    ]


@functools.cache
def _endpoint_process(python_path):
    """It ends with this process, which closes its stdin."""
    return subprocess.Popen(
        [sys.executable, ROOT / "tests" / "endpoint_process.py"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=os.sep,
        env={**UNPATCHED_ENVIRONMENT, "PYTHONPATH": str(python_path or "")},
    )


def serve_elsewhere(jobs, python_path=None):
    """The replies to {folder: requests}, from a process that cannot import grugkit."""
    process = _endpoint_process(python_path)
    jobs = {str(Path(folder).resolve()): requests for folder, requests in jobs.items()}
    print(json.dumps(jobs), file=process.stdin, flush=True)
    found = json.loads(process.stdout.readline())
    assert "error" not in found, found["error"][-3000:]
    return found


def installed_apart(name, *packages):
    """A folder with these packages, to put first on the path."""
    folder = ROOT / f".venv-{name}"
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "installing.lock"):  # both workers may ask at once
        if not any(folder.glob("*.dist-info")):
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target"]
            subprocess.run([*install, folder, *packages], check=True)
    return folder


@pytest.fixture(scope="session")
def pinned_transformers():
    """transformers as the inference toolkit has it."""
    return installed_apart(
        "endpoint", f"transformers=={PINNED_TRANSFORMERS}", "tokenizers==0.21.*", "huggingface_hub<1"
    )


@pytest.fixture
def echo(monkeypatch):
    """Each length writes its own text at once, so that hundreds of sweeps take seconds: the nth letter, n times."""

    def run(backend, tasks, *_):
        lengths = [task.setting["max_new_tokens"] for task in tasks]
        return ((task, [71 + n] * n) for task, n in zip(tasks, lengths, strict=True))

    monkeypatch.setattr(LocalBackend, "run", run)
