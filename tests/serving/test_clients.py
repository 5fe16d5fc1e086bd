"""What the clients of an endpoint send, to both handlers, with plain `generate` as the oracle."""

import json
import re

import pytest
import tiny
from conftest import ROOT
from handling import exported, handler, served

import grugkit as gk

LENGTH = {"max_new_tokens": 12}
PROMPT = "<bos><|user|>Hi<|end|><|assistant|>"
USER = {"role": "user", "content": "Hi"}
LANGCHAIN = {"do_sample": False, "temperature": 0.8, "top_p": 0.95, "typical_p": 0.95, "max_new_tokens": 512}
LANGCHAIN |= {"stop": [], "watermark": False, "return_full_text": False}

pytestmark = pytest.mark.filterwarnings("ignore:.*had to be shortened")


@pytest.fixture(params=["plain", "full"], scope="module")
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def serve(kind, llama, tmp_path_factory):
    return served(exported(gk.load(llama, gk.Profile(defaults=LENGTH)), tmp_path_factory.mktemp(kind), handler=kind))


def text(serve, inputs="Hi", **parameters):
    return serve({"inputs": inputs, "parameters": {"seed": 1, **parameters}})[0]["generated_text"]


@pytest.mark.parametrize("name", ["stop", "stop_sequences", "stop_strings"])
def test_a_reply_ends_at_a_requests_stop(name, serve, llama):
    whole = tiny.text_of(llama, PROMPT, **LENGTH)
    calls = []
    with serve.handler.model.register_forward_hook(lambda *_: calls.append(1)):
        assert text(serve, **{name: ["never", whole[2:4]]}) == whole[:4] != whole
    assert len(calls) < 8


def test_a_token_that_runs_past_a_stop_is_cut():
    words = tiny.tokenizer()
    words.add_tokens([".and"])
    built, _ = tiny.scripted(tiny.model(vocab_size=len(words)), words, "ab.and so on")
    assert text(handler(built, words, gk.Profile()), stop=["."]) == "ab."


def test_a_prompt_that_is_too_long_is_refused_unless_the_profile_asks_for_shortening(kind, llama):
    profile = gk.Profile(defaults=LENGTH, context=40, chat=False, shots=[{"input": "a", "reference": "b"}])
    with pytest.raises(ValueError, match="106 tokens, and 28 fit; send less input$"):
        text(served(exported(gk.load(llama, profile), handler=kind)), "x" * 100)
    with pytest.raises(ValueError, match="example 0: the prompt has 106 tokens.*shorten='end'"):
        exported(gk.load(llama, profile), rows=[{"input": "x" * 100}])
    shortening = served(exported(gk.load(llama, profile.replace(shorten="end")), handler=kind))
    assert text(shortening, "x" * 100) == tiny.text_of(llama, "<bos>" + "x" * 27, **LENGTH)
    assert all(each.shorten for each in gk.PROFILES.values())


def test_system_turns_come_before_the_shots(kind, llama):
    model = gk.load(llama, gk.Profile(defaults=LENGTH, shots=[{"input": "a", "reference": "b"}]))
    turns = [{"role": "system", "content": "1"}, {"role": "system", "content": "2"}, USER]
    prompt = f"<bos><|system|>1<|end|><|system|>2<|end|><|user|>a<|end|><|assistant|>b<|end|>{PROMPT[5:]}"
    assert text(served(exported(model, handler=kind)), turns) == tiny.text_of(llama, prompt, **LENGTH)


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"temperature": ".7"}, {"do_sample": True, "temperature": 0.7}),
        ({"max_new_tokens": "08"}, {"max_new_tokens": 8}),
        ({"do_sample": "yes"}, {"do_sample": True}),
        ({"temperature": 1e-6}, {"do_sample": False}),
        ({"temperature": 2, "typical_p": 0.2}, {"do_sample": True, "temperature": 2.0, "typical_p": 0.2}),
        ({"generate_parameters": {"num_beams": 3, "max_new_tokens": 4}}, {"num_beams": 3, "max_new_tokens": 4}),
        (LANGCHAIN, {"max_new_tokens": 512}),
    ],
)
def test_a_value_has_one_reading(sent, meant, serve, llama):
    assert text(serve, **sent) == tiny.text_of(llama, PROMPT, 1, **LENGTH | meant)


def test_content_in_parts_is_read_and_messages_without_a_template_are_refused(kind, serve, tmp_path):
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    assert text(serve, [{"role": "user", "content": parts}]) == text(serve)
    with pytest.raises(ValueError, match="images and other media"):
        text(serve, [{"role": "user", "content": [{"type": "image_url"}]}])
    t5 = served(exported(gk.load(tiny.save(tmp_path / "t5", "t5", chat=None)), handler=kind))
    for inputs in ([USER], {"messages": [USER]}):
        with pytest.raises(ValueError, match="messages need a chat template"):
            text(t5, inputs)


def test_replaced_weights_are_logged(kind, tmp_path, caplog):
    folder = tiny.save(tmp_path / "model")
    served(exported(gk.load(folder), folder, handler=kind))
    assert "other weights" not in caplog.text
    served(tiny.save(folder, seed=9))
    assert "tuned for other weights" in caplog.text


@pytest.mark.parametrize("parameters", [{"generate_parameters": {}}, {"truncation": "do_not_truncate"}])
def test_clients_for_summaries_and_translations_find_their_fields(parameters, serve):
    fields = ("generated_text", "summary_text", "translation_text")
    assert serve({"inputs": "Hi", "parameters": parameters}) == [dict.fromkeys(fields, text(serve))]


@pytest.mark.parametrize(
    "request_",
    [
        {"stream": True},
        {"parameters": {"return_full_text": True}},
        {"parameters": {"truncate": 100}},
        {"parameters": {"grammar": {"type": "regex", "value": "a"}}},
        {"parameters": {"max_tokens": 3}},
        {"parameters": {"details": True}},
        {"parameters": {"best_of": 2}},
        {"parameters": {"num_return_sequences": 2}},
        {"parameters": {"tgt_lang": "de"}},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_before_the_model_runs(request_, serve):
    (name,) = request_.get("parameters", request_)
    hook = serve.handler.model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with hook, pytest.raises(ValueError, match=f"cannot serve {name}"):
        serve({"inputs": "Hi", **request_})


def test_max_length_is_honoured_or_refused(kind, serve, llama):
    if kind == "full":
        assert text(serve, max_length=9) == tiny.text_of(llama, PROMPT, max_length=9)
    else:
        with pytest.raises(ValueError, match="cannot serve max_length"):
            text(serve, max_length=9)


def test_a_value_that_asks_for_nothing_passes_and_an_unknown_name_is_logged(serve, caplog):
    names = ("return_full_text", "truncate", "grammar", "max_tokens", "max_length", "typical_p", "stop")
    for nothing in (False, [], None):
        assert text(serve, **dict.fromkeys(names, nothing)) == text(serve)
    assert text(serve, presence_penalty=0, candidates=1, best_of=1) == text(serve) and not caplog.text
    assert text(serve, colour="red") == text(serve) and "'colour'" in caplog.text


def test_the_manual_shows_how_to_keep_the_tuned_setting_from_langchain(kind, llama):
    folder = exported(gk.load(llama, gk.Profile(defaults={"temperature": 1.4, **LENGTH})), handler=kind)
    tuned = text(served(folder))
    assert text(served(folder), **LANGCHAIN) != tuned
    page = (ROOT / "docs" / "deploying.md").read_text()
    switched_off = re.findall(r"(\w+)=None", page.split("llm.bind(")[1].split(")")[0])
    assert text(served(folder), **LANGCHAIN | dict.fromkeys(switched_off)) == tuned
    assert '"locked": {' in page

    config = json.loads((folder / "handler_config.json").read_text())
    config["profile"]["locked"] = {"do_sample": True, "temperature": 1.4, "top_p": 1.0, "typical_p": 1.0, **LENGTH}
    (folder / "handler_config.json").write_text(json.dumps(config))
    assert text(served(folder), **LANGCHAIN) == tuned
