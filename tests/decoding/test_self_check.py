"""The tree's logits in bfloat16, and the faults that the self-check has to catch there."""

import copy

import numpy as np
import pytest
import tiny
import torch
import transformers
from oracle import TEXTS, make_jobs, run, tiny_server

from grugkit.decoding import attention, kv_cache
from grugkit.decoding.kernels import Kernels
from grugkit.decoding.kv_cache import KVCache
from grugkit.decoding.probe import try_runners
from grugkit.decoding.runner import AttentionLayout
from grugkit.decoding.transfer import TransferBuffer
from grugkit.decoding.tree import Forest, Tree

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
REAL_HEADS = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4, "initializer_range": 0.08}
SHAPES = {
    "Llama 3": ("llama", {"head_dim": 128, "num_key_value_heads": 1}),
    "Gemma 3": ("gemma3_text", {"head_dim": 256, "query_pre_attn_scalar": 256, "num_hidden_layers": 2}),
    "gpt-oss": ("gpt_oss", {"head_dim": 64, "num_hidden_layers": 2, "num_experts_per_tok": 4}),
}


def wrong_scale(monkeypatch):
    def attend(query, keys, values, mask, options, right=attention.attend):
        return right(query, keys, values, mask, options._replace(scale=1.25 * options.scale))

    monkeypatch.setattr(attention, "attend", attend)


def wrong_mask(monkeypatch):
    """A row also sees the tokens of the row before it."""

    def plan(buffer, table, *rest):
        table = table.copy()
        table[attention.HIGH] += table[attention.HIGH] > 0
        return attention.AttentionPlan(buffer, table, *rest)

    monkeypatch.setattr(kv_cache, "AttentionPlan", plan)


def wrong_positions(monkeypatch):
    """A new token is one place too far from its prompt."""

    def call_model(runner, cache, logits_to_keep=None, right=KVCache.call_model, **inputs):
        inputs["position_ids"] = inputs["position_ids"] + (logits_to_keep is None)
        return right(runner, cache, logits_to_keep, **inputs)

    monkeypatch.setattr(KVCache, "call_model", call_model)


def not_a_number(monkeypatch):
    monkeypatch.setattr(attention, "attend", lambda *given, right=attention.attend: right(*given) * torch.nan)


FAULTS = [wrong_scale, wrong_mask, wrong_positions, not_a_number]


def in_bfloat16(shape, device):
    kind, changes = SHAPES[shape]
    return tiny.model(kind, **REAL_HEADS | changes).to(device, torch.bfloat16)


@torch.no_grad()
def error_over_the_models_own(model):
    """Both are fed the same tokens, and held to the same weights in float32."""
    rng = np.random.default_rng(0)
    shared = rng.integers(8, 100, 20).tolist()
    prompts = sorted((*shared, *rng.integers(8, 100, length).tolist()) for length in (1, 12, 130))
    runner, forest = KVCache(model, AttentionLayout(), Kernels(model), prompts), Forest()
    forest.add_trees([Tree(prompt, np.zeros(0)) for prompt in prompts])
    list(runner.prefill(prompts, ()))
    for parents in ([0, 0, 1, 1, 2, 2], [0, 1, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5, 6]):
        level, _ = forest.next_level(np.array(parents), rng.permutation(90)[: len(parents)] + 8)
        forest.advance(level)
        ours = runner.decode(level, TransferBuffer())

    texts = [[*prompts[tree], *tokens] for tree, tokens in zip(forest.tree_of, forest.generated, strict=True)]

    def logits_of(network):
        return torch.stack([network(torch.tensor([text], device=model.device)).logits[0, -1] for text in texts])

    exact = logits_of(copy.deepcopy(model).float())
    return float((ours - exact).norm() / (logits_of(model) - exact).norm())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", SHAPES)
def test_in_bfloat16_the_tree_is_as_near_to_float32_as_the_model_is(shape, device):
    model = in_bfloat16(shape, device)
    assert error_over_the_models_own(model) < 1.5
    assert try_runners(model).result.runner is KVCache


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_planted_fault_fails_that_test_and_the_self_check(shape, fault, device, monkeypatch):
    fault(monkeypatch)
    model = in_bfloat16(shape, device)
    assert not error_over_the_models_own(model) < 1.5
    assert "one cache for all sequences gave other logits" in try_runners(model).failures[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_attention_that_gives_nan_falls_back(dtype, monkeypatch):
    not_a_number(monkeypatch)
    server = tiny_server()
    server.model.to(dtype)
    cases, jobs = make_jobs(server, TEXTS[:1], [{"max_new_tokens": 4}])
    assert run(server, jobs, "auto")[0] == [tiny.generate(server.model, cases[0][0].ids, max_new_tokens=4)]


def test_nan_that_the_self_check_could_not_see_sends_the_rest_to_generate(monkeypatch, capsys):
    server = tiny_server()
    try_runners(server.model)
    not_a_number(monkeypatch)
    cases, jobs = make_jobs(server, TEXTS, [{}])
    outputs, work = run(server, jobs, "auto")
    assert outputs == [tiny.generate(server.model, prompt.ids, **setting) for prompt, setting, _ in cases]
    assert work.reasons == {"the tree's scores were not finite": 4}
    assert "goes to plain generate" in capsys.readouterr().err


def test_nan_in_the_weights_is_not_blamed_on_the_dtype():
    server = tiny_server()
    server.model.to(torch.bfloat16).model.norm.weight.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="in bfloat16.*weights") as raised:
        run(server, make_jobs(server, TEXTS, [{}])[1], "auto")
    assert "load it with" not in str(raised.value)


@pytest.mark.hub
def test_a_real_model_in_bfloat16_passes_only_with_the_right_scale(monkeypatch):
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="bfloat16")
    assert try_runners(copy.copy(model)).result.runner is KVCache
    wrong_scale(monkeypatch)
    assert try_runners(model).result.runner is not KVCache
