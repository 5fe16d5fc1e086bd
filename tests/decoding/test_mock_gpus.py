"""Placement and transfers, on mock GPUs."""

import multiprocessing
import os
import random
import sys
from concurrent.futures import ProcessPoolExecutor

import mock_gpus
import pytest
import tiny
from conftest import sized
from handling import replies_with_speedups
from oracle import TEXTS, make_jobs, random_changes, run, tiny_server

from grugkit.decoding.probe import try_runners

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="mock GPUs need torch's libraries for Linux")


@pytest.fixture(scope="module")
def elsewhere():
    hide_real_gpus = (os.putenv, ("CUDA_VISIBLE_DEVICES", ""))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), *hide_real_gpus) as process:
        yield lambda *call: process.submit(*call).result()


def on_gpus(kind, count, texts, changes):
    """The tree's outputs on GPUs, `generate`'s on the CPU, the runner, and the transfers before each forward call."""
    server, counts = tiny_server(kind, seed=1), []
    cases, jobs = make_jobs(server, texts, changes)
    expected = [tiny.generate(server.model, p.ids, seed, tokenizer=server.tokenizer, **s) for p, s, seed in cases]
    server = tiny_server(kind, seed=1)  # one in which generate has left nothing on the CPU
    with mock_gpus.pretend():
        mock_gpus.spread(server.model, tiny.SECOND_GPU[kind], count)
        found = try_runners(server.model).result
        used = found.runner.__name__, len(found.slot_bytes | found.row_bytes)
        server.model.register_forward_pre_hook(lambda *_: counts.append(mock_gpus.crossings.copy()))
        outputs = run(server, jobs, max_rows=24)[0]
    steps = [dict(after - before) for before, after in zip(counts, counts[1:], strict=False)]
    return outputs, expected, used, steps


@pytest.mark.parametrize(
    ("kind", "count"),
    [(kind, 1) for kind in sized(["llama", "bart"], tiny.SECOND_GPU)] + [(kind, 2) for kind in tiny.SECOND_GPU],
)
def test_the_tree_equals_generate_on_gpus(kind, count, elsewhere):
    rng = random.Random(kind)
    changes = [{**random_changes(rng), "max_new_tokens": sized(5, 7)} for _ in range(6)]
    outputs, expected, found, _ = elsewhere(on_gpus, kind, count, TEXTS[:3], changes)
    assert outputs == expected and found == ("SharedEncoder" if kind == "bart" else "KVCache", count)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_a_step_has_one_upload_for_each_gpu_and_one_download(kind, count, elsewhere):
    shared = {"max_new_tokens": 8, "min_new_tokens": 8, "repetition_penalty": 1.2}
    ways = [
        {},
        {"num_beams": 3, "no_repeat_ngram_size": 2},
        {"temperature": 0.8, "top_p": 0.9},
        {"temperature": 1, "top_k": 0},
    ]
    *_, steps = elsewhere(on_gpus, kind, count, TEXTS[1:3], [{**shared, **way} for way in ways])
    assert steps[-6:] == [{"up": count, "down": 1}] * 6


def speedups_on_two_gpus():
    built = tiny.model()
    with mock_gpus.pretend():
        mock_gpus.spread(built, tiny.SECOND_GPU["llama"], 2)
        return replies_with_speedups(built, True)


def test_the_handlers_speedups_keep_their_tensors_on_the_right_gpus(elsewhere):
    assert elsewhere(speedups_on_two_gpus) == replies_with_speedups(tiny.model(), False)
