"""An exported handler gives the sweep's outputs, and nothing else."""

import json
import shutil
import subprocess
import sys

import pytest
import tiny
import torch
from conftest import ROOT, serve_elsewhere
from handling import served
from test_builtin_profiles import TALK

import grugkit as gk
from grugkit.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:The endpoint's transformers", "ignore:.*had to be shortened")
ROWS = [{"input": f"question {n * 37}", "reference": f"secret answer {n}", "topic": n} for n in range(4)]
LENGTH = {"max_new_tokens": 8}
THINKS = {"template": "{input}<t>", "think_tags": ["<t>", "</t>"], "reply": {"answer": "answer"}}
SAMPLES = {"temperature": 1.0, "top_k": 4, "candidates": 4}
SCHEMA = {"json_schema": [{"enum": ["a b", "b", 12, 1]}]}
BUDGET = {"thinking_budget": 3, "min_new_tokens": 50, "max_new_tokens": 60}
# For each: the model, the profile, and the one setting that is swept.
CASES = {
    "text": ({"kind": "t5", "chat": None}, {"template": "Summarize: {input}"}, {"num_beams": 3}),
    "chat with shots": ({}, {"system": "Be brief.", "template": "Q: {input}"}, {"shots": 2, "temperature": 0.9}),
    "text with shots": ({"chat": None}, {"system": "S", "template": "{topic} {x: 1} {{a}} {input}:"}, {"shots": 1}),
    "penalties": ({}, {"stop": ["e", "ab"], "strip_output": True}, {"presence_penalty": 1.5, "frequency_penalty": 1}),
    "rules": ({"kind": "bart", "chat": None}, {}, {"min_new_tokens": 4, "suppress_tokens": [[40, 41]]}),
    "sliding window": ({"kind": "gemma3_text"}, {"chat_options": {"a": 1}}, {"stop_strings": [["a"]]}),
    "soft cap": ({"kind": "gemma2"}, {"attention": "eager"}, {"min_new_tokens": 8}),
    "consensus": ({"kind": "t5", "chat": None}, {}, SAMPLES),
    "vote on numbers": ({}, {"stop": ["e"]}, {**SAMPLES, "select": "vote_number"}),
    "budget": ({"chat": None}, THINKS, BUDGET),
    "schema": ({"kind": "bart", "chat": None}, {}, {**SCHEMA, "presence_penalty": 1}),
    "all three": ({"chat": None}, {**THINKS, "stop": ["z"]}, {**SAMPLES, **SCHEMA, **BUDGET, "select": "vote"}),
    "own generation config": (
        {"generation": {"do_sample": True, "top_k": 3, "min_p": 0.2, "no_repeat_ngram_size": 1}},
        {"use_generation_config": False, "eos_token_id": "tokenizer"},
        {"temperature": 1.3},
    ),
}


def sweep(model, space=(), rows=ROWS, **options):
    return gk.sweep(model, rows, space or [], metric=tiny.letters, holdout=0, progress=False, **options)


def requests_and_outputs(results, rows, number=1):
    outputs = results.outputs.query(f"setting == {number}")
    requests = []
    for row in outputs.itertuples():
        inputs = {"input": rows[row.id]["input"], "topic": rows[row.id].get("topic")}
        if isinstance(inputs["input"], list):
            inputs = inputs["input"]
        seed = int(row.seed) if row.do_sample else None
        requests.append({"inputs": inputs, "parameters": {"seed": seed}})
    return requests, outputs["output"].tolist()


def text_in(reply):
    item = reply[0] if isinstance(reply, list) else reply
    return next(item[key] for key in ("answer", "summary_text", "generated_text") if key in item)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """For each case: its folder, some requests, and what the sweep wrote for them."""
    made = {}
    for name, (model, profile, space) in CASES.items():
        root = tmp_path_factory.mktemp("case")
        loaded = gk.load(tiny.save(root / "model", **model), gk.Profile(defaults=LENGTH, **profile), device="cpu")
        sweep(loaded, space, store=root / "store")
        reopened = gk.Results.open(root / "store")
        made[name] = (
            reopened.export(root / "plain", setting=1, with_examples=True),
            *requests_and_outputs(reopened, ROWS),
        )
        if name in ("consensus", "vote on numbers", "all three"):
            made[f"{name}, full"] = (
                reopened.export(root / "full", setting=1, with_examples=True, handler="full"),
                *made[name][1:],
            )
    return made


def check_outputs_elsewhere(made, python_path=None):
    found = serve_elsewhere({folder: requests for folder, requests, _ in made}, python_path)
    assert [list(map(text_in, replies)) for replies in found["replies"]] == [outputs for _, _, outputs in made]
    return found["transformers"]


def test_it_gives_the_sweeps_outputs_where_grugkit_cannot_be_imported(exports):
    assert check_outputs_elsewhere(exports.values()).startswith("5.")


@pytest.mark.hub
def test_it_gives_them_under_the_endpoints_transformers(exports, pinned_transformers):
    known = [made for name, made in exports.items() if name != "sliding window"]
    assert check_outputs_elsewhere(known, pinned_transformers) == "4.51.3"


def test_an_export_passes_ruff_and_mypy(exports):
    folder, _, _ = exports["all three"]
    config = ROOT / "pyproject.toml"
    for command in (
        ["ruff", "check", "--no-cache", "--config", config, folder],
        ["ruff", "format", "--diff", "--no-cache", "--config", config, folder],
        ["mypy", "--config-file", config, "--follow-imports=skip", folder / "handler.py"],  # torch would take a minute
    ):
        done = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


BAD_INPUTS = [
    None,
    [],
    True,
    [None],
    [[]],
    {},
    {"input": None},
    "x" * 5000,
    ["a"] * 257,
    "\ud800",
    {"messages": "x"},
]
BAD_INPUTS += [[{"role": "user"}], [{"role": "user", "content": [{"type": "image"}]}], [{"role": "user"}, "x"]]
BAD_PARAMETERS = [
    "fast",
    {"temperature": "hot"},
    {"temperature": float("nan")},
    {"temperature": True},
    {"top_p": 1.5},
    {"num_beams": 0},
    {"num_beams": 65},
    {"num_beams": 2.5},
    {"max_new_tokens": 10**10},
    {"max_new_tokens": [3]},
    {"repetition_penalty": 1e-40},
    {"do_sample": "perhaps"},
    {"seed": 2**64},
]


def test_a_bad_request_is_a_value_error_and_changes_no_later_reply(exports):
    folder, requests, outputs = exports["chat with shots"]
    serve = served(folder)
    bad = [None, [], "Hi", {}, *({"inputs": inputs} for inputs in BAD_INPUTS)]
    bad += [{"inputs": "Hi", "parameters": parameters} for parameters in BAD_PARAMETERS]
    for request in bad:
        with pytest.raises(ValueError):
            serve(request)
    with pytest.raises(ValueError, match="top_p must be"):
        serve({"inputs": "Hi", "parameters": {"top_p": "most"}})
    before = torch.get_rng_state()
    assert [text_in(serve(request)) for request in requests] == outputs
    assert torch.equal(torch.get_rng_state(), before)


def test_a_retune_changes_only_the_config_and_leaves_defaults_out_of_it(model, tmp_path):
    results = sweep(model, {"num_beams": 2, "system": "S", "template": "Say {input}"})
    before = results.export(tmp_path / "before", setting=0)
    after = results.export(tmp_path / "after", setting=1)
    assert (before / "handler.py").read_text() == (after / "handler.py").read_text()
    assert list(json.loads((before / "handler_config.json").read_text())["profile"]) == ["defaults"]
    request = {"inputs": "Hi"}
    assert gk.load(model.identity.name, after).generate("Hi") == text_in(served(after)(request))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda config: config["profile"].update(think_tags=["<a>", "</a>"]), "think_tags"),
        (lambda config: config["profile"]["defaults"].update(presence_penalty=1), "presence_penalty"),
        (lambda config: config.update(format_version=3), "not of this handler.py's format"),
        (lambda config: config.update(features={"choices": []}), "needs handler_features/choices.py"),
        (lambda config: config["profile"].update(aliases={"a": "top_k"}), "aliases"),
        (lambda config: config["profile"].update(eos_token_id=5), "eos_token_id"),
        (lambda config: config["profile"].update(tempalte="{input}"), "tempalte"),
    ],
)
def test_it_does_not_start_on_a_config_that_it_has_no_code_for(change, cause, exports, tmp_path):
    folder = shutil.copytree(exports["text"][0], tmp_path / "copy")
    config = json.loads((folder / "handler_config.json").read_text())
    change(config)
    (folder / "handler_config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=cause):
        served(folder)


def test_the_text_for_the_pull_request_holds_no_data_and_comes_with_both_handlers(model, tmp_path):
    results = sweep(model, {"shots": 1, "system": "<b>|*x*", "num_beams": 2})
    folder = results.export(tmp_path / "out", setting=1, with_examples=True)
    text = (folder / "TUNING.md").read_text()
    assert "| num_beams | 1 | 2 |" in text and "| shots | 0 | 1 |" in text
    assert "Metric: letters" in text and f"grugkit {gk.__version__}" in text and "Data: 3 examples" in text
    assert "secret" not in text and "question" not in text
    before, prompt, after = text.split("```")
    assert "<b>" not in before + after
    assert prompt == (
        "text\n<bos><|system|><b>|*x*<|end|><|user|>{example 1: input}<|end|><|assistant|>{example 1: reference}<|end|>"
        "<|user|>{input}<|end|><|assistant|>\n"
    )
    assert "repetition_penalty" not in text
    assert "length_penalty" not in text
    assert (results.export("full", setting=1, with_examples=True, handler="full") / "TUNING.md").read_text() == text


@pytest.mark.parametrize(
    ("profile", "rows"),
    [
        ({"defaults": LENGTH, "max_input_tokens": 10, "shorten": "middle"}, ROWS),
        ({"defaults": {"max_length": 30}}, ROWS),
        ({"defaults": {**LENGTH, "min_length": 22}}, ROWS),
        ({"defaults": {**LENGTH, "watermarking_config": {"bias": 9.0}}}, ROWS),
        ({"defaults": LENGTH, "shots": ROWS[:1]}, [{"input": [TALK[0], *TALK]}]),
    ],
)
def test_it_is_never_refused_for_a_profile(profile, rows, llama):
    results = sweep(gk.load(llama, gk.Profile(**profile)), rows=rows)
    requests, outputs = requests_and_outputs(results, rows, number=0)
    assert [text_in(reply) for reply in map(served(results.export("out")), requests)] == outputs


def test_a_misspelt_handler_is_named(model):
    with pytest.raises(ValueError, match="did you mean 'plain'"):
        sweep(model).export("out", handler="plane")


def test_a_model_in_memory_an_adapter_and_separate_weights(llama, tmp_path):
    import peft

    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(tiny.model(), lora).save_pretrained(tmp_path / "adapter")
    tiny.tokenizer(chat="{{ messages[0].content }}!").save_pretrained(tmp_path / "words")
    on_llama = gk.Profile(defaults=LENGTH, weights=str(llama))
    models = [
        gk.load((tiny.model(seed=4), tiny.tokenizer()), gk.Profile(defaults=LENGTH)),
        gk.load(tmp_path / "adapter", on_llama),
        gk.load(tmp_path / "words", on_llama),
    ]
    made = []
    for model, folder in zip(models, ["memory", "adapter", "elsewhere"], strict=True):
        results = sweep(model, {"num_beams": 2})
        made.append((results.export(tmp_path / folder, setting=1), *requests_and_outputs(results, ROWS)))
    check_outputs_elsewhere(made)
    assert len({tuple(outputs) for _, _, outputs in made}) == 3


def test_the_command_and_a_comparison_export_it(llama, model, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    flags = ["--baseline", "max_new_tokens=6", "--space", "num_beams=2", "--holdout", "0", "--checks", "2"]
    assert main(["sweep", str(llama), "rows.json", "--out", "o", *flags]) == 0
    assert main(["check", "o/endpoint"]) == 0

    other = gk.load(tiny.save(tmp_path / "other", seed=1), model.profile)
    comparison = gk.compare({"today": sweep(model), "other": sweep(other)})
    folder = comparison.export(tmp_path / "both", setting=1)
    assert text_in(served(folder)({"inputs": "Hi"})) == other.generate("Hi")
