"""Runs that are rescored, compared or exported again: each can be told apart, and each says what it left out."""

import math
from pathlib import Path

import pytest
import tiny

import grugkit as gk
from grugkit.cli import main

SPACE = {"max_new_tokens": [2, 3]}
ROWS = [{"input": f"q{n}", "user": n // 3, "answer": "x"} for n in range(60)]


def shortest(text, _):
    return -len(text)


def three(text, _):
    return float(len(text) == 3)


def sweep(model, rows=ROWS, space=SPACE, **options):
    return gk.sweep(model, rows, space, **{"metric": shortest, "progress": False, **options})


def test_a_rescored_run_has_a_name_of_its_own(model, echo):
    first = sweep(model, name="X")
    again = [first.rescore(three), first.rescore(three)]
    assert gk.runs()["name"].tolist() == ["X", "X by three", "X by three 2"]
    assert [gk.Results.open(run=name).number for name in gk.runs()["name"]] == [1, 2, 3]
    assert "the best setting of X by three (" in again[0].against(first).sentence
    assert "ship this run" in sweep(model, name="X").against(first, margin=0.1).sentence


@pytest.mark.parametrize("way", ["at once", "reopened", "command"])
def test_the_step_that_an_unjudged_winner_names_works(way, model, llama, echo):
    winning = sweep(model, store=None).outputs["output"]
    reference = next(text for text in winning if len(text) == 3)
    sweep(model, [row | {"answer": reference} for row in ROWS], name="X")
    results = gk.Results.open().rescore("exact_match")
    assert "call results.rescore(model=model) or grugkit rescore --model" in results.verdict.sentence
    assert math.isnan(gk.runs()["gain"][1])
    with pytest.raises(RuntimeError, match=r"results.rescore\(model=model\)"):
        results.confirm(results.best)

    if way == "command":
        assert main(["rescore", "2", "--model", str(llama)]) == 0
    else:
        results = gk.Results.open() if way == "reopened" else results
        assert results.rescore(model=model).verdict == results.verdict
    assert gk.runs()[["name", "outcome", "gain"]].iloc[1:].to_numpy().tolist() == [["X by exact_match", "better", 1]]


def test_a_function_is_remembered_in_the_process_and_asked_for_after_it(model, echo):
    sweep(model)
    results = gk.Results.open().rescore(three)
    with pytest.raises(ValueError, match="pass the metrics again: three"):
        gk.Results.open().rescore(model=model)
    assert results.rescore(model=model).verdict.outcome == "better"


@pytest.mark.parametrize("options", [{}, {"store": None}, {"verdict": "simultaneous"}])
def test_the_same_winner_under_another_metric_is_no_other_candidate(model, echo, options):
    first = sweep(model, **options)
    same = first.rescore(lambda text, _: 1 / len(text)).rescore(gk.Metric(lambda text, _: 2 / len(text), name="two"))
    assert same.best == first.best and same.verdict.tried_before == 0
    assert "other setting" not in same.verdict.sentence and "by another metric before" in same.verdict.sentence
    assert first.rescore(three).verdict.tried_before == ("verdict" not in options)


@pytest.mark.parametrize(
    "options", [{"holdout": 0.5}, {"group": "user"}, {"rows": ROWS[:50]}, {"rows": ROWS[9:], "holdout": 0.6}]
)
def test_a_comparison_says_how_many_examples_it_left_out_and_why(model, echo, options):
    first, second = sweep(model), sweep(model, **options)
    sides = first.examples.merge(second.examples, on="input")
    astride = (sides["split_x"] != sides["split_y"]).sum()
    for verdict in (gk.compare({"a": first, "b": second}).verdict, first.against(second)):
        assert f"leaves out {60 - len(sides) + astride} of 60 examples" in verdict.sentence
        assert (f"{astride} that one run tuned on and another held out" in verdict.sentence) == bool(astride)
        assert (f"{60 - len(sides)} that a run lacks" in verdict.sentence) == (len(sides) < 60)
    assert "leaves out" not in gk.compare({"a": first, "b": first}).verdict.sentence


@pytest.mark.parametrize(
    ("changes", "row"),
    [
        ({"template": "Q: {input}"}, '| template | "{input}" | "Q: {input}" |'),
        ({"system": "Be brief."}, '| system | null | "Be brief." |'),
        ({"shots": [{"input": "secret", "reference": "b"}]}, "| shots | 0 | 1 |"),
        ({"chat": False}, "| chat | null | false |"),
        ({"strip_output": True}, "| strip_output | false | true |"),
    ],
)
def test_the_export_of_a_comparison_shows_how_the_runs_differ(model, echo, changes, row, tmp_path):
    other = gk.load(tiny.save(tmp_path / "other"), model.profile.replace(**changes))
    comparison = gk.compare({"today": sweep(model, space=[]), "new": sweep(other)})
    text = (comparison.export("out") / "TUNING.md").read_text()
    assert row in text and "- Model: other\n" in text and "secret" not in text
    assert f'| model | "{model.identity.label}" | "other" |' in text


@pytest.mark.parametrize(
    ("again", "stay"),
    [({}, True), ({"handler": "full"}, True), ({"generation_config": True}, True), ({"setting": 0}, False)],
)
def test_saved_checks_stay_while_the_export_serves_the_same(model, again, stay, capsys):
    folder = sweep(model, ROWS[:4], holdout=0).export("out", checks=2)
    saved = (folder / "handler_checks.json").read_text()
    for _ in range(2):
        gk.Results.open().export("out", **again)
    assert ("It removed handler_checks.json" in capsys.readouterr().err) != stay
    assert Path("out/handler_checks.json").exists() == stay
    if stay:
        assert (folder / "handler_checks.json").read_text() == saved and main(["check", "out"]) == 0
        gk.Results.open().export("out", setting=0)
        assert not Path("out/handler_checks.json").exists()
