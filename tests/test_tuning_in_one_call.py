"""`tune`: what it reads, what it tries, its budget, and that nothing leaks into its verdict."""

import json
import random
import re
import types

import jsonschema
import pandas as pd
import pytest
import tiny
from mock_server import serving
from test_own_handler import write

import grugkit as gk
from grugkit.backends.local.backend import LocalBackend
from grugkit.cli import main
from grugkit.examples.splits import split
from grugkit.tuning import staged_search
from grugkit.tuning.task import METRICS, read_task

LABELS = ["red", "green", "blue"]
ROWS = [{"input": f"item{n} shade{n % 3}", "reference": LABELS[n % 3]} for n in range(60)]


@pytest.fixture
def parrot(model, monkeypatch):
    """It repeats the answer of its last shot, or without one guesses a label. Each generation takes a second."""
    clock = types.SimpleNamespace(now=0.0, interrupt_at=None, generations=0)

    def run(backend, tasks, on_progress):
        for task in tasks:
            prompt = backend._job(task).prompt.text
            answers = re.findall(r"<\|assistant\|>(\w+)", prompt)
            text = answers[-1] if answers else random.Random(prompt).choice(LABELS)
            if clock.generations == clock.interrupt_at:
                clock.interrupt_at = None
                raise KeyboardInterrupt
            clock.now += 1
            clock.generations += 1
            yield task, [*model.tokenizer.encode(text, add_special_tokens=False), tiny.EOS]
            on_progress(0)

    monkeypatch.setattr(LocalBackend, "run", run)
    monkeypatch.setattr(staged_search, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def tune(model, rows=ROWS, **options):
    return gk.tune(model, rows, **{"progress": False, "store": None, **options})


def task_of(references, **columns):
    rows = [{"input": f"q{n}", "reference": text, **columns} for n, text in enumerate(references)]
    return read_task(split(gk.read_examples(rows), 0, None))


@pytest.mark.parametrize(
    ("references", "metric"),
    [
        (["spam", "ham"] * 9, "exact_match"),
        (["正面", "负面", "中立"] * 6, "exact_match"),
        (["1", "2", "3", "4", "5"] * 4, "exact_match"),
        (["7", "1,250", "-3.5", "3/4"], "number_match"),
        (["Nine and nine.\n#### 18", "Two twos.\n#### 4"], "number_match"),
        (['{"a": 1}', '{"a": 2}'], "json_fields"),
        (["[1]", "[]"], "json_match"),
        (["Paris", "the Seven Years' War", "1756", "six years"], "f1"),
        (["北京", "一九四九年", "中华人民共和国"], "f1"),
        (["กรุงเทพมหานคร", "สงครามเจ็ดปี"], "f1"),
        (
            ["The library will close for six weeks.", "Rain flooded forty shops on the high street."],
            "rougeL",
        ),
        (["图书馆将从周一起关闭六周以便更换屋顶。", "一夜大雨淹没了商业街上的四十家店铺。"], "rougeL"),
    ],
)
def test_the_references_give_the_metric(references, metric):
    assert METRICS[task_of(references).kind] == metric


def test_only_answers_of_one_sentence_may_be_stopped_after_it():
    assert task_of(["It costs 3.5 euros.", "Paris", "北京很大。"]).is_one_sentence
    assert not task_of(["It rained. Shops shut.", "Paris"]).is_one_sentence
    assert not task_of(["1.5", "2"]).is_one_sentence


def test_options_and_tools_give_theirs():
    assert task_of(["0", "1"], choices=["x", "y"]).kind == "options"
    assert task_of(['{"name": "f"}', "No."], tools=[{"name": "f"}]).kind == "tool calls"


def test_the_schema_passes_every_reference_and_holds_none_of_their_texts():
    values = [{"title": f"secret {n}", "score": [1, 2.5, None][n % 3], "tags": ["t"] * (n % 2)} for n in range(12)]
    values[0]["to"] = values[1]["to"] = {"city": "secret"}
    schema = task_of(map(json.dumps, values)).form["json_schema"]
    validator = jsonschema.Draft202012Validator(schema)
    assert all(map(validator.is_valid, values)) and "secret" not in json.dumps(schema)
    assert not any(map(validator.is_valid, [{}, values[2] | {"score": "1"}, values[2] | {"more": 1}, "text"]))


def test_it_says_its_plan_first_and_finds_the_shots_that_help(llama, parrot, capsys):
    results = tune(llama, progress=True, store="s.db")
    said = capsys.readouterr().err
    assert said.index("The references are 3 labels. It ranks by exact_match under max_new_tokens=32") < said.index("%|")
    assert all(re.search(rf"{stage}: .* about .* left", said) for stage in ("Prompt", "Form", "Verdict"))
    assert results.best["nearest_shots"] == 8 and results.baseline["max_new_tokens"] == results.best["max_new_tokens"]
    verdict = results.verdict
    assert (verdict.outcome, verdict.score, verdict.floor, verdict.tried_before) == ("better", 1, 1, 0)
    assert "scores 1.000, and this setting does not beat that" in verdict.sentence
    assert re.search(r"prompt \+0\.\d+ \(8 nearest shots, greedy\); form nothing", " ".join(results.notes))
    assert set(results.outputs.query("split == 'holdout'")["setting"]) == {0, results.table["setting"][0]}

    reopened = gk.Results.open("s.db")
    assert str(reopened) == str(results) and reopened.report("report.html").exists()
    assert reopened.rescore("macro_f1").verdict.floor == 1
    before = parrot.generations
    assert tune(llama, store="s.db").table.equals(results.table) and parrot.generations == before


def test_a_length_that_the_user_set_stays(model, parrot):
    assert tune(model).baseline["max_new_tokens"] == 8


@pytest.mark.parametrize(("copies", "runs"), [(1, 12), (2, 3)])
def test_shuffled_references_and_copied_inputs_give_no_gain(model, parrot, copies, runs):
    """A leak would make every run better, since the parrot repeats the answer of any copy that it is shown."""
    outcomes = []
    for seed in range(runs):
        rng = random.Random(seed)
        rows = [{"input": f"item{seed}x{n} shade{n % 3}", "reference": rng.choice(LABELS)} for n in range(56)]
        rows += [row | {"input": row["input"].upper()} for row in rows] if copies > 1 else []
        outcomes.append(tune(model, rows * copies).verdict.outcome)
    assert outcomes.count("better") <= runs // 10


def test_held_out_references_change_nothing_that_is_tried(model, parrot):
    first = tune(model)
    held_out = set(first.examples.query("split == 'holdout'")["input"])
    other = tune(model, [row | {"reference": "new " * 40} if row["input"] in held_out else row for row in ROWS])
    assert other.table.equals(first.table) and other._run.settings == first._run.settings
    assert other.outputs["output"].equals(first.outputs["output"]) and other.verdict.score == 0


def test_a_budget_is_kept_and_a_larger_one_goes_on(model, parrot):
    rows = [{"input": f"item{n} shade{n % 3}", "reference": LABELS[n % 3]} for n in range(600)]
    scored = []
    for minutes in (2, 10):
        start, before = parrot.now, parrot.generations
        results = tune(model, rows, minutes=minutes, store="s.db")
        assert 0.8 < (parrot.now - start) / (60 * minutes) < 1.2 and results.verdict.outcome == "better"
        assert results.work["reused"] >= before - 20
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
    assert "It does not try nearest shots: Ollama does not look up" in " ".join(results.notes)
    odd = [row | {"reference": row["reference"] + "<|end|>"} for row in ROWS]
    assert "not try the labels as choices: this tokenizer cannot write" in " ".join(tune(model, odd).notes)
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
    assert "It does not try shots: this handler builds its own prompts." in results.notes
    assert 3 in set(results.table["num_beams"]) and results.export("out").exists()
