"""The tree against `model.generate`, token for token."""

import random

import pytest
import tiny
import torch
import transformers
from conftest import sized
from handling import handler, handler_of
from oracle import TEXTS, check, make_jobs, random_changes, run, tiny_server

import grugkit as gk
from grugkit.decoding.kv_cache import KVCache
from grugkit.decoding.probe import try_runners
from grugkit.profiles.profile import Profile


@pytest.mark.parametrize("seed", sized([1], [1, 2]))
@pytest.mark.parametrize("kind", ["llama", "gpt2", "phi3", "gemma4_text", "qwen3_5", "t5", "bart"])
def test_random_spaces_equal_generate(kind, seed):
    rng = random.Random(f"{kind}{seed}")
    changes = [random_changes(rng) for _ in range(16)]
    outputs = check(tiny_server(kind, seed), TEXTS, changes)
    limits = [change["max_new_tokens"] for change in changes] * len(TEXTS)
    early = [
        out for out, limit in zip(outputs, limits, strict=True) if len(out) < limit and out[-1] in (tiny.EOS, tiny.END)
    ]
    assert early, "the model must reach EOS for this test to mean much"
    assert len(set(outputs)) > 10


@pytest.mark.parametrize(
    "kind", ["mistral", "qwen2", "qwen3", "gemma", "olmo2", "granite", "gpt_neox", "pegasus", "mixtral"]
)
def test_other_architectures_equal_generate(kind):
    rng = random.Random(kind)
    check(tiny_server(kind), TEXTS[1:], [random_changes(rng) for _ in range(6)])


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("gemma2", {"attn_logit_softcapping": 1.0, "attn_implementation": "eager"}),
        ("gpt_oss", {}),
        ("deepseek_v3", {}),
        ("lfm2", {"conv_bias": True}),
        ("falcon_h1", {}),
    ],
    ids=["soft caps", "sinks", "values of another size", "convolutions", "attention and a state in one layer"],
)
def test_what_a_layer_asks_of_the_kv_cache(kind, config):
    rng, server = random.Random(kind), tiny_server(kind, **config)
    check(server, TEXTS, [random_changes(rng) for _ in range(6)])
    assert try_runners(server.model).result.runner is KVCache


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("switch_transformers", {}),
        ("nllb-moe", {}),
        ("recurrent_gemma", {}),
        ("hrm_text", {}),
        ("llama4_text", {"floor_scale": 8, "attn_scale": 1.0, "attention_chunk_size": 16}),
        ("moshi", {"sliding_window": 8, "head_dim": 8, "ffn_dim": 64}),
        ("falcon", {"alibi": True}),
    ],
)
def test_odd_models_equal_generate_on_the_tree_or_off_it(kind, config):
    server, changes = tiny_server(kind, **config), [{}, {"num_beams": 2}, {"temperature": 1.0}]
    cases, jobs = make_jobs(server, TEXTS, changes)
    expected = [tiny.generate(server.model, prompt.ids, seed, **setting) for prompt, setting, seed in cases]
    assert run(server, jobs, "auto")[0] == expected and len(set(expected)) > 4


def test_a_model_that_gives_other_logits_on_the_tree_leaves_it():
    def count_calls(_, args, output):
        calls.append(1)
        output.logits[..., 20 + len(calls) % 50] += 3

    server, calls = tiny_server(), []
    server.model.register_forward_hook(count_calls)
    jobs = make_jobs(server, TEXTS[:1], [{}])[1]
    assert run(server, jobs, "auto")[1].reasons == {"LlamaForCausalLM failed a trial on the tree": 1}
    with pytest.raises(ValueError, match="failed a trial"):
        run(server, jobs, "tree")


def test_a_repositorys_own_generate_is_called(tmp_path):
    folder = tiny.save(tmp_path / "m")
    (folder / "custom_generate").mkdir()
    (folder / "custom_generate" / "generate.py").write_text(
        "def generate(model, input_ids, **_):\n    return input_ids.repeat(1, 2)\n"
    )
    model = gk.load(folder, gk.Profile(chat=False), device="cpu", trust_remote_code=True)
    outputs, work = run(handler_of(model), make_jobs(handler_of(model), ["echo"], [{}])[1], "auto")
    assert model.tokenizer.decode(outputs[0]) == "<bos>echo" and work.tree == 0


def test_a_window_that_the_text_outgrows():
    rng = random.Random(0)
    check(tiny_server("phi3", sliding_window=12), TEXTS, [random_changes(rng) for _ in range(8)])


def test_stale_offsets_of_an_earlier_batch_do_not_leak():
    server = tiny_server("qwen3_5")
    ids = torch.tensor([[0, 0, 0, 20, 21], [22, 23, 24, 25, 26]])
    cases, jobs = make_jobs(server, TEXTS, [{"num_beams": 2}])
    expected = [tiny.generate(server.model, prompt.ids, **setting) for prompt, setting, _ in cases]
    server.model.generate(input_ids=ids, attention_mask=(ids > 0).long(), max_new_tokens=2)
    assert run(server, jobs)[0] == expected


@pytest.mark.parametrize("kind", ["llama", "gemma4_text"])
def test_padding_is_not_penalised_when_it_equals_eos(kind):
    server = tiny_server(kind, pad_token_id=tiny.EOS)
    server.tokenizer.pad_token = "<eos>"
    server = handler(server.model, server.tokenizer, Profile())
    changes = [{"repetition_penalty": 5.0, "max_new_tokens": 60}, {"no_repeat_ngram_size": 1, "max_new_tokens": 60}]
    outputs = check(server, [*"abcdefgh", "long " * 20], changes)
    assert any(output[-1] == tiny.EOS for output in outputs[:-2])


@pytest.mark.parametrize("max_rows", [1, 7])
def test_results_do_not_depend_on_the_batch(max_rows):
    rng = random.Random(3)
    check(tiny_server(), TEXTS, [random_changes(rng) for _ in range(8)], max_rows=max_rows)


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
    try_runners(server.model)  # its trial is no part of a sweep
    server.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.append(args[0].numel()))
    _, work = run(server, jobs)
    assert sum(seen) == work.positions == (1 + len(opening)) + 3 + 2 + 2 * 8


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
    server = handler(model, tiny.tokenizer(chat=None), Profile())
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
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", sized(4, 6)),
        ("google/flan-t5-small", sized(6, 10)),
        ("ibm-granite/granite-4.0-350m", sized(1, 4)),
    ],
)
def test_real_models_equal_generate(name, settings):
    rng = random.Random(name)
    texts = ["What is the capital of France? Answer in one word.", "Summarize: The shop is shut on Monday for repairs."]
    with gk.load(name, device="cpu") as model:
        changes = [random_changes(rng) | sized({"max_new_tokens": 6}, {}) for _ in range(settings)]
        check(handler_of(model), texts, changes)
        assert "t5" in name or try_runners(model.model).result.runner is KVCache
