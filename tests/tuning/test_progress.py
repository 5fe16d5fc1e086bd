"""What the user sees, and what is safe, while a sweep runs."""

import math
import sqlite3

import pytest
import tiny
import torch

import grugkit as gk
from grugkit.common.progress import Bar
from grugkit.decoding import batch, engine, kv_cache
from grugkit.decoding.probe import try_runners
from grugkit.tuning import store

SPACE = {"max_new_tokens": [2, 24], "min_new_tokens": [2], "num_beams": [1, 3]}


@pytest.fixture
def frames(model, monkeypatch):
    """Each time that the bar is told something: its share, its count, its text, and the positions computed so far."""
    seen, positions, reach = [], [], Bar.reach

    def watched(bar, position):
        reach(bar, position)
        seen.append((bar.n / bar.total, bar.finished, str(bar), sum(positions)))

    try_runners(model.model)
    model.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: positions.append(args[0].numel()))
    monkeypatch.setattr(Bar, "reach", watched)
    monkeypatch.setattr(batch, "PROGRESS_SECONDS", 0)
    monkeypatch.setitem(kv_cache.PREFILL_TOKENS, "cpu", 64)
    return seen


def sweep(model, count, space=SPACE, **options):
    examples = [{"input": f"{n} a question of some length " * 2} for n in range(count)]
    return gk.sweep(model, examples, space, metric=lambda text, _: len(text), holdout=0, **options)


def test_the_bar_moves_before_anything_has_finished(model, frames):
    sweep(model, 8, {"min_new_tokens": [8]}, baseline={"min_new_tokens": 8})
    early = [(share, positions) for share, finished, _, positions in frames if not finished]
    reading = {share for share, positions in early if positions < 8 * 55}
    assert len(reading) > 2 and len({share for share, _ in early}) >= len(reading) + 5


@pytest.mark.parametrize("max_rows", [None, 20])
def test_the_share_done_follows_the_work_from_the_start(model, frames, max_rows):
    sweep(model, 24, max_rows=max_rows)
    assert frames[-1][:2] == (1, 24 * 5)
    for share, _, _, positions in frames:
        assert 0.7 < share / (positions / frames[-1][3]) < 1.4


def test_the_bar_names_the_leader_on_the_way(model, frames):
    results = sweep(model, 24, {"max_new_tokens": [1, 30], "min_new_tokens": [1]}, max_rows=6)
    halfway = next(text for share, _, text, _ in frames if share > 0.5)
    assert "leader: greedy, min_new_tokens 1, max_new_tokens 30" in halfway
    assert f"({results.table['lambda'][0]:.3f})" in frames[-1][2]


def test_a_generation_is_stored_while_the_rest_of_its_example_runs(model, monkeypatch):
    monkeypatch.setattr(store, "LONGEST_WAIT", 0)
    try_runners(model.model)
    counts = []
    model.model.register_forward_pre_hook(
        lambda *_: counts.extend(sqlite3.connect("s.db").execute("SELECT count(*) FROM generations").fetchone())
    )
    sweep(model, 1, [{"max_new_tokens": [2]}], baseline={"min_new_tokens": 8}, store="s.db")
    assert counts == [0, 0, 0, 1, 1, 1, 1, 1]


def test_the_bar_counts_only_what_has_finished(model, frames):
    sweep(model, 8, {"min_new_tokens": [8], "top_k": [5], "temperature": [1]}, baseline={"min_new_tokens": 8})
    assert any(share > 0.5 and not finished for share, finished, _, _ in frames)
    assert all(f" {finished}/16 finished" in text for _, finished, text, _ in frames)


@pytest.mark.parametrize(
    ("kind", "space"),
    [("llama", {"num_beams": [2]}), ("llama", {"temperature": [1, 2]}), ("t5", {"num_beams": [2]}), ("gpt2", [])],
)
def test_unfinished_work_stays_within_what_an_interrupt_may_cost(kind, space, tmp_path, monkeypatch):
    """A device that computes 1,200 positions in the time at risk is interrupted after 3,600."""
    profile = gk.Profile(defaults={"max_new_tokens": 30, "min_new_tokens": 30})
    model = gk.load(tiny.save(tmp_path / "m", kind), profile, device="cpu")
    flops = 1200 * 2 * model.model.num_parameters() / engine.SECONDS_AT_RISK / torch.get_num_threads()
    monkeypatch.setitem(engine.FLOPS, "cpu", flops)
    monkeypatch.setitem(engine.EFFICIENT_ROWS, "cpu", 1)
    try_runners(model.model)
    positions = []
    stop_at = [3600]

    def count(module, arguments):
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings == model.model.config.vocab_size:
            positions.append(arguments[0].numel())
        if sum(positions) > stop_at[0]:
            stop_at[0] = math.inf
            positions.pop()
            raise KeyboardInterrupt

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        with pytest.raises(KeyboardInterrupt):
            sweep(model, 60, space)
        resumed = sweep(model, 60, space)
        interrupted = sum(positions)
        positions.clear()
        assert sweep(model, 60, space, store=None).outputs.equals(resumed.outputs)
    assert resumed.work["reused"] and interrupted - sum(positions) < 2 * 1200
