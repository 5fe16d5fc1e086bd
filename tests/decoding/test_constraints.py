"""Thinking budgets and schemas, against `generate` with a few lines of processor."""

import itertools
import json

import jsonschema
import pytest
import tiny
import torch
from handling import handler
from oracle import TEXTS, make_jobs, run

from grugkit.decoding.engine import run_generate
from grugkit.profiles.profile import Profile
from grugkit.serving.handler import read_output

KINDS = ["llama", "qwen3_5", "bart"]
WAYS = [{}, {"repetition_penalty": 1.4}, {"temperature": 1.2, "top_k": 20}]
MESSAGE = " Enough."
PET = {
    "type": "object",
    "properties": {"pet": {"enum": ["cat", "cow", "dog"]}, "fed": {"type": "boolean"}, "age": {"enum": [1, 12, 3]}},
    "required": ["pet", "fed", "age"],
    "additionalProperties": False,
}
PETS = [
    json.dumps({"pet": pet, "fed": fed, "age": age})
    for pet, fed, age in itertools.product(["cat", "cow", "dog"], [True, False], [1, 12, 3])
]
SHORT_TEXT = {"type": "string", "maxLength": 4}
SCHEMAS = {
    "nested": {
        "type": "object",
        "properties": {"pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 1, "maxItems": 2}},
        "required": ["pets"],
        "additionalProperties": False,
        "$defs": {"pet": PET},
    },
    "optional": {
        "type": "object",
        "properties": {"a": SHORT_TEXT, "b": {"type": ["integer", "null"], "minimum": 3, "maximum": 40}},
        "additionalProperties": False,
    },
    "enum": {"enum": ["yes", "yes, sir", None, 2.5]},
    "non-ASCII": {
        "type": "object",
        "properties": {"морь": {"enum": ["хар", "白", "🐎"]}, "naïve": SHORT_TEXT},
        "required": ["морь", "naïve"],
        "additionalProperties": False,
    },
}


def server_for(kind, **profile):
    return handler(tiny.model(kind), tiny.tokenizer(chat=None), Profile(thinking_message=MESSAGE, **profile))


def encoded(server, text):
    return server.tokenizer.encode(text, add_special_tokens=False)


def text_start(server, prompt):
    """BART writes its start token and a forced one before the text."""
    return 2 if server.resolver.seq2seq else len(prompt.ids)


def without(setting, *names):
    return {name: value for name, value in setting.items() if name not in names}


def closing_after(budget, server, start, opened):
    """Both tags are one token."""
    (opening,), (closing,) = (encoded(server, tag) for tag in server.config.profile["think_tags"])
    ending = [*encoded(server, MESSAGE), closing]

    def process(_, ids, scores):
        new = [opening] * opened + ids[0, start:].tolist()
        if ids.shape[1] < start or opening not in new or closing in new:
            return scores
        over = len(new) - new.index(opening) - 1 - budget
        if over < 0:
            return scores
        return torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor(ending[over]), 0)

    return type("Budget", (), {"__call__": process})()  # `generate` inspects a plain function slowly


@pytest.mark.parametrize("opened", [True, False], ids=["opened in the prompt", "opened by the model"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_budget_equals_generate(kind, opened):
    server = server_for(kind)
    usual = run(server, make_jobs(server, [f"{TEXTS[1]}!"], [{"max_new_tokens": 28}])[1])[0][0]
    written = [text for text in map(server.tokenizer.decode, usual) if len(text) == 1 and "!" < text < "~"]
    opening = "{" if opened else written[0]
    server = server_for(kind, think_tags=[opening, "~"], template="{input}" + ("{{" if opened else "!"))
    changes = [{**way, "thinking_budget": budget, "max_new_tokens": 28} for way in WAYS for budget in (0, 3, 9)]
    cases, jobs = make_jobs(server, TEXTS[:3], changes)
    expected = []
    for prompt, setting, seed in cases:
        processor = closing_after(setting["thinking_budget"], server, text_start(server, prompt), opened)
        plain = without(setting, "thinking_budget")
        expected.append(tiny.generate(server.model, prompt.ids, seed, logits_processor=[processor], **plain))
    assert run(server, jobs)[0] == expected
    assert [run_generate(server.speedups, job) for job in jobs[-9:]] == expected[-9:]
    assert sum(f"{MESSAGE}~" in server.tokenizer.decode(tokens) for tokens in expected) >= 3


@pytest.mark.parametrize(
    ("script", "budget", "start"),
    [
        ("abcdef", 0, " Enough.</t>"),
        ("abcdef", 2, "ab Enough.</t>"),
        ("a白白白", 2, "a白 Enough.</t>"),
        ("a</t>bcdefgh", 6, "a</t>bcdefgh"),
    ],
)
def test_the_ending_follows_a_whole_character_and_only_reasoning_that_is_still_open(script, budget, start):
    profile = Profile(template="{input}<t>", think_tags=["<t>", "</t>"], thinking_message=MESSAGE)
    profile = profile.replace(reply={"generated_text": "text"})
    server = handler(*tiny.scripted(tiny.model(), tiny.tokenizer(chat=None), script), profile)
    assert server({"inputs": "Hi", "parameters": {"thinking_budget": budget}})[0]["generated_text"].startswith(start)


def test_budgets_share_their_reasoning():
    server = server_for("llama", think_tags=["<t>", "</t>"], template="{input}<t>")

    def positions(budgets):
        lengths = {budget: budget + 40 for budget in budgets}
        changes = [{"thinking_budget": b, "max_new_tokens": n, "min_new_tokens": n} for b, n in lengths.items()]
        return run(server, make_jobs(server, TEXTS[:1], changes)[1])[1].positions

    assert 552 < positions([64, 128, 256, 512]) <= 1.3 * positions([512])


def one_of(texts, server, start):
    endings = [[*encoded(server, text), end] for text in texts for end in (tiny.EOS, tiny.END)]

    def allowed(_, ids):
        if len(ids) < start:
            return list(range(tiny.VOCABULARY))
        new = ids[start:].tolist()
        return [tokens[len(new)] for tokens in endings if tokens[: len(new)] == new and tokens != new] or [tiny.PAD]

    return allowed


@pytest.mark.parametrize("kind", KINDS)
def test_a_schema_equals_generate_among_the_texts_that_it_allows(kind):
    server = server_for(kind)
    ways = [*WAYS, {"temperature": 3.0, "top_k": 0, "top_p": 0.9}, {"num_beams": 2}]
    cases, jobs = make_jobs(server, TEXTS[:3], [{**way, "json_schema": PET, "max_new_tokens": 50} for way in ways])
    expected = []
    for prompt, setting, seed in cases:
        allowed = one_of(PETS, server, text_start(server, prompt))
        plain = without(setting, "json_schema")
        expected.append(tiny.generate(server.model, prompt.ids, seed, prefix_allowed_tokens_fn=allowed, **plain))
    outputs, work = run(server, jobs, "auto", max_rows=5)
    assert outputs == expected and len(set(expected)) > 2
    assert (work.tree, work.generate) == (12, 3)


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_output_that_was_not_cut_off_is_valid(name):
    server = server_for("llama")
    hot = {"temperature": 2.0, "top_k": 0}
    ways = [{}, hot, {**hot, "no_repeat_ngram_size": 2}, {"min_new_tokens": 60}]
    changes = [{**way, "json_schema": SCHEMAS[name], "max_new_tokens": 120} for way in ways]
    _, jobs = make_jobs(server, [*TEXTS, "b", "c"], changes)
    outputs, _ = run(server, jobs)
    finished = [tokens for tokens in outputs if tokens[-1] in (tiny.EOS, tiny.END)]
    assert len(finished) > len(outputs) / 2
    for tokens in finished:
        jsonschema.validate(json.loads(server.tokenizer.decode(tokens[:-1])), SCHEMAS[name])
    assert [run_generate(server.speedups, job) for job in jobs[:4]] == outputs[:4]


@pytest.mark.parametrize("template", ["{input}<t>", "{input}"])
def test_under_think_tags_a_schema_binds_the_answer_alone(template):
    server = server_for("llama", think_tags=["<t>", "</t>"], template=template)
    change = {"json_schema": PET, "thinking_budget": 6, "max_new_tokens": 70, "min_new_tokens": 20, "temperature": 2.0}
    _, jobs = make_jobs(server, [*TEXTS, *"bcdefghi"], [change])
    outputs, _ = run(server, jobs)
    replies = [
        read_output(server.tokenizer, server.config, job, tokens) for job, tokens in zip(jobs, outputs, strict=True)
    ]
    assert all(reply.answer in PETS for reply in replies)
    assert any(reply.think.endswith(MESSAGE) for reply in replies)
    assert [run_generate(server.speedups, job) for job in jobs[:4]] == outputs[:4]
