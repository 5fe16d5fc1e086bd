"""`calibrate`: the choices' likelihoods, the map that is fitted on them, and its confidence."""

import json
import random

import numpy as np
import pytest
import tiny
import torch
from conftest import serve_elsewhere
from handling import features_of, handler, job_for, served

import grugkit as gk
from grugkit.backends.local.backend import LocalBackend
from grugkit.serving.handler_features import calibration

CHOICES = ["a", "ab", "red fox", "Zé"]
SYSTEM = "You answer the questions of people who have come a long way to ask them. Be brief."
QUIET = {"metric": "exact_match", "progress": False}


def rows_of(labels):
    return [{"input": f"item {number} of {label}", "reference": label} for number, label in enumerate(labels)]


def by_the_model(built, prompt, tokens):
    """One plain forward call for one choice."""
    if built.config.is_encoder_decoder:
        forced = [tiny.BOS] if built.config.model_type == "bart" else []
        decoded = torch.tensor([[tiny.PAD, *forced, *tokens]])
        logits = built(input_ids=torch.tensor([prompt]), decoder_input_ids=decoded).logits
    else:
        logits = built(input_ids=torch.tensor([[*prompt, *tokens]])).logits
    steps = logits[0, -len(tokens) - 1 :].log_softmax(-1)
    return (steps[range(len(tokens)), tokens].sum() + steps[-1, [tiny.EOS, tiny.END]].logsumexp(0)).item()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text", "qwen3_5", "lfm2", "granitemoehybrid", "t5", "bart"])
def test_the_likelihoods_are_the_models_own(kind, monkeypatch):
    monkeypatch.setattr(calibration, "MOST_ROWS", 3)
    built, words = tiny.model(kind), tiny.tokenizer()
    serve = handler(built, words, gk.Profile(system=SYSTEM, choices=CHOICES))
    job = job_for(serve, "Which one?")
    tokens = [words.encode(choice, add_special_tokens=False) for choice in job.setting["choices"]]
    expected = [by_the_model(built, job.prompt.ids, each) for each in tokens]
    assert calibration.log_likelihoods(built, words, job) == pytest.approx(expected, abs=2e-3)
    if not built.config.is_encoder_decoder:
        with_prefix = calibration.log_likelihoods(
            built, words, job._replace(prefix_length=70), serve.speedups.prefix_cache
        )
        assert with_prefix == pytest.approx(expected, abs=2e-3)
    assert calibration.cache_is_exact[built] or kind not in ("llama", "gpt2", "t5", "bart")


@pytest.fixture
def biased(monkeypatch):
    """A model that prefers the first choices by far, and gives the right one 2 more, with noise of 1."""

    def run(backend, tasks, on_progress):
        for task in tasks:
            choices = task.setting["choices"]
            if not task.setting.get("calibrate"):
                yield task, [*backend.tokenizer.encode(choices[0], add_special_tokens=False), tiny.EOS]
                continue
            rng = random.Random(task.example["input"])
            right = task.example["input"].split(" of ")[1]
            yield task, [2 * (choice == right) + rng.gauss(-8 * n, 1) for n, choice in enumerate(choices)]

    monkeypatch.setattr(LocalBackend, "run", run)


def calibrated(model, rows, labels, **options):
    return gk.sweep(model, rows, {"calibrate": [True]}, baseline={"choices": labels}, **QUIET | options)


def test_it_takes_the_bias_out_and_its_confidence_is_the_share_that_is_right(model, biased):
    results = calibrated(model, rows_of(list("wxyz") * 250), list("wxyz"), holdout=0.6)
    assert results.verdict.outcome == "better"
    assert results.verdict.score == pytest.approx(0.82, abs=0.05)  # the best that such noise allows
    held_out = results.outputs.query("split == 'holdout' and setting == 1")
    for _, rows in held_out.groupby(held_out["confidence"] > 0.85):
        assert rows["confidence"].mean() == pytest.approx(rows["exact_match"].mean(), abs=0.07)
    assert results.outputs.query("setting == 0")["confidence"].isna().all()

    (axes,) = results.plot("coverage").axes
    shares, scores = axes.lines[0].get_data()
    assert (shares[-1], scores[-1]) == (1, pytest.approx(results.verdict.score))
    assert scores[0] > 0.95
    with pytest.raises(ValueError, match="needs a setting with calibrate=True"):
        results.plot("coverage", setting=0)


def test_shuffled_references_show_no_gain(model, biased):
    labels = list("stuvwxyz")
    gains = []
    outcomes = []
    for seed in range(10):
        rows = rows_of(labels * 10)
        shuffled = random.Random(seed).sample(labels * 10, len(rows))
        rows = [row | {"reference": label} for row, label in zip(rows, shuffled, strict=True)]
        results = calibrated(model, rows, labels, store=None)
        gains.append(results.table.set_index("setting")["exact_match"][1] - 1 / len(labels))
        outcomes.append(results.verdict.outcome)
    assert np.mean(gains) < 0.02  # a map that had seen these rows would gain about 0.3
    assert "better" not in outcomes


def test_150_labels_of_which_one_has_a_single_row(model, biased):
    labels = [f"l{number}" for number in range(150)]
    results = calibrated(model, rows_of([*labels[1:] * 2, labels[0]]), labels, holdout=0)
    assert results.table["exact_match"][0] > 0.15  # the best that such noise allows is 0.28, and chance 0.007


@pytest.mark.parametrize(("kind", "system"), [("llama", SYSTEM), ("qwen3_5", None), ("t5", None)])
@pytest.mark.filterwarnings("ignore:The endpoint's transformers")
def test_an_export_gives_the_sweeps_label_and_confidence_on_every_held_out_row(kind, system, tmp_path):
    reply = {"label": "text", "confidence": "confidence"}
    model = gk.load(tiny.save(tmp_path / "m", kind), gk.Profile(system=system, choices=CHOICES, reply=reply))
    gk.sweep(model, rows_of(CHOICES * 10), {"calibrate": [True]}, **QUIET).confirm(1)
    results = gk.Results.open()
    folder = results.export("out", setting=1)
    rows = results.outputs.query("split == 'holdout' and setting == 1").merge(results.examples, on="id")
    (replies,) = serve_elsewhere({folder: [{"inputs": text} for text in rows["input"]]})["replies"]
    assert [reply[0]["label"] for reply in replies] == rows["output"].tolist()
    assert [reply[0]["confidence"] for reply in replies] == pytest.approx(rows["confidence"].tolist(), abs=1e-4)
    assert "item" not in "".join(file.read_text() for file in folder.glob("*.json"))
    assert "calibration" in features_of(folder)
    assert "weights" not in (folder / "TUNING.md").read_text()

    again = model.with_profile(folder)
    assert again.generate(rows["input"][0]) == rows["output"][0]
    resumed = gk.sweep(again, rows_of(CHOICES * 10), [], **QUIET)
    assert resumed.work["generate"] == 0
    assert served(folder)({"inputs": "Hi", "parameters": {"num_beams": 2}})[0]["confidence"] is None


@pytest.mark.hub
def test_it_serves_the_same_under_the_endpoints_transformers(tmp_path, pinned_transformers):
    jobs, expected = {}, []
    for kind in ("llama", "t5"):
        model = gk.load(tiny.save(tmp_path / kind, kind), gk.Profile(system=SYSTEM, choices=CHOICES))
        results = gk.sweep(model, rows_of(CHOICES * 6), {"calibrate": [True]}, **QUIET)
        results.confirm(1)
        rows = results.outputs.query("split == 'holdout' and setting == 1").merge(results.examples, on="id")
        jobs[results.export(f"out {kind}", setting=1)] = [{"inputs": text} for text in rows["input"]]
        expected.append([[{"generated_text": text}] for text in rows["output"]])
    assert serve_elsewhere(jobs, pinned_transformers)["replies"] == expected


def test_what_cannot_calibrate_says_so(model):
    model = model.with_profile(gk.Profile(defaults={"max_new_tokens": 12}))
    rows = rows_of(CHOICES * 3)
    with pytest.raises(ValueError, match="vLLM cannot serve calibrate"):
        calibrated(model, rows, CHOICES, target="vllm")
    with pytest.raises(ValueError, match="has to be fitted on examples"):
        model.generate("Hi", choices=CHOICES, calibrate=True)
    with pytest.raises(ValueError, match="reference is one of the choices, and none is"):
        calibrated(model, rows, ["x", "y"])
    with pytest.warns(UserWarning, match="calibrate is inactive.*needs choices"):
        results = gk.sweep(model, rows, {"calibrate": [True]}, **QUIET)
    with pytest.raises(ValueError, match=r"call results.confirm\(setting\)"):
        results.export("out", setting={"choices": CHOICES, "calibrate": True})
    results.confirm({"choices": CHOICES, "calibrate": True})
    folder = results.export("out", setting={"choices": CHOICES, "calibrate": True})
    fitted = json.loads((folder / "handler_config.json").read_text())["profile"]["defaults"]["calibrate"]
    assert np.shape(fitted["weights"]) == (4, 4)


def test_tune_calibrates_the_prompt_that_calibrates_best_and_needs_no_example(model, monkeypatch):
    def run(backend, tasks, on_progress):
        for task in tasks:
            if not task.setting.get("calibrate"):
                yield task, [*backend.tokenizer.encode("w", add_special_tokens=False), tiny.EOS]
                continue
            is_telling = task.setting["template"].endswith("- z")
            right = task.example["references"][0]
            yield task, [is_telling * (choice == right) - 8.0 * n for n, choice in enumerate(task.setting["choices"])]

    monkeypatch.setattr(LocalBackend, "run", run)
    results = gk.tune(model, rows_of(list("wxyz") * 20), progress=False)
    assert results.best["calibrate"]
    assert results.verdict.score == 1
    assert "| calibrate | false | true |" in (results.export("out") / "TUNING.md").read_text()
