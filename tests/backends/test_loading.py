import gc
import weakref

import pytest
import tiny

import grugkit as gk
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
