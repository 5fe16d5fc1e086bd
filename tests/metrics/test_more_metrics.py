"""Metrics without references, sacrebleu's, choices, and batched and stored ones."""

import pytest
import sacrebleu
import tiny

import grugkit as gk


@pytest.mark.parametrize(
    ("metric", "text", "value"),
    [
        ("repetition", "a b c d a b c d a", 2 / 6),
        ("repetition", "too short", 0),
        ("repetition", "好好好好好好", 2 / 3),
        ("distinct", "a b a b", 2 / 3),
        ("valid_json", ' {"a": [1]}\n', 1),
        ("valid_json", '{"a": NaN}', 0),
        ("valid_json", '```json\n{"a": 1}\n```', 0),
        ("valid_json", "", 0),
    ],
)
def test_values_without_references(metric, text, value):
    assert gk.score([text], None, metric)[metric][0] == pytest.approx(value)


@pytest.mark.parametrize(
    ("text", "right"),
    [
        *((text, 1) for text in ["B", "b", "(B)", "B. Oslo", "**B**", "oslo", "A cat would say B", "\\boxed{B}"]),
        *((text, 1) for text in ["A is tempting, but the answer is B.", "Answer: (B)", "I think it is B"]),
        *((text, 0) for text in ["A", "A or B", "Bergen", "", "The answer is A, not B", "B-list stars"]),
    ],
)
def test_choice_match(text, right):
    table = gk.read_examples([{"input": "?", "choices": ["Bergen", "Oslo"], "reference": r} for r in ("B", "Oslo")])
    assert gk.score([text] * 2, table, "choice_match")["choice_match"].tolist() == [right] * 2


@pytest.mark.parametrize("name", ["sentence_bleu", "sentence_chrf"])
def test_sentence_scores_are_sacrebleus(name, public_data):
    table = gk.read_examples(public_data / "scitldr.jsonl")[:60]
    texts = [*table["title"][:-2], "", "learning"]
    expected = [getattr(sacrebleu, name)(*pair).score for pair in zip(texts, table["references"], strict=True)]
    assert gk.score(texts, table, name)[name].tolist() == expected and len(set(expected)) > 50


def test_sacrebleus_options_reach_it():
    metric = gk.Metric("sentence_bleu", options={"tokenize": "zh"})
    expected = sacrebleu.sentence_bleu("今天天气好", ["今天天气很好"], tokenize="zh").score
    assert gk.score(["今天天气好"], ["今天天气很好"], metric).iloc[0, 0] == expected > 0


def test_a_sweep_without_references_and_distinct_across_samples(model):
    metrics, space = ["distinct", "repetition", "valid_json"], {"temperature": [0.01, 2.0], "max_new_tokens": [2]}
    results = gk.sweep(model, [{"input": f"q{n}"} for n in range(6)], space, metric=metrics, samples=4, holdout=0)
    assert results.best["temperature"] == 2.0
    for _, rows in results.outputs.query("max_new_tokens == 2").groupby(["id", "setting"]):
        words = {"".join(filter(str.isalnum, text)).casefold() for text in rows["output"]}
        assert set(rows["distinct"]) == {len(words) / 4}
    assert results.outputs.query("setting == 0")["distinct"].max() == 0.25  # greedy writes one text four times


def test_a_stored_metric_is_called_in_batches_and_not_again(model, examples):
    calls = []

    def judge(texts, rows):
        calls.append(len(texts))
        return [row["new_tokens"] + (row["finish_reason"] == "length") / 2 for row in rows]

    def sweep(version, rows=examples):
        calls.clear()
        metrics = [gk.Metric(judge, batched=True, version=version), tiny.letters]
        return gk.sweep(model, rows, {"max_new_tokens": [1, 2, 3]}, metric=metrics)

    outputs = sweep(1).outputs
    assert outputs["judge"].equals(outputs["new_tokens"] + (outputs["finish_reason"] == "length") / 2)
    assert max(calls) == 64 and len(calls) < 7 and (total := sum(calls)) <= len(outputs)
    again = sweep(1)
    assert again.outputs.equals(outputs) and again.against(again).gain == 0 and not calls
    sweep(1, [{**examples[0], "reference": "mended"}, *examples[1:]])
    assert 0 < sum(calls) <= 4
    sweep(2)
    assert sum(calls) == total


def test_a_column_of_the_users_is_not_hidden_by_the_generations(model):
    results = gk.sweep(model, [{"input": "q", "new_tokens": 99}], [], metric=lambda _, r: r["new_tokens"], holdout=0)
    assert results.table["lambda"][0] == 99


def test_mistakes_with_batched_and_stored_metrics():
    with pytest.raises(ValueError, match="gave 1 score; a batched metric gives one for each"):
        gk.score(["a", "b"], None, gk.Metric(lambda texts, rows: [1], batched=True))
    with pytest.raises(ValueError, match="on example 1 gave nan"):
        gk.score(["a", "b"], None, gk.Metric(lambda texts, rows: [1, float("nan")], batched=True))
    with pytest.raises(ValueError, match="give this one a name"):
        gk.Metric(lambda text, row: 1, version=1)
