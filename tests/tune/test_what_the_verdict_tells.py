"""Whether the model is worth using at all, where it fails, what it costs, and what it was compared with."""

import json
import random

import pytest
import tiny
from scripted import LABELS, ROWS, answering, answers_shown, reference_of, rows_of, tune
from sklearn.metrics import recall_score

import grugkit as gk

WORDS = ["rain", "wind", "shop", "road", "bank", "film", "song", "door", "lamp", "tree", "fish", "boat"]


def noise(size, labels=LABELS):
    """Rows whose inputs tell nothing of their labels, so that no baseline without a model does well."""
    rng = random.Random(0)
    return [{"input": f"item {rng.getrandbits(32)}", "reference": rng.choice(labels)} for _ in range(size)]


def right_if_bound(prompt, task):
    return reference_of(task) if task.setting.get("choices") else "It is"


def tuning_text(results, **options):
    return (results.export("out", **options) / "TUNING.md").read_text()


def test_a_clear_gain_is_printed_in_labelled_lines(model, monkeypatch):
    answering(monkeypatch, right_if_bound)
    first, *lines = str(tune(model, noise(90)).verdict).splitlines()
    assert first == "Better: export the winner."
    assert [line[2:13].strip() for line in lines[:5]] == ["winner", "baseline", "no model", "gain", "cost"]
    assert lines[0].split() == ["winner", "3", "allowed", "labels", "1.000"]


@pytest.mark.parametrize("own", [{"max_new_tokens": 512}, {"max_length": 300}])
def test_after_keep_the_export_serves_the_models_own_length(tmp_path, own):
    words = tiny.tokenizer()
    folder = tiny.save(tmp_path / "m", generation=own)
    model = gk.load(folder)
    tiny.scripted(model.model, words, "red")
    model.model.generate = model.model.generate  # which keeps it off the decode tree, whose steps the script miscounts
    results = tune(model, [row | {"split": "test" if n < 10 else "train"} for n, row in enumerate(noise(22))])
    assert results.verdict.outcome == "keep"
    defaults = json.loads((results.export("out") / "handler_config.json").read_text())["profile"]["defaults"]
    assert {name: defaults[name] for name in ("max_new_tokens", "max_length") if name in defaults} == own


def test_a_length_that_nothing_set_is_shown_as_a_change(llama, monkeypatch):
    answering(monkeypatch, lambda _, task: reference_of(task))
    text = tuning_text(tune(llama))
    assert "| max_new_tokens | not set, so 20 | 32 |" in text
    assert "nothing changes" not in text


@pytest.mark.parametrize(("own", "rambling", "best"), [(4, 0, 32), (200, 150, 32), (200, 0, 200)])
def test_another_length_has_to_win(model, monkeypatch, own, rambling, best):
    answering(monkeypatch, lambda _, task: reference_of(task) + " so" * rambling)
    results = tune(model, rows_of(f"answer {n}" for n in range(60)), baseline={"max_new_tokens": own})
    assert (results.baseline["max_new_tokens"], results.best["max_new_tokens"]) == (own, best)


def test_a_label_that_is_never_written_is_named_first(model, monkeypatch):
    answering(monkeypatch, lambda prompt, task: right_if_bound(prompt, task).replace("blue", "red"))
    results = tune(model, noise(300))
    verdict = results.verdict
    assert (verdict.outcome, verdict.never_written) == ("better", ["blue"])
    assert "never writes the label 'blue'" in verdict.advice
    assert "export" not in verdict.advice.lower()
    rows = results.outputs.merge(results.examples).query("split == 'holdout' and setting != 0")
    recalls = recall_score(rows["references"].str[0], rows["output"], labels=LABELS, average=None)
    assert verdict.parts == dict(zip(LABELS, recalls, strict=True))
    assert "| 0.000, never written |" in tuning_text(results)


def test_json_is_scored_by_field_and_by_record(model, monkeypatch):
    answering(monkeypatch, lambda _, task: json.dumps({"n": task.example["id"], "odd": False}))
    results = tune(model, rows_of({"n": n, "odd": bool(n % 2)} for n in range(60)), baseline={"max_new_tokens": 40})
    even = (results.examples.query("split == 'holdout'")["id"] % 2 == 0).mean()
    assert (results.verdict.parts, results.verdict.wholly_right) == ({"n": 1, "odd": even}, even)
    assert "### By field" in tuning_text(results)


def test_a_model_that_scores_below_the_unchanged_input_is_not_advised(model, monkeypatch):
    rng = random.Random(0)
    sentences = [" ".join(rng.choices(WORDS, k=9)) for _ in range(60)]
    rows = [{"input": f"um {text}", "reference": text} for text in sentences]
    answering(monkeypatch, lambda prompt, task: reference_of(task)[:24] if answers_shown(prompt) else "Sure")
    results = tune(model, rows, baseline={"max_new_tokens": 64})
    verdict = results.verdict
    assert (verdict.outcome, verdict.floor_name) == ("better", "the input unchanged")
    assert verdict.floor == pytest.approx(18 / 19)
    assert str(verdict).startswith("No better than no model: the input unchanged")
    assert "export" not in verdict.advice.lower()
    assert "**No better than no model:**" in tuning_text(results, with_examples=True)


@pytest.mark.parametrize("holdout", [0.3, 0])
def test_the_floor_is_at_least_the_commonest_answer_and_is_not_fitted_on_what_it_answers(model, monkeypatch, holdout):
    answering(monkeypatch, right_if_bound)
    results = tune(model, noise(200, ["a", "a", "a", "b", "c", "d"]), holdout=holdout)
    judged = results.examples.query("split == 'holdout'") if holdout else results.examples
    assert (judged["references"].str[0] == "a").mean() <= results.verdict.floor < 0.8


def cost_line(verdict):
    return next(line.text for line in verdict.lines if line.label == "cost")


def test_the_cost_counts_the_prompt_less_what_an_export_caches(model, examples, monkeypatch):
    answering(monkeypatch, lambda prompt, _: "abc" if len(prompt) > 200 else "123456")
    options = {"metric": tiny.letters, "store": None, "progress": False}
    after, before = (
        gk.sweep(model, examples, {"template": [template]}, **options).verdict
        for template in ("{input}" + "x" * 500, "x" * 500 + "{input}")
    )
    assert after.cost == pytest.approx(after.prompt_tokens + 4)
    assert after.cost > 10 * after.baseline_cost
    assert before.cost == pytest.approx(before.prompt_tokens + 4 - 501)  # <bos>, <|user|> and all but the last x
    assert "(501 cached)" in cost_line(before)


def test_a_shorter_prompt_that_decodes_more_is_not_called_cheaper(model, examples, monkeypatch):
    answering(monkeypatch, lambda prompt, _: "a" if "xxx" in prompt else "abcdef")
    options = {"baseline": {"template": "{input}" + "x" * 50}, "store": None, "progress": False}
    results = gk.sweep(model, examples, {"template": ["{input}"]}, metric=tiny.letters, **options)
    assert "×" not in cost_line(results.verdict)
    by_brevity = results.rescore(gk.Metric(tiny.letters, lower_is_better=True))
    assert by_brevity.cheapest(margin=1) == results.baseline


@pytest.mark.parametrize("sign", [1, -1])
def test_the_interval_of_a_gain_stays_within_what_the_metric_can_give(model, monkeypatch, sign):
    answering(monkeypatch, lambda _, task: reference_of(task) if (task.setting["num_beams"] > 1) == (sign > 0) else "")
    results = gk.sweep(model, ROWS[:36], {"num_beams": [2]}, metric="exact_match", store=None, progress=False)
    assert max(results.confirm({"num_beams": 2}).interval, key=abs) == sign


def with_splits(column, *names):
    return [row | {column: names[n // 3 % len(names)]} for n, row in enumerate(ROWS)]


@pytest.mark.parametrize(
    ("column", "names", "holdout", "held_out"),
    [
        ("split", ["train", "validation", "test"], None, "test"),
        ("Subset", ["Train", "Dev"], None, "Dev"),
        ("split", ["train", "validation", "test"], "validation", "validation"),
        ("split", ["2025", "2026"], "2026", "2026"),
    ],
)
def test_the_examples_own_split_is_followed(model, monkeypatch, column, names, holdout, held_out):
    answering(monkeypatch, right_if_bound)
    rows = with_splits(column, *names)
    expected = {n for n, row in enumerate(rows) if row[column] == held_out}
    swept = gk.sweep(model, rows, [], metric="f1", holdout=holdout, store=None, progress=False)
    for results in (swept, tune(model, rows, holdout=holdout)):
        assert set(results.examples.query("split == 'holdout'")["id"]) == expected
        assert "are held out" in " ".join(results.notes)


def test_test_rows_are_tuned_on_only_when_asked_and_that_is_said(model, monkeypatch):
    answering(monkeypatch, right_if_bound)
    assert "test rows of the column 'split'" in " ".join(
        tune(model, with_splits("split", "train", "test"), holdout=0.3).notes
    )
    assert "every row a test row" in " ".join(tune(model, with_splits("split", "test")).notes)
    with pytest.raises(ValueError, match="got 'dev'; it has test, train"):
        tune("./no-model", with_splits("split", "train", "test"), holdout="dev")


@pytest.mark.filterwarnings("ignore:Some inputs hold")
@pytest.mark.parametrize("gap", [None, "\n", " "], ids=["messages", "lines", "one line"])
def test_the_turns_of_a_dialogue_are_one_group(model, monkeypatch, gap):
    rng = random.Random(0)
    rows = []
    for dialogue in range(50):
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        for _ in range(3):
            question, answer = (f"{rng.choice(WORDS)} {rng.getrandbits(20)}" for _ in range(2))
            turns = [*turns, {"role": "user", "content": question}]
            given = gap.join(f"{turn['role'].title()}: {turn['content']}" for turn in turns) if gap else turns
            rows.append({"input": given, "reference": answer, "dialogue": dialogue})
            turns = [*turns, {"role": "assistant", "content": answer}]
    rows.append({"input": "Hi", "reference": "Hello", "dialogue": -1})  # which all of them hold
    answering(monkeypatch, lambda prompt, task: reference_of(task) if reference_of(task) in prompt else "Sure")
    results = tune(model, rows, baseline={"max_new_tokens": 16})
    dialogues = results.outputs.merge(results.examples).query("dialogue >= 0")
    assert set(dialogues["output"]) == {"Sure"}
    assert results.verdict.units == results.examples.query("split == 'holdout'")["dialogue"].nunique()


def test_under_a_corpus_metric_no_setting_is_dropped_early(model, monkeypatch):
    answering(monkeypatch, right_if_bound)
    results = tune(model, metric="macro_f1")
    assert results.table["examples"].nunique() == 1
    assert "dropped no setting early" in " ".join(results.notes)
