"""The tree against `model.generate`, token for token."""

import random

import pytest
import tiny
import torch
import transformers

from grugkit.decoding import engine as engine_module
from grugkit.decoding import packed
from grugkit.decoding.engine import Engine
from grugkit.decoding.packed import ARCHITECTURES
from grugkit.decoding.tree import Tree
from grugkit.handler import Profile, Server, spell_out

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
    settings = [server.resolver.setting(spell_out(change)) for change in changes]
    cases = [(server.prompter(text, 1000), setting, seed) for seed, text in enumerate(texts) for setting in settings]
    return cases, [server.job(*case) for case in cases]


def run(server, jobs, kind="tree", **options):
    engine = Engine(server.model, server.tokenizer, kind, **options)
    outputs = dict(engine.run(jobs))
    return [outputs[index] for index in range(len(jobs))], engine.work


def check(server, texts, changes, monkeypatch, **options):
    """Compare with `generate`, which the tree is not allowed to call."""
    cases, jobs = make_jobs(server, texts, changes)
    expected = [
        tiny.generate(server.model, prompt.ids, seed, tokenizer=server.tokenizer, **setting)
        for prompt, setting, seed in cases
    ]
    with monkeypatch.context() as patch:
        patch.setattr(engine_module, "run_generate", None)
        outputs, work = run(server, jobs, **options)
    assert (work.tree, work.generate) == (len(jobs), 0)
    for case, output, wanted in zip(cases, outputs, expected, strict=True):
        assert output == wanted, case
    return outputs


def tiny_server(kind="llama", seed=0, **changes):
    return Server(tiny.model(kind, seed, **changes), tiny.tokenizer(chat=None), Profile())


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "phi3", "gemma4_text", "qwen3_5", "t5", "bart"])
def test_random_spaces_equal_generate(kind, seed, monkeypatch):
    rng = random.Random(f"{kind}{seed}")
    changes = [random_changes(rng) for _ in range(16)]
    outputs = check(tiny_server(kind, seed), TEXTS, changes, monkeypatch)
    limits = [change["max_new_tokens"] for change in changes] * len(TEXTS)
    early = [
        out for out, limit in zip(outputs, limits, strict=True) if len(out) < limit and out[-1] in (tiny.EOS, tiny.END)
    ]
    assert early, "the model must reach EOS for this test to mean much"
    assert len(set(outputs)) > 10


@pytest.mark.parametrize("kind", sorted(ARCHITECTURES - {"llama", "gpt2", "phi3"}) + ["pegasus", "mixtral"])
def test_other_architectures_equal_generate(kind, monkeypatch):
    rng = random.Random(kind)
    check(tiny_server(kind), TEXTS[1:], [random_changes(rng) for _ in range(6)], monkeypatch)


def test_a_window_that_the_text_outgrows(monkeypatch):
    rng = random.Random(0)
    check(tiny_server("phi3", sliding_window=12), TEXTS, [random_changes(rng) for _ in range(8)], monkeypatch)


def test_stale_offsets_of_an_earlier_batch_do_not_leak(monkeypatch):
    server = tiny_server("qwen3_5")
    ids = torch.tensor([[0, 0, 0, 20, 21], [22, 23, 24, 25, 26]])
    cases, jobs = make_jobs(server, TEXTS, [{"num_beams": 2}])
    expected = [tiny.generate(server.model, prompt.ids, **setting) for prompt, setting, _ in cases]
    server.model.generate(input_ids=ids, attention_mask=(ids > 0).long(), max_new_tokens=2)
    assert run(server, jobs)[0] == expected


@pytest.mark.parametrize("kind", ["llama", "gemma4_text"])
def test_padding_is_not_penalised_when_it_equals_eos(kind, monkeypatch):
    server = tiny_server(kind, pad_token_id=tiny.EOS)
    server.tokenizer.pad_token = "<eos>"
    server = Server(server.model, server.tokenizer, Profile())
    changes = [{"repetition_penalty": 5.0, "max_new_tokens": 60}, {"no_repeat_ngram_size": 1, "max_new_tokens": 60}]
    outputs = check(server, [*"abcdefgh", "long " * 20], changes, monkeypatch)
    assert any(output[-1] == tiny.EOS for output in outputs[:-2])


@pytest.mark.parametrize("max_rows", [1, 7])
def test_results_do_not_depend_on_the_batch(max_rows, monkeypatch):
    rng = random.Random(3)
    check(tiny_server(), TEXTS, [random_changes(rng) for _ in range(8)], monkeypatch, max_rows=max_rows)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_prompts_read_together_as_on_a_gpu(kind, monkeypatch):
    monkeypatch.setitem(packed.PADDING, "cpu", 0.3)
    rng, texts = random.Random(4), [f"An opening that they all share. {text}" for text in [*TEXTS, "b", "cde"]]
    check(tiny_server(kind), texts, [random_changes(rng) for _ in range(6)], monkeypatch)


def test_a_prompt_that_begins_with_the_pad_token_draws_no_warning(monkeypatch):
    server, warnings = tiny_server("gpt2", pad_token_id=tiny.BOS), []
    monkeypatch.setattr(transformers.modeling_utils.logger, "warning_once", warnings.append)
    run(server, make_jobs(server, TEXTS, [{}])[1])
    assert warnings == []


def test_each_shared_token_is_computed_once():
    server = tiny_server()
    opening = "You are a careful and helpful assistant. "
    changes = [{"max_new_tokens": n, "min_new_tokens": n} for n in (4, 9)] + [
        {"max_new_tokens": 9, "min_new_tokens": 9, "temperature": 0.7, "top_k": 1}
    ]
    _, jobs = make_jobs(server, [opening + "abc", opening + "xy"], changes)
    seen = []
    server.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.append(args[0].numel()))
    _, work = run(server, jobs)
    assert sum(seen) == work.positions == (1 + len(opening)) + 3 + 2 + 2 * 8


def test_the_tree_keeps_one_node_per_prefix():
    tree = Tree(2)
    first, second = tree.roots
    a, again, b, c = tree.child(first, 5), tree.child(first, 5), tree.child(first, 6), tree.child(second, 5)
    level = tree.close_level()
    assert a is again and [a.row, b.row, c.row] == [0, 1, 2]
    assert (level.parents, level.tokens, level.prompts) == ([0, 0, 1], [5, 6, 5], [0, 0, 1])
    assert tree.child(b, 9).tokens() == (6, 9)
    assert tree.close_level().parents == [1]


LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


@pytest.mark.parametrize(
    ("kind", "config", "change", "reason"),
    [
        ("llama", {}, {"num_beams": 2, "do_sample": True}, "beam sampling"),
        ("llama", {}, {"bad_words_ids": [[30]]}, "bad_words_ids"),
        ("t5", {}, {"encoder_no_repeat_ngram_size": 1}, "encoder_no_repeat_ngram_size"),
        ("bloom", {}, {}, "takes no position_ids"),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16}, {}, "rescales"),
    ],
)
def test_the_rest_goes_to_generate_and_says_why(kind, config, change, reason):
    server = tiny_server(kind, **config)
    cases, jobs = make_jobs(server, TEXTS[:2], [change])
    outputs, work = run(server, jobs, "auto")
    assert outputs == [tiny.generate(server.model, prompt.ids, seed, **setting) for prompt, setting, seed in cases]
    assert work.tree == 0 and reason in "".join(work.reasons)
    with pytest.raises(ValueError, match=reason):
        run(server, jobs, "tree")


def test_the_models_own_config_can_rule_out_the_tree():
    model = tiny.model()
    model.generation_config.sequence_bias = [[[40], 5.0]]
    server = Server(model, tiny.tokenizer(chat=None), Profile())
    cases, jobs = make_jobs(server, TEXTS[:1], [{}])
    outputs, work = run(server, jobs, "auto")
    assert outputs == [tiny.generate(model, cases[0][0].ids, max_new_tokens=20)]
    assert work.reasons == {"sequence_bias": 1}


def test_the_model_is_left_as_it_was_after_an_error():
    server = tiny_server()
    _, jobs = make_jobs(server, TEXTS, [{"min_new_tokens": 5}])

    def fail(_, args):
        if args[0].shape[1] == 1:
            raise KeyboardInterrupt

    server.model.model.layers[1].register_forward_pre_hook(fail)
    with pytest.raises(KeyboardInterrupt):
        run(server, jobs)
    assert server.model.config._attn_implementation == "sdpa"


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"])
def test_real_models_equal_generate(name, monkeypatch):
    import grugkit as gk

    rng = random.Random(name)
    texts = ["What is the capital of France? Answer in one word.", "Summarize: The shop is shut on Monday for repairs."]
    with gk.load(name, device="cpu") as model:
        check(model.server, texts, [random_changes(rng) for _ in range(10)], monkeypatch)
