"""What the engine does about working memory: a warm-up, smaller chunks, and then plain `generate`."""

import pytest
import tiny
import torch
from oracle import check, make_jobs, run, tiny_server

from grugkit.decoding import attention, hardware, kv_cache, memory
from grugkit.decoding.kernels import Kernels
from grugkit.decoding.probe import try_runners

LONG = "A long prompt. " * 40


def running_out(server, when):
    def fail(_, given):
        if when(given[0]):
            raise torch.OutOfMemoryError

    try_runners(server.model)
    server.model.get_input_embeddings().register_forward_pre_hook(fail)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_a_long_prompt_that_runs_out_of_memory_is_read_in_smaller_chunks(kind):
    server = tiny_server(kind)
    cases, jobs = make_jobs(server, [LONG], [{"max_new_tokens": 6}])
    expected = tiny.generate(server.model, cases[0][0].ids, max_new_tokens=6)
    running_out(server, lambda ids: ids.numel() > 40)
    outputs, work = run(server, jobs)
    assert outputs == [expected]
    assert work.tree == 1


def test_what_the_tree_cannot_fit_goes_to_generate():
    server = tiny_server()
    cases, jobs = make_jobs(server, [LONG], [{"max_new_tokens": 6}])
    running_out(server, lambda _: server.model.config._attn_implementation == attention.IMPLEMENTATION)
    outputs, work = run(server, jobs, "auto")
    assert outputs == [tiny.generate(server.model, cases[0][0].ids, max_new_tokens=6)]
    assert work.reasons == {"out of memory on the tree": 1}


@pytest.mark.parametrize(
    ("free", "prefill", "usable"),
    [(10_000_000, 512, 0.92 * (10_000_000 - 2 * 512_000)), (600_000, 128, 0.92 * (600_000 - 2 * 128_000))],
)
def test_the_warm_up_decides_what_is_kept_back(free, prefill, usable, monkeypatch):
    """On a device where a forward call takes 1,000 bytes for each token."""
    server, tokens = tiny_server(), []
    probed = try_runners(server.model).result
    server.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: tokens.append(given[0].numel()))
    monkeypatch.setattr(hardware, "tells_its_peak", lambda _: True)
    monkeypatch.setattr(hardware, "free_bytes", lambda _: free)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 77)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 77 + 1000 * tokens[-1])

    def planned():
        def new_runner(prompts):
            return probed.runner(server.model, probed.layout, Kernels(server.model), prompts)

        devices, chunk = memory.plan_memory(probed, new_runner, [(9,) * 600], kv_cache.PREFILL_TOKENS["cpu"])
        return devices[torch.device("cpu")].free, chunk

    assert planned() == (pytest.approx(usable), prefill)
    warm_ups = len(tokens)
    assert planned() == (pytest.approx(usable), prefill)
    assert len(tokens) == warm_ups
    check(server, [LONG, "a"], [{"max_new_tokens": 4}])


@pytest.mark.parametrize(
    ("kind", "config"), [("gpt_oss", {}), ("gemma2", {"attn_logit_softcapping": 1.0, "attn_implementation": "eager"})]
)
def test_attention_that_holds_its_scores_keeps_them_within_its_budget(kind, config, monkeypatch):
    scores, attend = [], attention.attend

    def counted(query, keys, *rest):
        scores.append(query[..., 0].numel() * keys.shape[2])
        return attend(query, keys, *rest)

    monkeypatch.setattr(attention, "attend", counted)
    monkeypatch.setitem(attention.MAX_PADDING, "cpu", attention.MAX_PER_CALL["cpu"])
    check(tiny_server(kind, **config), [LONG], [{"max_new_tokens": 2}])
    assert max(scores) <= attention.MAX_PER_CALL["cpu"] / attention.SCORE_COPIES
