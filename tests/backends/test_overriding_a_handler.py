"""Values laid over a handler's call of `generate`, in the sweep and in the export."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from conftest import serve_elsewhere, sized
from handlers import HANDLERS
from test_own_handler import BODIES, FIELDS, ask, load, sweep, write

import grugkit as gk
from grugkit import cli

STYLES = [name for name in HANDLERS if name not in ("own_loop", "careless", "endless")]
POINTS = [{"num_beams": 3, "repetition_penalty": 1.4}, {"temperature": 1.3}, {"num_beams": 1, "frequency_penalty": 1.5}]
CHAT = "<bos><|user|>{}<|end|><|assistant|>"


@pytest.mark.filterwarnings("ignore")
def test_every_style_is_tuned_on_every_parameter_and_served_alike_under_both_versions(examples, pinned_transformers):
    jobs, expected, inputs = {}, [], {example["id"]: example["input"] for example in examples}
    for turn, name in enumerate(STYLES):
        results = sweep(gk.load_handler(write(name)), examples[:2], POINTS, baseline={"max_new_tokens": 6})
        assert results.outputs["output"].nunique() > 3, name
        settings = list(results.outputs.groupby("setting"))
        for number, rows in sized([settings[1 + turn % len(POINTS)]], settings):
            bodies = [{"inputs": BODIES.get(name, str)(inputs[id_])} for id_ in rows["id"]]
            seeds = rows["seed"].dropna().tolist()
            jobs[results.export(f"{name}-{number}", setting=number)] = {"requests": bodies, "seeds": seeds}
            expected.append((name, number, rows["output"].tolist()))
    for version in (None, pinned_transformers):
        for (name, number, outputs), replies in zip(expected, serve_elsewhere(jobs, version)["replies"], strict=True):
            texts = [FIELDS.get(name, lambda reply: reply[0]["generated_text"])(reply) for reply in replies]
            assert texts == outputs, (name, number, version)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["fixed", "kept_reference", "models_config", "streamer"])
def test_what_is_laid_over_is_what_transformers_would_write(name, examples):
    folder = write(name)
    model = gk.load_handler(folder)
    results = sweep(model, examples, POINTS[:2], baseline={"max_new_tokens": 6})
    for row in results.outputs.to_dict("records"):
        prompt = CHAT.format(examples[int(row["id"][1:])]["input"])
        text = tiny.text_of(folder, prompt, row["seed"], **results.setting(row["setting"]))
        assert row["output"] == text
    assert results.work["generate" if name != "streamer" else "tree"] == 0
    assert model.generate("Hi", top_k=1, temperature=2, max_new_tokens=3) == model.generate(
        "Hi", top_k=1, top_p=1, temperature=1, max_new_tokens=3
    )


def test_a_request_overrides_what_it_could_before_and_nothing_else(examples):
    folder = write("literals")
    results = sweep(gk.load_handler(folder), examples, {"num_beams": [3], "no_repeat_ngram_size": [1]})
    exported, prompt = load(results.export("out", setting=1)), "<bos>" + CHAT.format("Hi")
    tuned = {"num_beams": 3, "no_repeat_ngram_size": 1, "max_new_tokens": 8}
    for asked, meant in [
        ({}, {}),
        ({"max_tokens": 3, "repetition_penalty": 3.0}, {"max_new_tokens": 3, "repetition_penalty": 3.0}),
        ({"temperature": 1.5}, {"do_sample": True, "temperature": 1.5, "num_beams": 1}),
        ({"num_beams": 1, "no_repeat_ngram_size": 0}, {}),
    ]:
        torch.manual_seed(1)
        reply = exported({"inputs": "Hi", "parameters": asked})
        assert reply["choices"][0]["text"] == tiny.text_of(folder, prompt, 1, **tuned | meant), asked


def test_values_that_follow_the_input_or_an_option_of_the_handlers_own_still_do(examples):
    folder = write("by_input")
    with pytest.warns(UserWarning, match="works out max_new_tokens from each input"):
        results = sweep(gk.load_handler(folder), examples, {"num_beams": [2]})
    exported, text = load(results.export("out", setting=1)), "a rather longer question"
    for options, setting in [({}, {}), ({"careful": True}, {"num_beams": 4}), ({"brief": True}, {"max_new_tokens": 3})]:
        meant = tiny.text_of(folder, CHAT.format(text), **{"num_beams": 2, "max_new_tokens": 12, **setting})
        assert exported({"inputs": text, **options}) == [{"generated_text": meant}]


def test_an_overlaid_export_is_the_next_baseline_and_its_settings_have_keys_of_their_own(examples):
    first = sweep(gk.load_handler(write("kept_reference")), examples, {"presence_penalty": [1, 2]})
    assert (
        first.work["tree"] == 12
        and sweep(gk.load_handler("kept_reference"), examples, {"presence_penalty": [2]}).work["reused"] == 8
    )
    second = sweep(gk.load_handler(first.export("out", setting=2)), examples, {"num_beams": [1]})
    assert second.baseline == first.setting(2) and second.work["generate"] == 0
    assert ask("clean", load(second.export("again", setting=1)), "question 0") == second.outputs["output"][1]


def test_a_pipeline_without_settings_makes_the_sweep_ask_which_baseline_is_served(examples):
    model = gk.load_handler(write("bare_pipeline"))
    with pytest.warns(UserWarning, match="Which baseline is served"):
        sweep(model, examples[:1], [], baseline={"max_new_tokens": 2})
    stated = sweep(model, examples[:1], [], baseline={"temperature": 0, "max_new_tokens": 20})
    assert not [note for note in stated.notes if "Which" in note] and not stated.baseline["do_sample"]


def test_conversations_answered_in_another_shape_with_a_fresh_id_sweep_and_check(capsys):
    talks = [{"messages": [{"role": "user", "content": f"q{n}"}]} for n in range(3)]
    with pytest.warns(UserWarning, match="max_new_tokens=8 for a text, and max_new_tokens=11 for a conversation"):
        results = sweep(gk.load_handler(folder := write("two_shapes")), talks, {"max_new_tokens": [2]})
    texts = [tiny.text_of(folder, CHAT.format("q0"), max_new_tokens=most) for most in (11, 2)]
    assert results.outputs["output"][:2].tolist() == texts
    reply = load(results.export("out", setting=1, checks=3))({"inputs": "", **talks[0]})
    assert reply["choices"][0]["message"]["content"] == texts[1]
    assert cli.main(["check", "out"]) == 0 and "3 of 3" in capsys.readouterr().out
    checks = json.loads(Path("out/handler_checks.json").read_text())
    checks[0]["reply"]["choices"][0]["message"]["content"] += "!"
    Path("out/handler_checks.json").write_text(json.dumps(checks))
    assert cli.main(["check", "out"]) == 1


@pytest.mark.parametrize("default", ["", ", 0.9"])
def test_a_handler_that_forwards_to_an_api_gets_temperature_0(examples, default):
    source = f"""
class EndpointHandler:
    def __init__(self, path): pass
    def __call__(self, data):
        given = data.get("parameters") or {{}}
        given.get("do_sample")
        return [{{"generated_text": f"sent {{given.get('temperature'{default})}}"}}]
"""
    with pytest.warns(UserWarning):
        outputs = sweep(gk.load_handler(write("api", source)), examples, {"temperature": [0, 0.5]}).outputs
    assert set(outputs.query("not do_sample")["output"]) == {"sent 0.0"}


@pytest.mark.parametrize(
    ("loading", "answering", "cause"),
    [
        *(
            (f"pipeline('{task}', model=path)", "0", "needs transformers 4")
            for task in ("summarization", "translation", "translation_en_to_de", "text2text-generation")
        ),
        ("AutoModelForCausalLM.from_pretrained(path, load_in_8bit=True)", "0", "BitsAndBytesConfig"),
        ("torch.cuda.get_device_capability()", "0", "needs a CUDA GPU"),
        ("0", "torch.zeros(1).to('cuda')", "needs a CUDA GPU"),
    ],
)
def test_a_handler_that_cannot_run_here_gets_the_true_cause(loading, answering, cause):
    if "CUDA" in cause and torch.cuda.is_available():
        pytest.skip("there is a GPU")
    source = f"class EndpointHandler:\n def __init__(self, path): {loading}\n def __call__(self, data): {answering}"
    with pytest.raises(ValueError, match=f"{cause}.*gk.connect") as raised:
        gk.load_handler(write("stuck", source))
    assert "form=" not in str(raised.value)
