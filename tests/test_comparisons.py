"""Run against run: `against`, `compare`, `runs`, and the gate."""

import json
import random

import pytest
import tiny
from handling import record_of

import grugkit as gk
from grugkit.cli import main
from grugkit.evidence import stats

EXAMPLES = [{"id": n, "input": f"question {n}", "reference": "abc"} for n in range(100)]


def sweep(model, lengths=(), level=0.0, examples=EXAMPLES, served=8, **options):
    """Under `echo`, a text scores a tenth for each token, with some noise."""

    def worth(text, row):
        return level + row["new_tokens"] / 10 + random.Random(f"{row['id']} {text}").gauss(0, 0.05)

    space, baseline = [{"max_new_tokens": [n]} for n in lengths], {"max_new_tokens": served}
    return gk.sweep(model, examples, space, **{"metric": worth, "store": "s.db", "baseline": baseline, **options})


def reopened(results):
    return gk.Results.open("s.db", results.number)


def test_worse_and_no_worse_from_stored_scores(model, echo):
    old, new = reopened(sweep(model)), reopened(sweep(model, served=7))
    held = [run.outputs.query("split == 'holdout'")["worth"].mean() for run in (new, old)]
    verdict = new.against(old)
    assert (verdict.outcome, verdict.worse, verdict.no_worse) == ("keep", True, False) and "worse" in str(verdict)
    assert verdict.gain == pytest.approx(held[0] - held[1])
    assert new.against(old, margin=0.2).no_worse and not new.against(old, margin=0.1).no_worse
    assert old.against(new).no_worse and not old.against(new).worse
    assert old.against(reopened(sweep(model))).no_worse
    with pytest.raises(ValueError, match="0 or more"):
        new.against(old, margin=-1)


def test_the_examples_that_a_margin_is_said_to_need_do_show_it():
    for differences in ([0.0] * 30, [0.1, -0.1, 0.0] * 10, [1, -1] + [0] * 28):
        needed = stats.groups_for_margin(differences, 0.02)
        enough, fewer = (differences * max(int(needed * share / 30), 1) for share in (1, 0.3))
        assert stats.paired_interval(enough)[0] > -0.02 > stats.paired_interval(fewer)[0]
    assert stats.groups_for_margin([-0.1, 0.0] * 9, 0.02) is None


@pytest.mark.parametrize("live", [True, False])
def test_compare_judges_the_best_of_all_runs_against_the_first_baseline(model, echo, live, tmp_path):
    other = gk.load(tiny.save(tmp_path / "other", seed=1), gk.Profile(template="Say {input}"))
    renumbered = [{**row, "id": row["id"]} for row in reversed(EXAMPLES[10:])]
    runs = {"today": sweep(model, [9]), "new": sweep(other, [12, 3], examples=renumbered, served=2)}
    comparison = gk.compare({name: run if live else reopened(run) for name, run in runs.items()})
    table, verdict = comparison.table, comparison.verdict
    assert list(zip(table["run"], table["max_new_tokens"], strict=True)) == [
        ("new", 12),
        ("today", 9),
        ("today", 8),
        ("new", 2),
    ]
    rows = [
        run.outputs.query(f"split == 'holdout' and id >= 10 and max_new_tokens == {n}")
        for run, n in zip(runs.values(), (8, 12), strict=True)
    ]
    assert verdict.outcome == "better" and verdict.gain == pytest.approx(
        rows[1]["worth"].mean() - rows[0]["worth"].mean()
    )
    config = json.loads((comparison.export("out") / "handler_config.json").read_text())
    assert config["model"]["name"].endswith("other") and config["profile"]["template"] == "Say {input}"
    assert config["profile"]["defaults"]["max_new_tokens"] == 12
    assert record_of("out")["evidence"]["verdict"]["gain"] == verdict.gain
    assert len(comparison.plot().axes[0].get_yticklabels()) == 4 and "new: greedy" in repr(comparison)


def test_a_comparison_that_says_keep_exports_the_first_runs_baseline(model, llama, echo, tmp_path):
    held = set(sweep(model).outputs.query("split == 'holdout'")["id"])

    def lucky(text, row):
        return row["new_tokens"] * (-1 if row["id"] in held else 1)

    other = gk.load(tiny.save(tmp_path / "other", seed=1))
    comparison = gk.compare({"today": sweep(model, [9], metric=lucky), "new": sweep(other, [12], metric=lucky)})
    config = json.loads((comparison.export("out") / "handler_config.json").read_text())
    assert (comparison.best["run"], comparison.verdict.outcome) == ("new", "keep")
    assert (config["model"]["name"], config["profile"]["defaults"]["max_new_tokens"]) == (str(llama), 8)


def test_simultaneous_runs_are_compared_with_all_their_settings(model, echo):
    runs = {name: sweep(model, lengths, verdict="simultaneous") for name, lengths in {"a": [1, 2], "b": [9, 3]}.items()}
    comparison = gk.compare(runs)
    assert len(comparison.table) == 6 and (comparison.verdict.outcome, comparison.verdict.units) == ("better", 100)
    with pytest.raises(ValueError, match="different ways"):
        gk.compare({**runs, "c": sweep(model)})


def test_runs_that_cannot_be_compared(model, echo):
    first = reopened(sweep(model, examples=EXAMPLES[:50]))
    with pytest.raises(ValueError, match="no tuning example in common"):
        gk.compare({"a": first, "b": sweep(model, examples=EXAMPLES[50:])})
    with pytest.raises(ValueError, match="'b' was not scored with worth"):
        gk.compare({"a": first, "b": sweep(model, metric="f1")})
    with pytest.raises(TypeError, match="a dict of names"):
        gk.compare([first, first])
    with pytest.warns(UserWarning, match="different references for 50"):
        first.against(sweep(model, examples=[{**row, "reference": "other"} for row in EXAMPLES]))


def test_runs_lists_a_store(model, echo, capsys):
    made = [sweep(model, [9], name="first"), sweep(model, [2])]
    table = gk.runs("s.db")
    assert table[["number", "settings", "outcome"]].to_numpy().tolist() == [[1, 2, "better"], [2, 2, "keep"]]
    assert table["score"].tolist() == [results.table["worth"][0] for results in made] and table["name"][0] == "first"
    assert main(["runs", "s.db"]) == 0 and "first" in capsys.readouterr().out
    assert main(["runs"]) == 2 and "there is no store" in capsys.readouterr().err


def test_the_gate(model, echo, capsys):
    def gate(old, new, margin):
        code = main(["compare", str(old.number), new._run.options.name, "--margin", margin, "--store", "s.db"])
        return code, " ".join(capsys.readouterr().out.split())

    old = sweep(model, [9])  # which would export 9 tokens
    code, text = gate(old, sweep(model, served=9, examples=EXAMPLES[:5], name="same"), "0")
    assert code == 0 and "same on every shared example" in text
    code, text = gate(old, sweep(model, name="shorter"), "0.02")
    assert code == 1 and text.startswith("Worse: ") and "on 100 shared examples" in text and "flatters" in text
    code, text = gate(old, sweep(model, served=8, level=0.1, name="alike"), "0.02")
    assert code == 0 and text.startswith("No worse")
    code, text = gate(old, sweep(model, [7], served=1, level=0.2, name="tuned"), "0.02")
    assert code == 1 and "held-out examples would do" in text and "--baseline-only" in text
    assert gate(old, sweep(model, [12], holdout=0, name="unchecked"), "0.02")[0] == 1
    assert gate(old, sweep(model, examples=[{"input": "else"}], holdout=0, name="apart"), "0.02")[0] == 2
