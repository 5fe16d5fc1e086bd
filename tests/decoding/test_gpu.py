import random

import pytest
import tiny
import torch
import transformers
from handling import handler_of, replies_with_speedups
from oracle import TEXTS, check, make_jobs, random_changes, run, tiny_server
from test_batched_generate import BATCHED, PROMPTS, checked

import grugkit as gk
from grugkit.backends.own_handler import endpoint
from grugkit.decoding import hardware
from grugkit.decoding.engine import run_generate
from grugkit.decoding.kv_cache import KVCache
from grugkit.decoding.probe import try_runners

pytestmark = pytest.mark.gpu
PROFILE = gk.Profile(defaults={"max_new_tokens": 8})
DECODERS = ["llama", "gpt2", "phi3", "gemma3_text", "gemma4_text", "qwen3_5", "mixtral", "granitemoehybrid"]


@pytest.mark.parametrize("kind", [*DECODERS, "t5", "bart"])
def test_the_tree_equals_generate_on_cuda(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # or convolutions would not be in float32
    rng, model = random.Random(kind), gk.load(tiny.save(tmp_path / "m", kind), dtype="float32")
    assert model.model.device.type == "cuda"
    check(handler_of(model), TEXTS, [random_changes(rng) for _ in range(10)], max_rows=40)
    assert kind not in DECODERS or try_runners(model.model).result.runner is KVCache


@pytest.mark.parametrize("kind", ["llama", "gemma4_text", "qwen3_5", "t5"])
def test_the_handlers_speedups_change_no_text_on_cuda(kind, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert replies_with_speedups(tiny.model(kind).cuda(), True) == replies_with_speedups(tiny.model(kind).cuda(), False)


def test_as_served_the_export_gives_the_held_out_outputs(llama, examples):
    results = gk.sweep(gk.load(llama, PROFILE), examples, {"num_beams": [2, 4]}, metric=tiny.letters, as_served=True)
    serve = endpoint.Endpoint(results.export("out", setting=results.baseline) / "handler.py")
    assert serve.handler.model.dtype in (torch.bfloat16, torch.float16)
    inputs = {row["id"]: row["input"] for row in examples}
    rows = results.outputs.query("split == 'holdout' and setting == 0")
    assert [serve({"inputs": inputs[name]})[0]["generated_text"] for name in rows["id"]] == rows["output"].tolist()


def test_in_the_default_dtype_the_verdict_is_batched_and_says_so(llama, examples):
    results = gk.sweep(gk.load(llama, PROFILE), examples, {"temperature": [0.7]}, metric=tiny.letters)
    assert results.work["tree"] == len(results.outputs) and "replayed through the handler" in str(results.verdict)


@pytest.mark.parametrize("quantize", ["4bit", "8bit"])
def test_quantised_weights_sweep_on_the_tree_and_are_served(quantize, examples, tmp_path):
    pytest.importorskip("bitsandbytes")
    folder = tiny.save(tmp_path / "m", hidden_size=128, intermediate_size=256, initializer_range=0.1)
    model = gk.load(folder, PROFILE, quantize=quantize)
    results = gk.sweep(model, examples, {"num_beams": [2]}, metric=tiny.letters, as_served=True)
    assert results.work["tree"] == len(results.outputs.query("split == 'tuning'"))
    rows = results.outputs.merge(results.examples).query("split == 'holdout' and setting == 0")
    serve = endpoint.Endpoint(results.export("out", setting=0) / "handler.py")
    assert [serve({"inputs": text})[0]["generated_text"] for text in rows["input"]] == rows["output"].tolist()


def test_a_handler_of_ones_own_is_swept_on_the_tree(examples, tmp_path):
    folder = tiny.save(tmp_path / "m")
    (folder / "handler.py").write_text("""
from transformers import AutoModelForCausalLM, AutoTokenizer

class EndpointHandler:
    def __init__(self, path):
        self.words, self.model = AutoTokenizer.from_pretrained(path), AutoModelForCausalLM.from_pretrained(path).cuda()

    def __call__(self, data):
        inputs = self.words(data["inputs"], return_tensors="pt").to("cuda")
        output = self.model.generate(**inputs, **{"max_new_tokens": 8, **data.get("parameters", {})})
        return [{"generated_text": self.words.decode(output[0, inputs["input_ids"].shape[1] :])}]
""")
    model, space = gk.load_handler(folder), [{"num_beams": [3]}, {"temperature": [0.8]}]
    tree, plain = (
        gk.sweep(model, examples[:8], space, metric=tiny.letters, engine=e, store=None) for e in ("tree", "generate")
    )
    assert tree.outputs.equals(plain.outputs) and tree.work["generate"] == 0


@pytest.mark.parametrize("change", BATCHED, ids=lambda change: " ".join(change))
def test_what_leaves_the_tree_is_one_batch_on_cuda(change):
    server = tiny_server()
    server.model.cuda()
    assert checked(server, PROMPTS, change)[0] == len(PROMPTS)


@pytest.mark.parametrize("beams", [1, 2])
def test_constraints_hold_on_cuda(beams):
    server = tiny_server()
    server.model.cuda()
    constraints = [{"choices": ["yes", "no", "not sure"]}, {"json_schema": {"type": "array"}, "min_new_tokens": 3}]
    jobs = make_jobs(server, TEXTS, [each | {"num_beams": beams} for each in constraints])[1]
    outputs = run(server, jobs, "auto")[0]
    server.model.cpu()
    assert outputs == [run_generate(server.speedups, job) for job in jobs]


def test_the_warm_up_keeps_a_batch_within_a_small_gpu(monkeypatch):
    """A full prefill would take 400 MB in the MLP alone, and the keys and values of all rows 400 MB more."""
    wide = {"hidden_size": 512, "intermediate_size": 8192, "num_key_value_heads": 4, "num_hidden_layers": 4}
    server = tiny_server(**wide, initializer_range=0.05)
    server.model.cuda()
    changes = [{"max_new_tokens": 24, "min_new_tokens": 24, "num_beams": 4}]
    jobs = make_jobs(server, [f"{n} " + "word " * 60 for n in range(64)], changes)[1]
    try_runners(server.model)
    monkeypatch.setattr(hardware, "free_bytes", lambda _: 300e6)
    run(server, jobs)  # with its warm-ups, the first of which is too large
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run(server, jobs)
    assert 150e6 < torch.cuda.max_memory_allocated() - before < 300e6


def test_models_in_turn_leak_no_memory(llama, examples):
    after, kept = [], []
    for _ in range(3):
        with gk.load(llama, PROFILE) as model:
            kept.append(gk.sweep(model, examples, {"num_beams": [2]}, metric=tiny.letters, store=None))
        after.append(torch.cuda.memory_allocated())
    assert after[0] == after[2]


def test_really_running_out_of_memory_changes_no_output():
    server = tiny_server(hidden_size=512, num_key_value_heads=4, num_hidden_layers=4, initializer_range=0.05)
    server.model.cuda()
    changes = [{"max_new_tokens": 24, "min_new_tokens": 24, "num_beams": 4}]
    jobs = make_jobs(server, [f"{n} " + "word " * 60 for n in range(64)], changes)[1]  # 400 MB of keys and values
    expected = run(server, jobs)[0]
    hardware.release_memory()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 250e6) / torch.cuda.mem_get_info()[1])
    try:
        outputs, work = run(server, jobs)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert work.retries and outputs == expected


@pytest.mark.parametrize("rest", ["cpu", 1], ids=["offloaded", "on a second GPU"])
def test_a_sharded_model_equals_generate(llama, rest):
    if rest == 1 and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    first = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], rest)
    places = {**first, **dict.fromkeys(tiny.SECOND_GPU["llama"], 0)}
    model = gk.load((transformers.AutoModelForCausalLM.from_pretrained(llama, device_map=places), tiny.tokenizer()))
    rng = random.Random(0)
    check(handler_of(model), TEXTS, [random_changes(rng) for _ in range(8)])
