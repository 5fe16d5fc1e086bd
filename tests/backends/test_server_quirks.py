"""Where each server departs from the protocol's plain reading, played by a mock."""

import json
import random

import pytest
import tiny
from mock_server import serving
from test_remote import PROFILE, asked, connect, sweep

import grugkit as gk
from grugkit.backends.remote import client, probing

pytestmark = pytest.mark.filterwarnings("ignore:.*(calls it|leaves a stop|own reading|state today's)")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT", 0.002)
    with serving() as mock:
        yield mock


@pytest.fixture
def reasoning_model(server):
    server.kind = "reasoning model"
    return gk.connect(server.url, kind="openai", profile=gk.Profile(defaults={"max_new_tokens": 17}))


def request_of(results, **options):
    return json.loads((results.export("out", **options) / "request.json").read_text())["body"]


def test_the_baseline_of_llama_cpp_is_what_it_says_that_it_serves(server):
    server.props = {
        "temperature": 0.6000000238418579,
        "top_k": 20,
        "min_p": 0.0,
        "repeat_penalty": 1.0,
        "max_tokens": -1,
    }
    baseline = connect(server, "llama.cpp", profile=None).resolver.setting({})
    assert baseline.items() >= {"temperature": 0.6, "top_k": 20, "min_p": 0, "max_new_tokens": 256}.items()
    server.props |= {"temperature": 0.0, "max_tokens": 40}
    baseline = connect(server, "llama.cpp", profile=None).resolver.setting({})
    assert baseline.items() >= {"do_sample": False, "max_new_tokens": 40}.items()


def test_a_verdict_from_a_server_does_not_speak_of_our_batches(server, examples):
    results = gk.sweep(connect(server), examples, {"max_new_tokens": [2]}, metric=tiny.letters, progress=False)
    assert results.verdict.units
    assert "batches" not in str(results.verdict)


def test_a_request_that_always_gets_a_500_is_marked_counted_and_tried_again_later(server, examples):
    model = connect(server, retries=1)
    server.fault = lambda body: "500" if "question 148" in str(body) else None
    with pytest.warns(UserWarning, match="1 of 6 requests with status 500.*'e4'"):
        results = sweep(model, examples, [])
    failed = results.outputs.query("finish_reason == 'error'")
    assert failed[["id", "output"]].to_numpy().tolist() == [["e4", ""]]
    assert "failed on the server: 1" in str(gk.Results.open().notes)

    server.fault = lambda _: None
    again = sweep(model, examples, [])
    assert (again.work["reused"], again.work["generate"]) == (5, 1)
    assert "error" not in set(again.outputs["finish_reason"])


def test_a_server_that_answers_everything_with_a_500_stops_the_sweep(server, examples):
    model = connect(server, retries=1)
    server.fault = lambda body: "500" if asked(server) else None
    with pytest.raises(OSError, match="500"):
        sweep(model, examples, [])


def test_generate_never_gives_a_failure_as_an_empty_text(server):
    model = connect(server, retries=0)
    server.fault = lambda body: "500" if "Hi" in str(body) else None
    with pytest.raises(OSError, match="500"):
        model.generate("Hi")


def test_a_reasoning_model_of_openai_gets_only_the_fields_that_it_takes(server, reasoning_model, examples):
    results = sweep(reasoning_model, examples[:2], {"chat_options": [{"reasoning_effort": "high"}]})
    assert {body.get("reasoning_effort") for body in asked(server)} == {None, "high"}
    assert request_of(results, setting=1).keys() == {"model", "messages", "reasoning_effort", "max_completion_tokens"}


@pytest.mark.parametrize(
    "space",
    [
        {"temperature": [0]},
        {"temperature": [0.5]},
        {"top_p": [0.5]},
        {"stop_strings": [["."]]},
        {"chat_options": [{"reasoning_effort": "none"}]},
    ],
)
def test_what_such_a_model_refuses_is_refused_before_the_sweep(server, reasoning_model, examples, space):
    with pytest.raises(ValueError, match=f"(refuses|cannot serve) {next(iter(space))}"):
        sweep(reasoning_model, examples, space)
    assert not asked(server)


@pytest.mark.filterwarnings("ignore:.*are empty")
def test_reasoning_that_uses_up_the_limit_is_an_output_that_was_cut_off(reasoning_model, examples):
    outputs = sweep(reasoning_model, examples[:1], [], baseline={"max_new_tokens": 16}).outputs
    assert outputs[["output", "finish_reason", "new_tokens"]].to_numpy().tolist() == [["", "length", 16]]


def test_tune_works_on_such_a_model(server):
    def answer(path, body):
        has_examples = len(body["messages"]) > 1
        label = body["messages"][-1]["content"].split()[-2] if has_examples else "It depends."
        return {"choices": [{"message": {"content": label}, "finish_reason": "stop"}]}

    server.kind, server.complete = "reasoning model", answer
    rng = random.Random(0)
    labels = rng.choices(["red", "green", "blue"], k=60)
    rows = [{"input": f"It is {label} {number}", "reference": label} for number, label in enumerate(labels)]
    results = gk.tune(gk.connect(server.url, kind="openai"), rows, progress=False)
    sent = [body for _, body in server.seen if probing.PROMPT not in str(body)]
    assert results.best["shots"]
    assert results.verdict.gain == 1
    assert not any(body.keys() & {"temperature", "stop"} for body in sent)
    assert "low" in {body.get("reasoning_effort") for body in sent}


def test_thinking_is_switched_off_in_each_servers_own_way(server, model):
    off = {"chat_options": [{"enable_thinking": False}]}
    rows = [{"input": "Hi"}]
    assert request_of(sweep(connect(server, "openai"), rows, off), setting=1)["reasoning_effort"] == "none"
    with pytest.warns(UserWarning, match="No chat template reads"):
        assert request_of(sweep(model, rows, off, target="ollama"), setting=1)["think"] is False


def test_a_server_that_reasons_with_thinking_off_is_caught(server, examples):
    def with_reasoning(body, reply):
        reply["choices"][0]["message"]["reasoning"] = "Hm"
        return reply

    server.rewrite = with_reasoning
    with pytest.warns(UserWarning, match="seems to ignore chat_options"):
        sweep(connect(server, "openai"), examples[:1], {"chat_options": [{"enable_thinking": False}]})


@pytest.mark.parametrize(
    ("given", "root"),
    [
        ("/v1beta/openai/", "/v1beta/openai"),
        ("/openai/v1", "/openai/v1"),
        ("/inference", "/inference"),
        ("/team", "/team/v1"),
        ("/v2/team", "/v2/team/v1"),
        ("", ""),
    ],
)
def test_a_base_url_is_taken_as_the_openai_client_takes_it_or_with_v1(server, given, root):
    server.root = root
    gk.connect(server.url + given, kind="openai", profile=PROFILE).generate("Hi")
    assert {path for path, _ in server.seen} == {f"{root}/chat/completions"}


@pytest.mark.parametrize("listed", ["qwen3", "qwen3:latest", "models/qwen3"])
@pytest.mark.parametrize("is_bare", [False, True])
def test_a_model_is_found_under_the_name_that_its_server_takes(server, listed, is_bare):
    server.names = ["qwen3:8b", listed]
    if is_bare:
        server.listing = list
    assert connect(server, "openai", model="qwen3").identity.name == listed


def test_an_account_without_credit_stops_at_once(server):
    model = connect(server, "openai")
    server.fault = lambda _: "quota"
    with pytest.raises(OSError, match="after 1 attempt.*out of credit"):
        model.generate("Hi")


CLOSED = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"], "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "is_strict"),
    [
        (CLOSED, True),
        (CLOSED | {"required": []}, False),
        (CLOSED | {"additionalProperties": True}, False),
        (CLOSED | {"properties": {"a": {"type": "array", "items": CLOSED}}}, True),
        (CLOSED | {"properties": {"a": {"type": "array", "items": CLOSED | {"required": []}}}}, False),
        (CLOSED | {"properties": {"a": {"anyOf": [{"type": "null"}, {"type": "object"}]}}}, False),
    ],
)
def test_a_schema_is_strict_only_where_openai_allows_that(server, schema, is_strict):
    connect(server, "openai").generate("Hi", json_schema=schema)
    assert server.seen[-1][1]["response_format"]["json_schema"]["strict"] is is_strict


def test_a_profiles_special_tokens_are_sent_to_vllm_and_named_elsewhere(server, examples):
    profile = PROFILE.replace(chat=False, add_special_tokens=False, eos_token_id=[tiny.END])
    sweep(connect(server, profile=profile), examples[:1], [])
    assert asked(server)[0].items() >= {"add_special_tokens": False, "stop_token_ids": [tiny.END]}.items()
    with pytest.warns(UserWarning, match="llama.cpp has nothing like the profile's add_special_tokens or eos_token_id"):
        sweep(connect(server, "llama.cpp", profile=profile), examples[:1], [])


def test_an_export_from_vllm_merges_with_the_models_generation_config(server, examples):
    folder = sweep(connect(server), examples[:1], {"repetition_penalty": [1.3]}).export("out", setting=1)
    script = (folder / "serve.sh").read_text()
    overrides = json.loads(script.partition("--override-generation-config '")[2].partition("'")[0])
    assert overrides.items() >= {"temperature": 0, "repetition_penalty": 1.3, "max_new_tokens": 6}.items()
    assert " --generation-config" not in script
    assert not (folder / "generation_config.json").exists()
