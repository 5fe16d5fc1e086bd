"""Running jobs on the tree, and holding them to `model.generate`."""

from unittest import mock

import tiny
from handling import handler

from grugkit.decoding import engine as engine_module
from grugkit.decoding.engine import Engine
from grugkit.profiles.profile import Profile
from grugkit.profiles.values import with_implied_values
from grugkit.serving.handler import make_job, read_input, render_prompt

TEXTS = ["a", "the cat sat on the mat, the cat sat", "Why is the sky blue? " * 3, "the cat sat on the hat"]


def random_changes(rng):
    changes = {
        "max_new_tokens": rng.choice([1, 6, 14, 24]),
        "min_new_tokens": rng.choice([0, 0, 1]) and rng.randint(1, 5),
        "repetition_penalty": rng.choice([1.0, 1.0, 0.8, 1.2, 2.0]),
        "no_repeat_ngram_size": rng.choice([0, 0, 1, 2, 3]),
    }
    changes["min_new_tokens"] = min(changes["min_new_tokens"], changes["max_new_tokens"])
    if rng.random() < 0.2:
        changes["stop_strings"] = rng.sample("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMN", 6) + ["e t"]
    mode = rng.choice(["greedy", "beam", "beam", "sample", "sample"])
    if mode == "beam":
        changes["num_beams"] = rng.randint(2, 5)
        changes["length_penalty"] = rng.choice([-0.5, 0.0, 0.6, 1.0, 2.0])
        changes["early_stopping"] = rng.choice([True, False, "never"])
    if mode == "sample":
        changes["temperature"] = rng.choice([0.3, 1.0, 1.6])
        changes["top_k"] = rng.choice([0, 1, 5, 50, 500])
        changes["top_p"] = rng.choice([0.5, 0.9, 1.0])
        changes["min_p"] = rng.choice([0.0, 0.0, 0.1])
    return changes


def make_jobs(server, texts, changes):
    settings = [server.resolver.setting(with_implied_values(change)) for change in changes]
    cases = [
        (render_prompt(server.tokenizer, server.config, read_input(server.config, text)), setting, seed)
        for seed, text in enumerate(texts)
        for setting in settings
    ]
    return cases, [make_job(server.config, *case) for case in cases]


def run(server, jobs, kind="tree", **options):
    engine = Engine(server.model, server.tokenizer, kind, **options)
    outputs = dict(engine.run(jobs))
    return [outputs[index] for index in range(len(jobs))], engine.work


def check(server, texts, changes, **options):
    """Compare with `generate`, which the tree is not allowed to call."""
    cases, jobs = make_jobs(server, texts, changes)
    expected = [
        tiny.generate(server.model, prompt.ids, seed, tokenizer=server.tokenizer, **setting)
        for prompt, setting, seed in cases
    ]
    with mock.patch.object(engine_module, "run_generate", None):
        outputs, work = run(server, jobs, **options)
    assert (work.tree, work.generate) == (len(jobs), 0)
    for case, output, wanted in zip(cases, outputs, expected, strict=True):
        assert output == wanted, case
    return outputs


def tiny_server(kind="llama", seed=0, **changes):
    return handler(tiny.model(kind, seed, **changes), tiny.tokenizer(chat=None), Profile())
