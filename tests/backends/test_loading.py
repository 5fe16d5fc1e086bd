import gc
import json
import os
import subprocess
import sys
import tomllib
import weakref

import pytest
import tiny
import torch
import transformers
from conftest import ROOT, installed_apart
from handling import exported, served
from packaging.requirements import Requirement

import grugkit as gk
from grugkit.backends.checkpoint import Checkpoint
from grugkit.backends.local import sizes
from grugkit.backends.local.loading import read_checkpoint
from grugkit.decoding import hardware


@pytest.mark.parametrize(
    ("kind", "name"),
    [("gpt2", "GPT2LMHeadModel"), ("t5", "T5ForConditionalGeneration"), ("qwen3_5", "Qwen3_5ForConditionalGeneration")],
)
def test_each_kind_of_model_loads_and_says_where(kind, name, tmp_path, capsys):
    model = gk.load(tiny.save(tmp_path / "m", kind), device="cpu")
    assert type(model.model).__name__ == name and "in float32 on cpu" in capsys.readouterr().err
    prompt = "<bos><|user|>Hi<|end|><|assistant|>"
    assert model.prompt("Hi") == prompt
    assert model.generate("Hi", num_beams=2) == tiny.text_of(
        tmp_path / "m", prompt, loader=type(model.model), num_beams=2, max_new_tokens=20
    )


def test_by_hand_mistakes_are_named(model):
    with pytest.raises(ValueError, match="did you mean 'num_beams'"):
        model.generate("Hi", beams=2)
    with pytest.warns(UserWarning, match="top_p had no effect"):
        model.generate("Hi", top_p=0.5)


def test_closing_frees_the_weights_whatever_still_points_at_the_model(llama, examples):
    with gk.load(llama, gk.Profile(defaults={"max_new_tokens": 3})) as model:
        sibling = model.with_profile(model.profile.replace(system="S"))
        results = gk.sweep(sibling, examples[:9], {"num_beams": [2]}, metric="f1")
        weights = weakref.ref(model.model)
    gc.collect()
    assert weights() is None and results.export("out").is_dir()
    with pytest.raises(RuntimeError, match="closed"):
        results.confirm({"num_beams": 3})


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(tmp_path, monkeypatch):
    folder = tiny.save(tmp_path / "m")
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr(hardware, "free_bytes", lambda _: 1000)
    with pytest.raises(MemoryError, match="GB free"):
        gk.load(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"device": "cuda:99"}, "no device"), ({"dtype": "int4"}, "dtype must be"), ({"revision": "v1"}, "is a folder")],
)
def test_nothing_falls_back_silently(llama, options, message):
    with pytest.raises(ValueError, match=message):
        gk.load(llama, **options)


def test_weights_that_would_stay_random_are_refused(tmp_path):
    folder = tiny.save(tmp_path / "m")
    tiny.model(num_hidden_layers=3).config.save_pretrained(folder)
    with pytest.raises(ValueError, match="would stay random"):
        gk.load(folder)


def test_without_weights_the_baseline_is_that_of_a_real_load(tmp_path):
    folder = tiny.save(tmp_path / "m", "bart")
    (folder / "generation_config.json").unlink()
    older = {**json.loads((folder / "config.json").read_text()), "num_beams": 3, "max_length": 31}
    (folder / "config.json").write_text(json.dumps(older))
    outline, real = (gk.load(folder, device=device).resolver.setting({}) for device in ("meta", "cpu"))
    assert outline == real and (real["num_beams"], real["max_new_tokens"]) == (3, 30)


def test_a_model_whose_first_weight_is_offloaded_runs(llama, examples):
    places = {
        "model.embed_tokens": "disk",
        **dict.fromkeys(["model.layers", "model.norm", "model.rotary_emb", "lm_head"], "cpu"),
    }
    offloaded = transformers.AutoModelForCausalLM.from_pretrained(llama, device_map=places, offload_folder="spill")
    assert offloaded.device.type == "meta"
    models = [
        gk.load(source, gk.Profile(defaults={"max_new_tokens": 6}))
        for source in ((offloaded, tiny.tokenizer()), (tiny.model(), tiny.tokenizer()))
    ]
    ours, whole = (gk.sweep(model, examples[:4], {"temperature": [0.8]}, metric="f1", holdout=0) for model in models)
    assert ours.outputs.equals(whole.outputs) and ours.work["generate"] == 0
    assert models[0].generate("Hi") == models[1].generate("Hi")


def with_gpus(monkeypatch, free):
    """`free` has each one's free bytes, or None if asking raises. Returns the options of the next `from_pretrained`."""
    asked = {}

    def mem_get_info(gpu):
        if free[gpu] is None:
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
        return free[gpu], free[gpu]

    def from_pretrained(*_, **options):
        asked.update(options)
        return tiny.model(), {"missing_keys": []}

    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free))
    monkeypatch.setattr(torch.cuda, "mem_get_info", mem_get_info)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", from_pretrained)
    return asked


@pytest.mark.parametrize("quantize", [None, "4bit"])
@pytest.mark.parametrize(
    ("room", "expected"),
    [
        ((2, 2), {"": 0}),
        ((0.5, 2), {"": 1}),
        ((1.1, 1.1), "auto"),
        ((None, 2), {"": 1}),
        ((None, 1.1), {"": 1}),
        ((1 / 0.9,), {"": 0}),
        ((1 / 0.81,), {"": 0}),
        ((0.05, 1.05), {"": 1}),
        ((1.01,), None),
        ((0.52, 0.52), None),
    ],
)
def test_weights_are_loaded_whole_on_as_few_gpus_as_hold_them_or_refused(llama, room, expected, quantize, monkeypatch):
    """`room` is each GPU's free memory over the weights."""
    checkpoint = Checkpoint(str(llama), {"quantize": quantize})
    weights = sizes.size_of(checkpoint, torch.float32)
    asked = with_gpus(monkeypatch, [share and share * weights for share in room])
    if expected is None:
        with pytest.raises(MemoryError, match="not fetched"):
            read_checkpoint(checkpoint, "cuda", torch.float32)
    else:
        read_checkpoint(checkpoint, "cuda", torch.float32)
    assert asked.get("device_map") == expected


@pytest.mark.parametrize(("gpus", "expected"), [(1, {"": 0}), (2, "auto")])
def test_an_export_keeps_nothing_of_its_only_gpu_back(model, gpus, expected, monkeypatch):
    folder = exported(model)
    asked = with_gpus(monkeypatch, [1e9] * gpus)
    served(folder)
    assert asked["device_map"] == expected


def test_a_mistral_repository_keeps_its_chat_template_beside_mistral_common(tmp_path):
    packages = ("mistral-common", "pydantic-extra-types", "pycountry", "tiktoken")
    folder = tiny.save(tmp_path / "m", "mistral")
    (folder / "tekken.json").write_text("{}")
    export = exported(gk.load(folder, gk.Profile(defaults={"max_new_tokens": 4}), device="cpu"))
    script = f"""
import grugkit as gk, pathlib, transformers
from grugkit.backends.own_handler.endpoint import Endpoint
assert transformers.utils.is_mistral_common_available()
print(gk.load({str(folder)!r}, device="cpu").prompt("Hi"))
print(Endpoint(pathlib.Path({str(export)!r}, "handler.py")).handler.tokenizer.chat_template)
"""
    environment = os.environ | {"PYTHONPATH": str(installed_apart("mistral", *packages))}
    printed = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert printed.stdout.splitlines() == ["<bos><|user|>Hi<|end|><|assistant|>", tiny.CHAT], printed.stderr[-2000:]


def test_a_mac_needs_a_torch_whose_gpu_has_all_of_the_engines_kernels():
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    of_torch = [each for each in map(Requirement, requirements) if each.name == "torch"]

    def allows(version, platform):
        binding = [each for each in of_torch if not each.marker or each.marker.evaluate({"sys_platform": platform})]
        return all(version in each.specifier for each in binding)

    assert allows("2.6", "linux")
    assert not allows("2.7", "darwin")
