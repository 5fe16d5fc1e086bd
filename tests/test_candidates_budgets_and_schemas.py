"""Candidates, thinking budgets and schemas, wherever a setting goes."""

import json
import shutil
from pathlib import Path

import jsonschema
import pydantic
import pytest
import tiny
import transformers as hf
from handlers import HANDLERS, HEAD
from measuring import EXTRACT, RATING, SMOL
from mock_server import serving
from rouge_score.rouge_scorer import RougeScorer

import grugkit as gk
from grugkit.backends.own_handler.endpoint import Endpoint
from grugkit.cli import main
from grugkit.metrics.text import exact_match
from grugkit.serving.handler_features.best_of import select as select_by

pytestmark = pytest.mark.filterwarnings("ignore:The endpoint's transformers", "ignore:.*outputs are empty")
THINKS = gk.Profile(
    template="{input}<t>",
    chat=False,
    think_tags=["<t>", "</t>"],
    thinking_message=" So:",
    reply={"answer": "answer", "think": "think"},
    defaults={"max_new_tokens": 32, "min_new_tokens": 20},
)
FLAG = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}
ALL_THREE = {"temperature": [1.0], "candidates": [1, 3], "thinking_budget": [None, 4], "json_schema": [None, FLAG]}


def sweep(model, examples, space, **options):
    return gk.sweep(model, examples, space, **{"metric": tiny.letters, "progress": False, "holdout": 0, **options})


def consensus(texts):
    scorer = RougeScorer(["rouge1"])
    return max(texts, key=lambda text: round(sum(scorer.score(text, other)["rouge1"].fmeasure for other in texts), 9))


def vote(texts):
    texts = [text for text in texts if text.strip()] or texts
    return max(texts, key=lambda text: sum(exact_match(text, other) for other in texts))


@pytest.mark.parametrize(
    ("rule", "answers", "number", "share"),
    [
        ("consensus", ["a b", "b c", "c d", "b c"], 1, (0.5 + 1 + 0.5 + 1) / 4),
        ("consensus", ["x", "y"], 0, 0.5),
        ("consensus", [None, "", "y"], 2, 1 / 3),
        ("vote", ["Rome", "The Paris.", "paris", "Rome!", "PARIS"], 1, 0.6),
        ("vote", [None, None, "b", "a"], 2, 0.25),
        ("vote_number", ["no idea", "no idea", "no idea", "7", "It is 1,000.", "1000.0"], 4, 1 / 3),
        ("vote_number", ["no", "idea"], 0, 0),
    ],
)
def test_each_rule_on_cases_worked_out_by_hand(rule, answers, number, share):
    assert select_by(rule, answers) == (number, pytest.approx(share))


@pytest.mark.parametrize(
    ("kind", "loader"),
    [("llama", hf.AutoModelForCausalLM), ("qwen3_5", hf.AutoModelForImageTextToText), ("t5", hf.AutoModelForSeq2SeqLM)],
)
def test_candidates_equal_seeded_calls_of_generate_and_each_is_made_once(kind, loader, examples):
    folder = tiny.save(Path("model"), kind, chat=None)
    setting = {"do_sample": True, "temperature": 1.0, "top_k": 4, "max_new_tokens": 4}
    model = gk.load(folder, gk.Profile(defaults={**setting, "candidates": 4}), device="cpu")
    space = {"candidates": [4, 8, 16], "select": ["consensus", "vote"]}
    results = sweep(model, examples[:2], space)
    assert (results.work["tree"], len(results.outputs)) == (2 * 16, 2 * 6)

    built = loader.from_pretrained(folder)
    for example in examples[:2]:
        rows = results.outputs[results.outputs["id"] == example["id"]]
        ids = model.tokenizer(example["input"])["input_ids"]
        samples = [tiny.generate(built, ids, int(rows["seed"].iloc[0]) + number, **setting) for number in range(16)]
        texts = model.tokenizer.batch_decode(samples, skip_special_tokens=True)
        assert len(set(texts)) > 2
        for row in rows.itertuples():
            own = texts[: row.candidates]
            if row.select == "consensus":
                assert row.output == consensus(own)
            else:
                assert row.output == vote(own)
            assert row.decoded_tokens == sum(map(len, samples[: row.candidates])) and row.prompt_tokens == len(ids)
    assert sweep(model, examples[:2], space).work["tree"] == 0


def test_one_candidate_or_no_sampling_is_the_plain_setting(model, examples):
    sweep(model, examples[:3], {"temperature": [0, 0.8]})
    results = sweep(model, examples[:3], [{"temperature": [0.8], "candidates": [1]}, {"temperature": [0]}])
    assert results.work["tree"] == 0 and "candidates" not in results.setting(1)
    with pytest.warns(UserWarning, match="candidates is inactive in every setting"):
        assert len(sweep(model, examples[:3], {"candidates": [2, 4]}).table) == 1


def test_the_price_is_in_the_table_the_verdict_and_the_figure(model, examples):
    space = {"temperature": [1.0], "candidates": [4], "min_new_tokens": [8]}
    results = sweep(model, examples, space, baseline={"min_new_tokens": 8}, holdout=0.5)
    table = results.table.set_index("setting").sort_index()
    assert table["decoded_tokens"].tolist() == [8, 32] and table["new_tokens"].tolist() == [8, 8]
    tuning = results.outputs.query("split == 'tuning' and setting == 0")["id"]
    lengths = [len(example["input"]) + 4 for example in examples if example["id"] in set(tuning)]
    assert table["prompt_tokens"].tolist() == pytest.approx([sum(lengths) / len(lengths)] * 2)
    assert "32 decoded, against" in str(results.confirm(1))
    assert results.plot("cost").axes[0].dataLim.x1 == pytest.approx(32 + table["prompt_tokens"][1])


@pytest.fixture
def thinker(llama):
    return gk.load(llama, THINKS, device="cpu")


@pytest.mark.parametrize(
    "options", [{"race": True, "holdout": 0.3}, {"verdict": "simultaneous"}, {"require": {"thinking_budget": "< 9"}}]
)
def test_they_race_bound_reopen_and_draw(thinker, examples, options):
    space = ALL_THREE | {"json_schema": {"free": None, "flag": FLAG}}
    results = sweep(thinker, examples[:30], space, **options)
    opened = gk.Results.open()
    assert opened.table.equals(results.table) and str(opened) == str(results)
    assert results.best["thinking_budget"] == 4  # without it, the reasoning never closes
    assert set(results.table["json_schema"]) == {"free", "flag"}
    assert opened.setting({"json_schema": "flag"})["json_schema"] == FLAG
    for kind in ("ranking", "effects", "cost"):
        assert opened.plot(kind).axes
    assert opened.plot("heatmap", x="candidates", y="json_schema").axes and opened.report("report.html").exists()


def test_explore_shows_the_reasoning_the_other_candidates_and_the_share(thinker):
    exploration = thinker.explore("Hi", {"temperature": [1.0], "candidates": [3], "thinking_budget": [4]})
    row = exploration.table.iloc[1]
    alone = [thinker.generate("Hi", seed=seed, temperature=1.0, thinking_budget=4) for seed in range(3)]
    assert sorted([row["output"], *row["other_candidates"]]) == sorted(alone)
    assert row["think"].endswith(" So:") and 0 < row["share"] <= 1
    assert "So:" in exploration._repr_html_() and "So:" in str(exploration)


def test_the_order_of_a_schemas_properties_is_part_of_the_setting(model, examples):
    class Pair(pydantic.BaseModel, extra="forbid"):
        a: bool
        b: bool

    other = Pair.model_json_schema()
    other["properties"] = dict(reversed(other["properties"].items()))
    outputs = sweep(model, examples[:1], {"json_schema": [Pair, other], "max_new_tokens": [40]}).outputs["output"]
    assert [list(json.loads(text)) for text in outputs[1:]] == [["a", "b"], ["b", "a"]]


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"temperature": [1], "candidates": [0]}, "candidates must be a whole number from 1"),
        ({"temperature": [1], "candidates": [65]}, "over the limit of 64"),
        ({"temperature": [1], "candidates": [2], "select": ["best"]}, "select must be one of consensus"),
        ({"thinking_budget": [8]}, "thinking_budget needs the tags"),
        ({"json_schema": [3]}, "json_schema must be a dict"),
        ({"json_schema": [{"type": "text"}]}, "llguidance cannot follow this json_schema"),
        ({"json_schema": [{"type": "array", "uniqueItems": True}]}, "uniqueItems"),
    ],
)
def test_a_bad_value_is_refused_before_anything_is_generated(model, examples, space, message, monkeypatch):
    monkeypatch.setattr(type(model.backend), "run", None)
    with pytest.raises(ValueError, match=message):
        sweep(model, examples, space)


@pytest.mark.parametrize("name", ["candidates", "thinking_budget", "json_schema"])
def test_your_own_handler_refuses_them_by_name(name, llama, examples):
    folder = shutil.copytree(llama, "own")
    Path(folder, "handler.py").write_text(HEAD + HANDLERS["clean"])
    with pytest.raises(ValueError, match=name):
        sweep(gk.load_handler(folder), examples, {"temperature": [1.0], name: ALL_THREE[name][1:]})


@pytest.mark.parametrize("handler", ["full", "plain"])
def test_a_request_may_set_all_but_the_schema(handler, thinker, examples):
    results = sweep(thinker, examples[:1], {name: values[-1:] for name, values in ALL_THREE.items()})
    folder = results.export("out", setting=1, handler=handler).resolve()
    assert "llguidance" in (folder / "requirements.txt").read_text()
    serve = Endpoint(folder / "handler.py")
    model = serve.handler.model
    rows = []
    model.register_forward_pre_hook(lambda _, __, inputs: rows.append(len(inputs["input_ids"])), with_kwargs=True)

    parameters = {"candidates": 5, "select": "vote", "thinking_budget": 0}
    (reply,) = serve({"inputs": "Hi", "parameters": parameters})
    assert set(rows) == {5} and reply["think"] == "So:"
    jsonschema.validate(json.loads(reply["answer"]), FLAG)
    rows.clear()
    serve({"inputs": "Hi", "parameters": {"temperature": 0}})
    assert set(rows) == {1}
    for bad in (
        {"candidates": 65},
        {"select": "best"},
        {"select": [1]},
        {"thinking_budget": -1},
        {"json_schema": FLAG},
    ):
        with pytest.raises(ValueError):
            serve({"inputs": "Hi", "parameters": bad})
    with pytest.raises(ValueError, match="work"):
        serve({"inputs": ["Hi"] * 200, "parameters": {"candidates": 64, "max_new_tokens": 500}})


def test_the_command_takes_a_schema_by_its_files_name(llama, examples, capsys):
    Path("flag.json").write_text(json.dumps(FLAG))
    Path("rows.json").write_text(json.dumps(examples[:4]))
    command = ["sweep", str(llama), "rows.json", "--out", "o", "--metric", "valid_json", "--holdout", "0"]
    command += ["--baseline", "max_new_tokens=16", "--checks", "2"]
    assert main([*command, "--space", "json_schema=flag.json temperature=1 candidates=1,2"]) == 0
    assert json.loads(Path("o/endpoint/handler_config.json").read_text())["profile"]["defaults"]["json_schema"] == FLAG
    assert "schema flag" in capsys.readouterr().out and main(["check", "o/endpoint"]) == 0
    assert main([*command, "--space", "json_schema=gone.json"]) == 2
    assert "gone.json" in capsys.readouterr().err


def test_a_connected_server_is_asked_for_each_candidate(llama, examples):
    profile = gk.Profile(defaults={"temperature": 0, "max_new_tokens": 4})
    space = {"temperature": [1.0], "top_k": [4], "candidates": [2, 4]}
    with serving() as server:
        remote = sweep(gk.connect(server.url, kind="vllm", profile=profile), examples[:3], space)
        assert sum("question" in json.dumps(body) for _, body in server.seen) == 3 * (1 + 4)
    local = sweep(gk.load(llama, profile), examples[:3], space)
    assert remote.outputs[["output", "decoded_tokens"]].equals(local.outputs[["output", "decoded_tokens"]])
    for refused in (lambda: remote.export("out", setting=1), lambda: local.export("out", setting=1, target="vllm")):
        with pytest.raises(ValueError, match="candidates"):
            refused()
    with pytest.raises(ValueError, match="candidates"):
        sweep(gk.load(llama, profile), examples, space, target="llama.cpp")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("target", "fields"),
    [
        ("vllm", {"thinking_token_budget": 4}),
        ("llama.cpp", {"reasoning_budget_tokens": 4, "reasoning_budget_message": " So:", "json_schema": FLAG}),
    ],
)
def test_an_export_for_a_server_sends_the_budget_and_the_schema(target, fields, thinker, examples):
    chatting = thinker.with_profile(THINKS.replace(chat=None, template="{input}", defaults={"max_new_tokens": 20}))
    results = sweep(chatting, examples[:1], {"thinking_budget": [4], "json_schema": [FLAG]}, target=target)
    body = json.loads((results.export("out", setting=1) / "request.json").read_text())["body"]
    assert body.items() >= fields.items()
    assert target != "vllm" or body["response_format"]["json_schema"]["schema"] == FLAG
    with pytest.raises(ValueError, match="thinking_budget"):
        results.export("other", setting=1, target="ollama")


@pytest.mark.hub
def test_a_real_model_writes_valid_ratings(public_data):
    examples = gk.read_examples(public_data / "snips_ratings.jsonl")[:4]
    with gk.load(SMOL, gk.Profile(template=EXTRACT, defaults={"max_new_tokens": 40, "json_schema": RATING})) as model:
        outputs = sweep(model, examples, {"temperature": [1.0]}, metric="json_fields").outputs
    finished = outputs.query("finish_reason != 'length'")["output"]
    assert len(finished) > 4
    for text in finished:
        jsonschema.validate(json.loads(text), RATING)


@pytest.mark.parametrize(
    ("rule", "answers", "number"),
    [
        ("vote", ["", "spam", "ham"], 1),
        ("vote", [" ", "\n", "spam"], 2),
        ("vote", ["", None, "ham", ""], 2),
        ("vote_number", ["", "many", None], 1),
        ("vote_number", ["", "", "0"], 2),
        ("consensus", [None, "", "?!"], 2),
    ],
)
def test_a_blank_has_no_vote(rule, answers, number):
    assert select_by(rule, answers).number == number


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"candidates": [4], "num_beams": [1, 2]}, "candidates is inactive.*needs sampling"),
        ({"candidates": [4]}, "candidates is inactive"),
        ({"top_p": [0.5]}, "top_p is inactive"),
        ({"length_penalty": [2]}, "needs num_beams above 1"),
        ({"select": ["vote"], "temperature": [1]}, "candidates above 1"),
        ({"min_new_tokens": [30]}, "never end early"),
    ],
)
def test_explore_says_which_values_it_cannot_try(model, space, message):
    with pytest.warns(UserWarning, match=message):
        model.explore("Hi", space)
