import gc
import json
import weakref

import pytest
import tiny
import torch
import transformers

import grugkit as gk
from grugkit.backends.checkpoint import Checkpoint
from grugkit.backends.local.loading import read_weights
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


@pytest.mark.parametrize(("shares", "expected"), [((2, 2), {"": 0}), ((0.5, 2), {"": 1}), ((1.1, 1.1), "auto")])
def test_a_model_that_fits_one_card_is_not_spread(llama, shares, expected, monkeypatch):
    weights, asked = sum(weight.nbytes for weight in tiny.model().parameters()), {}
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda card: (shares[card] * weights, 0))

    def from_pretrained(*_, **options):
        asked.update(options)
        return tiny.model(), {"missing_keys": []}

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", from_pretrained)
    read_weights(Checkpoint(str(llama), {}), "cuda", torch.float32)
    assert asked["device_map"] == expected
