"""Quantised weights, float16, and what else a small GPU or a Mac meets."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers as hf
from handlers import HANDLERS, HEAD

import grugkit as gk
from grugkit.backends import tokens
from grugkit.backends.checkpoint import Checkpoint
from grugkit.backends.local import sizes
from grugkit.backends.own_handler.endpoint import Endpoint
from grugkit.cli import main
from grugkit.decoding import hardware
from grugkit.decoding.hardware import choose_dtype
from grugkit.tuning.store import Store

pytestmark = pytest.mark.filterwarnings("ignore:MatMul8bitLt")
PROFILE = gk.Profile(defaults={"max_new_tokens": 6})
WIDE = {"hidden_size": 64, "intermediate_size": 128}  # bitsandbytes needs blocks of 64 on some processors
CONFIGS = {
    "4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "8bit": {"load_in_8bit": True},
}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


def sweep(model, examples, space=(), **options):
    return gk.sweep(model, examples, space or [], **{"metric": tiny.letters, "progress": False, **options})


def quantised(name, quantize):
    config = hf.BitsAndBytesConfig(**CONFIGS[quantize])
    return hf.AutoModelForCausalLM.from_pretrained(name, quantization_config=config, dtype=torch.float32).eval()


def written(built, model, text, **setting):
    ids = model.tokenizer(model.prompt(text), add_special_tokens=False)["input_ids"]
    return model.tokenizer.decode(tiny.generate(built, ids, **setting), skip_special_tokens=True)


def served(folder, text):
    return Endpoint(folder.resolve() / "handler.py")({"inputs": text})[0]["generated_text"]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("wide"), **WIDE)


def test_three_precisions_sweep_resume_export_and_compare(wide, examples):
    name, size, handlers = wide, 30, ["full", "plain"]
    profile = PROFILE.replace(system="", defaults={"max_new_tokens": 4})
    runs = {"full": sweep(gk.load(name, profile, device="cpu"), examples[:size], {"num_beams": [2]})}
    for quantize in CONFIGS:
        model = gk.load(name, profile, device="cpu", quantize=quantize)
        results = runs[quantize] = sweep(model, examples[:size], {"num_beams": [2]})
        assert results.work["reused"] == 0 and results.work["tree"] == len(results.outputs)
        assert "ran in batches, whose rounding" in str(results.verdict)
        again = sweep(model.with_profile(profile), examples[:size], {"num_beams": [2]})
        assert (again.work["tree"], again.work["generate"]) == (0, 0) and again.outputs.equals(results.outputs)

        expected = written(quantised(name, quantize), model, "Name a fruit.", num_beams=2, max_new_tokens=4)
        for handler in handlers:
            folder = gk.Results.open().export(f"{quantize} {handler}", setting=1, handler=handler)
            assert served(folder, "Name a fruit.") == expected
            assert "bitsandbytes" in (folder / "requirements.txt").read_text()
        estimate = sizes.size_of(Checkpoint(str(name), model.profile.to_dict()), torch.float32)
        assert estimate == pytest.approx(hardware.weights_bytes(model.model), rel=0.02)

    comparison = gk.compare(runs)
    table = comparison.table.drop_duplicates("run").sort_values("weights_gb")
    assert table["precision"].tolist() == ["4bit", "8bit", "float32"] and "GB in 4bit" in str(comparison)


@pytest.mark.parametrize("quantize", [None, *CONFIGS])
def test_an_adapter_is_merged_unless_the_weights_are_quantised(wide, quantize, examples):
    import peft

    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(wide), lora).save_pretrained("adapter")
    setting = {"max_new_tokens": 6, "min_new_tokens": 6}
    model = gk.load("adapter", gk.Profile(defaults=setting), device="cpu", quantize=quantize)
    assert hasattr(model.model.model.layers[0].self_attn.q_proj, "lora_A") == bool(quantize)

    def base():  # a new one each time: peft misreads 4-bit weights that a first call has packed for the processor
        return quantised(wide, quantize) if quantize else hf.AutoModelForCausalLM.from_pretrained(wide)

    without = written(base(), model, "question 0", **setting)
    expected = written(peft.PeftModel.from_pretrained(base(), "adapter").eval(), model, "question 0", **setting)
    on_tree = sweep(model, examples[:1], holdout=0)
    assert on_tree.outputs["output"].item() != without and on_tree.work["tree"] == 1
    results = on_tree
    if quantize:  # some processors multiply those weights in bfloat16, where the tree rounds differently
        results = sweep(model, examples[:1], holdout=0, engine="generate")
    assert results.outputs["output"].item() == expected != without
    for handler in ("full", "plain"):
        assert served(results.export(handler, handler=handler), "question 0") == expected


def test_the_command_quantises_and_what_cannot_be_quantised_is_refused(wide, examples):
    Path("rows.json").write_text(json.dumps(examples[:2]))
    flags = ["--quantize", "8bit", "--baseline", "max_new_tokens=3", "--baseline-only", "--checks", "1"]
    assert main(["sweep", str(wide), "rows.json", "--out", "o", *flags]) == 0 and main(["check", "o/endpoint"]) == 0
    assert repr(gk.load(wide, "o/endpoint")).endswith("8bit and float32 on cpu>")
    with pytest.raises(ValueError, match="quantize names '4-bit'.*did you mean '4bit'"):
        gk.load(wide, quantize="4-bit")
    with pytest.raises(ValueError, match="quantise it yourself"):
        gk.load((tiny.model(), tiny.tokenizer()), quantize="4bit")
    with pytest.raises(ValueError, match="quantised already"):
        gk.load(outline({"quant_method": "awq", "bits": 4}), quantize="4bit")


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    """Its activations pass 65,504."""
    built = tiny.model()
    built.model.layers[0].mlp.up_proj.weight.data *= 1000
    built.model.layers[0].mlp.down_proj.weight.data *= 1000
    folder = tmp_path_factory.mktemp("overflowing")
    for part in (built, tiny.tokenizer()):
        part.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("setting", [{}, {"temperature": 1.0}, {"num_beams": 2}, {"json_schema": {"type": "integer"}}])
@pytest.mark.parametrize("engine", ["tree", "generate"])
def test_an_overflow_is_refused_and_nothing_is_stored(overflowing, examples, setting, engine):
    model = gk.load(overflowing, PROFILE, device="cpu", dtype="float16")
    with pytest.raises(FloatingPointError, match="dtype='bfloat16'"):
        sweep(model, examples[:3], baseline=setting, engine=engine, store="s.db")
    assert Store("s.db")._value("SELECT count(*) FROM generations") == 0
    with pytest.raises(FloatingPointError, match="dtype='bfloat16'"):
        model.generate("Hi", **setting)


@pytest.mark.parametrize("handler", ["full", "plain"])
def test_both_handlers_refuse_an_overflow(overflowing, examples, handler):
    results = sweep(gk.load(overflowing, PROFILE, device="cpu", dtype="bfloat16"), examples[:1], holdout=0)
    folder = results.export("out", handler=handler).resolve()
    assert served(folder, "question 0") == results.outputs["output"].item()
    file = folder / "handler_config.json"
    file.write_text(file.read_text().replace('"bfloat16"', '"float16"'))
    for parameters in ({}, {"temperature": 1.0}):
        with pytest.raises(FloatingPointError, match="overflows in float16"):
            Endpoint(folder / "handler.py")({"inputs": "Hi", "parameters": parameters})


@pytest.mark.parametrize("handler", ["full", "plain"])
def test_an_export_in_bfloat16_on_a_gpu_without_it(llama, examples, handler, monkeypatch, caplog):
    results = sweep(gk.load(llama, PROFILE, device="cpu", dtype="bfloat16"), examples[:1], holdout=0)
    folder = results.export("out", handler=handler).resolve()
    asked = {}

    def from_pretrained(*_, output_loading_info=False, **options):
        asked.update(options)
        return (tiny.model(), {"missing_keys": []}) if output_loading_info else tiny.model()

    monkeypatch.setattr(hf.AutoModelForCausalLM, "from_pretrained", from_pretrained)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    with caplog.at_level(logging.WARNING):
        Endpoint(folder / "handler.py")
    assert hardware.dtype_name(asked["dtype"]) == "float16" and "Tuned in bfloat16" in caplog.text


def outline(quantization=None):
    """The files of Llama 3.1 8B, without its weights."""
    config = hf.LlamaConfig(**LLAMA_8B)
    if quantization:
        config.quantization_config = quantization
    for part in (config, tiny.tokenizer()):
        part.save_pretrained("outline")
    return "outline"


@pytest.mark.parametrize(
    ("saved", "capability", "gigabytes"),
    [
        (None, (7, 5), 16.1),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, (7, 5), 6.0),
        ({"quant_method": "gptq", "bits": 4}, (7, 5), 5.8),
        ({"quant_method": "fp8"}, (8, 9), 9.1),
        ({"quant_method": "fp8"}, (7, 5), 16.1),
        ({"quant_method": "mxfp4"}, (7, 0), 16.1),
        ({"quant_method": "compressed-tensors"}, (9, 0), 16.1),
    ],
)
def test_fit_goes_by_the_size_as_loaded(saved, capability, gigabytes, monkeypatch):
    """By hand: 6.98 billion weights in the layers, and 1.05 billion in the two embeddings at 2 bytes each."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(hardware, "free_bytes", lambda _: 5e9)
    with pytest.raises(MemoryError, match=f"needs {gigabytes} GB") as refusal:
        sizes.check_weights_fit(Checkpoint(outline(saved), {}), "cuda", torch.float16)
    assert ("quantize='4bit' (6.0 GB)" in str(refusal.value)) == (saved is None)


@pytest.mark.parametrize(("quantize", "expected"), [(None, "auto"), ("4bit", {"": 0})])
def test_a_model_that_fits_one_gpu_in_4_bits_is_not_spread(quantize, expected, monkeypatch):
    checkpoint = Checkpoint(outline(), {"quantize": quantize})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (15e9, 16e9))
    assert sizes.device_map(checkpoint, "cuda", torch.float16) == expected


def test_gguf_files_are_pointed_to_connect(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for name in (tmp_path, tmp_path / "model-Q4_K_M.gguf", "someone/Model-GGUF"):
        with pytest.raises(ValueError, match="GGUF.*llama-server.*gk.connect"):
            gk.load(name)


@pytest.mark.parametrize(("is_new", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
def test_a_mac_has_its_own_dtype_and_memory(is_new, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: is_new)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 1000)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 300)
    assert choose_dtype("mps") == dtype and hardware.free_bytes("mps") == 700


@pytest.mark.parametrize("way", ["generate", "full", "plain", "own"])
def test_cudnns_attention_is_left_out_wherever_generate_runs(way, model, llama, examples):
    if way == "generate":
        built, ask = model.model, model.generate
    elif way == "own":
        Path(shutil.copytree(llama, "own"), "handler.py").write_text(HEAD + HANDLERS["clean"])
        own = gk.load_handler("own")
        built, ask = own.handler.model, own.generate
    else:
        serve = Endpoint(sweep(model, examples[:1]).export("out", handler=way).resolve() / "handler.py")
        built, ask = serve.handler.model, lambda text: serve({"inputs": text})
    seen = set()
    built.register_forward_pre_hook(lambda *_: seen.add(torch.backends.cuda.cudnn_sdp_enabled()))
    ask("Hi")
    assert seen == {False} and torch.backends.cuda.cudnn_sdp_enabled()


def test_samples_from_another_kind_of_gpu_are_noted(model, examples, monkeypatch):
    def notes(space):
        return " ".join(sweep(model, examples[:3], space, holdout=0).notes)

    assert "random numbers" not in notes({"temperature": [1]}) + notes({"temperature": [1]})
    monkeypatch.setattr(tokens, "random_sample", lambda device: [0.5])
    monkeypatch.setattr(hardware, "describe_device", lambda device: "Tesla T4")
    assert "random numbers" not in notes({"num_beams": [2]})
    with pytest.warns(UserWarning, match="drawn on cpu.*differ from those of Tesla T4"):
        notes({"temperature": [1]})
