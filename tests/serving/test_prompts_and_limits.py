"""The handler under the default profile: prompts, requests and limits."""

import pytest
import tiny
import torch
import transformers
from handling import handler, job_for
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from grugkit import Profile
from grugkit.serving.handler import read_request

USER = [{"role": "user", "content": "Hi"}]


def server(built=None, **fields):
    return handler(built or tiny.model(), tiny.tokenizer(), Profile(**{"defaults": {"max_new_tokens": 6}, **fields}))


def rendered(given, budget=1000, **fields):
    serve = server(**{"max_input_tokens": budget, "shorten": "end", **fields})
    prompt = job_for(serve, given).prompt
    assert len(prompt.ids) <= budget
    return serve.tokenizer.decode(prompt.ids)


@pytest.mark.parametrize(
    ("given", "fields", "expected"),
    [
        ("Hi", {}, "<bos><|user|>Hi<|end|><|assistant|>"),
        ("Hi", {"chat": False}, "<bos>Hi"),
        ("<bos>Hi", {"chat": False}, "<bos>Hi"),
        ("Hi", {"chat": False, "add_special_tokens": False, "system": "S"}, "S\n\nHi"),
        (USER, {"template": "Q: {input}", "system": "S"}, "<bos><|system|>S<|end|><|user|>Q: Hi<|end|><|assistant|>"),
        ("{x} {input} }{", {"chat": False, "template": '{"k": 1} {input}'}, '<bos>{"k": 1} {x} {input} }{'),
    ],
)
def test_prompts(given, fields, expected):
    assert rendered(given, **fields) == expected


def test_a_long_input_is_shortened_and_the_tail_stays():
    assert rendered("abcdefghijklmnop", 12, template="{input} A:") == "<bos><|user|>abcde A:<|end|><|assistant|>"
    assert rendered("abcdefghijklmnop", 7, chat=False, shorten="middle") == "<bos>abcnop"
    talk = [
        {"role": role, "content": text}
        for role, text in zip(["system", "user", "assistant", "user"], ["S", "old" * 9, "reply", "new"], strict=True)
    ]
    assert rendered(talk, 20) == "<bos><|system|>S<|end|><|user|>new<|end|><|assistant|>"
    with pytest.raises(ValueError, match="no room"):
        rendered("abc", 5, template="a long template {input}")


@pytest.mark.parametrize(("own", "expected"), [(None, "ab"), (2, "abcd"), ("tokenizer", "abcd")])
def test_any_eos_of_the_generation_config_stops_unless_the_profile_names_one(own, expected):
    built, _ = tiny.scripted(tiny.model(), tiny.tokenizer(), "ab<|end|>cd")
    assert server(built, eos_token_id=own)({"inputs": "x"}) == [{"generated_text": expected}]


def test_the_requests_temperature_beats_the_models():
    built = tiny.model()
    built.generation_config.update(do_sample=True, temperature=0.1)
    ids = tiny.tokenizer()("Hi")["input_ids"]
    hot, cold = (tiny.generate(built, ids, 3, temperature=t, max_new_tokens=6) for t in (1.0, 0.1))
    reply = server(built, chat=False)({"inputs": "Hi", "parameters": {"temperature": 1, "seed": 3}})
    assert hot != cold and reply == [{"generated_text": tiny.tokenizer().decode(hot, skip_special_tokens=True)}]


def test_a_total_length_in_the_models_config_counts_the_prompt():
    built = tiny.model()
    built.generation_config.update(max_length=12, min_length=12)
    expected = tiny.generate(built, tiny.tokenizer()("Hello")["input_ids"])
    serve = server(built, chat=False, defaults={}, reply={"n": "new_tokens"})
    assert serve({"inputs": "Hello"}) == [{"n": 6}] and len(expected) == 6


def test_a_stop_string_that_the_tokenizer_cannot_write_never_stops(caplog):
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(WordLevel({f"w{n}": n for n in range(tiny.VOCABULARY)}, "w3")), eos_token="w2"
    )
    replies = [handler(tiny.model(), words, Profile(stop=stop))({"inputs": "w20"}) for stop in ("\n", ())]
    assert replies[0] == replies[1] and "cannot write" in caplog.text


def test_a_model_with_no_context_length_is_still_bounded():
    with pytest.raises(ValueError, match="20003 tokens, and 16384 fit"):
        server(tiny.model("t5"))({"inputs": "x" * 19_999})


def test_a_seed_does_not_fix_later_requests():
    serve = server()
    before = torch.get_rng_state()
    serve({"inputs": "x", "parameters": {"temperature": 2, "seed": 1}})
    assert torch.equal(before, torch.get_rng_state())


def test_parameters_are_coerced(caplog):
    given = {"temperature": 2, "top_k": "5", "top_p": None, "do_sample": "false", "seed": "7", "custom_generate": "a/b"}
    _, changes = read_request({"inputs": "x", "parameters": given}, server().config)
    assert changes == {"temperature": 2.0, "top_k": 5, "do_sample": False, "seed": 7}
    assert type(changes["temperature"]) is float and "custom_generate" in caplog.text


def nested(depth):
    data = []
    for _ in range(depth):
        data = [data]
    return data


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"inputs": "x", "parameters": {"top_p": "high"}}, "top_p must be"),
        ({"inputs": "x", "parameters": [1]}, "parameters must be"),
        ({"inputs": "x", "parameters": {"forced_eos_token_id": 10**6}}, "token ids from 0 to 263"),
        ({"inputs": None}, "as in"),
        ({"inputs": []}, "as in"),
        ({"inputs": True}, "must be text"),
        ({"inputs": [{"role": "user"}]}, "messages must look like"),
        ({"inputs": "x", "parameters": {"num_beams": 10**6}}, "num_beams is 1,000,000, over the limit of 64"),
        ({"inputs": ["x"] * 257}, "batch is 257"),
        ({"inputs": "x" * 2_000_001}, "input_chars"),
        ({"inputs": "x", "extra": "y" * 8_000_001}, "request_chars"),
        ({"inputs": nested(5000)}, "nesting"),
    ],
)
def test_bad_requests_are_refused_before_the_model_runs(request_, message):
    serve = server()
    serve.model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(ValueError, match=message):
        serve(request_)


def test_limits_can_be_raised():
    assert len(server(limits={"batch": 257}, defaults={"max_new_tokens": 1})({"inputs": ["x"] * 257})) == 257
