import json
import os
from pathlib import Path

import pytest
import tiny
import transformers
from conftest import serve_elsewhere
from handling import record_of

import grugkit as gk
from grugkit import cli
from grugkit.backends.own_handler import endpoint

PROMPT = "<bos><|user|>Hi<|end|><|assistant|>"


def sweep(model, examples, space=None, **options):
    return gk.sweep(
        model, examples[:12], space or {"num_beams": [2]}, **{"metric": tiny.letters, "progress": False, **options}
    )


def contents(folder):
    return {str(file.relative_to(folder)): file.is_file() and file.read_bytes() for file in Path(folder).rglob("*")}


def config(folder):
    return json.loads(Path(folder, "handler_config.json").read_text())


def serve(folder, **parameters):
    return endpoint.Endpoint(endpoint.handler_file(folder))({"inputs": "Hi", "parameters": parameters})[0][
        "generated_text"
    ]


def test_exports_give_the_sweeps_outputs_without_grugkit(examples, tmp_path):
    jobs, expected = {}, []
    for kind, setting, where in [
        ("llama", {"temperature": 0.8}, "apart"),
        ("bart", {"num_beams": 3}, "inside"),
        ("gpt2", {"num_beams": 2}, "memory"),
    ]:
        folder = tiny.save(tmp_path / kind, kind)
        source = (tiny.model(kind, seed=4), tiny.tokenizer()) if where == "memory" else folder
        results = sweep(
            gk.load(source, gk.Profile(template="Q: {input}", defaults={"max_new_tokens": 8})),
            examples,
            setting,
            holdout=0,
        )
        out = results.export(folder if where == "inside" else tmp_path / where, setting=setting)
        if where == "inside":  # a repository is deployed somewhere else
            out = out.rename(tmp_path / "moved")
        rows = results.outputs.query("setting == 1").to_dict("records")
        jobs[out] = [
            {"inputs": example["input"], "parameters": {"seed": row["seed"]}}
            for example, row in zip(examples, rows, strict=False)
        ]
        expected.append([[{"generated_text": row["output"]}] for row in rows])
    assert serve_elsewhere(jobs)["replies"] == expected


def test_a_greedy_winner_from_a_sampling_model(examples, tmp_path):
    folder = tiny.save(
        tmp_path / "m", generation={"do_sample": True, "temperature": 1.3, "top_p": 0.8, "typical_p": 0.9}
    )
    results = sweep(gk.load(folder, gk.Profile(defaults={"max_new_tokens": 8})), examples)
    results.export(folder, setting={"num_beams": 1}, generation_config=True, overwrite=True)
    greedy = tiny.text_of(folder, PROMPT, do_sample=False, max_new_tokens=8)
    assert serve(folder) == greedy == tiny.text_of(folder, PROMPT)
    saved = transformers.GenerationConfig.from_pretrained(folder)
    assert (saved.temperature, saved.top_p, saved.eos_token_id) == (0, None, [2, 7])
    sampled = tiny.text_of(folder, PROMPT, 5, do_sample=True, temperature=1.3, top_p=0.8, typical_p=0.9)
    assert serve(folder, do_sample=True, seed=5) == sampled != greedy


def test_a_client_that_asks_for_sampling_gets_the_old_values_and_one_beam(model, examples, llama):
    sweep(model, examples, baseline={"temperature": 1.5, "top_k": 4}).export("out", setting={"num_beams": 3})
    assert serve("out", temperature=2, seed=1) == tiny.text_of(
        llama, PROMPT, 1, do_sample=True, temperature=2.0, top_k=4, max_new_tokens=8
    )


def test_switching_a_default_off_is_exported(model, examples, llama):
    results = sweep(model, examples, baseline={"temperature": 1.0, "min_p": 0.9})
    results.export("out", setting={"min_p": None})
    assert serve("out", seed=1) == tiny.text_of(llama, PROMPT, 1, do_sample=True, max_new_tokens=8)


def test_the_verdict_decides_and_the_config_is_the_next_baseline(model, examples, llama, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    options = {"space": {"max_new_tokens": [12]}, "metric": lambda text, _: len(text)}
    results = sweep(model, examples, **options)
    evidence = record_of(results.export("out"))["evidence"]
    assert (evidence["verdict"]["outcome"], evidence["exported"], evidence["chosen_by"]) == (
        "unclear",
        "baseline",
        "verdict",
    )
    assert "setting=results.best" in capsys.readouterr().err
    evidence = record_of(results.export("out", setting=results.best))["evidence"]
    assert (evidence["exported"], evidence["chosen_by"], evidence["versions"]["transformers"]) == (
        "winner",
        "user override",
        transformers.__version__,
    )
    assert sweep(gk.load(llama, "out/handler_config.json"), examples).baseline == results.best
    evidence = record_of(sweep(model, examples, holdout=0, **options).export("out"))["evidence"]
    assert (evidence["verdict"]["outcome"], evidence["exported"]) == ("unconfirmed", "winner")
    assert not any(b"hf_secret" in file.read_bytes() for file in Path().rglob("*") if file.is_file())
    assert not any(b"question" in data for name, data in contents("out").items() if data and name[-3:] != ".py")


@pytest.mark.parametrize(
    ("name", "after_export"),
    [
        ("handler.py", False),
        ("requirements.txt", False),
        ("handler_config.json", False),
        ("tuning.json", False),
        ("handler.py", True),
    ],
)
def test_other_peoples_files_are_not_overwritten(model, examples, name, after_export):
    results, out = sweep(model, examples), Path("out")
    results.export(out) if after_export else out.mkdir()
    (out / name).write_text("# mine")
    before = contents(out)
    with pytest.raises(FileExistsError, match=name):
        results.export(out)
    assert contents(out) == before
    assert (results.export(out, overwrite=True) / name).read_text() != "# mine"


@pytest.mark.parametrize("failing", [0, 1, 2, 3])
def test_export_is_all_or_nothing(model, examples, monkeypatch, failing):
    results = sweep(model, examples)
    before, replace, calls = contents(results.export("out", checks=1)), os.replace, []

    def flaky(*paths):
        calls.append(paths)
        if len(calls) % (failing + 1) == 0:
            raise OSError("No space left on device")
        replace(*paths)

    monkeypatch.setattr(os, "replace", flaky)
    for folder in ("out", "new/deep"):
        with pytest.raises(OSError, match="No space"):
            results.export(folder, setting={"num_beams": 3}, generation_config=True)
    assert contents("out") == before and not Path("new").exists()


@pytest.mark.parametrize("text", ['{"format_version": 3, "profile": {}}', '{"format_version": 1, "prof', "[]"])
def test_a_newer_or_damaged_config_is_refused_and_left(model, examples, llama, text):
    Path("out").mkdir()
    Path("out/handler_config.json").write_text(text)
    with pytest.raises(ValueError, match="cannot use"):
        gk.load(llama, "out")
    with pytest.raises(FileExistsError, match="left untouched"):
        sweep(model, examples).export("out")
    assert contents("out") == {"handler_config.json": text.encode()}


def test_check_replays_saved_pairs(model, examples, capsys):
    results = sweep(model, examples)
    out = results.export("out", setting={"temperature": 1.0}, checks=3)
    assert cli.main(["check", "out"]) == 0 and "3 of 3" in capsys.readouterr().out
    edited = config(out)
    edited["profile"]["template"] = "Changed: {input}"
    (out / "handler_config.json").write_bytes(json.dumps(edited).encode("utf-16"))
    assert cli.main(["check", "out"]) == 1 and "expected" in capsys.readouterr().out
    assert "handler_checks.json" not in contents(results.export("out"))
    assert cli.main(["check", "out"]) == 0 and "No replies were saved" in capsys.readouterr().out


@pytest.mark.hub
def test_the_command_on_a_real_model_and_real_data(public_data):
    import pandas as pd

    file = public_data / "scitldr.jsonl"
    arguments = [
        "--space",
        "num_beams=1,2",
        "--baseline",
        "temperature=1.0 max_new_tokens=8",
        "--export",
        "best",
    ]
    assert cli.main(["sweep", "google/flan-t5-small", str(file), "--limit", "4", "--out", "run", *arguments]) == 0
    assert len(config("run/endpoint")["model"]["revision"]) == 40
    results, inputs = gk.Results.open("run/store.sqlite"), gk.read_examples(file).set_index("id")["input"]
    rows = results.outputs[results.outputs["setting"] == results.table["setting"][0]].to_dict("records")
    requests = [{"inputs": inputs[row["id"]], "parameters": {"seed": row["seed"]}} for row in rows]
    assert serve_elsewhere({"run/endpoint": requests})["replies"] == [
        [[{"generated_text": row["output"]}] for row in rows]
    ]
    assert len(pd.read_csv("run/table.csv")) == 3
