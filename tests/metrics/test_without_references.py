"""Metrics that need no reference."""

import pytest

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


def test_a_sweep_without_references_and_distinct_across_samples(model):
    metrics, space = ["distinct", "repetition", "valid_json"], {"temperature": [0.01, 2.0], "max_new_tokens": [2]}
    results = gk.sweep(model, [{"input": f"q{n}"} for n in range(6)], space, metric=metrics, samples=4, holdout=0)
    assert results.best["temperature"] == 2.0
    for _, rows in results.outputs.query("max_new_tokens == 2").groupby(["id", "setting"]):
        words = {"".join(filter(str.isalnum, text)).casefold() for text in rows["output"]}
        assert set(rows["distinct"]) == {len(words) / 4}
    assert results.outputs.query("setting == 0")["distinct"].max() == 0.25  # greedy writes one text four times
