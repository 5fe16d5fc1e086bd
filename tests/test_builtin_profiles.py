"""The five built-in profiles, each on a tiny model of its real architecture: swept, exported, and served."""

import contextlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers as hf
from conftest import ROOT, serve_elsewhere
from handling import handler, handler_of, job_for, served

import grugkit as gk
from grugkit.serving.handler import read_request
from grugkit.serving.handler_features.base_weights import TOKEN_VARIABLES

USER = [{"role": "user", "content": "Hi"}]
TALK = [
    {"role": "system", "content": "S"},
    *USER,
    {"role": "assistant", "content": "Yo"},
    {"role": "user", "content": "Tea"},
]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CHAT = "<bos><|user|>Hi<|end|><|assistant|>"
RAW = "<|system|>S<|end|>\n<|user|>Hi<|end|>\n<|assistant|>\n"
ARTICLE = "### Даалгавар:\nДараах бичвэрийг хураангуйлж бич.\n\n### Бичвэр:\n{}\n\n### Хураангуй:\n"
TURNS = "<bos><start_of_turn>system\n{}<end_of_turn>\n<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n"


def phi3_pair():
    """Phi-3's ids: 32000 pads, 32001 is the assistant's marker, and 32007 ends a turn."""
    words, built = tiny.tokenizer(size=32000), tiny.model("phi3", vocab_size=32008, max_position_embeddings=4096)
    words.add_tokens([f"<|marker{n}|>" for n in range(8)], special_tokens=True)
    built.generation_config.update(
        do_sample=True, temperature=0.3, eos_token_id=[32001, *range(8, 102)], no_repeat_ngram_size=1, min_length=900
    )
    return built, words


def grug_cases(folder):
    def reply(prompt, seed=1, **changes):
        setting = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 20, "max_new_tokens": 1024, **changes}
        text = tiny.text_of(folder, prompt, seed, hf.AutoModelForImageTextToText, **setting)
        return [{"generated_text": text, "think": "", "answer": text.strip()}]

    seed, usual = {"parameters": {"seed": 1}}, reply(CHAT)
    tools = f"<bos><|system|>{json.dumps(TOOLS)}<|end|>{CHAT[5:]}"
    return [
        *(({"inputs": inputs, **seed}, usual) for inputs in ("Hi", USER, {"text": "Hi"}, {"messages": USER})),
        (
            {"inputs": {"messages": USER, "tools": TOOLS}, "parameters": {"seed": 1, "max_new_tokens": 9}},
            reply(tools, max_new_tokens=9),
        ),
        (
            {"inputs": "Hi", "parameters": {"temperature": -1, "max_new_tokens": "9"}},
            reply(CHAT, do_sample=False, max_new_tokens=9),
        ),
        (
            {"inputs": "Hi", "parameters": {"seed": 2, "top_k": 5, "repetition_penalty": 2}},
            reply(CHAT, 2, top_k=5, repetition_penalty=2.0),
        ),
    ]


def drivethru_cases(folder):
    def reply(prompt, **changes):
        setting = {"do_sample": True, "temperature": 0.2, "max_new_tokens": 120, **changes}
        return [{"generated_text": tiny.text_of(folder, prompt, 1, **setting).strip()}]

    seed, plain = {"parameters": {"seed": 1}}, TURNS.format("")
    later = TURNS.format("S") + "Yo<end_of_turn>\n<start_of_turn>user\nTea<end_of_turn>\n<start_of_turn>model\n"
    return [
        ({"inputs": "raw", **seed}, reply("<bos>raw")),
        ({"inputs": plain, **seed}, reply(plain)),  # fix: one BOS
        ({"messages": USER, "max_tokens": 5, "temperature": 0}, reply(plain, do_sample=False, max_new_tokens=5)),
        (
            {"inputs": "", "messages": USER, "max_new_tokens": 6, "temperature": 1.5, **seed},
            reply(plain, temperature=1.5, max_new_tokens=6),
        ),
        ({"inputs": {"messages": TALK}, **seed}, reply(later)),  # mends: messages inside inputs, and every turn
        ({"inputs": USER, "parameters": {"max_tokens": 4, "seed": 1}}, reply(plain, max_new_tokens=4)),
    ]


def atmic_cases(folder):
    def reply(**changes):
        setting = {
            "do_sample": False,
            "no_repeat_ngram_size": 0,
            "min_length": 0,
            "eos_token_id": 32007,
            "max_new_tokens": 350,
            "repetition_penalty": 1.15,
        }
        return [{"generated_text": tiny.text_of(folder, RAW, **{**setting, **changes})}]

    locked = {"temperature": 0.9, "do_sample": True, "num_beams": 3, "no_repeat_ngram_size": 1, "eos_token_id": 32001}
    return [
        ({"inputs": RAW, "parameters": None}, reply()),  # fix: null parameters
        ({"inputs": RAW, "parameters": {**locked, "max_new_tokens": 30}}, reply(max_new_tokens=30)),
        (
            {"inputs": RAW, "parameters": {"repetition_penalty": 1, "max_new_tokens": 30}},
            reply(repetition_penalty=1.0, max_new_tokens=30),
        ),
    ]


def mongolian_cases(folder):
    built, words = hf.AutoModelForCausalLM.from_pretrained(folder), tiny.tokenizer()

    def reply(article, asked=160, full=False, **changes):
        setting = {
            "num_beams": 4,
            "early_stopping": True,
            "no_repeat_ngram_size": 3,
            "eos_token_id": 2,
            "max_new_tokens": max(asked, 1),
            **changes,
        }
        tokens = tiny.generate(
            built, words(ARTICLE.format(article), add_special_tokens=False)["input_ids"], 1, **setting
        )
        text = words.decode(tokens, skip_special_tokens=True)
        whole = {"full_text": (ARTICLE.format(article) + text).strip()} if full else {}
        return {"summary_text": text.strip(), "used_new_tokens": len(tokens), "requested_new_tokens": asked, **whole}

    short, usual = {"max_new_tokens": 9}, reply("Морь")
    return [
        ({"inputs": " Морь\n"}, usual),  # fix: used_new_tokens is a count
        (
            {"inputs": ["Морь", "Бороо орлоо"], "parameters": short},
            {"results": [reply("Морь", 9), reply("Бороо орлоо", 9)]},
        ),
        ({"inputs": None, "article": "Морь"}, {"results": [usual]}),
        ({"inputs": {}, "article": "Морь", "parameters": {"max_new_tokens": 0}}, {"results": [reply("Морь", 0)]}),
        ({"inputs": "Морь", "parameters": {**short, "return_full_text": "true"}}, reply("Морь", 9, full=True)),
        (
            {"inputs": "Морь", "parameters": {"return_full_text": "false", "do_sample": "false", "temperature": 2}},
            usual,
        ),  # fix
        (
            {"inputs": "Морь", "parameters": {**short, "do_sample": True, "seed": 1}},
            reply("Морь", 9, do_sample=True, num_beams=1, early_stopping=False),
        ),
    ]


def safety_cases(folder):
    def reply(**changes):
        return {
            "generated_text": tiny.text_of(folder, CHAT, 1, **{"max_new_tokens": 256, "eos_token_id": 2, **changes})
        }

    return [
        ({"inputs": {"messages": USER}}, reply()),
        ({"inputs": "", "messages": USER, "parameters": {"temperature": 2, "do_sample": "false"}}, reply()),  # fix
        ({"messages": USER, "parameters": {"temperature": 2}}, reply()),
        (
            {"messages": USER, "parameters": {"do_sample": True, "seed": 1}},
            reply(do_sample=True, temperature=0.7, top_p=0.9),
        ),
    ]


KINDS = {"grug": "qwen3_5", "drivethru": "gemma4_text", "atmic": "phi3", "mongolian": "gpt2", "safety": "llama"}
CASES = {
    "grug": grug_cases,
    "drivethru": drivethru_cases,
    "atmic": atmic_cases,
    "mongolian": mongolian_cases,
    "safety": safety_cases,
}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    made = {}
    for name, kind in KINDS.items():
        root = tmp_path_factory.mktemp(name)
        for part in phi3_pair() if name == "atmic" else (tiny.model(kind), tiny.tokenizer()):
            part.save_pretrained(root / "model")
        inputs = [TALK, USER] if name in ("drivethru", "safety") else [RAW, "Морь"]
        space = {"do_sample": [False], "repetition_penalty": [1.3], "max_new_tokens": [10]}
        model = gk.load(root / "model", name, device="cpu")
        results = gk.sweep(
            model, [{"input": given} for given in inputs], space, metric=tiny.letters, holdout=0, store=None
        )
        with (
            pytest.warns(UserWarning, match="does not know")
            if name in ("grug", "drivethru")
            else contextlib.nullcontext()
        ):
            results.export(root / "same", setting=results.baseline)
            results.export(root / "full", setting=results.baseline, handler="full")
            results.export(root / "tuned", setting=1)
        made[name] = SimpleNamespace(
            root=root, model=model, results=results, inputs=inputs, cases=CASES[name](root / "model")
        )
    return made


@pytest.mark.parametrize("folder", ["same", "full"])
@pytest.mark.parametrize("name", KINDS)
def test_every_request_form(name, folder, exports):
    serve = served(exports[name].root / folder)
    for request, expected in exports[name].cases:
        assert serve(request) == expected, request
    assert len({json.dumps(expected) for _, expected in exports[name].cases}) > 1


@pytest.mark.parametrize("name", KINDS)
def test_a_tuned_export_gives_the_sweeps_outputs(name, exports):
    made = exports[name]
    replies = [served(made.root / "tuned")({"inputs": given}) for given in made.inputs]
    field = {"grug": "answer", "mongolian": "summary_text"}.get(name, "generated_text")
    assert [(r[0] if isinstance(r, list) else r)[field] for r in replies] == made.results.outputs.query("setting == 1")[
        "output"
    ].tolist()
    assert made.results.work["generate"] == 0
    needed = hf.__version__ if name in ("grug", "drivethru") else "4.51.3"
    assert f"transformers>={needed}\n" in (made.root / "tuned" / "requirements.txt").read_text()


@pytest.mark.parametrize("name", ["grug", "drivethru"])
def test_a_temperature_still_samples_after_a_greedy_export(name, exports):
    request = {
        "inputs": "Hi",
        "parameters": {"temperature": 3, "seed": 1, "max_new_tokens": 10, "repetition_penalty": 1},
    }
    tuned, same = (served(exports[name].root / folder) for folder in ("tuned", "same"))
    assert (
        tuned(request) == same(request) != tuned({**request, "parameters": {**request["parameters"], "temperature": 0}})
    )


@pytest.mark.hub
def test_exports_serve_the_same_under_the_endpoints_transformers(exports, pinned_transformers, tmp_path):
    known = [exports[name] for name in ("atmic", "mongolian", "safety")]
    jobs = {made.root / "same": [request for request, _ in made.cases] for made in known}
    expected = [[reply for _, reply in made.cases] for made in known]
    scaled = {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0}
    others = [tiny.save(tmp_path / kind, kind) for kind in ("t5", "bart")] + [
        tiny.save(tmp_path / "rope", rope_parameters=scaled)
    ]
    for index, source in enumerate([*others, "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"]):
        model = gk.load(
            source, gk.Profile(defaults={"max_new_tokens": 12, "num_beams": 2}, stop="the end"), device="cpu"
        )
        results = gk.sweep(model, [{"input": "Why is the sky blue?"}], [], metric=tiny.letters, holdout=0)
        jobs[results.export(f"export{index}")] = [{"inputs": "Why is the sky blue?"}]
        expected.append([[{"generated_text": results.outputs["output"][0]}]])
    assert serve_elsewhere(jobs, pinned_transformers) == {"transformers": "4.51.3", "replies": expected}


def scripted_server(name, text, chat=tiny.CHAT):
    return handler(*tiny.scripted(tiny.model(), tiny.tokenizer(chat), text), gk.PROFILES[name])


@pytest.mark.parametrize(
    ("opened", "text", "think", "answer"),
    [
        (False, "<think> a </think> b </think>", "a", "b </think>"),
        (False, " b ", "", "b"),
        (False, "<think> cut off", "cut off", ""),
        (True, "cut off", "cut off", ""),
        (True, "a</think>b", "a", "b"),
    ],
)
def test_grug_splits_off_reasoning(opened, text, think, answer):
    serve = scripted_server("grug", text, tiny.CHAT + "{{ '<think>\\n' }}" * opened)
    assert serve({"inputs": "Hi"}) == [{"generated_text": text, "think": think, "answer": answer}]


def test_grug_scores_the_answer_and_counts_cut_off_reasoning():
    pair = tiny.scripted(tiny.model(), tiny.tokenizer(), "<think>maybe 7</think>It is 7")
    model = gk.load(pair, gk.PROFILES["grug"].replace(loader=None))
    results = gk.sweep(
        model, [{"input": "q", "reference": "7"}], {"max_new_tokens": [14]}, metric="number_match", holdout=0
    )
    assert results.table[["max_new_tokens", "number_match", "think_cut_off"]].values.tolist() == [
        [1024, 1, 0],
        [14, 0, 1],
    ]


def test_clamps():
    for name, asked, allowed in [("grug", 99999, 8192), ("mongolian", "9000", 512), ("mongolian", -3, 1)]:
        request = {"inputs": "x", "parameters": {"max_new_tokens": asked}}
        serve = scripted_server(name, "a")
        assert read_request(request, serve.config)[1] == {"max_new_tokens": allowed}
        assert name == "grug" or serve(request)["requested_new_tokens"] == int(asked)


def test_drivethru_stops_at_the_end_of_the_turn():
    serve = scripted_server("drivethru", " One tea. <end_of_turn>and on and on")
    (tokens,) = serve.generate([job_for(serve, "x")])
    assert (serve({"inputs": "x"})[0]["generated_text"], len(tokens)) == ("One tea.", len(" One tea. <end_of_turn>"))


def test_atmic_keeps_the_assistant_marker_and_stays_in_the_context(exports):
    server = handler_of(exports["atmic"].model)
    setting = server.resolver.setting({"max_new_tokens": 2000})
    job = job_for(server, RAW.replace("Hi", "x" * 5000), setting)
    assert job.prompt.text.startswith("<|system|>") and job.prompt.text.endswith("<|end|>\n<|assistant|>\n")
    assert (len(job.prompt.ids), job.setting["max_new_tokens"]) == (3500, 596)


def test_mongolian_shortens_the_article_by_the_budget_of_each_setting(exports):
    made, article = exports["mongolian"], "x" * 2000
    room = 1024 - len(ARTICLE.format("").encode())
    assert made.model.prompt(article) == ARTICLE.format("x" * (room - 160))
    with pytest.warns(UserWarning, match="shortened"):
        results = gk.sweep(
            made.model,
            [{"input": article}],
            {"max_new_tokens": [4]},
            baseline={"max_new_tokens": 9},
            metric=tiny.letters,
            holdout=0,
        )
    setting = {"num_beams": 4, "early_stopping": True, "no_repeat_ngram_size": 3, "eos_token_id": 2}
    expected = [
        tiny.text_of(made.root / "model", ARTICLE.format("x" * (room - n)), max_new_tokens=n, **setting).strip()
        for n in (9, 4)
    ]
    assert results.outputs["output"].tolist() == expected


def test_safety_shows_a_example_request(exports):
    with pytest.raises(ValueError, match=r'\{"inputs": \{"messages": \['):
        handler_of(exports["safety"].model)({"inputs": "Hi"})


@pytest.mark.parametrize("holds", ["a tokenizer", "an adapter", "weights"])
def test_safety_loads_what_its_folder_holds(holds, tmp_path):
    base, folder = tiny.save(tmp_path / "base", chat="{{ 'not this template' }}"), tmp_path / "own"
    tiny.tokenizer().save_pretrained(folder)
    oracle = hf.AutoModelForCausalLM.from_pretrained(base)
    ids = tiny.tokenizer()(CHAT, add_special_tokens=False)["input_ids"]
    untouched = tiny.generate(oracle, ids, max_new_tokens=8, eos_token_id=2)
    if holds == "an adapter":
        import peft

        torch.manual_seed(0)
        oracle = peft.get_peft_model(
            oracle, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
        ).eval()
        oracle.save_pretrained(folder)
    elif holds == "weights":
        oracle = tiny.model(seed=5)
        oracle.save_pretrained(folder)
    tokens = tiny.generate(oracle, ids, max_new_tokens=8, eos_token_id=2)
    assert (tokens == untouched) == (holds == "a tokenizer")
    model = gk.load(folder, gk.PROFILES["safety"].replace(weights=str(base)))
    results = gk.sweep(model, [{"input": "Hi"}], [], baseline={"max_new_tokens": 8}, metric=tiny.letters, holdout=0)
    moved = shutil.move(results.export(folder), tmp_path / "moved")
    expected = tiny.tokenizer().decode(tokens, skip_special_tokens=True)
    assert (
        served(moved)({"messages": USER}) == {"generated_text": expected} and results.outputs["output"][0] == expected
    )
    assert ("peft" in Path(moved, "requirements.txt").read_text()) == (holds == "an adapter")


@pytest.mark.parametrize("variable", [None, *TOKEN_VARIABLES])
def test_gated_weights_say_where_the_token_goes(variable, monkeypatch):
    for name in TOKEN_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv(variable, "hf_secret")
    sent = []

    def hub(*_, token, **__):
        sent.append(token)
        raise OSError("You are trying to access a gated repo.")

    monkeypatch.setattr(hf.utils, "cached_file", hub)
    with pytest.raises(OSError, match="gated.*HF_TOKEN") as caught:
        gk.load("meta-llama/Meta-Llama-3.1-8B-Instruct", "safety")
    assert sent == ["hf_secret" if variable else None] and "hf_secret" not in str(caught.value)


def test_a_profile_on_another_model_works_or_names_the_fields(llama):
    for name, fields in [
        ("atmic", "eos_token_id=None, pad_token_id=None"),
        ("drivethru", "loader=None"),
        ("grug", "loader=None"),
    ]:
        with pytest.raises(ValueError, match=rf"profile.replace\({fields}\)"):
            gk.load(llama, name)
    model = gk.load(llama, gk.PROFILES["atmic"].replace(eos_token_id=None, pad_token_id=None))
    assert model.generate(RAW, max_new_tokens=6) == tiny.text_of(
        llama, RAW, max_new_tokens=6, repetition_penalty=1.15, eos_token_id=2
    )


def test_a_sixth_handler_is_only_data(llama):
    """The example of docs/profiles.md."""
    code = (ROOT / "docs" / "profiles.md").read_text().split("```python\n")[1].split("```")[0]
    names = {}
    exec(code, names)
    reply = handler_of(gk.load(llama, names["profile"]))(
        {"inputs": {"question": "Why", "context": "So"}, "max_tokens": 5}
    )
    ids = tiny.tokenizer()("Context: So\nQuestion: Why\nAnswer:")["input_ids"]
    tokens = tiny.generate(tiny.model(), ids, max_new_tokens=5, num_beams=2)
    text = tiny.tokenizer().decode(tokens, skip_special_tokens=True)
    assert reply == {"answer": text.strip(), "tokens": len(tokens)} and "\n" not in text
