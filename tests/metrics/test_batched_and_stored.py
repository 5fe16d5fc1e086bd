"""The user's own metrics, called in batches and kept in the store."""

import pytest
import tiny

import grugkit as gk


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
    sweep(1, [{**examples[0], "reference": "fixed"}, *examples[1:]])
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
