import codecs
import csv
import gzip
import io
import json
import random
import warnings
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

import grugkit as gk
from grugkit.examples.reading import bundled_sets

ROWS = [
    ("Café, s'il vous plaît; merci", "007"),
    ('He said "no"\nand left', "NA"),
    ("a\tb | c", "None"),
    ("Price?", "1.50"),
    ("Is it?", "TRUE"),
]
RECORDS = [{"input": text, "reference": reference} for text, reference in ROWS]


def delimited(rows=ROWS, header=("input", "reference"), **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows([header, *rows])
    return buffer.getvalue()


def workbook(*sheets):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        page = book.create_sheet()
        for number, row in enumerate(rows, 1):
            for column, value in enumerate(row, 1):
                cell = page.cell(number, column, value[0] if isinstance(value, tuple) else value)
                cell.number_format = value[1] if isinstance(value, tuple) else cell.number_format
    book.save(buffer)
    return buffer.getvalue()


def extension_of(data):
    start = data if isinstance(data, bytes) else data.encode()
    kinds = {b"PK": ".xlsx", b"\xd0\xcf": ".xls", b"PAR1": ".parquet", b"\x1f\x8b": ".jsonl.gz"}
    kinds |= dict.fromkeys([b"{", b"[", b"```json", codecs.BOM_UTF8 + b"{"], ".json")
    return next((extension for mark, extension in kinds.items() if start.startswith(mark)), ".csv")


def read(data, name=None, **options):
    name = name or f"data{extension_of(data)}"
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return gk.read_examples(name, **options)


def pairs(table):
    return [(text, *references) for text, references in zip(table["input"], table["references"], strict=True)]


JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
TYPED = [(7, "000"), "NA", "None", (1.5, "0.00"), True]
OUTPUT_CONSTRAINTS = {
    "csv": delimited(),
    "tsv": delimited(delimiter="\t"),
    "semicolons": delimited(delimiter=";"),
    "pipes": delimited(delimiter="|"),
    "hint line": "sep=;\r\n" + delimited(delimiter=";"),
    "title and empty rows": "Summary\nMade in May, by us\n,\n\n" + delimited() + ",\n\n",
    "header case": delimited(header=(" INPUT ", "Reference")),
    "usual names": delimited(header=("Question", "answer")),
    "trailing separators": delimited([(*row, "") for row in ROWS], ("input", "reference", "")),
    "pandas index": pd.DataFrame(RECORDS).to_csv(),
    "repeated header": delimited(ROWS[:2]) + delimited(ROWS[2:]),
    "old Mac line ends": delimited(lineterminator="\n").replace("\n", "\r"),
    "bom": delimited().encode("utf-8-sig"),
    "utf-16": delimited(delimiter="\t").encode("utf-16"),
    "utf-16 big-endian, no bom": delimited().encode("utf-16-be"),
    "jsonl": JSONL,
    "jsonl in a code fence": f"```json\n{JSONL}```\n",
    "csv in a code fence": f"```\n{delimited()}```",
    "jsonl from Windows": codecs.BOM_UTF8 + JSONL.replace("\n", "\r\n\r\n").encode(),
    "jsonl with a number": JSONL.replace('"1.50"', "1.50"),
    "jsonl with mixed key case": JSONL.replace('"input"', '"Input"', 1),
    "json": json.dumps(RECORDS, indent=2),
    "json wrapped": json.dumps({"version": 1, "data": RECORDS}),
    "json by column": pd.DataFrame(RECORDS).to_json(),
    "json split": pd.DataFrame(RECORDS).to_json(orient="split"),
    "gzip": gzip.compress(JSONL.encode()),
    "parquet": pd.DataFrame(RECORDS).to_parquet(),
    "xlsx": workbook([("input", "reference"), *ROWS]),
    "xlsx with notes": workbook(
        [("Read me",)], [("Our data",), (), ("", "Input", "Target"), *(("", *row) for row in ROWS)]
    ),
    "xlsx with typed cells": workbook(
        [("input", "reference"), *((text, cell) for (text, _), cell in zip(ROWS, TYPED, strict=True))]
    ),
}


@pytest.mark.parametrize("form", OUTPUT_CONSTRAINTS)
def test_files_as_people_save_them(form):
    assert pairs(read(OUTPUT_CONSTRAINTS[form], f"My data{extension_of(OUTPUT_CONSTRAINTS[form]).upper()}")) == ROWS


@pytest.mark.parametrize(("form", "name"), [("jsonl", "d.csv"), ("csv", "d.json"), ("csv", "d"), ("csv", "d.xlsx")])
def test_a_file_of_another_kind_than_its_name_says_is_refused(form, name):
    with pytest.raises(ValueError, match=f"^{name}: "):
        read(OUTPUT_CONSTRAINTS[form], name)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Café, s’il vous plaît – 5 €"),
        ("cp1250", "Mała dziewczynka kupiła książkę"),
        ("cp1251", "Сегодня утром в городе шёл сильный дождь, и дороги были закрыты"),
        ("cp932", "今日は朝から雨が降っていたので、電車で会社に行きました。"),
    ],
)
def test_a_code_page_is_found_and_reported(encoding, text):
    data = delimited([(text, "x")]).encode(encoding)
    with pytest.warns(UserWarning, match=r"read as [\w-]+\d, which is a guess"):
        assert pairs(read(data)) == [(text, "x")]
    with warnings.catch_warnings(action="error"):
        assert pairs(read(data, encoding=encoding)) == [(text, "x")]


def test_random_tables_survive_every_way_of_saving():
    rng = random.Random(0)
    bits = [*"ab,;\t|\"' \n=$\\{}[]#", "007", "NA", "é", "морь", "北京", "\u2028", "input", "null"]

    def text():
        return "".join(rng.choices(bits, k=rng.randint(0, 6))) + rng.choice("xyz")

    for _ in range(300):
        rows = [(text(), text()) for _ in range(rng.randint(1, 5))]
        dialect = {"delimiter": rng.choice(",;\t|"), "quoting": rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])}
        records = [{"prompt": a, "target": b} for a, b in rows]
        saved = rng.choice(
            [
                delimited(rows, **dialect),
                json.dumps(records),
                "\n".join(json.dumps(r, ensure_ascii=False) for r in records),
            ]
        )
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
        named = "utf-8" if encoding == "utf-8" else None  # unmarked gibberish is open to a guess
        assert pairs(read(saved.encode(encoding), f"d{extension_of(saved)}", encoding=named)) == rows, saved


def test_damaged_utf_8_is_never_read_in_silence():
    data = delimited([("Сегодня утром шёл дождь", "да")] * 2).encode() + b"caf\xe9,x\n"
    with warnings.catch_warnings(action="error"), pytest.raises((UserWarning, ValueError), match="name its encoding="):
        read(data)
    with pytest.raises(ValueError, match="no text in this encoding"):
        read(data, encoding="utf-8")


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_give_a_table_or_a_value_error():
    rng, refused = random.Random(1), 0
    for _ in range(600):
        data = rng.choice(list(OUTPUT_CONSTRAINTS.values()))
        name = f"data{extension_of(data)}"
        data = bytearray(data if isinstance(data, bytes) else data.encode())
        at = rng.randrange(len(data))
        data[at : at + rng.choice([1, 5, 10_000])] = rng.randbytes(rng.randint(0, 3))
        try:
            assert read(bytes(data), name)["input"].map(len).all()
        except ValueError as error:
            assert str(error).startswith(f"{name}: ")
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "no examples"),
        ('{"input": "a"}\n{"input": "b",}', "line 2: not valid JSON"),
        ("a,b\n1,2\n", "input= with one of: a, b"),
        ("prompt,question,answer\n1,2,3\n", "'prompt' or 'question'"),
        ("input,answer,summary\n1,2,3\n", "'answer' or 'summary'"),
        ("prompt,question,output\n1,2,3\n", "'prompt' or 'question'"),
        ('input,reference\n"a\nb",c\nd,e,f\n', "line 4 has 3 cells"),
        ('input,reference\na,b\n"c,d\ne,f\n', "line 3: a quote"),
        ("input,reference\na,b\n,c\n", "line 3: input is empty"),
        ("input,reference\na,b\nc,\n", "line 3: the reference is empty"),
        ("id,input\n1,a\n1,b\n", "line 3: the id '1' is used already, in line 2"),
        ('{"input": "a"}\n{"input": oops}\n', "line 2: not valid JSON"),
        ('[{"input": "a"},\n{"input": "b"}', "never closed"),
        ('{"input": "a", "input": "b"}', "appears twice"),
        ('{"train": [{"input": "a"}], "test": [{"input": "b"}]}', "train, test"),
        (workbook([("input", "reference"), ("a", (45000, "d-mmm"))]), "row 2: reference holds a date"),
        (workbook(*[[("input", "reference"), ("a", "b")]] * 2), "sheet="),
        (b"\xd0\xcf\x11\xe0", "must end in one of"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_file_that_cannot_be_read_names_the_cause(data, message):
    with pytest.raises(ValueError, match=message):
        read(data)


def test_a_chat_file_gives_its_last_turn_as_the_reference():
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    shared = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    for record in ({"messages": turns}, {"conversations": shared}, {"prompt": turns[:1], "completion": turns[1:]}):
        for data in (json.dumps(record), pd.DataFrame([record]).to_parquet()):
            assert read(data).to_dict("records") == [{"id": 0, "input": turns[:1], "references": ["Hello"]}]
    assert pairs(read(pd.DataFrame([{"messages": turns}]).to_csv())) == [(turns[:1], "Hello")]


def test_sources_in_memory_and_named_columns():
    import datasets

    records = [{"q": "a", "one": "x", "two": "y", "topic": 3}]
    expected = [{"id": 0, "input": "a", "references": ["x", "y"], "q": "a", "topic": 3}]
    for source in (records, pd.DataFrame(records), datasets.Dataset.from_list(records)):
        table = gk.read_examples(source, input="Q", reference=["one", "two"])
        assert table.to_dict("records") == gk.read_examples(table).to_dict("records") == expected
    assert read(table.to_csv(index=False))["references"].tolist() == [["x", "y"]]


def test_the_bundled_sets():
    sizes = {name: len(gk.read_examples(name)["input"].map(str).drop_duplicates()) for name in bundled_sets()}
    assert (
        set(sizes) == {"summaries", "tickets", *gk.PROFILES} and sizes["summaries"] >= 80 and min(sizes.values()) >= 60
    )
    grug = gk.read_examples("grug")
    for kind, metric in (("reasoning", "number_match"), ("tool_call", "tool_call_match")):
        rows = grug[grug["kind"] == kind]
        assert len(rows) >= 30 and gk.score(rows["references"].str[0], rows, metric)[metric].all()


def test_the_public_sets_need_no_options(public_data):
    for file in public_data.glob("*.jsonl"):
        records = [json.loads(line) for line in file.read_text().split("\n") if line]
        if "premise" in records[0]:  # its input is two columns
            continue
        table = gk.read_examples(file)
        assert table["input"].tolist() == [record.get("input") or record["messages"] for record in records]
        assert table["references"].tolist() == [
            r["reference"] if isinstance(r["reference"], list) else [r["reference"]] for r in records
        ]
