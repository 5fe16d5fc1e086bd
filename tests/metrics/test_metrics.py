import random
import socket
import unicodedata

import pytest
from rouge_score import rouge_scorer

import grugkit as gk
from grugkit.metrics.builtins import BUILT_IN

CALL = '{"name": "add", "arguments": {"a": 1, "b": "2"}}'
XML = "<tool_call>\n<function=add>\n<parameter=b>\n2\n</parameter>\n"
XML += "<parameter=a>\n{}\n</parameter>\n</function>\n</tool_call>"


def one(prediction, reference, metric):
    return gk.score([prediction], [reference], metric).iloc[0, 0]


@pytest.mark.parametrize(
    ("prediction", "reference", "metric", "value"),
    [
        ("морь хурдан алхав", "морь хурдан давхив", "rouge1", 2 / 3),
        ("морь хурдан алхав", "морь хурдан давхив", "rouge2", 1 / 2),
        ("Бороо 2024", "Морь 2024", "rouge1", 1 / 2),
        ("Бороо 2024", "Морь 2024", "rouge1_stock", 1),
        ("北京很小", "北京很大", "rouge1", 3 / 4),
        ("北京很小", "北京很大", "f1", 3 / 4),
        ("แมวดำ", "แมวขาว", "rouge1", 6 / 11),
        ("किताब नई", "किताब पुरानी", "rouge1", 1 / 2),
        ("It rained. We left.", "We left. It rained.", "rougeL", 1 / 2),
        ("It rained. We left.", "We left. It rained.", "rougeLsum", 1),
        ("下雨了。我们走。", "我们走。下雨了。", "rougeLsum", 1),
        ("cats running", "cat runs", "rouge1_stem", 1),
        ("b", ["a", "b", "c"], "rougeL", 1),
        (" paris. ", "Paris", "exact_match", 1),
        (" paris. ", "Paris", "exact_match_strict", 0),
        ("the", "A", "exact_match", 0),
        ("", "A", "exact_match", 0),
        ("", "?", "exact_match", 0),
        ("the Eiffel Tower", "Eiffel tower", "exact_match", 1),
        ("vitamin", "vitamin A", "exact_match", 0),
        ("35", "3.5", "exact_match", 0),
        ("3 5", "3.5", "exact_match", 0),
        ("5", "-5", "exact_match", 0),
        ("5", ".5", "exact_match", 0),
        ("1,250.", "1250", "exact_match", 1),
        ("F", "F#", "exact_match", 0),
        ("C", "C++", "exact_match", 0),
        ("the U.S.", "US", "exact_match", 1),
        ("“北京”。", "北京", "exact_match", 1),
        ("red big dog", "the red cat", "f1", 2 / 5),
        ("So she pays $1,250.00.", "1250", "number_match", 1),
        ("It is 3 or 4", "3", "number_match", 0),
        ("10-5", "5", "number_match", 1),
        ("a loss of -$5", "5", "number_match", 0),
        ("about 3/4", "0.75", "number_match", 1),
        ("no idea", "3", "number_match", 0),
        ('{"arguments": {"b": "2", "a": 1.0}, "name": "add"}', CALL, "tool_call_match", 1),
        (f"Sure. <tool_call>{CALL}</tool_call>", CALL, "tool_call_match", 1),
        ('[{"function": {"name": "add", "arguments": "{\\"a\\": 1, \\"b\\": \\"2\\"}"}}]', CALL, "tool_call_match", 1),
        (XML.format(1), CALL, "tool_call_match", 1),
        (XML.format(7), CALL, "tool_call_match", 0),
        (CALL.replace("1", "true"), CALL, "tool_call_match", 0),
        (CALL + CALL, CALL, "tool_call_match", 0),
        (CALL[:-1], CALL, "tool_call_match", 0),
        (CALL, "No tool is needed.", "tool_call_match", 0),
        ('Here:\n```json\n{"b": [1, 2], "a": null}\n```', '{"a":null,"b":[1,2]}', "json_match", 1),
        ('{"b": [2, 1]}', '{"b": [1, 2]}', "json_match", 0),
        ('{"outer": {"a": 1}', '{"a": 1}', "json_match", 0),
    ],
)
def test_values_worked_out_by_hand(prediction, reference, metric, value):
    assert one(prediction, reference, metric) == pytest.approx(value)


@pytest.mark.filterwarnings("ignore:The column")
@pytest.mark.parametrize(  # corpus scores are sacrebleu's own, which does not compose them
    "metric",
    [n for n in BUILT_IN if "stock" not in n and "corpus" not in n and n not in ("choice_match", "repetition")],
)
def test_composed_and_decomposed_letters_are_equal(metric):
    text, full = '{"name": "café", "arguments": {"thé": 2}}', 100 if metric.startswith("sentence") else 1
    assert one(unicodedata.normalize("NFD", text), text, metric) == pytest.approx(full)


@pytest.mark.parametrize("stem", [False, True])
def test_ascii_text_scores_as_in_rouge_score(stem):
    rng = random.Random(0)
    words = [
        "The",
        "cats",
        "cat",
        "running",
        "runs",
        "it's",
        "3.5",
        "U.S.",
        "well-known",
        "a_b",
        "#1",
        "(dogs),",
        "dying",
        "agreed",
        "x",
    ]

    def text():
        return "\n".join(" ".join(rng.choices(words, k=rng.randint(1, 8))) for _ in range(rng.randint(2, 3)))

    kinds = ["rouge1", "rouge2", "rougeL", "rougeLsum"]
    oracle = rouge_scorer.RougeScorer(kinds, use_stemmer=stem)
    pairs = [(text(), [text(), text()]) for _ in range(60)]
    for kind in kinds:
        expected = [oracle.score_multi(references, prediction)[kind].fmeasure for prediction, references in pairs]
        scores = gk.score(*zip(*pairs, strict=True), [kind + "_stem" * stem, kind + "_stock" + "_stem" * stem])
        assert scores.T.values.tolist() == [expected, expected]


@pytest.mark.parametrize("name", ["ntrex_mn_headlines", "xquad_ru", "xquad_th", "xquad_zh"])
def test_real_references_match_themselves(name, public_data):
    examples = gk.read_examples(public_data / f"{name}.jsonl")
    scores = gk.score(examples["references"].str[0], examples, ["rouge1", "rougeLsum", "exact_match", "f1"])
    assert (scores == 1).all().all()


def test_real_tool_calls_match_only_their_own_reference(public_data):
    examples = gk.read_examples(public_data / "bfcl_simple.jsonl")
    replies = [f"Calling it.\n<tool_call>\n{references[0]}\n</tool_call>" for references in examples["references"]]
    assert (gk.score(replies, examples, "tool_call_match") == 1).all().all()
    assert (gk.score(replies[1:] + replies[:1], examples, "tool_call_match") == 0).all().all()


def test_scoring_is_a_plain_mean_and_needs_no_network(monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    scores = gk.score(["x", "y", "A b. C d."], ["p", "q", "A b. C d."], ["rougeLsum_stem", "exact_match"])
    assert scores.mean().tolist() == [1 / 3, 1 / 3]


METRIC_SCRIPT = """
import datasets
import evaluate

class Gap(evaluate.Metric):
    def _info(self):
        features = datasets.Features({"predictions": datasets.Value("string"), "references": %s})
        return evaluate.MetricInfo(description="", citation="", inputs_description="", features=features)

    def _compute(self, predictions, references, factor=100):
        return {"gap": factor * abs(len(predictions[0]) - len(references[0])), "length": len(predictions[0])}
"""


@pytest.fixture
def metric_folder(tmp_path):
    def make(name, references='datasets.Value("string")'):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.py").write_text(METRIC_SCRIPT % references)
        return tmp_path / name

    return make


def test_an_evaluate_metric_by_path_or_object_keeps_its_scale(metric_folder):
    import evaluate

    folder = metric_folder("gap")
    assert one("abc", ["a", "abcd"], str(folder)) == 200
    module = evaluate.load(str(folder))
    assert one("abc", ["a", "abcd"], gk.Metric(module, lower_is_better=True, options={"factor": 10})) == 10
    assert one("abc", "a", gk.Metric(module, key="length")) == 3
    with pytest.raises(ValueError, match="returns gap, length"):
        one("abc", "a", gk.Metric(module, key="bleu"))


def test_an_evaluate_metric_that_takes_several_references_gets_them_all(metric_folder):
    folder = metric_folder("several", 'datasets.Sequence(datasets.Value("string"))')
    assert one("abcde", ["x", "y", "z"], folder) == 200


def test_a_hub_name_goes_to_evaluate_but_a_slip_does_not(monkeypatch, metric_folder):
    import evaluate

    module, asked = evaluate.load(str(metric_folder("gap"))), []
    monkeypatch.setattr(evaluate, "load", lambda name: asked.append(name) or module)
    assert one("ab", "a", "sacrebleu") == 100
    with pytest.raises(ValueError, match="did you mean 'rougeL'"):
        one("a", "a", "rouge-l")
    assert asked == ["sacrebleu"]


def test_a_function_sees_the_whole_row():
    examples = gk.read_examples([{"input": "q", "weight": 3}])
    assert gk.score(["ab"], examples, lambda text, row: len(text) * row["weight"]).iloc[0, 0] == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["a", "b"], ["a"], "f1"), "2 predictions and 1 references"),
        ((["a"], None, "f1"), "no reference"),
        ((["a"], ["a"], lambda *_: float("nan")), "example 0 gave nan"),
        ((["a"], ["a"], lambda *_: None), "finite number"),
        ((["1"], ["one"], "number_match"), "needs a number"),
        ((["a"], ["a"], ["f1", "f1"]), "two metrics"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        gk.score(*arguments)
