"""Every way to a verdict agrees on which examples are the same, which are left out, and whose rows count."""

import json
import random
import re
from pathlib import Path

import pandas as pd
import pytest
import tiny
from conftest import sized
from mock_server import serving

import grugkit as gk
from grugkit.cli import main

ROWS = [{"input": f"question {n}", "reference": "abc", "doc": f"d{n % 40}", "n": n} for n in range(80)]
LONGER = {"max_new_tokens": [12]}


def length(text, row):
    return row["new_tokens"] / 10 + random.Random(f"{row['input']} {text}").gauss(0, 0.05)


def sweep(model, rows=ROWS, space=LONGER, **options):
    """Under `echo` the baseline writes 8 tokens, and longer is better."""
    return gk.sweep(model, rows, space, **{"metric": length, "store": "s.db", "progress": False, **options})


def reopened(results):
    return gk.Results.open("s.db", results.number)


def exported(results):
    return json.loads((results.export("out", overwrite=True, with_examples=True) / "tuning.json").read_text())[
        "evidence"
    ]


@pytest.fixture
def worse_server():
    """It writes half as much as the baseline for any longer setting."""

    def complete(path, body):
        tokens = body["max_tokens"] if body["max_tokens"] <= 8 else 4
        choice = {"message": {"content": "s" * tokens}, "finish_reason": "length"}
        return {"choices": [choice], "usage": {"completion_tokens": tokens}}

    with serving() as server:
        server.complete = complete
        yield gk.connect(server.url, kind="vllm")


@pytest.mark.parametrize(
    "change", [lambda rows: rows[::-1], lambda rows: [{**r, "reference": "z"} for r in rows[:3]] + rows]
)
def test_equal_runs_tie_when_one_input_has_several_references(change, model, echo):
    rows = [{"input": f"q{n}", "reference": text} for n in range(60) for text in ("hhhhhhhh", "other")]
    first, second = (reopened(sweep(model, each, [], metric="exact_match")) for each in (rows, change(rows)))
    for verdict in (gk.compare({"a": first, "b": second}).verdict, first.against(second), second.against(first)):
        assert (verdict.outcome, verdict.gain, verdict.worse) == ("keep", 0, False)
    assert first.against(second).score == 0.5


def test_a_servers_verdict_stands_on_every_road(model, echo, worse_server, capsys):
    today, tuned = sweep(model, space=[], name="today"), sweep(model, name="tuned")
    assert tuned.verdict.outcome == "better" and tuned.confirm(tuned.best, on=worse_server).worse
    comparison = gk.compare({"tuned": reopened(tuned), "today": today})
    assert comparison.verdict.worse and "come from tiny at" in str(comparison.verdict)
    assert exported(comparison)["exported"] == "baseline"
    assert tuned.against(today).worse and "come from tiny at" in str(tuned.against(today))
    main(["compare", "today", "tuned", "--store", "s.db"])
    assert "come from tiny at" in " ".join(capsys.readouterr().out.split())

    again = sweep(model, ROWS[::-1])
    assert again.verdict.gain == pytest.approx(tuned.verdict.gain) and exported(again)["exported"] == "baseline"
    more = sweep(model, ROWS + [{**row, "input": f"new {row['n']}"} for row in ROWS])
    assert more.verdict.outcome == "better" and "sets aside the verdict 'keep'" in str(reopened(more).verdict)
    elsewhere = sweep(model, store=None)
    assert "sets aside that the run 'b'" in str(gk.compare({"a": elsewhere, "b": tuned}).verdict)


def test_with_nothing_held_out_a_loss_on_the_server_still_counts(model, echo, worse_server):
    results = sweep(model, holdout=0)
    verdict = results.confirm(results.best, on=worse_server)
    assert (verdict.outcome, verdict.worse) == ("keep", True) and exported(results)["exported"] == "baseline"


@pytest.mark.parametrize("options", [{}, {"verdict": "simultaneous"}, {"group": "doc"}])
def test_the_shots_of_a_confirmed_setting_are_not_scored(options, model, echo):
    results = sweep(model.with_profile(model.profile.replace(context=2000)), **options)
    judged = results.outputs.query("setting == 0 and split == @results.outputs.split.iloc[-1]")["id"].tolist()
    shots = [ROWS[n] for n in judged[:5]]
    verdict = results.confirm({"shots": shots})
    shown = {
        row["n"] for row in ROWS if row in shots or ("group" in options and row["doc"] in {s["doc"] for s in shots})
    }
    assert set(results.outputs.query("setting == 2")["id"]) == set(judged) - shown
    assert verdict.units == results.verdict.units - (len(shown) // 2 if "group" in options else 5)


def test_listed_shots_are_read_as_examples_are(model, echo):
    pd.DataFrame(ROWS).to_csv("rows.csv", index=False)
    numbered = model.with_profile(model.profile.replace(template="{n}: {input}"))
    shots = [ROWS[1], {**ROWS[2], "n": 2.0}]
    assert set(sweep(numbered, "rows.csv", {"shots": shots}, holdout=0).outputs["id"]) == set(range(80)) - {1, 2}

    alpaca = [{"instruction": f"Do {n}.", "input": f"text {n}" * (n % 2), "output": "done"} for n in range(6)]
    results = sweep(model, alpaca, {"shots": alpaca[:2]}, holdout=0)
    assert set(results.outputs["id"]) == {2, 3, 4, 5}
    config = json.loads((results.export("out", setting=1) / "handler_config.json").read_text())
    assert [shot["input"] for shot in config["profile"]["shots"]] == ["Do 0.", "Do 1.\n\ntext 1"]


def test_the_groups_of_any_run_count(model, echo):
    plain, grouped = sweep(model, space=[], holdout=0), sweep(model, group="doc", holdout=0)
    for verdict in (gk.compare({"a": plain, "b": grouped}).verdict, plain.against(grouped), grouped.against(plain)):
        assert verdict.units == 40 and "40 tuning groups" in str(verdict)


def test_another_first_metric_is_another_try(model, echo):
    other = gk.Metric(length, name="other")
    verdicts = [sweep(model, metric=metric).verdict for metric in (length, length, other, [length, other])]
    assert ["by another metric before" in verdict.sentence for verdict in verdicts] == [False, False, True, True]
    assert not any(verdict.tried_before for verdict in verdicts)


def test_bounds_on_a_parameter_that_is_off_and_on_shots(model, echo):
    results = sweep(model, space={"presence_penalty": [1.5]}, require={"presence_penalty": ">= 1"})
    assert results.table.set_index("setting")["meets"].to_dict() == {0: False, 1: True}
    assert results.verdict.required and "(it has 0)" in str(results.verdict)
    results = sweep(model, space={"shots": {"one": 1, "two": ROWS[:2]}}, require={"shots": "<= 1"})
    assert results.table.set_index("setting")["meets"].to_dict() == {0: True, 1: True, 2: False}
    assert (
        "breaks shots > 5 (it has 2)" in sweep(model, space={"shots": [1, 2]}, require={"shots": "> 5"}).verdict.advice
    )


def test_against_says_what_it_tested_and_which_run_to_ship(model, echo):
    old = sweep(model, space=[], name="t5 (fp32)")
    new = sweep(model, space=[], baseline={"max_new_tokens": 7}, name="t5 (cheap)")
    assert str(new.against(old, margin=0.2)).startswith("No worse: ship t5 (cheap). ")
    assert str(new.against(old, margin=0.05)).startswith("Worse: stay with t5 (fp32). ")
    assert str(old.against(new, margin=0.05)).startswith("Better: ship t5 (fp32). ")
    plain = new.against(old).sentence
    assert plain.endswith("Stay with t5 (fp32).") or "Stay with t5 (fp32). " in plain
    assert "best setting of t5 (cheap) (greedy, max_new_tokens 7)" in plain and "(greedy, max_new_tokens 8)" in plain
    comparison = gk.compare({"new": new, "old": old})
    assert "Baseline: new: greedy, max_new_tokens 7" in comparison.verdict.sentence


def test_a_verdict_lists_the_values_that_a_label_leaves_implied(model, echo):
    results = sweep(model, space={"num_beams": [2], "max_new_tokens": [12]}, baseline={"temperature": 0.7})
    assert "Sets: do_sample=False, num_beams=2, max_new_tokens=12." in results.verdict.sentence


def random_sweep(rng):
    """Rows, some of them copies, and a space and options for them."""
    rows = [
        {"input": f"q{rng.randrange(45)}", "reference": rng.choice("ab"), "doc": f"d{n // 2}", "kind": rng.choice("xy")}
        for n in range(60)
    ]
    group = rng.choice([None, "doc"])
    if group:
        rows = [{**row, "input": f"q{n}"} for n, row in enumerate(rows)]
    space = {"max_new_tokens": [3, 9], **rng.choice([{}, {"temperature": [0.8, 1.5]}])}
    space |= rng.choice([{}, {"template": ["{input}", "{kind}: {input}"]}, {"shots": [0, 2]}, {"shots": [rows[:2]]}])
    options = {
        "group": group,
        "samples": rng.choice([1, 3]),
        "verdict": rng.choice(["holdout", "simultaneous"]),
        "require": rng.choice([None, {"new_tokens": "<= 6"}]),
        "metric": gk.Metric(noisy, lower_is_better=rng.random() < 0.3),
    }
    return rows, space, options


def noisy(text, row):
    return tiny.letters(text, row) + random.Random(f"{text}{row['references']}").random()


def gains_from_outputs(results, rows, split, group):
    """The winner's gain on each example, with its unit, from nothing but `outputs`."""
    outputs = results.outputs.query("split == @split")
    if "on" in outputs and outputs["on"].notna().any():
        outputs = outputs[outputs["on"].notna()]
    scores = outputs.groupby(["id", "setting"])["noisy"].mean().unstack()
    sign = -1 if "lower is better" in repr(results) else 1
    table = pd.DataFrame(rows).assign(gain=sign * (scores[results.table["setting"][0]] - scores[0])).dropna()
    asks_kind = any("{kind}" in str(template) for template in results.table.get("template", []))
    return table.assign(unit=table[group] if group else table["input"] + table["kind"] * int(asks_kind))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(sized(4, 10)))
def test_random_sweeps_agree_with_themselves_and_with_their_outputs(seed, model):
    rng = random.Random(seed)
    rows, space, options = random_sweep(rng)
    shuffled = [{**row, "id": f"r{rng.random()}"} for row in rng.sample(rows, len(rows))]
    results, other = sweep(model, rows, space, **options), sweep(model, shuffled, space, **options)
    assert other.work["tree"] == 0 and other.best == results.best
    if seed % 3 == 0:
        with serving() as server:
            for each in (results, other):
                each.confirm(each.best, on=gk.connect(server.url, kind="vllm"))
    if seed % 2:
        results, other = reopened(results), reopened(other)

    verdict = results.verdict
    assert (other.verdict.outcome, other.verdict.units) == (verdict.outcome, verdict.units)
    assert (other.verdict.gain, *other.verdict.interval) == pytest.approx((verdict.gain, *verdict.interval))
    for tie in (results.against(results), results.against(other)):
        assert (tie.outcome, tie.gain, tie.no_worse) == ("keep", 0, True)
    assert gk.compare({"a": results, "b": other}).verdict.gain == pytest.approx(verdict.gain)

    config = json.loads(
        (results.export("out", setting=len(results.table) - 1, with_examples=True) / "handler_config.json").read_text()
    )
    shown = {shot["input"] for shot in config["profile"].get("shots", [])}
    assert bool(shown) == ("shots" in space) and not shown & {rows[n]["input"] for n in results.outputs["id"]}

    split = "tuning" if options["verdict"] == "simultaneous" else "holdout"
    table = gains_from_outputs(results, rows, split, options["group"])
    units = table.groupby("unit")["gain"].mean()
    assert (verdict.gain, verdict.units) == (pytest.approx(units.mean()), len(units))
    assert f"mean gain {verdict.gain:+.3f}" in results.plot("verdict").axes[1].get_title()
    by_kind = table.groupby(["kind", "unit"])["gain"].mean().groupby("kind").mean()
    assert results.slices("kind").set_index("kind")["gain"].to_dict() == pytest.approx(by_kind.to_dict())
    tuning = gains_from_outputs(results, rows, "tuning", options["group"])["gain"]
    assert results.compare().set_index("id")["gain"].to_dict() == pytest.approx(tuning.to_dict())
    number = r"(?:gains |by )([-+]?\d+\.\d+)"
    browser = results.browse(results.best)
    assert abs(float(re.findall(number, browser.view.value + "by 0.0")[0])) == pytest.approx(
        abs(tuning.max()), abs=1e-3
    )
    if results.best != results.baseline:
        assert f">{round(tuning.max(), 3):g}<" in Path(results.report("r.html")).read_text()
