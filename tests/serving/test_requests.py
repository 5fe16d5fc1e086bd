"""What a request can and cannot do to the exported handler."""

from pathlib import Path

import pytest
import tiny
from conftest import ROOT, serve_elsewhere, sized
from handling import exported, handler

import grugkit as gk
from grugkit import Profile

USER = [{"role": "user", "content": "Hi"}]


def server(profile=None, built=None, **fields):
    own = dict.fromkeys(("eos_token_id", "pad_token_id", "bos_token_id"))
    profile = gk.PROFILES[profile].replace(**own) if profile else Profile()
    profile = profile.replace(defaults={**profile.defaults, "max_new_tokens": 6}, **fields)
    return handler(built or tiny.model(), tiny.tokenizer(), profile)


def odd_requests(model, *arguments, python_path=None):
    job = {"script": str(ROOT / "tests/serving/odd_requests.py"), "arguments": arguments}
    return serve_elsewhere({exported(model, handler="full"): job}, python_path)["replies"][0]


@pytest.mark.parametrize(("kind", "count"), [("llama", sized(1500, 3000)), ("bart", sized(500, 1000))])
def test_odd_requests_get_a_reply_or_a_named_error_and_change_nothing(kind, count, tmp_path):
    profile = Profile(defaults={"max_new_tokens": 3}, clamps={"max_new_tokens": (1, 4)})
    counts = odd_requests(gk.load(tiny.save(tmp_path / "m", kind), profile, device="cpu"), str(count))
    assert counts["replies"] > count / 6 and counts["errors"] > count / 5


@pytest.mark.hub
def test_odd_requests_under_the_endpoints_transformers(llama, pinned_transformers):
    profile = Profile(defaults={"max_new_tokens": 3}, clamps={"max_new_tokens": (1, 4)})
    counts = odd_requests(gk.load(llama, profile, device="cpu"), sized("1000", "2000"), python_path=pinned_transformers)
    assert counts["transformers"] == "4.51.3" and counts["replies"] > 200


def test_requests_past_a_limit_are_refused_before_the_model_runs(model):
    assert odd_requests(model, "huge")["errors"] == 9


@pytest.mark.parametrize("name", ["assistant_early_exit", "cache_implementation", "max_cache_len"])
def test_options_of_the_machinery_are_refused_in_a_request_and_kept_in_a_profile(name):
    with pytest.raises(ValueError, match=f"cannot serve {name}"):
        server()({"inputs": "x", "parameters": {name: 1}})
    assert Profile(defaults={name: 1}).defaults == {name: 1}


@pytest.mark.parametrize(
    "parameters",
    [
        {"sequence_bias": [[[30], 9.0]]},
        {"suppress_tokens": list(range(20, 90))},
        {"bad_words_ids": [[n] for n in range(20, 90)]},
        {"forced_eos_token_id": 30, "max_new_tokens": 2},
        {"exponential_decay_length_penalty": [0, 99.0]},
        {"guidance_scale": 4},
    ],
)
def test_rare_parameters_that_shape_the_text_are_honoured(parameters, llama):
    serve = server(chat=False)
    expected = tiny.text_of(llama, "<bos>Hi", **{"max_new_tokens": 6, **parameters})
    assert (
        serve({"inputs": "Hi", "parameters": parameters}) == [{"generated_text": expected}] != serve({"inputs": "Hi"})
    )


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_clamp_holds_under_both_names_of_a_length(kind):
    def length(clamps, **parameters):
        serve = server(built=tiny.model(kind), chat=False, clamps=clamps, reply={"n": "new_tokens"})
        return serve({"inputs": "Hi", "parameters": {"suppress_tokens": [tiny.EOS, tiny.END], **parameters}})[0]["n"]

    start = 1 if kind == "t5" else 3
    assert length({"max_new_tokens": (1, 32)}, max_length=300) == 32
    assert length({"max_new_tokens": (1, 32)}, max_length=10) == 10 - start
    assert length({"max_length": (2, 20)}, max_new_tokens=300) == 20 - start


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"inputs": "cut \ud83d"}, "the input holds a lone surrogate"),
        ({"inputs": "x", "parameters": {"stop": [1]}}, "stop_strings take texts"),
        ({"inputs": "x", "parameters": {"repetition_penalty": 1e-45}}, "repetition_penalty must be a number from"),
        ({"inputs": "x", "parameters": {"temperature": 1, "suppress_tokens": list(range(264))}}, "ruled out"),
        ({"inputs": "x", "parameters": {"max_time": "x"}}, "cannot generate with max_time='x'"),
    ],
)
def test_errors_name_their_cause(request_, message):
    with pytest.raises(ValueError, match=message):
        server()(request_)


@pytest.mark.parametrize("parameters", [{"stop": ["."]}, {"stop": "."}, {"stop_sequences": ["", "."]}])
def test_stop_as_clients_send_it(parameters):
    serve = server(built=tiny.scripted(tiny.model(), tiny.tokenizer(), "ab.cd")[0])
    assert serve({"inputs": "x", "parameters": parameters}) == [{"generated_text": "ab."}]
    assert serve({"inputs": "x", "parameters": {"stop": []}}) == [{"generated_text": "ab.cd"}]


@pytest.mark.parametrize(
    ("text", "think", "answer"), [("<|system|>why a<|user|>b", "a", "b"), ("<|system|>why a", "a", ""), ("b", "", "b")]
)
def test_think_tags_may_hold_special_tokens(text, think, answer):
    profile = Profile(think_tags=("<|system|>why", "<|user|>"), reply={"think": "think", "answer": "answer"})
    serve = handler(*tiny.scripted(tiny.model(), tiny.tokenizer(), text), profile)
    assert serve({"inputs": "x"}) == [{"think": think, "answer": answer}]


def test_a_template_that_refuses_a_system_turn_gets_the_remedy():
    chat = "{% if messages[0].role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}x"
    with pytest.raises(ValueError, match=r"System role not supported.*system=None, template="):
        gk.load((tiny.model(), tiny.tokenizer()), Profile(chat_template=chat, system="S")).generate("Hi")


@pytest.mark.parametrize("engine", ["tree", "generate"])
def test_the_cache_is_used_whatever_the_models_config_says(engine, tmp_path):
    model = gk.load(tiny.save(tmp_path / "m", use_cache=False), Profile(defaults={"min_new_tokens": 20}))
    seen = []
    model.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[-1]))
    gk.sweep(model, [{"input": "x" * 100}], [], metric=tiny.letters, holdout=0, engine=engine)
    assert not model.model.generation_config.use_cache and sum(width > 100 for width in seen) == 1


@pytest.mark.parametrize(
    ("name", "request_", "same_as"),
    [
        (
            "drivethru",
            {"inputs": "a", "parameters": {"max_tokens": 5, "max_new_tokens": 2}},
            {"inputs": "a", "max_tokens": 2},
        ),
        ("drivethru", {"inputs": "a", "messages": USER}, {"inputs": "a"}),
        ("drivethru", {"inputs": "", "messages": USER}, {"inputs": USER}),
        ("drivethru", {"inputs": "a", "max_tokens": 0}, {"inputs": "a"}),
        ("drivethru", {"messages": [{"role": "system", "content": None}, *USER]}, {"messages": USER}),
        ("grug", {"inputs": [{"role": "user", "content": None}]}, {"inputs": ""}),
        ("grug", {"inputs": 7.5}, {"inputs": "7.5"}),
        ("grug", {"inputs": "a", "parameters": {"seed": -1}}, {"inputs": "a"}),
        ("grug", {"inputs": {"messages": [], "text": "a"}}, {"inputs": "a"}),
        ("safety", {"inputs": {"messages": []}, "messages": USER}, {"messages": USER}),
        ("safety", {"inputs": {"messages": USER}, "messages": []}, {"messages": USER}),
        ("safety", {"messages": USER, "parameters": {"top_p": 1.5}}, {"messages": USER}),
        ("atmic", {"inputs": "a", "parameters": {"top_p": 1.5, "temperature": -1}}, {"inputs": "a"}),
    ],
)
def test_built_in_profiles_answer_what_their_originals_answer(name, request_, same_as):
    serve, greedy = server(name), {"do_sample": False}
    replies = [serve({**body, "parameters": {**greedy, **body.get("parameters", {})}}) for body in (request_, same_as)]
    assert replies[0] == replies[1]


def test_safety_renders_tools_and_the_docs_say_so():
    serve, tools = server("safety"), [{"name": "add"}]
    assert serve({"messages": USER, "tools": tools}) != serve({"messages": USER})
    assert "`safety` renders `tools`" in Path(ROOT / "docs/profiles.md").read_text()
