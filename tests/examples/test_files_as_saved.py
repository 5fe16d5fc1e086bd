"""Fine-tuning files, logs and translation sets in the shapes that people publish. The rows are model-written."""

import gzip
import json
from pathlib import Path

import pandas as pd
import pytest
import tiny
from conftest import serve_elsewhere

import grugkit as gk
from grugkit.cli import main

CALL = {"name": "add", "arguments": {"n": 1}}
CALLED = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
WITH_CALLS = tiny.CHAT.replace(
    "{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %}"
)
ALPACA = {"instruction": "Add.", "input": "1 2", "output": "3", "system": "Be brief.", "history": [["Hi", "Yo"]]}


def sharegpt(*turns):
    return [{"from": who, "value": text} for who, text in turns]


def turns(*pairs):
    return [{"role": role, "content": text} for role, text in pairs]


def saved(rows, form):
    if form == "jsonl":
        Path("d.jsonl").write_text("\n".join(map(json.dumps, rows)))
    elif form == "csv":
        cells = [{k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in row.items()} for row in rows]
        pd.DataFrame(cells).to_csv("d.csv", index=False)
    else:
        pd.DataFrame(rows).to_parquet("d.parquet")
    return f"d.{form}"


def sweep(model, examples, space=(), **profile):
    served = model.with_profile(model.profile.replace(**profile))
    return gk.sweep(served, examples, list(space), metric=tiny.letters, holdout=0, progress=False)


def written(llama, prompt, special=False):
    return tiny.text_of(llama, prompt, special=special, max_new_tokens=8)


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"conversations": sharegpt(("human", "Add."), ("gpt", "3")), "system": "Be brief."}, "<|user|>Add."),
        ({"messages": turns(("user", "Add."), ("assistant", "3")), "System Prompt": "Be brief."}, "<|user|>Add."),
        ({"question": "Add.", "response": "3", "system_prompt": "Be brief."}, "<|user|>Add."),
        (ALPACA, "<|user|>Hi<|end|><|assistant|>Yo<|end|><|user|>Add.\n\n1 2"),
    ],
)
def test_system_and_history_columns_reach_the_prompt_once(row, prompt, form, model, llama):
    results = sweep(model, gk.read_examples(saved([row], form)))
    prompt = f"<bos><|system|>Be brief.<|end|>{prompt}<|end|><|assistant|>"
    assert results.outputs["output"].tolist() == [written(llama, prompt)] and "never sees" not in str(results.notes)


@pytest.mark.parametrize(
    ("profile", "prompt"),
    [
        ({}, "Be brief.\n\nHi\n\nYo\n\nAdd.\n\n1 2"),
        ({"template": "{system}|{instruction}|{input}"}, "Be brief.|Add.|Hi\n\nYo\n\n1 2"),
    ],
)
def test_without_turns_they_reach_it_as_text(profile, prompt, model, llama):
    results = sweep(model, [ALPACA], chat=False, **profile)
    assert results.outputs["output"].tolist() == [written(llama, prompt, special=True)]


def test_a_system_column_that_is_not_used_is_noted(model):
    own = {"messages": turns(("system", "Mine."), ("user", "Hi")), "system": "Theirs."}
    for row in (own, {"question": "Hi", "system": "Linux"}):
        assert "never sees the column 'system'" in str(sweep(model, [row]).notes)


def test_a_shot_brings_no_system_turn(model):
    shot = {"instruction": "Say a.", "output": "a", "system": "Be brief."}
    assert model.generate("Hi", shots=[shot]) == model.generate("Hi", shots=[{"input": "Say a.", "reference": "a"}])


@pytest.mark.parametrize("key", ["from", "role"])
def test_the_roles_of_tool_use(key):
    talk = [("Human", "Add."), ("function_call", json.dumps(CALL)), ("observation", "2"), ("chatgpt", "Two.")]
    spelt = sharegpt(*talk) if key == "from" else turns(*talk)
    table = gk.read_examples([{"conversations": spelt}, {"conversations": spelt[:2]}])
    question = {"role": "user", "content": "Add."}
    assert table["input"].tolist() == [[question, CALLED, {"role": "tool", "content": "2"}], [question]]
    assert table["references"][0] == ["Two."]
    assert gk.score(["Two.", json.dumps(CALL)], table, "tool_call_match")["tool_call_match"].tolist() == [1, 1]


def test_odd_turns_are_named():
    with pytest.raises(ValueError, match="row 1: a function call must be JSON"):
        gk.read_examples([{"conversations": sharegpt(("human", "Add."), ("function_call", "add one"))}])
    with pytest.warns(UserWarning, match="roles 'narrator'"):
        gk.read_examples([{"conversations": sharegpt(("narrator", "Dusk."), ("human", "Hi"))}])


@pytest.mark.parametrize("label", [True, 1, 0, "thumbs_up"])
def test_a_label_beside_a_chat_rates_its_reply(label, model):
    rows = [{"messages": turns(("user", "Add."), ("assistant", "3")), "label": label}]
    with pytest.warns(UserWarning, match="not the column 'label'"):
        table = gk.read_examples(rows)
    assert table.iloc[0].to_dict() == {"id": 0, "input": turns(("user", "Add.")), "references": ["3"], "label": label}
    assert "not the column 'label'" in str(sweep(model, table).notes)
    with pytest.warns(UserWarning, match="stays in the prompt"):
        assert len(gk.read_examples(rows, reference="label")["input"][0]) == 2


def test_a_label_is_the_reference_of_a_chat_without_a_reply(recwarn):
    assert gk.read_examples([{"messages": turns(("user", "Hi")), "label": "greeting"}])["references"][0] == ["greeting"]
    assert not recwarn


@pytest.mark.parametrize("handler", ["full", "plain"])
def test_arguments_written_as_text_reach_the_template_as_an_object(handler, tmp_path):
    folder = tiny.save(tmp_path / "m", chat=WITH_CALLS)
    logged = {"role": "assistant", "content": "", "tool_calls": [{"function": CALL | {"arguments": '{"n": 1}'}}]}
    chat = [*turns(("user", "Add.")), logged, *turns(("tool", "2"))]
    prompt = '<bos><|user|>Add.<|end|><|assistant|>{"n": 1}<|end|><|tool|>2<|end|><|assistant|>'
    model = gk.load(folder, gk.Profile(defaults={"max_new_tokens": 8}))
    assert model.prompt(chat) == prompt
    out = sweep(model, [{"messages": chat}]).export("out", handler=handler)
    assert serve_elsewhere({out: [{"inputs": chat}]})["replies"] == [[[{"generated_text": written(folder, prompt)}]]]
    joining = WITH_CALLS.replace("c.function.arguments | tojson", "'' + c.function.arguments")
    assert model.with_profile(gk.Profile(chat_template=joining)).prompt(chat) == prompt


@pytest.mark.parametrize("column", [0, 1])
def test_quotation_marks_do_not_join_the_rows_of_a_tsv(column):
    rows = [[f"source {n}", f"target {n}"] for n in range(5)]
    rows[1][column] = '"We left, he said.'
    rows[3][column] = 'It rained."'
    Path("d.tsv").write_text("\n".join("\t".join(row) for row in [["source", "target"], *rows]))
    with pytest.warns(UserWarning, match="Lines 3 to 5 are whole rows"):
        table = gk.read_examples("d.tsv")
    assert [[given, reference] for given, (reference,) in zip(table["input"], table["references"], strict=True)] == rows


REQUEST = {"messages": turns(("user", "Hi")), "tools": [{"name": "add"}]}
REPLY = {"choices": [{"message": {"role": "assistant", "content": "Yo"}}]}


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize(
    ("row", "input", "reference"),
    [
        ({"translation": {"en": "Hi", "de": "Yo"}}, "translation.en", "translation.de"),
        ({"request": REQUEST, "response": REPLY}, "request.messages", "response.choices.0.message.content"),
        ({"request": REQUEST, "response": REPLY}, "request.messages[-1].content", "response.choices[0].message"),
        ({"custom_id": "a", "body": REQUEST, "response": {"body": REPLY}}, "body.messages", None),
    ],
)
def test_paths_reach_into_json(row, input, reference, copies, form):
    table = gk.read_examples(saved([row] * copies, form), input=input, reference=reference)
    is_chat = input.endswith("messages")
    assert table["input"].tolist() == [REQUEST["messages"] if is_chat else "Hi"] * copies
    assert table["references"].tolist() == [["Yo"]] * copies
    assert not is_chat or table["tools"][0] == REQUEST["tools"]


def test_a_refusal_names_the_paths():
    rows = [{"request": REQUEST, "reply": REPLY}] * 2
    for options in ({}, {"input": "request.mesages"}, {"input": "request"}):
        with pytest.raises(ValueError, match="request.messages, request.tools"):
            gk.read_examples(saved(rows, "jsonl"), **options)
    with pytest.raises(ValueError, match="reply.choices.0.message"):
        gk.read_examples(rows, input="request.messages", reference="reply.text")


@pytest.mark.parametrize("form", ["jsonl", "csv"])
@pytest.mark.parametrize("reply", [[{"generated_text": "Yo"}], {"generated_text": "Yo"}, [{"summary_text": "Yo"}]])
@pytest.mark.parametrize("nested", [False, True])
def test_a_log_of_an_endpoint(reply, nested, form):
    requests = [{"inputs": f"q{n}", "parameters": {"temperature": 0.5}} for n in range(4)]
    replies = [reply, {"error": "out of memory"}, "Bad Gateway", reply]
    rows = [({"request": a} if nested else a) | {"response": b} for a, b in zip(requests, replies, strict=True)]
    with pytest.warns(UserWarning) as caught:
        table = gk.read_examples(saved(rows, form), input="request.inputs" if nested else None)
    assert table[["id", "input", "references"]].values.tolist() == [[0, "q0", ["Yo"]], [3, "q3", ["Yo"]]]
    said = " ".join(str(warning.message) for warning in caught)
    assert "2 rows of 4 had no reply" in said and "parameters of 4 rows (temperature) are not used" in said


def test_aligned_text_files(llama):
    Path("test.en").write_text('"Hi", I said,\tquietly\r\n\r\n[1]\u2028end\r\n', newline="")
    Path("test.de").write_text("{Hallo}\n\nEnde")
    Path("more.de.gz").write_bytes(gzip.compress("Grüß dich\n\nSchluss\n".encode()))
    table = gk.read_examples("test.en", reference=[Path("test.de"), Path("more.de.gz")])
    assert table["input"].tolist() == ['"Hi", I said,\tquietly', "[1]\u2028end"]
    assert table["references"].tolist() == [["{Hallo}", "Grüß dich"], ["Ende", "Schluss"]]
    arguments = ["--reference", "test.de", "--baseline-only", "--holdout", "0", "--out", "o"]
    assert main(["sweep", str(llama), "test.en", *arguments]) == 0 and len(pd.read_csv("o/outputs.csv")) == 2
    with pytest.raises(ValueError, match=r"reference=Path\('test.de'\)"):
        gk.read_examples("test.en", reference="test.de")
    for text, message in (("Hallo\n", "test.en has 3, test.de has 1"), ("\n\nEnde", "line 1: the reference is empty")):
        Path("test.de").write_text(text)
        with pytest.raises(ValueError, match=message):
            gk.read_examples("test.en", reference=Path("test.de"))
