import random

import pytest
import tiny
import torch
from test_decoding import TEXTS, check, random_changes

import grugkit as gk
from grugkit.backends.own_handler import endpoint

pytestmark = pytest.mark.gpu
PROFILE = gk.Profile(defaults={"max_new_tokens": 8})


@pytest.mark.parametrize("kind", ["llama", "gpt2", "phi3", "gemma4_text", "qwen3_5", "t5", "bart"])
def test_the_tree_equals_generate_on_cuda(kind, tmp_path, monkeypatch):
    rng, model = random.Random(kind), gk.load(tiny.save(tmp_path / "m", kind), dtype="float32")
    assert model.model.device.type == "cuda"
    check(model.server, TEXTS, [random_changes(rng) for _ in range(12)], monkeypatch)


def test_in_the_default_dtype_the_export_gives_the_held_out_outputs(llama, examples):
    results = gk.sweep(gk.load(llama, PROFILE), examples, {"num_beams": [2, 4]}, metric=tiny.letters)
    serve = endpoint.Endpoint(results.export("out", setting=results.baseline) / "handler.py")
    assert serve.handler.model.dtype in (torch.bfloat16, torch.float16)
    inputs, rows = (
        {row["id"]: row["input"] for row in examples},
        results.outputs.query("split == 'holdout' and setting == 0"),
    )
    assert [serve({"inputs": inputs[name]})[0]["generated_text"] for name in rows["id"]] == rows["output"].tolist()


def test_models_in_turn_leak_no_memory(llama, examples):
    after, kept = [], []
    for _ in range(3):
        with gk.load(llama, PROFILE) as model:
            kept.append(gk.sweep(model, examples, {"num_beams": [2]}, metric=tiny.letters, store=None))
        after.append(torch.cuda.memory_allocated())
    assert after[0] == after[2]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_sharded_model_equals_generate(llama, monkeypatch):
    import transformers

    places = {
        "model.embed_tokens": 0,
        "model.rotary_emb": 0,
        "model.layers.0": 0,
        "model.layers.1": 1,
        "model.norm": 1,
        "lm_head": 1,
    }
    model = gk.load((transformers.AutoModelForCausalLM.from_pretrained(llama, device_map=places), tiny.tokenizer()))
    rng = random.Random(0)
    check(model.server, TEXTS, [random_changes(rng) for _ in range(12)], monkeypatch)
