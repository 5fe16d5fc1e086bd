"""The search of `tune`: what it tries, its budget, and that nothing leaks into its verdict."""

import os
import random
import re
import types

import pandas as pd
import pytest
import tiny
from conftest import sized
from mock_server import serving
from scripted import LABELS, ROWS, answering, answers_shown, tune
from test_own_handler import write

import grugkit as gk
from grugkit.cli import main
from grugkit.tuning import clock as clocks


@pytest.fixture
def parrot(monkeypatch):
    """It repeats the answer of its last shot, or without one guesses a label. Each generation takes a second."""
    clock = types.SimpleNamespace(now=0.0, interrupt_at=None, generations=0)

    def answer(prompt, task):
        if clock.generations == clock.interrupt_at:
            clock.interrupt_at = None
            raise KeyboardInterrupt
        clock.now += 1
        clock.generations += 1
        return [random.Random(prompt).choice(LABELS), *answers_shown(prompt)][-1]

    answering(monkeypatch, answer)
    monkeypatch.setattr(clocks, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_it_says_its_task_first_and_finds_the_shots_that_help(llama, parrot, capsys):
    results = tune(llama, progress=True, store="s.db")
    said = capsys.readouterr().err
    steps = ["Reading", "The task is 'classification', with 3 labels", "Output constraint", "Few-shot", "Verdict"]
    assert sorted(steps, key=said.index) == steps
    assert results.best["nearest_shots"] == 8 and results.baseline["max_new_tokens"] == results.best["max_new_tokens"]
    verdict = results.verdict
    assert (verdict.outcome, verdict.score, verdict.floor, verdict.tried_before) == ("better", 1, 1, 0)
    assert verdict.headline == "No better than no model"
    assert re.search(r"few-shot examples \+0\.\d+ \(8 nearest examples, 3 allowed labels\)", " ".join(results.notes))
    assert set(results.outputs.query("split == 'holdout'")["setting"]) == {0, results.table["setting"][0]}

    reopened = gk.Results.open("s.db")
    assert str(reopened) == str(results) and reopened.report("report.html").exists()
    assert reopened.rescore("macro_f1").verdict.floor == 1
    before = parrot.generations
    assert tune(llama, store="s.db").table.equals(results.table) and parrot.generations == before


def test_a_budget_that_ends_in_the_first_stage_tells_what_did_not_run(model, parrot):
    results = tune(model, minutes=0.1)
    assert "It tried allowed answers." in results.notes
    assert "before these stages were done: instruction, calibration" in results.verdict.sentence


def test_a_length_that_the_user_set_stays(model, parrot):
    assert tune(model).baseline["max_new_tokens"] == 8


@pytest.mark.parametrize(("copies", "runs"), [(1, int(os.environ.get("GRUGKIT_RUNS", sized(2, 4)))), (2, sized(2, 3))])
def test_shuffled_references_and_copied_inputs_give_no_gain(model, parrot, copies, runs):
    """A leak would make every run better, since the parrot repeats the answer of any copy that it is shown."""
    outcomes = []
    for seed in range(runs):
        rng = random.Random(seed)
        rows = [{"input": f"item{seed}x{n} shade{n % 3}", "reference": rng.choice(LABELS)} for n in range(56)]
        if copies == 1:  # a hash may hold out too few
            rows = [row | {"split": "test" if n < 24 else "train"} for n, row in enumerate(rows)]
        rows += [row | {"input": row["input"].upper()} for row in rows] if copies > 1 else []
        outcomes.append(tune(model, rows * copies).verdict.outcome)
    print(f"better in {outcomes.count('better')} of {runs} runs")
    assert outcomes.count("better") <= runs // 20


def test_held_out_references_change_nothing_that_is_tried(model, parrot):
    first = tune(model)
    held_out = set(first.examples.query("split == 'holdout'")["input"])
    other = tune(model, [row | {"reference": "new " * 40} if row["input"] in held_out else row for row in ROWS])
    assert other.table.equals(first.table) and other._run.settings == first._run.settings
    assert other.outputs["output"].equals(first.outputs["output"]) and other.verdict.score == 0


def test_a_budget_is_kept_and_a_larger_one_goes_on(model, parrot):
    rows = [{"input": f"item{n} shade{n % 3}", "reference": LABELS[n % 3]} for n in range(600)]
    scored = []
    of_the_winner = 0  # held-out generations, which are of no use if more time finds another winner
    for minutes in (5, 25):
        start, before = parrot.now, parrot.generations
        results = tune(model, rows, minutes=minutes, store="s.db")
        assert 0.8 < (parrot.now - start) / (60 * minutes) < 1.2 and results.verdict.outcome == "better"
        assert results.work["reused"] >= before - of_the_winner
        of_the_winner = len(results.outputs.query("split == 'holdout' and setting != 0"))
        scored.append(len(results.examples))
        assert results.plot() and f"It scored {scored[-1]} of" in " ".join(results.notes)
    assert scored[1] > 2 * scored[0]


def test_an_interrupt_loses_nothing(model, parrot):
    whole = tune(model)
    total = parrot.generations
    parrot.interrupt_at = total + 70
    with pytest.raises(KeyboardInterrupt, match="70 new generations saved"):
        tune(model, store="s.db")
    assert tune(model, store="s.db").outputs.equals(whole.outputs) and parrot.generations == 2 * total


def test_bounds_hold(model, parrot):
    assert not tune(model, require={"prompt_tokens": "< 60"}).best["nearest_shots"]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS[:15], {}, "tune needs 12 distinct examples"),
        (ROWS[:5] * 20, {}, "tune needs 12 distinct examples"),
        ([{"input": f"q{n}", "tag": "a"} for n in range(60)], {}, "the other columns are: tag.*metric="),
        (ROWS, {"task": "clasification"}, "did you mean"),
        (ROWS, {"minutes": 0}, "minutes must be"),
        (ROWS, {"metric": "rougel"}, "did you mean"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(rows, options, message):
    with pytest.raises(ValueError, match=message):
        tune("./no-model", rows, **options)


def test_it_leaves_out_what_cannot_be_served_and_says_why(model, parrot):
    results = tune(model, target="ollama")
    assert "choices" not in results.table and results.table[["num_beams", "nearest_shots"]].max().tolist() == [1, 0]
    assert "It did not try nearest examples: Ollama does not look up" in " ".join(results.notes)
    odd = [row | {"reference": row["reference"] + "<|end|>"} for row in ROWS]
    assert "not try allowed answers: this tokenizer cannot write" in " ".join(
        tune(model, odd, task="classification").notes
    )
    with pytest.raises(ValueError, match="Ollama cannot serve num_beams"):
        tune(model, target="ollama", baseline={"num_beams": 2})


@pytest.mark.filterwarnings("ignore")
def test_on_a_server_and_without_references():
    with serving() as server:
        remote = gk.connect(server.url, kind="vllm", profile=gk.Profile(defaults={"max_new_tokens": 2}))
        results = tune(remote, [{"input": row["input"]} for row in ROWS[:40]], metric="repetition")
    assert "There are no references" in " ".join(results.notes) and len(results.table) > 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "reference"), [("gpt2", "{} words"), ("llama", '{{"n": {}}}')])
def test_the_command_on_a_real_engine(kind, reference, tmp_path, capsys):
    folder = tiny.save(tmp_path / "m", kind, **({"chat": None} if kind == "gpt2" else {}))
    pd.DataFrame([{"input": f"q{n}", "answer": reference.format(n)} for n in range(40)]).to_csv("d.csv", index=False)
    flags = ["--baseline", "max_new_tokens=10", "--export", "best", "--with-examples", "--checks", "2"]
    assert main(["tune", str(folder), "d.csv", "--out", "run", *flags]) == 0 and main(["check", "run/endpoint"]) == 0
    assert ("stop_strings" if kind == "gpt2" else "json_schema") in pd.read_csv("run/table.csv")


@pytest.mark.filterwarnings("ignore")
def test_a_handler_of_your_own_is_tuned_on_its_decoding():
    results = tune(gk.load_handler(write("top_level")), ROWS[:40])
    assert "It did not try nearest examples: this handler builds its own prompts." in results.notes
    assert 3 in set(results.table["num_beams"]) and results.export("out").exists()
