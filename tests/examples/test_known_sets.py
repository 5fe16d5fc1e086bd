"""Alpaca, ShareGPT and SQuAD rows, in every format that `datasets` and pandas save."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
import tiny

import grugkit as gk

TALK = [("system", "Be brief."), ("human", 'It\'s "late",\nno?'), ("gpt", "Yes."), ("human", "Время?")]
ROLES = {"system": "system", "human": "user", "gpt": "assistant"}
LONG = "the old capital of the kingdom, which lies on the fjord"  # numpy wraps its lines
# The rows, then their inputs and references.
SETS = {
    "alpaca": (
        [
            {"instruction": "Translate.", "input": "chat, noir", "output": "black cat"},
            {"instruction": "Say hi.", "input": "", "output": "Hi"},
        ],
        ["Translate.\n\nchat, noir", "Say hi."],
        [["black cat"], ["Hi"]],
    ),
    "sharegpt": (
        [
            {"conversations": [{"from": who, "value": text} for who, text in [*TALK[:end], ("gpt", "Ten.")]]}
            for end in (2, 4)
        ],
        [[{"role": ROLES[who], "content": text} for who, text in TALK[:end]] for end in (2, 4)],
        [["Ten."], ["Ten."]],
    ),
    "squad": (
        [
            {
                "context": "c",
                "question": "Where?",
                "answers": {"text": ["Oslo", "it's", LONG], "answer_start": [0, 9, 4]},
            },
            {"context": "d", "question": "When?", "answers": {"text": ["1905"], "answer_start": [3]}},
        ],
        ["Where?", "When?"],
        [["Oslo", "it's", LONG], ["1905"]],
    ),
    "lists": (
        [{"question": "Where?", "answer": ["Oslo", "the capital", LONG]}, {"question": "Who?", "answer": ["I"]}],
        ["Where?", "Who?"],
        [["Oslo", "the capital", LONG], ["I"]],
    ),
    "spans": (
        [{"question": "Where?", "answers": [{"text": text, "answer_start": 1} for text in ("Oslo", "Bergen")]}],
        ["Where?"],
        [["Oslo", "Bergen"]],
    ),
}
# By the name of the file that each writes.
BY_DATASETS = {
    "d.csv": datasets.Dataset.to_csv,
    "lines.json": datasets.Dataset.to_json,
    "d.json": lambda data, name: data.to_json(name, lines=False),
    "d.parquet": datasets.Dataset.to_parquet,
    "folder": datasets.Dataset.save_to_disk,
    "dict folder": lambda data, name: datasets.DatasetDict(test=data).save_to_disk(name),
}
BY_PANDAS = {
    "d.csv": pd.DataFrame.to_csv,
    "d.tsv": lambda frame, name: frame.to_csv(name, sep="\t", index=False),
    "d.csv.gz": lambda frame, name: frame.to_csv(name, index=False),
    "d.jsonl": lambda frame, name: frame.to_json(name, orient="records", lines=True),
    **{
        f"{orient}.json": lambda frame, name: frame.to_json(name, orient=Path(name).stem)
        for orient in ("records", "columns", "index", "split", "table")
    },
    "d.parquet": pd.DataFrame.to_parquet,
    "d.feather": pd.DataFrame.to_feather,
    "d.xlsx": lambda frame, name: frame.to_excel(name, index=False),
}


def read(source, **options):
    table = gk.read_examples(source, **options)
    return table["input"].tolist(), table["references"].tolist()


@pytest.mark.parametrize("form", BY_DATASETS)
@pytest.mark.parametrize("name", SETS)
def test_saved_by_datasets(name, form):
    rows, *expected = SETS[name]
    BY_DATASETS[form](data := datasets.Dataset.from_list(rows), form)
    assert read(form) == read(data) == read(rows) == tuple(expected)


@pytest.mark.parametrize("through_arrow", [False, True])
@pytest.mark.parametrize("form", BY_PANDAS)
@pytest.mark.parametrize("name", SETS)
def test_saved_by_pandas(name, form, through_arrow):
    rows, *expected = SETS[name]
    frame = datasets.Dataset.from_list(rows).to_pandas() if through_arrow else pd.DataFrame(rows)
    BY_PANDAS[form](frame, form)
    assert read(form) == read(frame) == tuple(expected)


@pytest.mark.parametrize("options", [{}, {"input": "instruction"}])
def test_both_of_alpacas_texts_reach_the_prompt_once(model, options):
    examples = gk.read_examples(SETS["alpaca"][0][:1], **options)
    for template, prompt in [
        ("{input}", "Translate.\n\nchat, noir"),
        ("{instruction} | {input}", "Translate. | chat, noir"),
    ]:
        served = model.with_profile(gk.Profile(template=template, defaults={"max_new_tokens": 8}))
        results = gk.sweep(served, examples, [], metric=tiny.letters, holdout=0)
        assert results.outputs["output"].tolist() == [model.generate(prompt)]


def test_squads_nested_file():
    questions = [{"id": "q", "question": "Where?", "answers": [{"text": "Oslo", "answer_start": 3}]}]
    articles = [{"title": "Norway", "paragraphs": [{"context": "In Oslo.", "qas": questions}]}]
    Path("dev.json").write_text(json.dumps({"version": "1.1", "data": articles}))
    row = gk.read_examples("dev.json").iloc[0]
    assert (row["id"], row["input"], row["references"], row["context"]) == ("q", "Where?", ["Oslo"], "In Oslo.")


@pytest.mark.parametrize("form", ["d.parquet", "folder"])
def test_a_class_label_is_its_name(form):
    data = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]})
    BY_DATASETS[form](data := data.cast_column("label", datasets.ClassLabel(names=["bad", "good"])), form)
    assert read(form) == read(data) == (["a", "b"], [["good"], ["bad"]])


@pytest.mark.parametrize(("template", "noted"), [("{input}", True), ("{context} {input}", False)])
def test_a_context_that_the_model_never_sees_is_noted(model, template, noted):
    served = model.with_profile(gk.Profile(template=template, defaults={"max_new_tokens": 2}))
    results = gk.sweep(served, SETS["squad"][0], [], metric=tiny.letters, holdout=0)
    assert ("never sees the column 'context'" in str(results)) == noted


@pytest.mark.parametrize("title", ["Source,team wiki", "Summary,May", "Questions,"])
def test_a_title_row_with_a_known_name_is_not_the_header(title):
    Path("d.csv").write_text(f"{title}\nquestion,answer\nWhy?,Because\n")
    assert read("d.csv") == (["Why?"], [["Because"]])


def test_turkish_in_its_code_page():
    pairs = [
        ("Türkiye'nin başkenti neresidir?", "Başkent Ankara'dır."),
        ("İstanbul hangi iki kıtayı birleştirir?", "Avrupa ile Asya'yı birleştirir."),
        ("Yağmur yağınca ne açılır?", "Şemsiye açılır."),
        ("Öğrenciler sabah nereye gider?", "Çoğu okula gider."),
    ]
    pd.DataFrame(pairs, columns=["question", "answer"]).to_csv("d.csv", index=False, encoding="cp1254")
    with pytest.warns(UserWarning, match="a guess"):
        assert read("d.csv") == ([question for question, _ in pairs], [[answer] for _, answer in pairs])


@pytest.mark.parametrize("column", ["input", "reference", "topic"])
def test_a_lone_surrogate_names_its_row(column):
    rows = [{"input": "a", "reference": "b", "topic": "c"}] * 2
    Path("d.jsonl").write_text("\n".join(map(json.dumps, [rows[0], {**rows[1], column: "cut \ud83d"}])))
    with pytest.raises(ValueError, match="line 2.*half of a character"):
        read("d.jsonl")
