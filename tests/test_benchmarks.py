"""The benchmarks at a small size. They time nothing here."""

import subprocess
import sys

import engine
from conftest import ROOT


def test_the_gpu_benchmark_runs_small_and_without_a_network(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, ROOT / "benchmarks" / "gpu.py", "--small", "--budget", "0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    in_float32, in_4_bits = done.stdout.split("Llama in 4 bits")
    assert in_float32.count("12 of 12 unsampled outputs are equal") == 3 and "of 12 unsampled" in in_4_bits


def test_with_a_27b_hybrids_memory_figures_several_prompts_share_each_call():
    found = engine.calls(4)
    assert found["27B: most memory held (GB)"] < 30 and found["27B: shortest output"] >= 100
    assert found["27B: forward calls"] < 2 * 1024  # a prompt at a time would take about twice that
