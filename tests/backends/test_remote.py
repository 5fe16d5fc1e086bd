"""`connect`, against a mock on loopback."""

import collections
import itertools
import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
from handling import handler_of
from mock_server import serving

import grugkit as gk
from grugkit.backends.remote import client, replies
from grugkit.cli import main

TOKEN = "hf_a_secret_that_must_stay_one"
PROFILE = gk.Profile(template="Say {input}", defaults={"temperature": 0, "max_new_tokens": 6})
SPACE = [{"repetition_penalty": [1.5]}, {"temperature": [1.2], "top_k": [20]}]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT", 0.002)
    for name in ("GRUGKIT_TOKEN", "HF_TOKEN", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    with serving() as mock:
        yield mock


def connect(server, kind="vllm", **options):
    server.kind = kind
    return gk.connect(server.url, kind=kind, **{"profile": PROFILE, **options})


def sweep(model, examples, space=SPACE, **options):
    return gk.sweep(model, examples[:6], space, **{"metric": tiny.letters, "progress": False, "holdout": 0, **options})


def asked(server):
    return [body for _, body in server.seen if "question" in json.dumps(body)]


@pytest.mark.parametrize("chat", [None, False])
def test_a_sweep_on_a_server_equals_one_on_the_tree(server, llama, examples, chat):
    profile, space = PROFILE.replace(chat=chat), [grid | {"shots": [0, 1]} for grid in SPACE]
    remote = sweep(connect(server, profile=profile, concurrency=2), examples, space)
    columns = ["id", "setting", "seed", "output", "finish_reason", "new_tokens"]
    assert remote.outputs[columns].equals(sweep(gk.load(llama, profile), examples, space).outputs[columns])
    assert {path for path, _ in server.seen} == {"/v1/completions" if chat is False else "/v1/chat/completions"}
    assert server.most_busy <= 2 and not [note for note in remote.notes if "ignore" in note]


@pytest.mark.parametrize(
    ("kind", "own"),
    [
        ("openai", {}),
        ("vllm", {"top_k": 0, "min_p": 0, "repetition_penalty": 1, "min_tokens": 0}),
        ("llama.cpp", {"top_k": 0, "min_p": 0, "repeat_penalty": 1, "repeat_last_n": 262_144}),
    ],
)
def test_every_value_is_sent_so_that_no_hidden_default_applies(server, kind, own):
    connect(server, kind, profile=PROFILE.replace(stop=["\n"])).generate("Hi")
    body = server.seen[-1][1]
    assert (body.pop("samplers", None) is not None) == (kind == "llama.cpp")
    if kind == "llama.cpp":
        own = own | {"verbose": True, "logprobs": True, "top_logprobs": 1}
    standard = {"temperature": 0, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0, "max_tokens": 6}
    assert body == {
        "model": "tiny",
        "messages": [{"role": "user", "content": "Say Hi"}],
        "stop": ["\n"],
        **standard,
        **own,
    }


@pytest.mark.parametrize(
    ("kind", "space", "message"),
    [
        ("vllm", {"num_beams": [2], "length_penalty": [2]}, "vLLM cannot serve num_beams=2"),
        ("llama.cpp", {"no_repeat_ngram_size": [3]}, "llama.cpp cannot serve no_repeat_ngram_size=3"),
        ("openai", {"repetition_penalty": [1.2]}, "cannot serve repetition_penalty"),
        ("openai", {"chat_options": {"persona": "pirate"}}, "cannot serve chat_options"),
        ("vllm", {"presence_penalty": [3]}, "cannot serve presence_penalty=3"),
    ],
)
def test_what_a_server_has_nothing_like_is_refused_by_name(server, examples, kind, space, message):
    with pytest.raises(ValueError, match=message):
        sweep(connect(server, kind), examples, space)
    assert not asked(server)


def test_a_translation_is_noted_and_an_ignored_parameter_is_caught(server, examples):
    server.ignored = ["top_k", "repeat_penalty"]
    with pytest.warns(UserWarning) as caught:
        sweep(
            connect(server, "llama.cpp"), examples, [SPACE[0], {"temperature": [1], "top_k": [5, 9], "top_p": [0.5, 1]}]
        )
    texts = [str(warning.message) for warning in caught]
    assert {text.split()[5] for text in texts if "seems to ignore" in text} == {"top_k:", "repetition_penalty:"}
    assert any("calls it repeat_penalty" in text for text in texts)


def test_faults_that_pass_change_nothing(server, examples):
    expected, model = sweep(connect(server), examples, store=None).outputs, connect(server, timeout=2)
    faults, tries = (
        itertools.cycle(["429", "503", "cut", "empty", "null", "error", "html", "502"]),
        collections.Counter(),
    )

    def fault(body):
        tries[key := json.dumps(body)] += 1
        return None if tries[key] > 1 else "hang" if len(tries) == 9 else next(faults)

    server.fault = fault
    results = sweep(model, examples)
    assert results.outputs.equals(expected) and results.work["retries"] >= 18


def test_retry_after_and_a_cold_start_are_waited_for(server):
    model, faults = connect(server, retries=0), iter(["429", *["503"] * 5])
    server.fault, start = lambda _: next(faults, None), len(server.times)
    model.generate("Hi")
    assert len(server.times) == start + 7 and server.times[start + 1] - server.times[start] >= 0.3


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("400", "400.*too long.*1 attempt"),
        ("401", r"401.*\[token\] is not valid.*Check the token in token="),
        ("502", "502.*3 attempts"),
        ("503", "503"),
        ("empty", "holds no generated text"),
        ("html", "holds no generated text"),
        ("cut", "gave no reply"),
        ("moved", "Redirects are not followed"),
    ],
)
def test_a_lasting_fault_is_a_clear_error_and_loses_nothing(server, examples, fault, message, monkeypatch):
    monkeypatch.setattr(client, "PATIENCE", 0.2)
    model = connect(server, retries=2, token=TOKEN)
    server.fault = lambda body: fault if "question 148" in str(body) else None
    with pytest.raises(OSError, match=f"example 'e4'.*{message}") as raised:
        sweep(model, examples)
    answered = [body for body in asked(server) if not server.fault(body)]
    server.fault, server.seen = lambda _: None, []
    assert sweep(model, examples).work["reused"] == len(answered) > 5
    assert len(asked(server)) == 18 - len(answered) + 3  # which are sent again, to see that it is the same model
    assert TOKEN not in str(raised.value) and not raised.value.__context__


def test_the_store_knows_the_served_model(server, examples):
    def reused():
        return sweep(connect(server), examples).work["reused"]

    assert (reused(), reused()) == (0, 18)
    server.names = ["other"]
    assert reused() == 0
    server.model = tiny.model(seed=1)  # under the same name
    assert reused() == 0


def test_the_token_goes_to_the_server_and_nowhere_else(server, examples, monkeypatch, capsys):
    monkeypatch.setenv("VLLM_API_KEY", TOKEN + "\n")
    Path("d.json").write_text(json.dumps(examples[:6]))
    faults = iter([None, None, "502"])
    server.fault = lambda _: next(faults, None)
    arguments = [
        "sweep",
        server.url + "/v1",
        "d.json",
        "--kind",
        "vllm",
        "--baseline",
        "max_new_tokens=3",
        "--out",
        "o",
    ]
    assert main(arguments) == 0 and server.tokens == {f"Bearer {TOKEN}"}
    model = connect(server)
    server.fault = lambda _: "401"
    assert main(arguments) == 2
    files = [file for file in Path("o").rglob("*") if file.is_file()]
    assert {"store.sqlite", "report.html", "request.json", "serve.sh"} <= {file.name for file in files}
    said = "".join(capsys.readouterr()) + repr(model)
    assert "VLLM_API_KEY" in said and not any(
        TOKEN.encode() in t for t in [said.encode(), *map(Path.read_bytes, files)]
    )


def test_mistakes_in_connecting(server):
    for url, options, message in [
        (server.url, {"kind": "vlm"}, "did you mean 'vllm'"),
        ("127.0.0.1:1", {}, "must begin with http"),
        (server.url.replace("//", "//me:secret@"), {}, "no password"),
        (server.url, {"model": "large"}, "serves 'tiny'; name one"),
        (server.url, {"token": "a\nb"}, "no header can"),
        (server.url + "/else", {}, "lists no models"),
    ]:
        with pytest.raises(ValueError, match=message) as raised:
            gk.connect(url, **{"kind": "vllm", **options})
        assert "secret" not in str(raised.value)
    server.names = []
    assert connect(server, model="named").identity.name == "named"


def test_an_endpoint_keeps_its_own_defaults_for_what_is_not_named(server, model, examples):
    served = model.with_profile(PROFILE.replace(defaults={"num_beams": 2, "max_new_tokens": 5}))
    server.handler = handler_of(served)
    remote = gk.connect(server.url, kind="handler")
    with pytest.warns(UserWarning, match="keeps its own values"):
        results = sweep(remote, examples, {"repetition_penalty": [1.7]})
    assert results.outputs["output"].equals(sweep(served, examples, {"repetition_penalty": [1.7]}).outputs["output"])
    assert remote.generate("Hi", temperature=2, seed=3) == served.generate("Hi", temperature=2, seed=3)
    request = json.loads((results.export("out", setting=1, with_examples=True) / "request.json").read_text())
    assert request["body"] == {"inputs": "{input}", "parameters": {"repetition_penalty": 1.7}}
    with pytest.warns(UserWarning, match="keeps its own values"):
        sweep(remote, examples, {}, store=None)
    assert "parameters" not in server.seen[-1][1]
    with pytest.raises(ValueError, match="builds its own prompts"):
        sweep(remote, examples, {"system": ["Be brief."]})


def test_a_verdict_on_the_server_stands_and_decides_the_export(server, llama, examples):
    def long(text, row):
        return row["new_tokens"]

    results = gk.sweep(gk.load(llama, PROFILE), examples, {"max_new_tokens": [12]}, metric=long, target="vllm")
    on_tree, remote = results.verdict, gk.connect(server.url, kind="vllm")
    assert on_tree.outcome == "better" and results.confirm(results.best, on=remote).gain == on_tree.gain
    assert len(asked(server)) == 2 * on_tree.units and all("Say q" in str(body) for body in asked(server))
    server.ignored, server.names = ["max_tokens"], ["deaf"]
    with pytest.warns(UserWarning, match="seems to ignore max_new_tokens"):
        verdict = results.confirm(results.best, on=gk.connect(server.url, kind="vllm"))
    assert (verdict.outcome, verdict.gain) == ("keep", 0) and f"Both ran on deaf at {server.url}" in str(verdict)
    reopened = gk.Results.open()
    assert reopened.verdict == verdict and reopened.outputs["on"].count() == 2 * verdict.units
    assert json.loads((reopened.export("out") / "generation_config.json").read_text())["max_new_tokens"] == 6


def test_the_command_confirms_on_a_server(server, llama, examples, capsys):
    Path("d.json").write_text(json.dumps(examples[:6]))
    arguments = ["--baseline", "max_new_tokens=3", "--target", "llama.cpp", "--confirm-on", server.url, "--out", "o"]
    assert main(["sweep", str(shutil.copytree(llama, "m")), "d.json", *arguments]) == 0
    assert "Both ran on tiny" in " ".join(capsys.readouterr().out.split()) and Path("o/endpoint/serve.sh").exists()


def test_tool_calls_and_reasoning_in_a_reply():
    call = {"function": {"name": "add", "arguments": '{"n": 1}'}}
    record = replies.from_server({"choices": [{"message": {"content": None, "tool_calls": [call]}}]})
    assert json.loads(record["output"]) == {"name": "add", "arguments": {"n": 1}}
    for message, answer in [
        ({"content": "<think>a</think> b"}, ("b", False)),
        ({"content": "b", "reasoning_content": "a"}, ("b", False)),
        ({"content": None, "reasoning": "a"}, ("", True)),
    ]:
        read = replies.generation(replies.from_server({"choices": [{"message": message}]}), gk.PROFILES["grug"], False)
        assert (read.text, read.think_cut_off) == answer


@pytest.mark.filterwarnings("ignore:.*keeps its own values")
@pytest.mark.parametrize(
    ("kind", "baseline", "space"),
    [
        ("handler", {"do_sample": True, "max_new_tokens": 30}, {"top_p": [0.5, 0.9]}),
        ("handler", {}, {"num_beams": [2], "no_repeat_ngram_size": [2]}),
        ("handler", {"max_new_tokens": 4}, {"temperature": [0.5], "top_k": [3]}),
        ("vllm", {"do_sample": True, "max_new_tokens": 30}, {"top_p": [0.5, 0.9], "system": ["S"]}),
    ],
)
def test_the_exported_request_is_the_one_that_was_measured(server, model, kind, baseline, space):
    server.handler = handler_of(model)
    results = sweep(connect(server, kind, profile=None), [{"input": "question"}], space, baseline=baseline)
    measured = [re.sub(r'(, )?"seed": \d+', "", json.dumps(body)) for body in asked(server)]
    exported = []
    for number in results.table["setting"]:
        request = (gk.Results.open().export("out", setting=number) / "request.json").read_text()
        exported.append(json.dumps(json.loads(request.replace("{input}", "question"))["body"]))
    assert sorted(exported) == sorted(measured)
