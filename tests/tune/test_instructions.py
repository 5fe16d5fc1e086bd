"""What `tune` tells the model of the task."""

import json
from pathlib import Path

import pytest
from scripted import ROWS, answering, answers_shown, reference_of, rows_of, tune

import grugkit as gk
from grugkit.cli import main

TEXT = "The road by the river was closed on day {} after heavy rain, and stays so until the water has gone."


def templates_tried(results):
    return {results.setting(number)["template"] for number in results.table["setting"]}


def test_a_model_that_needs_telling_is_told_and_needs_no_example(llama, monkeypatch):
    answering(monkeypatch, lambda prompt, task: reference_of(task) if "blue, green, red" in prompt else "red")
    rows = [{"input": row["input"], "Paint_Colour": row["reference"]} for row in ROWS]
    results = tune(llama, gk.read_examples(rows, reference="Paint_Colour"))
    assert results.verdict.score == 1
    assert "Classify the text by paint colour. Answer with one of: blue, green, red." in results.best["template"]
    assert "paint colour" in str(results.verdict)
    assert "paint colour" in (results.export("out") / "TUNING.md").read_text()


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (rows_of([json.dumps({"city": f"c{n}", "zip": None}) for n in range(60)]), "keys city, zip. Use null"),
        (rows_of([str(n * 37) for n in range(60)]), "step by step"),
        (rows_of([f"name{n}" for n in range(60)]), "in a few words"),
        (
            [{"input": TEXT.format(n), "reference": f"Rain closed the river road on day {n}."} for n in range(60)],
            "Summarize the text. Use about 8 words.",
        ),
        ([{"input": TEXT.format(n), "reference": f"Well, {TEXT.format(n)}"} for n in range(60)], "Rewrite the text"),
    ],
)
def test_each_task_writes_its_own_before_and_after_the_input(rows, words, llama, monkeypatch):
    answering(monkeypatch, lambda *_: "x")
    with_words = [template for template in templates_tried(tune(llama, rows)) if words in template]
    assert {template.startswith("{input}") for template in with_words} == {True, False}


def test_your_own_is_tried_as_written_and_as_the_start_of_others(llama, monkeypatch):
    answering(monkeypatch, lambda prompt, task: reference_of(task) if "Name the {shade}." in prompt else "red")
    results = tune(llama, instruction=["Name the {shade}.", "Guess."])
    assert results.verdict.score == 1
    tried = templates_tried(results)
    assert {"Name the {{shade}}.\n\n{input}", "{input}\n\nGuess."} <= tried
    assert "Guess. Answer with one of: blue, green, red.\n\n{input}" in tried


@pytest.mark.parametrize(
    ("given", "cause"), [("", "a sentence"), ([1], "a sentence"), ("Say {input}", "names {input}")]
)
def test_a_bad_one_is_refused_before_the_model_loads(given, cause):
    with pytest.raises(ValueError, match=cause):
        tune("no/such-model", instruction=given)


def test_the_command_takes_one(llama, monkeypatch):
    answering(monkeypatch, lambda prompt, task: reference_of(task) if "Look hard." in prompt else "red")
    Path("rows.json").write_text(json.dumps(ROWS))
    assert main(["tune", str(llama), "rows.json", "--out", "o", "--instruction", "Look hard."]) == 0
    assert "Look hard." in Path("o/endpoint/handler_config.json").read_text()


def test_a_hand_written_template_keeps_its_fields_and_is_the_baseline(llama, monkeypatch):
    answering(monkeypatch, lambda *_: "red")
    own = "Please tell me what colour this is, given {topic}: {input}\nColour:"
    results = tune(llama, [row | {"topic": "t"} for row in ROWS], profile=gk.Profile(template=own))
    assert results.baseline["template"] == own
    assert all(set(gk.Profile(template=each).fields) == {"topic", "input"} for each in templates_tried(results))


@pytest.mark.parametrize("holds_out", [True, False])
def test_with_a_budget_the_model_proposes_one_which_leaves_only_with_the_examples(holds_out, llama, monkeypatch):
    def answer(prompt, task):
        if "Give only the instruction" in prompt:
            return "As for secret item7."
        is_tuning = task.example["id"] in tuning
        return reference_of(task) if "secret item7" in prompt and (holds_out or is_tuning) else "red"

    tuning = set()
    answering(monkeypatch, answer)
    short = tune(llama)
    assert not any("secret" in template for template in templates_tried(short))
    tuning = set(range(len(ROWS))) - set(short.examples.query("split == 'holdout'")["id"])
    results = tune(llama, minutes=30)
    assert "secret item7" in results.best["template"]
    with pytest.raises(ValueError, match="with_examples=True"):
        results.export("out", setting=results.best)
    folder = results.export("out", setting=results.baseline)
    assert not any("secret" in file.read_text() for file in folder.glob("*.*"))
    assert "secret" not in results.report("report.html", examples=0).read_text()
    assert "secret" in (results.export("out", setting=results.best, with_examples=True) / "TUNING.md").read_text()


def test_fixed_shots_cover_the_labels(llama, monkeypatch):
    labels = ["red"] * 14 + ["green", "blue", "pink", "grey", "teal"] * 2
    shown = []
    answering(
        monkeypatch, lambda prompt, task: (task.setting["shots"] and shown.append(answers_shown(prompt))) or "red"
    )
    tune(llama, rows_of(labels * 5))
    assert {tuple(sorted(answers)) for answers in shown} == {tuple(sorted(set(labels)))}


def test_it_tries_taking_away_a_ban_that_the_baseline_sets(llama, monkeypatch):
    answering(monkeypatch, lambda _, task: "x" if task.setting["no_repeat_ngram_size"] else reference_of(task))
    rows = rows_of([f"name{n}" for n in range(60)])
    results = tune(llama, rows, baseline={"no_repeat_ngram_size": 2})
    assert results.best["no_repeat_ngram_size"] == 0
    assert results.verdict.outcome == "better"
