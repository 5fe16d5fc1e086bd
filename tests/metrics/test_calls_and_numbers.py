"""Tool calls and numbers, in the forms that models write them."""

import json
import re

import datasets
import evaluate
import pytest
import sacrebleu
import tiny

import grugkit as gk

OUTPUT_CONSTRAINTS = {
    "json": '{"name": "add", "arguments": {"n": N, "unit": "big cm"}}',
    "llama": '<function=add>{"n": N, "unit": "big cm"}</function>',
    "qwen": "<function=add>\n<parameter=n>\nN\n</parameter>\n<parameter=unit>\nbig cm\n</parameter>\n</function>",
    "python": "[add(n=N, unit='big cm')]",
    "mistral": '[TOOL_CALLS]add[ARGS]{"n":N,"unit":"big cm"}',
    "gemma": '<|tool_call>call:add{n:N,unit:<|"|>big cm<|"|>}<tool_call|>',
    "harmony": '<|channel|>commentary to=functions.add<|message|>{"n":N,"unit":"big cm"}<|call|>',
    "deepseek": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>add<｜tool▁sep｜>"
    '{"n":N,"unit":"big cm"}<｜tool▁call▁end｜>',
    "deepseek r1": "<｜tool▁call▁begin｜>function<｜tool▁sep｜>add\n"
    '```json\n{"n":N,"unit":"big cm"}\n```<｜tool▁call▁end｜>',
    "deepseek v3.2": '<｜DSML｜invoke name="add">\n<｜DSML｜parameter name="n" string="false">N</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="unit" string="true">big cm</｜DSML｜parameter>\n</｜DSML｜invoke>',
    "minimax": '<minimax:tool_call>\n<invoke name="add">\n<parameter name="n">N</parameter>\n'
    '<parameter name="unit">big cm</parameter>\n</invoke>\n</minimax:tool_call>',
    "kimi": '<|tool_call_begin|>functions.add:0<|tool_call_argument_begin|>{"n":N,"unit":"big cm"}<|tool_call_end|>',
    "glm": "<tool_call>add\n<arg_key>n</arg_key>\n<arg_value>N</arg_value>\n<arg_key>unit</arg_key>\n"
    "<arg_value>big cm</arg_value>\n</tool_call>",
    "command": '[{"tool_call_id":"0","tool_name":"add","parameters":{"n":N,"unit":"big cm"}}]',
}
SPECIAL = re.compile(r'\[TOOL_CALLS\]|\[ARGS\]|<\|tool_call>|<tool_call\|>|<\|(?:"|\w+)\|>|<｜tool\S+?｜>|｜DSML｜')


def one(prediction, reference, metric="tool_call_match"):
    return gk.score([prediction], [reference], metric).iloc[0, 0]


@pytest.mark.parametrize("written", OUTPUT_CONSTRAINTS)
@pytest.mark.parametrize("wanted", ["json", "qwen", None])
def test_a_call_matches_the_same_call_in_any_form_and_no_other(written, wanted):
    wanted = wanted or written
    reference = OUTPUT_CONSTRAINTS[wanted].replace("N", "1")
    for form in (
        OUTPUT_CONSTRAINTS[written],
        SPECIAL.sub("", OUTPUT_CONSTRAINTS[written]),
    ):  # a reply drops special tokens
        right = form.replace("N", "1")
        wrong = [form.replace("N", "9"), right.replace("add", "sub"), right.replace("big", "bog"), "I cannot help."]
        assert [one(text, reference) for text in (right, *wrong)] == [1, 0, 0, 0, 0]
        assert one(right, "No tool fits.") == 0
        assert one(f"{right}\n{right}", reference) == 0 and one(f"{right}\n{right}", f"{reference}\n{reference}") == 1


@pytest.mark.parametrize("text", ["<function_calls>add n=1</function_calls>", "<|tool_use|>add", "<x:tool_call>add"])
def test_a_call_in_a_form_that_is_not_known_is_still_no_plain_reply(text):
    assert one(text, "No tool fits.") == 0


@pytest.mark.parametrize("form", OUTPUT_CONSTRAINTS)
def test_a_call_that_is_cut_off_matches_nothing_and_is_no_reference(form):
    whole = OUTPUT_CONSTRAINTS[form].replace("N", "1")
    cut = whole[: whole.index("big")]
    assert (one(cut, whole), one(cut, "No tool fits."), one("I cannot help.", "No tool fits.")) == (0, 0, 1)
    with pytest.raises(ValueError, match="looks like a call"):
        one(cut, cut)


@pytest.mark.parametrize(
    ("prediction", "reference", "metric", "value"),
    [
        (r"\boxed{7{,}200}", "7200", "number_match", 1),
        (r"\boxed{18} eggs in 2 days", "18", "number_match", 1),
        (r"\boxed{18} eggs in 2 days", "2", "number_match", 0),
        (r"\boxed{\frac{1}{4}}", r"\frac{3}{4}", "number_match", 0),
        (r"\boxed{\dfrac34}", "0.75", "number_match", 1),
        (r"\boxed{-\frac{1}{2}}", "0.5", "number_match", 0),
        (r"\boxed{\$1\,250}", "1250", "number_match", 1),
        (r"\boxed{x = 5 \text{ cm}^2}", "5", "number_match", 1),
        (r"\boxed{\sqrt{2}}", "2", "number_match", 0),
        (r"\boxed{(1, 2)}", "2", "number_match", 0),
        ("2^3", "3", "number_match", 0),
        ("1 1/2 cups", "1.5", "number_match", 1),
        ("1e-3", "0.001", "number_match", 1),
        ("4.2 billion", "4.2 million", "number_match", 0),
        ("4,200,000", "4.2 million", "number_match", 1),
        ("Die Antwort ist 0,125.", "125", "number_match", 0),
        ("cat in hat", "cat in the hat", "exact_match", 0),
        ("cat in the hat", "The cat in the hat", "exact_match", 1),
    ],
)
def test_values_worked_out_by_hand(prediction, reference, metric, value):
    assert one(prediction, reference, metric) == pytest.approx(value)


@pytest.mark.parametrize(
    ("reference", "metric"),
    [(r"\sqrt{2}", "number_match"), ("3:45", "number_match"), ("[add(n=", "tool_call_match"), ("{a", "json_match")],
)
def test_an_unreadable_reference_is_refused_before_the_model_runs(model, reference, metric):
    model.model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    examples = [{"id": "good", "input": "a", "reference": "[1]"}, {"id": "bad", "input": "b", "reference": reference}]
    with pytest.raises(ValueError, match="'bad'"):
        gk.sweep(model, examples, [], metric=metric, holdout=0)


def test_a_dict_under_a_text_metric_is_warned_of(model, recwarn):
    examples = [{"input": "a", "target": json.dumps({"en": "cat"})}]
    for metric, warned in (("json_match", False), (tiny.letters, False), ("rougeL", True)):
        gk.sweep(model, examples, [], metric=metric, holdout=0)
        assert any("target" in str(warning.message) for warning in recwarn) == warned


def test_sacrebleu_gives_a_short_right_text_full_marks():
    class Sacrebleu(evaluate.Metric):
        """Takes the options of the Hub's metric, which tests cannot fetch."""

        def _info(self):
            text = datasets.Value("string")
            features = datasets.Features({"predictions": text, "references": datasets.Sequence(text)})
            return evaluate.MetricInfo(description="", citation="", features=features)

        def _compute(self, predictions, references, use_effective_order=False):
            found = sacrebleu.corpus_bleu(predictions, references, use_effective_order=use_effective_order)
            return {"score": found.score}

    text, plain = "three right words", gk.Metric(Sacrebleu(), options={"use_effective_order": False})
    assert (one(text, text, Sacrebleu()), one(text, text, plain)) == (pytest.approx(100), 0)
