"""`tune` with no profile, under chat templates in the shapes that reasoning models have."""

import json
import re
from typing import NamedTuple

import pytest
import tiny
import torch
import transformers
from handling import served
from mock_server import serving
from scripted import LABELS, ROWS, tune

import grugkit as gk

TURNS = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}<|assistant|>"
IS_OFF = "{% if enable_thinking is defined and not enable_thinking %}"
FINAL = "<|channel|>final<|message|>"
THOUGHT = "Is it red? Let me look at the shade first.\n"  # longer than any answer
FEW_ROWS = [row | {"split": "test" if n < 12 else "train"} for n, row in enumerate(ROWS[:24])]


class Shape(NamedTuple):
    template: str
    opening: str = "<think>\n"  # as the model writes it
    closing: str = "</think>\n\n"
    special: tuple[str, ...] = ()


SHAPES = {
    "the model opens": Shape(TURNS + IS_OFF + "<think>\n\n</think>\n\n{% endif %}"),  # Qwen3
    "the prompt opens": Shape(TURNS + "<think>\n" + IS_OFF + "\n</think>\n\n{% endif %}"),  # Qwen3.5
    "no switch": Shape(TURNS + "{{ '<think>\\n' }}"),  # DeepSeek-R1
    "channels": Shape(  # gpt-oss
        "Effort: {{ reasoning_effort | default('medium') }}{# <|channel|>analysis #}" + TURNS,
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant" + FINAL,
        ("<|channel|>", "<|message|>", "<|start|>"),
    ),
    "off unless asked": Shape(  # Gemma 4
        TURNS + "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}",
        "<|channel>thought\n",
        "<channel|>",
        ("<|channel>", "<channel|>"),
    ),
    "by a system prompt": Shape(  # Ministral
        "Draft inside [THINK] and [/THINK]." + TURNS, "[THINK]", "[/THINK]", ("[THINK]", "[/THINK]")
    ),
}


def reasoning_model(monkeypatch, shape, phrase, needs_to_think):
    """A folder with a model that thinks, and then gives the label within `phrase`.

    Under a constraint, it picks the right label only outside its reasoning.
    """
    words = tiny.tokenizer(shape.template)
    words.add_tokens(list(shape.special), special_tokens=True)
    tiny.model(vocab_size=len(words)).save_pretrained("model")
    transformers.GenerationConfig(eos_token_id=tiny.EOS).save_pretrained("model")
    words.save_pretrained("model")
    opening, closing = shape.opening.strip(), shape.closing.strip()

    def scripts(prompt, written):
        """The texts that it would like to have written in the end, the likeliest first."""
        label = LABELS[int(re.findall(r"shade(\d)", prompt)[-1])]
        if prompt.rstrip().endswith(closing):
            start = ""
            has_thought = False
        elif closing in written:
            start = written.partition(closing)[0] + shape.closing
            has_thought = THOUGHT in written
        else:
            own_opening = "" if prompt.rstrip().endswith(opening) else shape.opening
            ending = written[: written.rfind("<|end|>")] if "<|end|>" in written else own_opening + THOUGHT
            return [ending + shape.closing, "red"]
        if needs_to_think and not has_thought:
            label = "red"
        return [start + phrase.format(label), start + label]

    def generate(self, input_ids, logits_processor, max_new_tokens, **_):
        prompt = words.decode(input_ids[0])
        start = input_ids.shape[1]
        for _ in range(max_new_tokens):
            written = words.decode(input_ids[0, start:])
            scores = torch.zeros(1, len(words))
            for rank, script in enumerate(scripts(prompt, written)):
                if script.startswith(written):
                    rest = words.encode(script[len(written) :][:12], add_special_tokens=False)
                    scores[0, [*rest, tiny.EOS][0]] += 2 - rank
            for processor in logits_processor:
                scores = processor(input_ids, scores)
            input_ids = torch.cat([input_ids, scores.argmax(dim=1, keepdim=True)], dim=1)
            if input_ids[0, -1] == tiny.EOS:
                break
        return input_ids

    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", generate)
    return "model"


def assert_served_as_scored(results):
    serve = served(results.export("out", setting=results.best, with_examples=True))
    best = results.table["setting"][0]
    rows = results.outputs.merge(results.examples).query(f"split == 'holdout' and setting == {best}")
    for row in rows[:3].itertuples():
        assert serve({"inputs": row.input}) == [{"generated_text": row.output, "think": row.think}]


@pytest.mark.parametrize("name", SHAPES)
def test_a_wordy_model_gains_by_an_answer_that_is_bound_outside_its_reasoning(monkeypatch, name):
    results = tune(reasoning_model(monkeypatch, SHAPES[name], "So {}", needs_to_think=False), FEW_ROWS)
    assert results.outputs.query("setting == 0")["output"].str.fullmatch(r"So \w+").all()
    assert (results.verdict.outcome, results.verdict.score) == ("better", 1)
    assert (results.verdict.lines[0].text == "3 allowed labels") == (name == "off unless asked")
    assert results.verdict.decoded_tokens < results.verdict.baseline_decoded_tokens
    assert_served_as_scored(results)


@pytest.mark.parametrize("name", ["the model opens", "channels"])
def test_a_model_that_needs_its_reasoning_keeps_it(monkeypatch, name):
    results = tune(reasoning_model(monkeypatch, SHAPES[name], "{}", needs_to_think=True), FEW_ROWS)
    assert (results.verdict.outcome, results.verdict.score) == ("keep", 1)
    assert results.table["exact_match"].min() < 1  # it did try without
    assert_served_as_scored(results)


def test_a_budget_is_tried_where_thinking_off_is_not_enough(monkeypatch):
    results = tune(reasoning_model(monkeypatch, SHAPES["the prompt opens"], "So {}", needs_to_think=True), FEW_ROWS)
    assert (results.best["thinking_budget"], results.best["choices"]) == (128, sorted(LABELS))
    assert (results.verdict.outcome, results.verdict.score) == ("better", 1)


def test_the_profiles_tags_and_reply_come_first(monkeypatch):
    folder = reasoning_model(monkeypatch, SHAPES["the model opens"], "{}", needs_to_think=False)
    assert gk.load(folder, gk.Profile(think_tags=["<a>", "</a>"])).profile.think_tags == ("<a>", "</a>")
    assert gk.load(folder, gk.Profile(chat=False)).profile.think_tags == ()
    model = gk.load(folder, gk.Profile(reply={"whole": "text"}, defaults={"thinking_budget": 99, "max_new_tokens": 99}))
    results = gk.sweep(model, ROWS[:1], [], metric="exact_match", holdout=0, store=None, progress=False)
    assert served(results.export("out"))({"inputs": "shade1"}) == [{"whole": f"<think>\n{THOUGHT}</think>\n\ngreen"}]


def test_unknown_tags_are_taken_from_the_response_template():
    words = tiny.tokenizer()
    words.response_template = {"fields": {"thinking": {"open": "<muse>\n", "close": "</muse>"}}}
    assert gk.load((tiny.model(), words)).profile.think_tags == ("<muse>", "</muse>")


@pytest.mark.parametrize("start", [FINAL, "<|channel|>final <|constrain|>json<|message|>"])
def test_an_answer_on_the_final_channel_needs_no_reasoning_before_it(start):
    words = tiny.tokenizer(SHAPES["channels"].template)
    assert gk.load(tiny.scripted(tiny.model(), words, f"{start}blue")).generate("Hi", max_new_tokens=60) == "blue"


def test_an_earlier_export_keeps_the_reply_that_its_clients_read(tmp_path):
    config = {"format_version": 1, "profile": {"think_tags": ["<think>", "</think>"]}}
    (tmp_path / "handler_config.json").write_text(json.dumps(config))
    assert gk.load((tiny.model(), tiny.tokenizer()), tmp_path).profile.reply == {"generated_text": "text"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["vllm", "llama.cpp"])
def test_a_server_that_returns_its_reasoning(kind):
    def complete(path, body):
        label = LABELS[int([0, *re.findall(r"shade(\d)", body["messages"][-1]["content"])][-1])]
        is_off = body.get("chat_template_kwargs") == {"enable_thinking": False}
        is_bound = "grammar" in body or "structured_outputs" in body
        message = {"reasoning": "" if is_off else THOUGHT, "content": label if is_bound else f"So {label}"}
        tokens = 2 if is_off else 500
        if tokens > body["max_tokens"]:
            message["content"] = None
        choice = {"message": message, "finish_reason": "stop" if message["content"] else "length"}
        return {"choices": [choice], "usage": {"completion_tokens": min(tokens, body["max_tokens"])}}

    with serving() as server:
        server.complete = complete
        results = tune(gk.connect(server.url, kind=kind), FEW_ROWS)
    assert results.outputs.query("setting == 0")["output"].str.startswith("So ").all()
    assert (results.best["chat_options"], results.verdict.score) == ({"enable_thinking": False}, 1)
    assert all("chat_template_kwargs" in body for _, body in server.seen if "green" in body.get("grammar", ""))
