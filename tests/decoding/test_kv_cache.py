"""The rolling batch on the KV cache: what it holds, and that it stays exact while prompts come and go."""

import random

import numpy as np
import pytest
import torch
from oracle import check, make_jobs, random_changes, run, tiny_server

from grugkit.decoding import hardware, kv_cache, scheduler, states
from grugkit.decoding.kv_cache import KVCache
from grugkit.decoding.probe import try_runners
from grugkit.decoding.slots import HIGH, LOW, POSITION, SLOT, Slots
from grugkit.serving.handler import make_job

OPENING = "Longer than any window. "
TEXTS = [OPENING + text for text in ("a", "the cat sat, the cat sat", "Why is it? " * 4, "the cat ran", "b c", "zz")]
TODAY = ["gemma3_text", "gemma4_text", "qwen3_5", "mixtral", "granite", "granitemoehybrid"]


@pytest.fixture
def steps(monkeypatch):
    """After each step: its level, the slots in use, and the elements that the KV cache has for a slot."""
    seen, step = [], KVCache.decode

    def watched(runner, level, buffer):
        logits = step(runner, level, buffer)
        seen.append((level, runner.slots.table.copy(), sum(sample.numel() for sample in runner.memory_samples()[0])))
        return logits

    monkeypatch.setattr(KVCache, "decode", watched)
    return seen


@pytest.mark.parametrize("kind", TODAY)
def test_todays_models_equal_generate_while_prompts_enter_and_leave(kind, steps, monkeypatch):
    monkeypatch.setattr(kv_cache, "PREFILL_BLOCK", 16)
    monkeypatch.setitem(kv_cache.PREFILL_TOKENS, "cpu", 24)
    rng, server = random.Random(kind), tiny_server(kind, seed=1)
    changes = [{"max_new_tokens": 30, "temperature": 1.0}, *(random_changes(rng) for _ in range(7))]
    try_runners(server.model), steps.clear()
    check(server, TEXTS, changes, max_rows=6 + sum(change.get("num_beams", 1) for change in changes))
    staggered = [level for level, *_ in steps if len(set(level.trees)) > 1]
    assert len(staggered) > 20 and max(len(set(level.trees)) for level in staggered) < len(TEXTS)


@pytest.mark.parametrize("kind", TODAY)
def test_a_prompts_keys_and_values_are_held_once(kind, steps):
    server = tiny_server(kind)
    changes = [{"max_new_tokens": 6, "min_new_tokens": 6, "num_beams": beams} for beams in (1, 4, 8)]
    (job, *_) = jobs = make_jobs(server, TEXTS[2:3], changes)[1]
    try_runners(server.model), steps.clear()
    run(server, jobs)
    level, table, per_slot = steps[-1]
    prompt = table[:, table[POSITION] < len(job.prompt.ids)]
    assert len(level.tokens) >= 8 and prompt[POSITION].tolist() == list(range(len(job.prompt.ids)))
    assert (prompt[LOW] == 0).all() and (prompt[HIGH] == len(level.tokens)).all()
    output = server.model(torch.tensor([[20]]), use_cache=True)
    (cache,) = (value for value in output.values() if hasattr(value, "layers"))
    own = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    assert per_slot == sum(part.numel() for part in own if part is not None)  # so layers that share keys share a pool


def test_a_row_sees_the_slots_of_its_ancestors_and_no_others():
    rng, slots, paths = np.random.default_rng(0), Slots(), []
    for _ in range(200):
        if not paths or rng.random() < 0.2:
            shared = rng.integers(0, min(len(paths[-1]), 4)) if paths else 0
            (columns,) = slots.add_prompts([5], [shared])
            paths.append(slots.table[SLOT, columns].tolist())
            assert not shared or paths[-1][:shared] == paths[-2][:shared]
        parents = np.sort(rng.integers(0, len(paths), rng.integers(1, 12)))
        needed = slots.needed_for(parents)
        new = slots.advance(parents, np.array([len(paths[parent]) for parent in parents]))
        paths = [[*paths[parent], slot] for parent, slot in zip(parents, new, strict=True)]
        for row, path in enumerate(paths):
            assert slots.table[SLOT, (slots.table[LOW] <= row) & (row < slots.table[HIGH])].tolist() == path
        assert needed == len(slots) == len({slot for path in paths for slot in path})
    assert slots.high_water < 400  # of about 1,400 tokens


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_when_the_kv_cache_runs_short_the_youngest_prompt_waits(kind, monkeypatch):
    server, sent_back, stores = tiny_server(kind), [], {}
    found, preempt, with_room = try_runners(server.model).result, scheduler.Scheduler.preempt, states.with_capacity
    free = 400 * found.slot_bytes.total() + 12 * found.row_bytes.total()
    monkeypatch.setattr(hardware, "free_bytes", lambda _: 2 * free)
    monkeypatch.setattr(scheduler.Scheduler, "preempt", lambda *given: sent_back.append(preempt(*given)))

    def measured(store, *rest):
        longer = with_room(store, *rest)
        stores.pop(id(store), None)
        stores[id(longer)] = longer
        return longer

    for module in (kv_cache, states):
        monkeypatch.setattr(module, "with_capacity", measured)
    changes = [{"max_new_tokens": 60, "min_new_tokens": 60, "temperature": t} for t in (0.7, 1.5, 3.0)]
    check(server, TEXTS, changes)
    assert sent_back and free / 4 < sum(store.nbytes for store in stores.values()) <= free


def test_the_batch_recovers_after_running_out_of_memory():
    server, widths = tiny_server(), []
    jobs = make_jobs(server, [f"question {n}" for n in range(60)], [{"max_new_tokens": 6, "num_beams": 2}])[1]
    expected = run(server, jobs, max_rows=16)[0]

    def fail_once(_, args):
        widths.append(len(args[0]))
        if len(widths) == 4:
            raise torch.OutOfMemoryError("CUDA out of memory")

    server.model.get_input_embeddings().register_forward_pre_hook(fail_once)
    outputs, work = run(server, jobs, max_rows=16)
    assert outputs == expected and work.retries == 1
    assert max(widths[4:10]) <= 8 and max(widths[10:]) > 12


def test_a_wide_tree_costs_attention_in_step_with_its_rows(monkeypatch):
    server, scores, attention = tiny_server(), [], torch.nn.functional.scaled_dot_product_attention

    def counted(query, keys, *rest, **options):
        scores[-1] += query[..., 0].numel() * keys.shape[2]
        return attention(query, keys, *rest, **options)

    try_runners(server.model)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counted)
    for count in (50, 500):
        cases, _ = make_jobs(server, ["Hi"], [{"max_new_tokens": 12, "min_new_tokens": 12, "temperature": 9.0}])
        scores.append(0)
        run(server, [make_job(server.config, *cases[0][:2], seed) for seed in range(count)])
    assert scores[1] < 15 * scores[0]


@pytest.mark.parametrize("is_intel", [True, False])
def test_onednn_multiplies_as_torch_does_and_leaves_the_model_as_it_was(is_intel, monkeypatch):
    monkeypatch.setattr("grugkit.decoding.kernels._is_intel", lambda: is_intel)
    rng, server = random.Random(0), tiny_server("qwen2", hidden_size=256, intermediate_size=256, initializer_range=0.08)
    with torch.profiler.profile() as profile:
        run(server, make_jobs(server, ["Hi there"], [{"max_new_tokens": 2}])[1])
    if not any("mkldnn" in event.key for event in profile.key_averages()):
        pytest.skip("this processor or build of torch has no oneDNN")
    check(server, TEXTS[:3], [random_changes(rng) for _ in range(6)])
    assert not any("forward" in vars(module) for module in server.model.modules())
