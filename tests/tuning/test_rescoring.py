"""`rescore`, with a fresh sweep as its oracle."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
from conftest import ROOT

import grugkit as gk
from grugkit.cli import main

SPACE = {"max_new_tokens": [2, 5, 12], "temperature": [0, 1.0]}


def short(text, example):
    return 1 / (1 + len(text))


def sweep(model, examples, metric, **options):
    return gk.sweep(model, examples, SPACE, metric=metric, progress=False, **options)


def facts(verdict):
    return replace(verdict, tried_before=0, advice="", lines=()).to_dict()


@pytest.mark.parametrize("options", [{}, {"verdict": "simultaneous"}, {"holdout": 0, "samples": 2}])
@pytest.mark.parametrize("reopened", [False, True])
def test_with_the_model_it_equals_a_fresh_sweep(model, llama, examples, options, reopened):
    old = sweep(model, examples, [tiny.letters, "corpus_chrf"], **options)
    table = old.table
    if reopened:
        again = gk.Results.open().rescore([short, "f1"], gk.load(llama, device="cpu"))
    else:
        again = old.rescore([short, "f1"])
    fresh = sweep(model, examples, [short, "f1"], store=None, **options)
    assert again.best != old.best and again.table.equals(fresh.table)
    assert facts(again.verdict) == facts(fresh.verdict) and list(again.outputs) == list(fresh.outputs)
    assert again.verdict.tried_before == ("verdict" not in options)
    assert gk.Results.open().table.equals(fresh.table) and again.number == 2
    assert old.table.equals(table) and gk.Results.open(run=1).table.equals(table)


def test_without_the_model_a_new_winner_waits_to_be_confirmed(model, llama, examples):
    old = sweep(model, examples, tiny.letters)
    model.close()
    again = old.rescore(short)
    assert again.best["max_new_tokens"] == 2 and again.verdict.outcome == "unclear"
    assert "rescore(model=model)" in again.verdict.sentence and again.report("report.html").exists()
    config = json.loads((again.export("out") / "tuning.json").read_text())
    assert config["evidence"]["exported"] == "baseline"
    assert gk.runs()["outcome"].tolist() == [old.verdict.outcome, "unclear"]
    with pytest.raises(ValueError, match="has not run on the held-out"):
        again.against(old)
    assert again.confirm(old.best).gain < 0  # the old winner has its generations

    confirmed = gk.Results.open().rescore(short, gk.load(llama, device="cpu"))
    assert confirmed.verdict.outcome == "better" and confirmed.verdict.tried_before == 1
    assert confirmed.work["tree"] == (confirmed.examples["split"] == "holdout").sum()


def test_the_same_winner_needs_no_model_and_counts_as_another_try(model, examples):
    sweep(model, examples, tiny.letters)
    assert gk.Results.open(run=1).rescore(tiny.letters).verdict.tried_before == 0
    doubled = gk.Results.open(run=1).rescore(gk.Metric(lambda *pair: 2 * tiny.letters(*pair), name="doubled"))
    assert doubled.verdict.gain == pytest.approx(2 * gk.Results.open(run=1).verdict.gain)
    assert "by another metric before" in doubled.verdict.sentence and "Scored again" in doubled.notes[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("release", ["3c735cb", "575cf40"])
def test_every_run_of_a_release_is_ranked_by_a_new_metric(release):
    store = shutil.copy(ROOT / "tests" / "compatibility" / release / "store.sqlite", "s.db")
    for number in gk.runs(store)["number"].tolist():
        old = gk.Results.open(store, number)
        bounded = [gk.Metric(short, name=each.name) for each in old._run.metrics if old._run.requirements]
        again = old.rescore([short, *bounded])
        tuning = old.outputs.query("split == 'tuning'")
        scores = tuning["output"].map(lambda text: short(text, None))
        units = tuning["id"].map({example.id: example.group for example in old._run.examples})
        expected = scores.groupby([tuning["setting"], units]).mean().groupby("setting").mean()
        assert again.table.set_index("setting")["short"].to_dict() == pytest.approx(expected.to_dict())
        assert str(gk.Results.open(store)) == str(again)


def test_what_would_change_the_run_is_refused(model, examples):
    results = sweep(model, examples[:6], [tiny.letters, "f1"], require={"f1": "<= 1"})
    with pytest.raises(ValueError, match="requirement on f1.*list f1"):
        results.rescore(short)
    with pytest.raises(ValueError, match="differs from it in its digest"):
        results.rescore([short, "f1"], gk.load(tiny.save(Path("other"), seed=1), device="cpu"))
    with pytest.raises(ValueError, match="number_match needs a number"):
        results.rescore(["number_match", "f1"])
    assert len(gk.runs()) == 1


def test_a_race_is_noted(model, examples):
    raced = sweep(model, examples, tiny.letters, race=True)
    assert "Its race dropped" in str(raced.rescore(short).notes)


def test_the_examples_merge_with_the_outputs(model, examples):
    results = sweep(model, [{**example, "split": "test"} for example in examples[:9]], "f1")
    table = gk.Results.open().examples
    assert table["topic"].tolist() == [example["topic"] for example in examples[:9]]
    merged = results.outputs.merge(table, on=["id", "split"])
    assert len(merged) == len(results.outputs) and set(merged["own_split"]) == {"test"}


def test_the_command_does_what_the_method_does(llama, examples, capsys):
    Path("rows.json").write_text(json.dumps(examples))
    flags = ["--baseline", "max_new_tokens=8", "--space", "max_new_tokens=1,2,16", "--metric", "corpus_chrf beta=3"]
    assert main(["sweep", str(llama), "rows.json", "--out", "first", *flags]) == 0
    opposite = ["--metric", "corpus_chrf beta=3 lower_is_better=true"]
    capsys.readouterr()
    assert main(["rescore", "first", *opposite]) == 0
    assert "has not run on the" in " ".join(capsys.readouterr().out.split())
    assert main(["rescore", "first", *opposite, "--model", str(llama), "--out", "second", "--handler", "plain"]) == 0
    metric = gk.Metric("corpus_chrf", options={"beta": 3}, lower_is_better=True)
    by_method = gk.Results.open("first/store.sqlite", 1).rescore(metric, gk.load(llama, device="cpu"))
    by_command = gk.Results.open("first/store.sqlite", 3)
    assert by_command.table.equals(by_method.table) and by_command.verdict == by_method.verdict
    assert Path("second/endpoint/TUNING.md").exists() and Path("second/table.csv").exists()
