"""What an export asks of the place where it is served."""

import json
import subprocess
import sys
import warnings
from dataclasses import replace

import pytest
import tiny
import transformers
from conftest import serve_elsewhere
from handling import exported

import grugkit as gk
from grugkit.export.requirements import known_to_pinned

PINNED = ["transformers>=4.51.3", "accelerate"]
NEWER = [f"transformers>={transformers.__version__}", "accelerate", "torch>=2.6"]


def export(folder, setting=None, generation_config=False, **profile):
    """The export's folder, and its warnings as one text."""
    model = gk.load(folder, gk.Profile(**profile), device="cpu")
    results = gk.sweep(model, [{"input": "Hi"}], [], metric=tiny.letters, holdout=0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        out = results.export("out", setting=setting, generation_config=generation_config)
    return out, " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("kind", "setting", "profile", "reason"),
    [
        ("llama", {"num_beams": 2}, {}, None),
        ("llama", {"temperature": 0.5, "top_h": 0.4}, {}, "has no top_h"),
        ("llama", None, {"defaults": {"top_h": 0.4}}, "has no top_h"),
        ("llama", {"do_sample": True, "num_beams": 2}, {}, "samples beams differently"),
        ("gemma2", None, {}, None),
        ("gemma2", None, {"attention": "eager"}, None),
    ],
)
def test_what_the_pinned_transformers_cannot_serve_raises_the_version(kind, setting, profile, reason, tmp_path):
    out, warned = export(tiny.save(tmp_path / "m", kind), setting, **profile)
    assert (out / "requirements.txt").read_text().split() == (NEWER if reason else PINNED)
    assert reason in warned if reason else not warned


@pytest.mark.hub
def test_gemma_2_serves_what_was_measured_under_the_pinned_transformers(pinned_transformers, tmp_path):
    folder = tiny.save(tmp_path / "m", "gemma2", attn_logit_softcapping=0.5)
    results = gk.sweep(gk.load(folder, device="cpu"), [{"input": "Hi"}], [], metric=tiny.letters, holdout=0)
    jobs = {results.export(handler, handler=handler): [{"inputs": "Hi"}] for handler in ("full", "plain")}
    replies = serve_elsewhere(jobs, pinned_transformers)["replies"]
    assert [reply[0][0]["generated_text"] for reply in replies] == [results.outputs["output"][0]] * 2


@pytest.mark.hub
def test_spaces_before_punctuation_stay_under_the_pinned_transformers(pinned_transformers, tmp_path):
    folder = tiny.save(tmp_path / "model")
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"clean_up_tokenization_spaces": True}))
    model = gk.load(folder, gk.Profile(choices=["it 's ."]))
    (replies,) = serve_elsewhere({exported(model): [{"inputs": "Hi"}]}, pinned_transformers)["replies"]
    assert replies[0][0]["generated_text"] == model.generate("Hi") == "it 's ."


def test_a_gemma_2_run_that_does_not_say_how_it_attended_is_warned_of(tmp_path):
    model = gk.load(tiny.save(tmp_path / "m", "gemma2"), device="cpu")
    results = gk.sweep(model, [{"input": "Hi"}], [], metric=tiny.letters, holdout=0)
    results._run.description = replace(results._run.description, attention=None)  # as in an older store
    with pytest.warns(UserWarning, match="soft cap"):
        results.export("out")


@pytest.mark.hub
def test_the_list_of_pinned_parameters_is_true(pinned_transformers):
    code = "import transformers; print(*(n for n in vars(transformers.GenerationConfig()) if n[0] != '_'))"
    names = subprocess.check_output([sys.executable, "-c", code], cwd=pinned_transformers, text=True)
    assert set(names.split()) == known_to_pinned("parameters")


@pytest.mark.filterwarnings("ignore:The endpoint's transformers")
@pytest.mark.parametrize(
    ("method", "setting", "lines"),
    [
        ("bitsandbytes", None, [*PINNED, "bitsandbytes>=0.46.1,<0.51"]),
        ("bitsandbytes", {"temperature": 1, "top_h": 0.4}, [*NEWER, "bitsandbytes>=0.46.1"]),
        ("awq", None, [*NEWER, "gptqmodel"]),
        ("gptq", None, [*NEWER, "optimum", "gptqmodel"]),
        ("fp8", None, [*NEWER, "kernels"]),
    ],
)
def test_a_quantised_model_asks_for_its_packages(model, method, setting, lines):
    model.model.config.quantization_config = {"quant_method": method}
    gk.sweep(model, [{"input": "Hi"}], [], metric=tiny.letters, holdout=0, store="s.db")
    assert (gk.Results.open("s.db").export("out", setting=setting) / "requirements.txt").read_text().split() == lines


@pytest.mark.parametrize(
    "setting", [{"num_beams": 2}, {"no_repeat_ngram_size": 3}, {"min_new_tokens": 4}, {"repetition_penalty": 1.2}]
)
def test_what_vllm_does_not_read_is_warned_of(llama, setting):
    out, warned = export(llama, setting, generation_config=True)
    assert json.loads((out / "generation_config.json").read_text()).items() >= setting.items()
    assert not warned if "repetition_penalty" in setting else f"vLLM will not apply {[*setting][0]} from" in warned
