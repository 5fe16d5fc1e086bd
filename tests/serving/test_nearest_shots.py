"""Shots that are looked up for each input, and the consent that their export takes."""

import json
import re
from pathlib import Path

import pytest
import tiny
from conftest import serve_elsewhere

import grugkit as gk

ROWS = [{"input": f"secret{n} kind{n % 4}", "reference": f"answer{n}", "user": n // 3} for n in range(30)]
PLAIN = gk.Profile(template="{input}:", chat=False, defaults={"max_new_tokens": 4})


def sweep(model, space, rows=ROWS, **options):
    return gk.sweep(model, rows, space, metric=tiny.letters, progress=False, **options)


def shown(model, pool, text, most=2, **fields):
    rows = [{"input": each, "reference": f"r{number}"} for number, each in enumerate(pool)]
    prompt = model.with_profile(PLAIN.replace(nearest_shots=most, pool=rows, **fields)).prompt(text)
    return [int(number) for number in re.findall(r": r(\d+)", prompt)]


@pytest.mark.parametrize(
    ("pool", "text", "order"),
    [
        (["my card is lost", "the sky is blue", "a lost dog", "is it so"], "I lost my card", [2, 0]),
        (["the the the", "the cat", "the card", "the end"], "the cards", [0, 2]),
        (["今天天气很好", "我的信用卡丢了", "卡车来了", "你好"], "信用卡找不到", [2, 1]),
        (["วันนี้อากาศดี", "บัตรเครดิตหาย", "บัตรจอดรถ", "สวัสดี"], "ทำบัตรเครดิตใหม่", [2, 1]),
        (["Lost card!", "lost  CARD", "lost dog", "a card", "rain"], "lost card", [1, 0]),
    ],
)
def test_the_nearest_comes_last_and_a_live_request_sees_its_own_copy(model, pool, text, order):
    assert shown(model, pool, text) == order


def test_those_that_do_not_fit_are_left_out_the_farthest_first(model):
    pool = ["aa bb cc", "aa bb", "aa", "zz"]
    assert shown(model, pool, "aa bb cc dd", 3) == [2, 1, 0]
    assert shown(model, pool, "aa bb cc dd", 3, max_input_tokens=40) == [1, 0]
    assert shown(model, pool, "aa bb cc dd", 3, max_input_tokens=30, shorten="end") == [0]


def test_in_a_sweep_a_row_sees_tuning_rows_and_none_of_its_own_group(model, echo, monkeypatch):
    prompts = {}
    read = type(model.backend).read

    def note(backend, task, record):
        if task.setting["nearest_shots"]:
            prompts[task.example["id"]] = backend._job(task).prompt.text
        return read(backend, task, record)

    monkeypatch.setattr(type(model.backend), "read", note)
    results = sweep(model.with_profile(PLAIN), {"nearest_shots": [30]}, group="user")
    results.confirm(1)
    tuning = set(results.examples.query("split == 'tuning'")["id"])
    assert len(prompts) == 30 > len(tuning)
    for number, prompt in prompts.items():
        assert set(map(int, re.findall(r"answer(\d+)", prompt))) == {n for n in tuning if n // 3 != number // 3}


@pytest.mark.parametrize(("kind", "chat"), [("llama", None), ("t5", False)])
def test_the_export_gives_the_sweeps_text_and_is_the_next_baseline(kind, chat, tmp_path):
    model = gk.load(tiny.save(tmp_path / "m", kind), PLAIN.replace(chat=chat), device="cpu")
    sweep(model, {"nearest_shots": [2]}, group="user").confirm(1)
    results = gk.Results.open()
    folder = results.export("out", setting=1, with_examples=True)
    rows = results.outputs.query("setting == 1").merge(results.examples, on=["id", "split"]).query("split != 'tuning'")
    (replies,) = serve_elsewhere({folder: [{"inputs": text} for text in rows["input"]]})["replies"]
    assert [reply[0]["generated_text"] for reply in replies] == rows["output"].tolist() and len(rows) > 5
    assert model.with_profile(folder).generate(rows["input"].iloc[0]) == rows["output"].iloc[0]

    pool = json.loads((folder / "pool.json").read_text())
    assert {row["input"] for row in pool} == set(results.examples.query("split == 'tuning'")["input"])
    assert pool[0].keys() == {"input", "reference", "group"}
    results.export("out", setting=0)
    assert not (folder / "pool.json").exists()


def test_another_pool_is_another_generation(model):
    sweep(model, {"nearest_shots": [1]}, holdout=0)
    changed = [row | {"reference": "other"} for row in ROWS]
    assert sweep(model, {"nearest_shots": [1]}, changed, holdout=0).work["tree"] == 30


@pytest.mark.parametrize(
    ("space", "rows", "target"),
    [({"nearest_shots": [2]}, 30, None), ({"shots": [2]}, 2, None), ({"shots": [2]}, 2, "vllm")],
)
def test_no_row_that_was_picked_leaves_without_the_word(model, echo, space, rows, target):
    results = sweep(model, space, holdout=0)
    with pytest.raises(ValueError, match=rf"needs {rows} of your examples.*with_examples=True.*setting=0 \("):
        results.export("out", setting=1, target=target)
    assert not Path("out").exists()
    files = results.export("out", setting=0, target=target).rglob("*.*")
    assert not any(re.search(r"secret\d|answer\d", file.read_text()) for file in files)
    files = results.export("out", setting=1, target=target, with_examples=True).rglob("*.*")
    holders = {file.name for file in files if re.search(r"secret\d", file.read_text())}
    assert holders and "TUNING.md" not in holders


def test_what_cannot_look_up_shots_says_so(model):
    with pytest.raises(ValueError, match="vLLM does not look up examples"):
        sweep(model, {"nearest_shots": [2]}, target="vllm")
    with pytest.raises(ValueError, match="give the profile a pool"):
        model.generate("Hi", nearest_shots=2)
    with pytest.raises(ValueError, match="no tuning example has a reference"):
        sweep(model, {"nearest_shots": [2]}, [{"input": "a"}, {"input": "b"}], holdout=0)
