"""Hybrids share their prefix, and encoder-decoders roll, with `generate` as the oracle."""

import itertools
import random

import pytest
import tiny
import torch
from handling import handler
from oracle import check, make_jobs, random_changes, run, tiny_server

from grugkit.decoding import engine, hardware, memory, sampler
from grugkit.decoding.probe import try_runners
from grugkit.decoding.states import state_entries
from grugkit.decoding.tree import Forest
from grugkit.profiles.profile import Profile

SYSTEM = "".join(random.Random(0).choices("abcdefgh ", k=600))


@pytest.mark.parametrize(("shared", "fewest", "most"), [(0, 2, 8), (200, 16, 20)])
def test_long_prompts_need_few_rows_unless_they_share_their_length(shared, fewest, most, monkeypatch):
    monkeypatch.setitem(engine.FLOPS, "cpu", 1)
    server, rng, rows = tiny_server(), random.Random(0), []
    texts = [SYSTEM[:shared] + "".join(rng.choices("abcdefgh", k=202 - shared)) for _ in range(20)]
    try_runners(server.model)
    server.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: rows.append(len(given[0])))
    check(server, texts, [{"max_new_tokens": 3, "min_new_tokens": 3}])
    assert fewest <= max(rows) <= most


def test_a_hybrid_reads_its_system_prompt_once():
    server, texts = tiny_server("qwen3_5"), [f"{SYSTEM}{number * 37} is it?" for number in range(20)]
    changes = [{"max_new_tokens": 8}]
    check(server, texts, changes)
    _, jobs = make_jobs(server, texts, changes)
    assert run(server, jobs)[1].positions <= sum(len(job.prompt.ids) for job in jobs) / 10


@pytest.mark.parametrize("kind", ["qwen3_5", "granitemoehybrid", "lfm2", "falcon_h1"])
def test_prefixes_inside_prefixes_while_prompts_enter_and_leave(kind):
    rng, server = random.Random(kind), tiny_server(kind, seed=1)
    openings = [SYSTEM[:40], SYSTEM[:90], SYSTEM[:40] + SYSTEM[200:250], "Another. " * 5]
    texts = [opening + ending for opening in openings for ending in ("", "?", "why not")]
    check(server, texts, [{"max_new_tokens": 12}, *(random_changes(rng) for _ in range(2))], max_rows=14)


def test_a_hybrid_that_forgets_its_state_reads_each_prompt_whole_and_says_so():
    def forget(_, args, keywords):
        cache = keywords.get("cache") or keywords.get("past_key_values")
        if cache is not None and keywords["input_ids"].shape[1] > 1:
            for states, key in state_entries(cache):
                states[key].zero_()

    server = tiny_server("qwen3_5")
    server.model.register_forward_pre_hook(forget, with_kwargs=True)
    texts = [SYSTEM[:50] + ending for ending in ("yes", "no")]
    check(server, texts, [{}])
    assert "each prompt is read whole" in str(run(server, make_jobs(server, texts, [{}])[1])[1].trials)


@pytest.mark.parametrize("kind", ["t5", "bart", "marian", "m2m_100", "mt5"])
def test_an_encoder_decoder_equals_generate_while_prompts_enter_and_leave(kind, monkeypatch):
    monkeypatch.setitem(tiny.CONFIGS, kind, {**(tiny.T5 if "t5" in kind else tiny.BART), "decoder_start_token_id": 3})
    rng, server = random.Random(kind), tiny_server(kind, seed=2)
    depths = set()
    advance = Forest.advance
    monkeypatch.setattr(Forest, "advance", lambda *call: (advance(*call), depths.add(len(set(call[0].depths)))))
    changes = [{"max_new_tokens": 30, "temperature": 1.0}, *(random_changes(rng) for _ in range(3))]
    assert try_runners(server.model).result.layout.pads_decoder
    depths.clear()
    texts = [SYSTEM[start : start + rng.randint(1, 60)] for start in range(7)]
    check(server, texts, changes, max_rows=2 * sum(change.get("num_beams", 1) for change in changes))
    assert max(depths) > 1


def test_a_long_translation_does_not_run_alone():
    server = tiny_server("t5")
    jobs = []
    for number in range(64):
        length = 60 if number % 8 == 0 else 4
        jobs += make_jobs(server, [f"{number:02}"], [{"max_new_tokens": length, "min_new_tokens": length}])[1]
    try_runners(server.model)
    calls = []
    for module in (server.model, server.model.get_encoder()):
        module.register_forward_pre_hook(lambda *_: calls.append(1))
    outputs, _ = run(server, jobs, max_rows=16)
    in_four_batches = 4 * (1 + 60)
    assert len(calls) <= in_four_batches / 2
    for job, output in list(zip(jobs, outputs, strict=True))[::4]:
        assert output == tiny.generate(server.model, job.prompt.ids, **job.setting)


@pytest.mark.parametrize("top_k", [0, 50])
def test_sampling_from_a_large_vocabulary_keeps_to_its_memory(top_k, monkeypatch):
    server = handler(tiny.model(vocab_size=1 << 16), tiny.tokenizer(chat=None), Profile())
    change = {"temperature": 1.0, "top_k": top_k, "top_p": 0.9, "max_new_tokens": 3}
    _, jobs = make_jobs(server, [str(number) for number in range(48)], [change])
    try_runners(server.model)
    free = 24_000_000
    monkeypatch.setattr(hardware, "free_bytes", lambda _: free)
    monkeypatch.setitem(memory.USABLE, "cpu", 0.8)
    monkeypatch.setitem(sampler.SCORES_AT_ONCE, "cpu", sampler.SCORES_AT_ONCE["cuda"])
    with torch.profiler.profile(profile_memory=True) as profile:
        run(server, jobs)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    assert free / 3 < max(itertools.accumulate(changes)) <= free
