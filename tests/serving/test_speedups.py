"""A cached opening, batches and prompt lookup save work, and leave the text of `generate` as it is."""

import contextlib
import logging
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from conftest import serve_elsewhere
from handling import exported, features_of, handler, served

import grugkit as gk
from grugkit.serving.handler_features import batching, prefix_cache

SYSTEM = "You answer the questions of people who have come a long way to ask them. Be brief."
TEXTS = ["a", "aa a", "What is it?", "abab abab ab", "Where does the road go, and when?", "Hi"]
LENGTH = {"max_new_tokens": 8}
QUIET = {"metric": tiny.letters, "progress": False}
BANS = {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "min_new_tokens": 3}


@contextlib.contextmanager
def forward_calls(built):
    """The rows and the tokens of each."""
    shapes = []

    def note(_, arguments, keywords):
        shapes.append(tuple(keywords.get("decoder_input_ids", keywords.get("input_ids")).shape))

    with built.register_forward_pre_hook(note, with_kwargs=True):
        yield shapes


def texts_of(serve, inputs, **parameters):
    return [reply["generated_text"] for reply in serve({"inputs": inputs, "parameters": parameters})]


def by_generate(built, words, inputs, system=None, **setting):
    texts = []
    for text in inputs:
        turns = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": text}]
        ids = words.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        texts.append(words.decode(tiny.generate(built, ids, **LENGTH | setting), skip_special_tokens=True))
    return texts


# For each: whether it reads an opening once, runs a list in a batch, and does both at once.
KINDS = {
    "llama": (True, True, True),
    "gpt2": (True, True, True),
    "gemma3_text": (True, True, False),
    "gemma4_text": (True, True, False),
    "qwen3_5": (True, True, False),
    "lfm2": (True, True, False),
    "granitemoehybrid": (True, True, False),
    "recurrent_gemma": (False, False, False),
    "t5": (False, True, True),
    "bart": (False, True, True),
    "switch_transformers": (False, False, False),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_architecture_gives_the_text_of_generate(kind):
    built, words = tiny.model(kind), tiny.tokenizer()
    taken = {}
    for system in (None, SYSTEM):
        serve = handler(built, words, gk.Profile(system=system, defaults=LENGTH))
        for setting in (BANS, {"num_beams": 2}):
            expected = by_generate(built, words, TEXTS[2:], system, **setting)
            assert texts_of(serve, TEXTS[2:], **setting) == expected
            assert texts_of(serve, TEXTS[2], **setting) == expected[:1]
        with forward_calls(built) as shapes:
            assert texts_of(serve, TEXTS[2:4], prompt_lookup_num_tokens=3) == by_generate(
                built, words, TEXTS[2:4], system
            )
        taken[system] = shapes[0]
    reads_once = not built.config.is_encoder_decoder and taken[SYSTEM][1] < len(SYSTEM)
    assert (reads_once, taken[None][0] == 2, taken[SYSTEM][0] == 2) == KINDS[kind]


PARAMETERS = {
    "num_beams": [2, 3],
    "early_stopping": [True, "never"],
    "repetition_penalty": [0.3, 3],
    "no_repeat_ngram_size": [1, 2, 3],
    "presence_penalty": [-3, 2],
    "min_new_tokens": [4],
    "max_length": [125],
    "stop": [["e", "A", "x", "7"]],
    "prompt_lookup_num_tokens": [1, 5],
    "encoder_repetition_penalty": [3],
    "bad_words_ids": [[[72, 72]]],
}
PROFILES = [
    {},
    {"stop": ["a", "B", "3"]},
    {"template": "{input}<t>", "think_tags": ["<t>", "</t>"], "stop": ["e"], "thinking_message": "."},
    {"choices": ["x", "xy", "a b"]},
    {"defaults": {"json_schema": {"enum": ["a b", 12, [1]]}}},
    {"nearest_shots": 1, "pool": [{"input": text, "reference": "r"} for text in ("a b", "the road")]},
]


@pytest.mark.parametrize("fields", PROFILES)
def test_with_and_without_speedups_the_replies_are_the_same(fields):
    rng = random.Random(str(fields))
    words = tiny.tokenizer(chat=None)
    reply = {"text": "text", "answer": "answer", "tokens": "new_tokens"}
    for kind, system in [("llama", SYSTEM), ("gpt2", None), ("bart", None)]:
        built = tiny.model(kind)
        defaults = {"max_new_tokens": 14, **fields.get("defaults", {})}
        if "think_tags" in fields:
            defaults["thinking_budget"] = 3
        profile = gk.Profile(system=system, reply=reply, add_special_tokens=False, **fields | {"defaults": defaults})
        quick, plain = handler(built, words, profile), handler(built, words, profile, speedups=False)
        for _ in range(3):
            parameters = {name: rng.choice(PARAMETERS[name]) for name in rng.sample(list(PARAMETERS), 3)}
            if kind != "llama" or "nearest_shots" in fields:
                parameters.pop("max_length", None)
            request = {"inputs": rng.sample(TEXTS[:4], rng.choice([1, 3, 3])), "parameters": parameters}
            assert quick(request) == plain(request), (kind, request)


def test_the_opening_is_read_at_the_start_and_exported_only_where_it_is_long(llama, tmp_path):
    model = gk.load(llama, gk.Profile(system=SYSTEM, defaults=LENGTH))
    folder = exported(model)
    serve = served(folder)
    with forward_calls(serve.handler.model) as shapes:
        assert texts_of(serve, "Hi") == by_generate(model.model, model.tokenizer, ["Hi"], SYSTEM)
    assert shapes[0] == (1, len(["<|user|>", "H", "i", "<|end|>", "<|assistant|>"]))
    assert "prefix_cache" in features_of(folder)

    short = model.with_profile(model.profile.replace(system="Be brief."))
    assert "prefix_cache" not in features_of(exported(short, "short"))
    with_tools = [{"input": "Hi", "tools": [{"name": "f", "description": SYSTEM}]}]
    assert "prefix_cache" in features_of(exported(short, "tools", [{"input": "Ho"}, *with_tools]))
    t5 = gk.load(tiny.save(tmp_path / "t5", "t5", chat=None), model.profile.replace(limits={"batch": 1}))
    assert features_of(exported(t5, "encoder")) == set()


def test_an_opening_that_requests_bring_is_read_once_and_only_a_few_are_kept():
    built, words = tiny.model(), tiny.tokenizer()
    serve = handler(built, words, gk.Profile(system=SYSTEM, defaults=LENGTH))
    for number in (1, 2, 1, 3, 1):
        turns = [{"role": "system", "content": f"{number} {SYSTEM}"}, {"role": "user", "content": "Hi"}]
        expected = by_generate(built, words, ["Hi"], turns[0]["content"])
        with forward_calls(built) as shapes:
            assert texts_of(serve, turns) == expected
    assert shapes[0][1] < 10 and len(serve.speedups.prefix_cache.caches) == prefix_cache.PREFIXES_KEPT


def test_a_batch_leaves_no_positions_behind_for_the_next_request():
    built, words = tiny.model("qwen3_5"), tiny.tokenizer()
    serve = handler(built, words, gk.Profile(system=SYSTEM, defaults=LENGTH))
    expected = by_generate(built, words, ["Hi"], SYSTEM)
    assert texts_of(serve, "Hi") == expected and serve.speedups.prefix_cache.can_copy_cache
    texts_of(serve, [[{"role": "system", "content": "S"}, {"role": "user", "content": text}] for text in "abc"])
    assert texts_of(serve, "Hi") == expected


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_requests_from_two_threads_do_not_touch_each_others_cache(kind):
    built, words = tiny.model(kind), tiny.tokenizer()
    serve = handler(built, words, gk.Profile(system=SYSTEM, defaults=LENGTH))
    expected = by_generate(built, words, TEXTS[:4], SYSTEM, min_new_tokens=8)
    texts_of(serve, "warm")
    in_step = threading.Barrier(2, timeout=20)  # so that every forward call of one lies between two of the other

    def wait(*_):
        in_step.wait()

    with built.register_forward_pre_hook(wait), ThreadPoolExecutor(2) as threads:
        found = list(threads.map(lambda text: texts_of(serve, text, min_new_tokens=8)[0], TEXTS[:4]))
    assert found == expected


def test_a_model_that_fails_a_trial_goes_without_and_the_log_says_so(caplog):
    built, words = tiny.model(), tiny.tokenizer()

    def by_place_in_the_call(_, arguments, output):
        return output + torch.arange(output.shape[1])[:, None] / 3

    built.get_input_embeddings().register_forward_hook(by_place_in_the_call)
    with caplog.at_level(logging.WARNING):
        for system in (None, SYSTEM):
            serve = handler(built, words, gk.Profile(system=system, defaults=LENGTH))
            assert texts_of(serve, TEXTS) == by_generate(built, words, TEXTS, system)
    assert "without a prefix cache" in caplog.text and "without batches, as a trial" in caplog.text


def test_batches_are_bounded_and_survive_running_out_of_memory(monkeypatch):
    built, words = tiny.model(), tiny.tokenizer()
    serve = handler(built, words, gk.Profile(defaults={"max_new_tokens": 1}))
    inputs = ["x" * 700, *"abcde"]
    expected = by_generate(built, words, inputs, max_new_tokens=1)
    texts_of(serve, inputs)
    with forward_calls(built) as shapes:
        assert texts_of(serve, inputs) == expected
        monkeypatch.setattr(batching, "BATCH_TOKENS", 3 * 6)
        assert texts_of(serve, inputs) == expected
    assert shapes == [(5, 5), (1, 704), (3, 5), (2, 5), (1, 704)]

    def too_small(_, arguments, keywords):
        if len(keywords["input_ids"]) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")

    built.register_forward_pre_hook(too_small, with_kwargs=True)
    assert texts_of(serve, inputs) == expected


def test_a_list_samples_in_a_batch_unless_it_has_a_seed():
    built, words = tiny.model(), tiny.tokenizer()
    serve = handler(built, words, gk.Profile(defaults=LENGTH))
    sampling = {"do_sample": True, "temperature": 2.0, "top_k": 50}
    assert texts_of(serve, TEXTS, seed=5, **sampling) == by_generate(built, words, TEXTS, seed=5, **sampling)
    with forward_calls(built) as shapes:
        assert len(set(texts_of(serve, ["a"] * 4, **sampling))) > 1
    assert shapes[-1][0] == 4


def quoting_model(step=1):
    """After each letter it writes the one so far on in the alphabet, whatever came before."""
    built, words = tiny.model(), tiny.tokenizer(chat=None)

    def next_letter(_, arguments, keywords, output):
        ids = keywords["input_ids"][:, -output.logits.shape[1] :]
        output.logits.copy_(9 * torch.nn.functional.one_hot(ids + step, tiny.VOCABULARY + 1)[..., :-1])

    built.register_forward_hook(next_letter, with_kwargs=True)
    return built, words


def test_padding_forms_no_banned_ngram():
    built, words = quoting_model(step=0)
    serve = handler(built, words, gk.Profile(add_special_tokens=False, defaults={"max_new_tokens": 1}))
    assert texts_of(serve, ["b", "abcd"], no_repeat_ngram_size=2) == ["b", "d"] and serve.speedups.batcher.can_pad


@pytest.mark.parametrize(
    ("parameters", "text", "calls"),
    [({}, "cdefghijklmn", 2), ({"stop": "ef"}, "cdef", 1), ({"max_new_tokens": 3}, "cde", 1)],
)
def test_prompt_lookup_takes_fewer_calls_and_ends_where_greedy_decoding_does(parameters, text, calls):
    built, words = quoting_model()
    serve = handler(built, words, gk.Profile(defaults={"max_new_tokens": 12, "prompt_lookup_num_tokens": 7}))
    with forward_calls(built) as shapes:
        assert texts_of(serve, "abcdefghijklmnopqrstuvwxyz ab", **parameters) == [text]
    assert len(shapes) == calls


def test_a_sweep_generates_nothing_for_prompt_lookup_and_latency_measures_it(model, examples):
    with pytest.warns(UserWarning, match="changes time and not text"):
        results = gk.sweep(model, examples[:5], {"prompt_lookup_num_tokens": [0, 4, 8]}, holdout=0, **QUIET)
    assert len(results.outputs) == 15 and (results.work["tree"], results.work["generate"]) == (5, 0)
    assert "prompt_lookup_num_tokens" not in results.setting({"prompt_lookup_num_tokens": 4, "num_beams": 2})

    sent = []
    generate = model.model.generate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model.model, "generate", lambda **given: sent.append(given) or generate(**given))
        results.latency({"prompt_lookup_num_tokens": 4}, requests=1)
    assert [each.get("prompt_lookup_num_tokens") for each in sent] == [None, 4] * 2
    assert "prompt_lookup" in features_of(results.export("quick", setting=1))
    assert "prompt_lookup" not in features_of(results.export("plain", setting=0))


def test_prompt_lookup_is_named_where_it_can_do_nothing(examples):
    t5 = gk.load((tiny.model("t5"), tiny.tokenizer(chat=None)), gk.Profile(defaults=LENGTH))
    with pytest.warns(UserWarning, match="prompt_lookup_num_tokens has no effect on this model"):
        gk.sweep(t5, examples[:2], {"prompt_lookup_num_tokens": 4}, holdout=0, **QUIET)


def test_in_16_bits_what_runs_as_served_takes_the_exports_speedups(llama, examples):
    model = gk.load(llama, gk.Profile(system=SYSTEM, defaults=LENGTH), dtype="bfloat16")
    with forward_calls(model.model) as shapes:
        results = gk.sweep(model, examples[:4], [], holdout=0, as_served=True, **QUIET)
    assert sum(length > len(SYSTEM) for _, length in shapes) == 1
    serve = served(results.export("out"))
    assert [texts_of(serve, row["input"])[0] for row in examples[:4]] == results.outputs["output"].tolist()


@pytest.mark.hub
def test_the_text_is_the_same_under_the_endpoints_transformers(tmp_path, pinned_transformers):
    ends_early = {"num_beams": 2, "max_new_tokens": 30}
    settings = [BANS, {"num_beams": 3, "early_stopping": True}, {"prompt_lookup_num_tokens": 3}]
    requests = [{"inputs": inputs, "parameters": each} for each in settings for inputs in (TEXTS, TEXTS[3])]
    requests.append({"inputs": [str(37 * number) for number in range(24)], "parameters": ends_early})
    jobs = {}
    for kind in ("llama", "gemma2"):
        folder = tiny.save(tmp_path / kind, kind, generation={"eos_token_id": list(range(20, 100, 9))})
        model = gk.load(folder, gk.Profile(system=SYSTEM, defaults=LENGTH))
        quick, plain = (exported(model, f"{kind} {name}", handler="full") for name in ("quick", "plain"))
        (plain / "handler_features" / "speedups.py").unlink()
        jobs |= {quick: requests, plain: requests}
    replies = serve_elsewhere(jobs, pinned_transformers)["replies"]
    assert replies[::2] == replies[1::2]
