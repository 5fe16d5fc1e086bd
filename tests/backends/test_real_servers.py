"""What real servers refuse, leave out and get wrong, played by a mock."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import tiny
from handling import handler_of
from mock_server import serving
from test_remote import PROFILE, asked, connect, sweep

import grugkit as gk
from grugkit.backends.backend import Task
from grugkit.backends.remote import client, probing, replies
from grugkit.cli import main
from grugkit.formats import under_earlier_keys
from grugkit.tuning.store import Store

pytestmark = pytest.mark.filterwarnings("ignore:.*(calls it|leaves a stop|keeps its own values)")
THINKS = PROFILE.replace(think_tags=["<think>", "</think>"])


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT", 0.002)
    with serving() as mock:
        yield mock


def replying(message, reason="stop"):
    return lambda body, reply: {"choices": [{"message": message, "finish_reason": reason}]}


@pytest.mark.parametrize(
    ("message", "reason", "ours", "cause"),
    [
        ({"content": None}, "length", "length", "max_new_tokens"),
        ({"content": None, "reasoning": "Hm"}, "length", "length", "max_new_tokens"),
        ({"content": None, "refusal": "I cannot."}, "stop", "eos", "refused"),
        ({"content": None}, "content_filter", "content_filter", "content filter"),
        ({"role": "assistant"}, "content_filter", "content_filter", "content filter"),
    ],
)
def test_a_reply_without_content_is_an_empty_answer(server, examples, message, reason, ours, cause):
    server.rewrite = replying(message, reason)
    with pytest.warns(UserWarning, match=f"6 of 6 outputs are empty.*{cause}"):
        outputs = sweep(connect(server), examples, []).outputs
    assert set(outputs["output"]) == {""} and set(outputs["finish_reason"]) == {ours}


@pytest.mark.parametrize(
    "first", [{"type": "reference", "reference_ids": [1]}, {"type": "thinking", "thinking": [{"text": "Hm"}]}]
)
def test_content_in_parts_gives_the_text_parts(server, first):
    server.rewrite = replying({"content": [first, {"type": "text", "text": "a"}, {"type": "text", "text": "b"}]})
    assert connect(server, "openai").generate("Hi") == "ab"


@pytest.mark.parametrize(
    ("changes", "text", "reason", "expected"),
    [
        ({}, "Let me see", "length", ("", True)),
        ({"chat": False, "template": "{input}<think>\n"}, "Let me see", "length", ("", True)),
        ({}, "Let me see</think>It is 4", "length", ("It is 4", False)),
        ({}, "It is 4", "stop", ("It is 4", False)),
        ({"chat": False}, "It is 4", "length", ("It is 4", False)),
        ({"chat_options": {"enable_thinking": False}}, "It is 4", "length", ("It is 4", False)),
        ({"stop": ["\n"]}, "a\nb</think>\n\nIt is 4\nNext", "stop", ("It is 4", False)),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_reasoning_that_the_prompt_opened_is_never_scored(server, examples, changes, text, reason, expected):
    server.rewrite = replying({"content": text}, reason)
    row = sweep(connect(server, profile=THINKS.replace(**changes)), examples[:1], []).outputs.iloc[0]
    assert (row["output"], row["think_cut_off"]) == expected
    assert "stop" not in asked(server)[0]


@pytest.mark.filterwarnings("ignore")
def test_under_a_budget_of_nothing_a_reply_that_is_cut_off_is_the_answer(server, examples):
    model = connect(server, profile=THINKS)
    server.rewrite = replying({"content": "It is"}, "length")
    assert model.generate("Hi", thinking_budget=0) == "It is" and model.generate("Hi") == ""


@pytest.mark.parametrize("kind", ["vllm", "openai"])
@pytest.mark.parametrize(
    ("space", "stop", "message"),
    [
        ({"temperature": [1, 2.5]}, [], "temperature=2.5"),
        ({"stop_strings": [list("abcde")]}, [], "5 stop strings"),
        ({"stop_strings": [list("abc")]}, ["x", "y"], "5 stop strings"),
    ],
)
def test_a_value_beyond_a_servers_limit_is_refused_before_the_sweep(server, examples, kind, space, stop, message):
    with pytest.raises(ValueError, match=f"cannot serve {message}"):
        sweep(connect(server, kind, profile=PROFILE.replace(stop=stop)), examples, space)
    assert not asked(server)


@pytest.mark.parametrize("space", [{"temperature": [1], "top_p": [0]}, {"min_new_tokens": [7]}])
def test_vllms_limits_hold_for_a_target_too(llama, examples, space):
    with pytest.raises(ValueError, match="vLLM cannot serve (top_p=0|min_new_tokens=7)"):
        sweep(gk.load(llama, PROFILE), examples, space, target="vllm")


def test_a_server_of_openais_protocol_may_lack_its_limits(server, examples):
    model = connect(server, "openai")
    server.kind = "llama.cpp"
    assert len(sweep(model, examples[:1], {"temperature": [2.5]}).outputs) == 2


def test_vllms_order_of_min_p_is_noted(llama, examples):
    with pytest.warns(UserWarning, match="min_p: vLLM applies it before top_k and top_p"):
        sweep(gk.load(llama, PROFILE), examples[:1], {"temperature": [1], "min_p": [0.1]}, target="vllm")


def test_ollama_behind_its_v1_routes_is_warned_of(server, examples):
    assert "Ollama" not in str(sweep(connect(server, "openai"), examples, []).notes)
    server.rewrite = lambda body, reply: reply | {"system_fingerprint": "fp_ollama"}
    with pytest.warns(UserWarning, match="Ollama.*top_k.*chat=False.*old turns"):
        sweep(connect(server, "openai"), examples, [])


@pytest.mark.parametrize("kind", ["llama.cpp", "vllm"])
def test_a_stop_string_is_told_from_the_end_token(server, llama, examples, kind):
    profile = PROFILE.replace(stop=["e", "A"], defaults={"temperature": 0, "max_new_tokens": 14})
    on_tree, remote = (
        gk.sweep(model, examples[:24], [], metric=tiny.letters, holdout=0).outputs["finish_reason"]
        for model in (gk.load(llama, profile), connect(server, kind, profile=profile))
    )
    assert remote.equals(on_tree) and set(remote) == {"stop", "eos", "length"}


@pytest.mark.parametrize(("stop_type", "ours"), [("word", "stop"), ("eos", "eos")])
def test_a_newer_llama_cpp_says_how_a_reply_ended(stop_type, ours):
    reply = {"choices": [{"text": "a", "finish_reason": "stop"}], "__verbose": {"stop_type": stop_type}}
    assert replies.from_server(reply, asked_how_it_ended=True)["finish_reason"] == ours


def test_earlier_tool_calls_are_sent_as_the_protocol_has_them(server):
    call = {"type": "function", "function": {"name": "add", "arguments": {"n": 1}}}
    turns = [
        {"role": "user", "content": "Add"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "2"},
    ]
    connect(server).generate(turns)
    _, calling, result = server.seen[-1][1]["messages"]
    assert calling["tool_calls"][0]["function"]["arguments"] == '{"n": 1}'
    assert calling["tool_calls"][0]["id"] == result["tool_call_id"]


def test_cut_offs_cannot_be_required_of_a_remote_handler(server, model, examples):
    server.handler = handler_of(model)
    remote = gk.connect(server.url, kind="handler")
    with pytest.raises(ValueError, match="'cut_off', which cannot be measured"):
        sweep(remote, examples, [], require={"cut_off": "<= 0.1"})
    with pytest.raises(ValueError, match="'cut_off', which cannot be measured"):
        sweep(model, examples, {"max_new_tokens": [3]}, require={"cut_off": "<= 1"}).confirm(1, on=remote)
    assert not asked(server)


@pytest.mark.parametrize(
    ("form", "body"),
    [
        ({"inputs": {"text": "{input}"}}, {"inputs": {"text": "question 0"}, "parameters": {"max_new_tokens": 3}}),
        (
            {"query": "{input}", "about": "{topic}", "options": "{parameters}"},
            {"query": "question 0", "about": "t0", "options": {"max_new_tokens": 3}},
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*seems to ignore")
def test_a_remote_handler_takes_a_form(server, examples, form, body):
    server.handler = lambda request: [{"generated_text": "fine"}]
    results = sweep(gk.connect(server.url, kind="handler", form=form), examples[:1], {"max_new_tokens": [3]})
    assert body in asked(server) and set(results.outputs["output"]) == {"fine"}
    assert json.loads((results.export("out", setting=1) / "request.json").read_text())["body"].keys() == body.keys()
    with pytest.raises(ValueError, match="need kind='handler'"):
        connect(server, form=form)


@pytest.mark.parametrize("token", ["anything", "content", "e"])
def test_a_reply_that_holds_the_token_is_scored_as_it_came(server, token):
    server.rewrite = replying({"content": "anything goes"})
    assert connect(server, token=token).generate("Hi") == "anything goes"


def probe_answers(server, texts):
    """The prompt that identifies the server gets these answers in turn."""
    answers = itertools.cycle(texts)

    def rewrite(body, reply):
        if probing.PROMPT in json.dumps(body):
            reply["choices"][0]["message"]["content"] = next(answers)
        return reply

    server.rewrite = rewrite


def test_one_odd_answer_to_the_probe_does_not_stop_a_resume(server, examples):
    probe_answers(server, ["red blue"])
    sweep(connect(server), examples, [])
    probe_answers(server, ["red  blue", "red blue", "red blue"])
    assert sweep(connect(server), examples, []).work["reused"] == 6


@pytest.mark.parametrize("later", [["red blue "], ["green"], ["a", "b", "c"]])
def test_a_changed_answer_to_the_probe_is_explained_and_can_be_overruled(server, examples, later):
    probe_answers(server, ["red blue"])
    sweep(connect(server), examples, [])
    shutil.copy(".grugkit/store.sqlite", "copy.sqlite")
    probe_answers(server, later)
    with pytest.warns(UserWarning, match="answered with 'red blue'.*cannot resume.*same_model=True"):
        assert sweep(connect(server), examples, []).work["reused"] == 0
    with pytest.warns(UserWarning, match="as same_model=True asks"):
        assert sweep(connect(server, same_model=True), examples, [], store="copy.sqlite").work["reused"] == 6


def test_the_command_can_insist_too(server, examples, capsys):
    Path("d.json").write_text(json.dumps(examples[:3]))
    arguments = ["sweep", server.url, "d.json", "--kind", "vllm", "--space", "max_new_tokens=3", "--out", "o"]
    arguments += ["--baseline", "max_new_tokens=2"]
    probe_answers(server, ["red"])
    assert main(arguments) == 0
    probe_answers(server, ["blue"])
    server.seen.clear()
    assert main([*arguments, "--same-model"]) == 0 and not asked(server)


@pytest.mark.parametrize("fault", ["trickle", "hang"])
def test_the_time_out_is_for_the_whole_reply(server, fault):
    model = connect(server, timeout=1, retries=0)
    server.fault = lambda _: fault
    with pytest.raises(OSError, match="ReadTimeout"):
        model.generate("Hi")


@pytest.mark.parametrize("message", [{"content": "ok \ud83d"}, {"content": "ok", "reasoning": "\ude00"}])
def test_half_a_character_is_an_error_that_names_the_example(server, examples, message):
    model = connect(server)
    server.rewrite = lambda body, reply: replying(message)(body, reply) if "question 74" in str(body) else reply
    with pytest.raises(OSError, match="example 'e2'.*half of a character"):
        sweep(model, examples, [])


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        ("llama.cpp", "4fbf9b47d4ea78f13458a5ba2584533f"),
        ("vllm", "8fdd6cd98ffbdf6e598daddd969fc9ae"),
        ("openai", "4cb7803a671c0011562282713e3d40b1"),
    ],
)
def test_a_generation_has_the_key_that_the_second_release_gave_it(server, kind, key):
    profile = gk.Profile(defaults={"temperature": 0, "max_new_tokens": 12}, stop=["C"])
    model = connect(server, kind, profile=profile)
    model.backend.fingerprint = "model"  # it holds the mock's port
    task = Task({"input": "Hi"}, model.resolver.setting({}))
    assert model.backend.key(task) == key
    store, record = Store(None), {"output": "</think>4", "finish_reason": "eos", "new_tokens": 2}
    store.add_generations({key: record})
    reasoning = model.with_profile(profile.replace(think_tags=THINKS.think_tags)).backend
    assert reasoning.key(task) != key and under_earlier_keys(reasoning, store, {task: "now"}) == {"now": record}


def test_other_weights_that_answer_the_probe_alike_are_not_resumed_from(server, examples):
    def run(text=None):
        server.rewrite = lambda body, reply: (
            replying({"content": text})(body, reply) if text and "question" in str(body) else reply
        )
        return sweep(connect(server), examples, [])

    first = run()
    with pytest.warns(UserWarning, match="weights seem to have changed"):
        tuned = run("tuned")
    assert tuned.work["reused"] == 0 and set(tuned.outputs["output"]) == {"tuned"}
    assert run("tuned").work["generate"] == 0
    assert run().outputs.equals(first.outputs)
