"""Which task some references show, and how they are then read and scored."""

import json

import datasets
import jsonschema
import pandas as pd
import pytest
from scripted import ROWS, answering, reference_of, rows_of, tune

import grugkit as gk
from grugkit import tasks
from grugkit.cli import main, parser
from grugkit.examples.splits import split

SETS = [["anger", "joy"], ["joy"], ["fear", "anger"], ["joy", "fear"], ["fear"], ["anger"]] * 10


def task_of(references, name=None, **columns):
    return tasks.task_for(tasks.References(split(gk.read_examples(rows_of(references, **columns)), 0, None)), name)


def score(prediction, source, metric):
    return gk.score([prediction], gk.read_examples(source)[:1], metric)[metric][0]


@pytest.mark.parametrize(
    ("references", "name", "metric"),
    [
        (["spam", "ham"] * 9, "classification", "exact_match"),
        (["正面", "负面", "中立"] * 6, "classification", "exact_match"),
        (list(range(20)) * 3, "classification", "exact_match"),
        ([1, *[2, 3, 4, 5] * 9], "classification", "exact_match"),
        (["0389", "389", "0412"] * 9, "classification", "exact_match"),
        ([f"topic {n}" for n in range(400)] * 2, "classification", "exact_match"),
        ([*"abcabcabc" * 3, "Ann, High St, Leeds", "Bob, High St, Leeds"], "classification", "exact_match"),
        (["7", "1,250", "-3.5", "3/4"], "number", "number_match"),
        (["Nine and nine.\n#### 18", "Two twos.\n#### 4"], "number", "number_match"),
        (['{"a": 1}', '{"a": 2}'], "json", "json_fields"),
        (["{'a': True}", '```json\n{"a": false}\n```'], "json", "json_fields"),
        (["{'a': nan}", "{'a': 1.5}"], "json", "json_fields"),
        (["[1]", "[]"], "json", "json_match"),
        ([[{"kind": "city"}, {"kind": "person"}], []], "json", "json_match"),
        (["Paris", "the Seven Years' War", "1756", "six years"], "short_answer", "f1"),
        (["北京", "一九四九年", "中华人民共和国"], "short_answer", "f1"),
        (["กรุงเทพมหานคร", "สงครามเจ็ดปี"], "short_answer", "f1"),
        (["The library will close for six weeks.", "Rain flooded forty shops on the high street."], "text", "rougeL"),
        (["图书馆将从周一起关闭六周以便更换屋顶。", "一夜大雨淹没了商业街上的四十家店铺。"], "text", "rougeL"),
    ],
)
def test_the_references_show_the_task(references, name, metric):
    task = task_of(references)
    assert (task.name, task.metric) == (name, metric)


def test_options_and_tools_show_theirs():
    assert task_of(["0", "1"], choices=["x", "y"]).name == "multiple_choice"
    assert task_of(['{"name": "f"}', "No."], tools=[{"name": "f"}]).name == "tool_call"


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("banking_intents", "classification"),
        ("snips_ratings", "json"),
        ("svamp", "number"),
        ("xquad_en", "short_answer"),
        ("disfl_questions", "text"),
    ],
)
def test_the_tasks_of_public_sets(public_data, file, name):
    examples = split(gk.read_examples(public_data / f"{file}.jsonl"), 0.3, None)
    assert tasks.task_for(tasks.References(examples), None).name == name


def test_the_command_offers_every_task():
    assert list(parser.TASKS) == list(tasks.TASKS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("spell", [list, ", ".join, json.dumps, repr])
def test_sets_of_labels_fit_two_tasks_and_are_scored_as_sets(model, monkeypatch, spell):
    rows = rows_of(map(spell, SETS))
    with pytest.raises(ValueError, match=r'(?s)task= .*task="multi_label"'):
        tune("./no-model", rows)
    answering(monkeypatch, lambda _, task: ", ".join(reversed(SETS[task.example["id"]])))
    results = tune(model, rows, task="multi_label", baseline={"max_new_tokens": 32})
    assert (results.verdict.metric, results.verdict.score) == ("set_f1", 1)
    assert results.verdict.parts == {"anger": 1, "fear": 1, "joy": 1}
    assert len(task_of(map(spell, SETS), "multi_label").constraint["choices"]) == 3 + 3


def test_part_of_a_set_earns_part_of_the_score():
    scores = gk.score(["anger", "JOY;anger", "fear", "[]"], ["anger, joy", "anger, joy", "joy", "[]"], "set_f1")
    assert scores["set_f1"].tolist() == pytest.approx([2 / 3, 1, 0, 1])


def test_a_metric_settles_what_the_references_leave_open(model, monkeypatch):
    answering(monkeypatch, lambda *_: "joy")
    assert "'multi_label'" in " ".join(tune(model, rows_of(SETS), metric="set_f1").notes)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_a_list_of_records_is_one_answer_and_so_is_an_empty_one(suffix):
    table = pd.DataFrame(rows_of([[{"kind": "city"}, {"kind": "person", "role": "cook"}], []]))
    table.to_json("d.jsonl", orient="records", lines=True)
    table.to_parquet("d.parquet")
    table.to_csv("d.csv", index=False)
    assert score('[{"kind": "city"}, {"kind": "person", "role": "cook"}]', f"d.{suffix}", "json_match") == 1
    assert score('{"kind": "city"}', f"d.{suffix}", "json_match") == 0
    assert gk.read_examples(f"d.{suffix}")["references"][1] == ["[]"]


def test_an_empty_list_among_alternatives_is_still_a_missing_reference():
    with pytest.raises(ValueError, match="row 2: the reference is empty"):
        gk.read_examples(rows_of([["Paris", "in Paris"], [], ["1756"]]))


@pytest.mark.parametrize(
    ("references", "labels"),
    [
        (["Positive", "positive", "POSITIVE", "positive", "bad", "bad"], ["bad", "positive"]),
        ([0.0, 1.0] * 5, ["0", "1"]),
        (["*", "**", "***", "*****"] * 2, ["*", "**", "***", "*****"]),
        (["0389", "389"] * 2, ["0389", "389"]),
        (["250.0", "250.00", "401.9"] * 2, ["250.0", "250.00", "401.9"]),
    ],
)
def test_spellings_of_one_label_are_one_and_other_labels_differ(references, labels):
    assert task_of(references).constraint == {"choices": labels}
    assert gk.score(labels, [labels[0]] * len(labels), "exact_match")["exact_match"].sum() == 1


def test_carelessly_typed_labels_give_the_clean_files_result(model, monkeypatch):
    clean = gk.read_examples("tickets")
    careless = clean.copy()
    logins = [index for index, texts in enumerate(clean["references"]) if texts == ["login"]]
    for index, text in zip(logins, ["Login", "LOGIN", "login.", " login ", "ｌｏｇｉｎ"] * 2, strict=False):
        careless.at[index, "references"] = [text]
    answering(monkeypatch, lambda _, task: reference_of(task) if task.setting.get("choices") else "It is")
    expected, results = tune(model, clean), tune(model, careless)
    assert results.best == expected.best
    assert results.verdict == expected.verdict
    assert "'LOGIN' as 'login'" in " ".join(results.notes)


def test_a_declared_label_is_allowed_and_one_that_is_only_held_out_is_named(model, monkeypatch):
    answering(monkeypatch, lambda _, task: reference_of(task) if task.setting.get("choices") else "It is")
    rows = [row | {"split": "train" if n < 40 else "test"} for n, row in enumerate(ROWS)]
    rows += [{"input": f"other {n}", "reference": "pink", "split": "test"} for n in range(2)]
    results = tune(model, rows)
    assert "Only held-out examples have 'pink'" in results.verdict.sentence
    assert "Only held-out examples have 'pink'" in (results.export("out") / "TUNING.md").read_text()
    declared = datasets.ClassLabel(names=["red", "green", "blue", "pink", "grey"])
    datasets.Dataset.from_list(rows).cast_column("reference", declared).to_parquet("d.parquet")
    assert tune(model, "d.parquet").best["choices"] == sorted(declared.names)


def test_dicts_that_pandas_wrote_are_json_and_a_broken_row_is_named(model, monkeypatch):
    table = pd.DataFrame(rows_of({"n": n, "ok": True, "to": None} for n in range(80)))
    table.to_csv("d.csv", index=False)
    answering(monkeypatch, lambda _, task: json.dumps({"n": task.example["id"], "ok": True, "to": None}))
    assert tune(model, "d.csv", baseline={"max_new_tokens": 64}).verdict.wholly_right == 1
    table.at[41, "reference"] = '{"n": 41, "ok": tr'
    with pytest.raises(ValueError, match='example 41: .*"ok": tr\'.*task='):
        tune("./no-model", table)


def test_the_schema_passes_every_reference_and_holds_none_of_their_texts():
    values = [{"title": f"secret {n}", "score": [1, 2.5, None][n % 3], "tags": ["t"] * (n % 2)} for n in range(12)]
    values[0]["to"] = values[1]["to"] = {"city": "secret"}
    schema = task_of(map(json.dumps, values)).constraint["json_schema"]
    validator = jsonschema.Draft202012Validator(schema)
    assert all(map(validator.is_valid, values))
    assert "secret" not in json.dumps(schema)
    assert not any(map(validator.is_valid, [{}, values[2] | {"score": "1"}, values[2] | {"more": 1}, "text"]))


def test_the_schema_can_write_each_reference_in_its_own_order():
    schema = task_of([dict.fromkeys(keys, 1) for keys in ("abz", "acz") * 2]).constraint["json_schema"]
    assert "".join(schema["properties"]) in ("abcz", "acbz")
    assert schema["required"] == ["a", "z"]


@pytest.mark.parametrize(
    ("prediction", "expected"),
    [('{"a": 1, "b": 2}', 1 / 2), ('{"a": 1, "b": {"c": 2, "d": 3}}', 1 / 3), ('{"a": 1, "b": null}', 1)],
)
def test_fields_that_the_reference_lacks_cost(prediction, expected):
    assert score(prediction, rows_of([{"a": 1}]), "json_fields") == expected


def test_the_nulls_that_pad_a_record_are_not_scored():
    rows = rows_of([{"a": 1}, {"b": 2}])
    pd.DataFrame(rows).to_parquet("d.parquet")
    for source in ("d.parquet", datasets.Dataset.from_list(rows), pd.read_parquet("d.parquet")):
        assert score('{"a": 1}', source, "json_fields") == 1


@pytest.mark.parametrize(
    ("references", "stops"),
    [
        (["Paris.", "six years", "北京很大。"], [".", "。", "\n"]),
        (["4.5 mg", "Paris", "six years", "a pill"], []),
        (["4.5毫克。", "北京。"], ["。", "\n"]),
        (["It rained. Shops shut.\nAll did.", "Paris"], []),
    ],
)
def test_no_stop_that_cuts_a_reference_is_tried(references, stops):
    assert task_of(references, "short_answer").sentence_stops() == stops


@pytest.mark.filterwarnings("ignore")
def test_several_input_columns(model, monkeypatch, capsys):
    answering(monkeypatch, lambda _, task: reference_of(task))
    rows = [{"premise": f"p{n}", "hypothesis": f"h{n % 2}", "label": ["yes", "no"][n % 2]} for n in range(50)]
    pd.DataFrame(rows).to_csv("d.csv", index=False)
    examples = gk.read_examples("d.csv", input=["premise", "hypothesis"])
    assert examples["input"][3] == "premise: p3\nhypothesis: h1"
    assert r'"premise: ...\nhypothesis: ..."' in (tune(model, examples).export("out") / "TUNING.md").read_text()

    template = "{premise}, so {hypothesis}?"
    templated = model.with_profile(model.profile.replace(template=template))
    assert tune(templated, "d.csv").verdict.score == 1
    assert gk.sweep(templated, "d.csv", [], metric="exact_match", progress=False).verdict.score == 1
    for flags in (["--template", template], ["--input", "premise", "--input", "hypothesis"]):
        main(["tune", "./no-model", "d.csv", "--out", "run", "--task", "classification", *flags])
        assert "no-model" in capsys.readouterr().err  # so the file was read
    with pytest.raises(ValueError, match="'hypo' names no single column"):
        gk.read_examples("d.csv", input=["premise", "hypo"])
