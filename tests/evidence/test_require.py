"""`require=`. Under `echo`, a setting writes as many tokens as it may, and the baseline 8."""

import json

import pytest

import grugkit as gk

pytestmark = pytest.mark.usefixtures("echo")
LENGTHS = {"max_new_tokens": [2, 4, 12, 16]}


def length(text, example):
    return example["new_tokens"]


def sweep(model, examples, require, space=LENGTHS, metric=length, **options):
    return gk.sweep(model, examples, space, metric=metric, require=require, store="s.db", progress=False, **options)


def exported(results):
    return json.loads((results.export("out") / "handler_config.json").read_text())["profile"]["defaults"]


def test_the_winner_is_the_best_setting_within_the_bounds(model, examples):
    results = sweep(model, examples, {"new_tokens": "<= 12", "cut_off": ["≥ 50%", "< 2"]})
    assert results.table["max_new_tokens"].tolist() == [12, 8, 4, 2, 16]
    assert results.table["meets"].tolist() == [True] * 4 + [False]
    assert (results.verdict.outcome, results.verdict.meets, exported(results)["max_new_tokens"]) == ("better", True, 12)
    assert "On the held-out split it meets new_tokens <= 12" in str(results.verdict)
    assert gk.Results.open("s.db").verdict == results.verdict


def test_a_baseline_that_breaks_a_bound_gives_way_at_a_stated_cost(model, examples):
    results = sweep(model, examples, {"decoded_tokens": "<5"})
    assert results.verdict.required and results.verdict.worse and exported(results)["max_new_tokens"] == 4
    assert "< 5 (it has 8), so export writes the winner, at a cost of 4.000 length" in results.verdict.sentence
    assert "Stay with" not in str(results.verdict)


def test_when_nothing_meets_the_bounds_the_nearest_is_named_and_the_baseline_kept(model, examples):
    results = sweep(model, examples, {"new_tokens": "<= 1"})
    assert results.verdict.outcome == "keep" and exported(results)["max_new_tokens"] == 8
    assert "The nearest (greedy, max_new_tokens 2) breaks new_tokens <= 1 (it has 2)" in results.verdict.sentence


def test_a_bound_that_breaks_only_on_the_held_out_side_is_reported(model, examples):
    held = set(sweep(model, examples, None).outputs.query("split == 'holdout'")["id"])
    risk = gk.Metric(lambda text, example: example["id"] in held, name="risk")
    verdict = sweep(model, examples, {"risk": "< 0.1"}, metric=[length, risk]).verdict
    assert verdict.meets is False and "On the held-out split it breaks risk < 0.1 (it has 1)" in str(verdict)


def test_a_race_goes_back_for_those_dropped_in_favour_of_a_leader_that_breaks_a_bound_late(model, examples):
    early = set(sweep(model, examples, None, race=True).outputs.query("max_new_tokens == 2")["id"])
    risk = gk.Metric(lambda text, example: example["new_tokens"] == 16 and example["id"] not in early, name="risk")
    results = sweep(model, examples, {"risk": "<= 0"}, metric=[length, risk], race=True)
    assert results.best["max_new_tokens"] == 12 and results.table["examples"].min() == len(early) == 16
    assert not results.outputs.duplicated(["id", "setting"]).any()


def test_a_search_is_drawn_to_the_inside_of_the_bounds(model, examples):
    results = sweep(
        model, examples[:8], {"new_tokens": "<= 20"}, {"max_new_tokens": gk.Range(1, 120)}, trials=48, holdout=0
    )
    assert 17 <= results.best["max_new_tokens"] <= 20


@pytest.mark.parametrize(
    ("require", "message"),
    [
        ({"cutoff": "<= 1"}, "did you mean 'cut_off'"),
        ({"think_cut_off": "<= 1"}, "no numeric column"),
        ({"cut_off": 0.05}, "text such as '<= 0.05'"),
        ({"cut_off": "about 1"}, "text such as"),
    ],
)
def test_a_bad_bound_is_refused_before_any_work(model, examples, require, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        sweep(model, examples, require)
    assert not (tmp_path / "s.db").exists()
