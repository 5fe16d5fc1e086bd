"""A closed set of answers, on the tree, in `generate`, in an export and on a server."""

import json

import numpy as np
import pytest
import tiny
import transformers as hf
from handling import served

import grugkit as gk

CHOICES = ["a", "ab", "abc d", "Zé", "no"]
ROWS = [{"input": f"question {n * 37}"} for n in range(6)]


def sweep(model, space, **options):
    return gk.sweep(model, ROWS, space, metric=tiny.letters, holdout=0, store=None, progress=False, **options)


@pytest.mark.parametrize(("kind", "loader"), [("llama", hf.AutoModelForCausalLM), ("t5", hf.AutoModelForSeq2SeqLM)])
def test_they_equal_generate_under_its_own_constraint(kind, loader, tmp_path):
    folder = tiny.save(tmp_path / "m", kind)
    model = gk.load(folder, gk.Profile(chat=False, defaults={"max_new_tokens": 8}), device="cpu")
    results = sweep(model, [{"choices": CHOICES}, {"choices": CHOICES, "temperature": [3], "top_k": [0]}], samples=3)
    assert results.work["generate"] == 0
    words, built = model.tokenizer, loader.from_pretrained(folder)
    spellings = [words.encode(gap + text, add_special_tokens=False) for text in CHOICES for gap in ("", " ")]
    paths = [[*tokens, end] for tokens in spellings for end in np.ravel(built.generation_config.eos_token_id).tolist()]
    rows = results.outputs.query("setting > 0").merge(results.examples, on="id")
    for row in rows.itertuples():
        ids = words(row.input)["input_ids"]
        start = 1 if kind == "t5" else len(ids)

        def allowed(_, sequence, start=start):
            new = sequence[start:].tolist()
            return [path[len(new)] for path in paths if path[: len(new)] == new]

        sampling = {"do_sample": True, "temperature": 3.0, "top_k": 0} if row.do_sample else {}
        seed = row.seed if row.do_sample else None
        tokens = tiny.generate(built, ids, seed, max_new_tokens=8, prefix_allowed_tokens_fn=allowed, **sampling)
        assert row.output == words.decode(tokens, skip_special_tokens=True).strip()
    assert rows["output"].nunique() > 1 and set(rows["output"]) <= set(CHOICES)

    serve = served(results.export("out", setting=1))
    for row in rows.query("setting == 1").itertuples():
        assert serve({"inputs": row.input}) == [{"generated_text": row.output}]
    assert serve({"inputs": "Hi", "parameters": {"num_beams": 3}})[0]["generated_text"] in CHOICES


@pytest.mark.parametrize("written", ["a", "ab", "abc d"])
def test_one_may_be_the_start_of_another(written):
    model = gk.load(tiny.scripted(tiny.model(), tiny.tokenizer(), written), gk.Profile(choices=CHOICES))
    assert model.generate("Hi") == written


def test_they_bind_the_answer_and_not_the_reasoning():
    profile = gk.Profile(choices=CHOICES, think_tags=["[", "]"], defaults={"max_new_tokens": 20})
    model = gk.load(tiny.scripted(tiny.model(), tiny.tokenizer(), "[why?]nothing"), profile)
    assert model.explore("Hi", []).table[["think", "output"]].to_numpy().tolist() == [["why?", "no"]]


def test_a_profiles_choices_are_the_baseline_and_can_be_switched_off(model):
    results = sweep(model.with_profile(model.profile.replace(choices=CHOICES)), {"choices": [None]})
    by_setting = results.outputs.groupby("setting")["output"].agg(list)
    assert set(by_setting[0]) <= set(CHOICES) and not set(by_setting[1]) & set(CHOICES)
    for number in (0, 1):
        reply = served(results.export("out", setting=number))({"inputs": ROWS[0]["input"]})
        assert reply == [{"generated_text": by_setting[number][0]}]


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"choices": ["a", "b<|end|>"]}, "cannot write the choice 'b<"),
        ({"choices": ["a", " b"]}, "no white space around"),
        ({"choices": [[1, 2]]}, "list of texts"),
        ({"choices": ["far too long for it"]}, "need max_new_tokens=21"),
        ({"choices": ["a b"], "stop_strings": [[" "]]}, "would cut one of the choices"),
        ({"choices": ["a"], "json_schema": {"type": "integer"}}, "both bind the answer"),
    ],
)
def test_choices_that_cannot_be_served_are_refused_before_anything_is_generated(model, space, message, monkeypatch):
    monkeypatch.setattr(type(model.backend), "run", None)
    with pytest.raises(ValueError, match=message):
        sweep(model, space)


def test_a_server_gets_them_in_its_own_form(model):
    results = sweep(model, {"choices": ["a", 'b"']})
    bodies = {
        target: json.loads((results.export(target, setting=1, target=target) / "request.json").read_text())["body"]
        for target in ("vllm", "llama.cpp")
    }
    assert bodies["vllm"]["structured_outputs"] == {"choice": ["a", 'b"']}
    assert bodies["llama.cpp"]["grammar"] == r'root ::= "a" | "b\""'
    with pytest.raises(ValueError, match="Ollama cannot serve choices"):
        results.export("ollama", setting=1, target="ollama")
