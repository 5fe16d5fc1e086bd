"""Which of the user's rows reach a prompt or an export."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
import tiny
from scripted import LABELS, ROWS, answering, answers_shown, reference_of, tune

import grugkit as gk
from grugkit.backends.local.backend import LocalBackend
from grugkit.backends.remote.servers import TARGETS
from grugkit.common import files
from grugkit.tasks import TASKS

MARKER = "zqx"
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {}}}]


def private_row(task, rng):
    """All that occurs once holds the marker."""

    def secret():
        return f"{MARKER}{rng.getrandbits(40):x}"

    is_one_off = rng.random() < 1 / 9
    label = secret() if is_one_off else rng.choice(LABELS)
    columns = {
        "classification": {"reference": label},
        "multi_label": {"reference": [label, "grey"]},
        "multiple_choice": {"reference": "A", "choices": [secret(), secret()]},
        "number": {"reference": f"{secret()} so\n#### {rng.randrange(999)}"},
        "json": {"reference": {"name": secret(), "to": {"city": secret()}, **({secret(): 1} if is_one_off else {})}},
        "tool_call": {"reference": json.dumps({"name": "find", "arguments": {"q": secret()}}), "tools": TOOLS},
        "short_answer": {"reference": secret()},
        "text": {"reference": f"Dear {secret()}, your parcel left today."},
    }
    return {"input": secret(), "customer": secret(), **columns[task]}


def marked_files(folder):
    return [file.name for file in Path(folder).rglob("*") if file.is_file() and MARKER.encode() in file.read_bytes()]


@pytest.mark.parametrize("task", TASKS)
def test_no_export_holds_what_occurs_once_unless_it_was_asked_to(model, monkeypatch, task):
    def answer(prompt, asked):
        if asked.setting.keys() & {"choices", "json_schema"} or answers_shown(prompt):
            return reference_of(asked)
        return json.dumps({asked.example["input"]: 1})

    answering(monkeypatch, answer)
    rng = random.Random(task)
    rows = [private_row(task, rng) | {"split": "test" if n < 12 else "train"} for n in range(36)]
    results = tune(model, rows, task=task, baseline={"max_new_tokens": 128})
    exports = 0
    for number in results.table["setting"]:
        setting = results.setting(number)
        if setting["shots"] or setting["nearest_shots"]:
            with pytest.raises(ValueError, match="with_examples=True"):
                results.export("out", setting=number)
            continue
        for target in TARGETS:
            needs_a_handler = setting["num_beams"] > 1 or setting.get("calibrate")
            if target == "handler" or not (needs_a_handler or (target == "ollama" and "choices" in setting)):
                results.export(f"out/{target} {number}", setting=number, target=target)
                exports += 1
    assert exports >= len(TARGETS)
    assert marked_files("out") == []
    assert "pool.json" in marked_files(results.export("asked", setting={"nearest_shots": 1}, with_examples=True))


def test_the_user_is_told_of_a_one_off_reference_and_a_report_without_examples_is_not(model, monkeypatch):
    answering(monkeypatch, lambda _, task: reference_of(task))
    results = tune(
        model,
        [
            *ROWS,
            {
                "input": "item",
                "reference": MARKER,
            },
        ],
        holdout=0,
        minutes=1,
    )
    assert MARKER in str(results.verdict)
    assert MARKER not in results.report("report.html", examples=0).read_text().partition("<h2>Figures")[0]


@pytest.fixture
def needs_examples(model, monkeypatch):
    """A run whose winner looks up examples, and in which the allowed labels alone are right half of the time."""

    def answer(prompt, task):
        if task.setting["nearest_shots"] or (task.setting.get("choices") and task.example["id"] % 2):
            return reference_of(task)
        return "It is"

    answering(monkeypatch, answer)
    return tune(model, [{"input": f"{MARKER}{n} shade{n % 3}", "reference": LABELS[n % 3]} for n in range(90)])


def test_the_best_setting_without_examples_is_named(needs_examples):
    with pytest.raises(ValueError, match=r"needs none is setting=\d+ \(.*3 allowed labels\), which gained \+0\.\d"):
        needs_examples.export("out")


@pytest.mark.parametrize("moves", [0, 3, 7, 8, 9, 10])
def test_the_pool_of_a_killed_export_is_gone_after_one_without(needs_examples, monkeypatch, moves):
    def replace(source, target):
        if len(moved) == moves:
            shutil.copytree("out", "killed")  # as a kill would leave it, with no clean-up
        moved.append(target)
        os.rename(source, target)

    moved = []
    with monkeypatch.context() as patch:
        patch.setattr(files.os, "replace", replace)
        needs_examples.export("out", with_examples=True)
    assert marked_files("killed") == ["pool.json"]
    needs_examples.export("killed", setting=0)
    assert files.files_in(Path("killed")) == files.files_in(needs_examples.export("fresh", setting=0))


def test_tuning_an_export_again_adds_the_new_rows_to_its_pool(llama, needs_examples, monkeypatch):
    folder = needs_examples.export("out", with_examples=True)
    old_pool = json.loads((folder / "pool.json").read_text())
    rows = [{"input": f"fresh{n} tint{n % 3}", "reference": ["pink", "grey", "teal"][n % 3]} for n in range(70)]
    answering(monkeypatch, lambda prompt, _: [*answers_shown(prompt), "red"][-2:][0])
    results = tune(llama, rows, profile=folder)
    assert (results.verdict.baseline_score, results.verdict.score) == (0, 1)
    with pytest.raises(ValueError, match="with_examples=True"):
        results.export("again")
    pool = json.loads((results.export("again", with_examples=True) / "pool.json").read_text())
    assert pool[: len(old_pool)] == old_pool
    held_out = set(results.examples.query("split == 'holdout'")["input"])
    assert {row["input"] for row in pool[len(old_pool) :]} == {row["input"] for row in rows} - held_out
    assert json.loads((results.export("same", setting=0) / "pool.json").read_text()) == old_pool


def test_short_inputs_get_short_prompts_beside_a_few_long_rows(tmp_path, monkeypatch):
    rng = random.Random(0)
    words = [f"w{n}" for n in range(2000)]
    sizes = [8] * 300 + [4000] * 6
    rows = [{"input": " ".join(rng.choices(words, k=size)), "reference": rng.choice(LABELS)} for size in sizes]
    answering(monkeypatch, lambda *_: "red")
    results = tune(gk.load(tiny.save(tmp_path / "m", max_position_embeddings=200_000)), rows)
    assert results.table["nearest_shots"].max() == 8
    assert results.outputs.query("id < 300")["prompt_tokens"].max() < 700


def test_rows_that_are_never_scored_are_not_rendered(model, monkeypatch):
    rendered = set()
    new_job = LocalBackend._new_job

    def noting(backend, task):
        rendered.add(task.example["id"])
        return new_job(backend, task)

    monkeypatch.setattr(LocalBackend, "_new_job", noting)
    answering(monkeypatch, lambda *_: "red")
    results = tune(model, [{"input": f"item{n}", "reference": LABELS[n % 3]} for n in range(5000)], minutes=1e-6)
    assert len(rendered) < 400
    assert "of 5,000 examples. The budget allowed for reading" in " ".join(results.notes)


@pytest.mark.parametrize("shorten", ["end", "middle"])
def test_of_a_huge_input_only_a_little_is_tokenised(model, monkeypatch, shorten):
    model = model.with_profile(model.profile.replace(shorten=shorten, max_input_tokens=104))
    sizes = []
    tokenise = type(model.tokenizer).__call__

    def noting(tokenizer, text, **options):
        sizes.append(len(text))
        return tokenise(tokenizer, text, **options)

    monkeypatch.setattr(type(model.tokenizer), "__call__", noting)
    kept = {"end": "a" * 100, "middle": "a" * 50 + "b" * 50}[shorten]
    assert model.prompt("a" * 750_000 + "b" * 750_000) == f"<bos><|user|>{kept}<|end|><|assistant|>"
    assert sum(sizes) < 50_000
