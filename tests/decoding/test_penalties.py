"""The presence and frequency penalties, which transformers lacks."""

import random

import pytest
import tiny
import torch
from conftest import sized
from handling import handler_of
from oracle import TEXTS, make_jobs, random_changes, run, tiny_server

import grugkit as gk
from grugkit.backends.own_handler.wrapper import penalised
from grugkit.decoding.engine import run_generate


def test_the_wrappers_penalties_by_hand():
    (penalise,) = penalised({"presence_penalty": 0.5, "frequency_penalty": 0.25}, start=2)["logits_processor"]
    assert penalise(torch.tensor([[0, 1, 1, 2, 2, 2]]), torch.ones(1, 4)).tolist() == [[1, 0.25, -0.25, 1]]


@pytest.mark.parametrize("engine", ["tree", "generate"])
@pytest.mark.parametrize(
    ("setting", "text"),
    [
        ({}, "aaaaaa"),
        ({"presence_penalty": 1.2}, "abaaaa"),  # a 3.0 falls to 1.8 and b 2.0 to 0.8, where they stay; c has 1.5
        ({"frequency_penalty": 0.6}, "aabacb"),  # a: 3.0 2.4 1.8 1.2, b: 2.0 1.4, c: 1.5 0.9
        ({"presence_penalty": 1.0, "frequency_penalty": 0.6}, "abcaab"),  # a: 3.0 1.4 0.8 0.2, b: 2.0 0.4, c: 1.5 -0.1
    ],
)
def test_a_model_with_fixed_scores_writes_what_was_worked_out(engine, setting, text):
    built, words = tiny.model(), tiny.tokenizer(chat=None)
    scores = torch.full((tiny.VOCABULARY,), -9.0)
    scores[words.convert_tokens_to_ids(list("abc"))] = torch.tensor([3.0, 2.0, 1.5])
    built.lm_head.register_forward_hook(lambda _, __, logits: scores.expand_as(logits).clone())
    model = gk.load((built, words), gk.Profile(defaults={"max_new_tokens": 6, **setting}))
    results = gk.sweep(model, [{"input": "aaa"}], [], metric=tiny.letters, holdout=0, engine=engine, store=None)
    assert results.outputs["output"][0] == text == handler_of(model)({"inputs": "aaa"})[0]["generated_text"]


@pytest.mark.parametrize("kind", ["llama", "qwen3_5", "bart"])
def test_the_tree_equals_the_handler(kind):
    server, rng = tiny_server(kind), random.Random(kind)
    names, values = ("presence_penalty", "frequency_penalty"), [0, -0.7, 0.4, 2]
    changes = [random_changes(rng) | {name: rng.choice(values) for name in names} for _ in range(sized(12, 24))]
    _, jobs = make_jobs(server, TEXTS[1:3], changes)
    assert run(server, jobs)[0] == [run_generate(server.speedups, job) for job in jobs]


def test_a_generation_config_that_holds_them_for_other_servers_is_not_the_baseline(tmp_path):
    folder = tiny.save(tmp_path / "m")
    (folder / "generation_config.json").write_text('{"presence_penalty": 1.5, "max_new_tokens": 4}')
    assert "presence_penalty" not in gk.load(folder).resolver.setting({})
